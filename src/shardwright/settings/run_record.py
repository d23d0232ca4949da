"""A run directory's `run.json`, and what can be recovered from its other files without it."""

import contextlib
import os
import tomllib
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError

from shardwright import checksummed_json, files
from shardwright.errors import InputError

FORMAT = 1
RECORD_NAME = "run.json"
SETTINGS_NAME = "settings.toml"
_MANIFEST_PATTERN = "checkpoints/step-*/manifest.json"
_KEYS_WITHOUT_CHECKSUM = {"format", "checkpoints"}  # The first releases wrote only these.


class RunRecord(BaseModel):
    """The state of a run directory when its latest job started."""

    format: int = FORMAT
    checkpoints: str = ""  # checkpoint.url
    has_checkpoints: bool | None = None  # None if not recorded
    job_id: str = ""
    device_count: int = 0  # GPUs or CPU cores available to a job on one host; 0 if not recorded
    directories: list[str] = []  # every run.dir that the run has had
    settings: dict[str, Any] = {}  # the effective settings, by key
    settings_text: str = ""  # settings.toml as generated; any difference is the user's edit

    def write(self, run_directory: Path) -> None:
        checksummed_json.write_record(run_directory / RECORD_NAME, self.model_dump(mode="json"))


def read_run_record(run_directory: Path) -> RunRecord | None:
    """Return None if the record is missing or damaged. A later format raises InputError."""
    path = run_directory / RECORD_NAME
    try:
        content = files.load_json_object(path)
    except (FileNotFoundError, NotADirectoryError, InputError):
        return None
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror or error}") from None
    needs_no_checksum = content.keys() <= _KEYS_WITHOUT_CHECKSUM and content.get("format") == FORMAT
    if needs_no_checksum or checksummed_json.verify_record(content, FORMAT, path):
        with contextlib.suppress(ValidationError):
            return RunRecord.model_validate(content)
    return None


def is_run_directory(directory: Path) -> bool:
    """Return whether a job has trained in `directory`, even if one of its files is damaged."""
    with contextlib.suppress(InputError):
        if read_run_record(directory):
            return True
    if not os.path.isfile(directory / SETTINGS_NAME):
        return False
    has_logs = os.path.isfile(directory / "logs" / "starts.jsonl")
    return has_logs or bool(_read_manifest_directories(directory, limit=1))


def find_checkpoint_url(run_directory: Path) -> str:
    """Return the run's `checkpoint.url`, or "" if its checkpoints are in `run_directory`."""
    if record := read_run_record(run_directory):
        return record.checkpoints
    with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
        text = (run_directory / SETTINGS_NAME).read_text(encoding="utf-8-sig")
        url = tomllib.loads(text)["checkpoint"]["url"]
        if is_run_directory(run_directory):
            return str(url)
    return ""


def list_former_directories(run_directory: Path) -> list[str]:
    """Return every `run.dir` that the run is known to have had."""
    record = read_run_record(run_directory)
    if record and record.directories:
        return record.directories
    return _read_manifest_directories(run_directory)


def _read_manifest_directories(run_directory: Path, limit: int | None = None) -> list[str]:
    directories: list[str] = []
    for path in run_directory.glob(_MANIFEST_PATTERN):
        with contextlib.suppress(InputError, KeyError, TypeError):
            directories.append(str(files.read_json(path)["settings"]["run.dir"]))
        if len(directories) == limit:
            break
    return list(dict.fromkeys(directories))


def resolve_run_directory(settings_path: Path, declared: str | None) -> str | None:
    """Return the `run.dir` of a settings file in which it has the value `declared`.

    The file in a run directory that was copied or moved still names the old path, but refers to
    the directory that contains it.
    """
    directory = settings_path.parent.resolve()
    is_generated = settings_path.name == SETTINGS_NAME
    declared_path = os.path.realpath(os.path.expanduser(declared)) if declared else None
    if declared_path == str(directory) or not is_run_directory(directory):
        return declared
    if declared is None:
        return str(directory) if is_generated else None
    former_paths = set(map(os.path.realpath, list_former_directories(directory)))
    if declared_path in former_paths or (is_generated and not former_paths):
        return str(directory)
    if is_generated:
        raise InputError(
            f"{settings_path}: run.dir = {declared!r}, but this file belongs to the run in "
            f"{directory}; pass --run.dir to choose one"
        )
    return declared
