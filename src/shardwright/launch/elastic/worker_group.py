"""The ranks of one attempt on this host: forking, monitoring, and diagnosing their failures."""

import contextlib
import os
import pickle
import re
import signal
import sys
import time
from collections.abc import Callable
from typing import Any, NoReturn

from shardwright.launch import worker
from shardwright.launch.elastic.failure import Failure
from shardwright.launch.elastic.hung_ranks import find_hung_ranks
from shardwright.launch.elastic.stack_dumps import parse_main_thread_frames
from shardwright.launch.parent_death import kill_group_on_close
from shardwright.launch.worker import Attempt
from shardwright.runtime.control_channel import WorkerPhase

_OUT_OF_MEMORY_HINT = (
    " (the kernel sends this signal when the host is out of memory: `shardwright plan` shows the "
    "memory use, and a lower cluster.memory_gib selects a layout that uses less)"
)
_WATCHDOG_SIGNATURE = "watchdog abort"
_WATCHDOG_HINT = "NCCL's watchdog aborts a rank after a collective has timed out or failed."
_POLL_SECONDS = 0.02
_GRACE_SECONDS = 1.0  # for the root cause to appear after a lost peer, and for stack dumps
_MAX_STOPPED_SECONDS = 10
_KILL_TIMEOUT_SECONDS = 60  # a rank that is blocked in a driver does not exit, even on SIGKILL


class WorkerGroup:
    """Runs the ranks of `attempt` as children of this process, which is the fork server."""

    def __init__(self, attempt: Attempt, timeout_seconds: float) -> None:
        self.attempt = attempt
        self._max_stopped_seconds = min(timeout_seconds, _MAX_STOPPED_SECONDS)
        self._pids: dict[int, int] = {}
        self._exit_codes: dict[int, int] = {}
        self._stopped_seconds: dict[int, float] = {}  # of the ranks that a signal has stopped
        self._write_descriptors: list[int] = []  # each rank is killed when its pipe is closed

    def run_workers(self, uses_gpus: bool, wait_for_cancellation: Callable[[float], bool]) -> Any:
        """Return the first rank's result, a `Failure`, or None if the attempt is cancelled.

        `wait_for_cancellation(seconds)` blocks for up to that time, and returns whether to cancel.
        All ranks are killed before this returns.
        """
        try:
            for rank in self.attempt.ranks:
                self._fork_rank(rank, uses_gpus)
            while not wait_for_cancellation(_POLL_SECONDS):
                self._poll_processes()
                if any(self._exit_codes.values()) or self._has_timed_out():
                    return self._find_root_cause()
                if not self._get_running_ranks():
                    return self._read_result(self.attempt.ranks[0])
            return None
        finally:
            self._kill_workers()

    def _fork_rank(self, rank: int, uses_gpus: bool) -> None:
        read_descriptor, write_descriptor = os.pipe()
        self._write_descriptors.append(write_descriptor)
        pid = os.fork()
        if pid == 0:
            self._close_pipes()
            _run_forked_rank(self.attempt, rank, read_descriptor, uses_gpus)
        self._pids[rank] = pid
        kill_group_on_close(read_descriptor, pid)
        os.close(read_descriptor)

    def _kill_workers(self) -> None:
        for rank, pid in self._pids.items():
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(pid, signal.SIGKILL)  # the group includes the rank's compile workers
            if rank not in self._exit_codes:
                os.kill(pid, signal.SIGKILL)
        deadline = time.monotonic() + _KILL_TIMEOUT_SECONDS
        while self._get_running_ranks() and time.monotonic() < deadline:
            time.sleep(_POLL_SECONDS / 4)
            self._poll_processes()
        self._close_pipes()

    def _close_pipes(self) -> None:
        while self._write_descriptors:
            os.close(self._write_descriptors.pop())

    def _get_running_ranks(self) -> list[int]:
        return [rank for rank in self._pids if rank not in self._exit_codes]

    def _poll_processes(self) -> None:
        for rank in self._get_running_ranks():
            changed_pid, status = os.waitpid(
                self._pids[rank], os.WNOHANG | os.WUNTRACED | os.WCONTINUED
            )
            if not changed_pid:
                # Time is counted in polls, because this process may have been stopped too.
                if rank in self._stopped_seconds:
                    self._stopped_seconds[rank] += _POLL_SECONDS
            elif os.WIFSTOPPED(status):
                self._stopped_seconds[rank] = 0
            else:
                self._stopped_seconds.pop(rank, None)
                if not os.WIFCONTINUED(status):
                    self._exit_codes[rank] = os.waitstatus_to_exitcode(status)

    def _has_timed_out(self) -> bool:
        """Return whether a heartbeat is overdue, or a rank has been stopped for too long."""
        channel = self.attempt.channel
        if any(channel.read_heartbeat(rank).is_overdue for rank in self._get_running_ranks()):
            return True
        return max(self._stopped_seconds.values(), default=0) > self._max_stopped_seconds

    def _read_result(self, rank: int) -> Any:
        path = self.attempt.get_result_path(rank)
        return pickle.loads(path.read_bytes()) if path.exists() else None

    def _find_root_cause(self) -> Failure:
        """Return the original failure. The other ranks only report that they have lost a peer."""
        grace_seconds = _GRACE_SECONDS if any(self._exit_codes.values()) else 0
        deadline = time.monotonic() + grace_seconds
        while (failure := self._find_first_failure()) is None or failure.kind == "peer":
            if not self._get_running_ranks() or time.monotonic() > deadline:
                return self._explain_lost_peer(failure)
            time.sleep(_POLL_SECONDS)
            self._poll_processes()
        return failure

    def _explain_lost_peer(self, peer_failure: Failure | None) -> Failure:
        """Name a hung rank if the others timed out. `peer_failure` is the earliest of theirs."""
        if peer_failure is None:
            message = "the ranks stopped responding, all waiting for another"
            return self._diagnose_hang() or Failure("peer", message)
        if peer_failure.signature == _WATCHDOG_SIGNATURE:
            if hang := self._diagnose_hang():
                return hang._replace(message=f"{hang.message}\nThen {peer_failure.message}")
            return peer_failure
        # A rank that is still computing can cause a timeout, but not a broken connection.
        if self._stopped_seconds or re.search("(?i)timed? ?out", peer_failure.message):
            return self._diagnose_hang() or peer_failure
        return peer_failure

    def _find_first_failure(self) -> Failure | None:
        """Prefer a killed rank, then the earliest error, and then the earliest lost peer."""
        failures = []
        for rank, exit_code in self._exit_codes.items():
            if isinstance(result := self._read_result(rank), Failure):
                failures.append(result)
            elif exit_code != 0:
                rank_name = self.attempt.format_rank(rank)
                message = f"{rank_name} {_describe_exit(exit_code)}{self._format_stack(rank)}"
                if not self._was_aborted_while_waiting(rank):
                    return Failure("killed", message)
                message = f"{message}\n{_WATCHDOG_HINT}"
                failures.append(Failure("peer", message, _WATCHDOG_SIGNATURE))
        return min(
            failures, key=lambda failure: (failure.kind == "peer", failure.timestamp), default=None
        )

    def _was_aborted_while_waiting(self, rank: int) -> bool:
        """NCCL's watchdog aborts the ranks that wait for a hung rank, and not the hung rank."""
        return (
            self._exit_codes[rank] == -signal.SIGABRT
            and self.attempt.channel.read_state(rank).phase == WorkerPhase.WAITING
        )

    def _diagnose_hang(self) -> Failure | None:
        """Name the ranks that a signal has stopped, or else those that the others wait for."""
        stopped_ranks = list(self._stopped_seconds)
        self._request_stack_dumps()
        if stopped_ranks:
            suspect_ranks, symptom = stopped_ranks, "was stopped by a signal"
        else:
            states = {rank: self.attempt.channel.read_state(rank) for rank in self.attempt.ranks}
            running_ranks = self._get_running_ranks()
            suspect_ranks = find_hung_ranks(states, running_ranks, self.attempt.world_size)
            symptom = "stopped responding"
        if not suspect_ranks:
            return None
        rank_names = " or ".join(map(self.attempt.format_rank, suspect_ranks))
        return Failure("hung", f"{rank_names} {symptom}{self._format_stack(suspect_ranks[0])}")

    def _request_stack_dumps(self) -> None:
        """Signal the running ranks to dump their stacks, and wait until they have."""
        for rank in self._get_running_ranks():
            os.kill(self._pids[rank], worker.DUMP_STACK_SIGNAL)
            os.kill(self._pids[rank], signal.SIGCONT)
        deadline = time.monotonic() + _GRACE_SECONDS
        while time.monotonic() < deadline:
            if all(map(self._read_stack_dump, self._get_running_ranks())):
                break
            time.sleep(_POLL_SECONDS)
            self._poll_processes()  # a rank that has timed out may exit without a dump
        time.sleep(5 * _POLL_SECONDS)  # for the dumps to be complete

    def _format_stack(self, rank: int) -> str:
        """Return a message suffix with the main thread's frames, or "" if there is no dump."""
        frames = parse_main_thread_frames(self._read_stack_dump(rank))
        return "\n".join([", at:", *frames]) if frames else ""

    def _read_stack_dump(self, rank: int) -> str:
        path = self.attempt.get_stack_dump_path(rank)
        return path.read_text(errors="replace") if path.exists() else ""


def _describe_exit(exit_code: int) -> str:
    if exit_code > 0:
        return f"exited with {exit_code}"
    hint = _OUT_OF_MEMORY_HINT if exit_code == -signal.SIGKILL else ""
    return f"was killed by {signal.Signals(-exit_code).name}{hint}"


def _run_forked_rank(
    attempt: Attempt, rank: int, parent_descriptor: int, uses_gpus: bool
) -> NoReturn:
    """Run `rank` in this child process, or in a new interpreter if the fork cannot use CUDA."""
    try:
        os.setsid()
        os.environ |= attempt.environment | {
            "RANK": str(rank),
            "WORLD_SIZE": str(attempt.world_size),
            "LOCAL_RANK": str(rank - attempt.ranks[0]),
            "LOCAL_WORLD_SIZE": str(len(attempt.ranks)),
        }
        if uses_gpus and not _can_start_cuda():
            attempt_path = attempt.directory / f"attempt-{rank}"
            attempt_path.write_bytes(pickle.dumps(attempt))
            os.set_inheritable(parent_descriptor, True)
            arguments = ["-P", "-m", worker.__name__, str(attempt_path), str(parent_descriptor)]
            os.execv(sys.executable, [sys.executable, *arguments])
        worker.main(attempt, rank, parent_descriptor)
    finally:
        os._exit(1)


def _can_start_cuda() -> bool:
    """CUDA cannot start in a fork if any import in the parent has initialized the driver."""
    import torch

    try:
        if torch.cuda.is_available():
            torch.cuda.init()
    except Exception:  # not all of its errors are RuntimeErrors
        return False
    return True
