"""What checkpoints keep of the source beyond the training state, so that an export loses nothing.

These are the tensors that training does not use, and the unrounded values of frozen weights. Both
are constant. Each rank holds the part that it writes, in a file that the system pages in for saves.
"""

import dataclasses
import json
import logging
import math
import sys
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import torch
from torch import Tensor

from shardwright.architectures.source import CONFIG_FILE
from shardwright.checkpoint import full_model, state, tensor_io, unused
from shardwright.checkpoint.headers import StoredTensor, read_headers
from shardwright.checkpoint.hub_import import SourceWeights
from shardwright.checkpoint.manifest import WEIGHTS_SLOT, Manifest, get_shard_file_name
from shardwright.checkpoint.snapshots import is_snapshot
from shardwright.job.preparation import Job
from shardwright.parallel.shard import Shard
from shardwright.runtime.mmap_storage import MmapStorage
from shardwright.training.restore import FoundState

log = logging.getLogger(__name__)


@dataclasses.dataclass
class _TensorOrigin:
    """Where a run's constant tensors come from: a model's files, or a checkpoint."""

    frozen_dtypes: Mapping[str, torch.dtype]
    unused_tensors: Mapping[str, StoredTensor]
    load_frozen: Callable[[Sequence[Shard]], None]
    load_unused: Callable[[Sequence[Shard]], None]


def add_source_tensors(
    saved_state: state.TrainingState, job: Job, found: FoundState
) -> state.TrainingState:
    """Return `saved_state` with the constant tensors added. All ranks must call it."""
    if not job.settings.saves or not (found or job.weight_files):
        return saved_state
    origin = _open_checkpoint(saved_state, *found) if found else _open_source(saved_state, job)
    world = saved_state.model.mesh.world
    slots = dict(saved_state.slots)
    rounded_shards = [
        shard
        for shard, tensor in slots.get(WEIGHTS_SLOT, {}).items()
        if origin.frozen_dtypes.get(shard.name, tensor.dtype) != tensor.dtype
        and state.is_shard_writer(WEIGHTS_SLOT, shard)
    ]
    layouts = [(shard.local.shape, origin.frozen_dtypes[shard.name]) for shard in rounded_shards]
    unused_names = sorted(origin.unused_tensors)[world.rank :: world.size]
    for name in unused_names:
        stored = origin.unused_tensors[name]
        layouts.append((torch.Size((*stored.shape, 1)), stored.dtype))
    tensors = _allocate_tensors(
        layouts, Path(job.settings.train.offload_dir or job.settings.run.dir)
    )

    if rounded_shards:
        exact_values = dict(zip(rounded_shards, tensors, strict=False))
        origin.load_frozen(
            [dataclasses.replace(shard, tensor=tensor) for shard, tensor in exact_values.items()]
        )
        slots[WEIGHTS_SLOT] = {**slots[WEIGHTS_SLOT], **exact_values}
    if origin.unused_tensors:
        shards = [
            Shard(name, tensor, tuple(tensor.shape), (0,) * tensor.ndim)
            for name, tensor in zip(unused_names, tensors[len(rounded_shards) :], strict=True)
        ]
        origin.load_unused(shards)
        slots[unused.SOURCE_SLOT] = {shard: shard.local for shard in shards}
        names = unused.summarize_names(origin.unused_tensors)
        log.info(f"Not trained, and exported unchanged: {names}")
    return state.TrainingState(saved_state.model, slots)


def _list_low_precision_weights(saved_state: state.TrainingState) -> list[str]:
    """Return the names of the frozen weights, if they are held in fewer than 32 bits."""
    if saved_state.model.dtype == torch.float32:
        return []
    specs = saved_state.model.description.parameters
    return [name for name, spec in specs.items() if not spec.has_master_copy]


def _open_source(saved_state: state.TrainingState, job: Job) -> _TensorOrigin:
    config = job.model.config

    def load_unused(shards: Sequence[Shard]) -> None:
        for shard in shards:
            file = tensor_io.open_file(unused_tensors[shard.name].path)
            shard.local[..., 0] = file.get_tensor(shard.name)

    if config.is_external:
        model = full_model.build_empty_model(json.loads(job.model.files[CONFIG_FILE]))
        unused_tensors = full_model.find_unused_tensors(model, job.weight_files)
        return _TensorOrigin({}, unused_tensors, lambda _: None, load_unused)
    frozen_names = _list_low_precision_weights(saved_state)
    if not frozen_names and not config.latent:
        return _TensorOrigin({}, {}, lambda _: None, load_unused)
    source = SourceWeights(
        job.weight_files, config, saved_state.model.parameter_shapes, job.model.added_tokens
    )
    unused_tensors = source.prediction_layers
    if unused_tensors and source.has_grown:
        log.warning(
            "The multi-token prediction layer is not exported: its embeddings lack the tokens "
            "of data.add_tokens."
        )
        unused_tensors = {}
    dtypes = {name: source.get_dtype(name) for name in frozen_names if name in source.mappings}
    return _TensorOrigin(dtypes, unused_tensors, source.load_shards, load_unused)


def _open_checkpoint(
    saved_state: state.TrainingState, checkpoint: Path, manifest: Manifest
) -> _TensorOrigin:
    world = saved_state.model.mesh.world
    frozen_names = _list_low_precision_weights(saved_state)
    dtypes: dict[str, torch.dtype] = {}
    unused_tensors: dict[str, StoredTensor] = {}
    if frozen_names or unused.SOURCE_SLOT in manifest.slots:
        # The ranks share the reading of the headers. A snapshot's files may be on other hosts.
        if is_snapshot(checkpoint):
            file_names = [get_shard_file_name(world.rank)]
        else:
            file_names = manifest.shard_files[world.rank :: world.size]
        headers = read_headers(checkpoint / name for name in file_names)
        local_dtypes = {
            name: stored.dtype
            for name in frozen_names
            if (stored := headers.get(f"{WEIGHTS_SLOT}/{name}"))
            and stored.dtype != saved_state.model.dtype
        }
        local_unused = {
            name: (stored.path.name, stored.dtype, stored.shape)
            for name, stored in unused.select_unused(headers).items()
        }
        for rank_dtypes, rank_unused in world.gather_objects((local_dtypes, local_unused)):
            dtypes |= rank_dtypes
            for name, (file_name, dtype, shape) in rank_unused.items():
                unused_tensors[name] = StoredTensor(checkpoint / file_name, dtype, shape)

    def load_frozen(shards: Sequence[Shard]) -> None:
        target_state = state.TrainingState(
            saved_state.model, {WEIGHTS_SLOT: {shard: shard.local for shard in shards}}
        )
        state.load_checkpoint(world, checkpoint, manifest, target_state)

    def load_unused(shards: Sequence[Shard]) -> None:
        for shard in shards:
            shard.local[..., 0] = unused.read_unused(shard.name, unused_tensors[shard.name])

    return _TensorOrigin(dtypes, unused_tensors, load_frozen, load_unused)


def _allocate_tensors(
    layouts: Sequence[tuple[torch.Size, torch.dtype]], directory: Path
) -> list[Tensor]:
    """Return a tensor for each shape and dtype, all in one unnamed file in `directory`."""
    sizes = [math.prod(shape) * dtype.itemsize for shape, dtype in layouts]
    aligned_sizes = [math.ceil(size / 8) * 8 for size in sizes]
    if sum(sizes) and sys.platform == "linux":
        buffer = MmapStorage(directory).allocate_zeros([sum(aligned_sizes)], torch.uint8)
    else:
        buffer = torch.empty(sum(aligned_sizes), dtype=torch.uint8)
    parts = buffer.split(aligned_sizes) if layouts else ()
    return [
        part[:size].view(dtype).view(shape)
        for part, size, (shape, dtype) in zip(parts, sizes, layouts, strict=True)
    ]
