"""Embedding lookup. Backward adds only the rows that were used, in fp32."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from shardwright.kernels import weight_gradients


class EmbeddingFunction(torch.autograd.Function):
    """ids [T], table [rows, hidden size] -> [T, hidden size]. An id out of range gives zeros.

    Row `pad_id` gets no gradient. `rows`, if given, are the fields of a `TrainableRows`.
    """

    @staticmethod
    def forward(ctx: Any, ids: Tensor, table: Tensor, pad_id: int | None, *rows: Tensor) -> Tensor:
        ctx.rows = weight_gradients.TrainableRows(*rows) if rows else None
        ctx.ids, ctx.table = ids.clamp(0, len(table) - 1), table
        is_outside = (ids != ctx.ids)[:, None]
        ctx.is_ignored = is_outside if pad_id is None else is_outside | (ids == pad_id)[:, None]
        return F.embedding(ctx.ids, table).masked_fill_(is_outside, 0)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, ...]:
        grad = grad.masked_fill(ctx.is_ignored, 0).float()
        if rows := ctx.rows:
            one_hot = (rows.table_indices[:, None] == ctx.ids).float()
            weight_gradients.get_accumulator(rows.weight)[rows.weight_indices] += one_hot @ grad
            return (None,) * 6
        accumulator = weight_gradients.get_accumulator(ctx.table)
        if grad.is_cuda:  # each branch uses the operator that is deterministic on its device
            # Additions to one row are serial, so the zeros of ignored ids go to different rows.
            spread_indices = torch.arange(len(grad), device=grad.device) % len(accumulator)
            indices = torch.where(ctx.is_ignored[:, 0], spread_indices, ctx.ids)
            accumulator.index_put_((indices,), grad, accumulate=True)
        else:
            accumulator.index_add_(0, ctx.ids, grad)
        return None, None, None
