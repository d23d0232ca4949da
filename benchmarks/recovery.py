"""The cost of failures, saves and integrity checks, compared with torchrun, FSDP2 and DCP.

python benchmarks/recovery.py useful [KILLS]   goodput if a rank is killed every two minutes
python benchmarks/recovery.py stall            how long training waits for a save
python benchmarks/recovery.py guards           the overhead of snapshots and integrity checks
"""

import argparse
import itertools
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
from processes import build_torchrun_command, build_train_command, install_worker_hook, read_jsonl
from workloads import WORKLOADS, write_inputs

WORKLOAD_NAME = "dense-58m"
KILL_INTERVAL_SECONDS = 120
ENV = {**os.environ, "OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}


def append_record(path, record):
    with path.open("a") as file:
        print(json.dumps(record), file=file)


def install_timers(directory_name):
    """Patch the fork server, so that its ranks time the callbacks that serve fault tolerance."""
    from shardwright.training.callbacks.checkpointer import Checkpointer
    from shardwright.training.callbacks.integrity import IntegrityChecker
    from shardwright.training.callbacks.loss_spikes import LossSpikeDetector
    from shardwright.training.callbacks.stragglers import StragglerDetector

    def add_timer(method):
        def call_with_timer(*args, **kwargs):
            start = time.perf_counter()
            result = method(*args, **kwargs)
            record = [method.__qualname__, time.perf_counter() - start]
            append_record(Path(directory_name, f"timings-{os.environ['RANK']}"), record)
            return result

        return call_with_timer

    Checkpointer.save_state = add_timer(Checkpointer.save_state)
    Checkpointer.collect_flags = add_timer(Checkpointer.collect_flags)
    Checkpointer._select_saves = add_timer(Checkpointer._select_saves)
    IntegrityChecker.check_step = add_timer(IntegrityChecker.check_step)
    IntegrityChecker.compare_replicas = add_timer(IntegrityChecker.compare_replicas)
    LossSpikeDetector.check_step = add_timer(LossSpikeDetector.check_step)
    StragglerDetector.check_step = add_timer(StragglerDetector.check_step)


def run_peer_rank(directory, save_interval, step_count):
    """Train with FSDP2. Saves are synchronous, and committed by a rename."""
    import peer
    import torch
    import torch.distributed as dist
    import torch.distributed.checkpoint as dcp
    from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

    # The launcher's store persists across restarts, and has the previous ranks' addresses.
    store, rank, world_size = next(dist.rendezvous("env://"))
    store = dist.PrefixStore(os.environ["TORCHELASTIC_RESTART_COUNT"], store)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=world_size)
    workload = WORKLOADS[WORKLOAD_NAME]
    uses_bf16 = bool(torch.cpu.get_capabilities().get("avx512_bf16"))
    args = argparse.Namespace(workload=WORKLOAD_NAME, peer="fsdp2", bf16=uses_bf16)
    trainer = peer.create_trainer(args)

    def get_state():
        model_state, optimizer_state = get_state_dict(trainer.model, trainer.optimizer)
        return {"model": model_state, "optim": optimizer_state}

    saved_steps = [int(path.name.removeprefix("step-")) for path in directory.glob("step-*")]
    last_saved_step = max(saved_steps, default=0)
    if last_saved_step:
        state = get_state()
        dcp.load(state, checkpoint_id=directory / f"step-{last_saved_step}")
        set_state_dict(
            trainer.model,
            trainer.optimizer,
            model_state_dict=state["model"],
            optim_state_dict=state["optim"],
        )
    batch_shape = (workload.sequences_per_rank, workload.seq_len)
    for step in range(last_saved_step + 1, step_count + 1):
        start = time.perf_counter()
        trainer.run_step([torch.randint(workload.config["vocab_size"], batch_shape)])
        record = {"step": step, "step_seconds": time.perf_counter() - start}
        if rank == 0:
            append_record(directory / "metrics.jsonl", record)
        if step % save_interval == 0:
            start = time.perf_counter()
            dcp.save(get_state(), checkpoint_id=directory / "partial")
            if rank == 0:
                append_record(directory / "saves", time.perf_counter() - start)
                (directory / "partial").rename(directory / f"step-{step}")
                shutil.rmtree(directory / f"step-{step - 2 * save_interval}", ignore_errors=True)
    os._exit(0)


def build_peer_command(directory, save_interval, step_count=10**6):
    arguments = [__file__, "rank", directory, save_interval, step_count]
    return build_torchrun_command(2, "--max-restarts", 100, *arguments)


def build_shardwright_command(directory, step_count, changes):
    settings = write_inputs(WORKLOADS[WORKLOAD_NAME], directory, 2, min(step_count, 50))
    del settings["checkpoint.every"]
    return build_train_command(settings | {"train.steps": step_count} | changes)


def measure_callbacks(step_count, changes):
    """Return the slower rank's seconds in each call, by method, and the median step time."""
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        command = build_shardwright_command(directory, step_count, changes)
        env = ENV | install_worker_hook(directory, "recovery", "install_timers", name)
        subprocess.run(command, env=env, check=True, stdout=subprocess.DEVNULL)
        timings = [read_jsonl(directory / f"timings-{rank}") for rank in range(2)]
        metrics = read_jsonl(directory / "run/metrics.jsonl")
    call_seconds = {}
    for (method, first_seconds), (_, second_seconds) in zip(*timings, strict=True):
        call_seconds.setdefault(method, []).append(max(first_seconds, second_seconds))
    return call_seconds, statistics.median(line["step_seconds"] for line in metrics)


def measure_peer_costs():
    """Return the seconds of a step and of a save."""
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        command = build_peer_command(directory, 1, 3)
        subprocess.run(command, env=ENV, check=True, capture_output=True)
        step_seconds = min(line["step_seconds"] for line in read_jsonl(directory / "metrics.jsonl"))
        return step_seconds, statistics.median(read_jsonl(directory / "saves"))


def measure_lost_seconds(label, command, metrics_path, kill_count):
    """Return the seconds lost for each kill of a rank.

    The measurement starts at the end of step 2. It ends with the first new step that finishes
    after `kill_count` intervals.
    """
    process = subprocess.Popen(
        command, env=ENV, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
    )
    launcher = psutil.Process(process.pid)

    def wait_for_step(step):
        while True:
            metrics = read_jsonl(metrics_path)
            if metrics and metrics[-1]["step"] >= step:
                return time.perf_counter()
            assert process.poll() is None, f"{label} has exited"
            time.sleep(0.1)

    def sleep_until(deadline):
        time.sleep(max(0, deadline - time.perf_counter()))

    try:
        start = wait_for_step(2)
        for index in range(kill_count):
            sleep_until(start + KILL_INTERVAL_SECONDS * (index + 0.5))
            children = launcher.children(recursive=True)
            max(children, key=lambda child: child.memory_info().rss).kill()
        sleep_until(start + KILL_INTERVAL_SECONDS * kill_count)
        last_step = max(line["step"] for line in read_jsonl(metrics_path)) + 1
        wall_seconds = wait_for_step(last_step) - start
    finally:
        for member in (launcher, *launcher.children(recursive=True)):
            member.kill()
    step_seconds = statistics.median(line["step_seconds"] for line in read_jsonl(metrics_path))
    useful_seconds = (last_step - 2) * step_seconds
    lost_seconds = (wall_seconds - useful_seconds) / kill_count
    print(
        f"{label}: {step_seconds:.2f} s per step, {useful_seconds / wall_seconds:.1%} goodput, "
        f"{lost_seconds:.1f} s per kill"
    )
    return lost_seconds


def compare_goodput(kill_count):
    step_seconds, save_seconds = measure_peer_costs()

    def estimate_failure_cost(save_interval):
        """Return the time of the saves between two failures, plus half a period of lost work."""
        period_seconds = save_interval * step_seconds + save_seconds
        return KILL_INTERVAL_SECONDS * save_seconds / period_seconds + period_seconds / 2

    save_interval = min(range(1, 100), key=estimate_failure_cost)
    print(f"The peer's save takes {save_seconds:.2f} s, so it saves every {save_interval} steps.")
    with tempfile.TemporaryDirectory() as name:
        command = build_shardwright_command(Path(name), 10**6, {})
        metrics_path = Path(name, "run/metrics.jsonl")
        lost_seconds = measure_lost_seconds("Shardwright", command, metrics_path, kill_count)
    with tempfile.TemporaryDirectory() as name:
        command = build_peer_command(Path(name), save_interval)
        metrics_path = Path(name, "metrics.jsonl")
        peer_lost_seconds = measure_lost_seconds("torchrun", command, metrics_path, kill_count)
    print(f"Shardwright loses {lost_seconds / peer_lost_seconds:.2f} of the time of the peer")


def compare_save_stalls():
    call_seconds, _ = measure_callbacks(6, {"checkpoint.every": 1})
    stalls = call_seconds["Checkpointer.save_state"][:-1]  # the last save is synchronous
    _, save_seconds = measure_peer_costs()
    formatted_stalls = ", ".join(f"{seconds:.3f}" for seconds in stalls)
    print(f"stalls of {formatted_stalls} s; dcp.save takes {save_seconds:.2f} s")
    print(f"{statistics.median(stalls) / save_seconds:.2f} of a synchronous save")


def measure_overheads(step_count=12):
    """Run one integrity check in the last step, and amortize it over the default interval."""
    from shardwright.settings.schema import RecoverySettings

    changes = {"checkpoint.every": 0, "recovery.check_every": step_count}
    call_seconds, step_seconds = measure_callbacks(step_count, changes)
    check_seconds = step_seconds  # of the replayed micro-batch, which is a whole step here
    check_seconds += call_seconds["IntegrityChecker.check_step"].pop()
    check_seconds += call_seconds["IntegrityChecker.compare_replicas"].pop()
    check_overhead = check_seconds / (RecoverySettings().check_every * step_seconds)
    other_overhead = sum(itertools.chain(*call_seconds.values())) / (step_count * step_seconds)
    snapshot_count = len(call_seconds.get("Checkpointer.save_state", []))
    print(
        f"{snapshot_count} snapshots and other callbacks {other_overhead:.2%}, "
        f"integrity checks {check_overhead:.2%}"
    )


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["rank", directory_name, interval, steps]:
            run_peer_rank(Path(directory_name), int(interval), int(steps))
        case ["useful"]:
            compare_goodput(3)
        case ["useful", kills]:
            compare_goodput(int(kills))
        case ["stall"]:
            compare_save_stalls()
        case ["guards"]:
            measure_overheads()
        case _:
            raise SystemExit(__doc__)
