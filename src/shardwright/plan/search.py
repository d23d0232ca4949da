"""The search for the fastest layouts that fit, over the keys that the user left unset.

It is a best-first branch and bound. Keys are decided in order: degrees, sharding, recompute and
micro-batch size, schedule. The search always expands the partial layout with the lowest bound on
its step time, so it estimates only a few of the combinations.
"""

import heapq
import itertools
import math
import operator
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from shardwright.errors import InputError
from shardwright.layout.flops import count_sequence_flops
from shardwright.layout.rules import (
    DEGREES,
    IMPLIED_DEGREES,
    V_SCHEDULES,
    compute_dp_degree,
    is_valid_layout,
    replace_unchecked,
)
from shardwright.plan.estimate import Estimate, Estimator
from shardwright.settings.schema import Settings

_MAX_MICRO_BATCH_TOKENS = {"cpu": 2048, "cuda": 65536}  # Larger micro-batches are no faster.
_MIN_TOKENS_PER_CP_RANK = {"cpu": 128, "cuda": 1024}
_VIRTUAL_STAGE_COUNTS = (2, 3, 4, 6, 8)
_EVALUATION_BUDGET = 3000  # in the unit of `Estimator.evaluation_count`
# Other schedules can need less memory than 1F1B, by about this factor at most, because they
# distribute the embedding and the head better.
_SCHEDULE_MEMORY_MARGIN = 1.1

_get_step_seconds = operator.attrgetter("step_seconds")


class LayoutSearch:
    """The layouts that `requested` leaves open. A key that it sets is never changed."""

    def __init__(self, requested: Settings, estimator: Estimator) -> None:
        if requested.train.offload == "disk":  # Such a job has no memory for unsharded weights.
            requested = requested.fill({"parallel.zero": 3})
        self.requested = requested
        self.explicit_values = requested.given()
        self.estimator = estimator
        self.config = estimator.config
        self.cluster = estimator.cluster
        parallel = requested.parallel
        if parallel.tp_overlap == "both":
            tp_group = self.cluster.network.locate_group(parallel, parallel.tp)
            if tp_group.ranks_per_host < parallel.tp:
                raise InputError("parallel.tp_overlap = both needs tp within a host; use backward")

    def find_layouts(self, count: int) -> list[Estimate]:
        """Return up to `count` layouts, fastest first. They offload only if nothing else fits.

        If no layout fits at all, return the one with the smallest excess of memory.
        """
        if self.cluster.device_type == "cuda":
            targets = ["none", "cpu", "disk"]
        else:
            targets = ["none", "disk"] if sys.platform == "linux" else ["none"]
        targets = self._list_options("train.offload", targets)
        for offload, cross_host_tp in itertools.product(targets, (False, True)):
            if estimates := self.find_fastest(self.list_degrees(cross_host_tp), offload, count):
                return estimates
        estimates = [
            self.estimate_min_memory(degrees, offload)
            for degrees in self.list_degrees(cross_host_tp=True)
            for offload in targets
        ]
        nearest = min(estimates, key=lambda estimate: estimate.excess_bytes)
        return [self.estimator.estimate_layout(nearest.settings)]

    def find_simplest(self, count: int) -> list[Estimate]:
        """Return up to `count` layouts with the lowest degrees and only the requested offload."""
        return self.find_fastest(self.list_degrees()[:1], self.requested.train.offload, count)

    def find_fastest(self, candidates: list[Settings], offload: str, count: int) -> list[Estimate]:
        """Return up to `count` layouts that fit, fastest first, with the degrees of `candidates`.

        Of layouts that differ only in minor keys, only the fastest is returned.
        """
        search = _BranchAndBound(self)
        for degrees in candidates:
            search.add_root(*self.build_initial_layout(degrees, offload))
        return search.find_best(count)

    def can_fit(self) -> bool:
        """Return whether any layout fits with only the requested offload."""
        return any(
            self.estimate_min_memory(degrees, self.requested.train.offload).fits
            for degrees in self.list_degrees(cross_host_tp=True)
        )

    def compute_min_step_seconds(self) -> float:
        """Return the time of a step that runs entirely at the highest matmul throughput."""
        requested = self.requested
        sequence_flops = count_sequence_flops(self.config, requested.data.seq_len)
        step_flops = requested.train.global_batch * sequence_flops
        return step_flops / (self.cluster.fp8_matmul_flops * requested.parallel.ranks)

    def estimate_min_memory(self, degrees: Settings, offload: str) -> Estimate:
        """Return the layout with approximately the lowest memory for `degrees`."""
        _, settings = self.build_initial_layout(degrees, offload)
        *_, most_sharded = self.iterate_shardings(settings)
        return self.estimate_smallest_micro_batch(most_sharded, self.list_recompute_modes()[-1])

    def estimate_smallest_micro_batch(self, settings: Settings, recompute: str) -> Estimate:
        micro_batch = self.list_micro_batch_sizes(settings)[-1]
        settings = replace_unchecked(
            settings, "train", micro_batch=micro_batch, recompute=recompute
        )
        return self.estimator.estimate_layout(settings, simulated=False)

    def build_initial_layout(self, degrees: Settings, offload: str) -> tuple[float, Settings]:
        """Return a lower bound on the step time of `degrees`, and the layout to expand from.

        That layout has the fastest micro-batch and the schedule with the lowest memory.
        """
        train_values = {
            "recompute": self.list_recompute_modes()[0],
            "offload": offload,
            "micro_batch": self.list_micro_batch_sizes(degrees)[0],
        }
        if offload == "disk" and self.cluster.device_type == "cpu":
            # Otherwise the activations would be most of the remaining memory.
            target = self.explicit_values.get("train.offload_activations", "disk")
            train_values["offload_activations"] = target
        settings = replace_unchecked(next(self.iterate_schedules(degrees)), "train", **train_values)
        cp_methods = ["ring", "ulysses"] if settings.parallel.cp > 1 else ["ring"]
        bounded_layouts = []
        for cp_method in self._list_options("parallel.cp_method", cp_methods):
            layout = replace_unchecked(settings, "parallel", cp_method=cp_method)
            if is_valid_layout(layout.parallel, self.config):
                bounded_layouts.append((self.estimator.compute_lower_bound(layout), layout))
        return min(bounded_layouts, key=operator.itemgetter(0))

    def _list_options(self, key: str, defaults: Iterable[Any]) -> list[Any]:
        """Return the user's value of `key` if it is set, or else `defaults`."""
        return [self.explicit_values[key]] if key in self.explicit_values else list(defaults)

    def list_degrees(self, cross_host_tp: bool = False) -> list[Settings]:
        """Return settings for the valid combinations of tp, cp, pp and ep, the lowest first."""
        requested, config, network = self.requested, self.config, self.cluster.network
        max_degrees = {
            "tp": config.head_count if cross_host_tp else min(network.domain_size, 16),
            "cp": requested.data.seq_len // _MIN_TOKENS_PER_CP_RANK[self.cluster.device_type],
            "pp": config.layer_count,
            "ep": config.experts.expert_count if config.experts else 1,
        }
        options = {
            name: self._list_options(
                f"parallel.{name}", _list_divisors(requested.parallel.ranks, max_degrees[name])
            )
            for name in DEGREES
        }
        candidates = []
        for tp, cp, pp in itertools.product(options["tp"], options["cp"], options["pp"]):
            parallel = requested.parallel.model_copy(update={"tp": tp, "cp": cp, "pp": pp})
            valid_eps = [
                ep
                for ep in options["ep"]
                if is_valid_layout(parallel.model_copy(update={"ep": ep}), config)
            ]
            # If experts are split at all, splitting them over the whole host costs no more.
            max_local_ep = max(
                (ep for ep in valid_eps if network.locate_group(parallel, ep).ranks_per_host == ep),
                default=1,
            )
            candidates += [
                replace_unchecked(requested, "parallel", tp=tp, cp=cp, pp=pp, ep=ep)
                for ep in valid_eps
                if ep == 1 or ep >= max_local_ep
            ]
        return self._prefer_effective_keys(candidates)

    def _prefer_effective_keys(self, candidates: list[Settings]) -> list[Settings]:
        """Keep the candidates under which each key that the user set has an effect, if any."""
        for name, degree in IMPLIED_DEGREES.items():
            if self.explicit_values.get(f"parallel.{name}") not in (None, "backward"):
                effective = [
                    settings for settings in candidates if getattr(settings.parallel, degree) > 1
                ]
                candidates = effective or candidates
        if self.explicit_values.get("parallel.zero"):
            effective = [
                settings
                for settings in candidates
                if compute_dp_degree(settings.parallel) * settings.parallel.cp > 1
            ]
            candidates = effective or candidates
        return candidates

    def list_micro_batch_sizes(self, settings: Settings) -> list[int]:
        """Return sizes that split a rank's samples about evenly, the largest first."""
        parallel = settings.parallel
        local_batch = math.ceil(settings.train.global_batch / compute_dp_degree(parallel))
        max_tokens = _MAX_MICRO_BATCH_TOKENS[self.cluster.device_type] * parallel.tp * parallel.cp
        max_size = min(math.ceil(local_batch / parallel.pp), max_tokens // settings.data.seq_len)
        max_size = max(1, max_size)
        sizes = {max_size}
        for exponent in range(max_size.bit_length()):
            sizes |= {2**exponent, 3 * 2**exponent}
        counts = {math.ceil(local_batch / size) for size in sizes if size <= max_size}
        even_sizes = {math.ceil(local_batch / count) for count in counts}
        return self._list_options("train.micro_batch", sorted(even_sizes, reverse=True))

    def list_recompute_modes(self) -> list[str]:
        """Return the modes from the fastest to the one with the lowest memory."""
        if self.requested.train.recompute_share < 1:
            return self._list_options("train.recompute", ("selective", "full"))
        return self._list_options("train.recompute", ("none", "selective", "full"))

    def iterate_schedules(self, settings: Settings) -> Iterator[Settings]:
        """Yield 1F1B first, which holds the fewest micro-batches. GPipe must be requested."""
        if settings.parallel.pp == 1:
            yield settings
            return
        for name in self._list_options("parallel.schedule", ("1f1b", "interleaved", *V_SCHEDULES)):
            if name == "interleaved":
                stage_counts: Iterable[int] = _VIRTUAL_STAGE_COUNTS
            else:
                stage_counts = [2 if name in V_SCHEDULES else 1]
            for count in self._list_options("parallel.virtual_stages", stage_counts):
                layout = replace_unchecked(
                    settings, "parallel", schedule=name, virtual_stages=count
                )
                if is_valid_layout(layout.parallel, self.config):
                    yield layout

    def iterate_shardings(self, settings: Settings) -> Iterator[Settings]:
        """Yield the ZeRO stages and shard group sizes, ending with the lowest memory."""
        parallel = settings.parallel
        max_shard = compute_dp_degree(parallel) * parallel.cp
        # Hybrid sharding spans one host's ranks, or a few times as many, to keep the rings short.
        group = self.cluster.network.locate_group(parallel, max_shard, stride=parallel.tp)
        hybrid_shards = {math.gcd(max_shard, group.ranks_per_host * hosts) for hosts in (1, 8, 64)}
        zero_stages = (1, 2, 3) if parallel.pp == 1 and max_shard > 1 else (1, 3)
        for zero in self._list_options("parallel.zero", zero_stages):
            if zero == 0:
                shards = [1]
            elif zero == 1:
                shards = [max_shard]
            else:
                shards = [*sorted(hybrid_shards - {1, max_shard}), max_shard]
            for shard in self._list_options("parallel.shard", shards):
                yield replace_unchecked(settings, "parallel", zero=zero, shard=shard)


class _BranchAndBound:
    """The state of one best-first search over the options of a `LayoutSearch`.

    A queue entry is a lower bound on the step time, and a call that decides the next key.
    `state_seconds` is a lower bound on the time of data-parallel transfers and the optimizer.
    """

    def __init__(self, options: LayoutSearch) -> None:
        self._options = options
        self._estimator = options.estimator
        self._queue: list[tuple[float, int, Callable[..., None], tuple[Any, ...]]] = []
        self._tie_breaker = itertools.count()
        self._best_by_key: dict[object, Estimate] = {}  # by `_build_similarity_key`
        self._best_seconds: list[float] = []  # their step times, in ascending order

    def add_root(self, bound: float, settings: Settings) -> None:
        self._enqueue_node(bound, self._expand_shardings, settings)

    def find_best(self, count: int) -> list[Estimate]:
        """Expand entries until none can be among the best `count`, or the budget is exhausted.

        After one budget, the search looks only for a better first layout. After two, it stops as
        soon as it has any layout.
        """
        soft_limit = self._estimator.evaluation_count + _EVALUATION_BUDGET
        hard_limit = soft_limit + _EVALUATION_BUDGET
        while self._queue:
            bound, _, expand, arguments = heapq.heappop(self._queue)
            evaluation_count = self._estimator.evaluation_count
            required_count = 1 if evaluation_count > soft_limit else count
            if len(self._best_seconds) >= required_count and (
                self._best_seconds[required_count - 1] <= bound or evaluation_count > hard_limit
            ):
                break
            expand(*arguments)
        return sorted(self._best_by_key.values(), key=_get_step_seconds)[:count]

    def _enqueue_node(self, bound: float, expand: Callable[..., None], *arguments: Any) -> None:
        heapq.heappush(self._queue, (bound, next(self._tie_breaker), expand, arguments))

    def _expand_shardings(self, settings: Settings) -> None:
        modes = self._options.list_recompute_modes()
        for layout in self._options.iterate_shardings(settings):
            seconds = self._estimator.estimate_layout(layout, simulated=False).seconds
            # These parts are lowest with the largest micro-batch, which `layout` has.
            state_seconds = seconds["dp"] + seconds["copies"] + seconds["optimizer"]
            bound = self._estimator.compute_lower_bound(layout) + state_seconds
            self._enqueue_node(bound, self._expand_recompute, layout, state_seconds, modes)

    def _expand_recompute(self, settings: Settings, state_seconds: float, modes: list[str]) -> None:
        """Enqueue the largest micro-batch that may fit under `modes[0]`, and the other modes."""
        smallest = self._options.estimate_smallest_micro_batch(settings, modes[0])
        bytes_per_row = smallest.memory["activations"] / smallest.settings.train.micro_batch
        capacity_bytes = self._estimator.capacity_bytes
        if settings.parallel.pp > 1:
            capacity_bytes *= _SCHEDULE_MEMORY_MARGIN
        available_bytes = capacity_bytes - smallest.peak_memory + smallest.memory["activations"]
        sizes = self._options.list_micro_batch_sizes(settings)
        if sizes[0] * compute_dp_degree(settings.parallel) >= settings.train.global_batch:
            # With a single micro-batch, the gradients reuse the memory of its activations.
            available_bytes += smallest.memory["gradients"]
        sizes = [size for size in sizes if size * bytes_per_row <= available_bytes]
        self._enqueue_micro_batch(smallest.settings, state_seconds, sizes)
        if len(modes) > 1:
            layout = replace_unchecked(settings, "train", recompute=modes[1])
            bound = self._estimator.compute_lower_bound(layout) + state_seconds
            self._enqueue_node(bound, self._expand_recompute, layout, state_seconds, modes[1:])

    def _enqueue_micro_batch(
        self, settings: Settings, state_seconds: float, sizes: list[int]
    ) -> None:
        """Enqueue the first of `sizes`, if any. Its expansion enqueues the next one."""
        if sizes:
            layout = replace_unchecked(settings, "train", micro_batch=sizes[0])
            bound = self._estimator.compute_lower_bound(layout) + state_seconds
            self._enqueue_node(bound, self._expand_schedules, layout, state_seconds, sizes[1:])

    def _expand_schedules(
        self, settings: Settings, state_seconds: float, smaller_sizes: list[int]
    ) -> None:
        self._enqueue_micro_batch(settings, state_seconds, smaller_sizes)
        max_1f1b_bytes = _SCHEDULE_MEMORY_MARGIN * self._estimator.capacity_bytes
        for layout in self._options.iterate_schedules(settings):
            estimate = self._estimator.estimate_layout(layout, simulated=False)
            if estimate.fits:
                bound = estimate.step_seconds
                self._enqueue_node(bound, self._simulate_layout, layout, bound)
            elif layout.parallel.schedule == "1f1b" and estimate.peak_memory > max_1f1b_bytes:
                break

    def _simulate_layout(self, settings: Settings, queued_bound: float) -> None:
        # A similar layout may have been simulated since this one was enqueued, raising its bound.
        bound = self._estimator.estimate_layout(settings, simulated=False).step_seconds
        if bound > queued_bound:
            self._enqueue_node(bound, self._simulate_layout, settings, bound)
            return
        key = _build_similarity_key(settings)
        best = self._best_by_key.get(key)
        if best and best.step_seconds <= bound:
            return
        estimate = self._estimator.estimate_layout(settings)
        if best is None or estimate.step_seconds < best.step_seconds:
            self._best_by_key[key] = estimate
            self._best_seconds = sorted(map(_get_step_seconds, self._best_by_key.values()))


def _list_divisors(number: int, max_divisor: int) -> list[int]:
    """Return the divisors of `number` up to `max_divisor`, and always 1."""
    return [divisor for divisor in range(1, max(max_divisor, 1) + 1) if number % divisor == 0]


def _build_similarity_key(settings: Settings) -> tuple[object, ...]:
    """Return a key that is equal for layouts that differ only in minor keys."""
    parallel = settings.parallel
    variant = parallel.schedule if parallel.pp > 1 else parallel.zero
    return parallel.tp, parallel.cp, parallel.pp, parallel.ep, variant
