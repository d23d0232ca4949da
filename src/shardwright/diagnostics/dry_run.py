"""The dry run of `plan --rehearse`: one step of one rank per pipeline stage, on fake tensors.

The real engine runs, with a mesh, an expert dispatch and a pipeline that need neither peers nor
tensor values.
"""

import itertools
import logging
import traceback
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from shardwright.architectures.model_config import ModelConfig
from shardwright.errors import InputError, RunError
from shardwright.kernels import weight_gradients
from shardwright.layout.hardware import describe_local_cpu
from shardwright.layout.rules import compute_micro_batch_shape, compute_padded_length
from shardwright.model.batch import TokenBatch, TokenRows
from shardwright.model.layers import Linear
from shardwright.model.native.spec import DecoderSpec
from shardwright.objectives.base import StepBatches
from shardwright.objectives.next_token import NextTokenObjective
from shardwright.optim.optimizer import Optimizer
from shardwright.parallel.expert import AllToAllDispatch
from shardwright.parallel.mesh import Mesh
from shardwright.parallel.pipeline import Pipeline
from shardwright.parallel.world import World
from shardwright.runtime import torch_compat
from shardwright.settings.schema import Settings
from shardwright.training.engine import TrainingEngine

log = logging.getLogger(__name__)

# These settings affect where tensors are stored and which kernels run, but no shape.
_SIMPLIFIED_SETTINGS = {
    "train.compile": "off",
    "train.offload": "none",
    "train.offload_activations": "none",
    "train.cuda_graphs": "off",
    "parallel.tp_overlap": "backward",
    "optim.name": "adamw",
}


class _LocalMesh(Mesh):
    """Creates only this rank's groups, as no other rank exists."""

    def _create_subgroups(self, members: list[list[int]], backend: str) -> Any:
        return dist.new_group(next(ranks for ranks in members if self.world.rank in ranks))


class _EvenDispatch(AllToAllDispatch):
    """Assumes that rows are routed evenly, as fake tensors have no counts to read."""

    def read_row_counts(self, counts: Tensor, row_count: int) -> list[Any]:
        part_count = counts.shape[-1]
        bounds = [row_count * index // part_count for index in range(part_count + 1)]
        sizes = [stop - start for start, stop in itertools.pairwise(bounds)]
        return sizes if counts.ndim == 1 else [sizes] * len(counts)


class _LocalPipeline(Pipeline):
    """Runs each local stage alone, and checks that its output fits the next stage's input."""

    def run_forward_backward(self, batches: list[Any]) -> list[Tensor]:
        assert self.schedule  # building the schedule validates the stage and micro-batch counts
        (batch,) = batches
        for local_stage in self.model.local_stages:
            stage, boundary = local_stage.stage, self.allocate_boundary(requires_grad=True)
            output = local_stage.root(None if stage.is_first else boundary, batch)
            fits_boundary = (output.shape, output.dtype) == (boundary.shape, boundary.dtype)
            if not (stage.is_last or fits_boundary):
                raise RuntimeError(
                    f"stage {stage.index} returns {output}, but the next stage expects {boundary}"
                )
            output.backward(torch.ones_like(output))
        return []


class _DryRunEngine(TrainingEngine):
    pipeline_class = _LocalPipeline


def dry_run_layout(settings: Settings, config: ModelConfig) -> None:
    """Run the dry run in this process. Raises RunError if the step of a rank fails."""
    if dist.is_initialized():
        raise InputError("a dry run needs a process in which torch.distributed is not initialized")
    parallel = settings.parallel
    settings = settings.replace(_SIMPLIFIED_SETTINGS).without("moe.capacity_factor", "moe.kernel")
    for pp_rank in range(parallel.pp):
        rank = pp_rank * parallel.cp * parallel.tp
        hardware = describe_local_cpu(1)
        world = World(rank, parallel.ranks, torch.device("cpu"), hardware, timedelta(days=1))
        store = torch_compat.create_fake_store()
        dist.init_process_group("fake", rank=rank, world_size=world.size, store=store)
        try:
            parameter_count = _run_fake_step(world, settings, config)
        except InputError:
            raise
        except Exception:
            raise RunError(f"rank {rank} failed: {traceback.format_exc().rstrip()}") from None
        finally:
            dist.destroy_process_group()
        log.info(
            f"Rehearsed rank {rank:,} of {world.size:,}, "
            f"which holds {parameter_count:,} parameters."
        )


def _run_fake_step(world: World, settings: Settings, config: ModelConfig) -> int:
    """Run a step of one micro-batch, as all have one shape. Return the local parameter count."""
    # The mesh and the batch read tensor values, so they are created outside the fake tensor mode.
    has_experts = config.experts is not None
    mesh = _LocalMesh(world, settings.parallel, has_experts, config.has_tied_embeddings)
    fake_mode = torch_compat.create_fake_tensor_mode()
    with fake_mode:
        objective = NextTokenObjective()
        spec = DecoderSpec(config, settings, objective.uses_fused_loss)
        engine = _DryRunEngine(spec, objective, settings, mesh)
        optimizer = Optimizer(engine.model, settings)
    engine.model.hooks.ep = _EvenDispatch(mesh)
    # A fake operator has no side effects, and a linear layer's weight gradient is one.
    for stage in engine.model.local_stages:
        for module in stage.root.modules():
            if isinstance(module, Linear) and module.weight.requires_grad:
                module.register_forward_hook(_allocate_gradient)
    batch = TokenBatch(_create_token_rows(settings), config, engine.model.hooks, world.device)
    batch.count = 1
    with fake_mode:
        engine.run_step(optimizer, StepBatches([batch], settings.train.global_batch), 1, 0.0)
    return sum(shard.local.numel() for shard in engine.shards)


def _create_token_rows(settings: Settings) -> TokenRows:
    _, row_count = compute_micro_batch_shape(settings)
    length = compute_padded_length(settings)
    positions = torch.arange(length).repeat(row_count, 1)
    token_ids = torch.zeros_like(positions)
    return TokenRows(token_ids, token_ids, positions, torch.full((row_count,), length))


def _allocate_gradient(module: Any, *_: object) -> None:
    weight_gradients.get_accumulator(module.weight)
