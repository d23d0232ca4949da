"""A linear layer whose three matmuls run in FP8, each operand scaled by its absolute maximum."""

from typing import Any

import torch
from torch import Tensor

from shardwright.kernels import weight_gradients
from shardwright.runtime.torch_compat import scaled_matmul

VALUE_DTYPE = torch.float8_e4m3fn
GRADIENT_DTYPE = torch.float8_e5m2


def _compute_scale(x: Tensor, dtype: torch.dtype) -> Tensor:
    return x.abs().amax(-1).amax().float().clamp(min=1e-30) / torch.finfo(dtype).max


def _quantize_tensor(x: Tensor, scale: Tensor, dtype: torch.dtype) -> Tensor:
    limit = torch.finfo(dtype).max
    return (x.float() * scale.reciprocal()).clamp(-limit, limit).to(dtype)


class Fp8LinearFunction(torch.autograd.Function):
    """`LinearFunction` in FP8, for bf16 tensors whose sizes are all multiples of 16."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, handle: Tensor) -> Tensor:
        x_scale, w_scale = _compute_scale(x, VALUE_DTYPE), _compute_scale(weight, VALUE_DTYPE)
        x8, w8 = (
            _quantize_tensor(x, x_scale, VALUE_DTYPE),
            _quantize_tensor(weight, w_scale, VALUE_DTYPE),
        )
        # Backward quantizes the weight again, as a saved copy would cancel ZeRO-3's memory saving.
        ctx.save_for_backward(x8.T.contiguous(), x_scale, weight, w_scale, handle)
        return scaled_matmul(x8, w8, x_scale, w_scale, use_fast_accumulation=True)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        x_t, x_scale, weight, w_scale, handle = ctx.saved_tensors
        g_scale = _compute_scale(grad, GRADIENT_DTYPE)
        g = _quantize_tensor(grad, g_scale, GRADIENT_DTYPE)
        w_t = _quantize_tensor(weight.T, w_scale, VALUE_DTYPE).contiguous()
        d_x = _compute_gradients(g, g.T.contiguous(), x_t, w_t, g_scale, x_scale, w_scale, handle)
        return d_x, None, None


@torch.library.custom_op("shardwright::fp8_project_backward", mutates_args=())
def _compute_gradients(
    g: Tensor,
    g_t: Tensor,
    x_t: Tensor,
    w_t: Tensor,
    g_scale: Tensor,
    x_scale: Tensor,
    w_scale: Tensor,
    handle: Tensor,
) -> Tensor:
    """Submit the weight gradient, and return the input gradient, for the output gradient `g`.

    FP8 matmuls need the reduction axis innermost in both operands, so `_t` marks a transposed copy.
    """

    def add_to_gradient(weight: Tensor) -> None:
        weight_gradients.add_gradient(weight, scaled_matmul(g_t, x_t, g_scale, x_scale))

    weight_gradients.submit_gradient(handle, add_to_gradient)
    return scaled_matmul(g, w_t, g_scale, w_scale)


@_compute_gradients.register_fake
def _(g: Tensor, g_t: Tensor, x_t: Tensor, *rest: Tensor) -> Tensor:
    return g.new_empty(len(g), len(x_t), dtype=torch.bfloat16)
