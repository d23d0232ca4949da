"""Writing a run's `settings.toml`, which the user may edit at any time."""

import contextlib
import logging
import shutil
import time
import tomllib
from pathlib import Path

from shardwright import files
from shardwright.errors import InputError
from shardwright.settings.load import load_settings
from shardwright.settings.run_record import SETTINGS_NAME
from shardwright.settings.schema import flatten_keys

log = logging.getLogger(__name__)


def read_settings_file(run_directory: Path) -> bytes | None:
    with contextlib.suppress(FileNotFoundError, NotADirectoryError):
        return (run_directory / SETTINGS_NAME).read_bytes()
    return None


def read_retention_edits(run_directory: Path, generated_text: str) -> dict[str, int] | None:
    """Return the edited `checkpoint.keep` and `keep_every`, or None if the file is not readable."""
    try:
        text = (run_directory / SETTINGS_NAME).read_text(encoding="utf-8-sig")
        current = flatten_keys(tomllib.loads(text))
        generated = flatten_keys(tomllib.loads(generated_text))
        edits: dict[str, object] = {
            name: current[name]
            for name in ("checkpoint.keep", "checkpoint.keep_every")
            if name in current and current[name] != generated.get(name)
        }
        return load_settings(edits, {}).given()
    except (OSError, ValueError, InputError):
        return None


def update_settings_file(
    run_directory: Path, new_text: str, previous_text: str, content_at_start: bytes | None
) -> bool:
    """Update the file, last generated as `previous_text`, to `new_text`. Back up any edits.

    Returns False, and leaves the file for the next job, if it was edited after this job read it
    as `content_at_start`.
    """
    path = run_directory / SETTINGS_NAME
    content = read_settings_file(run_directory)
    if content is not None:
        with contextlib.suppress(ValueError):  # not valid TOML
            if tomllib.loads(content.decode("utf-8-sig")) == tomllib.loads(new_text):
                return True  # not rewriting it keeps the user's comments
        if content != previous_text.encode():
            if content != content_at_start:
                return False
            backup_path = run_directory / "logs" / f"settings-{time.time_ns()}.toml"
            shutil.copy(path, backup_path)
            log.info(f"Updating {path}; its previous content is in {backup_path}.")
    files.write_atomically(path, new_text.encode())
    return True
