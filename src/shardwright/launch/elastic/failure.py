"""The reasons for which an attempt fails, and the policy that decides whether to restart."""

import time
import traceback
from typing import Literal, NamedTuple

from shardwright.errors import InputError, MissingDeviceError, RunError, TransientError
from shardwright.launch.elastic import error_causes
from shardwright.runtime.control_channel import RescaleInterrupt

FailureKind = Literal[
    "input",  # invalid settings or data, which a restart would not change
    "final",  # any other error that a restart would repeat
    "error",  # an exception that may or may not recur
    "device",  # a GPU fault, which may recur on the same host
    "killed",  # a process exited without a result
    "hung",  # a rank was stopped by a signal, or made no progress
    "peer",  # a rank lost its connection to another, or timed out waiting for it
    "host",  # a host is unreachable
    "rescale",  # the ranks stopped so that a host can join
]


class Failure(NamedTuple):
    """Why an attempt ended without a result. Hosts exchange it as JSON."""

    kind: FailureKind
    message: str
    signature: str = ""  # an exception's type and source location, to recognize a repetition
    step: int = 0  # the last step that had started
    timestamp: float = 0.0
    rank: int = -1

    @classmethod
    def from_exception(
        cls, error: BaseException, rank_name: str, rank: int, is_multi_host: bool
    ) -> "Failure":
        """Classify an `error` that was raised in `rank`, and so has a traceback."""
        if isinstance(error, MissingDeviceError) and is_multi_host:
            message = f"{rank_name}: {error}"
            return cls("device", message, "no device", timestamp=time.time(), rank=rank)
        if isinstance(error, InputError):
            return cls("input", str(error), timestamp=time.time())
        if isinstance(error, RescaleInterrupt):
            return cls("rescale", str(error), timestamp=time.time())
        kind, description = _classify_error(error)
        innermost_frame = traceback.extract_tb(error.__traceback__)[-1]
        # GPU faults are reported asynchronously, so their source location is arbitrary.
        location = "" if kind == "device" else f"{innermost_frame.name} {innermost_frame.lineno}"
        signature = f"{type(error).__name__} {location}"
        message = f"{rank_name} failed: {description.rstrip()}"
        return cls(kind, message, signature, timestamp=time.time(), rank=rank)


def _classify_error(error: BaseException) -> tuple[FailureKind, str]:
    """Return the kind of failure, and the text to show for it."""
    if isinstance(error, TransientError):
        return "error", str(error)
    if isinstance(error, RunError):
        return "final", str(error)
    if advice := error_causes.describe_exhausted_resource(error):
        return "final", advice
    formatted_traceback = "".join(traceback.format_exception(error))
    if error_causes.is_device_fault(error):
        return "device", formatted_traceback
    if error_causes.is_lost_peer(error):
        return "peer", formatted_traceback
    return "error", formatted_traceback


class RestartBudget:
    """Allows up to `max_restarts` consecutive restarts that do not reach a new step."""

    def __init__(self, max_restarts: int) -> None:
        self.max_restarts = max_restarts
        self.failure_count = 0
        self._max_step = 0
        self._failures_without_progress = 0
        self._seen_errors: set[tuple[str, int]] = set()  # signatures, with the checkpoint step

    def record_failure(self, failure: Failure, checkpoint_step: int, is_local: bool = True) -> None:
        """Count `failure`, and raise InputError or RunError if this host must not restart.

        `checkpoint_step` is the step of the latest checkpoint, and `is_local` is whether the rank
        that failed is on this host.
        """
        if failure.kind == "input":
            raise InputError(failure.message)
        if failure.kind == "final" or self.max_restarts == 0:
            raise RunError(failure.message)
        if failure.kind == "error" or (failure.kind == "device" and is_local):
            if (failure.signature, checkpoint_step) in self._seen_errors:
                raise RunError(f"{failure.message}\nNot restarting: it is the same error twice.")
            self._seen_errors.add((failure.signature, checkpoint_step))
        self.failure_count += 1
        if failure.step > self._max_step:
            self._max_step = failure.step
            self._failures_without_progress = 0
        self._failures_without_progress += 1
        if self._failures_without_progress > self.max_restarts:
            raise RunError(
                f"{failure.message}\nNot restarting: recovery.restarts = {self.max_restarts} "
                f"restarts have got no further than step {self._max_step}."
            )
