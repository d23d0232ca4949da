"""The default value of `run.dir`."""

import os
import re
import time
from pathlib import Path
from typing import Any

from shardwright.files import compute_digest
from shardwright.job.resume import is_result_neutral
from shardwright.settings.run_record import list_former_directories
from shardwright.settings.schema import Settings


def compute_run_directory(requested: Settings) -> str:
    """Return a path in `runs/` whose name has a hash of the settings that affect the result."""
    # Values that equal their defaults are omitted, so that adding a setting changes no hash.
    fixed_defaults = Settings().in_force()
    hashed_values = {
        key: value
        for key, value in requested.given().items()
        if not is_result_neutral(key) and value != fixed_defaults.get(key)
    }
    model_name = re.sub(r"[^\w.-]", "-", Path(requested.model.source).name) or "branch"
    return str(Path("runs", f"{model_name}-{compute_digest(hashed_values)[:8]}").absolute())


def find_default_run_directory(requested: Settings) -> str:
    """Return the directory in `runs/` that the same command started, else a new one's path.

    The hash in its name covers absolute paths, which change if the working directory is moved or
    copied. So each run is also compared with the hash for its former working directories.
    """
    default = Path(compute_run_directory(requested))
    if default.exists() or not default.parent.is_dir():
        return str(default)
    prefix = default.name.rpartition("-")[0]
    for candidate in sorted(default.parent.glob(f"{prefix}-*")):
        for former_directory in list_former_directories(candidate):
            former_working_directory = str(Path(former_directory).parent.parent)
            former_values = {
                key: _relocate_paths(value, former_working_directory)
                for key, value in requested.given().items()
            }
            former_default = compute_run_directory(requested.replace(former_values))
            if Path(former_default).name == candidate.name:
                return str(candidate)
    return str(default)


def create_unique_run_path(model_name: str) -> str:
    """Return a path in `runs/` whose name has the current time and a random suffix."""
    name = f"{model_name}-{time.strftime('%Y%m%d-%H%M%S')}-{os.urandom(2).hex()}"
    return str(Path("runs", name).absolute())


def _relocate_paths(value: Any, working_directory: str) -> Any:
    """Return `value` with paths under the current directory moved to `working_directory`."""
    if isinstance(value, list):
        return [_relocate_paths(item, working_directory) for item in value]
    if isinstance(value, str) and Path(value).is_relative_to(os.getcwd()):
        return str(Path(working_directory, Path(value).relative_to(os.getcwd())))
    return value
