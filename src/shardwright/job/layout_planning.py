"""The values that depend on the hardware, for step 4 of `settings_resolution`."""

import logging
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from shardwright.architectures.model_config import ModelConfig
from shardwright.checkpoint.run_directory import RunDirectory
from shardwright.layout.flops import MAX_LOGITS_PER_CHUNK
from shardwright.layout.hardware import Hardware
from shardwright.layout.rules import (
    compute_min_rank_count,
    derive_replica_settings,
    get_effective_layout,
    matches_saved_layout,
)
from shardwright.plan.estimate import Estimator
from shardwright.plan.machines import GIB, build_cluster_model
from shardwright.plan.report import describe_shortfall
from shardwright.plan.selection import should_compile
from shardwright.plan.state_memory import estimate_module_bytes
from shardwright.settings.rules import describe_ineffective_keys, find_unused_keys
from shardwright.settings.schema import Settings

log = logging.getLogger(__name__)

_MEMORY_RELATIVE_TOLERANCE = 0.02  # Memory sizes that differ by less count as the same hardware.


@dataclass(frozen=True)
class HardwareFacts:
    """What a rank knows about the job's hardware after the rendezvous."""

    hardware: Hardware  # this rank's device
    rank_count: int
    ranks_per_host: int  # the value that all ranks agree on
    local_rank_count: int  # on this rank's host
    host_memory_bytes: int


def find_previous_rank_count(settings: Settings, device_type: str, device_count: int) -> int:
    """Return the rank count of the run's latest job, or 0 if this job cannot repeat it.

    `device_count` is the number of GPUs or CPU cores on this host.
    """
    run = RunDirectory.from_settings(settings)
    previous = run.read_latest_settings()
    rank_count = previous.get("parallel.ranks", 0)
    if run.record and run.record.device_count:
        has_same_devices = run.record.device_count == device_count
    else:
        has_same_devices = rank_count <= device_count and "cluster.address" not in previous
    fits_layout = rank_count % compute_min_rank_count(settings.parallel) == 0
    if has_same_devices and fits_layout and previous.get("train.device") == device_type:
        return rank_count
    return 0


def describe_cluster(settings: Settings, facts: HardwareFacts, device: str) -> dict[str, Any]:
    """Return the `cluster` values of the actual hardware, which a later resume compares.

    A memory size that `settings` give is kept if it is below the actual size.
    """
    given = settings.given()
    counts = {
        "cluster.hosts": math.ceil(facts.rank_count / facts.local_rank_count),
        "cluster.devices_per_host": facts.local_rank_count,
    }
    for key, count in counts.items():
        if given.get(key, count) != count and not settings.cluster.address:
            log.info(f"{key} is only for plan; this job has {count}.")

    values: dict[str, Any] = {
        "cluster.device": device,
        "cluster.devices_per_host": facts.local_rank_count,
    }
    memory_bytes = {"cluster.host_memory_gib": facts.host_memory_bytes}
    if device != "cpu":  # A CPU rank's memory follows from its host's memory and the rank count.
        memory_bytes["cluster.memory_gib"] = facts.hardware.memory_bytes
    for key, byte_count in memory_bytes.items():
        values[key] = min(given.get(key, math.inf), round(byte_count / GIB, 1))
        if given.get(key, 0) > values[key]:
            log.info(f"{key} is lowered to the {values[key]} that are available.")
    return values


def find_reusable_layout(settings: Settings, saved_settings: Mapping[str, Any]) -> dict[str, Any]:
    """Return a checkpoint's layout, or nothing if the hardware or a key that is set differs."""
    saved = Settings().replace(saved_settings)
    old, new = saved.cluster, settings.cluster
    has_same_hardware = (
        old.device == new.device
        and old.devices_per_host == new.devices_per_host
        and math.isclose(old.memory_gib, new.memory_gib, rel_tol=_MEMORY_RELATIVE_TOLERANCE)
        and math.isclose(
            old.host_memory_gib, new.host_memory_gib, rel_tol=_MEMORY_RELATIVE_TOLERANCE
        )
    )
    other_keys = ("parallel.ranks", "sync.replica_ranks", "train.recompute_share")
    has_same_constraints = (
        settings.train.precision in ("auto", saved.train.precision)
        and settings.train.cuda_graphs == saved.train.cuda_graphs
        and matches_saved_layout(settings, saved_settings, *other_keys)
    )
    return get_effective_layout(saved) if has_same_hardware and has_same_constraints else {}


def choose_module_layout(
    settings: Settings,
    config: ModelConfig,
    hardware: Hardware,
    trained_parameter_count: int,
    parameter_count: int,
) -> dict[str, int]:
    """Choose the ZeRO stage, the shard group size and the micro-batch size by heuristics."""
    replica = derive_replica_settings(settings)
    if settings.given().get("parallel.zero") == 0:
        shard_count = 1
    else:
        shard_count = replica.parallel.shard or replica.parallel.ranks

    replicated_bytes = 4 * (parameter_count + trained_parameter_count)
    sharded_bytes, _ = estimate_module_bytes(settings, trained_parameter_count, parameter_count)
    capacity_bytes = settings.cluster.memory_gib * GIB or hardware.memory_bytes
    is_memory_bound = replicated_bytes + sharded_bytes / shard_count > 0.5 * capacity_bytes

    row_count = math.ceil(replica.train.global_batch / replica.parallel.ranks)
    logits_per_row = settings.data.seq_len * config.vocab_size
    if logits_per_row:  # The logits of a few rows need more memory than everything else.
        max_row_count = MAX_LOGITS_PER_CHUNK[hardware.device_type] // logits_per_row
        row_count = min(row_count, max(1, max_row_count))
    return {
        "parallel.zero": 3 if is_memory_bound or settings.train.offload == "disk" else 1,
        "parallel.shard": shard_count,
        "train.micro_batch": row_count,
    }


def report_missing_compiler(
    settings: Settings, facts: HardwareFacts, flops: float, precision: str
) -> None:
    """Log that the model runs uncompiled, if it would have been compiled with a compiler."""
    hardware = facts.hardware
    if hardware.has_compiler or settings.train.compile == "off":
        return
    rank_flops = flops / facts.rank_count
    if settings.train.compile == "on" or should_compile(rank_flops, hardware, precision):
        compiler = "Triton or C compiler" if hardware.device_type == "cuda" else "C++ compiler"
        log.info(f"No {compiler} was found, so the model runs uncompiled.")


def report_newly_unused_keys(unplanned: Settings, planned: Settings) -> None:
    """Log the keys that the chosen layout leaves unused. Preparation has logged the others."""
    reported_keys = find_unused_keys(unplanned)
    for key, message in describe_ineffective_keys(unplanned, planned).items():
        if key not in reported_keys:
            log.info(message)


def report_memory_shortfall(replica: Settings, config: ModelConfig, facts: HardwareFacts) -> None:
    """Log a warning if the planner expects the layout of `replica` to run out of memory."""
    cluster = build_cluster_model(
        replica, facts.hardware, facts.local_rank_count, facts.host_memory_bytes
    )
    estimator = Estimator(config, replica, cluster)
    estimate = estimator.estimate_layout(replica, simulated=False)
    if not estimate.fits:
        log.warning(f"This may not fit: it {describe_shortfall(estimate, estimator)}.")
