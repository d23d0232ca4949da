"""DDP, ZeRO-1 to -3 and hybrid sharding, as settings of FSDP2: when to reshard, when to reduce.

stage  master weights, moments  gradients           compute weights
0      whole                    reduced once        whole
1      sharded                  reduced once        gathered once a step
2      sharded                  reduced each time   gathered once a step
3      sharded                  reduced each time   gathered block by block
"""

import itertools
import math
from typing import Any

import torch
from torch import nn
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard

from shardwright.model.spec import ModelStage, ShardingUnit
from shardwright.parallel.collectives import GlooFsdpCollective
from shardwright.parallel.mesh import Mesh, Sharding
from shardwright.parallel.offload import OffloadTarget
from shardwright.runtime import torch_compat


def shard_module(
    module: nn.Module,
    sharding: Sharding,
    reshard_after_forward: bool,
    dtype: torch.dtype,
    offload_target: OffloadTarget,
    ignored_parameters: set[nn.Parameter] | None = None,
) -> Any:
    """Apply FSDP2 to `module`, so that its parameters are gathered and reduced together."""
    fsdp_module: Any = fully_shard(
        module,
        mesh=sharding.mesh,
        mp_policy=MixedPrecisionPolicy(dtype, torch.float32, cast_forward_inputs=False),
        reshard_after_forward=reshard_after_forward,
        offload_policy=offload_target.fsdp_policy,
        ignored_params=ignored_parameters,
    )
    # The loss is divided by the global target count, so gradients are summed.
    if sharding.mesh.size() > 1:
        fsdp_module.set_gradient_divide_factor(1.0)
        fsdp_module.set_force_sum_reduction_for_comms(True)
    if offload_target.device.type == "cpu":
        fsdp_module.set_custom_all_gather(GlooFsdpCollective())
        fsdp_module.set_custom_reduce_scatter(GlooFsdpCollective())
    if dtype != torch.float32:
        torch_compat.accumulate_gradients_in_fp32(fsdp_module)
    return fsdp_module


def shard_stage(
    stage: ModelStage,
    mesh: Mesh,
    zero_stage: int,
    dtype: torch.dtype,
    offload_target: OffloadTarget,
) -> dict[nn.Module, Sharding]:
    """Shard `stage`, which is on the meta device. Return each FSDP2 module with its ranks."""
    scalars = {parameter for parameter in stage.root.parameters() if not parameter.ndim}
    shardings = {}
    for module, has_experts, is_read_in_backward in (*stage.units, ShardingUnit(stage.root)):
        shardings[module] = mesh.experts if has_experts else mesh.dense
        reshards = zero_stage == 3 and module is not stage.root
        fsdp_module = shard_module(
            module, shardings[module], reshards, dtype, offload_target, scalars
        )
        fsdp_module.set_unshard_in_backward(is_read_in_backward)
    if any(has_experts for _, has_experts, _ in stage.units):
        _prefetch_with_experts([block for block in stage.blocks if block in shardings])
    return shardings


def _prefetch_with_experts(sharded_blocks: list[nn.Module]) -> None:
    """Prefetch explicitly: FSDP2 needs the host to run ahead, which expert dispatch prevents."""
    blocks: list[list[Any]] = [
        [module for module in block.modules() if isinstance(module, FSDPModule)]
        for block in sharded_blocks
    ]
    for earlier, later in itertools.pairwise(blocks):
        earlier[0].set_modules_to_forward_prefetch(later)
        later[0].set_modules_to_backward_prefetch(earlier)


def keep_gathered(model: nn.Module) -> None:
    """Stop PyTorch's schedules from resharding all but three stages, which only ZeRO-3 needs."""
    for module in model.modules():
        if isinstance(module, FSDPModule):
            module.reshard = lambda: None  # type: ignore[method-assign]


def get_first_row(row_count: int, sharding: Sharding) -> int:
    """Return the first row of this rank's shard. FSDP2 divides rows as `torch.chunk` does."""
    return min(row_count, math.ceil(row_count / sharding.shard.size()) * sharding.shard.rank())


def configure_micro_batch(model: Any, zero_stage: int, is_last: bool) -> None:
    """Set whether the next backward reduces gradients and reshards the weights."""
    model.set_requires_gradient_sync(is_last or zero_stage >= 2)
    model.set_requires_all_reduce(is_last)
    model.set_reshard_after_backward(is_last or zero_stage == 3)


def reshard_modules(model: nn.Module) -> None:
    """Free the gathered weights of `model` and its submodules."""
    for module in model.modules():
        if isinstance(module, FSDPModule):
            FSDPModule.reshard(module)
