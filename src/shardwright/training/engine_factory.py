"""The pairs of a model spec and an objective that a job can train."""

import torch
from torch import nn

from shardwright.architectures.model_config import ModelConfig
from shardwright.errors import InputError
from shardwright.job.custom_task import CustomTask
from shardwright.model.module_spec import ModuleSpec
from shardwright.model.native.spec import DecoderSpec
from shardwright.objectives.custom.objective import CustomObjective
from shardwright.objectives.next_token import NextTokenObjective
from shardwright.objectives.token import TokenObjective
from shardwright.parallel.mesh import Mesh
from shardwright.parallel.world import World
from shardwright.settings.schema import Settings
from shardwright.training.engine import TrainingEngine


def create_decoder_engine(
    world: World,
    settings: Settings,
    config: ModelConfig,
    objective: TokenObjective | None = None,
) -> TrainingEngine:
    """Return an engine for the native decoder. The default `objective` is next-token prediction."""
    objective = objective or NextTokenObjective()
    mesh = Mesh(world, settings.parallel, config.experts is not None, config.has_tied_embeddings)
    spec = DecoderSpec(config, settings, objective.uses_fused_loss)
    return TrainingEngine(spec, objective, settings, mesh)


def create_module_engine(
    world: World, settings: Settings, config: ModelConfig, task: CustomTask, model: nn.Module
) -> TrainingEngine:
    """Return an engine for a copy of `model`, which `build_model` has returned for `task`."""
    seed = settings.run.seed
    spec = ModuleSpec(
        model, lambda: build_model(task, seed), config, settings, world.gather_objects
    )
    objective = CustomObjective(task, spec.original)
    return TrainingEngine(spec, objective, settings, Mesh(world, settings.parallel))


def build_model(task: CustomTask, seed: int) -> nn.Module:
    torch.manual_seed(seed)
    model = task.model if isinstance(task.model, nn.Module) else task.model()
    if not isinstance(model, nn.Module):
        raise InputError(f"the function must return an nn.Module, not {type(model).__name__}")
    return model
