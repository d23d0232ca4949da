"""Collectives along a tensor's first axis: plain, as differentiable operators, and for FSDP2.

Gloo's all-gather and reduce-scatter are several times slower than its sends, so CPU ranks implement
them with sends.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from shardwright.runtime import torch_compat
from shardwright.runtime.handles import create_handle, resolve_handle
from shardwright.runtime.profiler_ranges import record_range

Group = dist.ProcessGroup


class Communicator:
    """A process group as the operators below take it, by `handle`.

    `run_overlapped` is called while a reduce-scatter is in flight.
    """

    def __init__(self, group: Group, run_overlapped: Callable[[], None] = lambda: None) -> None:
        self.group, self.run_overlapped = group, run_overlapped
        self.handle = create_handle(self)


def get_group(handle: Tensor) -> Group:
    return resolve_handle(handle).group


def start_ring_shift(
    send: Tensor, receive: Tensor, group: Group, offset: int = 1
) -> list[dist.Work]:
    """Start a send to rank + `offset` and a receive from rank - `offset`, modulo the size."""
    rank, size = group.rank(), group.size()
    return dist.batch_isend_irecv(
        [
            dist.P2POp(dist.irecv, receive, group=group, group_peer=(rank - offset) % size),
            dist.P2POp(dist.isend, send, group=group, group_peer=(rank + offset) % size),
        ]
    )


@record_range("wait")
def wait_for_works(works: Sequence[dist.Work]) -> None:
    for work in works:
        work.wait()


def _list_peer_offsets(group: Group) -> range:
    """Return the ring offsets of the peers. A dry run's group, of the `fake` backend, has none."""
    return range(1, 1 if dist.get_backend(group) == "fake" else group.size())


def all_gather_into(whole: Tensor, part: Tensor, group: Group) -> None:
    """Write the concatenation of all ranks' `part` to `whole`."""
    if whole.is_cuda:
        torch_compat.all_gather_single(whole, part, group)
        return
    parts, rank = whole.view(group.size(), *part.shape), group.rank()
    parts[rank] = part  # no copy if `part` is already this slice
    for offset in _list_peer_offsets(group):
        wait_for_works(start_ring_shift(part, parts[rank - offset], group, offset))


def all_gather_tensor(part: Tensor, group: Group) -> Tensor:
    whole = part.new_empty(group.size() * len(part), *part.shape[1:])
    all_gather_into(whole, part.contiguous(), group)
    return whole


class _GatherRows(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, counts: list[int], group: Group) -> Tensor:
        ctx.group, ctx.counts = group, counts
        padded = torch.cat([x, x.new_zeros(max(counts) - len(x), *x.shape[1:])])
        gathered = all_gather_tensor(padded[None], group)
        return torch.cat([rows[:count] for rows, count in zip(gathered, counts, strict=True)])

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        total = grad.to(torch.float32, copy=True, memory_format=torch.contiguous_format)
        dist.all_reduce(total, group=ctx.group)
        return total.split(ctx.counts)[ctx.group.rank()].to(grad.dtype), None, None


def gather_rows(x: Tensor, counts: list[int], group: Group) -> Tensor:
    """Concatenate all ranks' `x`, of `counts` rows. Gradients are summed at each row's source."""
    return _GatherRows.apply(x, counts, group)


class _SumForReplicatedLoss(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, group: Group) -> Tensor:
        total = x.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total, group=group)
        return total

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad, None


def sum_for_replicated_loss(x: Tensor, group: Group) -> Tensor:
    """Sum `x` over `group`. Every rank computes the same loss, so backward needs no sum."""
    return _SumForReplicatedLoss.apply(x, group)


def reduce_scatter_into(
    part: Tensor, whole: Tensor, group: Group, run_overlapped: Callable[[], None]
) -> None:
    """Write this rank's part of the sum of all ranks' `whole` to `part`.

    `run_overlapped` is called while the transfer is in flight.
    """
    if whole.is_cuda:
        work = torch_compat.reduce_scatter_single(part, whole, group=group, async_op=True)
        run_overlapped()
        work.wait()
        return
    rank, size = group.rank(), group.size()
    parts = whole.view(size, *part.shape)
    receive_buffer = torch.empty_like(part) if size > 2 else part
    for offset in _list_peer_offsets(group):
        destination = part if offset == 1 else receive_buffer
        works = start_ring_shift(parts[(rank + offset) % size], destination, group, offset)
        run_overlapped()
        wait_for_works(works)
        part += parts[rank] if offset == 1 else receive_buffer


def all_reduce_tensors(
    tensors: Sequence[Tensor], group: Group, device: torch.device, is_reproducible: bool = False
) -> None:
    """Replace each tensor by its sum over the group, with one collective.

    NCCL adds in any order. With `is_reproducible`, the sum is in float64, so that two groups with
    the same terms get the same bits.
    """
    if not tensors or group.size() == 1:
        return
    parts = [tensor.flatten() for tensor in tensors]
    flat = torch.cat(parts) if len(parts) > 1 else parts[0]
    dtype = torch.float64 if is_reproducible and group.size() > 2 else flat.dtype
    flat = flat.to(device, dtype)  # offloaded tensors are on the host
    dist.all_reduce(flat, group=group)
    for tensor, total in zip(tensors, flat.split(list(map(len, parts))), strict=True):
        tensor.copy_(total.view_as(tensor))


@torch.library.custom_op("shardwright::all_gather", mutates_args=())
def all_gather(x: Tensor, handle: Tensor, size: int) -> Tensor:
    return all_gather_tensor(x, get_group(handle))


@torch.library.custom_op("shardwright::reduce_scatter", mutates_args=())
def reduce_scatter(x: Tensor, handle: Tensor, size: int) -> Tensor:
    """Reduce-scatter `x`. Queued weight gradients are computed while it is in flight."""
    part, communicator = x.new_empty(len(x) // size, *x.shape[1:]), resolve_handle(handle)
    reduce_scatter_into(part, x.contiguous(), communicator.group, communicator.run_overlapped)
    return part


@torch.library.custom_op("shardwright::all_reduce", mutates_args=())
def all_reduce(x: Tensor, handle: Tensor) -> Tensor:
    total = x.clone(memory_format=torch.contiguous_format)
    dist.all_reduce(total, group=get_group(handle))
    return total


@torch.library.custom_op("shardwright::all_to_all", mutates_args=())
def all_to_all(
    x: Tensor, handle: Tensor, send_sizes: list[int], receive_sizes: list[int]
) -> Tensor:
    """Exchange rows of `x`. `send_sizes` and `receive_sizes` have a row count for each rank."""
    out = x.new_empty(sum(receive_sizes), *x.shape[1:])
    dist.all_to_all_single(out, x.contiguous(), receive_sizes, send_sizes, get_group(handle))
    return out


def _register_fake_and_autograd(
    operator: Any, count_rows: Callable[..., int], backward_operator: Callable[..., Tensor]
) -> None:
    """Register the output shape of `operator` with the compiler, and its gradient with autograd."""
    operator.register_fake(
        lambda x, handle, *sizes: x.new_empty(count_rows(len(x), *sizes), *x.shape[1:])
    )

    def save_inputs(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.save_for_backward(inputs[1])
        ctx.options = inputs[2:]

    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return (
            backward_operator(grad, *ctx.saved_tensors, *ctx.options),
            None,
            *(None for _ in ctx.options),
        )

    operator.register_autograd(backward, setup_context=save_inputs)


_register_fake_and_autograd(all_gather, lambda rows, size: rows * size, reduce_scatter)
_register_fake_and_autograd(reduce_scatter, lambda rows, size: rows // size, all_gather)
_register_fake_and_autograd(all_reduce, lambda rows: rows, all_reduce)
_register_fake_and_autograd(
    all_to_all,
    lambda rows, send_sizes, receive_sizes: sum(receive_sizes),
    lambda grad, handle, send_sizes, receive_sizes: all_to_all(
        grad, handle, receive_sizes, send_sizes
    ),
)


class GlooFsdpCollective:
    """FSDP2's all-gather and reduce-scatter on CPU ranks. The reduction is always a sum."""

    def allocate(self, size: Sequence[int], *, dtype: torch.dtype, device: torch.device) -> Tensor:
        return torch.empty(*size, dtype=dtype, device=device)

    def __call__(self, output_tensor: Tensor, input_tensor: Tensor, group: Group, **_: Any) -> None:
        if output_tensor.numel() >= input_tensor.numel():
            all_gather_into(output_tensor, input_tensor, group)
        else:
            reduce_scatter_into(output_tensor, input_tensor, group, lambda: None)
