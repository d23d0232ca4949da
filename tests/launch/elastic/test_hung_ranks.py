"""Identification of the hung rank from published worker states."""

import json
import time

import pytest
import torch

from shardwright.launch.elastic.hung_ranks import find_hung_ranks
from shardwright.runtime import torch_compat
from shardwright.runtime.control_channel import ControlChannel, WorkerPhase, WorkerState

COMPUTING, WAITING, EXITING = WorkerPhase.COMPUTING, WorkerPhase.WAITING, WorkerPhase.EXITING


def build_states(phases, groups):
    """`groups` has a dict for each process group, from member rank to sequence number."""
    states = {rank: WorkerState(phase) for rank, phase in enumerate(phases)}
    for group_index, sequence_numbers in enumerate(groups):
        for rank, number in sequence_numbers.items():
            states[rank].sequence_numbers[str(group_index)] = number
            states[rank].group_members[str(group_index)] = list(sequence_numbers)
    return states


# Ranks 0 and 3 wait for rank 1, and rank 2 waits for rank 0.
TRANSITIVE_WAIT = [{0: 8, 1: 7}, {2: 8, 3: 8}, {0: 3, 2: 4}, {1: 3, 3: 4}]
PIPELINE = [{0: 10, 1: 20, 2: 20, 3: 11}]


@pytest.mark.parametrize(
    ("phases", "groups", "world_size", "expected_ranks"),
    [
        pytest.param([WAITING, COMPUTING], [], 2, [1], id="computing"),
        pytest.param([EXITING, COMPUTING, WAITING], [], 3, [1], id="exiting-peer"),
        pytest.param([EXITING, EXITING], [], 2, [], id="all-exiting"),
        pytest.param([COMPUTING, COMPUTING], [{0: 5, 1: 5}], 2, [0, 1], id="ambiguous"),
        pytest.param([COMPUTING, COMPUTING], [{0: 6, 1: 5}], 2, [1], id="lagging"),
        pytest.param([WAITING, WAITING], [{0: 5, 1: 5}], 2, [], id="deadlock"),
        pytest.param([WAITING] * 4, TRANSITIVE_WAIT, 4, [1], id="overlapped-transfer"),
        pytest.param([EXITING, WAITING], [], 2, [1], id="peers-timed-out"),
        pytest.param([WAITING, WAITING, COMPUTING, WAITING], PIPELINE, 4, [2], id="pipeline"),
        pytest.param([WAITING] * 4, PIPELINE, 4, [], id="pipeline-counts-differ"),
        pytest.param([WAITING, WAITING], [{0: 6, 1: 5}], 4, [], id="waiting-for-another-host"),
        pytest.param([COMPUTING], [], 2, [0], id="only-rank-of-host"),
    ],
)
def test_find_hung_ranks(phases, groups, world_size, expected_ranks):
    states = build_states(phases, groups)
    assert find_hung_ranks(states, list(states), world_size) == expected_ranks


def test_a_rank_that_stops_publishing_is_not_waiting():
    states = {0: WorkerState(WAITING), 1: WorkerState(WAITING, timestamp=time.monotonic() - 60)}
    assert find_hung_ranks(states, [0, 1], 2) == [1]


def test_a_state_lasts_for_one_attempt(tmp_path):
    channel = ControlChannel(tmp_path)
    state = WorkerState(WAITING, {"default 0": 3}, {"default 0": [0, 1]})
    channel.write_state(1, state)
    assert channel.read_state(1) == state
    channel.clear_attempt_files()
    assert channel.read_state(1).phase == COMPUTING


@pytest.mark.skipif(torch_compat.IS_TORCH_2_11, reason="torch 2.11 has no recorder per backend")
@pytest.mark.parametrize("nccl_backend", ["nccl2", "nccl-lazy"])
@pytest.mark.parametrize("is_retired", [False, True])
def test_an_unfinished_nccl_operation_is_pending(monkeypatch, nccl_backend, is_retired):
    dump_trace = torch._C._distributed_c10d._dump_fr_trace_json

    def dump_with_entry(include_collectives, only_active, backend="gloo"):
        trace = json.loads(dump_trace(include_collectives, only_active, backend))
        entry = {"retired": is_retired, "profiling_name": f"{backend}:all_reduce"}
        return json.dumps(trace | {"entries": [entry] if backend == nccl_backend else []})

    monkeypatch.setattr(torch._C._distributed_c10d, "_dump_fr_trace_json", dump_with_entry)
    assert torch_compat.has_pending_communication() != is_retired
