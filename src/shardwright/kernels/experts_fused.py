"""SwiGLU experts as one differentiable function of the Triton kernels in `experts_triton`."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from shardwright.kernels import weight_gradients

SIZE_MULTIPLE = 64  # of the hidden size and the intermediate size


class TokenRouting(NamedTuple):
    """How the rows that are sorted by expert map to tokens, when no row changes its rank."""

    token_of_row: Tensor  # [rows]
    rows_of_token: Tensor  # [tokens, experts per token]
    select_rows: Callable[[Tensor, Tensor], Tensor]  # as in `grouped_matmul`

    def sum_by_token(self, rows: Tensor) -> Tensor:
        return self.select_rows(rows, self.rows_of_token)


class FusedExpertsFunction(torch.autograd.Function):
    """down(silu(gate(x)) * up(x) * routing_weights), with each row's own expert.

    With a `routing`, `x` and the result have a row per token. Without one, they have the rows that
    are sorted by expert. `handles` and `weights` are those of the gate, up and down layers.
    """

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        routing_weights: Tensor,
        group_ends: Tensor,
        routing: TokenRouting | None,
        handles: list[Tensor],
        *weights: Tensor,
    ) -> Tensor:
        from shardwright.kernels import experts_triton

        x = x.contiguous()
        gate_weight, up_weight, down_weight = weights
        source_rows = routing.token_of_row if routing else None
        gates, ups, inner = experts_triton.project_gate_up(
            x, source_rows, gate_weight, up_weight, routing_weights, group_ends
        )
        ctx.save_for_backward(x, routing_weights, group_ends, gates, ups, inner, *weights)
        ctx.routing, ctx.handles = routing, handles
        rows = experts_triton.project_down(inner, down_weight, group_ends)
        return routing.sum_by_token(rows) if routing else rows

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        from shardwright.kernels import experts_triton

        x, routing_weights, group_ends, gates, ups, inner, *weights = ctx.saved_tensors
        gate_weight, up_weight, down_weight = weights
        d_out, routing = d_out.contiguous(), ctx.routing
        source_rows = routing.token_of_row if routing else None
        d_gates, d_ups, d_routing_weights = experts_triton.backward_down(
            d_out, source_rows, down_weight, routing_weights, gates, ups, group_ends
        )
        operands_by_layer = [
            (d_gates, None, x, source_rows),
            (d_ups, None, x, source_rows),
            (d_out, source_rows, inner, None),
        ]
        for handle, operands in zip(ctx.handles, operands_by_layer, strict=True):
            add = functools.partial(experts_triton.add_weight_gradient, *operands, group_ends)
            weight_gradients.submit_gradient(handle, add)
        d_x = experts_triton.backward_gate_up(d_gates, d_ups, gate_weight, up_weight, group_ends)
        return routing.sum_by_token(d_x) if routing else d_x, d_routing_weights, *[None] * 6
