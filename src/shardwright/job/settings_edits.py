"""Edits of a run's `settings.toml`, which apply to its next job, whatever command starts it."""

import logging
import tomllib
from pathlib import Path
from typing import Any

from shardwright.checkpoint.run_directory import RunDirectory
from shardwright.errors import InputError
from shardwright.job.absolute_paths import find_absolute_paths
from shardwright.job.resume import is_inherited
from shardwright.settings.load import load_settings
from shardwright.settings.rules import LENGTH_KEYS
from shardwright.settings.run_record import SETTINGS_NAME, is_run_directory
from shardwright.settings.schema import Settings, flatten_keys

log = logging.getLogger(__name__)


def find_edits(requested: Settings, is_file_loaded: bool) -> dict[str, Any]:
    """Return the edited values that `requested` lacks. With `is_file_loaded`, it has them all.

    Raises InputError if an edit conflicts with `requested`, and neither is known to be newer.
    """
    run = RunDirectory.from_settings(requested)
    path = run.path / SETTINGS_NAME
    if not (path.is_file() and is_run_directory(run.path)):
        return {}
    generated_values = _read_generated_settings(run)
    if not generated_values:
        return {}
    try:
        edited = load_settings(path, {"run.dir": requested.run.dir})
    except InputError as error:
        raise InputError(
            f"{error}. Correct the file, or delete it to continue with the run's settings"
        ) from None
    file_values = edited.given()
    _report_removed_keys(path, generated_values, file_values)
    if is_file_loaded:
        return {}

    absolute_values = file_values | find_absolute_paths(edited)
    given = requested.given()
    edits = {}
    for key, value in file_values.items():
        if key == "run.dir" or value == generated_values.get(key):
            continue
        given_key = next((other for other in _list_equivalent_keys(key) if other in given), None)
        if given_key is None:
            edits[key] = absolute_values[key]
            log.info(f"Using the edited {key} from {path}.")
        elif given.get(key) == absolute_values[key]:
            continue
        elif generated_values.get(given_key, given[given_key]) == given[given_key]:
            # The command may be an older one that is run again, so neither is known to be newer.
            raise InputError(
                f"{key} was edited in {path}, and the command sets {given_key} to another "
                "value; make them equal, or remove it from the command"
            )
        else:
            log.warning(f"The command's {given_key} overrides the edited {key} in {path}.")
    return edits


def _read_generated_settings(run: RunDirectory) -> dict[str, Any]:
    """Return what `settings.toml` held before any edit, or nothing if that is unknown."""
    if run.record and run.record.settings_text:
        return flatten_keys(tomllib.loads(run.record.settings_text))
    return run.read_latest_settings()


def _report_removed_keys(
    path: Path, generated_values: dict[str, Any], file_values: dict[str, Any]
) -> None:
    removed_keys = [
        key
        for key in generated_values
        if (is_inherited(key) or key == "checkpoint.url")
        and file_values.keys().isdisjoint(_list_equivalent_keys(key))
    ]
    if removed_keys:
        log.warning(
            f"{path} no longer sets {', '.join(removed_keys)}. An unset key keeps the run's "
            "value; to change one, set it."
        )


def _list_equivalent_keys(key: str) -> tuple[str, ...]:
    """Return `key`, with the keys that set the same length in other units."""
    groups = ((steps_key, *other_keys) for steps_key, other_keys in LENGTH_KEYS.items())
    return next((group for group in groups if key in group), (key,))
