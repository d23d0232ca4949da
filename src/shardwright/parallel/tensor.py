"""Tensor parallelism with sequence parallelism: the collectives around partitioned projections."""

from typing import Any

import torch
from torch import Tensor

from shardwright.kernels.weight_gradients import WeightGradientQueue
from shardwright.model.parallel_hooks import TensorParallelHooks
from shardwright.parallel import collectives
from shardwright.parallel.collectives import Communicator, Group
from shardwright.runtime import torch_compat


class SequenceParallelHooks(TensorParallelHooks):
    """Weight gradients that wait in `gradient_queue` run while a reduce-scatter is in flight."""

    def __init__(self, group: Group, gradient_queue: WeightGradientQueue) -> None:
        self.size, self.rank = group.size(), group.rank()
        self.communicator = Communicator(group, gradient_queue.run_overlapped)

    def select_local_tokens(self, x: Tensor) -> Tensor:
        return x.chunk(self.size)[self.rank]

    def gather_tokens(self, x: Tensor) -> Tensor:
        return collectives.all_gather(x, self.communicator.handle, self.size)

    def scatter_tokens(self, x: Tensor) -> Tensor:
        return collectives.reduce_scatter(x, self.communicator.handle, self.size)

    def all_reduce(self, x: Tensor) -> Tensor:
        return collectives.all_reduce(x, self.communicator.handle)

    def merge_log_sums(self, log_sums: Tensor) -> Tensor:
        return collectives.all_gather_tensor(log_sums[None], self.communicator.group).logsumexp(0)

    def sum_for_replicated_loss(self, x: Tensor) -> Tensor:
        return collectives.sum_for_replicated_loss(x, self.communicator.group)


class AsyncSequenceParallelHooks(SequenceParallelHooks):
    """Forward uses PyTorch's asynchronous tensor parallelism, over symmetric memory."""

    def __init__(self, group: Group, gradient_queue: WeightGradientQueue) -> None:
        super().__init__(group, gradient_queue)
        self.group_name = group.group_name
        torch_compat.enable_async_tp(group)

    def gather_tokens(self, x: Tensor) -> Tensor:
        return _TracedCollective.apply(
            x, self.communicator.handle, True, self.size, self.group_name
        )

    def scatter_tokens(self, x: Tensor) -> Tensor:
        return _TracedCollective.apply(
            x, self.communicator.handle, False, self.size, self.group_name
        )


class _TracedCollective(torch.autograd.Function):
    """An all-gather or reduce-scatter that the compiler can fuse with a matmul in forward."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, handle: Tensor, is_all_gather: bool, size: int, group_name: str
    ) -> Tensor:
        ctx.save_for_backward(handle)
        ctx.is_all_gather, ctx.size = is_all_gather, size
        return torch_compat.run_traced_collective(x.contiguous(), is_all_gather, size, group_name)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None, None]:
        reverse = collectives.reduce_scatter if ctx.is_all_gather else collectives.all_gather
        return reverse(grad, ctx.saved_tensors[0], ctx.size), None, None, None, None
