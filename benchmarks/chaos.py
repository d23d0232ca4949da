"""A run with injected faults must end bit-identical to an uninterrupted run.

python benchmarks/chaos.py [FAULT_COUNT] [SEED]

Whenever the job is killed, its command is run again, as a scheduler would.
"""

import collections
import errno
import json
import os
import random
import signal
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path
from typing import NamedTuple

from processes import build_train_command, install_worker_hook, read_jsonl
from workloads import Workload, build_llama_config, write_inputs

FAULT_KINDS = ("step", "save", "restart", "hang", "disk", "checkpoint", "weights")
FIRST_FAULT_STEP = 8
FAULT_INTERVAL_STEPS = 4
WORKLOAD = Workload(build_llama_config(2, 64, 128, 4, 2, 256), 32, 2, 2)


class Fault(NamedTuple):
    step: int
    kind: str
    rank: int
    random_value: float  # in [0, 1); determines the delay, or which bit is flipped


def generate_faults(count, seed):
    generator = random.Random(seed)
    kinds = [FAULT_KINDS[index % len(FAULT_KINDS)] for index in range(count)]
    generator.shuffle(kinds)
    return [
        Fault(
            FIRST_FAULT_STEP + FAULT_INTERVAL_STEPS * index,
            kind,
            generator.randrange(2),
            generator.random(),
        )
        for index, kind in enumerate(kinds)
    ]


def send_signal(signal_number):
    os.kill(os.getpid(), signal_number)


def flip_weight_bit(engine, seed):
    import torch

    generator = random.Random(seed)
    words = generator.choice(engine.shards).local.view(-1).view(torch.int32)
    words[generator.randrange(len(words))] ^= 1 << generator.randrange(8, 31)


def damage_checkpoint(checkpoint, random_value):
    path = random.Random(random_value).choice(sorted(checkpoint.iterdir()))
    content = bytearray(path.read_bytes())
    content[int(random_value * len(content))] ^= 4
    path.write_bytes(content)


def install_faults(directory_name):
    """Patch the fork server, so that its ranks trigger the faults in `faults.json`."""
    import psutil

    from shardwright import files
    from shardwright.training import restore
    from shardwright.training.engine import TrainingEngine

    directory = Path(directory_name)
    faults = [Fault(*fields) for fields in json.loads((directory / "faults.json").read_text())]
    launcher = psutil.Process().parent()
    current_step = 0
    original_run_step = TrainingEngine.run_step
    original_sync = files.sync_to_disk
    original_load = restore.load_initial_state

    def claim_fault(kind, phase="", after_phase=None):
        """Return the `random_value` of a fault that is due on this rank, only once for a `phase`.

        A fault is due from its step on, or with `after_phase`, once that phase has been triggered.
        """
        for fault in faults:
            if fault.kind != kind or fault.rank != int(os.environ["RANK"]):
                continue
            if after_phase is None:
                is_due = fault.step <= current_step
            else:
                is_due = (directory / f"triggered-{fault.step}{after_phase}").exists()
            marker_path = directory / f"triggered-{fault.step}{phase}"
            if is_due and not marker_path.exists():
                marker_path.touch()
                return fault.random_value
        return None

    def run_step(engine, optimizer, batches, step, *args, **kwargs):
        nonlocal current_step
        current_step = step
        for kind, signal_number in (("step", signal.SIGKILL), ("hang", signal.SIGSTOP)):
            if (random_value := claim_fault(kind)) is not None:
                threading.Timer(random_value * 0.02, send_signal, [signal_number]).start()
        if claim_fault("restart", "-first") is not None:
            send_signal(signal.SIGKILL)
        if (random_value := claim_fault("weights")) is not None:
            flip_weight_bit(engine, random_value)
        checkpoints = list(directory.glob("run/checkpoints/step-*"))
        if len(checkpoints) > 1 and (random_value := claim_fault("checkpoint")) is not None:
            newest = max(checkpoints, key=lambda path: int(path.name.removeprefix("step-")))
            damage_checkpoint(newest, random_value)
            launcher.kill()  # otherwise the job would resume from a snapshot, and not read it
            time.sleep(60)
        return original_run_step(engine, optimizer, batches, step, *args, **kwargs)

    def sync_to_disk(path):
        if "checkpoints" in path.parts and claim_fault("save") is not None:
            send_signal(signal.SIGKILL)
        if "checkpoints" in path.parts and claim_fault("disk") is not None:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        original_sync(path)

    def load_initial_state(*args, **kwargs):
        if claim_fault("restart", after_phase="-first") is not None:
            send_signal(signal.SIGKILL)
        return original_load(*args, **kwargs)

    TrainingEngine.run_step = run_step
    files.sync_to_disk = sync_to_disk
    restore.load_initial_state = load_initial_state


def read_run_result(run_directory, last_step):
    """Return the metrics of every step, and the content of the last checkpoint's tensor files."""
    metrics = read_jsonl(run_directory / "metrics.jsonl")
    paths = sorted((run_directory / f"checkpoints/step-{last_step}").glob("*.safetensors"))
    history = [(line["step"], line["loss"], line["grad_norm"]) for line in metrics]
    assert history and paths, f"{run_directory} has no metrics or no checkpoint of step {last_step}"
    return history, [path.read_bytes() for path in paths]


def run_with_faults(directory, fault_count, seed=0):
    """Return whether the two runs are identical, the triggered faults by kind, and the events."""
    faults = generate_faults(fault_count, seed)
    step_count = faults[-1].step + 2 * FAULT_INTERVAL_STEPS
    settings = write_inputs(WORKLOAD, directory, 2, step_count) | {
        "train.compile": "off",
        "train.device": "cpu",
        "train.timeout": 2,
        "train.micro_batch": 1,
        "parallel.zero": 0,
        "parallel.tp": 1,
        "parallel.cp": 1,
        "parallel.pp": 1,
        "checkpoint.every": 2,
        "recovery.snapshot_every": 1,
        "recovery.restarts": 10,
        "model.dropout": 0.1,
    }
    (directory / "faults.json").write_text(json.dumps(faults))
    fault_env = install_worker_hook(directory, "chaos", "install_faults", str(directory))

    def run_training(run_name, extra_env):
        command = build_train_command(settings | {"run.dir": directory / run_name})
        return subprocess.run(command, env=os.environ | extra_env, capture_output=True, text=True)

    run_training("uninterrupted", {}).check_returncode()
    while (process := run_training("run", fault_env)).returncode:
        assert process.returncode == -signal.SIGKILL, process.stdout + process.stderr

    expected = read_run_result(directory / "uninterrupted", step_count)
    is_identical = read_run_result(directory / "run", step_count) == expected
    triggered = collections.Counter(
        fault.kind for fault in faults if (directory / f"triggered-{fault.step}").exists()
    )
    return is_identical, triggered, read_jsonl(directory / "run/logs/events.jsonl")


def main(fault_count="100", seed="0"):
    with tempfile.TemporaryDirectory() as name:
        start = time.perf_counter()
        is_identical, triggered, events = run_with_faults(Path(name), int(fault_count), int(seed))
        damaged_count = len(list(Path(name).glob("run/checkpoints/damaged-*")))
    event_counts = collections.Counter(event["kind"] for event in events)
    print(f"{triggered.total()} faults in {time.perf_counter() - start:.0f} s: {dict(triggered)}")
    print(f"events: {dict(event_counts)}; {damaged_count} damaged checkpoints")
    print("weights, moments and losses are", "bit-identical" if is_identical else "DIFFERENT")
    return 0 if is_identical else 1


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
