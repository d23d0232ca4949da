"""`make_plan`: ranking the layouts of a job on a described cluster, without starting it."""

import math
from collections.abc import Mapping
from typing import Any

from shardwright.architectures.model_config import ModelConfig
from shardwright.errors import InputError
from shardwright.launch.launcher import translate_os_errors
from shardwright.layout.flops import count_sequence_flops
from shardwright.layout.hardware import (
    DEVICES,
    describe_listed_device,
    describe_local_cpu,
    detect_local_gpus,
    get_host_memory_bytes,
)
from shardwright.layout.rules import (
    check_layout,
    compute_min_rank_count,
    derive_replica_settings,
    fill_replica_ranks,
)
from shardwright.observe import console
from shardwright.plan import report
from shardwright.plan.estimate import Estimate, Estimator
from shardwright.plan.machines import GIB, build_cluster_model
from shardwright.plan.measurements import ClusterMeasurements
from shardwright.plan.search import LayoutSearch
from shardwright.plan.selection import (
    SHORT_JOB_SECONDS,
    choose_cpu_rank_count,
    find_best_layouts,
    resolve_for_hardware,
)
from shardwright.settings import rules
from shardwright.settings.batch_schedule import BatchSchedule
from shardwright.settings.load import SettingsSource, load_settings
from shardwright.settings.schema import Settings

_LAYOUT_COUNT = 6
_MAX_CLUSTER_RANKS = 1 << 20
_MAX_SEARCHED_RANKS = 1 << 17  # the largest count that is tried for a job that does not fit
_HOST_MEMORY_BYTES_PER_GPU = 128 * GIB


def make_plan(
    settings: SettingsSource = None, /, *, rehearse: bool = False, **sections: Mapping[str, Any]
) -> report.Plan:
    """Estimate the speed and memory of the layouts that the settings allow, and rank them.

    It reads only the model's config, and needs neither the data nor the devices. The `cluster`
    section describes the hardware; by default, it is this host's.

    Args:
        settings: The path of a TOML file, a `Settings`, or a mapping, as for `train`. Layout keys
            that are set constrain the search.
        rehearse: Whether to also do a dry run of the best layout, to find errors in it.
        **sections: Settings by section, which override `settings`.

    Returns:
        The plan. Its `layouts` are sorted with the best first, and each has `settings` to add to
            a job, `step_seconds`, `peak_memory_bytes` and `fits`. Its `why` explains the ranking,
            and `devices_needed` says how many devices would fit a job that these do not.

    Raises:
        InputError: If the settings are invalid, or the model is not of a native architecture.

    Examples:
        >>> make_plan(model={"source": "8b"}, cluster={"device": "h100", "hosts": 4}).layouts[0]
    """
    requested = load_settings(settings, sections)
    from shardwright.job import defaults, model_source, settings_resolution

    requested = settings_resolution.resolve_cluster_file(requested)
    rules.require_keys(requested, "model.source")
    with console.log_to_stream("stderr"), translate_os_errors():
        config = model_source.read_model_config(requested)
        if not requested.train.global_batch:
            console.log.info(
                "train.global_batch is not set, so this is for its default of "
                f"{defaults.DEFAULT_GLOBAL_BATCH}."
            )
        scenario = requested.fill(defaults.compute_model_defaults(requested, config))
        scenario = scenario.fill({"train.global_batch": defaults.DEFAULT_GLOBAL_BATCH})
        step_count = _count_steps(scenario)
        if config.is_external:
            raise InputError(
                f"plan needs a native architecture, and {config.architecture} is not one"
            )
        scenario = _apply_cluster_defaults(scenario, config)
        scenario = fill_replica_ranks(scenario, scenario.cluster.devices_per_host)
        check_layout(scenario, config)
        search = _create_search(derive_replica_settings(scenario), config, step_count)
        estimates = find_best_layouts(search, step_count, _LAYOUT_COUNT)
        if rehearse:
            from shardwright.diagnostics.dry_run import dry_run_layout

            dry_run_layout(estimates[0].settings, config)
    return _build_plan(scenario, config, search, estimates, step_count)


def _count_steps(settings: Settings) -> float:
    """Return the length of the run in steps, or infinity if it depends on the data."""
    if settings.train.steps:
        return settings.train.steps
    if settings.train.tokens:
        return BatchSchedule(settings).count_steps(settings.train.tokens / settings.data.seq_len)
    return math.inf


def _build_plan(
    scenario: Settings,
    config: ModelConfig,
    search: LayoutSearch,
    estimates: list[Estimate],
    step_count: float,
) -> report.Plan:
    best = estimates[0]
    explanation = report.explain_ranking(estimates, search)
    if best.fits and step_count * best.step_seconds < SHORT_JOB_SECONDS:
        explanation += " The run is too short to gain from splitting the model further."

    required_device_count = None
    if not best.fits or best.settings.train.offload != scenario.train.offload:
        required_device_count = _find_required_device_count(search.requested, config, step_count)
        if required_device_count:
            explanation += f" {required_device_count:,} devices would fit it"
        else:
            explanation += " More devices would not fit it"
        explanation += "." if "train.offload" in scenario.given() else " without offload."

    layouts = [
        report.build_planned_layout(estimate, search.estimator, step_count)
        for estimate in estimates
    ]
    replica_count = scenario.parallel.ranks // search.requested.parallel.ranks
    if replica_count > 1:
        layouts = [report.scale_to_replicas(layout, replica_count) for layout in layouts]
        explanation += (
            f" This is for each of {replica_count} replicas, with no time for synchronizing them."
        )
    return report.Plan(
        layouts,
        _format_summary(best, search.estimator),
        explanation,
        required_device_count,
        int(search.estimator.capacity_bytes),
    )


def _apply_cluster_defaults(settings: Settings, config: ModelConfig) -> Settings:
    """Complete the description of the cluster, and set `parallel.ranks` for it."""
    settings = settings.fill(_read_cluster_defaults(settings))
    cluster = settings.cluster
    device_type = "cpu" if cluster.device == "cpu" else "cuda"
    if settings.train.device not in ("auto", device_type):
        raise InputError(
            f"train.device = {settings.train.device}, but cluster.device is {cluster.device}"
        )
    devices_per_host = _choose_devices_per_host(settings, config)
    if settings.parallel.ranks:
        rank_count = settings.parallel.ranks
    elif cluster.hosts:
        rank_count = cluster.hosts * devices_per_host
    else:
        rank_count = math.lcm(devices_per_host, compute_min_rank_count(settings.parallel))
    max_rank_count = min((cluster.hosts or rank_count) * devices_per_host, _MAX_CLUSTER_RANKS)
    if rank_count > max_rank_count:
        raise InputError(
            f"{rank_count:,} ranks are more than the cluster's limit of {max_rank_count:,}"
        )
    return settings.replace(
        {"parallel.ranks": rank_count, "cluster.devices_per_host": devices_per_host}
    )


def _read_cluster_defaults(settings: Settings) -> dict[str, Any]:
    """Return the `cluster` values in `cluster.file`, or those of this host if no device is set."""
    values: dict[str, Any] = {}
    if settings.cluster.file:
        measurements = ClusterMeasurements.read(settings.cluster.file)
        values = {"device": measurements.device, "devices_per_host": measurements.devices_per_host}
        if not settings.parallel.ranks:
            values["hosts"] = measurements.hosts
        if measurements.device != "cpu":
            values["memory_gib"] = measurements.memory / GIB
    elif not settings.cluster.device:
        values = {"device": "cpu"} if settings.train.device == "cpu" else detect_local_gpus()
    return {f"cluster.{name}": value for name, value in values.items()}


def _choose_devices_per_host(settings: Settings, config: ModelConfig) -> int:
    cluster, rank_count = settings.cluster, settings.parallel.ranks
    if cluster.devices_per_host:
        return cluster.devices_per_host
    if rank_count and cluster.hosts:
        return math.ceil(rank_count / cluster.hosts)
    if cluster.device == "cpu":
        return rank_count or choose_cpu_rank_count(settings, config, settings.train.global_batch)
    return 4 if DEVICES[cluster.device].pod_size else 8


def _create_search(settings: Settings, config: ModelConfig, step_count: float) -> LayoutSearch:
    check_layout(settings, config)
    ranks_per_host = min(settings.cluster.devices_per_host, settings.parallel.ranks)
    if settings.cluster.device == "cpu":
        hardware = describe_local_cpu(ranks_per_host)
        host_memory_bytes = get_host_memory_bytes()
    else:
        hardware = describe_listed_device(settings.cluster.device)
        host_memory_bytes = _HOST_MEMORY_BYTES_PER_GPU * ranks_per_host
    sequence_flops = count_sequence_flops(config, settings.data.seq_len)
    flops = step_count * settings.train.global_batch * sequence_flops
    settings = resolve_for_hardware(settings, hardware, flops)
    cluster = build_cluster_model(settings, hardware, ranks_per_host, host_memory_bytes)
    return LayoutSearch(settings, Estimator(config, settings, cluster))


def _find_required_device_count(
    settings: Settings, config: ModelConfig, step_count: float
) -> int | None:
    """Double the device count until a layout fits, then try a few whole host counts below it."""
    settings = settings.fill({"train.offload": "none"})
    devices_per_host = settings.cluster.devices_per_host
    if settings.cluster.device == "cpu":  # More ranks on a host would only share its memory.
        devices_per_host = min(devices_per_host, settings.parallel.ranks)

    def can_fit(rank_count: int) -> bool:
        counts = {"parallel.ranks": rank_count, "cluster.devices_per_host": devices_per_host}
        return _create_search(settings.replace(counts), config, step_count).can_fit()

    upper_bound = 2 * settings.parallel.ranks
    while upper_bound <= _MAX_SEARCHED_RANKS and not can_fit(upper_bound):
        upper_bound *= 2
    if upper_bound > _MAX_SEARCHED_RANKS:
        return None
    min_rank_count = compute_min_rank_count(settings.parallel)
    stride = math.lcm(devices_per_host, min_rank_count, max(upper_bound // 8, 1))
    for rank_count in range(stride, upper_bound, stride):
        if 2 * rank_count > upper_bound and can_fit(rank_count):
            return rank_count
    return upper_bound


def _format_summary(best: Estimate, estimator: Estimator) -> str:
    settings, cluster = best.settings, estimator.cluster
    parameters = console.format_count(estimator.config.parameter_count)
    compilation = "compiled" if settings.train.compile == "on" else "uncompiled"
    memory = report.format_memory(cluster.memory_bytes)
    host_count = math.ceil(settings.parallel.ranks / settings.cluster.devices_per_host)
    hosts = console.format_plural(host_count, "host")
    return (
        f"{settings.model.source}: {parameters} parameters, {settings.train.global_batch:,} "
        f"sequences of {settings.data.seq_len:,} tokens a step, {settings.train.precision}, "
        f"{compilation}\n"
        f"{settings.parallel.ranks:,} x {cluster.device} with {memory} each, on {hosts}; "
        f"rates are {settings.cluster.file or 'nominal'}"
    )
