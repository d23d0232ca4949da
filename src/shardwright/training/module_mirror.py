"""Keeps the caller's module equal to its sharded copy between the steps of `start`.

Every rank gathers the weights after each step. Gathering on first use would deadlock a script that
uses the module on one rank while the others wait in a barrier.
"""

from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from shardwright.errors import InputError
from shardwright.kernels.checksum import compute_checksum
from shardwright.model.module_copy import HOOK_TABLES, MODULE_TABLES, refers_to
from shardwright.model.module_spec import ModuleSpec, get_saved_tensors
from shardwright.objectives.custom.objective import CustomObjective
from shardwright.objectives.custom.parameter_hooks import collect_parameter_hooks
from shardwright.parallel.gathering import gather_values
from shardwright.parallel.shard import Shard
from shardwright.training.engine import TrainingEngine

_MISSING = object()


class _TableMirror:
    """Copies changed entries between a dict of the original module and that of the sharded one."""

    def __init__(self, original: dict[Any, Any], sharded: dict[Any, Any]) -> None:
        self._tables = original, sharded
        self._baselines = [dict(original), dict(sharded)]

    def copy_changes(self, from_original: bool, device: torch.device) -> None:
        source_index, target_index = (0, 1) if from_original else (1, 0)
        source, baseline = self._tables[source_index], self._baselines[source_index]
        if len(source) == len(baseline) and all(
            baseline.get(key, _MISSING) is value for key, value in source.items()
        ):
            return
        target = self._tables[target_index]
        for key in baseline.keys() - source.keys():
            target.pop(key, None)
        for key, value in source.items():
            if baseline.get(key, _MISSING) is not value and self._can_share(key, value):
                target[key] = value.to(device) if isinstance(value, Tensor) else value
        self._baselines = [dict(table) for table in self._tables]

    def _can_share(self, key: Any, value: Any) -> bool:
        if isinstance(key, int):  # a hook's id
            return True
        if key in MODULE_TABLES:
            return False
        return not refers_to(value, lambda item: isinstance(item, nn.Module | nn.Parameter))


class ModuleMirror:
    """Synchronizes the caller's module, `original`, with the sharded copy that `engine` trains.

    Construction and both update methods are collective. At construction, `original` must still
    have the values that the run started with.
    """

    def __init__(self, original: nn.Module, engine: TrainingEngine) -> None:
        self._original = original
        self._engine = engine
        self._sharded_model = engine.model
        assert isinstance(engine.spec, ModuleSpec)
        assert isinstance(engine.objective, CustomObjective)
        self._objective = engine.objective
        sharded = engine.model.local_stages[0].model
        self._models = original, sharded
        engine.spec.preserve_initial_values(original, engine.shards)
        self._structure = self._get_structure()
        self._initial_trainable_names = self._list_trainable_names()
        self._checksums: dict[str, int] = {}
        pairs = list(zip(original.modules(), sharded.modules(), strict=True))
        self._tables = [_TableMirror(*map(vars, pair)) for pair in pairs]
        self._tables += [
            _TableMirror(*(getattr(module, name) for module in pair))
            for pair in pairs
            for name in HOOK_TABLES
        ]
        self._buffer_checksums = [self._hash_unsaved_buffers(model) for model in self._models]
        self.update_original(includes_frozen=True)

    def _get_structure(self) -> dict[str, Any]:
        shapes: dict[str, Any] = {name: value.shape for name, value in self._get_tensors().items()}
        return shapes | dict(self._original.named_modules())

    def _get_tensors(self) -> dict[str, Tensor]:
        return get_saved_tensors(self._original)

    def _list_trainable_names(self) -> set[str]:
        parameters = self._original.named_parameters()
        return {name for name, parameter in parameters if parameter.requires_grad}

    def update_original(self, includes_frozen: bool) -> None:
        """Copy the current weights, buffers and attributes to the caller's module."""
        includes_frozen |= self._objective.may_write_parameters
        skipped_names = set() if includes_frozen else set(self._sharded_model.frozen_names)
        shards = [shard for shard in self._sharded_model.shards if shard.name not in skipped_names]
        tensors = self._get_tensors()
        for shard, value in gather_values(self._sharded_model.mesh, shards):
            self._checksums[shard.name] = compute_checksum(tensors[shard.name].copy_(value))
        self._copy_unsaved_state(from_original=False)

    def update_sharded(self) -> bool:
        """Apply the caller's edits, and return whether any was to a saved tensor.

        Each edited tensor is taken from the lowest rank that has edited it.
        """
        self._check_structure()
        self._copy_unsaved_state(from_original=True)
        self._objective.parameter_hooks = collect_parameter_hooks(self._original)
        self._objective.paused_names = self._initial_trainable_names - self._list_trainable_names()
        tensors = self._get_tensors()
        is_edited = False
        for shard, source_rank in self._find_edited_shards(tensors):
            is_edited = True
            tensor = tensors[shard.name]
            value = tensor.cpu().contiguous()
            dist.broadcast(value, source_rank)
            self._checksums[shard.name] = compute_checksum(tensor.copy_(value))
            # Elements of a 16-bit module that were not edited keep their fp32 master value.
            master = shard.local
            rows = shard.get_slice(value).to(master.device)
            master.copy_(torch.where(rows == master.to(rows.dtype), master, rows.to(master.dtype)))
        return is_edited

    def _find_edited_shards(self, tensors: dict[str, Tensor]) -> Iterator[tuple[Shard, int]]:
        world, shards = self._engine.world, self._sharded_model.shards
        is_edited = (
            compute_checksum(tensors[shard.name]) != self._checksums[shard.name] for shard in shards
        )
        source_ranks = torch.tensor([world.rank if edited else world.size for edited in is_edited])
        dist.all_reduce(source_ranks, dist.ReduceOp.MIN)
        pairs = zip(shards, source_ranks.tolist(), strict=True)
        return ((shard, rank) for shard, rank in pairs if rank < world.size)

    def _check_structure(self) -> None:
        structure = self._get_structure()
        for name in structure | self._structure:
            if structure.get(name) != self._structure.get(name):
                raise InputError(
                    f"{name} was added, removed, replaced or resized inside start; "
                    "change the model's structure before start"
                )
        if unfrozen_names := self._list_trainable_names() - self._initial_trainable_names:
            raise InputError(
                f"{min(unfrozen_names)} was frozen when the run started, so it has no optimizer "
                "state; leave it trainable before start, and call requires_grad_(False) inside "
                "the with block"
            )

    def _hash_unsaved_buffers(self, model: nn.Module) -> dict[str, int]:
        return {
            name: compute_checksum(buffer)
            for name, buffer in model.named_buffers()
            if name not in self._sharded_model.parameter_shapes
        }

    def _copy_unsaved_state(self, from_original: bool) -> None:
        """Copy the attributes, module hooks and non-persistent buffers that have changed."""
        source_index, target_index = (0, 1) if from_original else (1, 0)
        source, target = (self._models[index] for index in (source_index, target_index))
        devices = next(self._original.parameters()).device, self._engine.world.device
        for table in self._tables:
            table.copy_changes(from_original, devices[target_index])
        for name, checksum in self._hash_unsaved_buffers(source).items():
            if checksum != self._buffer_checksums[source_index].get(name):
                value = source.get_buffer(name).to(devices[target_index], copy=True)
                path, _, attribute = name.rpartition(".")
                target.get_submodule(path).register_buffer(attribute, value, persistent=False)
                self._buffer_checksums[source_index][name] = checksum
                self._buffer_checksums[target_index][name] = compute_checksum(value)
