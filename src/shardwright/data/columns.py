"""Selecting the columns of a table, and converting Arrow values to their JSON equivalents."""

import json
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from shardwright.data.records import RecordParser, normalize_field_name
from shardwright.errors import InputError

_Converter = Callable[[Any], Any]


def has_record_field(names: Iterable[str], parser: RecordParser) -> bool:
    """Return whether `names` has a field from which `parser` can read a record."""
    return not parser.primary_fields.isdisjoint(map(normalize_field_name, names))


def select_columns(names: list[str], parser: RecordParser, location: str) -> list[str]:
    """Return the `names` that `parser` uses or checks. Errors start with `location`."""
    if not has_record_field(names, parser):
        raise InputError(f"{location}: {parser.describe_missing_fields(names)}")
    columns = [name for name in names if normalize_field_name(name) in parser.known_fields]
    if duplicates := [name for name in columns if columns.count(name) > 1]:
        raise InputError(f"{location}: two columns are called {duplicates[0]!r}")
    return columns


def convert_rows(batch: Any) -> Iterator[dict[str, Any]]:
    """Yield the rows of an Arrow record batch as the JSON objects that they were made from."""
    converters = {field.name: _make_converter(field.type) for field in batch.schema}
    active_converters = [(name, convert) for name, convert in converters.items() if convert]
    for row in batch.to_pylist():
        for name, convert in active_converters:
            row[name] = _convert_value(convert, row[name])
        yield row


def _make_converter(arrow_type: Any) -> _Converter | None:
    """Return None if `to_pylist` already gives the right value for this type."""
    import pyarrow

    if isinstance(arrow_type, pyarrow.JsonType):
        return _decode_json
    if pyarrow.types.is_struct(arrow_type):
        # A struct has the fields of all rows, as nulls in the rows that lacked them.
        members = {field.name: _make_converter(field.type) for field in arrow_type}
        return lambda struct: {
            name: _convert_value(members[name], value)
            for name, value in struct.items()
            if value is not None
        }
    if pyarrow.types.is_map(arrow_type):
        convert_item = _make_converter(arrow_type.item_type)
        return lambda pairs: {key: _convert_value(convert_item, value) for key, value in pairs}
    is_list = pyarrow.types.is_nested(arrow_type) and hasattr(arrow_type, "value_type")
    if is_list and (convert := _make_converter(arrow_type.value_type)):
        return lambda items: [_convert_value(convert, item) for item in items]
    return None


def _convert_value(convert: _Converter | None, value: Any) -> Any:
    return value if convert is None or value is None else convert(value)


def _decode_json(text: str) -> Any:
    """Decode `text` if it is valid JSON. Arrow does not validate values of its JSON type."""
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return text
