"""Find the snapshot or checkpoint that a job starts from, and load it into an engine."""

import logging
from pathlib import Path

from shardwright.architectures.weight_names import is_adapter
from shardwright.checkpoint import state
from shardwright.checkpoint.full_model import check_shapes
from shardwright.checkpoint.hub_import import load_weights
from shardwright.checkpoint.manifest import WEIGHTS_SLOT, Manifest, Progress
from shardwright.checkpoint.run_directory import RunDirectory
from shardwright.checkpoint.snapshots import SnapshotStore, is_snapshot
from shardwright.job.preparation import Job
from shardwright.job.resume import continues_parent_data
from shardwright.optim.loss_scaling import LossScale
from shardwright.optim.optimizer import Optimizer
from shardwright.parallel.world import World
from shardwright.runtime.control_channel import ControlChannel
from shardwright.settings.schema import Settings
from shardwright.training.engine import TrainingEngine

log = logging.getLogger(__name__)

# The directory and manifest of a snapshot or checkpoint, or None if there is none.
FoundState = tuple[Path, Manifest] | None


def find_checkpoint(world: World, job: Job) -> FoundState:
    """Return the newest valid checkpoint among those found when the job was prepared."""
    if not job.checkpoints:
        return None
    return state.find_newest_valid(job.checkpoints, world)


def open_snapshots(
    world: World, settings: Settings, channel: ControlChannel
) -> SnapshotStore | None:
    """Return the store of in-memory snapshots, or None if this job takes none."""
    if settings.parallel.sync != "step":  # replicas would have to synchronize for each snapshot
        return None
    if settings.given().get("recovery.snapshot_every") == 0 or not channel.memory_directory:
        return None
    return SnapshotStore(channel.memory_directory, world, channel.is_supervised)


def find_latest_state(
    world: World, job: Job, channel: ControlChannel, max_step: int | None
) -> FoundState:
    """Return the run's newest state up to `max_step`, or else the checkpoint it branches from.

    The storage is listed again, because the job may have saved since it was prepared. This also
    sets `job.is_resumed`. All ranks must call it.
    """
    storage = RunDirectory.from_settings(job.settings).checkpoints
    saved_steps = world.run_on_rank_zero(storage.list_steps)
    steps = [step for step in saved_steps if max_step is None or step <= max_step]
    snapshots = open_snapshots(world, job.settings, channel)
    all_ranks_have_snapshots = all(world.gather_objects(snapshots is not None))
    found = None
    if snapshots and all_ranks_have_snapshots:
        last_step = job.settings.train.last_step - 1 if max_step is None else max_step
        found = snapshots.find_newest(max(steps, default=0), last_step)
    if not found and not steps:
        # Use the oldest checkpoint, although it is after `max_step`. Restarting from step 0 could
        # lose a long run whose earlier checkpoints have been pruned.
        steps = saved_steps[-1:]
    if not found and steps:
        found = state.find_newest_valid([storage.get_directory(step) for step in steps], world)
    job.is_resumed = found is not None
    if found and max_step is None:
        job.adopt_skipped_samples(found[1])
    return found or find_checkpoint(world, job)


def collect_state(
    engine: TrainingEngine, optimizer: Optimizer | None = None
) -> state.TrainingState:
    """Return references to this rank's weights and to the state of `optimizer`, by slot."""
    slots = {WEIGHTS_SLOT: {shard: shard.local for shard in engine.shards}}
    if optimizer:
        slots |= optimizer.state
    return state.TrainingState(engine.model, slots)


def load_initial_state(
    engine: TrainingEngine, optimizer: Optimizer | None, job: Job, found: FoundState
) -> str:
    """Load `found`, or else load or initialize the weights. Return their origin, for the log."""
    if engine.loss_scale:
        engine.loss_scale = LossScale()
    config, model = job.model.config, engine.model
    if found:
        directory, manifest = found
        if config.is_external:  # the config of a native decoder has already been compared
            check_shapes(model.parameter_shapes, manifest, directory)
        _restore_state(engine, optimizer, directory, manifest)
        return f"weights from {'a snapshot in memory' if is_snapshot(directory) else directory}"
    if job.weight_files and not config.is_external:
        engine.initialize_weights([shard for shard in engine.shards if is_adapter(shard.name)])
        load_weights(
            job.weight_files, config, model.parameter_shapes, model.shards, job.model.added_tokens
        )
    else:
        engine.initialize_weights()  # an external module is initialized from its own weights
    if job.custom_task:
        return "the module's initial weights"
    return "pretrained weights" if job.weight_files else "random weights"


def _restore_state(
    engine: TrainingEngine, optimizer: Optimizer | None, directory: Path, manifest: Manifest
) -> None:
    engine.initialize_weights(
        [shard for shard in engine.shards if shard.name not in manifest.shapes]
    )
    target_state = collect_state(engine, optimizer)
    progress, model = manifest.progress, engine.model
    if optimizer and target_state.slots.keys() != set(filter(_is_standard_slot, manifest.slots)):
        log.info("The checkpoint has another optimizer's state, so the optimizer state is reset.")
        target_state = collect_state(engine)
    elif optimizer:
        # A parameter that a branch trains for the first time has missed all updates so far.
        previously_trained = manifest.shapes.keys() - manifest.frozen
        newly_trained = model.parameter_shapes.keys() - previously_trained - set(model.frozen_names)
        missed_updates = progress.missed | dict.fromkeys(newly_trained, progress.updates)
        optimizer.set_update_counts(progress.updates, missed_updates)
    if engine.loss_scale and progress.loss_scale:
        engine.loss_scale = LossScale(*progress.loss_scale)
    state.load_checkpoint(engine.world, directory, manifest, target_state)


def _is_standard_slot(slot: str) -> bool:
    """Return false for the slots that only local SGD saves."""
    return slot != "outer" and not slot.startswith("replica-")


def get_initial_progress(job: Job, found: FoundState) -> Progress:
    """Return the step and the data position at which the job starts from `found`."""
    if found is None:
        return Progress()
    manifest = found[1]
    if job.is_resumed:
        return manifest.progress.model_copy()
    # A branch counts steps from 0. With the same samples, it keeps its parent's data position.
    if continues_parent_data(job.settings, job.identity, manifest):
        return Progress(samples=manifest.progress.samples)
    log.info(
        "The data, data.seq_len or run.seed differs from the parent run's, so the data is read "
        "from the first sample."
    )
    return Progress()
