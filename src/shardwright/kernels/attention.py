"""Causal attention over packed documents, as one operator that selects a kernel at each call.

The operator is opaque to the compiler, so one compiled block serves every packing and window.
"""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from shardwright.kernels import attention_tiles
from shardwright.runtime import torch_compat
from shardwright.runtime.device import copy_to_device, has_triton

_MIN_LIBRARY_TOKENS = {"cuda": 1024, "cpu": 2048}  # the minimum document length, by device type


class AttentionMask(NamedTuple):
    """A mask in which each query attends to one range of keys, and each key has a query range."""

    # [4, T] int32: each query's start and stop key, then each key's start and stop query.
    spans: Tensor
    host_spans: Tensor  # a CPU copy, to select a kernel without a device synchronization


def compute_spans(
    positions: Tensor,
    window: int,
    query_indices: Tensor | None = None,
    key_indices: Tensor | None = None,
) -> Tensor:
    """Return the spans [4, T] for `positions` [T], each token's CPU position in its document.

    A `window` of 0 is unlimited. `query_indices` and `key_indices`, if given, select the tokens
    that take part. They are increasing and of equal length.
    """
    index = torch.arange(len(positions))
    first = index - (positions.clamp(max=window - 1) if window else positions)
    stop = index + 1
    if query_indices is not None and key_indices is not None:
        first, stop = (
            torch.searchsorted(key_indices, bound[query_indices]) for bound in (first, stop)
        )
    # Both bounds are non-decreasing, so a cumulative count of the queries inverts them.
    query_bounds = (
        torch.bincount(key_bound, minlength=len(key_bound) + 1).cumsum(0)[:-1]
        for key_bound in (stop, first)
    )
    return torch.stack([first, stop, *query_bounds]).int()


def create_mask(host_spans: Tensor, device: torch.device) -> AttentionMask:
    return AttentionMask(copy_to_device(host_spans, device), host_spans)


def create_static_mask(template: AttentionMask) -> AttentionMask:
    """Return a copy of `template` whose `spans` may be overwritten, for a CUDA graph.

    Its host spans match no regular packing, so they select a kernel that reads only `spans`.
    """
    spans = template.spans.clone()
    irregular_spans = torch.arange(spans.shape[1], dtype=torch.int32).repeat(4, 1)
    return AttentionMask(spans, irregular_spans if spans.is_cuda else spans)


def select_heads(x: Tensor, head_indices: tuple[int, ...]) -> Tensor:
    """Return the heads `head_indices` of `x` [T, heads, dim], or `x` if the tuple is empty."""
    return torch.stack([x[:, head] for head in head_indices], 1) if head_indices else x


def compute_attention(
    q: Tensor, k: Tensor, v: Tensor, mask: AttentionMask, scale: float, soft_cap: float
) -> Tensor:
    """q [T, heads, dim], k [T, kv_heads, dim], v [T, kv_heads, v_dim] -> [T, heads, v_dim]"""
    return _attention_operator(q, k, v, *mask, None, scale, soft_cap)[0]


def _can_use_flash(q: Tensor) -> bool:
    is_usable = q.is_cuda and q.dtype != torch.float32 and q.shape[2] <= 256 and has_triton()
    return is_usable and (q.dtype == torch.bfloat16 or torch.cuda.get_device_capability() >= (8, 0))


def _get_library_length(
    q: Tensor, v: Tensor, host_spans: Tensor, scale: float, soft_cap: float
) -> int:
    """Return the common document length if PyTorch's attention kernel is faster, otherwise 0."""
    if q.is_cuda:
        has_cudnn = torch.version.hip is None and torch.backends.cudnn.is_available()
        is_faster = has_cudnn and _can_use_flash(q) and q.shape[2] == 128
        is_faster = is_faster and not torch.are_deterministic_algorithms_enabled()
    else:
        is_faster = q.dtype == torch.float32
    if not is_faster or (v.shape[2], scale, soft_cap) != (q.shape[2], q.shape[2] ** -0.5, 0):
        return 0
    first_keys = host_spans.numpy()[0]
    length = len(first_keys) - int(first_keys[-1])
    is_usable = (
        length >= _MIN_LIBRARY_TOKENS[q.device.type]
        and length % 128 == 0
        and len(first_keys) % length == 0
        and _has_plain_causal_segments(first_keys, length)
    )
    return length if is_usable else 0


def _has_plain_causal_segments(first_keys: np.ndarray, length: int) -> bool:
    """Return whether, in each segment of `length`, the spans all start at its first token."""
    # The last query of a segment does not suffice, as a sliding window could match it.
    segment_starts = np.arange(0, len(first_keys), length)
    return bool(np.all(segment_starts == first_keys.reshape(-1, length)[:, [0, -1]].T))


def _to_batched(x: Tensor, length: int) -> Tensor:
    return x.unflatten(0, (-1, length)).transpose(1, 2)


def _to_packed(x: Tensor) -> Tensor:
    return x.transpose(1, 2).flatten(0, 1).contiguous()


def forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: AttentionMask,
    scale: float,
    soft_cap: float,
    is_partial: bool = False,
) -> tuple[Tensor, Tensor]:
    """Return the output [T, heads, v_dim], and softmax statistics [heads, T] for `backward`.

    If `is_partial`, the keys are a subset. The statistics are then the log-sum-exp, with which the
    outputs of several subsets can be merged.
    """
    q, k, v = q.contiguous(), k.contiguous(), v.contiguous()
    if length := not is_partial and _get_library_length(q, v, mask.host_spans, scale, soft_cap):
        out, lse = torch_compat.causal_attention(*(_to_batched(x, length) for x in (q, k, v)))
        return _to_packed(out), lse.reshape(q.shape[1], -1).contiguous()
    if not _can_use_flash(q):
        return attention_tiles.forward(q, k, v, *mask, scale, soft_cap, is_partial)
    from shardwright.kernels import attention_flash

    return attention_flash.forward(q, k, v, mask.spans, scale, soft_cap)


def backward(
    grad: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    lse: Tensor,
    mask: AttentionMask,
    scale: float,
    soft_cap: float,
    is_partial: bool = False,
) -> tuple[Tensor, Tensor, Tensor]:
    """Return (dq, dk, dv). If `is_partial`, `out` and `lse` must be merged over all keys."""
    grad, q, k, v = grad.contiguous(), q.contiguous(), k.contiguous(), v.contiguous()
    if length := not is_partial and _get_library_length(q, v, mask.host_spans, scale, soft_cap):
        grad, q, k, v, out = (_to_batched(x, length) for x in (grad, q, k, v, out))
        dq, dk, dv = torch_compat.causal_attention_backward(
            grad, q, k, v, out, lse.view(*q.shape[:3], 1)
        )
        return _to_packed(dq), _to_packed(dk), _to_packed(dv)
    if not _can_use_flash(q):
        merged = (out, lse) if is_partial else None
        return attention_tiles.backward(grad, q, k, v, *mask, scale, soft_cap, merged)
    from shardwright.kernels import attention_flash

    return attention_flash.backward(grad, q, k, v, out, lse, mask.spans, scale, soft_cap)


def register_operator(name: str, forward: Any, backward: Any) -> Any:
    """Register a `forward` and a `backward` like those above as one differentiable operator.

    If the operator receives a `group_handle`, both functions receive it as their last argument.
    """

    @torch.library.custom_op(f"shardwright::{name}", mutates_args=())
    def forward_operator(
        q: Tensor,
        k: Tensor,
        v: Tensor,
        spans: Tensor,
        host_spans: Tensor,
        group_handle: Tensor | None,
        scale: float,
        soft_cap: float,
    ) -> tuple[Tensor, Tensor]:
        options = (scale, soft_cap) if group_handle is None else (scale, soft_cap, group_handle)
        return forward(q, k, v, AttentionMask(spans, host_spans), *options)

    @torch.library.custom_op(f"shardwright::{name}_backward", mutates_args=())
    def backward_operator(
        grad: Tensor,
        saved: list[Tensor],
        group_handle: Tensor | None,
        scale: float,
        soft_cap: float,
    ) -> list[Tensor]:
        q, k, v, spans, host_spans, out, lse = saved
        options = (scale, soft_cap) if group_handle is None else (scale, soft_cap, group_handle)
        return list(backward(grad, q, k, v, out, lse, AttentionMask(spans, host_spans), *options))

    @forward_operator.register_fake
    def _(q: Tensor, k: Tensor, v: Tensor, *rest: object) -> tuple[Tensor, Tensor]:
        lse = q.new_empty(q.shape[1], q.shape[0], dtype=torch.float32)
        return q.new_empty(*q.shape[:2], v.shape[2]), lse

    @backward_operator.register_fake
    def _(grad: Tensor, saved: list[Tensor], *rest: object) -> list[Tensor]:
        return [x.new_empty(x.shape) for x in saved[:3]]

    def save_inputs(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
        ctx.save_for_backward(*inputs[:5], *output, inputs[5])
        ctx.options = inputs[6:]
        ctx.mark_non_differentiable(output[1])

    def compute_gradients(ctx: Any, grad: Tensor, _lse: Tensor) -> tuple[Tensor | None, ...]:
        *saved, group_handle = ctx.saved_tensors
        return *backward_operator(grad, saved, group_handle, *ctx.options), *[None] * 5

    forward_operator.register_autograd(compute_gradients, setup_context=save_inputs)
    return getattr(torch.ops.shardwright, name).default


_attention_operator = register_operator("attention", forward, backward)
