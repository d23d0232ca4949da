"""A weighted mixture of sample streams, which is also a pure function of the sample position.

Sources are interleaved as evenly as their weights allow. Any range of positions therefore has each
source's proportion to within a few samples, and each source is read in its own order without gaps.

A position counts the samples that a run trains on. A draw index also counts the skipped samples.
"""

import bisect
import itertools
import math
from collections.abc import Sequence
from fractions import Fraction

import numpy as np

from shardwright.data.packing import SampleStream


def apply_skips(position: int, skips: dict[int, int]) -> int:
    """Return the draw index of `position`.

    `skips` maps a position to the number of samples that are skipped immediately before it.
    """
    return position + sum(count for start, count in skips.items() if start <= position)


class _WeightedRoundRobin:
    """Assigns each draw to a source, in exact integer arithmetic.

    The range of sources is bisected recursively, and each half gets draws in proportion to its
    total weight.
    """

    def __init__(self, weights: Sequence[float]) -> None:
        fractions = [Fraction(str(weight)) for weight in weights]
        denominator = math.lcm(*(fraction.denominator for fraction in fractions))
        integer_weights = (int(fraction * denominator) for fraction in fractions)
        self._cumulative_weights = [0, *itertools.accumulate(integer_weights)]
        self._source_count = len(weights)

    def select_source(self, draw_index: int) -> tuple[int, int]:
        """Return the index of the draw's source, and the number of earlier draws from it."""
        low, high = 0, self._source_count
        while (middle := (low + high) // 2) > low:
            lower_count = self._count_lower_half(draw_index, low, middle, high)
            if self._count_lower_half(draw_index + 1, low, middle, high) > lower_count:
                draw_index = lower_count
                high = middle
            else:
                draw_index -= lower_count
                low = middle
        return low, draw_index

    def count_samples(self, draw_count: int) -> list[int]:
        """Return the number of samples that each source supplies to the first `draw_count`."""
        return self._count_in_range(draw_count, 0, self._source_count)

    def _count_in_range(self, draw_count: int, low: int, high: int) -> list[int]:
        middle = (low + high) // 2
        if middle == low:
            return [draw_count]
        lower_count = self._count_lower_half(draw_count, low, middle, high)
        return [
            *self._count_in_range(lower_count, low, middle),
            *self._count_in_range(draw_count - lower_count, middle, high),
        ]

    def _count_lower_half(self, draw_count: int, low: int, middle: int, high: int) -> int:
        """Of the first `draw_count` draws from sources [low, high), count those below `middle`."""
        lower_weight = self._cumulative_weights[middle] - self._cumulative_weights[low]
        total_weight = self._cumulative_weights[high] - self._cumulative_weights[low]
        if not total_weight:
            return 0
        return (draw_count * lower_weight + total_weight // 2) // total_weight


class MixedStream(SampleStream):
    """Interleaves `sources` by weight.

    `weights_by_position` maps the first position of each phase, starting with 0, to the sources'
    weights in that phase. Without it, sources are weighted by size, so that an epoch has each
    sample once. `skips` is described at `apply_skips`.
    """

    def __init__(
        self,
        sources: Sequence[SampleStream],
        weights_by_position: dict[int, list[float]] | None = None,
        skips: dict[int, int] | None = None,
    ) -> None:
        self.sources = sources
        self.weights_by_position = weights_by_position
        self.skips = skips or {}
        self.seq_len = sources[0].seq_len
        self.samples_per_epoch = sum(source.samples_per_epoch for source in sources)

        sizes: list[float] = [source.samples_per_epoch for source in sources]
        phases = sorted((weights_by_position or {0: sizes}).items())
        self._schedules = [_WeightedRoundRobin(weights) for _, weights in phases]
        # Draw indices. Samples that are skipped at a phase's first position belong to that phase.
        self._phase_starts = [self._apply_skips(position - 1) + 1 for position, _ in phases]
        self._consumed_before_phase = [[0] * len(sources)]  # [phase][source]
        for phase, phase_end in enumerate(self._phase_starts[1:]):
            self._consumed_before_phase.append(self._count_consumed_in_phase(phase, phase_end))

    def with_seq_len(self, seq_len: int) -> "MixedStream":
        sources = [source.with_seq_len(seq_len) for source in self.sources]
        return MixedStream(sources, self.weights_by_position, self.skips)

    def fill_row(self, position: int, row: np.ndarray) -> int:
        draw_index = self._apply_skips(int(position))
        phase = bisect.bisect_right(self._phase_starts, draw_index) - 1
        index_in_phase = draw_index - self._phase_starts[phase]
        source_index, earlier_count = self._schedules[phase].select_source(index_in_phase)
        source_position = self._consumed_before_phase[phase][source_index] + earlier_count
        return self.sources[source_index].fill_row(source_position, row)

    def count_consumed(self, position: int) -> list[int]:
        """Return the number of samples of each source that are read or skipped up to `position`."""
        draw_index = self._apply_skips(position - 1) + 1
        phase = bisect.bisect_right(self._phase_starts, draw_index) - 1
        return self._count_consumed_in_phase(phase, draw_index)

    def _apply_skips(self, position: int) -> int:
        return apply_skips(position, self.skips)

    def _count_consumed_in_phase(self, phase: int, draw_index: int) -> list[int]:
        """Return each source's total before `draw_index`, which is in `phase` or at its end."""
        counts = self._schedules[phase].count_samples(draw_index - self._phase_starts[phase])
        pairs = zip(self._consumed_before_phase[phase], counts, strict=True)
        return [earlier_count + count for earlier_count, count in pairs]
