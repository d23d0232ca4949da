"""Runs the steps of `log.profile` under `torch.profiler`, and writes their time breakdown."""

import contextlib
import gzip
import json
import logging
import statistics
from typing import Any

from torch.profiler import ProfilerActivity, profile

from shardwright import files
from shardwright.observe.trace_analysis import RANGE_PREFIX, STEP_PARTS, Trace
from shardwright.plan.report import format_layout
from shardwright.runtime.profiler_ranges import enable_ranges, record_range
from shardwright.training.callbacks.base import Callback, TrainerState

log = logging.getLogger(__name__)


class Profiler(Callback):
    """Writes a trace for each rank and `logs/profile.json`, after the last profiled step.

    Its hooks are collective over all ranks, so it requires `parallel.sync = step`.
    """

    def __init__(self, state: TrainerState) -> None:
        super().__init__(state)
        self._log_directory = state.run_directory.logs_directory
        self._requested_steps = state.settings.log.parse_profiled_steps()
        self._recorded_steps: list[int] = []
        self._exit_stack = contextlib.ExitStack()
        if self._requested_steps:
            self._log_if_out_of_range()

    def _log_if_out_of_range(self) -> None:
        first_step, last_step = self.state.progress.step + 1, self.state.settings.train.last_step
        requested = self._requested_steps
        is_out_of_range = requested[0] > last_step or requested[-1] < first_step
        if is_out_of_range and not any(self._log_directory.glob(f"profile-{requested[0]}-*")):
            log.info(f"log.profile has no effect: this job runs steps {first_step} to {last_step}.")

    def __exit__(self, *exception_info: Any) -> None:
        if exception_info[0] is None:
            self._finish_profile()
        else:
            self._exit_stack.close()

    def handle_step_start(self, step: int) -> None:
        if step not in self._requested_steps:
            self._finish_profile()
            return
        if not self._recorded_steps:
            self._start_profile()
        self._recorded_steps.append(step)

    def _start_profile(self) -> None:
        activities = [ProfilerActivity.CPU]
        if self.state.world.device.type == "cuda":
            activities.append(ProfilerActivity.CUDA)
        self._torch_profiler = self._exit_stack.enter_context(profile(activities=activities))
        self._exit_stack.enter_context(enable_ranges(RANGE_PREFIX))
        self.state.world.barrier()
        self._exit_stack.enter_context(record_range("profile"))

    def _finish_profile(self) -> None:
        steps, self._recorded_steps = self._recorded_steps, []
        if not steps:
            return
        self._exit_stack.close()
        world = self.state.world
        step_range = f"{steps[0]}-{steps[-1]}"
        trace_directory = self._log_directory / f"profile-{step_range}"
        trace_directory.mkdir(exist_ok=True)
        trace_path = trace_directory / f"rank-{world.rank}.json.gz"
        self._torch_profiler.export_chrome_trace(str(trace_path))
        del self._torch_profiler
        text = gzip.decompress(trace_path.read_bytes()).decode(errors="replace")
        trace = Trace(json.loads(text, strict=False)["traceEvents"])
        ranks = world.gather_objects(self._summarize_trace(trace, len(steps)))
        if world.rank == 0:
            mean_seconds = {
                part: statistics.fmean(rank["seconds"][part] for rank in ranks)
                for part in STEP_PARTS
            }
            summary = {
                "steps": step_range,
                "layout": format_layout(self.state.engine.settings),
                "seconds": mean_seconds,
                "ranks": ranks,
            }
            summary_path = self._log_directory / "profile.json"
            files.write_atomically(summary_path, json.dumps(summary).encode())
            log.info(f"{_format_breakdown(steps, mean_seconds)} Traces are in {trace_directory}")
        world.barrier()

    def _summarize_trace(self, trace: Trace, step_count: int) -> dict[str, Any]:
        """Return this rank's seconds per step by part, and its timeline in the first pipeline."""
        mesh = self.state.engine.mesh
        is_first_pipeline = mesh.dp.rank() == mesh.cp.rank() == mesh.tp.rank() == 0
        breakdown = trace.compute_time_breakdown()
        return {
            "seconds": {part: seconds / step_count for part, seconds in breakdown.items()},
            "timeline": trace.build_timeline() if is_first_pipeline else [],
        }


def _format_breakdown(steps: list[int], seconds_by_part: dict[str, float]) -> str:
    parts = {part: seconds for part, seconds in seconds_by_part.items() if seconds}
    validation_seconds = parts.pop("validation", 0) * len(steps)
    step_seconds = sum(parts.values())
    subject = f"Steps {steps[0]}-{steps[-1]} each" if len(steps) > 1 else f"Step {steps[0]}"
    fractions = ", ".join(f"{part} {seconds / step_seconds:.1%}" for part, seconds in parts.items())
    text = f"{subject} took {step_seconds:.3g} s: {fractions}."
    if validation_seconds:
        text += f" Validation took {validation_seconds:.3g} s more."
    return text
