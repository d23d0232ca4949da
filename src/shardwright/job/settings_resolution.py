"""The sequence that turns the settings that a user requests into those that a job runs with.

Each step is a function of this module, and they run in the order in which they are defined. A
step runs as soon as its inputs exist, so the calls come from three places:

    launch/launcher.py, before the run directory is locked
        1. Load       load_request, apply_default_run_directory, apply_saved_edits
    job/preparation.py, while it opens the checkpoint, the model and the data
        2. Inherit    inherit_from_run, pin_revision
        3. Defaults   apply_cache_default, apply_model_defaults, redact_data_urls,
                      apply_schedule_defaults
    launch/launcher.py, before the ranks start
        4. Plan       plan_rank_count
    training/layout_selection.py, on every rank after each rendezvous
                      plan_native_layout or plan_module_layout
        5. Freeze     _freeze_settings

Unless its docstring says otherwise, a step sets only keys that are still unset, so an earlier
step takes precedence over a later one. The modules that this one calls compute values, and only
this one assigns them to a job's settings. `make_plan` and `submit` start no job: they complete a
description of one, for other hardware. Functions that only one command needs say so.

`requested` always means the result of step 1. Checks and messages use it to tell what the user
has set from what a later step has set.
"""

import logging
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from shardwright.architectures.model_config import ModelConfig
from shardwright.checkpoint.run_directory import RunDirectory
from shardwright.data.errors import redact_urls
from shardwright.errors import InputError
from shardwright.job import defaults, layout_planning, resume
from shardwright.job.absolute_paths import find_absolute_paths
from shardwright.job.default_run_directory import (
    create_unique_run_path,
    find_default_run_directory,
)
from shardwright.job.layout_planning import HardwareFacts
from shardwright.job.revision import ModelSources, resolve_revision
from shardwright.job.settings_edits import find_edits
from shardwright.job.starting_point import StartingPoint
from shardwright.layout.hardware import check_device_name, identify_device
from shardwright.layout.rules import (
    DEGREES,
    check_layout,
    derive_replica_settings,
    drop_invalid_saved_layout,
    fill_replica_ranks,
    get_effective_layout,
)
from shardwright.plan.measurements import ClusterMeasurements
from shardwright.plan.report import format_layout
from shardwright.plan.selection import choose_cpu_rank_count, choose_layout, resolve_for_hardware
from shardwright.settings.load import SettingsSource, load_settings
from shardwright.settings.rules import LENGTH_KEYS
from shardwright.settings.run_record import SETTINGS_NAME
from shardwright.settings.schema import Settings

log = logging.getLogger(__name__)

# Calls a function on rank 0 only, and returns its result on every rank.
RankZeroRunner = Callable[[Callable[[], Settings]], Settings]

_NO_MODEL_PARALLELISM = {f"parallel.{degree}": 1 for degree in DEGREES}
# With local SGD the planner sees one replica, whose values of these keys are not the job's.
_WHOLE_JOB_KEYS = ("parallel.ranks", "parallel.sync", "train.global_batch", "train.batch_warmup")


# Step 1: load.


def load_request(
    source: SettingsSource,
    overrides: Mapping[str, Any],
    scheduler_defaults: Mapping[str, Any],
    external_world_size: int | None,
) -> Settings:
    """Merge `overrides` over `source` over `scheduler_defaults`, and make the paths absolute.

    `external_world_size` is the number of ranks that a launcher such as `torchrun` has started.
    """
    requested = load_settings(source, overrides).fill(scheduler_defaults)
    if external_world_size is not None:
        if requested.parallel.ranks not in (0, external_world_size):
            raise InputError(
                f"parallel.ranks = {requested.parallel.ranks}, but the launcher started "
                f"{external_world_size}"
            )
        requested = requested.replace({"parallel.ranks": external_world_size})
    return make_paths_absolute(resolve_cluster_file(requested))


def resolve_cluster_file(requested: Settings) -> Settings:
    """Validate `cluster.device` and `cluster.file`, and make the file's path absolute."""
    check_device_name(requested.cluster.device)
    if not requested.cluster.file:
        return requested
    path = os.path.abspath(os.path.expanduser(requested.cluster.file))
    ClusterMeasurements.read(path)
    return requested.replace({"cluster.file": path})


def make_paths_absolute(requested: Settings) -> Settings:
    """Replace relative paths, so that saved settings do not depend on the working directory."""
    return requested.replace(find_absolute_paths(requested))


def apply_default_run_directory(requested: Settings) -> Settings:
    """Set `run.dir` to a path that the same command finds again, and therefore resumes."""
    if requested.run.dir:
        return requested
    return requested.fill({"run.dir": find_default_run_directory(requested)})


def apply_saved_edits(requested: Settings, source: SettingsSource) -> Settings:
    """Apply the user's edits of the `settings.toml` in `run.dir`, if there is one.

    `source` is what `requested` was loaded from.
    """
    if not requested.run.dir:
        return requested
    path = Path(requested.run.dir, SETTINGS_NAME).resolve()
    is_file_loaded = isinstance(source, str | os.PathLike) and Path(source).resolve() == path
    return resolve_cluster_file(requested.replace(find_edits(requested, is_file_loaded)))


def apply_custom_model_name(requested: Settings, model_name: str) -> Settings:
    """For `fit` and `start`: name the model and a new run directory after the caller's module.

    An edit of the module's code cannot be detected, so only an explicit `run.dir` is resumed.
    """
    run_directory = create_unique_run_path(model_name)
    return requested.fill({"run.dir": run_directory, "model.source": model_name})


def apply_preparation_options(requested: Settings, trained_tokenizer: Path | None) -> Settings:
    """For `prepare`: use a `trained_tokenizer`, and let a tokenizer be used without a model."""
    if trained_tokenizer:
        requested = requested.replace({"data.tokenizer": str(trained_tokenizer.absolute())})
    has_model = requested.model.source or requested.run.dir or requested.run.from_
    if has_model or not requested.data.tokenizer:
        return requested
    log.info("Preparing for the presets. For another model, give model.source.")
    return requested.fill({"model.source": "1b"})


# Step 2: inherit from the run.


def inherit_from_run(requested: Settings, start: StartingPoint) -> Settings:
    """Fill unset keys from the run that the job resumes, branches from or evaluates."""
    manifest = start.manifest
    if manifest is None:
        return requested
    record = RunDirectory.from_settings(requested).record if start.is_resumed else None
    if record and record.settings:
        # A job that ended before its first checkpoint has also changed the run's settings.
        manifest = manifest.model_copy(update={"settings": record.settings})
    return requested.fill(resume.select_inherited_values(requested, manifest, start.is_resumed))


def pin_revision(settings: Settings, sources: ModelSources, start: StartingPoint) -> Settings:
    """Replace `model.revision` with a commit: the run's, or the one that the hub has now."""
    commit = resolve_revision(sources, start.manifest)
    return settings.replace({"model.revision": commit}) if commit else settings


# Step 3: apply defaults.


def apply_cache_default(settings: Settings) -> Settings:
    return settings.fill({"data.cache": defaults.get_cache_directory(settings)})


def apply_model_defaults(
    settings: Settings, config: ModelConfig, start: StartingPoint | None = None
) -> Settings:
    """Validate the layout for the model, and apply the defaults that follow from its `config`.

    If a resumed job repeats its checkpoint's layout, and that does not suit `parallel.ranks`, the
    layout keys are unset, so that step 4 plans them again.
    """
    if start and start.manifest and start.is_resumed:
        settings = drop_invalid_saved_layout(settings, start.manifest.settings, config)
    check_layout(settings, config)
    return settings.fill(defaults.compute_model_defaults(settings, config))


def apply_custom_model_defaults(settings: Settings, config: ModelConfig) -> Settings:
    """For `fit` and `start`: the counterpart of `apply_model_defaults`."""
    check_layout(settings, config)
    return settings.fill({"optim.lr": defaults.CUSTOM_MODEL_LEARNING_RATE})


def redact_data_urls(settings: Settings) -> Settings:
    """Remove credentials from the data URLs, once the data is open and before they are logged."""
    given = settings.given()
    keys = [key for key in ("data.train", "data.valid") if key in given]
    return settings.replace({key: [redact_urls(entry) for entry in given[key]] for key in keys})


def apply_schedule_defaults(
    settings: Settings, config: ModelConfig, samples_per_epoch: int, is_pretrained: bool
) -> Settings:
    """Set the batch size, the step counts and the learning rate schedule.

    A length in tokens or epochs is converted to steps, and replaces an inherited step count.
    """
    batch_size = defaults.choose_global_batch(settings, samples_per_epoch)
    settings = settings.fill({"train.global_batch": batch_size})
    schedule = defaults.compute_schedule(settings, config, samples_per_epoch, is_pretrained)
    converted_keys = [key for keys in LENGTH_KEYS.values() for key in keys]
    return settings.without(*converted_keys).replace(schedule)


# Step 4: plan.


def plan_rank_count(
    settings: Settings,
    config: ModelConfig | None,
    sequence_count: int,
    gpu_count: int,
    is_multi_host: bool,
    previous_rank_count: int = 0,
) -> Settings:
    """Set `parallel.ranks` for a job that starts its own ranks.

    `sequence_count` is the number of sequences that the ranks divide among themselves.
    `previous_rank_count`, if not 0, is the count that a resumed run keeps.
    """
    if gpu_count:  # A host that later loses its GPUs must not continue on its CPU.
        settings = settings.replace({"train.device": "cuda"})
    if previous_rank_count:
        settings = settings.fill({"parallel.ranks": previous_rank_count})
    elif settings.parallel.ranks:
        return settings
    else:
        cluster = settings.cluster
        host_count = cluster.hosts if is_multi_host else 1
        if is_multi_host and cluster.devices_per_host:
            ranks_per_host = cluster.devices_per_host
        else:
            ranks_per_host = gpu_count or choose_cpu_rank_count(settings, config, sequence_count)
        settings = settings.replace({"parallel.ranks": ranks_per_host * host_count})
    check_layout(settings, config)
    return settings


def plan_evaluation_batch(settings: Settings, sample_count: int) -> Settings:
    """For evaluation: make all validation samples one synchronous batch, replacing both keys."""
    return settings.replace({"train.global_batch": sample_count, "parallel.sync": "step"})


def plan_native_layout(
    settings: Settings,
    config: ModelConfig,
    facts: HardwareFacts,
    run_on_rank_zero: RankZeroRunner,
    *,
    flops: float,
    is_training: bool,
    saved_settings: Mapping[str, Any] | None,
    select_expert_kernel: Callable[[Settings], str],
) -> Settings:
    """Return the frozen settings of a native model, with the layout that the planner chooses.

    `flops` is the work of the whole job. `saved_settings` are those of the checkpoint that the job
    resumes, whose layout is reused if possible. Every rank must call this function.
    """
    settings = _apply_world_size(settings, facts)
    if saved_settings is not None:
        settings = drop_invalid_saved_layout(settings, saved_settings, config)
    check_layout(settings, config)

    def plan() -> Settings:
        planned = _search_layout(settings, config, facts, flops, is_training, saved_settings)
        return _plan_expert_kernel(planned, config, saved_settings, select_expert_kernel)

    frozen = _freeze_settings(plan, run_on_rank_zero)
    layout_planning.report_missing_compiler(settings, facts, flops, frozen.train.precision)
    return frozen


def plan_module_layout(
    settings: Settings,
    config: ModelConfig,
    facts: HardwareFacts,
    run_on_rank_zero: RankZeroRunner,
    *,
    trained_parameter_count: int,
    parameter_count: int,
) -> Settings:
    """Return the frozen settings of a module that the planner cannot analyze.

    Every rank must call this function.
    """
    settings = _apply_world_size(settings, facts)
    check_layout(settings, config)
    layout_planning.report_missing_compiler(settings, facts, 0, settings.train.precision)
    layout = layout_planning.choose_module_layout(
        settings, config, facts.hardware, trained_parameter_count, parameter_count
    )
    settings = settings.fill(layout | _NO_MODEL_PARALLELISM)
    return _freeze_settings(
        lambda: resolve_for_hardware(settings, facts.hardware, 0), run_on_rank_zero
    )


def _apply_world_size(settings: Settings, facts: HardwareFacts) -> Settings:
    """Replace `parallel.ranks` with the actual count, which changes when a job is rescaled."""
    settings = settings.replace({"parallel.ranks": facts.rank_count})
    return fill_replica_ranks(settings, facts.ranks_per_host)


def _apply_cluster_facts(settings: Settings, facts: HardwareFacts) -> Settings:
    """Replace the description of the cluster with that of the actual hardware.

    This lets one settings file both plan for a cluster and run on other hardware.
    """
    device = identify_device(facts.hardware, settings.cluster.device)
    if settings.cluster.device not in ("", device):
        log.info(f"The cluster settings are for {settings.cluster.device}, so unused on {device}.")
        cluster_keys = [key for key in settings.given() if key.startswith("cluster.")]
        settings = settings.without(*cluster_keys)
    return settings.replace(layout_planning.describe_cluster(settings, facts, device))


def _search_layout(
    settings: Settings,
    config: ModelConfig,
    facts: HardwareFacts,
    flops: float,
    is_training: bool,
    saved_settings: Mapping[str, Any] | None,
) -> Settings:
    """Set the layout keys, and resolve `auto` for the device, the precision and compilation."""
    settings = _apply_cluster_facts(settings, facts)
    reused_layout = {}
    if saved_settings is not None:
        reused_layout = layout_planning.find_reusable_layout(settings, saved_settings)
    if is_training:
        constraints = settings.fill(reused_layout)
    else:  # Evaluation has little state to offload, and is planned as a job of no steps.
        evaluation_layout = {**_NO_MODEL_PARALLELISM, "train.offload": "none"}
        constraints = settings.without("train.steps").fill(evaluation_layout)

    replica = derive_replica_settings(constraints)
    replica_flops = flops * (replica.parallel.ranks / facts.rank_count)
    chosen = choose_layout(replica, config, facts.hardware, replica_flops, facts.local_rank_count)
    planned = settings.replace(chosen.without(*_WHOLE_JOB_KEYS).given())

    chosen_keys = get_effective_layout(planned).keys() - settings.given().keys()
    if is_training and chosen_keys and not reused_layout:
        log.info(f"The planner chose {format_layout(chosen)}.")
    layout_planning.report_newly_unused_keys(settings, planned)
    if is_training:
        layout_planning.report_memory_shortfall(chosen, config, facts)
    return planned


def _plan_expert_kernel(
    settings: Settings,
    config: ModelConfig,
    saved_settings: Mapping[str, Any] | None,
    select_expert_kernel: Callable[[Settings], str],
) -> Settings:
    """Set `moe.kernel` for experts on a GPU. On the same device, a resumed run keeps its kernel."""
    is_on_gpu = settings.train.device == "cuda"
    if not config.experts or not (is_on_gpu or "moe.kernel" in settings.given()):
        return settings
    if saved_settings and saved_settings.get("cluster.device") == settings.cluster.device:
        settings = settings.fill({"moe.kernel": saved_settings.get("moe.kernel", "pytorch")})
    return settings.replace({"moe.kernel": select_expert_kernel(settings)})


# Step 5: freeze.


def _freeze_settings(plan: Callable[[], Settings], run_on_rank_zero: RankZeroRunner) -> Settings:
    """Run `plan` on rank 0 only, so that hosts with different hardware get the same settings.

    The trainer runs with the result and saves it. After a restart or a rescale, step 4 starts
    again from `Job.settings`, which does not contain the result.
    """
    return run_on_rank_zero(plan)
