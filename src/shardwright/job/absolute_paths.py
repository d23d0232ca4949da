"""The absolute form of the paths in the settings."""

import glob
import os
from pathlib import Path
from typing import Any

from shardwright.architectures.presets import PRESETS
from shardwright.data.discovery import is_local_path
from shardwright.data.errors import redact_urls
from shardwright.errors import InputError
from shardwright.settings.schema import Settings

# These names are not paths, even if the working directory has a file with the same name.
_RESERVED_NAMES = (*PRESETS, "bytes", "none")


def find_absolute_paths(settings: Settings) -> dict[str, Any]:
    """Return the absolute value of each key that is set and may hold a local path."""
    given = settings.given()
    paths: dict[str, Any] = {}
    for key in given.keys() & {"run.dir", "data.cache", "train.offload_dir"}:
        paths[key] = _make_absolute(given[key])
    for key in given.keys() & {"run.from", "checkpoint.url"}:
        if redact_urls(given[key]) != given[key]:
            raise InputError(f"{key} is saved with the run; put its credentials in the environment")
        paths[key] = given[key] if "://" in given[key] else _make_absolute(given[key])
    for key in given.keys() & {"model.source", "data.tokenizer", "data.chat_template"}:
        if given[key] not in _RESERVED_NAMES and Path(_make_absolute(given[key])).exists():
            paths[key] = _make_absolute(given[key])
    for key in given.keys() & {"data.train", "data.valid"}:
        paths[key] = [_make_data_entry_absolute(entry) for entry in given[key]]
    return paths


def _make_absolute(path: str) -> str:
    return str(Path(os.path.expanduser(path)).absolute())


def _make_data_entry_absolute(entry: str) -> str:
    """Make a path or a glob absolute. In a glob, the working directory is escaped."""
    if not is_local_path(entry):
        return entry
    is_literal = Path(_make_absolute(entry)).exists() or glob.escape(entry) == entry
    if is_literal:
        return _make_absolute(entry)
    return str(Path(glob.escape(os.getcwd()), os.path.expanduser(entry)))
