"""Identification of the hung rank from the states that the ranks of a host have published."""

import time
from collections.abc import Mapping, Sequence

from shardwright.runtime.control_channel import WorkerPhase, WorkerState

# A waiting rank releases the GIL, so it keeps publishing. One that stops is no longer waiting.
_MAX_STATE_AGE_SECONDS = 10


def find_hung_ranks(
    states: Mapping[int, WorkerState], running_ranks: Sequence[int], world_size: int
) -> list[int]:
    """Return those of `running_ranks` that the others may be waiting for.

    `states` covers all ranks of this host, including those that have exited. The result is empty
    if all running ranks wait or exit, and no evidence points to one of them.
    """
    active_ranks = [rank for rank in running_ranks if states[rank].phase != WorkerPhase.EXITING]
    lagging_ranks = _find_lagging_ranks(states)
    computing_ranks = [rank for rank in active_ranks if not _is_waiting(states[rank])]
    if computing_ranks:
        return [rank for rank in computing_ranks if rank in lagging_ranks] or computing_ranks
    if len(states) < world_size:
        return []  # they may all wait, directly or not, for a rank of another host
    # A rank that hangs in computation that overlaps a transfer also appears to be waiting.
    if len(active_ranks) == 1:
        return active_ranks
    return [rank for rank in active_ranks if rank in lagging_ranks]


def _is_waiting(state: WorkerState) -> bool:
    age_seconds = time.monotonic() - state.timestamp
    return state.phase == WorkerPhase.WAITING and age_seconds < _MAX_STATE_AGE_SECONDS


def _find_lagging_ranks(states: Mapping[int, WorkerState]) -> set[int]:
    """Return the ranks that are behind in a process group, and are not ahead in another.

    A group counts only if all members but one have the same, higher sequence number. Other
    differences are normal: the inner stages of a pipeline issue more operations than the outer.
    """
    groups = {}
    for state in states.values():
        groups.update(state.group_members)
    behind_ranks, ahead_ranks = set(), set()
    for group_id, members in groups.items():
        numbers = {
            rank: states[rank].sequence_numbers[group_id]
            for rank in members
            if rank in states and group_id in states[rank].sequence_numbers
        }
        if len(numbers) < len(members):
            continue
        highest_number = max(numbers.values())
        lower_ranks = {rank for rank in members if numbers[rank] < highest_number}
        if len(lower_ranks) == 1:
            behind_ranks |= lower_ranks
            ahead_ranks |= set(members) - lower_ranks
    return behind_ranks - ahead_ranks
