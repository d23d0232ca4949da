"""How a dimension of a tensor, or a model's attention heads, are divided among ranks."""

import itertools
import math


def compute_shard_range(
    size: int, shard_count: int, shard_index: int, alignments: tuple[int, ...] = (1,)
) -> range:
    """Return the index range of shard `shard_index` in a dimension of `size`.

    Boundaries use the first of `alignments` that gives each shard at least eight blocks.
    """
    alignment = next(
        block_size
        for block_size in alignments
        if block_size == 1 or size >= 8 * block_size * shard_count
    )
    block_count = math.ceil(size / alignment)
    start, stop = (
        math.ceil(block_count * index / shard_count) * alignment
        for index in (shard_index, shard_index + 1)
    )
    return range(start, min(stop, size))


def select_kv_heads(query_heads: range, queries_per_kv_head: int) -> tuple[int, ...]:
    """Return the KV head of each group of `query_heads`, with groups of the largest equal size."""
    kv_heads = [head // queries_per_kv_head for head in query_heads]
    group_size = math.gcd(*(len(list(group)) for _, group in itertools.groupby(kv_heads)))
    return tuple(kv_heads[::group_size])
