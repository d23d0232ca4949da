"""The process groups of a layout."""

from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from shardwright.layout.rules import compute_dp_degree, compute_expert_shard_count
from shardwright.parallel.world import CONTROL_TIMEOUT, World
from shardwright.runtime import torch_compat
from shardwright.settings.schema import ParallelSettings


class Sharding(NamedTuple):
    """The ranks that hold the same weights, as a grid of [replicate, shard]."""

    mesh: DeviceMesh
    replicate: dist.ProcessGroup
    shard: dist.ProcessGroup


class Mesh:
    """The ranks as a grid of [dp, pp, cp, tp]. The inner axes communicate the most.

    If the layout has fewer ranks than the world, the world runs several independent replicas of it.
    `all_ranks` is this rank's replica, and `stage` the ranks of its pipeline stage. `dense` and
    `experts` are the FSDP2 meshes of the dense and the expert parameters.
    """

    def __init__(
        self,
        world: World,
        parallel: ParallelSettings,
        has_experts: bool = False,
        has_tied_embedding: bool = False,
    ) -> None:
        """Create only the groups that the model uses, as each costs an NCCL communicator.

        `pipeline_ends` has one rank unless `has_tied_embedding`. `ep`, `tokens` and `experts` have
        one rank unless `has_experts`.
        """
        self.world, self._groups = world, world.groups
        dp_size = compute_dp_degree(parallel)
        grid = torch.arange(world.size).view(-1, dp_size, parallel.pp, parallel.cp, parallel.tp)
        stage = grid.transpose(1, 2).contiguous().view(-1, parallel.ranks // parallel.pp)
        single_ranks = grid.view(-1, 1)
        self.all_ranks = self._create_group(grid.flatten(1))
        self.dp = self._create_group(grid.movedim(1, -1))
        self.cp = self._create_group(grid.movedim(3, -1))
        self.tp = self._create_group(grid.movedim(4, -1))
        pipelines = grid.movedim(2, -1)
        self.pp = self._create_group(pipelines, "pipeline")
        pipeline_ends = pipelines[..., sorted({0, parallel.pp - 1})]
        self.pipeline_ends = self._create_group(
            pipeline_ends if has_tied_embedding else single_ranks
        )
        self.stage = self._create_group(stage)
        self.dense = self._create_sharding(
            stage.view(len(stage), -1, parallel.tp).mT, parallel.shard
        )
        self.ep = self._create_group(stage.view(-1, parallel.ep))
        # The ranks that hold the tokens of one micro-batch.
        self.tokens = self._create_group(grid.flatten(3) if has_experts else single_ranks)
        if has_experts:
            self.experts = self._create_sharding(
                stage.view(len(stage), -1, parallel.ep).mT, compute_expert_shard_count(parallel)
            )
        else:
            self.experts = self._create_sharding(single_ranks, 1)

    def get_peer_group(self) -> dist.ProcessGroup:
        """Return a Gloo group of the ranks that have this rank's position in each replica."""
        ranks = torch.arange(self.world.size).view(-1, self.all_ranks.size()).T.tolist()
        if (key := f"peers {ranks}") not in self._groups:
            group: Any = dist.new_subgroups_by_enumeration(ranks, CONTROL_TIMEOUT)[0]
            self._groups[key] = group
        return self._groups[key]

    def _create_group(self, ranks: torch.Tensor, purpose: str = "") -> dist.ProcessGroup:
        """Create a group for each vector along the last axis of `ranks`. Return this rank's."""
        members = sorted(ranks.reshape(-1, ranks.shape[-1]).tolist())
        # NCCL runs a group's operations in order, so transfers that overlap need a group each.
        is_on_gpu = self.world.device.type == "cuda"
        purpose = purpose if is_on_gpu and len(members[0]) > 1 else ""
        if (key := f"{members}{purpose}") not in self._groups:
            nccl_backend = torch_compat.PIPELINE_NCCL_BACKEND if purpose == "pipeline" else "nccl"
            backend = nccl_backend if is_on_gpu else dist.get_backend()
            group: Any
            if len(members[0]) == 1:  # no other rank needs to know of it
                group = dist.new_group(
                    [self.world.rank], backend=backend, use_local_synchronization=True
                )
            else:
                group = self._create_subgroups(members, backend)
            self._groups[key] = group
        return self._groups[key]

    def _create_subgroups(self, members: list[list[int]], backend: str) -> Any:
        """Collective. Create a group for each list of `members`, and return this rank's."""
        return dist.new_subgroups_by_enumeration(members, self.world.timeout, backend)[0]

    def _create_sharding(self, ranks: torch.Tensor, shard_count: int) -> Sharding:
        grids = ranks.reshape(-1, ranks.shape[-1] // shard_count, shard_count)
        replicate, shard = (self._create_group(members, "weights") for members in (grids.mT, grids))
        device_type = self.world.device.type
        if replicate.size() == 1:
            return Sharding(DeviceMesh.from_group(shard, device_type), replicate, shard)
        (local_grid,) = (grid for grid in grids if self.world.rank in grid)
        names = ("replicate", "shard")
        mesh = DeviceMesh.from_group(
            [replicate, shard], device_type, local_grid, mesh_dim_names=names
        )
        return Sharding(mesh, replicate, shard)
