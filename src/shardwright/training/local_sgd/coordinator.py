"""Coordinates local SGD replicas through the job's key-value store, without collectives.

The samples of each step are split into one partition per replica. A work item is the steps of one
round on one partition. Rounds are indexed from 0, starting at this job's first round.
"""

import dataclasses
import json
import statistics

import torch.distributed as dist

from shardwright.parallel.world import CONTROL_TIMEOUT
from shardwright.training.engine import StepResult


class RoundCoordinator:
    """One rank's client of the `store`, which all replicas share."""

    def __init__(self, store: dist.Store, replica_count: int) -> None:
        self._store = store
        self._replica_count = replica_count
        self._sync_count = 0
        self._has_requested_sync = False

    def claim_work(self) -> tuple[int, int]:
        """Claim the first unclaimed work item, and return its round and partition indices."""
        return divmod(self._store.add("claimed", 1) - 1, self._replica_count)

    def request_sync(self) -> None:
        """Request that all replicas synchronize before the first round that none has reached."""
        if not self._has_requested_sync:
            self._store.set(f"sync-requested/{self._sync_count}", "")
        self._has_requested_sync = True

    def should_sync_before(self, round_index: int) -> bool:
        """Return the same answer to all replicas. The first one to ask about a round decides."""
        is_requested = self._store.check([f"sync-requested/{self._sync_count}"])
        decision = self._store.compare_set(f"sync-before/{round_index}", "", str(is_requested))
        return decision == b"True"

    def finish_sync(self) -> None:
        self._sync_count += 1
        self._has_requested_sync = False

    def _list_keys(self, prefix: str, round_index: int) -> list[str]:
        return [f"{prefix}/{round_index}/{partition}" for partition in range(self._replica_count)]

    def report_results(self, round_index: int, partition: int, results: list[StepResult]) -> None:
        """Publish the results of a work item's steps, and mark it as done."""
        content = json.dumps([dataclasses.astuple(result) for result in results])
        self._store.set(self._list_keys("results", round_index)[partition], content)
        self._store.set(self._list_keys("done", round_index)[partition], "")

    def wait_for_round(self, round_index: int) -> None:
        """Block until all work items of the round are done. A negative index does not block."""
        if round_index >= 0:
            self._store.wait(self._list_keys("done", round_index), CONTROL_TIMEOUT)

    def collect_results(self, round_index: int) -> list[StepResult] | None:
        """Remove and return a round's results, merged by step, or None if it is incomplete."""
        keys = self._list_keys("results", round_index)
        if not self._store.check(keys):
            return None
        results_by_partition = [
            [StepResult(*fields) for fields in json.loads(self._store.get(key))] for key in keys
        ]
        for key in keys:
            self._store.delete_key(key)
        return [_merge_results(results) for results in zip(*results_by_partition, strict=True)]


def _merge_results(results: tuple[StepResult, ...]) -> StepResult:
    """Merge the results of one step on all partitions."""
    target_count = sum(result.target_count for result in results)
    return dataclasses.replace(
        results[0],
        loss=sum(result.loss * result.target_count for result in results) / max(target_count, 1),
        grad_norm=statistics.fmean(result.grad_norm for result in results),
        target_count=target_count,
        flops=sum(result.flops for result in results),
        peak_memory=max(result.peak_memory for result in results),
        has_overflowed=any(result.has_overflowed for result in results),
    )
