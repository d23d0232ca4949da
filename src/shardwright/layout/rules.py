"""The validity rules for a layout, and the sizes that follow from one.

The planner and the trainer both use this module, so they cannot disagree.
"""

import logging
import math
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from shardwright.architectures.model_config import ModelConfig
from shardwright.errors import InputError
from shardwright.settings.batch_schedule import BatchSchedule
from shardwright.settings.schema import ParallelSettings, Settings

log = logging.getLogger(__name__)

DEGREES = ("tp", "cp", "pp", "ep")
# Keys that have an effect only if a degree exceeds 1. Setting such a key requests that degree.
IMPLIED_DEGREES = {"tp_overlap": "tp", "cp_method": "cp", "schedule": "pp", "virtual_stages": "pp"}
# The keys that the planner chooses if they are unset.
PLANNED_KEYS = [
    *(f"parallel.{name}" for name in ("zero", "shard", *DEGREES, *IMPLIED_DEGREES)),
    "train.micro_batch",
    "train.recompute",
    "train.offload",
    "train.offload_activations",  # It is chosen only together with offload to disk.
]
# The schedules that put the first and the last stage on one rank, and defer weight gradients.
V_SCHEDULES = ("zero-bubble", "dualpipe")
# A CUDA graph can contain no transfers, and can depend on the batch only through its size.
CUDA_GRAPH_SETTINGS: dict[str, Any] = {
    **{f"parallel.{name}": 1 for name in ("zero", *DEGREES)},
    **{f"train.{name}": "none" for name in ("recompute", "offload", "offload_activations")},
}
SMALL_MODEL_PARAMETERS = 1 << 23  # about the size of one DDP bucket
# Activation offload leaves this much of the newest blocks resident, as backward needs them first.
RESIDENT_ACTIVATION_BYTES = 256 << 20

_NATIVE_ONLY_KEYS = ("lora.rank", "data.add_tokens", "moe.capacity_factor", "moe.kernel")
_NATIVE_ONLY_VALUES = {"train.precision": "fp8", "train.recompute": "selective"}
_MAX_SUGGESTED_DEGREE = 4096


# Sizes and settings that follow from a layout.


def compute_dp_degree(parallel: ParallelSettings) -> int:
    """Return the number of data-parallel ranks, which each process different samples."""
    return parallel.ranks // (parallel.tp * parallel.cp * parallel.pp)


def compute_min_rank_count(parallel: ParallelSettings) -> int:
    """Return the smallest valid rank count. Every valid count is a multiple of it."""
    dense_ranks = parallel.tp * math.lcm(parallel.cp, parallel.shard or 1)
    return parallel.pp * math.lcm(dense_ranks, parallel.ep)


def compute_expert_shard_count(parallel: ParallelSettings) -> int:
    """Return the number of ranks in one shard group that hold the same experts."""
    if not parallel.zero:
        return 1
    ranks_per_expert = parallel.ranks // (parallel.pp * parallel.ep)
    return math.gcd(ranks_per_expert, max(1, parallel.shard * parallel.tp // parallel.ep))


def compute_micro_batch_shape(settings: Settings) -> tuple[int, int]:
    """Return the number of micro-batches that a rank runs in a step, and the rows in each.

    Rows without targets pad an uneven split, and reach the minimum count that a schedule needs.
    """
    parallel = settings.parallel
    local_batch = math.ceil(settings.train.global_batch / compute_dp_degree(parallel))
    count = max(math.ceil(local_batch / settings.train.micro_batch), parallel.pp)
    if parallel.pp > 1 and parallel.schedule == "dualpipe":
        count = max(count, 2 * parallel.pp)
    while parallel.schedule == "interleaved" and count % (count // parallel.pp):
        count += 1
    return count, math.ceil(local_batch / count)


def compute_padded_length(settings: Settings) -> int:
    """Return `data.seq_len`, padded to split evenly over the ranks in sizes that FP8 accepts."""
    parallel = settings.parallel
    uses_ring = parallel.cp > 1 and parallel.cp_method == "ring"
    chunk_count = 2 * parallel.cp if uses_ring else parallel.cp
    alignment = chunk_count * parallel.tp * (16 if settings.train.precision == "fp8" else 1)
    return math.ceil(settings.data.seq_len / alignment) * alignment


def count_recomputed_layers(settings: Settings, layer_count: int) -> int:
    """Return how many of a stage's `layer_count` layers recompute, starting from its first."""
    return math.ceil(round(settings.train.recompute_share * layer_count, 6))


def get_element_bytes(settings: Settings) -> int:
    """Return the element size of activations, and of the weights in the compute precision."""
    return 4 if settings.train.precision == "fp32" else 2


def is_offload_effective(target: str, device_type: str) -> bool:
    """Return whether offload to `target` moves anything. A CPU rank already uses host memory."""
    return target == "disk" or (target == "cpu" and device_type == "cuda")


def uses_single_sharding_unit(settings: Settings, config: ModelConfig) -> bool:
    """Return whether all weights are gathered and reduced together.

    For a small model, the latency of each collective dominates its cost.
    """
    if settings.train.cuda_graphs == "on":
        return True
    return (
        config.parameter_count <= SMALL_MODEL_PARAMETERS
        and settings.parallel.zero < 2
        and settings.train.offload == "none"
    )


def replace_unchecked(settings: Settings, section: str, **values: Any) -> Settings:
    """Replace `values` in one `section`, as `Settings.replace` does but without its validation."""
    updated_section = getattr(settings, section).model_copy(update=values)
    return settings.model_copy(update={section: updated_section})


def fill_replica_ranks(settings: Settings, ranks_per_host: int) -> Settings:
    """Give `sync.replica_ranks` its default under local SGD.

    A replica is one host. In a job on one host, it is the fewest ranks that the layout needs.
    """
    if settings.parallel.sync == "step":
        return settings.fill({})
    if ranks_per_host < settings.parallel.ranks:
        return settings.fill({"sync.replica_ranks": ranks_per_host})
    return settings.fill({"sync.replica_ranks": compute_min_rank_count(settings.parallel)})


def derive_replica_settings(settings: Settings) -> Settings:
    """Return the settings of one local SGD replica, a synchronous job on its part of the batch."""
    if settings.parallel.sync == "step":
        return settings
    replica_ranks = settings.sync.replica_ranks  # It is 0 until resolved, which passes every check.
    replica_count = max(settings.parallel.ranks // replica_ranks, 1) if replica_ranks else 1
    replica_batch = math.ceil(settings.train.global_batch / replica_count)
    settings = replace_unchecked(settings, "train", global_batch=replica_batch, batch_warmup=[])
    return replace_unchecked(settings, "parallel", ranks=replica_ranks, sync="step")


# The layout of a resumed run.


def get_effective_layout(settings: Settings) -> dict[str, Any]:
    """Return the layout keys that are set and have an effect, with their values."""
    ineffective_keys = [
        f"parallel.{name}"
        for name, degree in IMPLIED_DEGREES.items()
        if getattr(settings.parallel, degree) == 1
    ]
    explicit_values = settings.given()
    return {
        key: explicit_values[key]
        for key in ("parallel.ranks", *PLANNED_KEYS)
        if key in explicit_values and key not in ineffective_keys
    }


def matches_saved_layout(requested: Settings, saved: Mapping[str, Any], *extra_keys: str) -> bool:
    """Return whether the layout keys and `extra_keys` that `requested` sets are as in `saved`."""
    keys = (*PLANNED_KEYS, *extra_keys)
    return all(saved.get(key) == value for key, value in requested.given().items() if key in keys)


def drop_invalid_saved_layout(
    requested: Settings, saved: Mapping[str, Any], config: ModelConfig
) -> Settings:
    """Unset a layout that only repeats the checkpoint's and is invalid for the present ranks.

    A run's settings.toml repeats its layout, and must still resume the run on other ranks.
    """
    is_valid = is_valid_layout(derive_replica_settings(requested).parallel, config)
    if is_valid or not matches_saved_layout(requested, saved):
        return requested
    log.info("The run's layout is not valid for this rank count, so it is planned again.")
    return requested.without(*PLANNED_KEYS)


# Validity rules.


class _Violation(NamedTuple):
    message: str
    keys: tuple[str, ...]  # the keys of `parallel` whose change could resolve it


def is_valid_layout(parallel: ParallelSettings, config: ModelConfig) -> bool:
    return _find_violation(parallel, config) is None


def check_layout(settings: Settings, config: ModelConfig | None = None) -> None:
    """Raise `InputError`, with the nearest valid values, for a layout that cannot run.

    A rule passes if it depends on an unresolved setting, or on `config` when that is None.
    """
    if config and config.is_external:
        _check_external_model(settings, config.architecture)
    if settings.train.cuda_graphs == "on":
        _check_cuda_graphs(settings, config)
    if settings.parallel.sync != "step":
        _check_replicas(settings)
    parallel = derive_replica_settings(settings).parallel
    violation = _find_violation(parallel, config)
    if violation is None:
        return
    suggestions = []
    for key in violation.keys:
        if values := _find_nearest_values(parallel, config, key):
            suggestions.append(f"parallel.{key} = {' or '.join(map(str, values))}")
    if suggestions:
        raise InputError(f"{violation.message}. Nearest valid: {'; '.join(suggestions)}")
    raise InputError(violation.message)


def _find_nearest_values(
    parallel: ParallelSettings, config: ModelConfig | None, key: str
) -> list[int]:
    """Return up to three valid values of `parallel.<key>` that are nearest to the current one."""
    current = getattr(parallel, key)
    candidates: Iterable[int]
    if key == "ranks":
        multiple = compute_min_rank_count(parallel)
        lower = current // multiple * multiple
        candidates = [count for count in (lower, lower + multiple) if count]
    else:
        candidates = range(1, min(max(2 * current, parallel.ranks, 8), _MAX_SUGGESTED_DEGREE) + 1)
    violations = {
        value: _find_violation(parallel.model_copy(update={key: value}), config)
        for value in candidates
    }
    values = [value for value, violation in violations.items() if violation is None]
    if not values:
        # A rule on other keys is violated too. It is reported once this one is satisfied.
        values = [
            value
            for value, violation in violations.items()
            if violation and key not in violation.keys
        ]
    return sorted(sorted(values, key=lambda value: abs(value - current))[:3])


def _check_external_model(settings: Settings, architecture: str) -> None:
    explicit_values = settings.given()
    unsupported_keys = [
        f"parallel.{name}"
        for name in (*DEGREES, *IMPLIED_DEGREES)
        if explicit_values.get(f"parallel.{name}", 1) not in (1, "backward")
    ]
    unsupported_keys += [key for key in _NATIVE_ONLY_KEYS if key in explicit_values]
    unsupported_keys += [
        key for key, value in _NATIVE_ONLY_VALUES.items() if explicit_values.get(key) == value
    ]
    if unsupported_keys:
        key = unsupported_keys[0]
        raise InputError(
            f"{key} = {explicit_values[key]} needs a native architecture, and {architecture} is "
            "not one. It can use parallel.zero, parallel.shard, train.recompute = full and offload"
        )


def _check_cuda_graphs(settings: Settings, config: ModelConfig | None) -> None:
    for key, value in settings.given().items():
        expected = CUDA_GRAPH_SETTINGS.get(key, value)
        if value != expected and (key, value) != ("parallel.zero", 0):
            raise InputError(f"train.cuda_graphs needs {key} = {expected}, not {value}")
    if config is None:
        return
    if config.is_external or config.experts or settings.data.add_tokens or config.head_dim > 256:
        raise InputError(
            "train.cuda_graphs needs a dense model of a native architecture, with a head "
            "dimension of at most 256 and no data.add_tokens"
        )


def _check_replicas(settings: Settings) -> None:
    rank_count = settings.parallel.ranks
    replica_ranks = settings.sync.replica_ranks or 1
    if rank_count % replica_ranks:
        raise InputError(
            f"sync.replica_ranks = {replica_ranks} does not divide the {rank_count} ranks"
        )
    if not settings.train.global_batch:
        return
    first_batch = BatchSchedule(settings).get_batch_size(1)
    replica_count = rank_count // replica_ranks
    if settings.sync.replica_ranks and first_batch < replica_count:
        raise InputError(
            f"a step has {first_batch} samples, fewer than the {replica_count} replicas"
        )


def _find_violation(parallel: ParallelSettings, config: ModelConfig | None) -> _Violation | None:
    """Return the first rule that `parallel` violates, or None."""
    explicit_keys = parallel.model_fields_set
    schedule = parallel.schedule
    if "schedule" not in explicit_keys and parallel.virtual_stages >= 2:
        schedule = "interleaved"
    default_virtual_stages = 1 if schedule in ("gpipe", "1f1b") else 2
    virtual_stages = parallel.virtual_stages or default_virtual_stages

    if "zero" in explicit_keys and parallel.zero == 0 and parallel.shard > 1:
        message = f"parallel.shard = {parallel.shard} with parallel.zero = 0, which shards nothing"
        return _Violation(message, ("shard",))
    if schedule == "interleaved":
        is_stage_count_valid = virtual_stages >= 2
    else:
        is_stage_count_valid = virtual_stages == default_virtual_stages
    if (parallel.pp > 1 or "pp" not in explicit_keys) and not is_stage_count_valid:
        message = f"parallel.schedule = {schedule} cannot run {virtual_stages} virtual stages"
        return _Violation(message, ("virtual_stages",))
    if violation := _find_rank_violation(parallel):
        return violation
    if config is None:
        return None
    return _find_model_violation(parallel, config, schedule, virtual_stages)


def _find_rank_violation(parallel: ParallelSettings) -> _Violation | None:
    """Check that the degrees divide the rank count."""
    if parallel.ranks % (parallel.tp * parallel.cp * parallel.pp):
        keys = [key for key in ("tp", "cp", "pp") if getattr(parallel, key) > 1]
        product = " x ".join(f"parallel.{key} = {getattr(parallel, key)}" for key in keys)
        return _Violation(f"{product} does not divide the {parallel.ranks} ranks", ("ranks", *keys))
    ranks_per_weight = parallel.ranks // (parallel.tp * parallel.pp)
    if parallel.shard and ranks_per_weight % parallel.shard:
        message = (
            f"parallel.shard = {parallel.shard} does not divide the {ranks_per_weight} ranks "
            "with the same weights"
        )
        return _Violation(message, ("shard",))
    stage_ranks = parallel.ranks // parallel.pp
    if stage_ranks % parallel.ep:
        message = f"parallel.ep = {parallel.ep} does not divide the {stage_ranks} ranks of a stage"
        return _Violation(message, ("ep", "ranks"))
    return None


def _find_model_violation(
    parallel: ParallelSettings, config: ModelConfig, schedule: str, virtual_stages: int
) -> _Violation | None:
    """Check that the model has enough heads, layers and experts for the degrees."""
    max_tp = min(config.head_count, config.intermediate_size, config.vocab_size)
    if parallel.tp > max_tp:
        message = f"parallel.tp = {parallel.tp} is more than the model's {max_tp} heads"
        return _Violation(message, ("tp",))
    heads_per_rank = config.head_count // parallel.tp
    if parallel.cp_method == "ulysses" and parallel.cp > heads_per_rank:
        message = (
            f"parallel.cp = {parallel.cp} with cp_method = ulysses is more than the "
            f"{heads_per_rank} heads of a rank (ring has no such limit)"
        )
        return _Violation(message, ("cp",))
    stage_count = parallel.pp * virtual_stages
    if parallel.pp > 1 and stage_count > config.layer_count + 2:
        message = (
            f"parallel.pp = {parallel.pp} with {virtual_stages} on each rank makes {stage_count} "
            f"stages, from only {config.layer_count} layers, the embedding and the head"
        )
        keys = ("pp", "virtual_stages") if schedule == "interleaved" else ("pp",)
        return _Violation(message, keys)
    expert_count = config.experts.expert_count if config.experts else 1
    if expert_count % parallel.ep:
        cause = f"does not divide the {expert_count} experts" if config.experts else "needs experts"
        return _Violation(f"parallel.ep = {parallel.ep} {cause}", ("ep",))
    return None
