"""The planner's result: ranked layouts, their run time and cost, and the reasons for the order."""

import math
from dataclasses import dataclass, replace
from typing import Any

from shardwright.layout.model_flops import ModelFlops
from shardwright.layout.rules import compute_dp_degree, get_effective_layout
from shardwright.plan.estimate import Estimate, Estimator
from shardwright.plan.machines import GIB
from shardwright.plan.search import LayoutSearch
from shardwright.settings.schema import Settings

_RESTART_SECONDS = 600  # from a failure to the next step
_NETWORK_BOUND_FRACTION = 0.3  # A step is network-bound if transfers exceed this fraction of it.
_TRANSFER_PARTS = ("dp", "tp", "cp", "pp", "ep")
_OVERHEAD_DESCRIPTIONS = {
    "elementwise": "memory-bound work",
    "launch": "launching operators",
    "recompute": "recomputing",
    "jitter": "waiting for the slowest rank",
    "bubble": "the pipeline's bubble",
    "optimizer": "the optimizer",
    "offload": "offload",
    "copies": "copies of weights and gradients",
} | {part: f"{part} transfers" for part in _TRANSFER_PARTS}


@dataclass(frozen=True)
class PlannedLayout:
    """One layout with its predictions. The fields are also those of `plan --json`."""

    settings: dict[str, Any]  # the keys to add to the job's settings to use this layout
    step_seconds: float
    peak_memory_bytes: int  # the maximum over the ranks, as metrics.jsonl counts it
    fits: bool
    seconds: dict[str, float]  # of a step, by part
    memory_bytes: dict[str, int]  # by part; "host" does not count toward the peak
    tokens_per_second: float
    mfu: float
    checkpoint_minutes: float  # the optimal interval between checkpoints
    goodput: float  # the fraction of the time that is not lost to checkpoints and failures
    days: float | None  # including those losses; None if the run's length is not set
    cost: float | None  # None unless `cluster.price` and the run's length are set

    @property
    def name(self) -> str:
        """A one-line description of the layout."""
        name = format_layout(Settings().replace(self.settings))
        return name if self.fits else f"{name} (does not fit)"

    @property
    def flags(self) -> str:
        """The layout's `settings` as command-line flags."""
        return " ".join(
            f"--{key.replace('_', '-')} {value}" for key, value in self.settings.items()
        )

    @property
    def run(self) -> str:
        """A description of the whole run's throughput, goodput, duration and cost."""
        duration = "Set train.tokens or train.steps for its length."
        if self.days:
            duration = f"It takes {_format_duration(self.days * 86400)}"
            duration += f" and costs {self.cost:,.0f}." if self.cost else "."
        interval = _format_duration(self.checkpoint_minutes * 60)
        return (
            f"{self.tokens_per_second:,.0f} tokens/s. A checkpoint every {interval} gives a "
            f"goodput of {self.goodput:.1%}. {duration}"
        )


@dataclass(frozen=True)
class Plan:
    """The result of `make_plan`. The fields are also those of `plan --json`."""

    layouts: list[PlannedLayout]  # fastest first
    summary: str  # describes the job and the cluster
    why: str  # explains the ranking
    devices_needed: int | None = None  # to fit without offload, if the given devices do not suffice
    room_bytes: int = 0  # the highest peak memory that counts as fitting


def build_planned_layout(
    estimate: Estimate, estimator: Estimator, step_count: float
) -> PlannedLayout:
    """Extend `estimate` to a run of `step_count` steps, which is infinite if it is unknown."""
    settings, step_seconds = estimate.settings, estimate.step_seconds
    rank_count, price = settings.parallel.ranks, settings.cluster.price
    interval_seconds, goodput = _estimate_goodput(estimate, estimator)
    hours = step_count * step_seconds / goodput / 3600 if math.isfinite(step_count) else None
    sequence_flops = ModelFlops(estimator.config, settings).count_sequence(settings.data.seq_len)
    step_flops = settings.train.global_batch * sequence_flops
    return PlannedLayout(
        settings=get_effective_layout(settings),
        step_seconds=step_seconds,
        peak_memory_bytes=estimate.peak_memory,
        fits=estimate.fits,
        seconds={part: seconds for part, seconds in estimate.seconds.items() if seconds},
        memory_bytes={part: int(byte_count) for part, byte_count in estimate.memory.items()},
        tokens_per_second=settings.train.global_batch * settings.data.seq_len / step_seconds,
        mfu=step_flops / (step_seconds * rank_count * estimator.cluster.peak_flops),
        checkpoint_minutes=interval_seconds / 60,
        goodput=goodput,
        days=None if hours is None else hours / 24,
        cost=hours * rank_count * price if hours and price else None,
    )


def _estimate_goodput(estimate: Estimate, estimator: Estimator) -> tuple[float, float]:
    """Return the optimal seconds between checkpoints by Young's formula, and the goodput."""
    cluster, rank_count = estimate.settings.cluster, estimate.settings.parallel.ranks
    host_count = math.ceil(rank_count / cluster.devices_per_host)
    storage_gbps = cluster.storage_gbps or min(8 * host_count, 800)
    save_seconds = estimator.estimate_checkpoint_bytes(estimate.settings) * 8e-9 / storage_gbps
    mtbf_seconds = 3600 * cluster.mtbf_hours / rank_count
    interval_seconds = max(estimate.step_seconds, math.sqrt(2 * save_seconds * mtbf_seconds))
    # Failures are a Poisson process, and each discards the interval in which it occurs.
    failures_per_interval = math.expm1(min((interval_seconds + save_seconds) / mtbf_seconds, 50))
    elapsed_seconds = (mtbf_seconds + _RESTART_SECONDS) * failures_per_interval
    return interval_seconds, interval_seconds / elapsed_seconds


def scale_to_replicas(layout: PlannedLayout, replica_count: int) -> PlannedLayout:
    """Return the layout of a local SGD job of `replica_count` replicas that each use `layout`."""
    replica_ranks = layout.settings["parallel.ranks"]
    ranks = {"parallel.ranks": replica_ranks * replica_count, "sync.replica_ranks": replica_ranks}
    return replace(
        layout,
        settings=layout.settings | ranks,
        tokens_per_second=layout.tokens_per_second * replica_count,
        cost=None if layout.cost is None else layout.cost * replica_count,
    )


def format_layout(settings: Settings) -> str:
    """Return a one-line description, such as "dp 4, zero 1, tp 2, micro-batch 1"."""
    parallel, train = settings.parallel, settings.train
    dp_degree = compute_dp_degree(parallel)
    terms = [f"dp {dp_degree}", f"zero {parallel.zero}"]
    if parallel.zero > 0 and parallel.shard < dp_degree * parallel.cp:
        terms.append(f"shard {parallel.shard}")
    if parallel.tp > 1:
        terms.append(f"tp {parallel.tp}")
    if parallel.cp > 1:
        terms.append(f"cp {parallel.cp} {parallel.cp_method}")
    if parallel.pp > 1:
        suffix = f" x{parallel.virtual_stages}" if parallel.schedule == "interleaved" else ""
        terms.append(f"pp {parallel.pp} {parallel.schedule}{suffix}")
    if parallel.ep > 1:
        terms.append(f"ep {parallel.ep}")
    terms.append(f"micro-batch {train.micro_batch}")
    if train.recompute != "none":
        terms.append(f"{train.recompute} recompute")
    if train.offload != "none":
        terms.append(f"offload to {train.offload}")
    return ", ".join(terms)


def format_memory(byte_count: float) -> str:
    """Return `byte_count` in GiB or MiB. A positive count is never rounded to 0."""
    if byte_count >= 2 * GIB:
        return f"{byte_count / GIB:,.1f} GiB"
    mib = max(byte_count / 2**20, 1) if byte_count > 0 else 0
    return f"{mib:,.0f} MiB"


def format_memory_breakdown(memory: dict[str, float] | dict[str, int]) -> str:
    return ", ".join(
        f"{part} {format_memory(byte_count)}" for part, byte_count in memory.items() if byte_count
    )


def _format_duration(seconds: float) -> str:
    for unit_seconds, unit in ((86400, "days"), (3600, "hours"), (60, "minutes")):
        if seconds >= 2 * unit_seconds:
            return f"{seconds / unit_seconds:,.1f} {unit}"
    return f"{seconds:,.1f} seconds"


def describe_shortfall(estimate: Estimate, estimator: Estimator) -> str:
    """Return a predicate, such as "needs 90 GiB per rank, ...", for a layout that does not fit."""
    cluster = estimator.cluster
    if estimate.peak_memory <= estimator.capacity_bytes:
        return (
            f"offloads {format_memory(estimate.memory['host'])} per rank, and a rank's share of "
            f"host memory is {format_memory(cluster.host_memory_bytes)}"
        )
    usable_bytes = max(min(estimator.capacity_bytes, cluster.memory_bytes), 0)
    return (
        f"needs {format_memory(estimate.peak_memory)} per rank, and {format_memory(usable_bytes)} "
        f"of the {format_memory(cluster.memory_bytes)} is usable"
    )


def explain_ranking(estimates: list[Estimate], search: LayoutSearch) -> str:
    """Return the text of `Plan.why` for `estimates`, which are ordered fastest first."""
    best, estimator = estimates[0], search.estimator
    if not best.fits:
        shortfall = describe_shortfall(best, estimator)
        return f"Nothing fits with these settings: the layout with the least memory {shortfall}."
    settings = best.settings
    rank_count = settings.parallel.ranks
    sentences = [_describe_overheads(best)]
    if len(estimates) > 1:
        sentences.append(_compare_with_next(best, estimates[1]))

    max_dp_degree = compute_dp_degree(search.list_degrees()[0].parallel)
    if max_dp_degree == rank_count and compute_dp_degree(settings.parallel) < rank_count:
        if simplest := search.find_simplest(1):
            slowdown = simplest[0].step_seconds / best.step_seconds - 1
            sentences.append(f"Data parallelism alone is {slowdown:.0%} slower.")
        else:
            sentences.append("Data parallelism alone does not fit.")

    for name in ("recompute", "offload"):
        key = f"train.{name}"
        if getattr(settings.train, name) != "none" and key not in search.explicit_values:
            disabled = estimator.estimate_layout(settings.replace({key: "none"}), simulated=False)
            if disabled.peak_memory > 1.01 * best.peak_memory:
                peak_memory = format_memory(disabled.peak_memory)
                sentences.append(f"Without {name} it would need {peak_memory}.")

    transfer_seconds = sum(best.seconds.get(part, 0) for part in _TRANSFER_PARTS)
    spans_hosts = rank_count > settings.cluster.devices_per_host
    if spans_hosts and transfer_seconds > _NETWORK_BOUND_FRACTION * best.step_seconds:
        sentences.append(
            "The network is the bottleneck: parallel.sync = diloco, gossip or server would send "
            "far less, but change the result."
        )
    return " ".join(sentences)


def _describe_overheads(estimate: Estimate) -> str:
    seconds, step_seconds = estimate.seconds, estimate.step_seconds
    overhead_parts = _OVERHEAD_DESCRIPTIONS.keys() & seconds.keys()
    largest_parts = sorted(overhead_parts, key=lambda part: (-seconds[part], part))[:2]
    overheads = " and ".join(
        f"{_OVERHEAD_DESCRIPTIONS[part]} ({seconds[part] / step_seconds:.0%})"
        for part in largest_parts
    )
    compute_fraction = (seconds["matmul"] + seconds["attention"]) / step_seconds
    return (
        f"It spends {compute_fraction:.0%} of a step in matmuls and attention; "
        f"the most is lost to {overheads}."
    )


def _compare_with_next(best: Estimate, second: Estimate) -> str:
    slowdown = second.step_seconds / best.step_seconds - 1
    if slowdown < 0.001:
        return "The next is as fast."
    part = max(second.seconds, key=lambda part: second.seconds[part] - best.seconds.get(part, 0))
    return f"The next is {slowdown:.1%} slower, mostly in {_OVERHEAD_DESCRIPTIONS.get(part, part)}."
