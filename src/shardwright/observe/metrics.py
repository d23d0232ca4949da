"""`metrics.jsonl`: one line for each optimizer step."""

import collections
import json
import math
import os
import time
from pathlib import Path
from typing import Any

from shardwright import files


class MetricsFile:
    """Appends to the metrics file at `path`, continuing after `step`.

    Damaged lines, and the lines of later steps, are first moved to a file in `logs_directory`.
    """

    def __init__(self, path: Path, step: int, logs_directory: Path) -> None:
        self.recent_lines = collections.deque[bytes](maxlen=1000)  # the last lines that are kept
        removed_lines: dict[int, bytes] = {}  # by line index
        kept_size = 0
        has_gap = False
        with path.open("a+b") as file:
            file.seek(0)
            for index, line in enumerate(file):
                if 0 < _parse_step(line) <= step:
                    self.recent_lines.append(line)
                    kept_size += len(line)
                    has_gap = bool(removed_lines)
                else:
                    removed_lines[index] = line
        self.has_removed_lines = bool(removed_lines)
        if removed_lines:
            removed_path = logs_directory / f"metrics-after-{step}-{time.time_ns()}.jsonl"
            with removed_path.open("wb") as file:
                file.writelines(removed_lines.values())
        if has_gap:
            partial_path = path.with_name(f".{path.name}")
            with path.open("rb") as source, partial_path.open("wb") as target:
                target.writelines(
                    line for index, line in enumerate(source) if index not in removed_lines
                )
            files.commit_path(partial_path, path)
        elif removed_lines:
            os.truncate(path, kept_size)
        self._file = path.open("ab")

    def write(self, record: dict[str, Any]) -> None:
        """Append `record` as one line. JSON has no NaN or infinity, so those become null."""
        json_record = {
            name: None if isinstance(value, float) and not math.isfinite(value) else value
            for name, value in record.items()
        }
        self._file.write(json.dumps(json_record).encode() + b"\n")
        self._file.flush()

    def sync(self) -> None:
        os.fsync(self._file.fileno())

    def close(self) -> None:
        self._file.close()


def _parse_step(line: bytes) -> int:
    """Return the step of `line`, or 0 if the line is corrupt or was truncated by a crash."""
    try:
        return int(json.loads(line)["step"]) if line.endswith(b"\n") else 0
    except (ValueError, KeyError, TypeError, OverflowError):
        return 0
