"""This rank's part of any model under a layout, and the record of which slices that part has."""

import functools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor, nn

from shardwright.model.spec import Capability, LossFunction, ModelSpec, ModelStage
from shardwright.parallel import collectives, zero
from shardwright.parallel.activation_offload import ActivationOffload
from shardwright.parallel.collectives import Group
from shardwright.parallel.hooks import create_parallel_hooks
from shardwright.parallel.mesh import Mesh
from shardwright.parallel.offload import OffloadTarget
from shardwright.parallel.shard import Shard
from shardwright.runtime import torch_compat
from shardwright.runtime.mmap_storage import MmapStorage
from shardwright.settings.schema import Settings

_Offsets = dict[str, tuple[int, ...]]


class ShardedModel:
    """Builds this rank's stages, shards them and allocates their weights, which are not filled.

    `shards` has every parameter and saved buffer of those stages. Initialization, import,
    checkpoints, the optimizer and `verify` read nothing else about the layout.
    """

    def __init__(
        self,
        spec: ModelSpec,
        settings: Settings,
        mesh: Mesh,
        dtype: torch.dtype,
        compute_loss: LossFunction,
    ) -> None:
        self.description, self.mesh, self.dtype = spec.description, mesh, dtype
        specs = self.description.parameters
        self.parameter_shapes = {name: parameter.shape for name, parameter in specs.items()}
        self.frozen_names = [
            name
            for name, parameter in specs.items()
            if not (parameter.is_trained or parameter.is_buffer)
        ]
        self.hooks = create_parallel_hooks(self.description.config, settings.parallel, mesh)
        self.shards: list[Shard] = []
        # Without a static graph: the parameters that backward has reached on this rank.
        self.used_names: set[str] = set()
        # Replicas that FSDP2 does not reduce, by the group that holds them. None is this rank.
        # The tp group comes first, so that all ranks run their collectives in the same order.
        self._replicated: dict[Group | None, list[Shard]] = {mesh.tp: []}

        train = settings.train
        targets = train.offload, train.offload_activations
        directory = Path(train.offload_dir or settings.run.dir)
        mmap_storage = MmapStorage(directory) if "disk" in targets else None
        self.offload_target, activation_target = (
            OffloadTarget(kind, mesh.world.device, mmap_storage) for kind in targets
        )
        activation_offload = (
            ActivationOffload(activation_target) if activation_target.is_offloading else None
        )

        self.local_stages = [
            spec.build_stage(stage, self.hooks, compute_loss)
            for stage in self.description.stages
            if stage.rank == mesh.pp.rank()
        ]
        self.blocks = [block for stage in self.local_stages for block in stage.blocks]
        for stage in self.local_stages:
            offsets = self._partition_parameters(stage.model)
            spec.apply_transforms(stage)
            if activation_offload:
                for block in stage.blocks:
                    activation_offload.wrap_block(block)
            self._shard_stage(stage, settings.parallel.zero)
            self._record_shards(stage, offsets)

    def has_capability(self, capability: Capability) -> bool:
        return capability in self.description.capabilities

    def _partition_parameters(self, model: nn.Module) -> _Offsets:
        """Replace each partitioned parameter with this rank's slice, and return the offsets."""
        offsets = {}
        for name, parameter in list(model.named_parameters()):
            if (partition := self.description.parameters[name].partition) is None:
                continue
            group, axis = getattr(self.mesh, partition.group), partition.axis
            indices = partition.compute_range(parameter.shape[axis], group.size(), group.rank())
            values = parameter.narrow(axis, indices.start, len(indices)).clone().contiguous()
            _set_tensor(model, name, nn.Parameter(values, parameter.requires_grad))
            offsets[name] = tuple(indices.start if i == axis else 0 for i in range(parameter.ndim))
        return offsets

    def _shard_stage(self, stage: ModelStage, zero_stage: int) -> None:
        model, device = stage.model, self.mesh.world.device
        dtype = (
            self.dtype if self.has_capability(Capability.LOW_PRECISION_WEIGHTS) else torch.float32
        )
        for name, parameter in model.named_parameters():
            if not self.description.parameters[name].has_master_copy:
                parameter.data = parameter.data.to(dtype)
        # Allocation discards the values of buffers, and unties shared ones.
        on_device = {
            buffer: torch.zeros_like(buffer, device=device) if buffer.is_meta else buffer.to(device)
            for buffer in model.buffers()
        }
        buffers = {name: on_device[x] for name, x in model.named_buffers(remove_duplicate=False)}
        fsdp_modules = zero.shard_stage(stage, self.mesh, zero_stage, dtype, self.offload_target)
        if not self.has_capability(Capability.STATIC_GRAPH):
            module_paths = {module: path for path, module in model.named_modules()}
            for module in fsdp_modules:
                torch_compat.register_pre_reduce_hook(
                    module, functools.partial(self._record_use, module_paths)
                )
        elif not self.offload_target.is_offloading:
            for module, sharding in fsdp_modules.items():
                if sharding.mesh.size() == 1:
                    torch_compat.skip_gradient_copies(module)
        self.offload_target.allocate_model(stage.root, stage.blocks)
        if stage.tied_head is not None:
            self.offload_target.offload_tied_gradient(stage.tied_head)
        for name, buffer in buffers.items():
            _set_tensor(model, name, buffer)

    def _record_use(
        self, module_paths: dict[nn.Module, str], module: nn.Module, name: str, weight: Tensor
    ) -> None:
        if weight.grad is None:  # another rank may have used it, and all must reduce it
            weight.grad = torch.zeros_like(weight)
        else:
            self.used_names.add(f"{module_paths[module]}.{name}".lstrip("."))

    def _record_shards(self, stage: ModelStage, offsets: _Offsets) -> None:
        for name, parameter in stage.model.named_parameters():
            if parameter.ndim:
                offset = offsets.get(name, (0,) * parameter.ndim)
                self.shards.append(self._create_shard(stage, name, parameter, offset))
            else:  # FSDP2 does not manage scalars
                shard = Shard(name, parameter, (1,), (0,)).replicate_over(self.mesh.stage)
                self._add_replicated(shard, self.mesh.stage)
                self.shards.append(shard)
        for name, buffer in stage.model.named_buffers():
            if (shape := self.parameter_shapes.get(name)) is not None:
                shard = Shard(name, buffer, shape, (0,) * len(shape))
                self.shards.append(shard.replicate_over(self.mesh.stage))

    def _create_shard(
        self, stage: ModelStage, name: str, parameter: Tensor, partition_offset: tuple[int, ...]
    ) -> Shard:
        spec, all_stages = self.description.parameters[name], self.description.stages
        sharding = self.mesh.experts if spec.expert_count else self.mesh.dense
        first_row = partition_offset[0] + zero.get_first_row(len(parameter), sharding)
        shard = Shard(name, parameter, spec.shape, (first_row, *partition_offset[1:]))
        shard = replace(shard, matrix_count=spec.expert_count or 1, role=spec.role)
        shard = shard.with_replica_group(sharding.replicate)
        if spec.partition is None and self.mesh.tp.size() > 1:
            shard = shard.replicate_over(self.mesh.tp)
            self._add_replicated(shard, self.mesh.tp)
        if spec.is_tied and len(all_stages) > 1:
            shard = shard.add_replicas(2, stage.stage.is_last)
            has_both_ends = all_stages[0].rank == all_stages[-1].rank
            self._add_replicated(shard, None if has_both_ends else self.mesh.pipeline_ends)
        return shard

    def _add_replicated(self, shard: Shard, group: Group | None) -> None:
        if shard.is_trained:
            self._replicated.setdefault(group, []).append(shard)

    def finish_gradients(self) -> None:
        """Collective. Sum the gradients of the replicas that FSDP2 does not reduce."""
        self._sum_replicas(
            self._replicated.items(), lambda shard: shard.local_grad, is_reproducible=True
        )

    def broadcast_replicas(self, shards: Sequence[Shard]) -> None:
        """Collective. Give every replica of these trained `shards` the value of the first."""
        data_parallel: dict[Group | None, list[Shard]] = {}
        for shard in shards:
            if shard.replica_index:
                shard.local.zero_()
            if shard.replica_group:
                data_parallel.setdefault(shard.replica_group, []).append(shard)
        selected = set(shards)
        others = [
            (group, [shard for shard in replicated if shard in selected])
            for group, replicated in self._replicated.items()
        ]
        groups = [*data_parallel.items(), *others]
        self._sum_replicas(groups, lambda shard: shard.local, is_reproducible=False)

    def _sum_replicas(
        self,
        groups: Iterable[tuple[Group | None, list[Shard]]],
        get_tensor: Callable[[Shard], Tensor],
        is_reproducible: bool,
    ) -> None:
        for group, shards in groups:
            tensors = list(map(get_tensor, shards))
            if group is not None:
                collectives.all_reduce_tensors(
                    tensors, group, self.mesh.world.device, is_reproducible
                )
            elif tensors:  # both ends of the pipeline are on this rank
                tensors[1].copy_(tensors[0].add_(tensors[1]))


def _set_tensor(model: nn.Module, name: str, tensor: Tensor) -> None:
    module_path, _, attribute = name.rpartition(".")
    setattr(model.get_submodule(module_path), attribute, tensor)
