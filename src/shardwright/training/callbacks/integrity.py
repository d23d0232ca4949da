"""Detects silent data corruption, by comparing replicas and by replaying a micro-batch."""

import collections
import zlib

import torch
import torch.distributed as dist
from torch import Tensor

from shardwright.runtime.device import copy_to_device
from shardwright.settings.schema import Settings
from shardwright.training import restore
from shardwright.training.callbacks.base import Callback, Rollback, TrainerState
from shardwright.training.engine import StepResult

_CHECKSUM_MODULUS = 2**40  # leaves enough bits of an int64 for the sum over all ranks


def is_replay_step(settings: Settings, step: int) -> bool:
    """Return whether `step` runs its first micro-batch twice, for the determinism check."""
    interval = settings.recovery.check_every
    return interval > 0 and step % interval == 0


class IntegrityChecker(Callback):
    """Runs both checks every `recovery.check_every` steps, and requests a rollback if one fails.

    Replicas are also compared after a non-finite step, and by the checkpointer before each save.
    """

    def __init__(self, state: TrainerState) -> None:
        super().__init__(state)
        self._world = state.replica_world
        self._group = state.engine.mesh.all_ranks
        slots = restore.collect_state(state.engine, state.optimizer).slots
        self._replicated_tensors = [
            (f"{slot}/{shard.name}", shard, tensor)
            for slot, tensors in slots.items()
            for shard, tensor in tensors.items()
            if shard.replica_count > 1 and tensor.numel()
        ]

    def handle_step_start(self, step: int) -> None:
        self.state.replays_step = is_replay_step(self.state.settings, step)

    def check_step(self, result: StepResult) -> Rollback | None:
        was_replayed = self.state.replays_step
        # Corrupt weights are one cause of a non-finite loss.
        is_unexpectedly_nonfinite = not (result.is_finite or result.has_overflowed)
        if (was_replayed or is_unexpectedly_nonfinite) and (rollback := self.compare_replicas()):
            return rollback
        if was_replayed:
            if rollback := self._compare_replay():
                return rollback
            self.state.progress.replayed = self.state.progress.step
        return None

    def compare_replicas(self) -> Rollback | None:
        """Compare the checksums of all replicated weights and optimizer state across ranks.

        Every saved state has passed this check, so a failure rolls back only to the newest one.
        """
        if not self.state.settings.recovery.check_every or self._group.size() == 1:
            return None
        device = self._world.device
        bit_sums = [_sum_bits(tensor).to(device) for _, _, tensor in self._replicated_tensors]
        checksums = torch.stack(bit_sums).tolist() if bit_sums else []
        # The term of a slice's first replica cancels those of the others if all are equal, so a
        # single all-reduced integer checks every tensor.
        local_sum = sum(
            zlib.crc32(f"{name} {shard.offset} {checksum}".encode())
            * (shard.replica_count - 1 if shard.replica_index == 0 else -1)
            for (name, shard, _), checksum in zip(self._replicated_tensors, checksums, strict=True)
        )
        total = copy_to_device(torch.tensor([local_sum % _CHECKSUM_MODULUS]), device)
        dist.all_reduce(total, group=self._group)
        if int(total) % _CHECKSUM_MODULUS == 0:
            return None
        return Rollback(self.state.progress.step - 1, self._describe_corruption(checksums))

    def _describe_corruption(self, checksums: list[int]) -> str:
        """Name the first tensor whose replicas differ, and the ranks that are in the minority."""
        slice_keys = [(name, shard.offset) for name, shard, _ in self._replicated_tensors]
        local_entries = list(zip(slice_keys, checksums, strict=True))
        # For each slice, the names of the ranks that have each checksum.
        ranks_by_slice: dict[tuple, dict[int, list[str]]] = collections.defaultdict(dict)
        for rank_name, entries in self._world.gather_objects((self.state.rank_name, local_entries)):
            for slice_key, checksum in entries:
                ranks_by_slice[slice_key].setdefault(checksum, []).append(rank_name)
        tensor_name, ranks_by_checksum = next(
            (name, ranks) for (name, _), ranks in ranks_by_slice.items() if len(ranks) > 1
        )
        *minorities, majority = sorted(ranks_by_checksum.values(), key=len)
        minority_ranks = [rank_name for minority in minorities for rank_name in minority]
        if len(majority) == len(minorities[-1]):  # a tie, so any of them may be corrupt
            rank_names = " or ".join(minority_ranks + majority)
        else:
            rank_names = " and ".join(minority_ranks)
        return f"{rank_names} has a corrupt copy of {tensor_name}"

    def _compare_replay(self) -> Rollback | None:
        """Compare the two runs of the replayed micro-batch.

        An error propagates to other ranks, so the ranks that differ first are reported. Any step
        since the last successful replay may be wrong, so the rollback is to that step.
        """
        local_index = self.state.engine.block_monitor.find_first_difference()
        differences = self._world.gather_objects((local_index, self.state.rank_name))
        first_index = min((index for index, _ in differences if index is not None), default=None)
        if first_index is None:
            return None
        rank_names = " or ".join(name for index, name in differences if index == first_index)
        return Rollback(
            self.state.progress.replayed,
            f"{rank_names} failed the determinism check: a replayed micro-batch gave a different "
            "result",
        )


def _sum_bits(tensor: Tensor) -> Tensor:
    """Sum the bits of `tensor` as integers. The sum wraps around, so any bit flip changes it."""
    dtype = {1: torch.int8, 2: torch.int16}.get(tensor.itemsize, torch.int32)
    return tensor.view(dtype).sum(dtype=dtype).long()
