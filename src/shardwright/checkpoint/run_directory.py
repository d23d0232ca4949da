"""The run directory: its lock, its record and settings files, and its checkpoint storage."""

import contextlib
import logging
import os
import shutil
import uuid
import weakref
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from shardwright import files
from shardwright.checkpoint import ownership
from shardwright.checkpoint.manifest import FILE_NAME as MANIFEST_FILE
from shardwright.checkpoint.manifest import Manifest
from shardwright.checkpoint.settings_file import read_retention_edits, update_settings_file
from shardwright.checkpoint.storage import open_storage
from shardwright.errors import InputError, RunError, TransientError
from shardwright.settings import run_record
from shardwright.settings.load import format_toml
from shardwright.settings.run_record import RunRecord, is_run_directory, read_run_record
from shardwright.settings.schema import Settings

log = logging.getLogger(__name__)


class RunDirectory:
    """The directory `run.dir`. Construction only reads it.

    A job holds `acquire_lock`, and calls `begin_job` before its first step. It calls
    `check_before_save` before each save, and `record_save` after it.
    """

    def __init__(self, path: Path, url: str = "") -> None:
        """Checkpoints are stored at `url`, by default in the location that the run last used."""
        self.path = path
        self.metrics_path = path / "metrics.jsonl"
        self.logs_directory = path / "logs"
        self._settings_path = path / run_record.SETTINGS_NAME
        self._record_path = path / run_record.RECORD_NAME
        self.record = read_run_record(path)
        self._previous_url = (
            self.record.checkpoints if self.record else run_record.find_checkpoint_url(path)
        )
        self.checkpoint_url = url or self._previous_url
        self.checkpoints = open_storage(ownership.locate_storage(path, self.checkpoint_url))
        self._descriptor: int | None = None  # of the directory, opened by `begin_job`
        self._retention_edits: dict[str, int] = {}

    @classmethod
    def from_settings(cls, settings: Settings) -> "RunDirectory":
        return cls(Path(settings.run.dir), settings.checkpoint.url)

    @contextlib.contextmanager
    def acquire_lock(self) -> Iterator[None]:
        """Lock and validate the directory. If the job never begins, remove what this created."""
        lock_path = self.path / ".lock"
        new_directories = [path for path in (self.path, *self.path.parents) if not path.exists()]
        with contextlib.ExitStack() as stack:
            try:
                self.path.mkdir(parents=True, exist_ok=True)
                stack.enter_context(files.lock_file(lock_path, wait=False))
            except BlockingIOError:
                raise InputError(f"run.dir: {self.path} is in use by another job") from None
            except OSError as error:
                raise InputError(f"run.dir: cannot use {self.path}: {error.strerror}") from None
            try:
                self._check_is_run_or_unused()
                self._check_storage()
                yield
            finally:
                if not self._record_path.exists():
                    with contextlib.suppress(OSError):
                        lock_path.unlink()
                        for directory in new_directories:
                            directory.rmdir()

    def _check_is_run_or_unused(self) -> None:
        if (self.path / MANIFEST_FILE).exists() and not is_run_directory(self.path):
            raise InputError(f"run.dir: {self.path} is a checkpoint; run.from branches from one")
        if self.record:
            return
        if is_run_directory(self.path):
            log.warning(f"{self._record_path} is missing or damaged, and will be written again.")
            return
        for path in (self._record_path, self._settings_path, self.metrics_path):
            if path.exists() and path.stat().st_size and not self.checkpoints.list_steps():
                raise InputError(
                    f"run.dir: {self.path} is not a run, and training would overwrite its "
                    f"{path.name}; choose another directory"
                )

    def _check_storage(self) -> None:
        with self._translate_storage_errors(InputError):
            steps = self.checkpoints.list_steps()
            if self.checkpoint_url != self._previous_url:
                previous = RunDirectory(self.path).checkpoints
                if max(previous.list_steps(), default=0) > max(steps, default=0):
                    raise InputError(
                        f"checkpoint.url: this run's newest checkpoint is in {previous.path}; "
                        f"copy it to {self.checkpoint_url} first"
                    )
            if not steps:
                self._check_restart_from_scratch()
            if ownership.needs_owner(self.checkpoints, self.path):
                ownership.check_owner(self.checkpoints, self.path)
            if self.checkpoint_url:
                files.make_directory(self.checkpoints.path)
                probe_path = self.checkpoints.path / ".writable"
                probe_path.write_bytes(b"")
                probe_path.unlink()

    def _check_restart_from_scratch(self) -> None:
        if self._has_saved_checkpoint():
            raise InputError(
                f"run.dir: the run in {self.path} has saved checkpoints, but there are none in "
                f"{self.checkpoints.path}. Restore them, or set checkpoint.url to where they are. "
                "To start from step 0, delete the run directory or use another run.dir"
            )
        if self.metrics_path.is_file() and self.metrics_path.stat().st_size:
            log.warning(f"The run in {self.path} has no checkpoint, so it starts from step 0.")

    def _has_saved_checkpoint(self) -> bool:
        if self.record and self.record.has_checkpoints is not None:
            return self.record.has_checkpoints
        # Without that field in the record, the log is the only evidence.
        log_path = self.logs_directory / "train.log"
        if not (log_path.is_file() and is_run_directory(self.path)):
            return False
        with log_path.open("rb") as file:
            return any(b" Saved " in line for line in file)

    @contextlib.contextmanager
    def _translate_storage_errors(self, error_type: type[Exception]) -> Iterator[None]:
        try:
            yield
        except (InputError, RunError):
            raise
        except Exception as error:  # each storage library has its own exception types
            name = "checkpoint.url" if self.checkpoint_url else "run.dir"
            raise error_type(f"{name}: cannot write to {self.checkpoints.path}: {error}") from None

    def read_latest_settings(self) -> dict[str, Any]:
        """Return the settings of the run's latest job, which are empty if they are unknown."""
        if self.record and self.record.settings:
            return self.record.settings
        with self._translate_storage_errors(InputError):
            return self.checkpoints.read_newest_settings()

    def begin_job(
        self,
        settings: Settings,
        step: int,
        reason: str,
        settings_content: bytes | None = None,
        device_count: int = 0,
    ) -> None:
        """Record a job that starts at `step`, and rename later checkpoints to `REASON-step-...`.

        `settings_content` is the content of `settings.toml` when this job read it.
        """
        self.logs_directory.mkdir(parents=True, exist_ok=True)
        if self._descriptor is None:
            self._descriptor = os.open(self.path, os.O_RDONLY)
            weakref.finalize(self, os.close, self._descriptor)
        log_paths = [self.logs_directory / "train.log", *self.logs_directory.glob("*.jsonl")]
        for path in (self.metrics_path, *log_paths):
            _break_hard_link(path)
        job_id = uuid.uuid4().hex
        with self._translate_storage_errors(TransientError):
            if ownership.needs_owner(self.checkpoints, self.path):
                ownership.check_owner(self.checkpoints, self.path)
                ownership.write_owner(self.checkpoints, self.path, job_id)
        settings = settings.fill(
            {"checkpoint.url": self.checkpoint_url} if self.checkpoint_url else {}
        )
        directories = [*run_record.list_former_directories(self.path), str(self.path)]
        previous_text = self.record.settings_text if self.record else ""
        self.record = record = RunRecord(
            checkpoints=self.checkpoint_url,
            has_checkpoints=any(saved_step <= step for saved_step in self.checkpoints.list_steps()),
            job_id=job_id,
            device_count=device_count,
            directories=list(dict.fromkeys(directories)),
            settings=settings.in_force(),
            settings_text=format_toml(settings),
        )
        # With this write order, a crash never leaves settings.toml without a record, or older.
        if not self._settings_path.exists():
            record.write(self.path)
        if not update_settings_file(
            self.path, record.settings_text, previous_text, settings_content
        ):
            record.settings_text = previous_text
        record.write(self.path)
        self.checkpoints.resume_from_step(step, reason)

    def find_new_path(self) -> Path | None:
        """Return the directory's new path, if it was moved with its checkpoints during the job."""
        if self.checkpoint_url or self._descriptor is None:
            return None
        with contextlib.suppress(OSError):
            if os.path.samestat(self.path.stat(), os.fstat(self._descriptor)):
                return None
        with contextlib.suppress(OSError):  # it was deleted, or the system has no /proc
            path = Path(f"/proc/self/fd/{self._descriptor}").readlink()
            if os.path.samestat(path.stat(), os.fstat(self._descriptor)):
                return path
        return None

    def apply_retention_edits(self, manifest: Manifest, directory: Path) -> Manifest:
        """Return `manifest` with the edits of `directory/settings.toml` that keep more checkpoints.

        Other edits apply from the next job. These cannot wait, because pruning is irreversible.
        """
        assert self.record
        edits = read_retention_edits(directory, self.record.settings_text)
        if edits is not None:  # while the file is not valid, the previous edits apply
            self._retention_edits = edits
        settings = manifest.settings | self._retention_edits
        keep = max(manifest.settings["checkpoint.keep"], settings["checkpoint.keep"])
        settings["checkpoint.keep"] = keep
        keep_every = manifest.settings.get("checkpoint.keep_every")
        if keep_every and manifest.progress.step % keep_every == 0:
            settings["checkpoint.keep_every"] = keep_every
        return manifest.model_copy(update={"settings": settings})

    def check_before_save(self) -> None:
        """Raise RunError if another job has taken over the storage since `begin_job`."""
        assert self.record
        with self._translate_storage_errors(TransientError):
            if ownership.needs_owner(self.checkpoints, self.path):
                ownership.check_still_owner(self.checkpoints, self.record.job_id)
                return
            stored = read_run_record(self.path)
            if stored and stored.job_id != self.record.job_id:
                raise RunError(
                    f"run.dir: {self.path} was moved or deleted while this job ran, and another "
                    "job has started there, so this job does not write to it"
                )
            if not self.path.exists():
                log.warning(f"{self.path} was moved or deleted; checkpoints still go to that path.")
                self.logs_directory.mkdir(parents=True)
                self.record.write(self.path)

    def record_save(self) -> None:
        """Record that the run has a checkpoint, so that a later job detects its deletion."""
        assert self.record
        if self.record.has_checkpoints:
            return
        with contextlib.suppress(OSError, InputError):  # the next save tries again
            stored = read_run_record(self.path)
            if stored and stored.job_id == self.record.job_id:
                stored.has_checkpoints = True
                stored.write(self.path)
                self.record = stored


def _break_hard_link(path: Path) -> None:
    """Replace `path` with a copy. After `cp -al`, appending would also change the other run."""
    if path.is_file() and path.stat().st_nlink > 1:
        partial_path = path.with_name(f".{path.name}")
        shutil.copy(path, partial_path)
        files.commit_path(partial_path, path)


def is_run_or_checkpoint(directory: Path) -> bool:
    """A `manifest.json` alone is not enough, because a model directory may have one too."""
    has_manifest = (directory / MANIFEST_FILE).exists()
    return is_run_directory(directory) or (
        has_manifest and any(directory.glob("rank-*.safetensors"))
    )


def find_checkpoints(setting: str, location: str | os.PathLike[str]) -> list[Path]:
    """Return the checkpoints at `location`, newest first. Errors name `setting`.

    `location` is a checkpoint, a directory of checkpoints, or a run directory.
    """
    path = files.resolve_location(location)
    try:
        if (path / MANIFEST_FILE).exists():
            return [path]
        checkpoints = (
            open_storage(path).list_directories()
            or RunDirectory(path).checkpoints.list_directories()
        )
    except InputError:
        raise
    except Exception as error:  # each storage library has its own exception types
        raise InputError(f"{setting}: cannot read {location}: {error}") from None
    if not checkpoints:
        raise InputError(f"{setting}: there is no checkpoint in {location}")
    return checkpoints
