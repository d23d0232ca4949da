"""What the modules that define commands share.

Each has an `add_commands(subparsers)`. The default `handler` of a command's parser takes the parsed
arguments and returns the exit status.
"""

import argparse
from typing import Any

from shardwright.launch.endpoint import get_process_rank

EXIT_SUCCESS = 0
EXIT_FAILURE = 1
EXIT_INVALID_INPUT = 2
EXIT_INTERRUPTED = 75  # EX_TEMPFAIL: the run is saved, and the same command resumes it


def add_command_parser(
    subparsers: Any, name: str, description: str, usage: str | None = None
) -> argparse.ArgumentParser:
    """Add the command `name` to the result of `add_subparsers`. `usage` omits the program name."""
    return subparsers.add_parser(
        name,
        help=description,
        description=description,
        usage=f"%(prog)s {usage}" if usage else None,
        allow_abbrev=False,
    )


def print_on_rank_zero(text: str) -> None:
    """Under an external launcher every rank runs the command, and only one may print."""
    if get_process_rank() == 0:
        print(text)
