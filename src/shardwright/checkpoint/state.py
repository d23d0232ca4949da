"""Saving and loading the training state. Each rank handles its own slices, and rank 0 commits."""

import zlib
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor

from shardwright import files
from shardwright.architectures.weight_names import ADDED_ROWS_SUFFIX, ROUTER_BIAS
from shardwright.checkpoint import tensor_io
from shardwright.checkpoint.manifest import (
    WEIGHTS_SLOT,
    FileChecksum,
    Identity,
    Manifest,
    Progress,
    get_shard_file_name,
)
from shardwright.checkpoint.storage import (
    CheckpointStorage,
    find_newest_readable,
    report_damaged_checkpoint,
)
from shardwright.checkpoint.tensor_io import TensorSlice
from shardwright.errors import InputError, RunError, TransientError
from shardwright.parallel.shard import Shard
from shardwright.parallel.sharded_model import ShardedModel
from shardwright.parallel.world import World
from shardwright.settings.schema import Settings


class TrainingState(NamedTuple):
    """One rank's part of the weights and optimizer state."""

    model: ShardedModel
    slots: Mapping[str, Mapping[Shard, Tensor]]  # each tensor has the shape of its `Shard.local`

    def select_slices(self, predicate: Callable[[str, Shard], bool]) -> list[TensorSlice]:
        """Return the non-empty tensors for which `predicate(slot, shard)` is true."""
        return [
            TensorSlice(f"{slot}/{shard.name}", tensor, shard.offset)
            for slot, tensors in self.slots.items()
            for shard, tensor in tensors.items()
            if tensor.numel() and predicate(slot, shard)
        ]

    def build_manifest(
        self, settings: Settings, progress: Progress, identity: Identity
    ) -> Manifest:
        """Return a manifest whose `files` is still empty."""
        return Manifest(
            progress=progress.model_copy(),
            settings=settings.in_force(),
            identity=identity.model_copy(deep=True),
            slots=list(self.slots),
            shapes=self.model.parameter_shapes,
            frozen=self.model.frozen_names,
            files={},
        )


def is_shard_writer(_slot: str, shard: Shard) -> bool:
    """Return whether this rank writes `shard`. A hash spreads the writes over the replicas."""
    return zlib.crc32(shard.name.encode()) % shard.replica_count == shard.replica_index


def save_checkpoint(
    world: World,
    storage: CheckpointStorage,
    manifest: Manifest,
    write_shard_file: Callable[[Path], FileChecksum],
    model_files: Mapping[str, bytes],
) -> Path:
    """Write a checkpoint, commit it once it is complete, and prune old ones. This is collective.

    Returns the checkpoint's directory. An error on any rank is raised on all as a RunError.
    """
    step = manifest.progress.step
    partial_directory = storage.get_partial_directory(step)

    def run_on_all_ranks(function: Callable[[], Any]) -> list[Any]:
        try:
            local_result = function()
        except RunError as error:
            local_result = error
        except Exception as error:  # each storage library has its own exception types
            local_result = TransientError(f"cannot write {partial_directory}: {error}")
        results = world.gather_objects(local_result)
        errors = [result for result in results if isinstance(result, RunError)]
        if errors:
            world.run_on_rank_zero(lambda: storage.abort_save(step))  # frees space on a full disk
            raise errors[0]
        return results

    def write_local_file() -> tuple[str, FileChecksum, list[str]]:
        file_name = get_shard_file_name(world.rank)
        files.make_directory(partial_directory)
        return file_name, write_shard_file(partial_directory / file_name), manifest.slots

    reports = run_on_all_ranks(write_local_file)
    checksums = {file_name: checksum for file_name, checksum, _ in reports}
    # Local SGD replicas have different slots.
    slots = list(dict.fromkeys(slot for _, _, rank_slots in reports for slot in rank_slots))

    def commit_on_rank_zero() -> None:
        if world.rank != 0:
            return
        missing_names = checksums.keys() - {path.name for path in partial_directory.iterdir()}
        if missing_names:
            raise RunError(
                f"rank 0 cannot see {partial_directory / min(missing_names)}: all hosts must "
                "share run.dir, or else checkpoint.url"
            )
        for file_name, content in model_files.items():
            files.make_directory((partial_directory / file_name).parent)
            files.write_atomically(partial_directory / file_name, content)
            checksums[file_name] = FileChecksum.from_content(content)
        storage.commit_checkpoint(manifest.model_copy(update={"files": checksums, "slots": slots}))

    run_on_all_ranks(commit_on_rank_zero)
    return storage.get_directory(step)


def find_newest_valid(directories: list[Path], world: World | None = None) -> tuple[Path, Manifest]:
    """Return the first of `directories` whose files all match their checksums, and its manifest.

    With `world` this is collective. Rank 0 selects the candidates, because other ranks may list
    different directories, and all ranks share the verification of the files.
    """
    parent = directories[0].parent
    remaining_names = [directory.name for directory in directories]

    def select_candidates() -> tuple[list[str], Manifest]:
        readable, manifest = find_newest_readable([parent / name for name in remaining_names])
        return [directory.name for directory in readable], manifest

    while True:
        if world:
            names, manifest = world.run_on_rank_zero(select_candidates)
            local_files = manifest.shard_files[world.rank :: world.size]
            problems = world.gather_objects(manifest.find_damage(parent / names[0], local_files))
        else:
            names, manifest = select_candidates()
            problems = [manifest.find_damage(parent / names[0], manifest.shard_files)]
        problem = next(filter(None, problems), None)
        if problem is None:
            return parent / names[0], manifest
        remaining_names = names[1:]
        report_damaged_checkpoint(problem, [parent / name for name in remaining_names])


def load_checkpoint(
    world: World, checkpoint: Path, manifest: Manifest, state: TrainingState
) -> None:
    """Fill the tensors of `state` from `checkpoint`, which may have been saved with any layout."""
    for name, shape in manifest.shapes.items():
        if state.model.parameter_shapes.get(name) != shape and not name.endswith(ROUTER_BIAS):
            raise InputError(
                f"{checkpoint} has the trained parameter {name} of shape {list(shape)}, which "
                "does not exist with these lora or model.freeze settings; export the checkpoint, "
                "and start from the export"
            )

    # Parameters that a branch adds, and the optimizer state of those that it unfreezes, keep their
    # initial values.
    frozen_names = set(manifest.frozen)

    def is_saved(slot: str, shard: Shard) -> bool:
        return shard.name in manifest.shapes and (
            slot == WEIGHTS_SLOT or shard.name not in frozen_names
        )

    slices = state.select_slices(is_saved)
    for shard in state.slots.get(WEIGHTS_SLOT, ()):
        if shard.name.endswith(ADDED_ROWS_SUFFIX) and shard.name not in manifest.shapes:
            # The saved run trained these rows as part of the embedding.
            embedding_name = f"{WEIGHTS_SLOT}/{shard.name.removesuffix(ADDED_ROWS_SUFFIX)}.weight"
            token_ids = list(manifest.identity.added)[shard.offset[0] :]
            slices += [
                TensorSlice(embedding_name, row[None], (token_id, 0))
                for row, token_id in zip(shard.local, token_ids, strict=False)
            ]

    # Start near the file that holds this rank's slices, so that a large job opens few files.
    file_names = manifest.shard_files
    first_index = world.rank * len(file_names) // world.size
    paths = [checkpoint / name for name in file_names[first_index:] + file_names[:first_index]]
    tensor_io.read_slices(paths, slices, checkpoint)
