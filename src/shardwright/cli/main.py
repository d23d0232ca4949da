"""The entry point of the `shardwright` command."""

import argparse
import os
import sys
from collections.abc import Sequence
from typing import NoReturn

from shardwright.cli import export, plan, prepare, report, submit, train
from shardwright.cli.command import EXIT_FAILURE, EXIT_INVALID_INPUT
from shardwright.errors import InputError, RunError
from shardwright.settings.load import describe_unknown_key

_COMMANDS_WITHOUT_SETTINGS = ("export", "report")


class _ArgumentParser(argparse.ArgumentParser):
    """Raises InputError, where the base class would print the usage and exit."""

    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message}; see {self.prog} --help")


def _build_parser() -> argparse.ArgumentParser:
    parser = _ArgumentParser(
        prog="shardwright", description="Train language models on any number of ranks."
    )
    subparsers = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for module in (train, export, prepare, plan, report, submit):
        module.add_commands(subparsers)
    return parser


def _run_command(argv: Sequence[str] | None) -> int:
    args, unknown_arguments = _build_parser().parse_known_args(argv)
    if unknown_arguments:
        flag = next((argument for argument in unknown_arguments if argument.startswith("--")), None)
        if flag is None or args.command in _COMMANDS_WITHOUT_SETTINGS:
            raise InputError(f"unexpected argument {flag or unknown_arguments[0]}")
        key = flag.removeprefix("--").partition("=")[0].replace("-", "_")
        raise InputError(describe_unknown_key(key))
    return args.handler(args)


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command in `argv`, by default `sys.argv[1:]`, and return its exit status."""
    try:
        return _run_command(argv)
    except (InputError, RunError) as error:
        print(f"error: {error}", file=sys.stderr)
        return EXIT_INVALID_INPUT if isinstance(error, InputError) else EXIT_FAILURE
    except KeyboardInterrupt:
        print("interrupted", file=sys.stderr)
        return EXIT_FAILURE
    except BrokenPipeError:  # the reader of the output, such as `head`, has closed the pipe
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return EXIT_FAILURE
