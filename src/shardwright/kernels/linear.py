"""A linear layer whose backward accumulates the weight gradient as a side effect."""

from typing import Any

import torch
from torch import Tensor

from shardwright.kernels import weight_gradients


class LinearFunction(torch.autograd.Function):
    """x [T, in], weight [out, in] -> [T, out]. `handle` identifies the weight's module."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, handle: Tensor) -> Tensor:
        ctx.save_for_backward(x, weight, handle)
        return x @ weight.T

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return _compute_gradients(grad, *ctx.saved_tensors), None, None


# Both matmuls are one operator, as the compiler would remove one whose result is unused.
@torch.library.custom_op("shardwright::project_backward", mutates_args=())
def _compute_gradients(grad: Tensor, x: Tensor, weight: Tensor, handle: Tensor) -> Tensor:
    weight_gradients.submit_gradient(
        handle, lambda gathered_weight: weight_gradients.add_product(gathered_weight, grad.T, x)
    )
    return grad @ weight


@_compute_gradients.register_fake
def _(grad: Tensor, x: Tensor, weight: Tensor, handle: Tensor) -> Tensor:
    return x.new_empty(x.shape)
