"""The JSON Lines files in `logs/` for starts, restarts, rollbacks, spikes and stragglers."""

import contextlib
import json
import time
from pathlib import Path
from typing import Any

EVENTS_FILE = "events.jsonl"
STARTS_FILE = "starts.jsonl"
# The numeric or boolean fields that every valid record has.
_EVENT_FIELDS = ("time", "step")
_START_FIELDS = ("time", "began", "again")


def record_event(
    logs_directory: Path, kind: str, step: int, message: str, append_to_log: bool = False
) -> None:
    """Append an event to `events.jsonl`.

    `append_to_log` also writes `message` to `train.log`, for a process that does not log there.
    """
    line = json.dumps({"time": time.time(), "kind": kind, "step": step, "message": message})
    _append_line(logs_directory / EVENTS_FILE, line)
    if append_to_log:
        timestamp = time.strftime("%Y-%m-%d %H:%M:%S")
        _append_line(logs_directory / "train.log", f"{timestamp} {message}")


def record_start(logs_directory: Path, **fields: Any) -> None:
    """Append the current time and `fields` to `starts.jsonl`."""
    _append_line(logs_directory / STARTS_FILE, json.dumps({"time": time.time(), **fields}))


def _append_line(path: Path, line: str) -> None:
    # Write errors are ignored, because the event being recorded may itself be a full disk.
    with contextlib.suppress(OSError), path.open("a", encoding="utf-8") as file:
        file.write(line + "\n")


def read_records(path: Path) -> list[dict[str, Any]]:
    """Return the records in `path`, skipping any line that is corrupt or lacks a required field."""
    if not path.exists():
        return []
    required_fields = _START_FIELDS if path.name == STARTS_FILE else _EVENT_FIELDS
    records = []
    for line in path.read_bytes().splitlines():
        try:
            record = json.loads(line)
        except ValueError:
            continue
        if isinstance(record, dict) and all(
            isinstance(record.get(name), int | float) for name in required_fields
        ):
            records.append(record)
    return records
