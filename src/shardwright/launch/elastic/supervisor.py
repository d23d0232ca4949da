"""The supervisor of a host: it starts the job's ranks, and restarts them after a failure."""

import contextlib
import itertools
import logging
import pickle
import shutil
import signal
import time
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import cloudpickle

from shardwright.checkpoint.run_directory import RunDirectory
from shardwright.errors import InputError, RunError
from shardwright.job import host_fingerprint
from shardwright.job.preparation import Job
from shardwright.job.results import TrainResult
from shardwright.launch.elastic.failure import Failure, RestartBudget
from shardwright.launch.elastic.fork_server import ForkServer
from shardwright.launch.endpoint import Endpoint, SupervisorStore, is_leader
from shardwright.launch.job_secret import get_secret_path
from shardwright.launch.temporary_directories import create_control_channel
from shardwright.launch.worker import JOB_FILE_NAME, Attempt, ProbeJob, handle_stop_signals
from shardwright.layout.rules import check_layout
from shardwright.observe import console, display, events
from shardwright.runtime.control_channel import RESCALE_REQUEST, STOP_REQUEST, ControlChannel
from shardwright.settings.schema import TrainSettings

if TYPE_CHECKING:
    from shardwright.launch.elastic.rendezvous import HostRendezvous

log = logging.getLogger(__name__)

_POLL_SECONDS = 0.5
_ROOT_CAUSE_POLL_SECONDS = 0.2


def supervise_task(
    task: str,
    train_settings: TrainSettings,
    prepare_job: Callable[[], Job | ProbeJob],
    endpoint: Endpoint | None,
) -> Any:
    """Run `task` on `parallel.ranks` ranks over all hosts, and return their result.

    `endpoint` is the rendezvous address, or None if the job has a single host.
    """
    with contextlib.ExitStack() as stack:
        channel = stack.enter_context(create_control_channel(is_supervised=True))
        fork_server = stack.enter_context(contextlib.closing(ForkServer(channel, train_settings)))
        job = prepare_job()  # while the fork server imports PyTorch
        channel.first_attempt_time = time.time()
        stack.enter_context(
            handle_stop_signals(
                lambda signal_number: _handle_stop_signal(signal_number, task, channel)
            )
        )
        _serialize_job(job, channel.directory / JOB_FILE_NAME)
        if task == "train":
            stack.callback(display.restore_terminal)
        hosts = None
        if endpoint:
            hosts = _create_host_rendezvous(task, job, endpoint)
            stack.callback(hosts.close)
        return Supervisor(task, job, channel, fork_server, hosts).run_attempts()


def _serialize_job(job: Job | ProbeJob, path: Path) -> None:
    """A script's classes and functions are pickled by value, so it needs no `__main__` guard."""
    try:
        with path.open("wb") as file:
            cloudpickle.dump(job, file)
    except (TypeError, RuntimeError, pickle.PicklingError) as error:
        raise InputError(
            f"the model, loss and dataset must be picklable to reach the ranks ({error}); "
            "pass a function that builds the model, or run under torchrun"
        ) from None


def _handle_stop_signal(signal_number: int, task: str, channel: ControlChannel) -> None:
    """A scheduler may send several signals, so only a repeated SIGINT aborts training."""
    if task != "train" or (signal_number == signal.SIGINT and channel.has_request(STOP_REQUEST)):
        raise KeyboardInterrupt
    if not channel.has_request(STOP_REQUEST):
        log.info("Stopping after this step. A second Ctrl-C ends the job without saving.")
    channel.send_request(STOP_REQUEST)


def _create_host_rendezvous(task: str, job: Job | ProbeJob, endpoint: Endpoint) -> "HostRendezvous":
    from shardwright.launch.elastic.rendezvous import HostRendezvous

    settings = job.settings
    min_hosts = max_hosts = settings.cluster.hosts
    if isinstance(job, Job):
        if task == "train":
            min_hosts = _find_min_host_count(job)
        fingerprint = host_fingerprint.fingerprint_job(job)
    else:
        fingerprint = host_fingerprint.fingerprint_settings(settings)
    log.info(
        f"Waiting for {console.format_plural(max_hosts, 'host')} at {endpoint}; "
        f"the job needs {min_hosts}."
    )
    return HostRendezvous(
        endpoint,
        range(min_hosts, max_hosts + 1),
        settings.recovery.host_timeout,
        fingerprint | {"task": task},
        get_secret_path(task, settings),
    )


def _find_min_host_count(job: Job) -> int:
    """Return the host count down to which the layout is valid and cluster.min_hosts is met."""
    settings = job.settings
    host_count = settings.cluster.hosts
    ranks_per_host = settings.parallel.ranks // host_count
    lower_bound = settings.cluster.min_hosts or host_count // 2 + 1
    with contextlib.suppress(InputError):
        while host_count > lower_bound:
            rank_count = ranks_per_host * (host_count - 1)
            check_layout(settings.replace({"parallel.ranks": rank_count}), job.model.config)
            host_count -= 1
    return host_count


class Supervisor:
    """Runs attempts until one has a result or the restart budget is exhausted.

    Only the "train" task is restarted. `hosts` is None if the job has a single host.
    """

    def __init__(
        self,
        task: str,
        job: Job | ProbeJob,
        channel: ControlChannel,
        fork_server: ForkServer,
        hosts: "HostRendezvous | None",
    ) -> None:
        settings = job.settings
        self.task = task
        self.channel = channel
        self.fork_server = fork_server
        self.hosts = hosts
        self.ranks_per_host = settings.parallel.ranks // (settings.cluster.hosts if hosts else 1)
        self.run_directory = RunDirectory.from_settings(settings) if task == "train" else None
        self.restart_budget = RestartBudget(settings.recovery.restarts if task == "train" else 0)

    def run_attempts(self) -> Any:
        """Return the task's result. Raises InputError or RunError if it cannot be restarted."""
        for attempt_index in itertools.count():
            attempt = self._create_attempt(attempt_index)
            if attempt is None:
                assert self.run_directory
                step = self._find_latest_checkpoint_step()
                return TrainResult(self.run_directory.path, step, False, interrupted=True)
            self.fork_server.start_attempt(attempt)
            result = self._wait_for_result()
            if not isinstance(result, Failure):
                return result
            last_step = max(self.channel.read_heartbeat(rank).step for rank in attempt.ranks)
            failure = result._replace(step=last_step)
            if self.hosts:
                failure = self.hosts.agree_on_failure(failure)
            self._handle_failure(failure, attempt)
            shutil.rmtree(attempt.directory)

    def _create_attempt(self, attempt_index: int) -> Attempt | None:
        """Return None if a stop is requested during the rendezvous of the hosts."""
        channel = self.channel
        channel.clear_attempt_files()
        channel.failure_count = self.restart_budget.failure_count
        channel.is_restart = attempt_index > 0
        directory = channel.directory / f"attempt-{attempt_index}"
        directory.mkdir()
        rendezvous: str | SupervisorStore
        if self.hosts:
            environment = self.hosts.join_next_round(lambda: channel.has_request(STOP_REQUEST))
            if environment is None:
                return None
            host_index, host_count = self.hosts.host_index, self.hosts.host_count
            rendezvous = self.hosts.get_rank_store()
        else:
            environment = {}
            host_index, host_count = 0, 1
            rendezvous = (directory / "rendezvous").as_uri()
        ranks = range(host_index * self.ranks_per_host, (host_index + 1) * self.ranks_per_host)
        world_size = host_count * self.ranks_per_host
        return Attempt(self.task, channel, directory, ranks, world_size, rendezvous, environment)

    def _wait_for_result(self) -> Any:
        """Return the result of the local ranks, or a `Failure` of any host."""
        while (result := self.fork_server.poll_result(_POLL_SECONDS)) is None:
            host_status = self.hosts.poll_hosts() if self.hosts else False
            if isinstance(host_status, Failure):
                result = self.fork_server.cancel_attempt()
                if result and not isinstance(result, Failure):
                    return result  # the other host has left because the job is complete
                return host_status
            if host_status:
                self.channel.send_request(RESCALE_REQUEST)
        if self.hosts and isinstance(result, Failure) and result.kind == "peer":
            # Another host either reports the root cause, or times out and is the root cause.
            deadline = time.monotonic() + self.hosts.host_timeout + 2
            while time.monotonic() < deadline:
                if isinstance(host_status := self.hosts.poll_hosts(), Failure):
                    return host_status
                time.sleep(_ROOT_CAUSE_POLL_SECONDS)
        return result

    def _find_latest_checkpoint_step(self) -> int:
        if self.run_directory is None:
            return 0
        try:
            return max(self.run_directory.checkpoints.list_steps(), default=0)
        except Exception:  # the storage may be the cause of the failure
            return 0

    def _handle_failure(self, failure: Failure, attempt: Attempt) -> None:
        """Report `failure`, and raise it unless the job may restart."""
        if failure.kind == "rescale":
            message = "A host is joining, so the ranks restart with a new rendezvous."
            log.warning(message)
            self._record_event("regroup", failure.step, message)
            return
        checkpoint_step = self._find_latest_checkpoint_step()
        is_local = failure.rank in attempt.ranks
        try:
            self.restart_budget.record_failure(failure, checkpoint_step, is_local)
        except (InputError, RunError) as error:
            self._record_event("failure", failure.step, str(error))
            raise
        message = f"Restarting: {failure.message}"
        log.warning(message)
        self._record_event("restart", failure.step, message)

    def _record_event(self, kind: str, step: int, message: str) -> None:
        """Append an event to the run's logs, on the first host only."""
        if self.run_directory is None or not is_leader(self.hosts.endpoint if self.hosts else None):
            return
        logs_directory = self.run_directory.logs_directory
        if logs_directory.is_dir():
            events.record_event(logs_directory, kind, step, message, append_to_log=True)
