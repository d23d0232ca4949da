"""Source tensors that training does not use, such as a vision tower, stored in a checkpoint.

Each is stored unsharded, under its name in the source. It has an extra last axis of size 1, because
the format has no scalars.
"""

from collections.abc import Iterable, Mapping
from pathlib import Path

import torch
from torch import Tensor

from shardwright.checkpoint import tensor_io
from shardwright.checkpoint.headers import StoredTensor, read_headers
from shardwright.checkpoint.manifest import Manifest

SOURCE_SLOT = "source"


def select_unused(headers: Mapping[str, StoredTensor]) -> dict[str, StoredTensor]:
    """Return the unused tensors among a checkpoint's, with the source's names and shapes."""
    return {
        key.removeprefix(f"{SOURCE_SLOT}/"): stored._replace(shape=stored.shape[:-1])
        for key, stored in headers.items()
        if key.startswith(f"{SOURCE_SLOT}/")
    }


def list_unused(checkpoint: Path, manifest: Manifest) -> dict[str, StoredTensor]:
    if SOURCE_SLOT not in manifest.slots:
        return {}
    return select_unused(read_headers(checkpoint / name for name in manifest.shard_files))


def read_unused(name: str, stored: StoredTensor) -> Tensor:
    """Read one of the tensors that `list_unused` returns."""
    tensor = torch.empty(*stored.shape, 1, dtype=stored.dtype)
    tensor_slice = tensor_io.TensorSlice(f"{SOURCE_SLOT}/{name}", tensor, (0,) * tensor.ndim)
    tensor_io.read_slices([stored.path], [tensor_slice], stored.path)
    return tensor[..., 0]


def summarize_names(names: Iterable[str], limit: int = 6) -> str:
    """Return the distinct prefixes of the tensor `names`, for a message."""
    prefixes = sorted({".".join(name.split(".")[:3]) for name in names})
    return ", ".join(prefixes[:limit]) + (", ..." if len(prefixes) > limit else "")
