"""The field types and the base class of the settings sections."""

import re
from decimal import Decimal
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field
from pydantic.fields import FieldInfo

_COUNT_PATTERN = re.compile(r"(\d+(?:\.\d+)?(?:e\d\d?)?) *([kmbt]?)")
_SUFFIX_MULTIPLIERS = {"": 1, "k": 10**3, "m": 10**6, "b": 10**9, "t": 10**12}


def _convert_path_to_string(value: object) -> object:
    """Let Python callers pass a `Path` for a setting that holds a string."""
    return value.__fspath__() if hasattr(value, "__fspath__") else value


def _wrap_in_list(value: object) -> object:
    return value if isinstance(value, list | tuple) else [value]


def expand_count_suffix(value: object) -> object:
    """Convert a count such as "1.5B" or "2e9" to a number. Return any other value unchanged."""
    if isinstance(value, str) and (match := _COUNT_PATTERN.fullmatch(value.strip().lower())):
        return Decimal(match[1]) * _SUFFIX_MULTIPLIERS[match[2]]
    return value


Count = Annotated[int, BeforeValidator(expand_count_suffix)]
NonEmptyString = Annotated[str, BeforeValidator(_convert_path_to_string), Field(min_length=1)]
StringList = Annotated[list[NonEmptyString], BeforeValidator(_wrap_in_list)]


def define_setting(default: Any, description: str, **constraints: Any) -> Any:
    """Define a setting that has a fixed default."""
    return Field(default, description=description, **constraints)


def define_optional_setting(
    placeholder: Any, description: str, if_unset: str, **constraints: Any
) -> Any:
    """Define a setting that has no fixed default.

    Its attribute holds `placeholder` while it is unset. `if_unset` tells users what applies then.
    """
    extra: dict[str, Any] = {"unset": if_unset}
    return Field(placeholder, description=description, json_schema_extra=extra, **constraints)


def get_unset_description(field: FieldInfo) -> str | None:
    """Return the `if_unset` text of an optional setting, or None if it has a fixed default."""
    extra = field.json_schema_extra
    return str(extra["unset"]) if isinstance(extra, dict) else None


class SettingsSection(BaseModel):
    model_config = ConfigDict(
        extra="forbid", frozen=True, allow_inf_nan=False, populate_by_name=True
    )
