"""Reading tensor names, dtypes and shapes from the headers of safetensors files."""

from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

import torch

from shardwright.checkpoint import tensor_io
from shardwright.checkpoint.remote import DTYPES_BY_CODE
from shardwright.errors import InputError


class StoredTensor(NamedTuple):
    path: Path
    dtype: torch.dtype
    shape: tuple[int, ...]


def read_headers(paths: Iterable[Path]) -> dict[str, StoredTensor]:
    """Return the tensors of `paths` by name. Raises InputError for FP8 or other quantized types."""
    tensors = {}
    for path in paths:
        file = tensor_io.open_file(path)
        for name in sorted(set(file.keys()) - {"__metadata__"}):
            entry = file.get_slice(name)
            dtype_code = entry.get_dtype()
            if dtype_code not in DTYPES_BY_CODE:
                raise InputError(f"{path}: {name} is {dtype_code}, a quantized type")
            tensors[name] = StoredTensor(path, DTYPES_BY_CODE[dtype_code], tuple(entry.get_shape()))
    return tensors
