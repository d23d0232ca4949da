"""Decoding the lists and objects that a table stores as text."""

import ast
import json
import re
from typing import Any

# What NumPy's repr has beyond Python literals. String literals are matched only to be skipped.
_NUMPY_SYNTAX = re.compile(
    r"""(?P<string>'(?:[^'\\]++|\\.)*+'|"(?:[^"\\]++|\\.)*+")"""
    r"|(?P<separator>(?<=\})\s+(?=\{))|array(?=\()|,\s*dtype=\w+"
)


def decode_json(value: Any) -> Any:
    """Return the value that JSON text encodes. Anything else is returned unchanged."""
    try:
        return json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        return value


def encode_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)


def decode_cell(value: Any) -> Any:
    """Like `decode_json`, but also read a list or dict as `pandas.DataFrame.to_csv` writes it.

    That is a Python literal, or the repr of a NumPy array if the frame was read from Parquet.
    """
    value = decode_json(value)
    if not isinstance(value, str) or not value.lstrip().startswith(("[", "{")):
        return value
    literal = _NUMPY_SYNTAX.sub(
        lambda match: match["string"] or ("," if match["separator"] else ""), value
    )
    try:
        # The JSON round trip rejects sets, bytes and the ellipsis of a truncated array.
        decoded = json.loads(json.dumps(ast.literal_eval(literal.strip())))
    except (ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
        return value
    return decoded if literal == value else remove_null_fields(decoded)


def remove_null_fields(value: Any, except_keys: tuple[str, ...] = ()) -> Any:
    """Remove the nulls that Arrow adds to give all structs in a column the same fields.

    The values of `except_keys` are left as they are.
    """
    if isinstance(value, list):
        return [remove_null_fields(item, except_keys) for item in value]
    if not isinstance(value, dict):
        return value
    return {
        key: item if key in except_keys else remove_null_fields(item, except_keys)
        for key, item in value.items()
        if item is not None or key in except_keys
    }


def parse_flag(value: Any) -> bool | None:
    """Return the boolean that true, false, 1 or 0 (or their text) means, otherwise None."""
    if isinstance(value, str):
        value = decode_json(value.strip().lower())
    return bool(value) if value in (0, 1) else None


def is_empty(value: Any) -> bool:
    """Return whether a field has no value. CSV stores an empty list or object as text."""
    return value in (None, "", [], {}, "[]", "{}") or value != value  # pandas writes null as NaN
