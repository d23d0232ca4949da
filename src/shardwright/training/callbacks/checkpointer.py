"""Saves the training state as in-memory snapshots and as checkpoints, with minimal stalls."""

import functools
import logging
import math
import shutil
import time
from collections.abc import Callable
from concurrent.futures import Future
from pathlib import Path
from typing import NamedTuple

import torch

from shardwright.checkpoint import state as checkpoint_state
from shardwright.checkpoint import tensor_io
from shardwright.checkpoint.manifest import FileChecksum, Manifest, Progress
from shardwright.checkpoint.ownership import locate_storage
from shardwright.checkpoint.snapshots import SLOT_COUNT
from shardwright.checkpoint.state import TrainingState, is_shard_writer
from shardwright.checkpoint.storage import open_storage
from shardwright.checkpoint.tensor_io import TensorSlice
from shardwright.errors import RunError
from shardwright.runtime.profiler_ranges import record_range
from shardwright.threads import run_in_background
from shardwright.training import restore
from shardwright.training.callbacks.base import Callback, Rollback, TrainerState
from shardwright.training.callbacks.forecast import estimate_free_host_memory
from shardwright.training.callbacks.integrity import IntegrityChecker
from shardwright.training.callbacks.loss_spikes import LossSpikeDetector
from shardwright.training.callbacks.metrics_logger import MetricsLogger
from shardwright.training.resource_checks import check_checkpoint_space

log = logging.getLogger(__name__)

CHECKPOINT_DUE_FLAG = "checkpoint_due"  # by `checkpoint.minutes`
_SNAPSHOT_TOO_EARLY_FLAG = "snapshot_too_early"
_SAVE_PENDING_FLAG = "save_pending"

_SNAPSHOT_TIME_FRACTION = 0.015  # the upper bound of the time spent on snapshots
_ASSUMED_COPY_BYTES_PER_SECOND = 4e9  # until a snapshot has been timed

_WriteFunction = Callable[[Path], FileChecksum]  # writes this rank's file of a checkpoint


class SaveRequest(NamedTuple):
    snapshot: bool = False
    checkpoint: bool = False


class Checkpointer(Callback):
    """Saves `saved_state` when a snapshot or checkpoint is due and its replicas are equal.

    At most one save is in progress. An error in a background save is raised by a later call.
    """

    def __init__(
        self,
        state: TrainerState,
        saved_state: TrainingState,
        metrics_logger: MetricsLogger,
        integrity_checker: IntegrityChecker,
        spike_detector: LossSpikeDetector,
    ) -> None:
        super().__init__(state)
        self._world = state.world
        self._settings = state.settings
        self._storage = state.run_directory.checkpoints
        self._saved_state = saved_state
        self._metrics_logger = metrics_logger
        self._integrity_checker = integrity_checker
        self._spike_detector = spike_detector
        self._snapshots = restore.open_snapshots(self._world, self._settings, state.channel)
        self._written_slices = saved_state.select_slices(is_shard_writer)
        # A rank cannot read the snapshot of a writer on another host, so it adds its own replicas.
        needs_replicas = self._snapshots is not None and not self._snapshots.is_shared_by_all_ranks
        self._replica_slices = saved_state.select_slices(
            lambda slot, shard: needs_replicas and not is_shard_writer(slot, shard)
        )
        self._checkpoint_bytes = _count_bytes(self._written_slices)
        self._snapshot_bytes = self._checkpoint_bytes + _count_bytes(self._replica_slices)
        check_checkpoint_space(self._world, self._settings, self._checkpoint_bytes)
        self._copies_to_host = False  # whether slices are copied, so that a thread can write them
        self._check_host_memory()
        self._background_world = self._world.for_background_thread()
        self._pending_save: Future[None] | None = None
        self._deferred_save: Callable[[], None] | None = None
        self._snapshot_seconds = 0.01 + self._snapshot_bytes / _ASSUMED_COPY_BYTES_PER_SECOND
        self._snapshot_count = 0
        self._last_snapshot_time = time.monotonic()
        self._last_checkpoint_time = state.channel.first_attempt_time

    def _check_host_memory(self) -> None:
        """Disable snapshots, and then background saves, if any rank lacks the host memory."""
        state, world = self.state, self._world
        memory_directory = state.channel.memory_directory
        offloads_to_disk = self._settings.train.offload == "disk"
        free_bytes = estimate_free_host_memory(world, state.engine.settings, state.job.model.config)
        if offloads_to_disk:
            free_bytes = 0
        is_cuda = world.device.type == "cuda"
        copy_factor = 2 if is_cuda else 1  # pinned allocations are rounded up to powers of two
        staging_factor = copy_factor if is_cuda else 0  # CPU ranks write snapshots with no copy
        host_snapshot_bytes = self._snapshot_bytes * SLOT_COUNT * world.ranks_per_host
        snapshots_fit = (
            memory_directory is not None
            and self._snapshots is not None
            and self._snapshot_bytes * (SLOT_COUNT + staging_factor) < free_bytes
            and host_snapshot_bytes < 0.9 * _get_snapshot_capacity(memory_directory)
        )
        copy_fits = copy_factor * self._checkpoint_bytes < free_bytes
        results_by_rank = world.gather_objects((snapshots_fit, copy_fits))
        snapshots_fit, copy_fits = map(all, zip(*results_by_rank, strict=True))
        self._copies_to_host = is_cuda if snapshots_fit else copy_fits
        if self._snapshots and not snapshots_fit:
            self._snapshots = None
            cause = "train.offload = disk" if offloads_to_disk else "host memory is insufficient"
            stall = "" if copy_fits else ", and training waits for each checkpoint"
            log.info(f"Snapshots are disabled because {cause}{stall}.")

    def handle_run_start(self) -> None:
        step = self.state.progress.step
        if self._snapshots:
            self._snapshots.resume_from_step(step)
        # Count from the last save, so that restarts cannot postpone the next one indefinitely.
        last_save_time = self._world.run_on_rank_zero(self._storage.get_last_save_time)
        self._last_checkpoint_time = max(self._last_checkpoint_time, last_save_time)
        # If a failure interrupted this step's checkpoint, write it from the restored snapshot.
        if self.is_checkpoint_step(step):
            self.save_if_missing()

    def collect_flags(self) -> dict[str, bool]:
        checkpoint = self._settings.checkpoint
        saves_by_time = self._settings.saves and not checkpoint.every
        checkpoint_age = time.time() - self._last_checkpoint_time
        snapshot_age = time.monotonic() - self._last_snapshot_time
        return {
            CHECKPOINT_DUE_FLAG: saves_by_time and checkpoint_age > 60 * checkpoint.minutes,
            _SNAPSHOT_TOO_EARLY_FLAG: snapshot_age < self._compute_snapshot_interval(),
            _SAVE_PENDING_FLAG: self._pending_save is not None and not self._pending_save.done(),
        }

    def _compute_snapshot_interval(self) -> float:
        """Return the seconds between snapshots; frequent failures shorten it (Young's formula)."""
        channel = self.state.channel
        seconds_between_failures = math.inf
        if channel.failure_count:
            elapsed_seconds = max(0, time.time() - channel.first_attempt_time)
            seconds_between_failures = elapsed_seconds / channel.failure_count
        return min(
            self._snapshot_seconds / _SNAPSHOT_TIME_FRACTION,
            math.sqrt(2 * self._snapshot_seconds * seconds_between_failures),
        )

    def handle_step_end(self) -> Rollback | None:
        # Raise this rank's write error now: the other ranks' writers may be waiting for its own.
        if self._pending_save and self._pending_save.done():
            self.wait_for_save()
        state, request = self.state, self._select_saves()
        if not (request.snapshot or request.checkpoint):
            return None
        if rollback := self._integrity_checker.compare_replicas():
            return rollback
        self._deferred_save = functools.partial(
            self.save_state, state.progress, request, waits=state.is_final_step
        )
        if not state.defers_saves:
            self.save_deferred()
        return None

    def _select_saves(self) -> SaveRequest:
        state = self.state
        step, flags = state.progress.step, state.flags
        # A state that may be rolled back must not evict the earlier snapshots and checkpoints.
        is_healthy = not state.nonfinite_step_count and not self._spike_detector.may_roll_back()
        saves_checkpoint = (
            self.is_checkpoint_step(step, permanent_only=not is_healthy)
            or (self._settings.saves and state.is_final_step)
            or (flags[CHECKPOINT_DUE_FLAG] and is_healthy)
        )
        if interval := self._settings.recovery.snapshot_every:
            is_snapshot_due = step % interval == 0
        else:
            is_snapshot_due = not (flags[_SNAPSHOT_TOO_EARLY_FLAG] or flags[_SAVE_PENDING_FLAG])
        can_snapshot = self._snapshots is not None and is_healthy and not state.is_final_step
        return SaveRequest(can_snapshot and (is_snapshot_due or saves_checkpoint), saves_checkpoint)

    def is_checkpoint_step(self, step: int, permanent_only: bool = False) -> bool:
        """Return whether `checkpoint.keep_every`, or else `checkpoint.every`, divides `step`."""
        checkpoint = self._settings.checkpoint
        intervals = (checkpoint.keep_every, 0 if permanent_only else checkpoint.every)
        return self._settings.saves and any(every and step % every == 0 for every in intervals)

    def save_deferred(self) -> None:
        """Run the save that the last `handle_step_end` selected, if it has not run yet."""
        save, self._deferred_save = self._deferred_save, None
        if save:
            save()

    def save_if_missing(self) -> None:
        """Write a checkpoint of the current step and wait for it, unless one exists."""
        progress = self.state.progress
        if not self._settings.saves or progress.step == 0:
            return
        if progress.step not in self._world.run_on_rank_zero(self._storage.list_steps):
            self.save_state(progress, SaveRequest(checkpoint=True), waits=True)

    def replace_current_save(self) -> None:
        """Discard the current step's snapshot, and rewrite its checkpoint if there is one."""
        step = self.state.progress.step
        self.wait_for_save()
        if self._snapshots:
            self._snapshots.resume_from_step(step - 1)
        if step in self._world.run_on_rank_zero(self._storage.list_steps):
            self._world.run_on_rank_zero(
                lambda: self._storage.resume_from_step(step - 1, "superseded")
            )
            self.save_if_missing()

    @record_range("checkpoint")
    def save_state(self, progress: Progress, request: SaveRequest, waits: bool) -> None:
        """Save the state. Unless `waits`, training continues while a checkpoint is written."""
        self.wait_for_save()
        start_time = time.monotonic()
        manifest = self._build_manifest(progress)
        slices = self._written_slices
        replica_slices = self._replica_slices if request.snapshot else []
        stage_slices = functools.partial(self._stage_slices, manifest, request)
        write_checkpoint = functools.partial(self._write_checkpoint, manifest, request)
        if self._copies_to_host and not waits:
            slices, replica_slices = _copy_to_host(slices), _copy_to_host(replica_slices)
            self._run_in_background(lambda: write_checkpoint(stage_slices(slices, replica_slices)))
        elif request.snapshot and request.checkpoint:
            write_file = stage_slices(slices, replica_slices)
            self._run_in_background(functools.partial(write_checkpoint, write_file))
        else:
            write_checkpoint(stage_slices(slices, replica_slices))
        if request.snapshot:
            self._last_snapshot_time = time.monotonic()
            self._snapshot_count += 1
            # The first snapshot in each slot is slower, because it also allocates the pages.
            if self._snapshot_count > SLOT_COUNT:
                self._snapshot_seconds = self._last_snapshot_time - start_time
        if request.checkpoint:
            self._last_checkpoint_time = time.time()

    def _build_manifest(self, progress: Progress) -> Manifest:
        state = self.state
        progress.updates = state.optimizer.update_count
        progress.missed = state.optimizer.missed_updates
        if loss_scale := state.engine.loss_scale:
            progress.loss_scale = loss_scale.value, loss_scale.steps_since_change
        return self._saved_state.build_manifest(self._settings, progress, state.job.identity)

    def _stage_slices(
        self,
        manifest: Manifest,
        request: SaveRequest,
        slices: list[TensorSlice],
        replica_slices: list[TensorSlice],
    ) -> _WriteFunction:
        """Write the snapshot if one is requested. A checkpoint is then copied from its file."""
        if self._snapshots and request.snapshot:
            snapshot_file = self._snapshots.write_snapshot(manifest, slices, replica_slices)
            return functools.partial(tensor_io.copy_file, *snapshot_file)
        return lambda path: tensor_io.write_slices(path, slices)

    def _write_checkpoint(
        self, manifest: Manifest, request: SaveRequest, write_file: _WriteFunction
    ) -> None:
        if not request.checkpoint:
            return
        self._metrics_logger.sync_metrics()
        run_directory = self.state.run_directory
        new_path = self._background_world.run_on_rank_zero(self._check_run_directory)
        if self._world.rank == 0:
            manifest = run_directory.apply_retention_edits(manifest, new_path or run_directory.path)
        storage = open_storage(locate_storage(new_path, "")) if new_path else self._storage
        path = checkpoint_state.save_checkpoint(
            self._background_world, storage, manifest, write_file, self.state.job.model.files
        )
        if self._world.rank == 0:
            run_directory.record_save()
        log.info(f"Saved {path}")
        if new_path:  # a restart of this job would look for its state at the old path
            raise RunError(
                f"run.dir: {run_directory.path} was moved to {new_path} while this job ran. Step "
                f"{manifest.progress.step} is saved there; continue with run.dir = {new_path}"
            )

    def _check_run_directory(self) -> Path | None:
        """Check that the run directory is usable, and return its new path if it was renamed."""
        new_path = self.state.run_directory.find_new_path()
        if new_path is None:
            self.state.run_directory.check_before_save()
        return new_path

    def _run_in_background(self, function: Callable[[], None]) -> None:
        self._pending_save = run_in_background(function, "save")

    @record_range("checkpoint")
    def wait_for_save(self) -> None:
        """Wait for the background save, if there is one, and raise its error if it failed."""
        pending_save, self._pending_save = self._pending_save, None
        if pending_save:
            pending_save.result()


def _count_bytes(slices: list[TensorSlice]) -> int:
    return sum(tensor_slice.tensor.nbytes for tensor_slice in slices)


def _get_snapshot_capacity(memory_directory: Path) -> int:
    """Return the free bytes in `memory_directory`, plus those of this job's earlier snapshots."""
    used_bytes = sum(path.stat().st_size for path in memory_directory.glob("*/*.safetensors"))
    return shutil.disk_usage(memory_directory).free + used_bytes


def _copy_to_host(slices: list[TensorSlice]) -> list[TensorSlice]:
    """Return copies in host memory, which later steps cannot change."""
    copies = [
        tensor_slice._replace(tensor=tensor_slice.tensor.to("cpu", non_blocking=True, copy=True))
        for tensor_slice in slices
    ]
    if any(tensor_slice.tensor.is_cuda for tensor_slice in slices):
        torch.cuda.synchronize()
    return copies
