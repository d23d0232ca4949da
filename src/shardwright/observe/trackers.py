"""Metrics for TensorBoard and Weights & Biases. Each context yields a function that logs a step."""

import contextlib
import json
import logging
import os
import statistics
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

from shardwright.files import compute_digest
from shardwright.observe import events
from shardwright.settings.schema import Settings, nest_keys

log = logging.getLogger(__name__)

# By default, wandb uploads the console output, the package list and the command line, which may
# contain a secret in a URL.
_WANDB_PRIVACY_SETTINGS = {"console": "off", "x_disable_meta": True, "x_save_requirements": False}
TrackFunction = Callable[[dict[str, Any]], None]


@contextlib.contextmanager
def open_tensorboard(directory: Path, completed_step: int) -> Iterator[TrackFunction]:
    """Write an event file in `directory` that supersedes any steps after `completed_step`.

    TensorBoard's own writers are not used: they buffer, so a killed rank would leave a gap.
    """
    from tensorboard.compat.proto.event_pb2 import Event
    from tensorboard.summary.writer.record_writer import RecordWriter

    directory.mkdir(exist_ok=True)
    with (directory / f"events.out.tfevents.{time.time_ns()}").open("wb", buffering=0) as file:

        def write_event(**fields: Any) -> None:
            RecordWriter(file).write(Event(wall_time=time.time(), **fields).SerializeToString())

        def track_step(record: dict[str, Any]) -> None:
            scalars = _extract_scalars(record)
            values = [{"tag": name, "simple_value": value} for name, value in scalars.items()]
            write_event(step=record["step"], summary={"value": values})

        write_event(file_version="brain.Event:2")
        # A START event makes readers discard the earlier records of this step and later ones.
        write_event(step=completed_step + 1, session_log={"status": "START"})
        yield track_step


@contextlib.contextmanager
def open_wandb(
    logs_directory: Path, settings: Settings, recent_lines: Iterable[bytes]
) -> Iterator[TrackFunction]:
    """Log to the project `log.wandb`, or only warn if the service is unavailable.

    A wandb run cannot rewind, so a failure or a rollback starts a new run in the same group, and
    `recent_lines` of the metrics file are sent to it again.
    """
    os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
    run_directory = logs_directory.parent
    group = run_directory.name
    starts = events.read_records(logs_directory / events.STARTS_FILE)
    interruption_count = sum(bool(start.get("broken")) for start in starts)
    wandb_run = None
    try:
        import wandb

        wandb_run = wandb.init(
            project=settings.log.wandb,
            group=group,
            name=f"{group} ({interruption_count + 1})" if interruption_count else group,
            id=compute_digest([group, starts[:1], interruption_count])[:16],
            resume="allow",
            dir=run_directory,
            settings=wandb.Settings(silent=True, finish_timeout=60, **_WANDB_PRIVACY_SETTINGS),
        )
        wandb_run.config.update(nest_keys(settings.in_force()), allow_val_change=True)
        log.info(f"Weights & Biases: {'offline' if wandb_run.offline else wandb_run.url}")
    except Exception as error:  # A restart must not fail because a service is down.
        log.warning(f"Continuing without Weights & Biases: {error}")

    def track_step(record: dict[str, Any]) -> None:
        if wandb_run:
            wandb_run.log(_extract_scalars(record), step=record["step"], commit=True)

    with wandb_run or contextlib.nullcontext():
        if starts and starts[-1].get("broken"):
            # A killed rank may not have uploaded its last steps.
            for line in recent_lines:
                track_step(json.loads(line))
        yield track_step


def _extract_scalars(record: dict[str, Any]) -> dict[str, float]:
    """Return the metrics of `record` as numbers. A per-layer metric becomes its mean."""
    scalars = {
        name: statistics.fmean(value) if isinstance(value, list) else value
        for name, value in record.items()
        if name not in ("step", "time")
    }
    scalars["skipped"] = float("skipped" in record)
    return scalars
