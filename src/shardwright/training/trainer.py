"""The training loop of one rank: it runs steps, calls the callbacks, and rolls back."""

import contextlib
import logging
import time
from collections.abc import Iterator

from shardwright.checkpoint.manifest import Progress
from shardwright.checkpoint.run_directory import RunDirectory
from shardwright.errors import RunError, TransientError
from shardwright.job.preparation import Job
from shardwright.job.results import TrainResult
from shardwright.objectives.base import StepBatches
from shardwright.optim.optimizer import Optimizer
from shardwright.optim.schedule import compute_learning_rate
from shardwright.parallel.world import World
from shardwright.runtime.control_channel import (
    RESCALE_REQUEST,
    STOP_REQUEST,
    ControlChannel,
    Heartbeat,
    RescaleInterrupt,
)
from shardwright.runtime.profiler_ranges import record_range
from shardwright.settings.batch_schedule import BatchSchedule
from shardwright.settings.schema import Settings
from shardwright.training import restore
from shardwright.training.callbacks.base import Callback, Metrics, Rollback, TrainerState
from shardwright.training.callbacks.checkpointer import Checkpointer
from shardwright.training.callbacks.evaluator import Evaluator
from shardwright.training.callbacks.integrity import IntegrityChecker
from shardwright.training.callbacks.loss_spikes import LossSpikeDetector
from shardwright.training.callbacks.metrics_logger import MetricsLogger
from shardwright.training.callbacks.profiler import Profiler
from shardwright.training.callbacks.stragglers import StragglerDetector
from shardwright.training.engine import StepResult, TrainingEngine
from shardwright.training.source_tensors import add_source_tensors
from shardwright.training.step_scheduler import StepScheduler

log = logging.getLogger(__name__)

MAX_NONFINITE_STEPS = 5  # consecutive
MAX_ROLLBACKS = 3  # for corruption, without reaching a later step


class Trainer:
    """Runs the steps of `engine` in the order of `scheduler`, with callbacks around them.

    Use it inside `open_run`. Either call `train`, or call `run_step` until `has_ended` and then
    `finish_run`. All ranks call those methods together. A scheduler whose replicas do not run in
    lockstep uses the phases of `run_step` instead, from `start_step` to `finish_step`.
    """

    def __init__(
        self,
        world: World,
        job: Job,
        channel: ControlChannel,
        settings: Settings,
        engine: TrainingEngine,
        scheduler: StepScheduler,
    ) -> None:
        self.job = job
        self.engine = engine
        self.state = TrainerState(
            world=world,
            job=job,
            channel=channel,
            settings=settings,
            engine=engine,
            optimizer=Optimizer(engine.model, settings),
            run_directory=RunDirectory.from_settings(settings),
            batch_schedule=BatchSchedule(settings),
        )
        self.callbacks: list[Callback] = []
        self.has_ended = False
        self.executed_step_count = 0  # by this job, including steps that were rolled back
        self._scheduler = scheduler
        self._heartbeat = Heartbeat(channel, world.rank, settings.train)
        engine.block_monitor.on_progress = self._heartbeat.report_progress
        self._exit_stack = contextlib.ExitStack()
        self._prefetched_batches: StepBatches | None = None
        self._is_stop_requested = False
        self._highest_rollback_step = 0
        self._rollback_count = 0  # since `_highest_rollback_step` last increased

    @property
    def progress(self) -> Progress:
        return self.state.progress

    @property
    def has_diverged(self) -> bool:
        return self.state.nonfinite_step_count >= MAX_NONFINITE_STEPS

    @contextlib.contextmanager
    def open_run(self, found: restore.FoundState) -> Iterator[None]:
        """Load `found`, or else the initial weights, and keep the callbacks open in the block."""
        with self._exit_stack:
            self._load_state(found, is_rollback=False)
            yield

    def _load_state(self, found: restore.FoundState, is_rollback: bool) -> None:
        state, job = self.state, self.job
        state.progress = restore.get_initial_progress(job, found)
        state.nonfinite_step_count = 0
        self._prefetched_batches = None
        weights_origin = restore.load_initial_state(self.engine, state.optimizer, job, found)
        # Checkpoints of later steps are renamed with this prefix.
        discard_reason = "undone" if is_rollback else "damaged"
        state.world.run_on_rank_zero(
            lambda: state.run_directory.begin_job(
                state.settings,
                state.progress.step,
                discard_reason,
                job.settings_content,
                job.device_count,
            )
        )
        self._create_callbacks(found, weights_origin, is_rollback or state.channel.is_restart)
        for callback in self.callbacks:
            callback.handle_run_start()

    def _create_callbacks(
        self, found: restore.FoundState, weights_origin: str, is_restart: bool
    ) -> None:
        state = self.state
        self.callbacks = []
        self.metrics_logger = self._add_callback(MetricsLogger(state, weights_origin, is_restart))
        self._add_callback(Profiler(state))
        self._add_callback(StragglerDetector(state, self.metrics_logger))
        self.integrity_checker = self._add_callback(IntegrityChecker(state))
        spike_detector = self._add_callback(LossSpikeDetector(state, self.metrics_logger))
        self.evaluator = self._add_callback(Evaluator(state))
        saved_state = self._scheduler.initialize_state(state, found)
        saved_state = add_source_tensors(saved_state, self.job, found)
        self.checkpointer = self._add_callback(
            Checkpointer(
                state, saved_state, self.metrics_logger, self.integrity_checker, spike_detector
            )
        )

    def _add_callback[C: Callback](self, callback: C) -> C:
        self._exit_stack.enter_context(callback)
        self.callbacks.append(callback)
        return callback

    def train(self) -> TrainResult:
        """Run the remaining steps."""
        self._scheduler.run_steps(self)
        return self.finish_run()

    def fetch_batches(self) -> StepBatches:
        """Return this rank's micro-batches of the next step."""
        batches, self._prefetched_batches = self._prefetched_batches, None
        return self._prepare_next_batches() if batches is None else batches

    @record_range("data")
    def _prepare_next_batches(self) -> StepBatches:
        batch_size = self.state.batch_schedule.get_batch_size(self.progress.step + 1)
        samples = self.job.samples["train"]
        return self.engine.prepare_batches(samples, self.progress.samples, batch_size)

    def run_step(self, batches: StepBatches) -> Metrics:
        """Run one step with all hooks, and return its metrics. A rollback lowers `progress`."""
        step = self.start_step()
        start_time = time.perf_counter()
        result = self.execute_step(batches, prefetches="train" in self.job.samples)
        metrics = self.metrics_logger.create_metrics(step, result, time.perf_counter() - start_time)
        rollback = self.check_step(result)
        if rollback is None:
            self.add_metrics(metrics)
        self.write_metrics(metrics)
        if rollback is None:
            rollback = self.finish_step()
        if rollback is not None:
            self.roll_back(rollback)
        return metrics

    def start_step(self) -> int:
        """Notify the callbacks of the step after `progress`, and return its number."""
        self.executed_step_count += 1
        step = self.progress.step + 1
        for callback in self.callbacks:
            callback.handle_step_start(step)
        return step

    def execute_step(self, batches: StepBatches, prefetches: bool) -> StepResult:
        """Run forward, backward and the update, and advance `progress` by one global batch.

        If `prefetches`, the batches of the next step are prepared while the device is busy.
        """
        state, progress = self.state, self.progress
        step = progress.step + 1
        local_flags: dict[str, bool] = {}

        def collect_flag_values() -> list[bool]:
            local_flags.update(self.collect_flags())
            return list(local_flags.values())

        with self._heartbeat.monitor_step(step):
            learning_rate = compute_learning_rate(state.settings, step)
            with record_range("step"):
                wait_for_result = self.engine.run_step(
                    state.optimizer,
                    batches,
                    step,
                    learning_rate,
                    collect_flag_values,
                    state.replays_step,
                )
            progress.step = step
            progress.samples += state.batch_schedule.get_batch_size(step)
            if prefetches:
                self._prefetched_batches = self._prepare_next_batches()
            result = wait_for_result()
        state.flags = dict(zip(local_flags, result.flags, strict=True))
        state.loss = result.loss
        if result.is_finite:
            state.nonfinite_step_count = 0
        elif not result.has_overflowed:
            state.nonfinite_step_count += 1
        return result

    def collect_flags(self) -> dict[str, bool]:
        """Return this rank's flags: the supervisor's requests, and those of the callbacks."""
        channel = self.state.channel
        flags = {
            STOP_REQUEST: channel.has_request(STOP_REQUEST),
            RESCALE_REQUEST: self.state.settings.saves and channel.has_request(RESCALE_REQUEST),
        }
        for callback in self.callbacks:
            flags |= callback.collect_flags()
        return flags

    def check_step(self, result: StepResult) -> Rollback | None:
        for callback in self.callbacks:
            if rollback := callback.check_step(result):
                return rollback
        return None

    def add_metrics(self, metrics: Metrics) -> None:
        for callback in self.callbacks:
            callback.add_metrics(metrics)

    def write_metrics(self, metrics: Metrics) -> None:
        for callback in self.callbacks:
            callback.write_metrics(metrics)

    def finish_step(self) -> Rollback | None:
        """Decide from `state.flags` whether the job ends, and call `handle_step_end`."""
        state = self.state
        if self.has_diverged:
            self.has_ended = True
            return None
        self._is_stop_requested = state.flags[STOP_REQUEST]
        state.is_final_step = (
            self._is_stop_requested
            or state.flags[RESCALE_REQUEST]
            or state.progress.step == state.settings.train.last_step
        )
        for callback in self.callbacks:
            if rollback := callback.handle_step_end():
                return rollback
        self.has_ended = state.is_final_step
        return None

    def roll_back(self, rollback: Rollback) -> None:
        """Restore the state that `rollback` names, or raise if the run cannot recover here."""
        if not self._scheduler.supports_rollback:
            raise TransientError(rollback.cause)
        state, step = self.state, self.progress.step
        self.checkpointer.wait_for_save()
        message = f"After step {step}, {rollback.cause}. Rolling back"
        if rollback.skipped_samples:
            message += f", and skipping {rollback.skipped_samples[1]:,} samples"
        self.metrics_logger.log_event("rollback", step, f"{message}.")
        if step > self._highest_rollback_step:
            self._highest_rollback_step = step
            self._rollback_count = 0
        if not rollback.skipped_samples:
            self._rollback_count += 1
        if self._rollback_count > MAX_ROLLBACKS:
            raise RunError(
                f"{rollback.cause}, after {MAX_ROLLBACKS} rollbacks without progress. Replace that "
                "hardware; or, if the hosts have different hardware, set recovery.check_every = 0"
            )
        self._exit_stack.close()
        state.optimizer.reset_state()
        found = restore.find_latest_state(state.world, self.job, state.channel, rollback.step)
        self._load_state(found, is_rollback=True)
        if rollback.skipped_samples:
            self.job.skip_samples(*rollback.skipped_samples, state.progress)

    def defer_saves(self) -> None:
        """Make saves wait for `save_deferred`, because the caller edits weights between steps.

        A state that this job has already saved for the last step lacks the edit, and is replaced.
        """
        if self.executed_step_count and not self.state.defers_saves:
            self.state.defers_saves = True
            self.checkpointer.replace_current_save()

    def save_deferred(self) -> None:
        """Write the snapshot or checkpoint that was due after the last step, if it is pending."""
        self.checkpointer.save_deferred()

    def stop_early(self) -> None:
        """End the job before its last step, with a checkpoint."""
        self.checkpointer.wait_for_save()
        self.checkpointer.save_if_missing()
        self._is_stop_requested = True
        self.has_ended = True

    def finish_run(self) -> TrainResult:
        """Wait for the last save and return the result.

        Raises `RunError` if the run diverged or stopped without a checkpoint, and
        `RescaleInterrupt` if it stopped so that the number of hosts can change.
        """
        self.checkpointer.wait_for_save()
        state, step, train = self.state, self.progress.step, self.state.settings.train
        if self.has_diverged or (state.nonfinite_step_count and step == train.steps):
            first_step = step - state.nonfinite_step_count + 1
            raise RunError(
                f"the loss or gradient was not finite in steps {first_step} to {step}; "
                "check the weights, or branch from a checkpoint with a lower optim.lr"
            )
        if step < train.steps and not state.settings.saves:
            raise RunError(f"stopped after step {step}, unsaved because checkpoint.every = 0")
        if step < train.last_step and not self._is_stop_requested:
            raise RescaleInterrupt
        if step < train.steps:
            if self._is_stop_requested:
                advice = "the same command continues"
            else:
                advice = "remove train.stop_after to continue"
            log.info(f"Stopped after step {step} of {train.steps}; {advice}.")
        return TrainResult(
            state.run_directory.path,
            step,
            finished=step == train.steps,
            interrupted=step < train.last_step,
            loss=state.loss,
            valid_loss=state.valid_loss,
        )
