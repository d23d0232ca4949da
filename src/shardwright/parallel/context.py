"""Context parallelism: each rank holds some tokens of a micro-batch, and attends to all."""

import torch
from torch import Tensor

from shardwright.kernels import attention
from shardwright.kernels.attention import AttentionMask, select_heads
from shardwright.layout.partition import compute_shard_range, select_kv_heads
from shardwright.model.parallel_hooks import ContextParallelHooks
from shardwright.parallel import collectives
from shardwright.parallel.collectives import Communicator, Group, all_to_all


class _ShardedContext(ContextParallelHooks):
    def __init__(self, group: Group) -> None:
        self.size, self.rank = group.size(), group.rank()
        self.communicator = Communicator(group)

    def sum_for_replicated_loss(self, x: Tensor) -> Tensor:
        return collectives.sum_for_replicated_loss(x, self.communicator.group)


class UlyssesAttention(_ShardedContext):
    """Changes from token sharding to head sharding by all-to-all around the attention kernel."""

    def __init__(self, group: Group, head_count: int, kv_head_count: int) -> None:
        super().__init__(group)
        query_heads = [
            compute_shard_range(head_count, self.size, rank) for rank in range(self.size)
        ]
        kv_heads = [select_kv_heads(heads, head_count // kv_head_count) for heads in query_heads]
        self.query_head_counts = list(map(len, query_heads))
        self.kv_head_counts = list(map(len, kv_heads))
        self.kv_head_indices = sum(kv_heads, ()) if kv_head_count % self.size else ()

    def get_token_indices(self, row_count: int, length: int) -> Tensor:
        return torch.arange(row_count * length).chunk(self.size)[self.rank]

    def compute_attention(
        self, q: Tensor, k: Tensor, v: Tensor, mask: AttentionMask, scale: float, soft_cap: float
    ) -> Tensor:
        q = self._shard_by_heads(q, self.query_head_counts)
        k, v = (
            self._shard_by_heads(select_heads(x, self.kv_head_indices), self.kv_head_counts)
            for x in (k, v)
        )
        out = attention.compute_attention(q, k, v, mask, scale, soft_cap)
        by_rank = out.unflatten(0, (self.size, -1)).transpose(1, 2).flatten(0, 1)
        send_sizes = [out.shape[1]] * self.size
        received = all_to_all(by_rank, self.communicator.handle, send_sizes, self.query_head_counts)
        return received.transpose(0, 1)

    def _shard_by_heads(self, x: Tensor, counts: list[int]) -> Tensor:
        """[T / size, heads, dim] -> [T, this rank's heads, dim]"""
        received = all_to_all(
            x.transpose(0, 1), self.communicator.handle, counts, [counts[self.rank]] * self.size
        )
        return received.unflatten(0, (self.size, -1)).transpose(1, 2).flatten(0, 1)


class RingAttention(_ShardedContext):
    """Passes keys and values around a ring of ranks, each attending to those that it holds.

    A row is divided into twice as many chunks as there are ranks. Each rank holds one early and one
    late chunk, so that all have the same work under the causal mask.
    """

    def get_token_indices(self, row_count: int, length: int, rank: int | None = None) -> Tensor:
        rank = self.rank if rank is None else rank
        chunks = torch.arange(row_count * length).view(row_count, 2 * self.size, -1)
        return chunks[:, [rank, -1 - rank]].flatten()

    def compute_spans(self, positions: Tensor, window: int) -> Tensor:
        """Return [size, 4, T]: the spans against the keys that are local in each ring step."""
        row_count, length = positions.shape
        step_indices = [
            self.get_token_indices(row_count, length, (self.rank - step) % self.size)
            for step in range(self.size)
        ]
        return torch.stack(
            [
                attention.compute_spans(positions.flatten(), window, step_indices[0], keys)
                for keys in step_indices
            ]
        )

    def compute_attention(
        self, q: Tensor, k: Tensor, v: Tensor, mask: AttentionMask, scale: float, soft_cap: float
    ) -> Tensor:
        return _ring_attention(q, k, v, *mask, self.communicator.handle, scale, soft_cap)[0]


class _RingTransfer:
    """An asynchronous transfer of keys and values, or their gradients, to the next rank."""

    def __init__(self, k: Tensor, v: Tensor, handle: Tensor) -> None:
        self.shapes = k.shape, v.shape
        self.sent = torch.cat([k.flatten(), v.flatten()])
        self.received = torch.empty_like(self.sent)
        self.works = collectives.start_ring_shift(
            self.sent, self.received, collectives.get_group(handle)
        )

    def wait_for_tensors(self) -> list[Tensor]:
        collectives.wait_for_works(self.works)
        parts = self.received.split([shape.numel() for shape in self.shapes])
        return [part.view(shape) for part, shape in zip(parts, self.shapes, strict=True)]


def _ring_forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: AttentionMask,
    scale: float,
    soft_cap: float,
    handle: Tensor,
) -> tuple[Tensor, Tensor]:
    for ring_step, step_mask in enumerate(map(AttentionMask, *mask)):
        kv_transfer = _RingTransfer(k, v, handle) if ring_step + 1 < len(mask.host_spans) else None
        part, part_lse = attention.forward(q, k, v, step_mask, scale, soft_cap, is_partial=True)
        if ring_step == 0:
            out, lse = part.float(), part_lse
        else:
            out.lerp_(part.float(), (part_lse - lse).sigmoid().T[..., None])
            lse = torch.logaddexp(lse, part_lse)
        if kv_transfer:
            k, v = kv_transfer.wait_for_tensors()
    return out.to(q.dtype), lse


def _ring_backward(
    grad: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    lse: Tensor,
    mask: AttentionMask,
    scale: float,
    soft_cap: float,
    handle: Tensor,
) -> tuple[Tensor, Tensor, Tensor]:
    """The summed dk and dv follow their keys one ring step behind, and end at their owner."""
    dq = q.new_zeros(q.shape, dtype=torch.float32)
    gradient_transfer = None
    for ring_step, step_mask in enumerate(map(AttentionMask, *mask)):
        kv_transfer = _RingTransfer(k, v, handle) if ring_step + 1 < len(mask.host_spans) else None
        part, dk, dv = attention.backward(
            grad, q, k, v, out, lse, step_mask, scale, soft_cap, is_partial=True
        )
        dq += part
        if kv_transfer:
            k, v = kv_transfer.wait_for_tensors()
        k_sum, v_sum = gradient_transfer.wait_for_tensors() if gradient_transfer else (0, 0)
        gradient_transfer = _RingTransfer(dk.float() + k_sum, dv.float() + v_sum, handle)
    assert gradient_transfer is not None
    dk, dv = (x.to(q.dtype, copy=True) for x in gradient_transfer.wait_for_tensors())
    return dq.to(q.dtype), dk, dv


_ring_attention = attention.register_operator("ring_attention", _ring_forward, _ring_backward)
