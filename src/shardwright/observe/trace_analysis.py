"""A breakdown of one rank's time from a `torch.profiler` trace. Each instant counts once."""

import collections
from typing import Any

import numpy as np

STEP_PARTS = (
    "compute",
    "communication",
    "bubble",
    "data",
    "optimizer",
    "checkpoint",
    "validation",
    "other",
)
# The indices of `STEP_PARTS`.
COMPUTE, COMMUNICATION, BUBBLE, DATA, OPTIMIZER, CHECKPOINT, VALIDATION, OTHER = range(8)
RANGE_PREFIX = "shardwright:"  # starts the name of each of Shardwright's profiler ranges

_GPU_CATEGORIES = ("kernel", "gpu_memcpy", "gpu_memset")
_LAUNCH_CATEGORIES = ("cuda_runtime", "cuda_driver")
_HOST_CATEGORIES = ("user_annotation", "cpu_op")
# Where kernels overlap, the time counts toward the part that is last in this order.
_KERNEL_PRECEDENCE = (
    BUBBLE,
    COMMUNICATION,
    DATA,
    OPTIMIZER,
    CHECKPOINT,
    VALIDATION,
    OTHER,
    COMPUTE,
)


class Trace:
    """The ranges and GPU kernels among the `traceEvents` of a trace. Times are in microseconds."""

    def __init__(self, events: list[dict[str, Any]]) -> None:
        self.spans: dict[str, list[tuple[float, float]]] = collections.defaultdict(list)  # by label
        self.stage_spans: list[tuple[str, float, float]] = []  # with "KIND STAGE MICRO_BATCH"
        launch_times = {}  # by correlation id
        kernels = []
        for event in events:
            if event.get("ph") != "X":  # Only complete events have a duration.
                continue
            category, name = event.get("cat"), event["name"]
            start, end = event["ts"], event["ts"] + event["dur"]
            correlation_id = event.get("args", {}).get("correlation")
            if category in _GPU_CATEGORIES:
                kernels.append((start, end, "nccl" in name.lower(), correlation_id))
            elif category in _LAUNCH_CATEGORIES:
                launch_times[correlation_id] = start
            elif category == "user_annotation" and name.startswith(RANGE_PREFIX):
                label, _, action = name.removeprefix(RANGE_PREFIX).partition(" ")
                self.spans[label].append((start, end))
                if label == "stage":
                    self.stage_spans.append((action, start, end))
            elif category in _HOST_CATEGORIES and name.startswith("FSDP::"):
                self.spans["fsdp"].append((start, end))
            elif category in _HOST_CATEGORIES and _is_blocking_communication(name):
                self.spans["wait"].append((start, end))
        # A GPU runs behind its host, so a kernel is attributed to the range that launched it.
        rows = [
            (start, end, is_nccl, launch_times.get(correlation_id, start))
            for start, end, is_nccl, correlation_id in kernels
        ]
        table = np.array(rows).reshape(-1, 4)
        self.kernel_spans = table[:, :2]
        self.is_nccl = table[:, 2] > 0
        self.launch_times = table[:, 3]

    def compute_time_breakdown(self) -> dict[str, float]:
        """Return the seconds of the "profile" range by each of `STEP_PARTS`."""
        all_spans = [self.kernel_spans.ravel(), *map(np.ravel, self.spans.values())]
        edges = np.unique(np.concatenate(all_spans).clip(*self.spans["profile"][0]))
        midpoints = (edges[1:] + edges[:-1]) / 2
        is_waiting = self._is_in_range(midpoints, "wait")
        if len(self.kernel_spans):
            parts = self._classify_times(midpoints, is_waiting)
            parts[parts == COMPUTE] = OTHER  # While no kernel runs, the GPU waits for its host.
            kernel_parts = self._classify_times(self.launch_times, self.is_nccl)
            for part in _KERNEL_PRECEDENCE:
                parts[_is_within_spans(midpoints, self.kernel_spans[kernel_parts == part])] = part
        else:
            # Outside its stages and FSDP2, PyTorch's pipeline schedule only waits for transfers.
            parts = self._classify_times(midpoints, is_waiting | self._is_between_stages(midpoints))
        seconds = np.bincount(parts, weights=np.diff(edges), minlength=len(STEP_PARTS)) / 1e6
        return dict(zip(STEP_PARTS, seconds.tolist(), strict=True))

    def build_timeline(self) -> list[tuple[str, float, float]]:
        """Return `(label, start, end)` on the device for each action of the last pipeline step."""
        timeline = []
        previous_end, _ = max(self.spans["pipeline"], default=(0, 0))
        for action, start, end in sorted(self.stage_spans, key=lambda span: span[1]):
            # This skips earlier steps, and the weight gradients that a whole backward contains.
            if start < previous_end:
                continue
            is_launched = (start <= self.launch_times) & (self.launch_times < end)
            kernel_spans = self.kernel_spans[is_launched & ~self.is_nccl]
            if len(kernel_spans):
                timeline.append((action, kernel_spans.min(), kernel_spans.max()))
            else:
                timeline.append((action, start, end))
            previous_end = end
        return timeline

    def _is_in_range(self, times: np.ndarray, label: str) -> np.ndarray:
        return _is_within_spans(times, self.spans[label])

    def _is_between_stages(self, times: np.ndarray) -> np.ndarray:
        is_working = self._is_in_range(times, "stage") | self._is_in_range(times, "fsdp")
        return self._is_in_range(times, "pipeline") & ~is_working

    def _classify_times(self, times: np.ndarray, is_waiting: np.ndarray) -> np.ndarray:
        """Return an index into `STEP_PARTS` for each of `times`, by the first true condition."""
        conditions = {
            CHECKPOINT: self._is_in_range(times, "checkpoint"),
            VALIDATION: self._is_in_range(times, "validation"),
            BUBBLE: is_waiting & self._is_between_stages(times),
            COMMUNICATION: is_waiting,
            DATA: self._is_in_range(times, "data"),
            OPTIMIZER: self._is_in_range(times, "optimizer"),
            COMPUTE: self._is_in_range(times, "step"),
        }
        return np.select(list(conditions.values()), list(conditions), OTHER)


def _is_blocking_communication(event_name: str) -> bool:
    # Shardwright's Gloo collectives are synchronous. Sends and receives overlap compute, and the
    # waits for them have a range of their own.
    if event_name.startswith(("gloo:send", "gloo:recv")):
        return False
    return event_name.startswith(("c10d::", "gloo:"))


def _is_within_spans(times: np.ndarray, spans: Any) -> np.ndarray:
    """Return whether each of `times` is in any `[start, end)` of `spans`, which may overlap."""
    starts, ends = np.sort(np.reshape(spans, (-1, 2)), axis=0).T
    return starts.searchsorted(times, "right") > ends.searchsorted(times, "right")
