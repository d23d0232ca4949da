"""A checksum that tells whether a tensor has changed, computed on the tensor's device."""

import numpy as np
import torch
import xxhash
from torch import Tensor

_CHUNK_BYTES = 1 << 24
_ROW_BYTES = 1 << 12


def compute_checksum(tensor: Tensor) -> int:
    """Return a checksum of the bytes. Only checksums from one device type are comparable."""
    if tensor.layout != torch.strided:
        tensor = tensor.to_sparse_coo().coalesce().values()
    content = tensor.detach().contiguous().view(-1).view(torch.uint8)
    if content.is_cpu:
        # `Tensor.numpy` would make the storage non-resizable, and FSDP2 frees by resizing.
        return xxhash.xxh3_64_intdigest(np.from_dlpack(content).data)
    return compute_device_checksum(content)


def compute_device_checksum(content: Tensor) -> int:
    """Hash the row and column sums of `content` (uint8), which spares a full copy to the host."""
    sums = []
    for chunk in content.split(_CHUNK_BYTES):
        padded = torch.nn.functional.pad(chunk, (0, -len(chunk) % _ROW_BYTES))
        words = padded.view(torch.int32).view(-1, _ROW_BYTES // 4).long()
        sums += [words.sum(0), words.sum(1)]
    return xxhash.xxh3_64_intdigest(torch.cat(sums).cpu().numpy().data)
