"""Gathering whole weights or gradients of a model that has only data parallelism."""

import math
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from shardwright.parallel import collectives
from shardwright.parallel.mesh import Mesh
from shardwright.parallel.shard import Shard

_BUCKET_ELEMENTS = 1 << 24  # gathered by one collective


def gather_values(
    mesh: Mesh, shards: Sequence[Shard], gradients: bool = False
) -> Iterator[tuple[Shard, Tensor]]:
    """Collective. Yield each shard with its whole weight or gradient, which is read-only."""
    bucket: dict[Shard, Tensor] = {}
    bucket_elements = 0
    for shard in shards:
        rows = shard.local_grad if gradients else shard.local
        if mesh.dense.shard.size() == 1 or not isinstance(shard.tensor, DTensor):
            yield shard, rows
            continue
        bucket[shard] = rows
        bucket_elements += shard.tensor.numel()
        if bucket_elements >= _BUCKET_ELEMENTS:
            yield from _gather_bucket(mesh, bucket)
            bucket, bucket_elements = {}, 0
    if bucket:
        yield from _gather_bucket(mesh, bucket)


def _gather_bucket(mesh: Mesh, bucket: dict[Shard, Tensor]) -> Iterator[tuple[Shard, Tensor]]:
    group = mesh.dense.shard
    sizes = [
        math.ceil(shard.shape[0] / group.size()) * math.prod(shard.shape[1:]) for shard in bucket
    ]
    flat = torch.zeros(sum(sizes), device=mesh.world.device)
    for padded, rows in zip(flat.split(sizes), bucket.values(), strict=True):
        padded[: rows.numel()] = rows.flatten()
    gathered = collectives.all_gather_tensor(flat[None], group).split(sizes, dim=1)
    for shard, padded in zip(bucket, gathered, strict=True):
        yield shard, padded.flatten()[: shard.tensor.numel()].view(shard.shape)
