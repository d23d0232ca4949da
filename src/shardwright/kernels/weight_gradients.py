"""Accumulation of weight gradients directly in fp32, fused into the matmul where possible.

With autograd, each micro-batch would write a bf16 gradient and add it in a separate pass. The rest
of backward does not depend on weight gradients, so they can also be deferred until the device is
idle.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from shardwright.runtime.handles import resolve_handle

GradientJob = Callable[[], None]


class TrainableRows(NamedTuple):
    """The trainable rows of a frozen table: `weight[weight_indices]` is `table[table_indices]`."""

    weight: Tensor
    weight_indices: Tensor
    table_indices: Tensor

    def write_into(self, table: Tensor) -> None:
        table.data[self.table_indices] = self.weight.data[self.weight_indices]


class WeightGradientQueue:
    """Decides when each weight gradient of one model is computed.

    It is not thread-local: on a GPU, backward runs in another thread than its caller.
    """

    def __init__(self) -> None:
        self.is_deferring = False  # if set, a pipeline takes every job and runs it later
        self._deferred: list[GradientJob] = []
        self._overlapped: list[GradientJob] = []  # to run while the next collective is in flight
        self._recorded_handles: set[int] = set()
        self._recorded_norms: list[Tensor] = []

    def submit_job(
        self,
        handle: int,
        weight: Tensor,
        add_to_gradient: Callable[[Tensor], None],
        overlaps_collective: bool,
    ) -> None:
        """Queue `add_to_gradient(weight)` if deferring or `overlaps_collective`, or else run it."""

        def run_job() -> None:
            add_to_gradient(weight)
            if handle in self._recorded_handles:
                self._recorded_handles.remove(handle)
                self._recorded_norms.append(torch.linalg.vector_norm(weight.grad, dim=1))

        if self.is_deferring:
            self._deferred.append(run_job)
        elif overlaps_collective:
            self._overlapped.append(run_job)
        else:
            run_job()

    def run_overlapped(self) -> None:
        _run_jobs(self._overlapped)

    def take_deferred(self) -> GradientJob:
        """Return a function that runs the jobs deferred so far, and remove them from the queue."""
        jobs, self._deferred = self._deferred, []
        return lambda: _run_jobs(jobs)

    def record_next_norms(self, handles: list[int]) -> list[Tensor]:
        """Return a list that receives the row norms of the next gradient of each of `handles`."""
        self._recorded_handles, self._recorded_norms = set(handles), []
        return self._recorded_norms


@torch.no_grad()
def _run_jobs(jobs: list[GradientJob]) -> None:
    while jobs:
        jobs.pop(0)()  # so that its operands are freed at once


def submit_gradient(handle: Tensor, add_to_gradient: Callable[[Tensor], None]) -> None:
    """Queue `add_to_gradient(weight)` for the `Linear` of `handle`, unless it is frozen."""
    module = resolve_handle(handle)
    # The module may no longer refer to the gathered weight when the job runs.
    weight = module.weight
    if weight.requires_grad:
        module.gradient_queue.submit_job(
            int(handle), weight, add_to_gradient, module.precedes_collective
        )


def get_accumulator(weight: Tensor) -> Tensor:
    """Return `weight.grad`, which is first set to fp32 zeros if it is None."""
    if weight.grad is None:
        weight.grad = torch.zeros_like(weight, dtype=torch.float32)
    return weight.grad


def add_gradient(weight: Tensor, gradient: Tensor) -> None:
    if weight.grad is None:
        weight.grad = gradient.float()
    else:
        weight.grad += gradient


def add_product(weight: Tensor, a: Tensor, b: Tensor) -> None:
    """weight.grad += a @ b"""
    accumulator = weight.grad
    if a.dtype == torch.float32 and accumulator is not None:
        accumulator.addmm_(a, b)
    elif a.dtype == torch.float32 or not a.is_cuda:  # only CUDA has fp32-output matmuls
        add_gradient(weight, a @ b)
    elif accumulator is None:
        weight.grad = torch.mm(a, b, out_dtype=torch.float32)
    else:
        torch.addmm(accumulator, a, b, out_dtype=torch.float32, out=accumulator)
