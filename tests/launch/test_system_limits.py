"""Limits of the operating system and devices, and the classification of their errors."""

import errno
import random

import pytest
import torch

import shardwright
from shardwright import files
from shardwright.errors import InputError
from shardwright.job.custom_task import CustomTask, DatasetSampler
from shardwright.launch.elastic.failure import Failure
from shardwright.layout import hardware
from shardwright.objectives.custom.data_loader import MicroBatchLoader
from shardwright.settings.load import load_settings


@pytest.mark.parametrize(
    ("cgroup_line", "limit_path"),
    [
        ("0::/slurm/job_7/step_0", "/sys/fs/cgroup/slurm/job_7/memory.max"),
        ("0::/", "/sys/fs/cgroup//memory.max"),
        ("4:memory:/job_7/task_0", "/sys/fs/cgroup/memory/job_7/memory.limit_in_bytes"),
    ],
)
def test_host_memory_respects_any_enclosing_cgroup_limit(monkeypatch, cgroup_line, limit_path):
    file_contents = {"/proc/self/cgroup": f"3:cpu:/other\n{cgroup_line}\n", limit_path: "1000\n"}
    monkeypatch.setattr(hardware, "_read_text", lambda path: file_contents.get(path, "max\n"))
    assert hardware.get_host_memory_bytes() == 1000


def test_a_file_system_without_locks_is_reported(monkeypatch, tmp_path):
    def fail_to_lock(*_):
        raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr(files.fcntl, "flock", fail_to_lock)
    with pytest.raises(InputError, match="without locks"), files.lock_file(tmp_path / "lock"):
        pass


@pytest.mark.parametrize(
    ("error", "expected_kind"),
    [
        (RuntimeError("cannot restore the state"), "error"),
        (RuntimeError("at tl.store(out, x): bad type"), "error"),
        (RuntimeError("CUDA error: illegal address. The CUDA driver logged this"), "error"),
        (RuntimeError("CUDA error: uncorrectable NVLink error detected"), "device"),
        (RuntimeError("[gloo/transport/tcp/pair.cc] Connection reset by peer"), "peer"),
        (torch.distributed.DistStoreError("wait timeout"), "peer"),
    ],
)
def test_errors_are_classified_by_failure_kind(error, expected_kind):
    with pytest.raises(RuntimeError) as caught:
        raise error
    assert Failure.from_exception(caught.value, "rank 0", 0, False).kind == expected_kind


def test_reading_samples_preserves_the_callers_rng_states():
    loader = MicroBatchLoader(CustomTask(None, None), load_settings({}, {}))
    initial_states = random.getstate(), torch.get_rng_state().tolist()
    (batch,) = loader.load_batches(
        DatasetSampler([5, 6], None), 0, 2, lambda first, count: [range(first, count)]
    )
    assert batch.tolist() == [5, 6]
    assert (random.getstate(), torch.get_rng_state().tolist()) == initial_states


@pytest.mark.parametrize("assignment", ["parallel.zero=3", "parallel.tp=2", "train.recompute=full"])
def test_settings_that_conflict_with_cuda_graphs_are_rejected(assignment):
    key, value = assignment.split("=")
    settings = {key: value, "model.source": "30m", "train.cuda_graphs": "on"}
    with pytest.raises(InputError, match=f"cuda_graphs needs {key}"):
        shardwright.make_plan(settings, cluster={"device": "h100"})
