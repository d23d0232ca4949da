"""Multi-host jobs, with a supervisor on loopback for each host."""

import contextlib
import json
import signal
import subprocess
import time

import psutil
import pytest

import shardwright
from tests.support import harness

# Slows the steps, so that the job cannot finish before its hosts have left and joined.
SLOW_STEP_CODE = """
def run_slow_step(*args, original=engine.TrainingEngine.run_step, **kwargs):
    time.sleep(0.1)
    return original(*args, **kwargs)
engine.TrainingEngine.run_step = run_slow_step
"""


def get_listening_addresses(*hosts):
    supervisors = [psutil.Process(host.pid) for host in hosts]
    processes = [child for parent in supervisors for child in (parent, *parent.children(True))]
    connections = [item for process in processes for item in process.net_connections()]
    return {item.laddr.ip for item in connections if item.status == psutil.CONN_LISTEN}


@pytest.fixture
def flags(inputs, tmp_path):
    return {
        **inputs,
        "run.dir": tmp_path / "run",
        "train.steps": 1000,
        "train.device": "cpu",
        "optim.lr": 1e-4,
        "optim.schedule": "constant",
        "optim.warmup_steps": 0,
        "checkpoint.every": 3,
        "cluster.address": f"127.0.0.1:{harness.find_free_port()}",
        "cluster.hosts": 3,
        "cluster.devices_per_host": 1,
        "recovery.host_timeout": 6,
    }


def test_a_host_leaves_and_rejoins_and_a_mismatched_host_is_rejected(flags, tmp_path):
    env = harness.inject_code(tmp_path, SLOW_STEP_CODE)
    run_directory = flags["run.dir"]

    def start_host(changes=()):
        command = harness.build_command("train", flags=flags | dict(changes))
        host = subprocess.Popen(command, env=env, stderr=subprocess.PIPE, text=True)
        stack.callback(host.kill)
        return host

    def wait_for_checkpoint(rank_count, after_step):
        while True:
            assert first_host.poll() is None, first_host.stderr.read()
            for path in run_directory.glob("checkpoints/step-*/manifest.json"):
                with contextlib.suppress(OSError):
                    manifest = json.loads(path.read_text())
                    step = manifest["progress"]["step"]
                    if step > after_step and manifest["settings"]["parallel.ranks"] == rank_count:
                        return step
            time.sleep(0.1)

    with contextlib.ExitStack() as stack:
        first_host = start_host()
        while not run_directory.exists():  # it binds the port before it creates the directory
            time.sleep(0.05)
        second_host, third_host = start_host(), start_host()
        step = wait_for_checkpoint(rank_count=3, after_step=0)
        assert get_listening_addresses(first_host, second_host, third_host) == {"127.0.0.1"}
        third_host.kill()
        mismatched_host = start_host({"run.seed": 1, "run.dir": tmp_path / "other"})
        assert mismatched_host.wait() == 2
        assert "the hosts differ in run." in mismatched_host.stderr.read()
        step = wait_for_checkpoint(rank_count=2, after_step=step)
        third_host = start_host()
        wait_for_checkpoint(rank_count=3, after_step=step)
        second_host.send_signal(signal.SIGUSR1)
        assert [host.wait() for host in (first_host, second_host, third_host)] == [75] * 3

    losses = [record["loss"] for record in harness.read_metrics(run_directory)]
    reference_directory = tmp_path / "reference"
    reference_flags = {
        key: value for key, value in flags.items() if not key.startswith(("cluster.", "recovery."))
    }
    changes = {"run.dir": reference_directory, "parallel.ranks": 1, "train.steps": len(losses)}
    shardwright.train(reference_flags | changes)
    expected_losses = [record["loss"] for record in harness.read_metrics(reference_directory)]
    assert losses == pytest.approx(expected_losses, abs=1e-5)
    event_lines = (run_directory / "logs/events.jsonl").read_text().splitlines()
    assert {"restart", "regroup"} <= {json.loads(line)["kind"] for line in event_lines}


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"cluster.hosts": None}, "cluster.hosts is required"),
        ({"cluster.address": "first-host"}, "HOST:PORT"),
        ({"cluster.address": "127.0.0.1:99999"}, "HOST:PORT"),
        ({"cluster.min_hosts": 4}, "above cluster.hosts"),
        ({"parallel.ranks": 4}, "over all 3 hosts"),
    ],
)
def test_invalid_cluster_settings_are_rejected(flags, changes, message):
    with pytest.raises(shardwright.InputError, match=message):
        shardwright.train(flags | changes)
