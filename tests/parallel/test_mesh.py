"""Which process groups a layout creates on GPUs. No group is really created."""

from datetime import timedelta
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist

from shardwright.parallel import mesh
from shardwright.runtime import torch_compat
from shardwright.settings.schema import ParallelSettings


@pytest.fixture
def create_mesh(monkeypatch):
    def create_group(ranks, backend, **_):
        return SimpleNamespace(ranks=ranks, backend=backend, size=lambda: len(ranks))

    def create_subgroups(rank_lists, _timeout, backend):
        return create_group(rank_lists[0], backend), None

    monkeypatch.setattr(dist, "new_group", create_group)
    monkeypatch.setattr(dist, "new_subgroups_by_enumeration", create_subgroups)
    monkeypatch.setattr(mesh.DeviceMesh, "from_group", lambda *args, **kwargs: None)

    def create_mesh_for(parallel, **model_traits):
        device = torch.device("cuda")
        world = SimpleNamespace(
            rank=0, size=parallel.ranks, device=device, timeout=timedelta(1), groups={}
        )
        return mesh.Mesh(world, parallel, **model_traits)

    return create_mesh_for


def test_the_pipeline_has_its_own_lazy_communicator(create_mesh):
    created = create_mesh(ParallelSettings(ranks=2, pp=2, shard=1), has_tied_embedding=True)
    assert created.pp.backend == torch_compat.PIPELINE_NCCL_BACKEND
    assert created.pp.backend == "nccl-lazy" or torch_compat.IS_TORCH_2_11
    assert created.pp is not created.all_ranks
    assert (created.pipeline_ends.ranks, created.pipeline_ends.backend) == ([0, 1], "nccl")


def test_a_dense_untied_model_creates_no_group_for_experts_or_pipeline_ends(create_mesh):
    parallel = ParallelSettings(ranks=32, pp=4, tp=2, cp=2, zero=1, shard=4)
    dense = create_mesh(parallel)
    used = [dense.all_ranks, dense.dp, dense.pp, dense.cp, dense.tp, dense.stage, dense.dense.shard]
    with_several_ranks = [group for group in dense.world.groups.values() if group.size() > 1]
    assert sorted(map(id, with_several_ranks)) == sorted(map(id, used))

    with_experts = create_mesh(parallel, has_experts=True, has_tied_embedding=True)
    assert (
        with_experts.pipeline_ends.size(),
        with_experts.tokens.size(),
        with_experts.experts.shard.size(),
    ) == (2, 4, 8)
