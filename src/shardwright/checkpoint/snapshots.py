"""Snapshots of a rank's training state in host memory, for fast recovery after a restart.

Writes alternate between two slots, so that one is always complete. A slot is a directory with the
layout of a checkpoint, except that each rank writes its own manifest.
"""

import contextlib
from collections.abc import Sequence
from pathlib import Path

from shardwright.checkpoint import tensor_io
from shardwright.checkpoint.manifest import (
    DamagedCheckpointError,
    FileChecksum,
    Manifest,
    get_shard_file_name,
)
from shardwright.checkpoint.tensor_io import TensorSlice
from shardwright.parallel.world import World

SLOT_COUNT = 2
_SLOT_PREFIX = "snapshot-"


def is_snapshot(directory: Path) -> bool:
    return directory.name.startswith(_SLOT_PREFIX)


class SnapshotStore:
    """One rank's snapshots. `find_newest` and `resume_from_step` are collective."""

    def __init__(self, memory_directory: Path, world: World, is_shared: bool) -> None:
        """`is_shared` is true if all ranks of a host have the same `memory_directory`."""
        self.world = world
        self.is_shared_by_all_ranks = is_shared and world.ranks_per_host == world.size
        self._manifest_name = f"rank-{world.rank:05}.json"
        # The first slot is the next one to be written.
        self._slots = [memory_directory / f"{_SLOT_PREFIX}{index}" for index in range(SLOT_COUNT)]

    def _read_local_manifests(self) -> dict[Path, Manifest]:
        """Return this rank's valid manifests for the current world size, by slot."""
        manifests = {}
        for slot in self._slots:
            with contextlib.suppress(DamagedCheckpointError):
                manifest = Manifest.read(slot, self._manifest_name)
                if manifest.settings["parallel.ranks"] == self.world.size:
                    manifests[slot] = manifest
        return manifests

    def find_newest(self, min_step: int, max_step: int) -> tuple[Path, Manifest] | None:
        """Return the newest snapshot from `min_step` to `max_step` that is valid on every rank."""
        local_snapshots = {
            manifest.progress.step: (slot, manifest)
            for slot, manifest in self._read_local_manifests().items()
        }
        local_summary = {
            step: (slot.name, manifest.progress)
            for step, (slot, manifest) in local_snapshots.items()
        }
        summaries = self.world.gather_objects(local_summary)
        for step in sorted(summaries[0], reverse=True):
            ranks_agree = all(summary.get(step) == summaries[0][step] for summary in summaries)
            if not (ranks_agree and min_step <= step <= max_step):
                continue
            slot, manifest = local_snapshots[step]
            is_damaged = manifest.find_damage(slot, manifest.files) is not None
            files_by_rank = self.world.gather_objects({} if is_damaged else manifest.files)
            if not all(files_by_rank):
                continue
            if self.is_shared_by_all_ranks:
                manifest.files = {
                    name: checksum
                    for checksums in files_by_rank
                    for name, checksum in checksums.items()
                }
            return slot, manifest
        return None

    def resume_from_step(self, step: int) -> None:
        """Invalidate the snapshots of other steps. All ranks then write the same slot next."""
        kept_slots = [
            slot
            for slot, manifest in self._read_local_manifests().items()
            if manifest.progress.step == step
        ]
        if not all(self.world.gather_objects(bool(kept_slots))):
            kept_slots = []
        for slot in self._slots:
            if slot not in kept_slots:
                (slot / self._manifest_name).unlink(missing_ok=True)
        self._slots.sort(key=lambda slot: slot in kept_slots)

        # Ranks are renumbered when a host joins or leaves. Remove the files of former ranks.
        first_rank = self.world.rank - self.world.rank % self.world.ranks_per_host
        host_ranks = range(first_rank, first_rank + self.world.ranks_per_host)
        for slot in self._slots:
            for path in slot.glob("*-*.*"):
                if int(path.stem.rpartition("-")[2]) not in host_ranks:
                    path.unlink(missing_ok=True)

    def write_snapshot(
        self,
        manifest: Manifest,
        written_slices: Sequence[TensorSlice],
        replica_slices: Sequence[TensorSlice],
    ) -> tuple[Path, FileChecksum]:
        """Write a snapshot, and return the file of `written_slices` with its checksum.

        That file is identical to this rank's checkpoint file. `replica_slices` are those that this
        rank also holds, but that another rank writes to a checkpoint.
        """
        slot = self._slots[0]
        self._slots.reverse()
        slot.mkdir(exist_ok=True)
        (slot / self._manifest_name).unlink(missing_ok=True)
        file_name = get_shard_file_name(self.world.rank)
        checksums = {file_name: tensor_io.write_slices(slot / file_name, written_slices)}
        if replica_slices:
            replica_name = f"spare-{file_name}"
            checksums[replica_name] = tensor_io.write_slices(slot / replica_name, replica_slices)
        manifest.model_copy(update={"files": checksums}).write(slot, self._manifest_name)
        return slot / file_name, checksums[file_name]
