"""Classification of rank failures, and the choice of the rank that is reported."""

import subprocess
import sys

import pytest
from torch.distributed import DistBackendError, DistNetworkError

from shardwright.launch.elastic.failure import Failure
from shardwright.launch.elastic.stack_dumps import parse_main_thread_frames

ABORTING_PROGRAM = """
import faulthandler, os, threading, time
faulthandler.enable()
threading.Thread(target=time.sleep, args=[60], daemon=True).start()
def abort_process():
    os.abort()
abort_process()
"""


def test_an_aborted_process_has_its_python_stack(tmp_path):
    command = [sys.executable, "-c", ABORTING_PROGRAM]
    dump = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path).stderr
    frames = parse_main_thread_frames(dump)
    assert [frame.rpartition(" in ")[2] for frame in frames] == ["<module>", "abort_process"]


NCCL_PREFIX = "NCCL error in: /pytorch/torch/csrc/distributed/c10d/NCCLUtils.cpp:94, "
NCCL_OUT_OF_MEMORY = (
    f"{NCCL_PREFIX}unhandled cuda error\nLast error:\nCuda failure 2 'out of memory'"
)
NCCL_SHARED_MEMORY = (
    f"{NCCL_PREFIX}unhandled system error\nncclSystemError: System call (e.g. socket, malloc) or "
    "external library call failed or device error.\nLast error:\nError: failed to extend "
    "/dev/shm/nccl-a1 to 9637892 bytes, error: No space left on device (28)"
)
GLOO_LOST_PEER = "[/pytorch/third_party/gloo/gloo/transport/tcp/pair.cc:547] Connection closed"


def wrap_error(cause):
    """Wrap `cause` as a pipeline stage does."""
    error = RuntimeError("[Stage 1] failed to run forward")
    error.__cause__ = cause
    return error


@pytest.mark.parametrize(
    ("error", "expected_kind", "expected_text"),
    [
        (DistBackendError(NCCL_OUT_OF_MEMORY), "final", "NCCL ran out of GPU memory"),
        (wrap_error(DistBackendError(NCCL_OUT_OF_MEMORY)), "final", "NCCL ran out of GPU memory"),
        (RuntimeError("NCCL Send failed\nFailed to CUDA calloc 8 bytes"), "final", "GPU memory"),
        (DistBackendError(NCCL_SHARED_MEMORY), "final", "--shm-size"),
        (DistBackendError(f"{NCCL_PREFIX}invalid usage"), "error", "invalid usage"),
        (DistNetworkError("failed to listen: address already in use"), "error", "already in use"),
        (RuntimeError("the skip connection has the wrong shape"), "error", "skip connection"),
        (RuntimeError("database socket: connection refused"), "error", "database"),
        (RuntimeError("this loss supports neither gloo nor nccl: timed out"), "error", "this loss"),
        (ConnectionResetError("connection reset by peer"), "error", "ConnectionResetError"),
        (wrap_error(RuntimeError(GLOO_LOST_PEER)), "peer", "Connection closed"),
        (RuntimeError("NCCL Recv failed: remote process exited"), "peer", "remote process"),
        (DistBackendError("Watchdog caught collective operation timeout"), "peer", "Watchdog"),
        (wrap_error(RuntimeError("CUDA error: uncorrectable ECC error")), "device", "ECC"),
    ],
)
def test_an_error_is_classified_by_its_cause(error, expected_kind, expected_text):
    with pytest.raises(type(error)) as caught:
        raise error
    failure = Failure.from_exception(caught.value, "rank 0", 0, False)
    assert failure.kind == expected_kind
    assert expected_text in failure.message


# Two forked ranks. Rank 0 aborts, and rank 1 never returns.
WORKER_GROUP_PROGRAM = """
import ctypes, pickle, os, sys, threading, time
from pathlib import Path
import torch.distributed as dist
from shardwright.launch import worker
from shardwright.launch.elastic.worker_group import WorkerGroup
from shardwright.runtime.control_channel import ControlChannel, WorkerPhase
from shardwright.settings.load import load_settings

directory = Path(sys.argv[1])
channel = ControlChannel(directory, is_supervised=True)

def hang_forever():
    (directory / "hanging").touch()
    time.sleep(600)

def abort_in_main_thread():
    os.abort()

def run_watchdog():
    deadline = time.monotonic() + 30
    while channel.read_state(0).phase != WorkerPhase.WAITING and time.monotonic() < deadline:
        time.sleep(0.01)
    libc = ctypes.CDLL(None)
    libc.pthread_create(ctypes.byref(ctypes.c_void_p()), None, libc.abort, None)

def abort_in_collective():
    threading.Thread(target=run_watchdog).start()
    dist.barrier()

def run_task(task, job, rendezvous, channel):
    with worker.enter_world(job, rendezvous, channel, task) as world:
        if world.rank == 1:
            hang_forever()
        while not (directory / "hanging").exists():
            time.sleep(0.01)
        globals()[sys.argv[2]]()

worker.run_task = run_task
job = worker.ProbeJob(load_settings({"train.device": "cpu"}, {}))
(directory / worker.JOB_FILE_NAME).write_bytes(pickle.dumps(job))
rendezvous = (directory / "rendezvous").as_uri()
attempt = worker.Attempt("probe", channel, directory, range(2), 2, rendezvous, {})
print(WorkerGroup(attempt, 10).run_workers(False, time.sleep).message)
"""


@pytest.mark.parametrize(
    ("abort_function", "expected_start", "expected_frame"),
    [
        ("abort_in_main_thread", "rank 0 was killed by SIGABRT, at:", "in abort_in_main_thread"),
        ("abort_in_collective", "rank 1 stopped responding, at:", "in hang_forever"),
    ],
)
def test_a_watchdog_abort_blames_the_hung_rank(
    tmp_path, abort_function, expected_start, expected_frame
):
    command = [sys.executable, "-c", WORKER_GROUP_PROGRAM, tmp_path, abort_function]
    message = subprocess.check_output(command, text=True, cwd=tmp_path)
    assert message.startswith(expected_start)
    assert expected_frame in message
