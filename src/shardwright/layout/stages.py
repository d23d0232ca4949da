"""Partitioning a model into pipeline stages of balanced cost."""

import bisect
import functools
import itertools
from collections.abc import Sequence
from dataclasses import dataclass

from shardwright.architectures.model_config import ModelConfig
from shardwright.layout.flops import count_flops_by_segment
from shardwright.layout.rules import V_SCHEDULES
from shardwright.settings.schema import Settings

_BISECTION_STEPS = 40


@dataclass(frozen=True)
class Stage:
    """Consecutive segments of the model that one pipeline rank runs."""

    index: int
    rank: int  # within the pipeline group
    layers: range
    is_first: bool  # The first stage has the embedding.
    is_last: bool  # The last stage has the head.


def split_into_stages(
    config: ModelConfig, settings: Settings, by_layer_count: bool = False
) -> list[Stage]:
    """Return all stages in order, balanced by FLOPs.

    With `by_layer_count`, they are balanced by the number of layers alone, as in other frameworks.
    """
    parallel = settings.parallel
    stage_count = parallel.pp * parallel.virtual_stages if parallel.pp > 1 else 1
    if by_layer_count:
        costs = [0.0, *[1.0] * config.layer_count, 0.0]
    else:
        costs = count_flops_by_segment(config, settings.data.seq_len)
    boundaries = _partition_costs_cached(tuple(costs), stage_count)
    stages = []
    for index, (start, stop) in enumerate(itertools.pairwise(boundaries)):
        if parallel.schedule in V_SCHEDULES and index >= parallel.pp:
            rank = stage_count - 1 - index
        else:
            rank = index % parallel.pp
        # Segment 0 is the embedding, so layer `i` is segment `i + 1`.
        layers = range(max(start - 1, 0), min(stop - 1, config.layer_count))
        is_last = index == stage_count - 1
        stages.append(Stage(index, rank, layers, is_first=index == 0, is_last=is_last))
    return stages


def partition_costs(costs: Sequence[float], part_count: int) -> list[int]:
    """Return the `part_count + 1` boundaries that split `costs` into non-empty contiguous parts.

    The partition minimizes the largest part's cost, and then the sum of the squared costs.
    """
    item_count = len(costs)
    prefix_sums = [0.0, *itertools.accumulate(costs)]

    def partition_greedily(max_cost: float) -> list[int]:
        boundaries = [0]
        for _ in range(part_count):
            limit = prefix_sums[boundaries[-1]] + max_cost
            boundaries.append(bisect.bisect_right(prefix_sums, limit) - 1)
        return boundaries

    # Bisect for the lowest feasible cost of the largest part.
    infeasible_cost, max_cost = 0.0, prefix_sums[-1]
    for _ in range(_BISECTION_STEPS):
        midpoint = (infeasible_cost + max_cost) / 2
        if partition_greedily(midpoint)[-1] == item_count:
            max_cost = midpoint
        else:
            infeasible_cost = midpoint
    max_cost *= 1 + 1e-9

    # Dynamic programming over the parts. For each prefix length, `best` holds the sum of squares
    # and the boundaries of the best partition of that prefix into the parts so far.
    best = {0: (0.0, [0])}
    for part_number, greedy_stop in enumerate(partition_greedily(max_cost)[1:], 1):
        remaining_parts = part_count - part_number
        if remaining_parts:
            min_prefix_cost = prefix_sums[-1] - remaining_parts * max_cost
            min_stop = max(part_number, bisect.bisect_left(prefix_sums, min_prefix_cost))
        else:
            min_stop = item_count
        max_stop = min(greedy_stop, item_count - remaining_parts)
        previous_best = best
        best = {}
        for stop in range(min_stop, max_stop + 1):
            min_start = bisect.bisect_left(prefix_sums, prefix_sums[stop] - max_cost)
            candidates = []
            for start in range(min_start, stop):
                if start in previous_best:
                    square_sum, boundaries = previous_best[start]
                    part_cost = prefix_sums[stop] - prefix_sums[start]
                    candidates.append((square_sum + part_cost**2, boundaries))
            if candidates:
                square_sum, boundaries = min(candidates)
                best[stop] = square_sum, [*boundaries, stop]
    return best[item_count][1]


_partition_costs_cached = functools.lru_cache(maxsize=256)(partition_costs)
