"""Reports ranks that compute consistently slower than the other ranks of their pipeline stage."""

import statistics

import torch
import torch.distributed as dist

from shardwright.parallel import collectives
from shardwright.runtime.device import copy_to_device
from shardwright.training.callbacks.base import Callback, TrainerState
from shardwright.training.callbacks.integrity import is_replay_step
from shardwright.training.callbacks.metrics_logger import MetricsLogger
from shardwright.training.engine import StepResult

_TIMING_INTERVAL_STEPS = 4
_TIMINGS_PER_CHECK = 5
_SLOWDOWN_THRESHOLD = 1.3  # relative to the median rank, in every timing of a check


class StragglerDetector(Callback):
    """Logs a `straggler` event when a rank becomes slow.

    All ranks finish a step together, so it times the forward of each rank's blocks instead.
    """

    def __init__(self, state: TrainerState, metrics_logger: MetricsLogger) -> None:
        super().__init__(state)
        self._metrics_logger = metrics_logger
        self._mesh = state.engine.mesh
        self._forward_seconds: list[float] = []
        self._is_straggler = False  # at the last check

    def _is_timed_step(self, step: int) -> bool:
        return (
            self._mesh.all_ranks.size() > 1
            and step % _TIMING_INTERVAL_STEPS == 0
            and not is_replay_step(self.state.settings, step)
        )

    def handle_step_start(self, step: int) -> None:
        if self._is_timed_step(step):
            self.state.engine.block_monitor.start_timing()

    def check_step(self, result: StepResult) -> None:
        if not self._is_timed_step(self.state.progress.step):
            return
        self._forward_seconds.append(self.state.engine.block_monitor.finish_timing())
        if len(self._forward_seconds) == _TIMINGS_PER_CHECK:
            self._report_stragglers()
            self._forward_seconds = []

    def _report_stragglers(self) -> None:
        state, stage_group = self.state, self._mesh.stage
        device = state.world.device
        local_seconds = copy_to_device(torch.tensor([self._forward_seconds]), device)
        seconds = collectives.all_gather_tensor(
            local_seconds, stage_group
        ).cpu()  # [ranks, timings]
        # With two ranks, torch's median is the lower value, so the slower rank is still detected.
        slowdowns = (seconds[stage_group.rank()] / seconds.median(0).values).tolist()
        is_straggler = min(slowdowns) > _SLOWDOWN_THRESHOLD
        has_changed = is_straggler != self._is_straggler
        change_count = copy_to_device(torch.tensor([has_changed]).long(), device)
        dist.all_reduce(change_count, group=self._mesh.all_ranks)
        if not int(change_count):
            return
        self._is_straggler = is_straggler
        report = None
        if is_straggler and has_changed:
            report = state.rank_name, statistics.median(slowdowns)
        for rank_name, slowdown in filter(None, state.replica_world.gather_objects(report)):
            message = f"Straggler: {rank_name} takes {slowdown:.1f} times as long as its peers."
            self._metrics_logger.log_event("straggler", state.progress.step, message)
