"""The errors that users see without a traceback."""

import difflib
from collections.abc import Iterable


class InputError(Exception):
    """Invalid settings or input. The message names the cause; the command exits with status 2."""


class MissingDeviceError(InputError):
    """This host lacks a GPU that the job requires."""


class RunError(Exception):
    """A job failed after it started. The command exits with status 1."""


class TransientError(RunError):
    """A retry may succeed, for example after a failed write to storage."""


def format_suggestion(name: str, known_names: Iterable[str]) -> str:
    """Return a message suffix that suggests the closest of `known_names`, or an empty string."""
    matches = difflib.get_close_matches(name, list(known_names), n=1)
    return f"; did you mean {matches[0]}?" if matches else ""
