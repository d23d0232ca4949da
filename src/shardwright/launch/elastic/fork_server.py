"""The process from which ranks are forked. It imports PyTorch once, so that restarts are fast."""

import contextlib
import gc
import importlib
import os
import signal
import subprocess
import sys
from multiprocessing.connection import Connection, Pipe
from typing import Any

import psutil

from shardwright.launch.elastic.failure import Failure
from shardwright.launch.elastic.worker_group import WorkerGroup
from shardwright.launch.parent_death import kill_group_on_close
from shardwright.launch.worker import (
    DUMP_STACK_SIGNAL,
    Attempt,
    handle_stop_signals,
    set_default_environment,
)
from shardwright.runtime.control_channel import STOP_REQUEST, ControlChannel
from shardwright.settings.schema import TrainSettings

_POLL_SECONDS = 0.5
_PRELOADED_MODULES = (
    "shardwright.training.tasks",
    "shardwright.diagnostics.probe",
    "shardwright.diagnostics.verify",
)


class ForkServer:
    """The supervisor's handle to the fork server, which runs one attempt at a time.

    The server is a new interpreter, so that the caller's threads are not in the forked process.
    """

    def __init__(self, channel: ControlChannel, train_settings: TrainSettings) -> None:
        self._startup_message = (channel, train_settings)
        self._has_started_attempt = False
        self._start_process()

    def _start_process(self) -> None:
        self._connection, child_connection = Pipe()
        child_pipe, self._parent_pipe = Pipe(duplex=False)  # the child ends when this is closed
        self._was_stopped = False
        # The working directory is left out, because a file in it could shadow a module.
        import_path = os.pathsep.join(entry for entry in sys.path if entry and entry != os.getcwd())
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", __name__, str(child_connection.fileno())],
            stdin=subprocess.DEVNULL,
            env={**os.environ, "PYTHONPATH": import_path},
            pass_fds=[child_connection.fileno(), child_pipe.fileno()],
            start_new_session=True,
        )
        kill_group_on_close(child_pipe.fileno(), self._process.pid)
        child_pipe.close()
        child_connection.close()
        self._connection.send(self._startup_message)

    def start_attempt(self, attempt: Attempt) -> None:
        """Fork the ranks of `attempt`, from a new server if the previous one has exited."""
        if self._process.poll() is not None:
            self._start_process()
        self._has_started_attempt = True
        self._connection.send(attempt)

    def poll_result(self, timeout_seconds: float) -> Any:
        """Return the attempt's result or `Failure`, or None if it runs past `timeout_seconds`."""
        try:
            return self._connection.recv() if self._poll_reply(timeout_seconds) else None
        except (EOFError, OSError):
            exit_code = self._process.wait()
            return Failure("killed", f"the fork server exited with {exit_code}")

    def cancel_attempt(self) -> Any:
        """Kill the ranks. Return their result or `Failure` if they had already ended, else None."""
        with contextlib.suppress(EOFError, OSError):
            self._connection.send(None)
            while not self._poll_reply(_POLL_SECONDS):
                pass
            return self._connection.recv()

    def _poll_reply(self, timeout_seconds: float) -> bool:
        """Wait for a reply, and continue the fork server if it stays stopped by a signal.

        Two polls must find it stopped, so that a scheduler can suspend all processes in turn.
        """
        if self._connection.poll(timeout_seconds):
            return True
        is_stopped = psutil.Process(self._process.pid).status() == psutil.STATUS_STOPPED
        if is_stopped and self._was_stopped:
            self._process.send_signal(signal.SIGCONT)
        self._was_stopped = is_stopped
        return False

    def close(self) -> None:
        self._connection.close()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(1 if self._has_started_attempt else 0)
        self._process.kill()  # this closes the pipes of any remaining ranks, which kills them
        self._process.wait()
        self._parent_pipe.close()


def _preload_modules(train_settings: TrainSettings) -> None:
    set_default_environment()
    # With this, torch.cuda.is_available() does not initialize the driver.
    os.environ.setdefault("PYTORCH_NVML_BASED_CUDA_CHECK", "1")
    gc.disable()  # imports create many objects and no garbage
    for module_name in _PRELOADED_MODULES:
        importlib.import_module(module_name)
    from shardwright.runtime import torch_compat

    if train_settings.compile == "on":
        torch_compat.preload_compiler()
    gc.freeze()
    gc.enable()


def main(connection: Connection) -> None:
    """Run each attempt that arrives on `connection`, until the supervisor closes it."""
    channel, train_settings = connection.recv()
    signal.signal(DUMP_STACK_SIGNAL, signal.SIG_IGN)
    with handle_stop_signals(lambda _: channel.send_request(STOP_REQUEST)):
        _preload_modules(train_settings)
        os.register_at_fork(after_in_child=connection.close)
        uses_gpus = train_settings.device != "cpu"
        with contextlib.suppress(EOFError, OSError):
            while True:
                attempt = connection.recv()
                if attempt is None:  # the cancellation of an attempt that has ended
                    continue
                workers = WorkerGroup(attempt, train_settings.timeout)
                connection.send(workers.run_workers(uses_gpus, connection.poll))
    os._exit(0)


if __name__ == "__main__":
    main(Connection(int(sys.argv[1])))
