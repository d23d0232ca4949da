"""Hooks on a rank's blocks that record their call order, their run time and their outputs."""

import functools
import time
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn

from shardwright.model.block_discovery import find_first_tensor

# Relative, by device type. GPU kernels may sum in any order, so their rounding is not repeatable.
_REPLAY_TOLERANCE = {"cpu": 1e-5, "cuda": 0.05}


class BlockMonitor:
    """Observes `blocks` for the heartbeat, straggler detection and the determinism check.

    `on_progress` is called before each block's forward. Timing and tracing are off by default.
    """

    def __init__(self, blocks: Iterable[nn.Module], device: torch.device) -> None:
        self.device = device
        self.on_progress: Callable[[], None] = lambda: None
        self.order_hash = 0  # of the indices of the blocks that have been called
        self._timestamps: list[Any] | None = None  # CUDA events or seconds; None unless timing
        self._traces: list[list[Tensor]] = []
        # These hooks run inside those that gather weights, so waits for other ranks are not timed.
        for index, block in enumerate(blocks):
            block.register_forward_pre_hook(functools.partial(self._handle_block_start, index))
            block.register_forward_hook(self._handle_block_end, prepend=True, always_call=True)

    def _handle_block_start(self, index: int, *_: object) -> None:
        self.order_hash = (self.order_hash * 8191 + index + 1) % 65521
        self.on_progress()
        self._record_timestamp()

    def _handle_block_end(self, block: nn.Module, _inputs: object, outputs: Any) -> None:
        self._record_timestamp()
        if not self._traces or (output := find_first_tensor(outputs)) is None:
            return
        self._record_norms(output)
        # A CUDA graph runs no tensor hooks inside its block, so it exposes the gradients instead.
        for gradient in getattr(block.forward, "get_gradients", list)():
            self._record_norms(gradient)
        if output.requires_grad:
            output.register_hook(self._record_norms)

    def start_timing(self) -> None:
        self._timestamps = []

    def _record_timestamp(self) -> None:
        if self._timestamps is None:
            return
        if self.device.type == "cuda":
            event = torch.cuda.Event(enable_timing=True)
            event.record()
            self._timestamps.append(event)
        else:
            self._timestamps.append(time.perf_counter())

    def finish_timing(self) -> float:
        """Return the seconds in forward since `start_timing`. The device must have finished."""
        timestamps, self._timestamps = self._timestamps or [], None
        spans = zip(timestamps[::2], timestamps[1::2], strict=True)
        if self.device.type == "cuda":
            return sum(start.elapsed_time(end) / 1e3 for start, end in spans)
        return sum(end - start for start, end in spans)

    def start_trace(self) -> None:
        """Start a new trace of the blocks' outputs and of their gradients."""
        self._traces.append([])

    def _record_norms(self, x: Tensor) -> None:
        """Record one norm per token, which is sensitive enough to show a single wrong value."""
        self._traces[-1].append(torch.linalg.vector_norm(x.detach().float(), dim=-1))

    def find_first_difference(self) -> int | None:
        """Return the index of the first entry in which the two traces differ, and stop tracing."""
        first_trace, second_trace = self._traces
        self._traces = []
        rtol = _REPLAY_TOLERANCE[self.device.type]
        for index, (first, second) in enumerate(zip(first_trace, second_trace, strict=False)):
            atol = rtol * float(first.nan_to_num(0, 0).mean())
            if not torch.allclose(first, second, rtol, atol, equal_nan=True):
                return index
        return None
