"""Staging an export, so that it appears only when complete and can be retried if interrupted."""

import contextlib
import re
import shutil
from collections.abc import Collection, Iterator
from pathlib import Path

from shardwright import files
from shardwright.errors import InputError

_STAGING_NAME_PATTERN = re.compile(r"\.export(-[0-9a-f]{6})?")
_CONTENT_DIRECTORY = "content"
_JOURNAL_FILE = "journal.json"
_LOCK_FILE = "lock"


def check_output_directory(output_directory: Path) -> None:
    """Raise InputError if the path holds anything but the files of an interrupted export."""
    if output_directory.exists() and (
        not output_directory.is_dir()
        or set(output_directory.iterdir()) - _find_stale_paths(output_directory)
    ):
        raise InputError(f"{output_directory} exists and is not empty; export does not overwrite")


def _find_stale_paths(output_directory: Path) -> set[Path]:
    """Return the staging directories, with the files that an unfinished one has moved out."""
    stale_paths = set()
    for staging in output_directory.iterdir():
        if _STAGING_NAME_PATTERN.fullmatch(staging.name) and staging.is_dir():
            stale_paths.add(staging)
            if (staging / _JOURNAL_FILE).exists() and any((staging / _CONTENT_DIRECTORY).glob("*")):
                moved_names = files.read_json(staging / _JOURNAL_FILE)["names"]
                stale_paths |= {
                    path for path in output_directory.iterdir() if path.name in moved_names
                }
    return stale_paths


@contextlib.contextmanager
def stage_directory(output_directory: Path, last_names: Collection[str]) -> Iterator[Path]:
    """Yield a directory to fill, then move its files to `output_directory`, `last_names` last.

    It is inside `output_directory`, which may be a mount point and so cannot be replaced.
    """
    existed = output_directory.exists()
    staging = output_directory / ".export"
    staging.mkdir(parents=True, exist_ok=True)
    with contextlib.ExitStack() as stack:
        try:
            with contextlib.suppress(InputError):  # the file system has no locks
                stack.enter_context(files.lock_file(staging / _LOCK_FILE, wait=False))
        except BlockingIOError:
            raise InputError(f"another export is writing {output_directory}") from None
        try:
            check_output_directory(output_directory)
            _remove_stale_paths(output_directory, staging)
            content_directory = staging / _CONTENT_DIRECTORY
            content_directory.mkdir()
            yield content_directory
            paths = sorted(content_directory.iterdir(), key=lambda path: path.name in last_names)
            journal = {"names": [path.name for path in paths]}
            files.write_atomically(staging / _JOURNAL_FILE, files.serialize_json(journal))
            for path in paths:
                files.commit_path(path, output_directory / path.name)
        finally:
            _remove_stale_paths(output_directory, staging)
            stack.close()  # on NFS, an open file would keep its directory
            shutil.rmtree(staging, ignore_errors=True)
            if not existed and not any(output_directory.iterdir()):
                output_directory.rmdir()


def _remove_stale_paths(output_directory: Path, staging: Path) -> None:
    """Remove all but the lock file. The content, which marks an unfinished export, goes last."""
    stale_paths = _find_stale_paths(output_directory) - {staging}
    for path in (*stale_paths, staging / _JOURNAL_FILE, staging / _CONTENT_DIRECTORY):
        if path.is_dir():
            shutil.rmtree(path)
        else:
            path.unlink(missing_ok=True)
