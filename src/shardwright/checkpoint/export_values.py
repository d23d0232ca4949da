"""Checks that an export's values are finite in the dtype that it is written in."""

import torch
from torch import Tensor

from shardwright.errors import InputError


def check_finite(name: str, tensor: Tensor) -> Tensor:
    """Return `tensor`, which has its export dtype. Raises InputError for NaN or infinity."""
    if not (tensor.is_floating_point() and tensor.numel()):
        return tensor
    extremes = torch.stack(torch.aminmax(tensor))
    if extremes.isfinite().all():
        return tensor
    if tensor.dtype == torch.float16 and not extremes.isnan().any():
        raise InputError(
            f"{name} has values beyond the range of float16 "
            f"({torch.finfo(torch.float16).max:,.0f}); export with dtype bfloat16 or float32"
        )
    raise InputError(f"{name} has values that are not finite; export an earlier step")


def cast_buffer(name: str, buffer: Tensor, dtype: torch.dtype) -> Tensor:
    """Return `buffer` in `dtype`. It may have infinite values, but the cast must not add any."""
    cast_tensor = buffer.to(dtype)
    check_finite(name, cast_tensor[buffer.isfinite()])
    return cast_tensor
