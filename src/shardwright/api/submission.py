"""`submit`: validating a job before it waits in a queue, and writing it for a scheduler."""

import dataclasses
import json
import math
import os
import re
from pathlib import Path
from typing import Any

from shardwright.architectures.presets import PRESETS
from shardwright.errors import InputError
from shardwright.launch.launcher import translate_os_errors
from shardwright.launch.schedulers.kubernetes import KubernetesOptions
from shardwright.launch.schedulers.slurm_script import SlurmOptions, submit_script
from shardwright.layout.hardware import check_device_name
from shardwright.layout.rules import check_layout
from shardwright.settings import rules
from shardwright.settings.load import SettingsSource, load_settings
from shardwright.settings.run_record import RECORD_NAME
from shardwright.settings.schema import Settings

SCHEDULERS = {"slurm": SlurmOptions, "kubernetes": KubernetesOptions}
DEFAULT_SAVE_MINUTES = 5.0
_GENERATED_MARKER = "Written by shardwright submit."


@dataclasses.dataclass
class SubmitResult:
    """A job that was written for a scheduler, and possibly queued.

    Attributes:
        file: The Slurm script or the Kubernetes manifest.
        run_dir: The run directory, as a path on the job's hosts.
        job_id: The Slurm job ID, or None if the job was only written.
    """

    file: Path
    run_dir: Path
    job_id: str | None = None


def submit(
    scheduler: str,
    settings: SettingsSource = None,
    /,
    *,
    name: str = "",
    out: str | os.PathLike[str] | None = None,
    save_minutes: float = DEFAULT_SAVE_MINUTES,
    **more: Any,
) -> SubmitResult:
    """Validate a training job, then queue it in Slurm or write a Kubernetes manifest for it.

    Args:
        scheduler: `"slurm"` or `"kubernetes"`.
        settings: The path of a TOML file, a `Settings`, or a mapping, as for `train`. The job gets
            a copy of the values, so a later edit of the file does not affect it.
        name: The job name. The default is derived from `run.dir`.
        out: The file to write. The default is `slurm.sh` in the run directory, or `NAME.json` for
            Kubernetes.
        save_minutes: The minutes that the job has to save a checkpoint when it is told to stop.
        **more: The scheduler's options, and settings by section, which override `settings`. The
            options of Slurm are `time`, `partition`, `account`, `cpus`, `sbatch` and `write_only`.
            Those of Kubernetes are `image`, `claim`, `mount`, `env`, `secret` and `resource`.

    Returns:
        The file that was written, the run directory, and the job ID if the job was queued.

    Raises:
        InputError: If an option or the settings are invalid, or `out` is an existing file that
            `submit` did not write.

    Examples:
        >>> submit("slurm", "run.toml", time="8:00:00", cluster={"hosts": 4, "devices_per_host": 8})
    """
    if scheduler not in SCHEDULERS:
        raise InputError(f"scheduler {scheduler!r} is not one of {', '.join(SCHEDULERS)}")
    if not 0 < save_minutes <= 1000:
        raise InputError("--save-minutes must be above 0, and at most 1000")
    option_names = [field.name for field in dataclasses.fields(SCHEDULERS[scheduler])]
    options = SCHEDULERS[scheduler](**{key: more.pop(key) for key in option_names if key in more})
    requested, host_count, gpus_per_host = _resolve_job_size(load_settings(settings, more))
    save_seconds = math.ceil(60 * save_minutes)
    with translate_os_errors():
        if isinstance(options, SlurmOptions):
            requested = _resolve_for_slurm(requested)
        else:
            requested = _resolve_for_kubernetes(requested, options)
        run_directory = Path(requested.run.dir)
        flags = _format_flags(requested)
        name = name or _derive_job_name(run_directory)
        if isinstance(options, KubernetesOptions):
            manifest = options.render_manifest(
                flags, name, host_count, gpus_per_host, save_seconds, _GENERATED_MARKER
            )
            manifest_path = _write_job_file(Path(out or f"{name}.json"), manifest)
            return SubmitResult(manifest_path, run_directory)
        log_path = run_directory / "logs" / "slurm.log"
        script = options.render_script(
            flags, name, host_count, gpus_per_host, save_seconds, log_path, _GENERATED_MARKER
        )
        log_path.parent.mkdir(parents=True, exist_ok=True)  # Without it, the job fails silently.
        script_path = _write_job_file(Path(out or run_directory / "slurm.sh"), script)
    job_id = None if options.write_only else submit_script(script_path)
    return SubmitResult(script_path, run_directory, job_id)


def _derive_job_name(run_directory: Path) -> str:
    return "-".join(["train", *re.findall("[a-z0-9]+", run_directory.name.lower()[-48:])])


def _resolve_job_size(requested: Settings) -> tuple[Settings, int, int]:
    """Return the settings with their rank count, the host count, and the GPUs on each host."""
    cluster, rank_count = requested.cluster, requested.parallel.ranks
    uses_cpu = requested.train.device == "cpu"
    if cluster.address:
        raise InputError("cluster.address follows from where the job is placed; leave it unset")
    if not (rank_count or cluster.devices_per_host or uses_cpu):
        raise InputError("set cluster.devices_per_host to the GPUs per host, or train.device = cpu")
    if cluster.hosts:
        host_count = cluster.hosts
    elif cluster.devices_per_host:
        host_count = max(rank_count // cluster.devices_per_host, 1)
    else:
        host_count = 1
    ranks_per_host = cluster.devices_per_host or rank_count // host_count
    if rank_count and rank_count != host_count * ranks_per_host:
        raise InputError(
            f"parallel.ranks = {rank_count} is not cluster.hosts x cluster.devices_per_host, "
            f"which is {host_count} x {ranks_per_host}"
        )
    rules.check_host_count(requested, host_count)
    values: dict[str, Any] = {"cluster.hosts": host_count}
    if ranks_per_host:
        values["parallel.ranks"] = host_count * ranks_per_host
        values["cluster.devices_per_host"] = ranks_per_host
    if not uses_cpu:
        values["train.device"] = "cuda"
    return requested.replace(values), host_count, 0 if uses_cpu else ranks_per_host


def _resolve_for_slurm(requested: Settings) -> Settings:
    """Resolve and check the paths here, because the nodes share this host's file system."""
    from shardwright.job import settings_resolution

    requested = settings_resolution.resolve_cluster_file(requested)
    requested = settings_resolution.make_paths_absolute(requested)
    requested = settings_resolution.apply_default_run_directory(requested)
    is_resumed = Path(requested.run.dir, RECORD_NAME).exists()
    _check_job(requested, opens_model=True, is_resumed=is_resumed)
    return requested


def _resolve_for_kubernetes(requested: Settings, options: KubernetesOptions) -> Settings:
    """Set `run.dir` under the mount. The paths are the container's, so none is opened here."""
    from shardwright.job.default_run_directory import compute_run_directory

    if not os.path.isabs(options.mount):
        raise InputError(f"--mount {options.mount!r} must be an absolute path")

    def join_with_mount(path: str) -> str:
        return os.path.normpath(os.path.join(options.mount, path))

    default_directory = f"runs/{Path(compute_run_directory(requested)).name}"
    run_directory = join_with_mount(requested.run.dir or default_directory)
    checkpoint_directory = Path(join_with_mount(requested.checkpoint.url or run_directory))
    is_on_volume = options.claim and checkpoint_directory.is_relative_to(options.mount)
    if not (is_on_volume or "://" in requested.checkpoint.url):
        raise InputError(
            f"checkpoints in {checkpoint_directory} would be lost with the pod: give --claim and "
            f"keep them under --mount {options.mount}, or set checkpoint.url to object storage"
        )
    check_device_name(requested.cluster.device)
    _check_job(
        requested.without("data.tokenizer", "data.cache"),
        opens_model=requested.model.source in PRESETS,
        is_resumed=False,
    )
    return requested.replace({"run.dir": run_directory})


def _check_job(requested: Settings, opens_model: bool, is_resumed: bool) -> None:
    """Run the checks of `train` that need neither the data nor a checkpoint."""
    from shardwright.job import defaults, model_source
    from shardwright.job.revision import get_pinned_source

    check_layout(requested)
    requested.data.check_sample_order()
    if is_resumed or requested.run.from_:  # Unset keys are inherited from a checkpoint.
        return
    rules.require_keys(requested, "model.source", "data.train")
    # The defaults of these keys depend on the data, so they are given values that pass the checks.
    placeholders = {"train.steps": defaults.MAX_STEP_COUNT, "optim.lr": requested.optim.min_lr}
    rules.check_training_settings(requested.fill(placeholders))
    if opens_model:
        source = get_pinned_source(requested)
        cache = defaults.get_cache_directory(requested)
        config = model_source.open_model(source, requested.data.tokenizer, cache, "random").config
        check_layout(requested.fill(defaults.compute_model_defaults(requested, config)), config)


def _format_flags(requested: Settings) -> list[str]:
    """Return every setting as a flag, so that editing their file does not affect a queued job."""
    # The scheduler provides the host count. With several hosts, the rank count follows it.
    omitted_keys = ["cluster.hosts"]
    if requested.cluster.hosts > 1:
        omitted_keys.append("parallel.ranks")
    flags = []
    for key, value in requested.without(*omitted_keys).given().items():
        if isinstance(value, dict):
            value = json.dumps(value)
        items = value if isinstance(value, list) else [value]
        if not items or any("\0" in str(item) for item in items):
            raise InputError(f"{key} = {value!r} cannot be passed on a command line")
        flags += [f"--{key.replace('_', '-')}={item}" for item in items]
    return flags


def _write_job_file(path: Path, text: str) -> Path:
    if path.exists() and _GENERATED_MARKER.encode() not in path.read_bytes():
        raise InputError(f"{path} exists and submit did not write it; name another with --out")
    path.touch(0o600)  # A URL in the settings may contain credentials.
    path.write_bytes(os.fsencode(text))
    return path.absolute()
