"""Detecting that data files have changed between being hashed and being tokenized."""

import os
from collections.abc import Sequence
from pathlib import Path

from shardwright import files
from shardwright.data.discovery import DataFile, find_files
from shardwright.data.errors import TransientInputError
from shardwright.errors import InputError


class SourceSnapshot:
    """The state of the files of `setting` at the time when the key of their store was computed."""

    def __init__(self, setting: str, data_files: Sequence[DataFile], cache_directory: Path) -> None:
        self.setting = setting
        self.data_files = data_files
        self._cache_directory = cache_directory
        self.local_paths = [Path(file.name) for file in data_files if not file.filesystem]
        self._versions = [_get_local_version(file) for file in data_files]
        self.content_hash = files.compute_content_hash(self.local_paths, cache_directory)

    def check_local_files(self, indices: slice = slice(None)) -> None:
        """Raise if a local file in `data_files[indices]` has a new size or modification time."""
        for file, version in zip(self.data_files[indices], self._versions[indices], strict=True):
            if _get_local_version(file) != version:
                raise self._make_error(file.name)

    def check_unchanged(self) -> None:
        """Raise if any file differs, also on a server or with its modification time preserved."""
        self.check_local_files()
        if files.compute_content_hash(self.local_paths, self._cache_directory) != self.content_hash:
            raise self._make_error(
                self.data_files[0].name if len(self.data_files) == 1 else "a file"
            )
        remote_files = [file for file in self.data_files if file.filesystem]
        patterns = list(dict.fromkeys(file.pattern for file in remote_files))
        try:
            current_files = find_files(
                self.setting, patterns, self._cache_directory, all_splits=True
            )
        except InputError as error:
            raise TransientInputError(str(error)) from None
        versions = {file.url: file.version for file in current_files}
        for file in remote_files:
            if versions.get(file.url) != file.version:
                raise self._make_error(file.name)

    def _make_error(self, name: str) -> InputError:
        return InputError(
            f"{self.setting}: {name} changed while it was being tokenized; "
            "run the command again when nothing is writing to it"
        )


def _get_local_version(file: DataFile) -> tuple[int, int] | None:
    """Return the size and modification time, or None if `file` is remote or deleted."""
    if file.filesystem or not os.path.exists(file.name):
        return None
    status = os.stat(file.name)
    return status.st_size, status.st_mtime_ns
