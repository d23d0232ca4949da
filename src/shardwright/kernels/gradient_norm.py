"""The squared norm of local gradients."""

import torch
from torch import Tensor


def compute_squared_norm(tensors: list[Tensor]) -> Tensor:
    """Return the sum of the squares of all elements of `tensors`, as a float64 scalar."""
    if tensors[0].is_cuda:
        return torch.nn.utils.get_total_norm(tensors).double().square()
    # A CPU norm over millions of elements loses precision, so each row is reduced separately.
    row_norms = [torch.linalg.vector_norm(tensor, dim=-1).reshape(-1) for tensor in tensors]
    return torch.cat(row_norms).double().square().sum()
