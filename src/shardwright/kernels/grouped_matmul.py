"""Kernels for routed experts: row permutation, and a matmul for each group of rows."""

import itertools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from shardwright.kernels import weight_gradients

GroupEnds = Tensor | list[int]


def select_rows(x: Tensor, index: Tensor) -> Tensor:
    """Return a tensor whose row i is the sum of `x[index[i]]`. An index out of range adds zero."""
    # One column at a time, as the compiler generates a slow reduction over so short an axis.
    first, *rest = (
        x[column.clamp(max=len(x) - 1)].masked_fill_(column[:, None] >= len(x), 0)
        for column in index.unbind(1)
    )
    return sum(rest, first.float()).to(x.dtype) if rest else first


class SelectRowsFunction(torch.autograd.Function):
    """`select_rows` with an `inverse_index`, so that backward needs no atomic additions."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, index: Tensor, inverse_index: Tensor, kernel: Callable
    ) -> Tensor:
        ctx.inverse_index, ctx.kernel = inverse_index, kernel
        return kernel(x.detach(), index)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None]:
        return ctx.kernel(grad.contiguous(), ctx.inverse_index), None, None, None


def has_grouped_matmul(x: Tensor, *sizes: int) -> bool:
    is_usable = x.is_cuda and x.dtype == torch.bfloat16 and not any(size % 8 for size in sizes)
    return is_usable and torch.cuda.get_device_capability(x.device) >= (8, 0)


class GroupedLinearFunction(torch.autograd.Function):
    """x [N, in], weight [groups * out, in] -> [N, out], for rows that are sorted by group.

    `group_ends` [groups] has the stop row of each group, and no group is empty. If it is an int32
    GPU tensor, one kernel computes all groups. If it is a list, each group is one matmul.
    """

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, group_ends: GroupEnds, handle: Tensor
    ) -> Tensor:
        ctx.save_for_backward(x, weight, handle)
        ctx.group_ends = group_ends
        return _multiply_groups(x, weight.unflatten(0, (len(group_ends), -1)).mT, group_ends)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None]:
        x, weight, handle = ctx.saved_tensors
        group_ends = ctx.group_ends
        grad = grad.contiguous()

        def add_to_gradient(gathered_weight: Tensor) -> None:
            gradient = _compute_weight_gradient(grad, x, group_ends)
            weight_gradients.add_gradient(gathered_weight, gradient)

        weight_gradients.submit_gradient(handle, add_to_gradient)
        d_x = _multiply_groups(grad, weight.unflatten(0, (len(group_ends), -1)), group_ends)
        return d_x, None, None, None


def _get_group_slices(group_ends: list[int]) -> list[slice]:
    return [slice(*pair) for pair in itertools.pairwise([0, *group_ends])]


def _pad_rows(x: Tensor) -> Tensor:
    """Return `x` with rows of zeros appended, up to one of a few row counts.

    For 16-bit matmuls, a CPU builds and caches a kernel for each shape. New shapes in every step
    would fragment the heap, which then doubles in size.
    """
    if x.is_cuda or x.dtype == torch.float32:
        return x
    padding = -len(x) % max(32, 2 ** len(x).bit_length() // 16)  # eight sizes per doubling
    return torch.cat([x, x.new_zeros(padding, x.shape[1])])


def _multiply_groups(x: Tensor, matrices: Tensor, group_ends: GroupEnds) -> Tensor:
    if isinstance(group_ends, Tensor):
        return F.grouped_mm(x, matrices, offs=group_ends)
    out = x.new_empty(len(x), matrices.shape[2])
    for rows, matrix in zip(_get_group_slices(group_ends), matrices, strict=True):
        group_rows = x[rows]
        padded = _pad_rows(group_rows)
        if padded is group_rows:
            torch.mm(group_rows, matrix, out=out[rows])
        else:
            out[rows] = (padded @ matrix)[: len(group_rows)]
    return out


def _compute_weight_gradient(grad: Tensor, x: Tensor, group_ends: GroupEnds) -> Tensor:
    if isinstance(group_ends, Tensor):
        return F.grouped_mm(grad.T, x, offs=group_ends).flatten(0, 1)
    out = x.new_empty(len(group_ends), grad.shape[1], x.shape[1])
    for rows, matrix in zip(_get_group_slices(group_ends), out, strict=True):
        torch.mm(_pad_rows(grad[rows]).T, _pad_rows(x[rows]), out=matrix)
    return out.flatten(0, 1)
