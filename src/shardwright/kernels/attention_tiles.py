"""Attention as plain matmuls of one query tile at a time, against the keys in its spans.

It runs on any device and in any precision. On a CPU, the matmuls can be in bf16.
"""

import math
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from shardwright.runtime.torch_compat import softmax_backward

_TILE_TOKENS = {"cpu": 64, "cuda": 512}
# The number of scores computed at a time. On a CPU they should fit in the cache.
_MAX_SCORE_ELEMENTS = {"cpu": 1 << 20, "cuda": 1 << 28}
# It is finite, so that a query that attends to none of a subset of the keys gives no NaN.
_MASKED_SCORE = -1e30
_TileIndex = tuple[slice, slice]  # head groups, tokens


def _find_period(bounds: np.ndarray) -> int:
    """Return the document length if all documents have the same mask, otherwise the token count."""
    token_count = bounds.shape[1]
    relative = bounds - np.arange(token_count)
    length = int((relative[0, 1:] == 0).argmax()) + 1 if token_count > 1 else 1
    is_periodic = (
        token_count % length == 0 and (relative[:, length:] == relative[:, :-length]).all()
    )
    return length if is_periodic and bounds[1, length - 1] <= length else token_count


class _HeadGroups:
    """Batches the matmuls: over the heads that share keys, and over documents of equal length."""

    def __init__(self, k: Tensor, spans: Tensor, host_spans: Tensor) -> None:
        self.length = _find_period(host_spans.numpy()[:2])
        self.kv_head_count = k.shape[1]
        self.spans = spans
        self.host_bounds = host_spans.numpy()[:2, : self.length]

    def split_groups(self, x: Tensor) -> Tensor:
        """[T, heads, dim] -> [groups, length, heads per group, dim]"""
        by_document = x.unflatten(1, (self.kv_head_count, -1)).unflatten(0, (-1, self.length))
        return by_document.transpose(1, 2).contiguous().flatten(0, 1)

    def merge_groups(self, x: Tensor) -> Tensor:
        """The inverse of `split_groups`."""
        by_document = x.unflatten(0, (-1, self.kv_head_count)).transpose(1, 2).contiguous()
        return by_document.flatten(2, 3).flatten(0, 1)

    def compute_tile_scores(
        self, q: Tensor, k_t: Tensor, scale: float, soft_cap: float
    ) -> Iterator[tuple[_TileIndex, _TileIndex, Tensor, Tensor | None]]:
        """Yield each tile's query index, key index, scores and soft cap derivative.

        The scores are [groups, queries * heads per group, keys]. `k_t` is [groups, dim, length], as
        a CPU's bf16 matmul would otherwise transpose the keys of each tile.
        """
        tile_size, heads_per_group = _TILE_TOKENS[q.device.type], q.shape[2]
        tiles = list(self._list_tiles(q))
        max_key_count = max((keys.stop - keys.start for _, keys, _ in tiles), default=1)
        scores_per_group = tile_size * heads_per_group * max_key_count
        group_count = max(1, _MAX_SCORE_ELEMENTS[q.device.type] // scores_per_group)
        ignored_input = q.new_empty(())
        for first_group in range(0, len(q), group_count):
            groups = slice(first_group, first_group + group_count)
            for queries, keys, masks in tiles:
                operands = q[groups, queries].flatten(1, 2), k_t[groups, :, keys]
                scores = torch.baddbmm(ignored_input, *operands, beta=0, alpha=scale)
                slope = None
                if soft_cap:
                    slope = 1 - scores.div_(soft_cap).tanh_().square()
                    scores *= soft_cap
                for columns, mask in masks:
                    scores.unflatten(1, (-1, heads_per_group))[..., columns].add_(mask)
                yield (groups, queries), (groups, keys), scores, slope

    def _list_tiles(self, q: Tensor) -> Iterator[tuple[slice, slice, list[tuple[slice, Tensor]]]]:
        """Yield each tile's queries and keys, and the additive masks of its edge columns."""
        tile_size = _TILE_TOKENS[q.device.type]
        host_starts, host_stops = bounds = self.host_bounds.tolist()
        index = torch.arange(self.length, device=q.device)
        masked_score = q.new_full((), max(_MASKED_SCORE, torch.finfo(q.dtype).min / 4))
        first, stop = self.spans[:2, :, None, None]
        for start in range(0, self.length, tile_size):
            end = min(start + tile_size, self.length)
            if host_starts[start] == host_stops[end - 1]:
                continue
            # Tile-aligned key ranges keep the masks vectorized and the matmul shapes few, as
            # each shape has a setup cost. Keys in [inner_start, inner_stop) need no mask.
            low, inner_stop = (bound[start] // tile_size * tile_size for bound in bounds)
            inner_start, high = (
                min(math.ceil(bound[end - 1] / tile_size) * tile_size, self.length)
                for bound in bounds
            )
            queries = slice(start, end)
            masks = []
            if inner_start > low:
                mask = (index[low:inner_start] < first[queries]) * masked_score
                masks.append((slice(inner_start - low), mask))
            if inner_stop < high:
                mask = (index[inner_stop:high] >= stop[queries]) * masked_score
                masks.append((slice(inner_stop - low, None), mask))
            yield queries, slice(low, high), masks


def forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    spans: Tensor,
    host_spans: Tensor,
    scale: float,
    soft_cap: float,
    is_partial: bool,
) -> tuple[Tensor, Tensor]:
    groups = _HeadGroups(k, spans, host_spans)
    q = groups.split_groups(q)
    k, v = (groups.split_groups(x)[:, :, 0] for x in (k, v))
    out = q.new_zeros(*q.shape[:3], v.shape[2])
    tile_shape = (-1, q.shape[2])
    lse = q.new_full((*q.shape[:3], 1), _MASKED_SCORE, dtype=torch.float32)
    for queries, keys, scores, _ in groups.compute_tile_scores(
        q, k.mT.contiguous(), scale, soft_cap
    ):
        out[queries] = torch.bmm(scores.softmax(-1), v[keys]).unflatten(1, tile_shape)
        if is_partial:
            lse[queries] = scores.float().logsumexp(-1, keepdim=True).unflatten(1, tile_shape)
    return groups.merge_groups(out), groups.merge_groups(lse)[..., 0].T.contiguous()


def backward(
    grad: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    spans: Tensor,
    host_spans: Tensor,
    scale: float,
    soft_cap: float,
    merged: tuple[Tensor, Tensor] | None,
) -> tuple[Tensor, Tensor, Tensor]:
    """Return (dq, dk, dv). For a key subset, `merged` is the output and lse over all keys."""
    groups = _HeadGroups(k, spans, host_spans)
    if merged:
        delta = groups.split_groups((grad.float() * merged[0]).sum(2, keepdim=True))
        lse = groups.split_groups(merged[1].T[..., None])
    grad, q = groups.split_groups(grad), groups.split_groups(q)
    k, v = (groups.split_groups(x)[:, :, 0] for x in (k, v))
    # With the keys innermost, the matmuls read the scores contiguously, 1.5 times as fast.
    dk, dv = (x.new_zeros(x.mT.shape, dtype=torch.float32) for x in (k, v))
    dq = torch.zeros_like(q)
    v_t = v.mT.contiguous()
    tiles = groups.compute_tile_scores(q, k.mT.contiguous(), scale, soft_cap)
    for queries, keys, scores, slope in tiles:
        d_out = grad[queries].flatten(1, 2)
        dp = torch.bmm(d_out, v_t[keys[0], :, keys[1]])
        if merged:
            p = (scores - lse[queries].flatten(1, 2)).exp_()
            p, d_scores = p.to(q.dtype), (p * (dp - delta[queries].flatten(1, 2))).to(q.dtype)
        else:
            p = scores.softmax(-1)
            d_scores = softmax_backward(dp, p)
        if slope is not None:
            d_scores *= slope
        dv[keys[0], :, keys[1]].add_(torch.bmm(d_out.mT, p))
        dk[keys[0], :, keys[1]].add_(torch.bmm(q[queries].flatten(1, 2).mT, d_scores), alpha=scale)
        torch.mul(torch.bmm(d_scores, k[keys]), scale, out=dq[queries].flatten(1, 2))
    dk, dv = (groups.merge_groups(x.to(q.dtype).mT[:, :, None]) for x in (dk, dv))
    return groups.merge_groups(dq), dk, dv
