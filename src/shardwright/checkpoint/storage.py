"""Committing, listing and pruning checkpoints, on a disk or in object storage."""

import contextlib
import logging
import re
import uuid
from collections.abc import Container, Iterator
from pathlib import Path
from typing import Any

from shardwright import files
from shardwright.checkpoint.manifest import FILE_NAME as MANIFEST_FILE
from shardwright.checkpoint.manifest import DamagedCheckpointError, Manifest, Progress
from shardwright.errors import InputError

log = logging.getLogger(__name__)


class CheckpointStorage:
    """A directory of checkpoints named `step-N`.

    A checkpoint is committed and deleted with a rename, so readers never see an incomplete one.
    """

    def __init__(self, path: Path) -> None:
        self.path = path

    def get_directory(self, step: int) -> Path:
        return self.path / f"step-{step}"

    def get_partial_directory(self, step: int) -> Path:
        """Return the path during a save or a deletion, which `list_steps` does not count."""
        return self.path / f".step-{step}"

    def list_steps(self) -> list[int]:
        """Return the steps that have a checkpoint, newest first."""
        steps = (_parse_step(directory) for directory in self._find_committed_directories())
        return sorted((step for step in steps if step), reverse=True)

    def list_directories(self) -> list[Path]:
        """Return the checkpoints, newest first."""
        return [self.get_directory(step) for step in self.list_steps()]

    def get_last_save_time(self) -> float:
        """Return the modification time of the newest checkpoint, or 0 if there is none."""
        directories = self.list_directories()
        return (directories[0] / MANIFEST_FILE).stat().st_mtime if directories else 0

    def read_newest_settings(self) -> dict[str, Any]:
        """Return the settings of the newest checkpoint whose manifest is valid, if any."""
        for directory in self.list_directories():
            with contextlib.suppress(DamagedCheckpointError):
                return Manifest.read(directory).settings
        return {}

    def list_incomplete_directories(self) -> list[Path]:
        """Return the directories of interrupted saves and deletions."""
        return [path for path in self.path.glob(".step-*") if _parse_step(path)]

    def resume_from_step(self, step: int, reason: str) -> None:
        """Delete incomplete checkpoints, and rename those after `step` to `REASON-step-N-ID`."""
        for directory in self.list_incomplete_directories():
            _remove_checkpoint(directory)
        for saved_step in self.list_steps():
            if saved_step > step:
                new_name = f"{reason}-step-{saved_step}-{uuid.uuid4().hex[:6]}"
                self._move_directory(self.get_directory(saved_step), self.path / new_name)

    def commit_checkpoint(self, manifest: Manifest) -> None:
        """Write `manifest` to the partial directory, publish it, and prune old checkpoints."""
        step = manifest.progress.step
        manifest.write(self.get_partial_directory(step))
        self._publish_checkpoint(step)
        keep = manifest.settings["checkpoint.keep"]
        keep_every = manifest.settings.get("checkpoint.keep_every", 0)
        # A directory with a later step's name is not this job's, and does not count towards `keep`.
        steps = [saved_step for saved_step in self.list_steps() if saved_step <= step]
        protected_steps = {*steps[:keep], *_find_steps_before_spikes(steps, manifest.progress)}
        self.prune_checkpoints(keep, keep_every, protected_steps)

    def abort_save(self, step: int) -> None:
        """Delete the files of a failed save. If that fails too, the next job deletes them."""
        with contextlib.suppress(Exception):
            if step not in self.list_steps():
                files.remove_tree(self.get_partial_directory(step))

    def prune_checkpoints(
        self, keep: int, keep_every: int, protected_steps: Container[int] = ()
    ) -> None:
        """Delete all but the newest `keep`, multiples of `keep_every`, and `protected_steps`."""
        for step in self.list_steps()[keep:]:
            is_periodic = keep_every and step % keep_every == 0
            if not (is_periodic or step in protected_steps or self._must_keep(step)):
                self._unpublish_checkpoint(step)
                _remove_checkpoint(self.get_partial_directory(step))

    def _must_keep(self, step: int) -> bool:
        """Return whether its own `checkpoint.keep_every` keeps a checkpoint, or it was modified."""
        directory = self.get_directory(step)
        try:
            manifest = Manifest.read(directory)
        except InputError:
            return directory.is_file() or any(directory.iterdir())
        keep_every = manifest.settings.get("checkpoint.keep_every")
        if manifest.progress.step != step or (keep_every and step % keep_every == 0):
            return True
        expected_names = {MANIFEST_FILE, *(name.partition("/")[0] for name in manifest.files)}
        added_names = {path.name for path in directory.iterdir()} - expected_names
        return any(not name.startswith(".") for name in added_names)

    def _find_committed_directories(self) -> Iterator[Path]:
        return self.path.glob("step-*")

    def _publish_checkpoint(self, step: int) -> None:
        files.commit_path(self.get_partial_directory(step), self.get_directory(step))

    def _unpublish_checkpoint(self, step: int) -> None:
        self.get_directory(step).rename(self.get_partial_directory(step))

    def _move_directory(self, source: Path, destination: Path) -> None:
        source.rename(destination)


class _ObjectStorage(CheckpointStorage):
    """Object storage has no atomic rename, so a checkpoint is committed once it has a manifest."""

    def get_partial_directory(self, step: int) -> Path:
        return self.get_directory(step)

    def list_incomplete_directories(self) -> list[Path]:
        committed_steps = self.list_steps()
        return [
            path
            for path in self.path.glob("step-*")
            if (step := _parse_step(path)) and step not in committed_steps
        ]

    def _find_committed_directories(self) -> Iterator[Path]:
        return (path.parent for path in self.path.glob(f"step-*/{MANIFEST_FILE}"))

    def _publish_checkpoint(self, step: int) -> None:
        """Writing the manifest has already published it."""

    def _unpublish_checkpoint(self, step: int) -> None:
        (self.get_directory(step) / MANIFEST_FILE).unlink()

    def _move_directory(self, source: Path, destination: Path) -> None:
        source.move(destination)


def open_storage(path: Path) -> CheckpointStorage:
    return _ObjectStorage(path) if files.is_remote(path) else CheckpointStorage(path)


def _find_steps_before_spikes(steps: list[int], progress: Progress) -> set[int]:
    """Return those of `steps` that are the last before a loss spike, or before a current rise.

    The update before the first high loss may be its cause, so the last one before that counts too.
    """
    return {
        max((step for step in steps if step <= first_high_step - distance), default=0)
        for first_high_step in filter(None, [*progress.spike_starts, progress.rise_start])
        for distance in (1, 2)
    }


def _remove_checkpoint(path: Path) -> None:
    """Delete `path`. The target of a symlink belongs to the user, and is kept."""
    if not files.is_remote(path) and path.is_symlink():
        path.unlink()
    else:
        files.remove_tree(path)


def _parse_step(directory: Path) -> int:
    """Return the step in the name of `directory`, or 0 if it is not named like a checkpoint."""
    match = re.fullmatch(r"\.?step-([1-9]\d*)", directory.name)
    return int(match[1]) if match else 0


def find_newest_readable(directories: list[Path]) -> tuple[list[Path], Manifest]:
    """Find the first of `directories` whose manifest and model files are valid.

    Returns `directories` from that one on, and its manifest. Shard files are not verified.
    """
    for index, directory in enumerate(directories):
        try:
            manifest = Manifest.read(directory)
            problem = manifest.find_damage(directory, manifest.model_files)
        except DamagedCheckpointError as error:
            problem = str(error)
        if not problem:
            return directories[index:], manifest
        report_damaged_checkpoint(problem, directories[index + 1 :])
    raise AssertionError("directories must not be empty")


def report_damaged_checkpoint(problem: str, older_directories: list[Path]) -> None:
    """Log `problem`, or raise DamagedCheckpointError if there is no older checkpoint."""
    if not older_directories:
        raise DamagedCheckpointError(
            f"damaged checkpoint: {problem}; there is no older one to fall back on"
        )
    log.warning(f"Damaged checkpoint: {problem}. Trying {older_directories[0]} instead.")
