"""The entry point of a rank, under Shardwright's supervisor or an external launcher."""

import contextlib
import faulthandler
import multiprocessing
import os
import pickle
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

from shardwright.launch.elastic.failure import Failure
from shardwright.launch.endpoint import SupervisorStore, configure_gloo_interface
from shardwright.launch.job_secret import get_secret_path
from shardwright.launch.parent_death import wait_for_close_and_kill_group
from shardwright.launch.temporary_directories import create_control_channel
from shardwright.layout.hardware import get_local_world_size
from shardwright.observe import console
from shardwright.runtime.control_channel import (
    STOP_REQUEST,
    ControlChannel,
    WorkerPhase,
    WorkerState,
)
from shardwright.settings.schema import Settings

STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1, signal.SIGHUP)
DUMP_STACK_SIGNAL = signal.SIGUSR2
JOB_FILE_NAME = "job"  # the pickled job, in the control channel's directory


@dataclass
class ProbeJob:
    """The job of the `probe` task, which needs no model or data."""

    settings: Settings


class Attempt(NamedTuple):
    """One start of a job's ranks, as seen from this host. Each restart is a new attempt."""

    task: str  # "train", "evaluate", "verify" or "probe"
    channel: ControlChannel
    directory: Path  # for each rank's result and stack dump
    ranks: range  # those of this host
    world_size: int
    rendezvous: str | SupervisorStore
    environment: dict[str, str]  # additional variables for the ranks

    @property
    def is_multi_host(self) -> bool:
        return len(self.ranks) < self.world_size

    def format_rank(self, rank: int) -> str:
        return console.format_rank_name(rank, self.is_multi_host)

    def get_result_path(self, rank: int) -> Path:
        return self.directory / f"result-{rank}"

    def get_stack_dump_path(self, rank: int) -> Path:
        return self.directory / f"stack-{rank}"


@contextlib.contextmanager
def handle_stop_signals(callback: Callable[[int], None]) -> Iterator[None]:
    """Call `callback(signal_number)` on each of `STOP_SIGNALS`, if this is the main thread."""
    previous_handlers = {}
    if threading.current_thread() is threading.main_thread():
        for signal_number in STOP_SIGNALS:
            if signal_number == signal.SIGHUP and signal.getsignal(signal_number) == signal.SIG_IGN:
                continue  # the process runs under nohup
            previous_handlers[signal_number] = signal.signal(
                signal_number, lambda received, _: callback(received)
            )
    try:
        yield
    finally:
        for signal_number, handler in previous_handlers.items():
            signal.signal(signal_number, handler)


def set_default_environment() -> None:
    """Set defaults for PyTorch's environment variables. Call this before importing PyTorch."""
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # otherwise the profiler prints on every rank
    # Expandable segments reduce fragmentation, and so failed allocations near a GPU's capacity.
    if not {"PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF"} & os.environ.keys():
        os.environ["PYTORCH_ALLOC_CONF"] = "expandable_segments:True"


@contextlib.contextmanager
def enter_world(
    job: Any, rendezvous: str | SupervisorStore, channel: ControlChannel, task: str = "train"
) -> Iterator[Any]:
    """Join the job's other ranks, and yield the `World`.

    `rendezvous` is a supervisor's store, a file URL, or `env://` under an external launcher.
    """
    from shardwright.launch.elastic.state_publisher import publish_worker_state
    from shardwright.launch.rank_rendezvous import connect_to_launcher, connect_to_supervisor
    from shardwright.parallel.bootstrap import Rendezvous
    from shardwright.parallel.world import join_world

    settings = job.settings
    connection: str | Rendezvous
    if isinstance(rendezvous, SupervisorStore):
        connection = connect_to_supervisor(rendezvous)
    elif rendezvous == "env://":
        configure_gloo_interface()
        secret_path = get_secret_path(task, settings)
        connection = connect_to_launcher(secret_path, settings.recovery.host_timeout)
    else:
        connection = rendezvous
    declared_local_size = get_local_world_size()
    with join_world(settings.train, connection) as world, contextlib.ExitStack() as stack:
        if channel.is_supervised:  # the supervisors have compared fingerprints in their rendezvous
            if world.size > 1:
                stack.enter_context(publish_worker_state(channel, world))
        elif declared_local_size < world.size and not isinstance(job, ProbeJob):
            _check_host_fingerprints(job, world)
        yield world


def _check_host_fingerprints(job: Any, world: Any) -> None:
    """Raise on every rank if any rank has other code, settings or data than rank 0."""
    from shardwright.job import host_fingerprint

    local_fingerprint = host_fingerprint.fingerprint_job(job)
    first_fingerprint = world.run_on_rank_zero(lambda: local_fingerprint)
    difference = host_fingerprint.describe_host_difference(local_fingerprint, first_fingerprint)
    differences = world.gather_objects(difference)
    host_fingerprint.raise_on_difference(next(filter(None, differences), None))


@contextlib.contextmanager
def open_unsupervised_channel(handles_stop_signals: bool) -> Iterator[ControlChannel]:
    """Create the control channel of a rank that an external launcher has started."""
    with contextlib.ExitStack() as stack:
        channel = stack.enter_context(create_control_channel(is_supervised=False))
        if handles_stop_signals:
            stack.enter_context(handle_stop_signals(lambda _: channel.send_request(STOP_REQUEST)))
        set_default_environment()
        yield channel


def run_task(
    task: str, job: Any, rendezvous: str | SupervisorStore, channel: ControlChannel
) -> Any:
    """Run `task` on this rank and return its result. `job` is a `Job` or a `ProbeJob`."""
    from shardwright.diagnostics import probe, verify
    from shardwright.training import tasks

    with enter_world(job, rendezvous, channel, task) as world:
        if task == "probe":
            return probe.probe_hardware(world)
        if task == "train":
            return tasks.train(world, job, channel)
        if task == "evaluate":
            return tasks.evaluate(world, job)
        return verify.verify_layout(world, job)


def main(attempt: Attempt, rank: int, parent_descriptor: int) -> NoReturn:
    """Run a supervised rank, write its result or `Failure` to a file, and exit.

    `parent_descriptor` is the read end of a pipe that is closed when the fork server exits.
    """
    pid = os.getpid()
    # With Python's default method, locks are named semaphores, which `os._exit` leaks, and a
    # user's process pool cannot import the functions that the job has brought by value.
    multiprocessing.set_start_method("fork", force=True)

    def request_stop(signal_number: int) -> None:
        if os.getpid() == pid:
            attempt.channel.send_request(STOP_REQUEST)
        elif signal_number == signal.SIGTERM:
            os._exit(1)  # a user's process pool inherits this handler, and ends workers by SIGTERM

    with handle_stop_signals(request_stop), attempt.get_stack_dump_path(rank).open("w") as file:
        faulthandler.enable(file)
        faulthandler.register(DUMP_STACK_SIGNAL, file)
        threading.Thread(
            target=wait_for_close_and_kill_group, args=[parent_descriptor], daemon=True
        ).start()
        result = _run_attempt(attempt, rank)
        try:
            partial_path = attempt.directory / f"partial-{rank}"
            partial_path.write_bytes(pickle.dumps(result))
            partial_path.rename(attempt.get_result_path(rank))
            sys.stdout.flush()
        finally:
            # A normal interpreter shutdown could wait for the other ranks indefinitely.
            os._exit(1 if isinstance(result, Failure) else 0)


def _run_attempt(attempt: Attempt, rank: int) -> Any:
    """Return the task's result, or a `Failure` for any exception."""
    channel = attempt.channel
    try:
        sys.path.append(os.getcwd())  # for the modules that a user's job imports; it shadows none
        with (channel.directory / JOB_FILE_NAME).open("rb") as file:
            job = pickle.load(file)
        with console.log_to_stream("stdout" if attempt.task == "train" else "stderr", rank == 0):
            return run_task(attempt.task, job, attempt.rendezvous, channel)
    except BaseException as error:
        if channel.read_state(rank).phase != WorkerPhase.EXITING:  # it failed before it joined
            channel.write_state(rank, WorkerState(WorkerPhase.EXITING))
        return Failure.from_exception(error, attempt.format_rank(rank), rank, attempt.is_multi_host)


if __name__ == "__main__":
    main(pickle.loads(Path(sys.argv[1]).read_bytes()), int(os.environ["RANK"]), int(sys.argv[2]))
