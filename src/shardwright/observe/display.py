"""Training progress: a progress bar on a terminal, and plain lines on any other output."""

import collections
import contextlib
import logging
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from datetime import timedelta
from typing import Any

log = logging.getLogger(__name__)

_LINE_INTERVAL_SECONDS = 10
_STEP_TIME_WINDOW = 31  # The remaining time is estimated from the median of this many steps.
_SHOW_CURSOR = "\x1b[?25h"


@contextlib.contextmanager
def show_progress(
    completed_step: int, last_step: int, total_steps: int, unit: str
) -> Iterator[Callable[[dict[str, Any]], None]]:
    """Yield a function that displays one step's metrics, with the throughput in `unit`.

    This job runs the steps after `completed_step` up to `last_step`, of a run of `total_steps`.
    """
    recent_seconds: collections.deque[float] = collections.deque(maxlen=_STEP_TIME_WINDOW)
    last_log_time = time.monotonic()
    milestone_interval = max(1, total_steps // 10)

    with _open_progress_bar(completed_step, last_step) as update_bar:

        def show_step(metrics: dict[str, Any]) -> None:
            nonlocal last_log_time
            step = metrics["step"]
            recent_seconds.append(metrics["step_seconds"])
            remaining_seconds = statistics.median_low(recent_seconds) * (last_step - step)
            line = _format_step(metrics, total_steps, unit, remaining_seconds)
            if update_bar:
                update_bar(step, line)
            is_milestone = step in (completed_step + 1, last_step) or step % milestone_interval == 0
            if is_milestone or time.monotonic() - last_log_time > _LINE_INTERVAL_SECONDS:
                is_file_only = update_bar and not is_milestone
                log.info(line, extra={"file_only": True} if is_file_only else None)
                last_log_time = time.monotonic()

        yield show_step


def _format_step(
    metrics: dict[str, Any], total_steps: int, unit: str, remaining_seconds: float
) -> str:
    fields = [
        f"step {metrics['step']}/{total_steps}",
        f"loss {metrics['loss']:.4f}",
        f"{metrics['tokens_per_second']:,.0f} {unit}/s",
    ]
    if metrics["mfu"]:
        fields.append(f"MFU {metrics['mfu']:.0%}")
    fields.append(f"{metrics['peak_memory_bytes'] / 2**30:.1f} GiB")
    fields.append(f"{timedelta(seconds=round(remaining_seconds))} left")
    return "  ".join(fields)


def restore_terminal() -> None:
    """Show the cursor, which the progress bar of a killed rank leaves hidden."""
    if sys.stdout.isatty():
        with contextlib.suppress(OSError):
            print(_SHOW_CURSOR, end="", flush=True)


@contextlib.contextmanager
def _open_progress_bar(
    completed_step: int, last_step: int
) -> Iterator[Callable[[int, str], None] | None]:
    """Yield a function that sets the bar's step and text, or None if stdout is not a terminal."""
    if not sys.stdout.isatty():
        yield None
        return
    from rich.progress import BarColumn, Progress, TextColumn

    columns = TextColumn("{task.description}"), BarColumn(None)
    with Progress(*columns, transient=True, refresh_per_second=4) as bar:
        task = bar.add_task("first step", total=last_step, completed=completed_step)
        yield lambda step, line: bar.update(task, completed=step, description=line)
