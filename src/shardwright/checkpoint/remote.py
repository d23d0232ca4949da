"""Reading rows of a safetensors file in object storage with range requests.

`safetensors.safe_open` needs a local file. `RemoteFile` implements the part of its interface that
`tensor_io` and `headers` use.
"""

import json
import math
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

DTYPE_CODES = {
    torch.int64: "I64",
    torch.int32: "I32",
    torch.int16: "I16",
    torch.int8: "I8",
    torch.uint8: "U8",
    torch.bool: "BOOL",
    torch.float64: "F64",
    torch.float32: "F32",
    torch.float16: "F16",
    torch.bfloat16: "BF16",
}
DTYPES_BY_CODE = {code: dtype for dtype, code in DTYPE_CODES.items()}


class RemoteFile:
    """A safetensors file in object storage. Opening it fetches only its header."""

    def __init__(self, path: Path) -> None:
        self._path: Any = path
        header_size = int.from_bytes(self.fetch_bytes(0, 8), "little")
        self.data_offset = 8 + header_size
        self._entries = json.loads(self.fetch_bytes(8, self.data_offset))

    def fetch_bytes(self, start: int, stop: int) -> bytes:
        return self._path.fs.cat_file(self._path.path, start=start, end=stop)

    def metadata(self) -> dict[str, str]:
        return self._entries["__metadata__"]

    def keys(self) -> list[str]:
        return list(self._entries)

    def get_slice(self, name: str) -> "_RemoteTensor":
        return _RemoteTensor(self, self._entries[name])


class _RemoteTensor:
    def __init__(self, file: RemoteFile, entry: dict[str, Any]) -> None:
        self._file = file
        self._entry = entry

    def get_dtype(self) -> str:
        return self._entry["dtype"]

    def get_shape(self) -> list[int]:
        return self._entry["shape"]

    def __getitem__(self, index: tuple[slice, ...]) -> Tensor:
        """Fetch the complete rows of `index[0]`, and apply the rest of `index` locally."""
        dtype = DTYPES_BY_CODE[self.get_dtype()]
        row_shape = self.get_shape()[1:]
        row_bytes = math.prod(row_shape) * dtype.itemsize
        tensor_offset = self._file.data_offset + self._entry["data_offsets"][0]
        start = tensor_offset + index[0].start * row_bytes
        stop = tensor_offset + index[0].stop * row_bytes
        data = bytearray(self._file.fetch_bytes(start, stop))
        return torch.frombuffer(data, dtype=dtype).view(-1, *row_shape)[:, *index[1:]]
