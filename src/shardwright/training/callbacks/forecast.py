"""The planner's estimates of time and memory for the hardware that a job is running on."""

import logging
import statistics
from datetime import timedelta
from typing import Any

import psutil

from shardwright.architectures.model_config import ModelConfig
from shardwright.layout.hardware import get_host_memory_bytes, get_local_world_size
from shardwright.parallel.world import World
from shardwright.plan import report
from shardwright.plan.estimate import IDLE_BYTES, Estimator
from shardwright.plan.selection import build_local_cluster_model
from shardwright.settings.batch_schedule import BatchSchedule
from shardwright.settings.schema import Settings

log = logging.getLogger(__name__)

_WARMUP_STEPS = 2
_TIMED_STEPS = 3


def create_estimator(world: World, settings: Settings, config: ModelConfig) -> Estimator:
    cluster = build_local_cluster_model(settings, world.hardware, get_local_world_size())
    return Estimator(config, settings, cluster)


def estimate_free_host_memory(world: World, settings: Settings, config: ModelConfig) -> float:
    """Return the bytes of host memory per rank that are expected to stay free during training."""
    if config.is_external:  # its activation memory is unknown, so assume that a quarter is free
        available_bytes = min(psutil.virtual_memory().available, get_host_memory_bytes())
        return available_bytes / get_local_world_size() / 4
    estimator = create_estimator(world, settings, config)
    cluster = estimator.cluster
    estimate = estimator.estimate_layout(settings, simulated=False)
    if cluster.device_type == "cpu":
        return max(0.0, cluster.memory_bytes - estimate.peak_memory)
    return max(0.0, cluster.host_memory_bytes - estimate.memory["host"] - IDLE_BYTES["cuda"])


class Forecast:
    """Logs the predicted step time and memory, and compares them with the first full steps."""

    def __init__(self, world: World, settings: Settings, config: ModelConfig) -> None:
        self.estimate = create_estimator(world, settings, config).estimate_layout(settings)
        self._global_batch = settings.train.global_batch
        self._batch_schedule = BatchSchedule(settings)
        self._measured_seconds: list[float] = []

    def log_prediction(self, step_count: int) -> None:
        """Log the expected duration, because the first step may take minutes with no output."""
        step_seconds = self.estimate.step_seconds
        duration = timedelta(seconds=round(step_seconds * step_count))
        log.info(f"The planner expects {step_seconds:.3g} s a step, so {duration} for this job.")

    def record_step(self, metrics: dict[str, Any]) -> None:
        required_count = _WARMUP_STEPS + _TIMED_STEPS
        is_full_batch = self._batch_schedule.get_batch_size(metrics["step"]) == self._global_batch
        if not is_full_batch or len(self._measured_seconds) == required_count:
            return
        self._measured_seconds.append(metrics["step_seconds"])
        if len(self._measured_seconds) == required_count:
            log.info(
                f"Predicted {self.estimate.step_seconds:.3g} s a step and "
                f"{report.format_memory(self.estimate.peak_memory)}; measured "
                f"{statistics.median(self._measured_seconds[_WARMUP_STEPS:]):.3g} s and "
                f"{report.format_memory(metrics['peak_memory_bytes'])}."
            )
