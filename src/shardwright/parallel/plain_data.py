"""A JSON encoding of the values that ranks exchange. Decoding it never runs code from the sender.

Scalars and lists are themselves. Every other value is an object with one key, which is the name of
its type: a built-in type, a dtype, or one of Shardwright's pydantic models, named tuples,
enums or errors.
"""

import base64
import enum
import json
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from pydantic import BaseModel

from shardwright.errors import InputError, RunError

_PACKAGE_PREFIX = "shardwright."
_DTYPES = {str(item): item for item in vars(torch).values() if type(item) is torch.dtype}
_BUILTIN_DECODERS: dict[str, Callable[[Any], Any]] = {
    "tuple": tuple,
    "set": set,
    "dict": dict,
    "bytes": base64.b64decode,
    "path": Path,
    "dtype": _DTYPES.__getitem__,
}


def encode_value(value: object) -> bytes:
    """Raises TypeError if `value` holds anything but plain data."""
    return json.dumps(_to_json(value), separators=(",", ":")).encode()


def decode_value(payload: bytes) -> Any:
    try:
        return json.loads(payload, object_hook=_from_json)
    except (ValueError, TypeError, KeyError, RecursionError) as error:
        raise RunError(f"a message from another rank is not valid plain data: {error}") from None


def _to_json(value: object) -> object:
    if isinstance(value, np.generic):
        value = value.item()
    if value is None or (isinstance(value, str | int | float) and not isinstance(value, enum.Enum)):
        return value
    value_type = type(value)
    if isinstance(value, InputError | RunError):  # a user's subclass arrives as its base class
        value_type = next(filter(_is_record_type, value_type.__mro__))
    if _is_record_type(value_type):
        return {f"{value_type.__module__}:{value_type.__name__}": _to_json(_get_fields(value))}
    if isinstance(value, list):
        return [_to_json(item) for item in value]
    if isinstance(value, tuple | set):
        type_name = "tuple" if isinstance(value, tuple) else "set"
        return {type_name: [_to_json(item) for item in value]}
    if isinstance(value, dict):
        return {"dict": [[_to_json(key), _to_json(item)] for key, item in value.items()]}
    if isinstance(value, bytes):
        return {"bytes": base64.b64encode(value).decode()}
    if isinstance(value, Path):
        return {"path": str(value)}
    if isinstance(value, torch.dtype):
        return {"dtype": str(value)}
    raise TypeError(f"{value_type.__name__} is not plain data, so it cannot be sent to other ranks")


def _get_fields(record: Any) -> object:
    if isinstance(record, BaseModel):  # unset fields stay unset, unless they were changed in place
        fields = type(record).model_fields
        return {
            name: value
            for name, value in record
            if name in record.model_fields_set
            or value != fields[name].get_default(call_default_factory=True)
        }
    if isinstance(record, enum.Enum):
        return [record.value]
    return [str(record)] if isinstance(record, Exception) else list(record)


def _from_json(tagged: dict[str, Any]) -> object:
    ((type_name, content),) = tagged.items()
    if type_name in _BUILTIN_DECODERS:
        return _BUILTIN_DECODERS[type_name](content)
    module_name, _, class_name = type_name.partition(":")
    module = sys.modules.get(module_name) if module_name.startswith(_PACKAGE_PREFIX) else None
    record_type = vars(module).get(class_name) if module else None
    if not (isinstance(record_type, type) and _is_record_type(record_type)):
        raise TypeError(f"{type_name!r} is not a type that ranks exchange")
    if issubclass(record_type, BaseModel):
        return record_type.model_validate(content, by_name=True)
    return record_type(*content)


def _is_record_type(candidate: type) -> bool:
    return candidate.__module__.startswith(_PACKAGE_PREFIX) and issubclass(
        candidate, BaseModel | tuple | enum.Enum | InputError | RunError
    )
