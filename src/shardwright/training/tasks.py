"""The entry points of a rank for the `train` and `eval` commands."""

import contextlib
import logging
from collections.abc import Callable, Iterator
from pathlib import Path

from shardwright.checkpoint.manifest import Manifest
from shardwright.errors import InputError, RunError
from shardwright.job.preparation import Job
from shardwright.job.results import EvalResult, TrainResult
from shardwright.job.settings_resolution import plan_evaluation_batch
from shardwright.layout.rules import derive_replica_settings
from shardwright.parallel.world import World
from shardwright.plan.selection import count_training_flops
from shardwright.plan.state_memory import estimate_module_bytes
from shardwright.runtime.control_channel import ControlChannel
from shardwright.settings.schema import Settings
from shardwright.training import resource_checks, restore, resume_fingerprint
from shardwright.training.callbacks.evaluator import estimate_validation_flops, run_validation
from shardwright.training.engine import TrainingEngine
from shardwright.training.engine_factory import (
    build_model,
    create_decoder_engine,
    create_module_engine,
)
from shardwright.training.huggingface import task
from shardwright.training.layout_selection import select_layout, select_module_layout
from shardwright.training.local_sgd.scheduler import LocalSgdScheduler
from shardwright.training.step_scheduler import SynchronousScheduler
from shardwright.training.trainer import Trainer

log = logging.getLogger(__name__)


def train(world: World, job: Job, channel: ControlChannel) -> TrainResult:
    """Run the remaining steps. If any rank gets a stop request, save and return early."""
    try:
        with open_trainer(world, job, channel) as trainer:
            return trainer.train() if isinstance(trainer, Trainer) else trainer
    except InputError as error:
        # The input passed the same checks at the first start, so a disk has filled up or failed.
        if channel.is_restart:
            raise RunError(str(error)) from error
        raise


@contextlib.contextmanager
def open_trainer(
    world: World, job: Job, channel: ControlChannel
) -> Iterator[Trainer | TrainResult]:
    """Yield a trainer that holds the run's latest state, or the result if no step remains."""
    found = restore.find_latest_state(world, job, channel, None)
    resumed = found[1] if found and job.is_resumed else None
    train = job.settings.train
    resume_fingerprint.check_fingerprints(world, job, resumed)
    flops = count_training_flops(job.settings, job.model.config)
    settings, create_engine = _plan_engine(world, job, flops, resumed)
    completed_steps = resumed.progress.step if resumed else 0
    if completed_steps >= train.last_step:
        is_finished = completed_steps == train.steps
        status = "finished" if is_finished else "at or past train.stop_after"
        log.info(
            f"{settings.run.dir} is already {status}: "
            f"{completed_steps} of {train.steps} steps are done."
        )
        yield TrainResult(Path(settings.run.dir), completed_steps, finished=is_finished)
        return
    precision = settings.train.precision
    if resumed and (old_precision := resumed.settings["train.precision"]) != precision:
        log.info(f"Changed on resume: train.precision is {precision} and was {old_precision}.")
    scheduler = SynchronousScheduler() if settings.parallel.sync == "step" else LocalSgdScheduler()
    replica_settings = derive_replica_settings(settings)
    with resource_checks.explain_out_of_memory(world, replica_settings, job.model.config):
        trainer = Trainer(world, job, channel, settings, create_engine(), scheduler)
        del create_engine  # its closure may hold an unsharded model
        with trainer.open_run(found):
            yield trainer


def _plan_engine(
    world: World, job: Job, flops: float, resumed: Manifest | None = None
) -> tuple[Settings, Callable[[], TrainingEngine]]:
    """Return the settings with a layout selected, and a function that creates their engine."""
    config = job.model.config
    if not config.is_external:
        settings = select_layout(world, job, flops, resumed)

        def create_native_engine() -> TrainingEngine:
            replica_settings = derive_replica_settings(settings)
            if job.is_training:
                sizes = resource_checks.estimate_decoder_bytes(world, replica_settings, config)
                resource_checks.check_disk_space(world, settings, *sizes)
            return create_decoder_engine(world, replica_settings, config, job.objective)

        return settings, create_native_engine

    custom_task = job.custom_task or task.build_transformers_task(job, world)
    model = build_model(custom_task, job.settings.run.seed)
    trained_count = sum(weight.numel() for weight in model.parameters() if weight.requires_grad)
    parameter_count = sum(weight.numel() for weight in model.parameters())
    settings = select_module_layout(world, job, trained_count, parameter_count)

    def create_external_engine() -> TrainingEngine:
        if job.is_training:
            sharded_bytes, checkpoint_bytes = estimate_module_bytes(
                settings, trained_count, parameter_count
            )
            offload_bytes = sharded_bytes / settings.parallel.shard
            resource_checks.check_disk_space(world, settings, offload_bytes, checkpoint_bytes)
        replica_settings = derive_replica_settings(settings)
        return create_module_engine(world, replica_settings, config, custom_task, model)

    return settings, create_external_engine


def evaluate(world: World, job: Job) -> EvalResult:
    """Compute the loss of the job's checkpoint or source model on the validation data."""
    found = restore.find_checkpoint(world, job)
    sample_count = job.samples["valid"].samples_per_epoch
    job.settings = plan_evaluation_batch(job.settings, sample_count)
    _, create_engine = _plan_engine(world, job, estimate_validation_flops(job))
    engine = create_engine()
    del create_engine  # its closure may hold an unsharded model
    weights_origin = restore.load_initial_state(engine, None, job, found)
    log.info(f"Evaluating {job.settings.model.source} with {weights_origin}")
    world.barrier()
    return run_validation(engine, job)
