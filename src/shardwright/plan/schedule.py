"""The order of a pipeline's actions under each of PyTorch's schedules, and its simulated time."""

import collections
import functools
import itertools
from collections.abc import Sequence

# The kinds of action. A backward runs either whole, or as its two halves.
FORWARD, BACKWARD, INPUT_GRADIENT, WEIGHT_GRADIENT = range(4)
PAIRED_FORWARD = -1  # a forward whose output is sent only after the backward that follows it
FORWARD_KINDS = (FORWARD, PAIRED_FORWARD)
Action = tuple[int, int]  # the kind, and the stage's index among those of its rank


def limit_micro_batch_count(schedule: str, rank_count: int, micro_batch_count: int) -> int:
    """Return `micro_batch_count`, capped at a count that fills and drains the pipeline.

    Further micro-batches only extend the steady state.
    """
    if schedule == "gpipe":
        return micro_batch_count
    if schedule == "interleaved":
        return min(micro_batch_count, 2 * _compute_round_size(rank_count, micro_batch_count))
    return min(micro_batch_count, 2 * rank_count + 2)


def _compute_round_size(rank_count: int, micro_batch_count: int) -> int:
    """Return how many micro-batches an interleaved stage runs before its rank switches stages."""
    return micro_batch_count // max(1, micro_batch_count // rank_count)


@functools.lru_cache(maxsize=4096)
def list_actions(
    schedule: str, rank_count: int, virtual_stages: int, micro_batch_count: int, rank: int
) -> list[Action]:
    """Return the actions of `rank` in order. The list is cached, so callers must not modify it."""
    if schedule == "zero-bubble":
        return _list_zero_bubble_actions(rank_count, micro_batch_count, rank)
    if schedule == "dualpipe":
        return _list_dualpipe_actions(rank_count, micro_batch_count, rank)
    later_ranks = rank_count - 1 - rank
    round_size = _compute_round_size(rank_count, micro_batch_count)
    if schedule == "gpipe":
        warmup_count = micro_batch_count
    elif schedule == "1f1b":
        warmup_count = later_ranks
    else:
        warmup_count = (virtual_stages - 1) * round_size + 2 * later_ranks
    forwards = [
        (FORWARD, index // round_size % virtual_stages)
        for index in range(micro_batch_count * virtual_stages)
    ]
    backwards = [(BACKWARD, virtual_stages - 1 - stage) for _, stage in forwards]
    pairs = list(zip(forwards[warmup_count:], backwards, strict=False))
    return [*forwards[:warmup_count], *itertools.chain(*pairs), *backwards[len(pairs) :]]


def _list_zero_bubble_actions(rank_count: int, micro_batch_count: int, rank: int) -> list[Action]:
    later_ranks = rank_count - 1 - rank
    first_cycle = [(FORWARD, 0), (INPUT_GRADIENT, 0), (WEIGHT_GRADIENT, 0)]
    second_cycle = [(FORWARD, 1), (INPUT_GRADIENT, 1), (WEIGHT_GRADIENT, 1)]
    steady_count = max(micro_batch_count, 2 * rank_count - 1) - rank_count
    # Warm-up.
    actions = [(FORWARD, 0)] * (2 * later_ranks + 1)
    actions += [(FORWARD, 1), (FORWARD, 0)] * rank
    actions += second_cycle * (later_ranks + 1)
    # Steady state.
    actions += (first_cycle + second_cycle) * steady_count
    # Cool-down.
    actions += [(INPUT_GRADIENT, 0), (INPUT_GRADIENT, 1)] * rank
    actions += [(INPUT_GRADIENT, 0), (WEIGHT_GRADIENT, 0)] * (later_ranks + 1)
    actions += [(WEIGHT_GRADIENT, 1)] * rank + [(WEIGHT_GRADIENT, 0)] * rank
    # The pattern covers at least `2 * rank_count - 1` micro-batches, so drop any surplus.
    counters = {action: itertools.count() for action in first_cycle + second_cycle}
    return [action for action in actions if next(counters[action]) < micro_batch_count]


def _list_dualpipe_actions(rank_count: int, micro_batch_count: int, rank: int) -> list[Action]:
    later_ranks = rank_count - 1 - rank
    steady_cycle = [(PAIRED_FORWARD, 0), (BACKWARD, 1), (PAIRED_FORWARD, 1), (BACKWARD, 0)]
    # Warm-up.
    actions = [(FORWARD, 0)] * (2 * later_ranks)
    actions += [(FORWARD, 0), (FORWARD, 1)] * (rank + 1)
    actions += [(INPUT_GRADIENT, 1), (WEIGHT_GRADIENT, 1), (FORWARD, 1)] * later_ranks
    # Steady state.
    actions += steady_cycle * (micro_batch_count - rank_count - later_ranks)
    # Cool-down. Its second half defers the weight gradients.
    actions += [(BACKWARD, 1), (PAIRED_FORWARD, 1), (BACKWARD, 0)] * later_ranks
    cooldown_stages = [1, 0] * (rank + 1)
    deferring_stages = cooldown_stages[rank + 1 :]
    actions += [(BACKWARD, stage) for stage in cooldown_stages[: rank + 1]]
    actions += [(INPUT_GRADIENT, stage) for stage in deferring_stages]
    deferred = [(WEIGHT_GRADIENT, stage) for stage in deferring_stages + [0] * later_ranks]
    for action in deferred[:later_ranks]:
        actions += [action, (INPUT_GRADIENT, 0)]
    return actions + deferred[later_ranks:]


@functools.lru_cache(maxsize=4096)
def count_in_flight(
    schedule: str, rank_count: int, micro_batch_count: int, rank: int, stage_sizes: tuple[int, ...]
) -> list[int]:
    """Return the number of micro-batches whose activations each stage of `rank` holds at the peak.

    The peak maximizes the sum of those counts, weighted by `stage_sizes`.
    """
    if schedule == "gpipe":
        return [micro_batch_count]
    micro_batch_count = limit_micro_batch_count(schedule, rank_count, micro_batch_count)
    actions = list_actions(schedule, rank_count, len(stage_sizes), micro_batch_count, rank)
    counts = [0] * len(stage_sizes)
    total_size = 0
    peak_counts: list[int] = []
    peak_size = -1
    for kind, stage in actions:
        if kind != INPUT_GRADIENT:  # The weight gradient still needs the activations.
            change = 1 if kind in FORWARD_KINDS else -1
            counts[stage] += change
            total_size += change * stage_sizes[stage]
        if total_size > peak_size:
            peak_counts, peak_size = counts.copy(), total_size
    return peak_counts


def simulate_pipeline(
    schedule: str,
    micro_batch_count: int,
    stage_ranks: Sequence[int],
    action_seconds: Sequence[Sequence[float]],
    send_seconds: float,
) -> float:
    """Return the time at which the last rank finishes.

    `stage_ranks[stage]` is the rank that runs a stage, and `action_seconds[stage][kind]` is the
    duration of an action. Micro-batches beyond those that fill the pipeline are extrapolated.
    """
    rank_count = max(stage_ranks) + 1
    last_stage = len(stage_ranks) - 1
    simulated_count = limit_micro_batch_count(
        "1f1b" if schedule == "gpipe" else schedule, rank_count, micro_batch_count
    )
    stages_by_rank = [
        [stage for stage, owner in enumerate(stage_ranks) if owner == rank]
        for rank in range(rank_count)
    ]
    virtual_stages = len(stages_by_rank[0])
    # Each list is reversed, so that its last element is the rank's next action.
    pending_actions = [
        list_actions(schedule, rank_count, virtual_stages, simulated_count, rank)[::-1]
        for rank in range(rank_count)
    ]
    # For each stage, the arrival times of the inputs that it has not consumed yet.
    activation_arrivals = [collections.deque[float]() for _ in stage_ranks]
    gradient_arrivals = [collections.deque[float]() for _ in stage_ranks]
    activation_arrivals[0].extend([0.0] * simulated_count)
    clocks = [0.0] * rank_count
    runnable_ranks = {0}
    while runnable_ranks:
        rank = runnable_ranks.pop()
        actions, local_stages, now = pending_actions[rank], stages_by_rank[rank], clocks[rank]
        while actions:
            kind, local_index = actions[-1]
            stage = local_stages[local_index]
            delay = send_seconds
            if kind == PAIRED_FORWARD:
                kind = FORWARD
                _, backward_index = actions[-2]
                delay += action_seconds[local_stages[backward_index]][BACKWARD]
            arrivals = activation_arrivals if kind == FORWARD else gradient_arrivals
            if kind != WEIGHT_GRADIENT:
                if not arrivals[stage]:
                    break
                if (arrival := arrivals[stage].popleft()) > now:
                    now = arrival
            now += action_seconds[stage][kind]
            actions.pop()
            if kind == FORWARD and stage == last_stage:
                gradient_arrivals[stage].append(now)
            elif kind == FORWARD or (kind != WEIGHT_GRADIENT and stage > 0):
                target = stage + 1 if kind == FORWARD else stage - 1
                arrivals[target].append(now if stage_ranks[target] == rank else now + delay)
                runnable_ranks.add(stage_ranks[target])
        clocks[rank] = now
    steady_seconds = max(
        sum(action_seconds[stage][FORWARD] + action_seconds[stage][BACKWARD] for stage in stages)
        for stages in stages_by_rank
    )
    return max(clocks) + (micro_batch_count - simulated_count) * steady_seconds
