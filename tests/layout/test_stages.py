"""The partition of a model into pipeline stages."""

import itertools
import random

from shardwright.layout.stages import partition_costs


def score_partition(costs, boundaries):
    part_costs = [sum(costs[start:stop]) for start, stop in itertools.pairwise(boundaries)]
    return max(part_costs), sum(cost**2 for cost in part_costs)


def test_partition_minimizes_largest_cost_then_sum_of_squares():
    rng = random.Random(0)
    for _ in range(100):
        costs = [0.0, *(float(rng.randint(1, 9)) for _ in range(7))]
        part_count = rng.randint(1, 8)
        expected = min(
            score_partition(costs, [0, *inner_boundaries, 8])
            for inner_boundaries in itertools.combinations(range(1, 8), part_count - 1)
        )
        assert score_partition(costs, partition_costs(costs, part_count)) == expected
