"""The steps that the API functions share: read the settings, then start or join the ranks.

Most imports are inside the functions, so that importing the package stays fast.
"""

import contextlib
import errno
import os
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

from shardwright.errors import InputError, RunError
from shardwright.launch.endpoint import (
    Endpoint,
    get_process_rank,
    has_external_launcher,
    is_leader,
    open_endpoint,
)
from shardwright.launch.schedulers import slurm_environment
from shardwright.layout.hardware import count_cores
from shardwright.observe import console
from shardwright.settings import rules
from shardwright.settings.load import SettingsSource
from shardwright.settings.schema import Settings

if TYPE_CHECKING:
    from shardwright.job.preparation import Job
    from shardwright.launch.worker import ProbeJob

# One of these exists if the host has a GPU driver: NVIDIA's, AMD's or that of WSL.
_GPU_DRIVER_PATHS = ("/dev/nvidiactl", "/proc/driver/nvidia", "/dev/kfd", "/dev/dxg")
_MAX_PROBE_CPU_RANKS = 8


def read_settings(source: SettingsSource, sections: Mapping[str, Any]) -> Settings:
    """Load the settings, with the values that Slurm or an external launcher implies."""
    from shardwright.job import settings_resolution

    # This may set the variables of an external launcher, so it comes first.
    scheduler_defaults = slurm_environment.apply_slurm_environment()
    world_size = int(os.environ["WORLD_SIZE"]) if has_external_launcher() else None
    return settings_resolution.load_request(source, sections, scheduler_defaults, world_size)


def read_training_settings(source: SettingsSource, sections: Mapping[str, Any]) -> Settings:
    """As `read_settings`, with the default `run.dir` and the edits of its `settings.toml`."""
    from shardwright.job import settings_resolution

    requested = read_settings(source, sections)
    with translate_os_errors():
        requested = settings_resolution.apply_default_run_directory(requested)
    return apply_saved_settings(requested, source)


def apply_saved_settings(requested: Settings, source: SettingsSource) -> Settings:
    """Add the edits of the `settings.toml` in any `run.dir` to the settings read from `source`."""
    from shardwright.job import settings_resolution

    with log_on_rank_zero("stdout"), translate_os_errors():
        return settings_resolution.apply_saved_edits(requested, source)


def log_on_rank_zero(stream_name: str) -> contextlib.AbstractContextManager[Any]:
    """Print log messages to "stdout" or "stderr", unless this process is a rank other than 0."""
    return console.log_to_stream(stream_name, enabled=get_process_rank() == 0)


@contextlib.contextmanager
def translate_os_errors() -> Iterator[None]:
    """Convert an OSError to an error that is shown without a traceback.

    An error about a file becomes an InputError that names the file, unless the disk is full.
    """
    try:
        yield
    except OSError as error:
        if error.filename is None or error.errno in (errno.ENOSPC, errno.EDQUOT):
            raise RunError(str(error)) from error
        raise InputError(f"{error.filename}: {error.strerror}") from None


@contextlib.contextmanager
def open_rendezvous_endpoint(settings: Settings) -> Iterator[Endpoint | None]:
    """Yield the endpoint if this is one of several hosts that each start their ranks, else None."""
    if has_external_launcher() or not settings.cluster.address:
        yield None
        return
    rules.require_keys(settings, "cluster.hosts")
    host_count = settings.cluster.hosts
    rules.check_host_count(settings, host_count)
    if settings.parallel.ranks % host_count:
        raise InputError(
            f"parallel.ranks counts over all {host_count} hosts, so must be a multiple of that"
        )
    with open_endpoint(settings.cluster.address) as endpoint:
        yield endpoint


@contextlib.contextmanager
def lock_run_directory(settings: Settings) -> Iterator[Endpoint | None]:
    """Open the rendezvous endpoint, and lock the run directory on the first rank or host."""
    from shardwright.checkpoint.run_directory import RunDirectory

    with contextlib.ExitStack() as stack:
        stack.enter_context(log_on_rank_zero("stdout"))
        endpoint = stack.enter_context(open_rendezvous_endpoint(settings))
        if is_leader(endpoint):
            with translate_os_errors():
                stack.enter_context(RunDirectory.from_settings(settings).acquire_lock())
        yield endpoint


def run_job(
    task: str,
    requested: Settings,
    prepare: "Callable[[], Job | ProbeJob]",
    endpoint: Endpoint | None,
) -> Any:
    """Run `task` on the job that `prepare` returns, and return its result.

    Under an external launcher, this process is a rank. Otherwise it supervises the ranks.
    """

    def prepare_with_devices() -> "Job | ProbeJob":
        with translate_os_errors():
            return _assign_devices(prepare(), endpoint)

    if has_external_launcher():
        from shardwright.launch.worker import open_unsupervised_channel, run_task

        job = prepare_with_devices()
        with open_unsupervised_channel(handles_stop_signals=task == "train") as channel:
            return run_task(task, job, "env://", channel)

    from shardwright.launch.elastic.supervisor import supervise_task

    return supervise_task(task, requested.train, prepare_with_devices, endpoint)


def _assign_devices(job: "Job | ProbeJob", endpoint: Endpoint | None) -> "Job | ProbeJob":
    """Count this host's devices, and resolve the job's `parallel.ranks` for them."""
    from shardwright.job.layout_planning import find_previous_rank_count
    from shardwright.job.preparation import Job
    from shardwright.job.settings_resolution import plan_rank_count

    if has_external_launcher():
        return job
    gpu_count = _count_gpus(job.settings)
    is_multi_host = endpoint is not None
    if not isinstance(job, Job):
        job.settings = plan_rank_count(
            job.settings, None, _MAX_PROBE_CPU_RANKS, gpu_count, is_multi_host
        )
        return job

    previous_rank_count = 0
    if job.is_training and not is_multi_host:
        job.device_count = gpu_count or count_cores()
        if job.is_resumed:
            device_type = "cuda" if gpu_count else "cpu"
            previous_rank_count = find_previous_rank_count(
                job.settings, device_type, job.device_count
            )
    job.settings = plan_rank_count(
        job.settings,
        job.model.config,
        job.batch_sequence_count,
        gpu_count,
        is_multi_host,
        previous_rank_count,
    )
    return job


def _count_gpus(settings: Settings) -> int:
    """Return the number of usable GPUs. Without a driver, torch is not imported."""
    if settings.train.device == "cpu" or not any(map(os.path.exists, _GPU_DRIVER_PATHS)):
        return 0
    import torch

    return torch.cuda.device_count()
