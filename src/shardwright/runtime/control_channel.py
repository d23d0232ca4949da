"""The files through which a supervisor and the ranks on its host communicate."""

import contextlib
import enum
import json
import mmap
import struct
import time
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import NamedTuple

from shardwright.settings.schema import TrainSettings

# A request is an empty file of this name. Both make the ranks save a checkpoint after the step.
STOP_REQUEST = "stop"  # then the job exits
RESCALE_REQUEST = "rescale"  # then the hosts repeat the rendezvous

# The time.monotonic() deadline of the next heartbeat, which is 0 between steps, and the step.
_HEARTBEAT_RECORD = struct.Struct("dq")
_MIN_TIMEOUT_SECONDS = 300


class RescaleInterrupt(Exception):
    """The ranks have saved a checkpoint and stopped, so that another host can join."""


class HeartbeatStatus(NamedTuple):
    is_overdue: bool
    step: int  # the last step that the rank started, or 0


class WorkerPhase(enum.StrEnum):
    COMPUTING = "computing"
    WAITING = "waiting"  # in a collective or receive operation that has not completed
    EXITING = "exiting"


@dataclass
class WorkerState:
    """What a rank publishes so that its supervisor can identify a hung rank."""

    phase: WorkerPhase
    # By process group: the number of operations that this rank has issued, and the member ranks.
    # Both are empty while the rank makes progress.
    sequence_numbers: dict[str, int] = field(default_factory=dict)
    group_members: dict[str, list[int]] = field(default_factory=dict)
    timestamp: float = field(default_factory=time.monotonic)


@dataclass
class ControlChannel:
    """Carries requests to the ranks of one host, and their heartbeats and states back.

    If `is_supervised`, the supervisor and all ranks of the host share both directories, which
    outlive a restart. Otherwise they belong to a single rank.
    """

    directory: Path
    memory_directory: Path | None = None  # in shared memory, for snapshots
    is_supervised: bool = False
    command_start_time: float = field(default_factory=time.time)
    first_attempt_time: float = field(default_factory=time.time)
    failure_count: int = 0  # since `first_attempt_time`
    is_restart: bool = False

    def send_request(self, request: str) -> None:
        (self.directory / request).touch()

    def has_request(self, request: str) -> bool:
        return (self.directory / request).exists()

    def clear_attempt_files(self) -> None:
        """Delete the heartbeats, states and rescale request. A stop request stays in effect."""
        (self.directory / RESCALE_REQUEST).unlink(missing_ok=True)
        for path in [*self.directory.glob("heartbeat-*"), *self.directory.glob("state-*")]:
            path.unlink(missing_ok=True)

    def get_heartbeat_path(self, rank: int) -> Path:
        return self.directory / f"heartbeat-{rank}"

    def read_heartbeat(self, rank: int) -> HeartbeatStatus:
        try:
            deadline, step = _HEARTBEAT_RECORD.unpack(self.get_heartbeat_path(rank).read_bytes())
        except (OSError, struct.error):
            return HeartbeatStatus(is_overdue=False, step=0)
        return HeartbeatStatus(0 < deadline < time.monotonic(), step)

    def write_state(self, rank: int, state: WorkerState) -> None:
        """Replace the state of `rank` atomically. It is diagnostic, so I/O errors are ignored."""
        with contextlib.suppress(OSError):
            partial_path = self.directory / f"state-{rank}.partial"
            partial_path.write_text(json.dumps(asdict(state)))
            partial_path.replace(self.directory / f"state-{rank}")

    def read_state(self, rank: int) -> WorkerState:
        """Return the last state of `rank`. A rank that has published none is computing."""
        try:
            fields = json.loads((self.directory / f"state-{rank}").read_text())
        except OSError:
            return WorkerState(WorkerPhase.COMPUTING)
        return WorkerState(WorkerPhase(fields.pop("phase")), **fields)


class Heartbeat:
    """Publishes the deadline by which a rank must next report progress.

    There is a deadline only inside a step, so that a slow disk is not taken for a hung rank.
    """

    def __init__(self, channel: ControlChannel, rank: int, train_settings: TrainSettings) -> None:
        with channel.get_heartbeat_path(rank).open("w+b") as file:
            file.truncate(_HEARTBEAT_RECORD.size)
            self._record = mmap.mmap(file.fileno(), _HEARTBEAT_RECORD.size)
        self._train_settings = train_settings
        self._step = 0  # 0 between steps
        self._slowest_step_seconds = 0.0
        # The first step may compile, so it gets at least the default train.timeout.
        self._timeout_seconds = max(train_settings.timeout, TrainSettings().timeout)

    @contextlib.contextmanager
    def monitor_step(self, step: int) -> Iterator[None]:
        """Enforce the timeout inside the context. An unset train.timeout adapts to the steps."""
        self._step = step
        start_time = time.monotonic()
        self.report_progress()
        yield
        self._step = 0
        _HEARTBEAT_RECORD.pack_into(self._record, 0, 0, step)
        self._slowest_step_seconds = max(self._slowest_step_seconds, time.monotonic() - start_time)
        self._timeout_seconds = self._train_settings.timeout
        if "timeout" not in self._train_settings.model_fields_set:
            adaptive_timeout = max(_MIN_TIMEOUT_SECONDS, 10 * self._slowest_step_seconds)
            self._timeout_seconds = min(self._timeout_seconds, adaptive_timeout)

    def report_progress(self) -> None:
        """Extend the deadline by the timeout. Outside a step, this does nothing."""
        if self._step:
            deadline = time.monotonic() + self._timeout_seconds
            _HEARTBEAT_RECORD.pack_into(self._record, 0, deadline, self._step)
