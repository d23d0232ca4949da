"""Writes metrics and events to the console, the run directory and experiment trackers."""

import contextlib
import logging
import socket
import time
from collections.abc import Callable
from typing import Any

from shardwright.layout.hardware import get_peak_flops
from shardwright.model.spec import Capability
from shardwright.observe import console, display, events, trackers
from shardwright.observe.metrics import MetricsFile
from shardwright.optim.schedule import compute_learning_rate
from shardwright.runtime.device import measure_matmul_flops
from shardwright.training.callbacks.base import Callback, Metrics, TrainerState
from shardwright.training.callbacks.forecast import Forecast
from shardwright.training.callbacks.summary import get_throughput_unit, log_summary
from shardwright.training.engine import StepResult

log = logging.getLogger(__name__)


class MetricsLogger(Callback):
    """Builds each step's metrics on every rank, and writes them on rank 0 only.

    Construction is collective. `is_restart` means that this job has already logged its summary,
    before a rollback or a restart of its ranks.
    """

    def __init__(self, state: TrainerState, weights_origin: str, is_restart: bool) -> None:
        super().__init__(state)
        world, settings, engine = state.world, state.settings, state.engine
        self._log_directory = state.run_directory.logs_directory
        self._exit_stack = contextlib.ExitStack()
        self._metrics_file: MetricsFile | None = None
        self._forecast: Forecast | None = None
        self._writers: list[Callable[[Metrics], None]] = []
        has_cost_model = engine.model.has_capability(Capability.COST_MODEL)
        listed_flops = get_peak_flops(world.hardware, settings.train.precision)
        timing_seconds = 0.25 if has_cost_model and not is_restart else 0.02
        rank_flops = listed_flops or measure_matmul_flops(
            world.device, engine.dtype, timing_seconds
        )
        self._peak_flops = sum(world.gather_objects(rank_flops))
        hosts = world.gather_objects(socket.gethostname())[:: world.ranks_per_host]
        if world.rank != 0:
            return
        step = state.progress.step
        self._exit_stack.enter_context(console.log_to_file(self._log_directory / "train.log"))
        if is_restart:
            ranks = console.format_plural(world.size, "rank")
            log.info(f"Continuing after step {step} on {ranks}, with {weights_origin}.")
        else:
            source = "listed" if listed_flops else "measured"
            peak_flops_text = f"{self._peak_flops / 1e12:.3g} TFLOP/s ({source})"
            log_summary(engine, settings, weights_origin, step, peak_flops_text)
        if has_cost_model and settings.parallel.sync == "step":
            self._forecast = Forecast(world, settings, engine.model.description.config)
            if not is_restart:
                self._forecast.log_prediction(settings.train.last_step - step)
        metrics_file = MetricsFile(state.run_directory.metrics_path, step, self._log_directory)
        self._exit_stack.callback(metrics_file.close)
        self._metrics_file = metrics_file
        self._record_start(hosts, is_restart, metrics_file.has_removed_lines)
        self._open_writers(metrics_file)

    def _record_start(self, hosts: list[str], is_restart: bool, has_lost_steps: bool) -> None:
        prediction = None
        if self._forecast:
            estimate = self._forecast.estimate
            prediction = {"seconds": estimate.seconds, "peak_memory_bytes": estimate.peak_memory}
        events.record_start(
            self._log_directory,
            began=self.state.channel.command_start_time,
            step=self.state.progress.step,
            again=is_restart,
            broken=is_restart or has_lost_steps,
            hosts=hosts,
            device=self.state.world.hardware.name,
            predicted=prediction,
        )

    def _open_writers(self, metrics_file: MetricsFile) -> None:
        settings, step = self.state.settings, self.state.progress.step
        contexts = []
        if settings.log.tensorboard == "on":
            directory = self.state.run_directory.path / "tensorboard"
            contexts.append(trackers.open_tensorboard(directory, step))
        if settings.log.wandb:
            recent_lines = metrics_file.recent_lines
            contexts.append(trackers.open_wandb(self._log_directory, settings, recent_lines))
        train, unit = settings.train, get_throughput_unit(settings)
        contexts.append(display.show_progress(step, train.last_step, train.steps, unit))
        self._writers = [self._exit_stack.enter_context(context) for context in contexts]

    def __exit__(self, *exception_info: Any) -> None:
        self._exit_stack.__exit__(*exception_info)

    def create_metrics(self, step: int, result: StepResult, step_seconds: float) -> Metrics:
        settings, schedule = self.state.settings, self.state.batch_schedule
        tokens_per_sample = settings.data.seq_len or 1  # a custom dataset is counted in samples
        metrics: Metrics = {
            "step": step,
            "tokens": schedule.count_samples(step) * tokens_per_sample,
            "loss": result.loss,
            "grad_norm": result.grad_norm,
            "lr": compute_learning_rate(settings, step),
            "step_seconds": step_seconds,
            "tokens_per_second": schedule.get_batch_size(step) * tokens_per_sample / step_seconds,
            "mfu": result.flops / step_seconds / self._peak_flops,
            "peak_memory_bytes": result.peak_memory,
            "targets": result.target_count,
            "time": round(time.time(), 3),
            **result.extra_metrics,
        }
        if result.has_overflowed:
            metrics["skipped"] = "fp16 overflow"
        elif not result.is_finite:
            metrics["skipped"] = "not finite"
        elif not result.target_count:
            metrics["skipped"] = "no targets"
        return metrics

    def write_metrics(self, metrics: Metrics) -> None:
        if self._metrics_file is None:
            return
        self._metrics_file.write(metrics)
        for write in self._writers:
            write(metrics)
        if self._forecast:
            self._forecast.record_step(metrics)
        if "skipped" in metrics:
            log.warning(f"step {metrics['step']} skipped: {metrics['skipped']}")
        if "valid_loss" in metrics:
            log.info(f"step {metrics['step']}  validation loss {metrics['valid_loss']:.4f}")

    def log_event(self, kind: str, step: int, message: str) -> None:
        """On rank 0, log `message` as a warning and append it to `logs/events.jsonl`."""
        if self._metrics_file is not None:
            log.warning(message)
            events.record_event(self._log_directory, kind, step, message)

    def sync_metrics(self) -> None:
        """Flush the metrics to disk, so that a power failure loses none before a checkpoint."""
        if self._metrics_file is not None:
            self._metrics_file.sync()
