"""Initial weights that depend only on seed, parameter name and index, and not on the layout."""

import itertools
import math
import os
import zlib
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch
from torch import Tensor

from shardwright.architectures.model_config import ModelConfig

# Each block has its own random generator, so a rank generates only the blocks of its slice.
_BLOCK_ELEMENTS = 1 << 18
_BLOCKS_PER_BATCH = 64


def initialize_slice(
    destination: Tensor,
    name: str,
    shape: tuple[int, ...],
    offset: tuple[int, ...],
    seed: int,
    config: ModelConfig,
) -> None:
    """Fill `destination`, the slice at `offset` of the parameter that has `name` and `shape`."""
    if len(shape) == 1:
        destination.fill_(0.0 if name.endswith("bias") or config.norm == "rms+1" else 1.0)
        return
    if ".lora_B." in name:  # a new adapter does not change the output
        destination.zero_()
        return
    std = (3 * shape[1]) ** -0.5 if ".lora_A." in name else config.init_std
    rows_per_block = max(1, _BLOCK_ELEMENTS // math.prod(shape[1:]))
    start, stop = offset[0], offset[0] + len(destination)
    inner_slices = [
        slice(first, first + size)
        for first, size in zip(offset[1:], destination.shape[1:], strict=True)
    ]

    def generate_block(block_index: int) -> Tensor:
        first_row = block_index * rows_per_block
        row_count = min(stop - first_row, rows_per_block)
        entropy = [seed, zlib.crc32(name.encode()), block_index]
        generator = np.random.Generator(np.random.PCG64(entropy))
        values = generator.standard_normal((row_count, *shape[1:]), np.float32)
        selected = values[max(start - first_row, 0) :, *inner_slices]
        return torch.from_numpy(selected * np.float32(std))

    if stop == start:
        return
    block_indices = range(start // rows_per_block, math.ceil(stop / rows_per_block))
    filled_rows = 0
    with ThreadPoolExecutor(min(os.cpu_count() or 1, 16)) as pool:
        for batch in itertools.batched(block_indices, _BLOCKS_PER_BATCH):
            for block in pool.map(generate_block, batch):
                destination[filled_rows : filled_rows + len(block)].copy_(block)
                filled_rows += len(block)
