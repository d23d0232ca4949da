"""The `ModelSpec` of any `nn.Module`, under data parallelism. A copy of the module is trained."""

import functools
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Literal

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from shardwright import files
from shardwright.architectures.model_config import ModelConfig
from shardwright.errors import InputError
from shardwright.kernels.checksum import compute_checksum
from shardwright.layout.rules import count_recomputed_layers
from shardwright.layout.stages import Stage
from shardwright.model.block_discovery import find_blocks
from shardwright.model.lora import check_patterns, freeze_parameters
from shardwright.model.module_copy import copy_module
from shardwright.model.parallel_hooks import ParallelHooks
from shardwright.model.spec import (
    LossFunction,
    MetricsFunction,
    ModelDescription,
    ModelStage,
    ParameterShard,
    ParameterSpec,
    ShardingUnit,
)
from shardwright.runtime import torch_compat
from shardwright.settings.schema import Settings


def get_saved_tensors(model: nn.Module) -> dict[str, Tensor]:
    """Return what a checkpoint holds, with each tied tensor once. A scalar has shape [1]."""
    saved_names = model.state_dict().keys()
    tensors = (*model.named_parameters(), *model.named_buffers())
    return {name: torch.atleast_1d(x.detach()) for name, x in tensors if name in saved_names}


class _Root(nn.Module):
    """Runs the loss inside the FSDP root's forward, so that it may call any part of the model."""

    def __init__(self, model: nn.Module, compute_loss: LossFunction) -> None:
        super().__init__()
        self.model, self.compute_loss = model, compute_loss

    def forward(self, _previous_output: None, batch: Any) -> Tensor:
        return self.compute_loss(self.model, batch)


class ModuleSpec:
    """Implements `ModelSpec`. The objective gets the sharded copy of the module as the output.

    `original` has the initial weights, and is released once they are read. `rebuild` returns it
    anew, for a rollback to step 0. `gather_objects` returns the value of every rank.
    """

    def __init__(
        self,
        original: nn.Module,
        rebuild: Callable[[], nn.Module],
        config: ModelConfig,
        settings: Settings,
        gather_objects: Callable[[str], list[str]],
    ) -> None:
        _check_parameters(original)
        self.original = weakref.ref(original)  # dead if a function built it and nothing holds it
        self._unread_original: nn.Module | None = original
        self._preserved_values: dict[str, Tensor] = {}
        self._rebuild, self._settings, self._gather_objects = rebuild, settings, gather_objects
        self._model = copy_module(original, lambda x: torch.empty(x.shape, device="meta"))
        freeze_parameters(self._model, settings)
        check_patterns(self._model, settings)
        self._blocks = find_blocks(self._model, settings.model.blocks)
        specs = _describe_parameters(self._model, self._blocks)
        if settings.optim.name == "muon" and all(spec.role != "hidden" for spec in specs.values()):
            raise InputError("optim.name = muon needs blocks with nn.Linear; set model.blocks")
        only_stage = Stage(0, 0, range(len(self._blocks)), is_first=True, is_last=True)
        self.description = ModelDescription(config, specs, [only_stage], frozenset())

    def build_stage(
        self, stage: Stage, hooks: ParallelHooks, compute_loss: LossFunction
    ) -> ModelStage:
        _make_compatible_with_fsdp(self._model, self._blocks)
        units = [ShardingUnit(block) for block in self._blocks]
        return ModelStage(stage, _Root(self._model, compute_loss), self._model, self._blocks, units)

    def apply_transforms(self, stage: ModelStage) -> None:
        train = self._settings.train
        is_enabled = {
            "recompute": train.recompute != "none",
            "compile": train.compile == "on",
            "offload_activations": train.offload_activations != "none",
        }
        for name in is_enabled:
            if is_enabled[name] and not stage.blocks:
                raise InputError(
                    f"train.{name} works on blocks, and none was found; set model.blocks"
                )
        recomputed_count = count_recomputed_layers(self._settings, len(stage.blocks))
        for index, block in enumerate(stage.blocks):
            if is_enabled["compile"]:
                torch_compat.raise_recompile_limit(256)
                torch_compat.skip_vector_isa_checks()
                block.forward = torch.compile(block.forward)
            if is_enabled["recompute"] and index < recomputed_count:
                block.forward = functools.partial(_call_with_recompute, block.forward)

    def initialize_shards(self, shards: Sequence[ParameterShard]) -> None:
        original, self._unread_original = self._unread_original, None
        if self._preserved_values:
            for shard in shards:
                shard.local.copy_(self._preserved_values[shard.name])
        elif shards:
            model = self._rebuild() if original is None else original
            for shard, value in self._read_values(model, shards):
                shard.local.copy_(value)

    def preserve_initial_values(self, model: nn.Module, shards: Sequence[ParameterShard]) -> None:
        """Copy `shards` of `model` to the host, before the caller's module starts to change."""
        values = self._read_values(model, shards)
        self._preserved_values = {shard.name: value.clone() for shard, value in values}

    def _read_values(
        self, model: nn.Module, shards: Sequence[ParameterShard]
    ) -> Iterator[tuple[ParameterShard, Tensor]]:
        """Yield rank 0's values, as a script may have seeded each rank differently."""
        values = {name: x.cpu().contiguous() for name, x in get_saved_tensors(model).items()}
        checksum = files.compute_digest(list(map(compute_checksum, values.values())))
        ranks_differ = len(set(self._gather_objects(checksum))) > 1
        for shard in shards:
            value = values[shard.name]
            if ranks_differ:
                value = value.clone()
                dist.broadcast(value, 0)
            yield shard, shard.get_slice(value)

    def discard_statistics(self) -> None:
        """The objective restores the module's buffers, as it is the one that runs the module."""

    def finish_step(self, skip: Tensor, sum_over_ranks: Callable[[Tensor], Any]) -> MetricsFunction:
        return dict


def _check_parameters(model: nn.Module) -> None:
    for name, parameter in model.named_parameters():
        has_values = not (nn.parameter.is_lazy(parameter) or parameter.is_meta)
        if not (has_values and parameter.is_floating_point()):
            raise InputError(f"{name} has no real values yet, or is quantized or complex")
        if parameter.dtype == torch.float64:
            raise InputError(f"{name} is in float64, and training is in float32 at most")


def _describe_parameters(model: nn.Module, blocks: list[nn.Module]) -> dict[str, ParameterSpec]:
    roles: dict[Tensor, Literal["table", "hidden", ""]] = {}
    for block in blocks:
        roles |= {
            module.weight: "hidden" for module in block.modules() if isinstance(module, nn.Linear)
        }
    roles |= {
        module.weight: "table" for module in model.modules() if isinstance(module, nn.Embedding)
    }
    parameters = dict(model.named_parameters())
    specs = {}
    for name, tensor in get_saved_tensors(model).items():
        shape = tuple(tensor.shape)
        if (parameter := parameters.get(name)) is None:
            specs[name] = ParameterSpec(shape, is_trained=False, is_buffer=True)
        else:
            role = roles.get(parameter, "")
            specs[name] = ParameterSpec(shape, parameter.requires_grad, role=role)
    return specs


def _make_compatible_with_fsdp(model: nn.Module, blocks: list[nn.Module]) -> None:
    """Turn off the optimizations that FSDP2 does not support. No result changes."""
    for module in model.modules():
        if isinstance(module, nn.RNNBase):  # cuDNN would copy the weights out of FSDP2's storage
            vars(module)["flatten_parameters"] = lambda: None
        if isinstance(module, nn.Embedding | nn.EmbeddingBag):
            module.sparse = False
    for block in blocks:
        first_layer = next(module for module in block.modules() if not any(module.children()))
        if getattr(first_layer, "inplace", False):  # FSDP2 passes a block views of its inputs
            block.register_forward_pre_hook(lambda _, inputs: (inputs[0].clone(), *inputs[1:]))


def _call_with_recompute(forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    # `checkpoint` finds the device whose random state it restores among the positional tensors.
    tensors = (x for x in kwargs.values() if isinstance(x, Tensor))
    return checkpoint(
        lambda *x: forward(*x[: len(args)], **kwargs), *args, *tensors, use_reentrant=False
    )
