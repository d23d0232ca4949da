"""Messages for the user, which all go through the `shardwright` logger, and their formatting."""

import contextlib
import logging
import socket
import sys
from collections.abc import Iterator
from pathlib import Path

log = logging.getLogger("shardwright")


class _TerminalHandler(logging.Handler):
    """Prints each record, except those that have a `file_only` attribute."""

    def __init__(self, stream_name: str) -> None:
        super().__init__()
        self.stream_name = stream_name

    def emit(self, record: logging.LogRecord) -> None:
        if hasattr(record, "file_only"):
            return
        # The progress bar replaces the stream while it is shown, so it cannot be cached.
        stream = getattr(sys, self.stream_name)
        with contextlib.suppress(OSError):  # A closed terminal must not end the run.
            print(record.getMessage(), file=stream, flush=True)


@contextlib.contextmanager
def _attach_handler(handler: logging.Handler) -> Iterator[None]:
    previous_level, previous_propagate = log.level, log.propagate
    log.setLevel(logging.INFO)
    log.propagate = False
    log.addHandler(handler)
    try:
        yield
    finally:
        log.removeHandler(handler)
        handler.close()
        log.setLevel(previous_level)
        log.propagate = previous_propagate


def log_to_stream(
    stream_name: str, enabled: bool = True
) -> contextlib.AbstractContextManager[None]:
    """Return a context that prints messages to "stdout" or "stderr", or drops them if disabled.

    Only one of a job's processes should have it `enabled` at a time.
    """
    return _attach_handler(_TerminalHandler(stream_name) if enabled else logging.NullHandler())


def log_to_file(path: Path) -> contextlib.AbstractContextManager[None]:
    """Return a context that appends messages to `path`, with timestamps."""
    handler = logging.FileHandler(path, encoding="utf-8")
    handler.setFormatter(logging.Formatter("%(asctime)s %(message)s"))
    return _attach_handler(handler)


def format_count(number: float) -> str:
    """Return `number` in a form such as "12,345" or "8.03B"."""
    for magnitude, suffix in ((1e12, "T"), (1e9, "B"), (1e6, "M")):
        if number >= magnitude:
            return f"{number / magnitude:.3g}{suffix}"
    return f"{number:,.0f}"


def format_rank_name(rank: int, is_multi_host: bool) -> str:
    """Return the name of a `rank` of this host, which includes the host in a multi-host job."""
    return f"rank {rank} on {socket.gethostname()}" if is_multi_host else f"rank {rank}"


def format_plural(count: int, noun: str) -> str:
    suffix = "" if count == 1 else "s"
    return f"{count:,} {noun}{suffix}"
