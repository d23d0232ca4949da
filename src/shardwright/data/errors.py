"""Errors of the data pipeline, and helpers that make error messages safe to log."""

import re

from shardwright.errors import InputError

# Outside HTTP, a user name without a password is kept, because it may name a storage container.
_URL_CREDENTIALS = re.compile(r"(?<=://)[^/\s:]*:[^/\s]*@|(?:(?<=http://)|(?<=https://))[^/\s]*@")
_URL_QUERY = re.compile(r"(https?://[^?\n]*)\?\S*[^\s']")
_MAX_SUMMARY_CHARACTERS = 200


class BadRecordError(InputError):
    """One record is unusable. The message gives the cause, and the handler adds the location."""


class TransientInputError(InputError):
    """A retry of the same command may succeed, so partial tokenization progress is kept."""


def redact_urls(text: str) -> str:
    """Remove the credentials and query strings, which may hold secrets, of the URLs in `text`."""
    return _URL_QUERY.sub(r"\1", _URL_CREDENTIALS.sub("", text))


def summarize_error(error: BaseException) -> str:
    """Return the redacted and truncated first line of `error`, or else the name of its type."""
    first_line = str(error).strip().partition("\n")[0]
    return redact_urls(first_line)[:_MAX_SUMMARY_CHARACTERS] or type(error).__name__
