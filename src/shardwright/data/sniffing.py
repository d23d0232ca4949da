"""Recognizing records in a file whose extension says that it is plain text."""

import json
import re
from pathlib import PurePath
from typing import Any

from shardwright.data.columns import has_record_field
from shardwright.data.discovery import DataFile
from shardwright.data.records import RecordParser

_ARRAY_OF_OBJECTS = re.compile(r'\[\s*(?=\{\s*")')
_JSON_KEY = re.compile(r'[{,]\s*"([^"\\]{1,80})"\s*:')
_COLUMN_NAME = r'(?:"[^"]*"|\w[\w .-]{0,40})'
_HEADERS = {
    delimiter: re.compile(rf"{_COLUMN_NAME}?(?:{delimiter}{_COLUMN_NAME})+") for delimiter in "\t,;"
}


def detect_kind(file: DataFile, head: str, parser: RecordParser) -> str:
    """Return `json`, `csv`, `tsv` or `text` for a text file that starts with `head`.

    Returns `unknown json` for JSON lines in which there is no field to read records from.
    """
    first_line, newline, rest = head.partition("\n")
    first_line = first_line.strip("\r")
    if file.suffix == ".txt":  # a browser or an editor may have appended it
        inner_file = DataFile(PurePath(file.name).name.lower().rpartition(".txt")[0], file.size)
        if inner_file.kind in ("csv", "tsv") or (
            inner_file.kind == "json" and head.startswith(("{", "["))
        ):
            return inner_file.kind
    if array_start := _ARRAY_OF_OBJECTS.match(head):
        record = _decode_object(head[array_start.end() :])
        names = _JSON_KEY.findall(head) if record is None else record
        return "json" if has_record_field(names, parser) else "text"
    if head.startswith('{"') and not newline and _decode_object(head) is None:  # a long first line
        return "json" if has_record_field(_JSON_KEY.findall(head), parser) else "text"
    if first_line.rstrip().endswith("}") and (record := _decode_object(first_line)):
        if has_record_field(record, parser):
            return "json"
        return "unknown json" if rest.lstrip().startswith("{") else "text"
    for delimiter, pattern in _HEADERS.items():
        if pattern.fullmatch(first_line) and delimiter in rest.partition("\n")[0]:
            names = [name.strip('"') for name in first_line.split(delimiter)]
            if has_record_field(names, parser):
                return "tsv" if delimiter == "\t" else "csv"
    return "text"


def _decode_object(text: str) -> dict[str, Any] | None:
    """Return the JSON object that `text` starts with, if it has all of one."""
    try:
        value = json.JSONDecoder().raw_decode(text)[0]
    except (ValueError, RecursionError):
        return None
    return value if isinstance(value, dict) else None
