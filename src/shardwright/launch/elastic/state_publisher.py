"""A thread in each supervised rank that publishes whether the rank computes or waits for peers."""

import contextlib
import threading
from collections.abc import Iterator

import torch.distributed as dist

from shardwright.parallel.world import World
from shardwright.runtime import torch_compat
from shardwright.runtime.control_channel import ControlChannel, WorkerPhase, WorkerState

_SAMPLE_INTERVAL_SECONDS = 0.5


@contextlib.contextmanager
def publish_worker_state(channel: ControlChannel, world: World) -> Iterator[None]:
    """Keep this rank's state in `channel` current, and set it to exiting when the context ends."""
    stop_event = threading.Event()
    thread = threading.Thread(
        target=_publish_until_stopped,
        args=(channel, world, stop_event),
        name="state-publisher",
        daemon=True,
    )
    thread.start()
    try:
        yield
    finally:
        stop_event.set()
        thread.join()
        channel.write_state(world.rank, _sample_state(world, WorkerPhase.EXITING))


def _publish_until_stopped(
    channel: ControlChannel, world: World, stop_event: threading.Event
) -> None:
    """While the sequence numbers advance, neither the flight recorder nor the disk is accessed."""
    previous_numbers = None
    was_stalled = False
    while not stop_event.wait(_SAMPLE_INTERVAL_SECONDS):
        state = _sample_state(world, WorkerPhase.COMPUTING)
        is_stalled = state.sequence_numbers == previous_numbers
        if is_stalled:
            if torch_compat.has_pending_communication():
                state.phase = WorkerPhase.WAITING
            channel.write_state(world.rank, state)
        elif was_stalled:
            channel.write_state(world.rank, WorkerState(WorkerPhase.COMPUTING))
        previous_numbers = state.sequence_numbers
        was_stalled = is_stalled


def _sample_state(world: World, phase: WorkerPhase) -> WorkerState:
    state = WorkerState(phase)
    # This copies `world.groups` in one operation, because the main thread may add to it.
    groups = {"default": dist.group.WORLD, **world.groups}
    for key, group in groups.items():
        if group is None or group.size() == 1:
            continue
        if (sequence_number := torch_compat.get_sequence_number(group)) is not None:
            members = dist.get_process_group_ranks(group)
            group_id = f"{key} {min(members)}"  # disjoint groups, such as those of tp, share a key
            state.sequence_numbers[group_id] = sequence_number
            state.group_members[group_id] = members
    return state
