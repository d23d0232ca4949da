"""Three hosts train while one is disconnected and rejoins. The losses must be those of one rank.

sudo python benchmarks/hosts.py [HOST_TO_DISCONNECT]
"""

import json
import subprocess
import sys
import tempfile
import time
import tomllib
from pathlib import Path

from chaos import WORKLOAD
from namespaces import Network, get_host_address
from processes import build_train_command, read_jsonl
from workloads import write_inputs

STEPS_PER_PHASE = 30


def read_rank_count(run_directory):
    path = run_directory / "settings.toml"
    return tomllib.loads(path.read_text())["parallel"]["ranks"] if path.exists() else None


def wait_until(condition, processes):
    while not condition():
        assert all(process.poll() is None for process in processes), "a host has exited"
        time.sleep(0.2)


def wait_for_steps(run_directory, processes):
    """Wait for `STEPS_PER_PHASE` more steps, counted from any rollback that happens meanwhile."""
    min_step_count = sys.maxsize

    def has_advanced():
        nonlocal min_step_count
        step_count = len(read_jsonl(run_directory / "metrics.jsonl"))
        min_step_count = min(min_step_count, step_count)
        return step_count >= min_step_count + STEPS_PER_PHASE

    wait_until(has_advanced, processes)


def main(disconnected_host="2"):
    with tempfile.TemporaryDirectory() as name, Network(3) as network:
        directory = Path(name)
        run_directory = directory / "run"
        start = time.perf_counter()
        settings = write_inputs(WORKLOAD, directory, 3, 50) | {
            "train.compile": "off",
            "train.device": "cpu",
            "train.steps": 10**5,
            "optim.warmup_steps": 0,
            "checkpoint.every": 20,
        }
        cluster = {"cluster.hosts": 3, "cluster.address": f"{get_host_address(0)}:29400"}
        command = build_train_command(settings | cluster)
        processes = [
            network.start_process(host, command, stdout=subprocess.DEVNULL) for host in range(3)
        ]

        def print_event(message):
            print(f"{time.perf_counter() - start:4.0f} s  {message}", flush=True)

        def wait_for_training(rank_count):
            wait_until(lambda: read_rank_count(run_directory) == rank_count, processes)
            print_event(f"{rank_count} hosts are training")
            wait_for_steps(run_directory, processes)

        wait_for_training(3)
        network.set_connected(int(disconnected_host), False)
        print_event(f"host {disconnected_host} is disconnected")
        wait_for_training(2)
        network.set_connected(int(disconnected_host), True)
        print_event(f"host {disconnected_host} is reconnected")
        wait_for_training(3)
        processes[1].terminate()
        print("exit statuses after SIGTERM to one:", [process.wait() for process in processes])
        for event in read_jsonl(run_directory / "logs/events.jsonl"):
            print(f"step {event['step']}: {event['message']}")

        metrics = read_jsonl(run_directory / "metrics.jsonl")
        reference_directory = directory / "reference"
        changes = {"run.dir": reference_directory, "parallel.ranks": 1, "train.steps": len(metrics)}
        command = build_train_command(settings | changes)
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
        pairs = zip(metrics, read_jsonl(reference_directory / "metrics.jsonl"), strict=True)
        max_error = max(abs(actual["loss"] - expected["loss"]) for actual, expected in pairs)
        print(json.dumps({"steps": len(metrics), "largest difference in loss": max_error}))
        return 1 if max_error > 1e-4 else 0


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
