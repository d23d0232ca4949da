"""The record of a rank's slice of a parameter, for initialization, norms and checkpoints."""

from dataclasses import dataclass, replace
from typing import Self

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor


@dataclass(frozen=True, eq=False)
class Shard:
    """This rank's slice of a parameter's fp32 master copy, or of a buffer that is saved."""

    name: str
    tensor: Tensor
    shape: tuple[int, ...]  # of the whole parameter
    offset: tuple[int, ...]  # of the slice in the whole parameter
    replica_count: int = 1  # the number of ranks that hold this slice
    replica_index: int = 0  # this rank's index among them
    matrix_count: int = 1  # the number of expert matrices that the parameter stacks by rows
    role: str = ""  # `table` for an embedding or head, `hidden` for a matrix that Muon updates
    replica_group: dist.ProcessGroup | None = None  # the replicas that FSDP2 reduces over

    def with_replica_group(self, group: dist.ProcessGroup) -> Self:
        return replace(self.replicate_over(group), replica_group=group)

    def add_replicas(self, count: int, index: int) -> Self:
        """Return this shard as number `index` of `count` copies of its current replicas."""
        return replace(
            self,
            replica_count=self.replica_count * count,
            replica_index=self.replica_index * count + index,
        )

    def replicate_over(self, group: dist.ProcessGroup) -> Self:
        return self.add_replicas(group.size(), group.rank())

    @property
    def is_trained(self) -> bool:
        return self.tensor.requires_grad

    @property
    def local(self) -> Tensor:
        return get_local_tensor(self.tensor)

    @property
    def local_grad(self) -> Tensor:
        assert self.tensor.grad is not None, f"{self.name} has no gradient"
        return get_local_tensor(self.tensor.grad)

    def get_slice(self, whole: Tensor) -> Tensor:
        """Return this shard's slice of `whole`, which has the shape of the whole parameter."""
        sizes = zip(self.offset, self.local.shape, strict=True)
        return whole[tuple(slice(start, start + size) for start, size in sizes)]


@torch.no_grad()
def get_local_tensor(tensor: Tensor) -> Tensor:
    local = tensor.to_local() if isinstance(tensor, DTensor) else tensor
    return local.detach() if local.ndim else local.detach()[None]
