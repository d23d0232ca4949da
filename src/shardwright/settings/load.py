"""Parsing settings from a TOML file and overrides, and formatting them as TOML."""

import os
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import tomli_w
from pydantic import ValidationError

from shardwright.errors import InputError, format_suggestion
from shardwright.settings.other_trainers import suggest_equivalent
from shardwright.settings.rules import LENGTH_KEYS, check_length_units
from shardwright.settings.run_record import resolve_run_directory
from shardwright.settings.schema import Settings, flatten_keys, nest_keys

SettingsSource = Settings | Mapping[str, Any] | str | os.PathLike[str] | None

MAX_FILE_BYTES = 16 << 20


def load_settings(source: SettingsSource, overrides: Mapping[str, Any]) -> Settings:
    """Merge `overrides` over `source`, and validate the result.

    Mappings may nest by section or use dotted keys. A value of None unsets its key.
    """
    overrides = flatten_keys(overrides)
    file_prefix = ""
    if isinstance(source, Settings):
        base = source.given()
    elif source is None or isinstance(source, Mapping):
        base = flatten_keys(source or {})
    else:
        file_prefix = f"{source}: "
        base = flatten_keys(_read_toml(Path(source)))
        declared_directory = base.get("run.dir")
        if "run.dir" not in overrides and isinstance(declared_directory, str | None):
            base["run.dir"] = resolve_run_directory(Path(source), declared_directory)
    values = _merge_values(base, overrides)

    def create_error(key: str, message: str) -> InputError:
        return InputError(message if key in overrides else file_prefix + message)

    fields = dict(Settings.keys_and_fields())
    for key, value in values.items():
        if key not in fields:
            raise create_error(key, describe_unknown_key(key))
        if isinstance(value, bool):  # Pydantic would convert it to 0 or 1.
            message = f"{key} = {str(value).lower()}: it is not a true or false setting"
            raise create_error(key, message)
    try:
        settings = Settings.model_validate(nest_keys(values))
    except ValidationError as error:
        raise create_error(*_describe_validation_error(error)) from None
    check_length_units(settings)
    return settings


def _merge_values(base: dict[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Return `base` with `overrides`. A length in one unit also overrides those in other units."""
    for steps_key, other_keys in LENGTH_KEYS.items():
        equivalent_keys = (steps_key, *other_keys)
        if any(overrides.get(key) is not None for key in equivalent_keys):
            base = {key: value for key, value in base.items() if key not in equivalent_keys}
    return {key: value for key, value in {**base, **overrides}.items() if value is not None}


def _describe_validation_error(error: ValidationError) -> tuple[str, str]:
    """Return the key of the first invalid value, and a one-line message about it."""
    details = error.errors()[0]
    key = ".".join(map(str, details["loc"][:2]))
    if details["input"] == "":
        reason = "it must not be empty"
    else:
        reason = details["msg"].removeprefix("Value error, ")
        reason = reason.replace("Input should", "it should").replace("Value", "it")
    return key, f"{key} = {details['input']!r:.80}: {reason}"


def describe_unknown_key(key: str) -> str:
    """Return the error message for `key`, with the setting that the user probably means."""
    known_keys = [known_key for known_key, _ in Settings.keys_and_fields()]
    section_name, _, name = key.lower().replace("-", "_").rpartition(".")
    # The right name in the wrong section is a likelier mistake than a misspelling.
    matching_keys = [known_key for known_key in known_keys if known_key.endswith(f".{name}")]
    suggestion = (
        f"; did you mean {matching_keys[0]}?" if matching_keys else suggest_equivalent(name)
    )
    if not suggestion and section_name not in Settings.model_fields:
        suggestion = suggest_equivalent(section_name)  # For example, zero_optimization.stage.
    return f"unknown setting {key}{suggestion or format_suggestion(key, known_keys)}"


def _read_toml(path: Path) -> dict[str, Any]:
    try:
        if path.stat().st_size > MAX_FILE_BYTES:
            raise InputError(f"{path} is too large for a settings file")
        return tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text; save it as UTF-8") from None
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise InputError(f"{path} is not valid TOML: {error}") from None


def format_toml(settings: Settings) -> str:
    """Return the text of a run's `settings.toml`.

    It omits the keys that would prevent the file from resuming the run with another rank count.
    """
    values = settings.in_force()
    for key in ("train.stop_after", "cluster.devices_per_host"):
        values.pop(key, None)
    parallel = settings.parallel
    shards_over_all_ranks = parallel.shard * parallel.tp * parallel.pp == parallel.ranks
    if shards_over_all_ranks:  # An unset parallel.shard means the same.
        values.pop("parallel.shard", None)
    return tomli_w.dumps(nest_keys(values))
