"""Checkpoint storage outside a run directory belongs to one run, which `.owner.json` names.

Copying a run directory copies its `checkpoint.url` or its symlink to the storage. Without an owner,
the copy would prune the original's checkpoints.
"""

import os
import socket
from pathlib import Path

from pydantic import BaseModel, ValidationError

from shardwright import checksummed_json, files
from shardwright.checkpoint.storage import CheckpointStorage
from shardwright.errors import InputError, RunError
from shardwright.settings.run_record import find_checkpoint_url, is_run_directory

FORMAT = 1
OWNER_FILE_NAME = ".owner.json"


class StorageOwner(BaseModel):
    format: int = FORMAT
    storage: str  # differs from the actual location if the checkpoints were copied with this file
    run_directory: str
    host: str
    inode: int | None = None  # of the run directory; renaming it keeps this, and copying does not
    job_id: str = ""


def locate_storage(run_directory: Path, url: str) -> Path:
    return files.resolve_location(url or run_directory / "checkpoints")


def needs_owner(storage: CheckpointStorage, run_directory: Path) -> bool:
    """Return whether `storage` is outside `run_directory`."""
    if files.is_remote(storage.path):
        return True
    return not storage.path.resolve().is_relative_to(run_directory.resolve())


def check_owner(storage: CheckpointStorage, run_directory: Path) -> None:
    """Raise InputError unless the run in `run_directory` may write to `storage`."""
    owner = _read_owner(storage) or _infer_owner(storage)
    candidates = [Path(owner.run_directory)] if owner else []
    if not files.is_remote(storage.path):
        candidates.append(storage.path.resolve().parent)  # it may be a run's default storage
    for candidate in candidates:
        if _uses_storage(candidate, storage) and not os.path.samefile(candidate, run_directory):
            raise InputError(
                f"checkpoint.url: {_normalize_path(storage.path)} belongs to the run in "
                f"{candidate}. Copy the checkpoints and set checkpoint.url to the copy, or branch "
                "with run.from and another run.dir"
            )
    if owner is None or owner.run_directory == str(run_directory.resolve()):
        return
    if owner.inode != run_directory.stat().st_ino and not _is_known_to_be_deleted(owner):
        raise InputError(
            f"checkpoint.url: {owner.storage} belongs to the run in {owner.run_directory} on "
            f"{owner.host}. If this run replaces it, delete {storage.path / OWNER_FILE_NAME}; "
            "otherwise set another checkpoint.url"
        )


def write_owner(storage: CheckpointStorage, run_directory: Path, job_id: str) -> None:
    owner = StorageOwner(
        storage=_normalize_path(storage.path),
        run_directory=str(run_directory.resolve()),
        host=socket.gethostname(),
        inode=run_directory.stat().st_ino,
        job_id=job_id,
    )
    files.make_directory(storage.path)
    checksummed_json.write_record(storage.path / OWNER_FILE_NAME, owner.model_dump())


def check_still_owner(storage: CheckpointStorage, job_id: str) -> None:
    """Raise RunError if a later job owns `storage`. Object storage has no locks to prevent that."""
    owner = _read_owner(storage)
    if owner and owner.job_id != job_id:
        raise RunError(
            f"checkpoint.url: the job in {owner.run_directory} on {owner.host} has taken over "
            f"{owner.storage}, so this job does not write to it"
        )


def _read_owner(storage: CheckpointStorage) -> StorageOwner | None:
    """Return None if the file is missing, damaged, or was written for another location."""
    path = storage.path / OWNER_FILE_NAME
    try:
        content = files.load_json_object(path)
        owner = StorageOwner.model_validate(content)
    except (FileNotFoundError, InputError, ValidationError):
        return None
    is_valid = checksummed_json.verify_record(content, FORMAT, path)
    return owner if is_valid and owner.storage == _normalize_path(storage.path) else None


def _infer_owner(storage: CheckpointStorage) -> StorageOwner | None:
    """Return the run that wrote the newest checkpoint, for storage without an owner file."""
    run_directory = storage.read_newest_settings().get("run.dir")
    if not run_directory:
        return None
    return StorageOwner(
        storage=_normalize_path(storage.path),
        run_directory=run_directory,
        host=socket.gethostname(),
    )


def _uses_storage(run_directory: Path, storage: CheckpointStorage) -> bool:
    if not is_run_directory(run_directory):
        return False
    used_path = locate_storage(run_directory, find_checkpoint_url(run_directory))
    return _normalize_path(used_path) == _normalize_path(storage.path)


def _is_known_to_be_deleted(owner: StorageOwner) -> bool:
    """Return whether the owner's directory would be visible from this process if it existed."""
    try:
        os.listdir(owner.run_directory)
    except PermissionError:
        return False
    except OSError:
        pass
    return owner.host == socket.gethostname()


def _normalize_path(path: Path) -> str:
    return str(path).rstrip("/") if files.is_remote(path) else str(path.resolve())
