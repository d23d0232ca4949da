"""Reading the records in a run directory. The run may be in progress, or from an older release."""

import io
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.json

from shardwright import files
from shardwright.errors import InputError
from shardwright.observe import events
from shardwright.settings.load import load_settings
from shardwright.settings.schema import Settings

OVERHEAD_LABEL = "starting, validating, saving"

# A metrics file up to this size may hold only a first line that is still being written.
_MAX_PARTIAL_LINE_BYTES = 4096
_READ_BLOCK_BYTES = 1 << 24
_WARMUP_STEPS = 2
_SCALAR_METRICS = (
    "step",
    "time",
    "loss",
    "valid_loss",
    "grad_norm",
    "lr",
    "step_seconds",
    "tokens_per_second",
    "mfu",
    "tokens",
    "peak_memory_bytes",
    "noise_scale",
    "balance_loss",
    "dropped_share",
)
# These metrics have a value for each layer, which the function reduces to the most extreme one.
_LAYER_METRICS = {"expert_load_max": np.fmax, "expert_load_min": np.fmin}
_SCHEMA = pa.schema(
    dict.fromkeys(_SCALAR_METRICS, pa.float64())
    | dict.fromkeys(_LAYER_METRICS, pa.list_(pa.float64()))
    | {"skipped": pa.string()}
)


class RunHistory:
    """The settings, metrics, events and profile of the run in `directory`.

    A report is needed most after a failure, so a damaged file is only listed in
    `unreadable_files`. Raises `InputError` if `directory` is not a run directory.
    """

    def __init__(self, directory: Path, name: str) -> None:
        settings_path = directory / "settings.toml"
        metrics_path = directory / "metrics.jsonl"
        if not (settings_path.is_file() or metrics_path.is_file()):
            nested_runs = sorted(path.parent for path in directory.glob(f"*/{metrics_path.name}"))
            reason = f"it has no {metrics_path.name}" if directory.exists() else "it does not exist"
            hint = f"; did you mean {nested_runs[0]}?" if nested_runs else ""
            raise InputError(f"{directory} is not a run directory: {reason}{hint}")
        self.name = name
        self.logs_directory = directory / "logs"
        self.unreadable_files: list[str] = []
        self.settings: Settings = self._read_or_default(
            settings_path, lambda path: load_settings(path, {"run.dir": directory}), Settings()
        )

        has_metrics = metrics_path.exists()
        self.table = _read_metrics([metrics_path] if has_metrics else [])
        is_empty = len(self.table) == 0
        if has_metrics and is_empty and metrics_path.stat().st_size > _MAX_PARTIAL_LINE_BYTES:
            self.unreadable_files.append(metrics_path.name)
        self.steps = self["step"]
        self.is_skipped = self.table["skipped"].is_valid().to_numpy()

        self.events = events.read_records(self.logs_directory / events.EVENTS_FILE)
        self.starts = events.read_records(self.logs_directory / events.STARTS_FILE)
        self.last_start = self.starts[-1] if self.starts else {}
        prediction = self.last_start.get("predicted")
        if prediction and not (isinstance(prediction, dict) and "seconds" in prediction):
            self.unreadable_files.append(events.STARTS_FILE)
            del self.last_start["predicted"]
        profile_path = self.logs_directory / "profile.json"
        self.profile = self._read_or_default(profile_path, _read_profile, {})

    def _read_or_default(self, path: Path, read_file: Callable[[Path], Any], default: Any) -> Any:
        try:
            return read_file(path) if path.exists() else default
        except InputError:
            self.unreadable_files.append(path.name)
            return default

    def __getitem__(self, metric: str) -> np.ndarray:
        """Return the value of `metric` at each step, with NaN where it is missing."""
        column = self.table[metric]
        if metric not in _LAYER_METRICS:
            return column.to_numpy()
        layer_counts = pc.list_value_length(column).fill_null(0).to_numpy()
        offsets = layer_counts.cumsum() - layer_counts
        is_present = layer_counts > 0
        layer_values = pc.list_flatten(column).to_numpy()
        values = np.full(len(layer_counts), np.nan)
        values[is_present] = _LAYER_METRICS[metric].reduceat(layer_values, offsets[is_present])
        return values

    def get_recent_values(self, metric: str) -> np.ndarray:
        """Return `metric` after the warm-up of the last start, which may have a new layout."""
        values = self[metric][self.steps > self.last_start.get("step", 0)]
        return values[_WARMUP_STEPS:] if len(values) > _WARMUP_STEPS else values

    def compute_time_breakdown(self) -> dict[str, float]:
        """Return the seconds of the run's jobs by category, excluding the time between jobs."""
        rolled_back = _read_metrics(list(self.logs_directory.glob("metrics-after-*.jsonl")))
        step_seconds = self["step_seconds"]
        breakdown = {
            "useful steps": np.nansum(step_seconds[~self.is_skipped]),
            "skipped steps": np.nansum(step_seconds[self.is_skipped]),
            "rolled-back steps": np.nansum(rolled_back["step_seconds"].to_numpy()),
        }
        timestamps = np.concatenate([self["time"], rolled_back["time"].to_numpy()])
        if not self.starts or np.isnan(timestamps).any():  # Older releases recorded no timestamps.
            return breakdown
        timestamps = np.append(timestamps, [record["time"] for record in self.starts + self.events])
        total_seconds = timestamps.max() - self.starts[0]["began"]
        for start in self.starts[1:]:
            if not start["again"]:  # This is a new job, not a restart within one.
                previous_job_end = timestamps[timestamps < start["time"]].max(initial=0)
                total_seconds -= max(0, start["began"] - previous_job_end)
        return breakdown | {OVERHEAD_LABEL: max(0, total_seconds - sum(breakdown.values()))}


def _read_profile(path: Path) -> dict[str, Any]:
    profile = files.read_json(path)
    if not all(profile.get(key) for key in ("steps", "seconds", "ranks")):
        raise InputError(f"{path} is not a profile")
    return profile


def _read_metrics(paths: list[Path]) -> pa.Table:
    tables = [_SCHEMA.empty_table()]
    for path in paths:
        with path.open("rb") as file:
            while block := file.read(_READ_BLOCK_BYTES) + file.readline():
                tables.append(_parse_lines(block))
    return pa.concat_tables(tables).filter(pc.field("step").is_valid())


def _parse_lines(block: bytes) -> pa.Table:
    """Parse the JSON lines in `block`, bisecting it to drop any corrupt or incomplete line."""
    options = pyarrow.json.ParseOptions(_SCHEMA, unexpected_field_behavior="ignore")
    try:
        return pyarrow.json.read_json(io.BytesIO(block), parse_options=options)
    except pa.ArrowInvalid:
        midpoint = len(block) // 2
        boundary = block.find(b"\n", midpoint, -1) + 1 or block.rfind(b"\n", 0, midpoint) + 1
        if not boundary or b"{" not in block:
            return _SCHEMA.empty_table()
        return pa.concat_tables([_parse_lines(block[:boundary]), _parse_lines(block[boundary:])])
