"""Traffic, loss and time of each `parallel.sync`, and of DDP, on two hosts linked at 100 Mbit/s.

sudo python benchmarks/slow_links.py TEXT_FILE [TEXT_FILE ...]

Each host is a network namespace with one rank. Times are those of the steps, without start-up.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

from namespaces import Network, get_host_address
from processes import build_train_command, install_worker_hook, read_jsonl
from workloads import build_llama_config

SLOW_BANDWIDTH = "100mbit"
PORT = 29400
DILOCO = {"parallel.sync": "diloco", "sync.deltas": "int8", "sync.delay": 4}
# Tuned for few outer steps. The peer's learning rate, 1e-3, is its better one of the same two.
SHORT_RUN = {"sync.lr": 1, "sync.momentum": 0.2, "optim.lr": 5e-4}


class Measurement(NamedTuple):
    valid_loss: float
    step_seconds: list[float]
    sent_bytes: int

    @property
    def bytes_per_step(self):
        return self.sent_bytes / len(self.step_seconds)


def install_slow_replica():
    """Patch the fork server, so that rank 1 sleeps after each step for as long as the step took."""
    from shardwright.training.engine import TrainingEngine

    original_run_step = TrainingEngine.run_step

    def run_step(*args, **kwargs):
        start = time.perf_counter()
        result = original_run_step(*args, **kwargs)
        if os.environ["RANK"] == "1":
            time.sleep(time.perf_counter() - start)
        return result

    TrainingEngine.run_step = run_step


def run_peer_rank(settings_json, output_path):
    """Train with DDP, with gradients compressed to fp16."""
    import peer
    import torch
    import torch.distributed as dist
    import transformers
    from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook

    from shardwright.job.preparation import prepare_training
    from shardwright.optim.schedule import compute_learning_rate
    from shardwright.settings.load import load_settings

    dist.init_process_group("gloo")
    job = prepare_training(load_settings(json.loads(settings_json), {}), allow_resume=False)
    settings = job.settings
    config = transformers.AutoConfig.from_pretrained(settings.model.source, use_cache=False)
    model = transformers.AutoModelForCausalLM.from_config(config)
    trainer = peer.create_ddp_trainer(model, argparse.Namespace(bf16=False))
    trainer.model.register_comm_hook(None, fp16_compress_hook)
    global_batch = settings.train.global_batch
    step_seconds = []
    for step in range(settings.train.steps):
        positions = range(step * global_batch + dist.get_rank(), (step + 1) * global_batch, 2)
        batch = job.samples["train"].read_rows(positions, len(positions)).tokens
        start = time.perf_counter()
        trainer.run_step([torch.from_numpy(batch)], compute_learning_rate(settings, step + 1))
        step_seconds.append(time.perf_counter() - start)
    if dist.get_rank() == 0:
        count = job.samples["valid"].samples_per_epoch
        rows = torch.from_numpy(job.samples["valid"].read_rows(range(count), count).tokens)
        with torch.no_grad():
            loss = statistics.fmean(model(row[None], labels=row[None]).loss.item() for row in rows)
        Path(output_path).write_text(json.dumps([loss, step_seconds]))
    dist.barrier()
    os._exit(0)  # DDP's destructor can hang on Gloo


def run_on_hosts(bandwidth, command, env_by_host):
    """Run `command` on two hosts, and return the bytes that the second has sent."""
    common_env = os.environ | {"OMP_NUM_THREADS": "1", "TORCH_CPP_LOG_LEVEL": "ERROR"}
    with Network(2, bandwidth) as network:
        processes = [
            network.start_process(host, command, env=common_env | env, stdout=subprocess.DEVNULL)
            for host, env in enumerate(env_by_host)
        ]
        assert [process.wait() for process in processes] == [0, 0]
        return network.read_sent_bytes(1)


def measure_peer(settings, bandwidth, directory):
    env = {
        "WORLD_SIZE": "2",
        "MASTER_ADDR": get_host_address(0),
        "MASTER_PORT": str(PORT),
        "GLOO_SOCKET_IFNAME": "eth0",
    }
    output_path = directory / "peer"
    command = [sys.executable, __file__, "--rank", json.dumps(settings), output_path]
    sent_bytes = run_on_hosts(bandwidth, command, [env | {"RANK": rank} for rank in ("0", "1")])
    valid_loss, step_seconds = json.loads(output_path.read_text())
    return Measurement(valid_loss, step_seconds, sent_bytes)


def measure_shardwright(settings, bandwidth, extra_env=None):
    with tempfile.TemporaryDirectory() as run_directory:
        cluster = {"cluster.hosts": 2, "cluster.address": f"{get_host_address(0)}:{PORT}"}
        command = build_train_command(settings | cluster | {"run.dir": run_directory})
        sent_bytes = run_on_hosts(bandwidth, command, [extra_env or {}] * 2)
        metrics = read_jsonl(Path(run_directory, "metrics.jsonl"))
    step_seconds = [line["step_seconds"] for line in metrics]
    return Measurement(metrics[-1]["valid_loss"], step_seconds, sent_bytes)


def print_measurement(label, measurement):
    print(
        f"{label:28} {len(measurement.step_seconds):4} steps  loss {measurement.valid_loss:.3f}  "
        f"{sum(measurement.step_seconds):6.1f} s  "
        f"{measurement.bytes_per_step / 1e6:7.3f} MB per step",
        flush=True,
    )


def compare_sync_modes(settings):
    synchronous = measure_shardwright(settings, None)  # loss and traffic do not depend on the link
    print_measurement("step, on a fast link", synchronous)
    diloco = measure_shardwright(settings | DILOCO, SLOW_BANDWIDTH)
    print_measurement("diloco", diloco)
    ratio = synchronous.bytes_per_step / diloco.bytes_per_step
    print(f"diloco sends {ratio:.0f} times fewer bytes")
    for mode in ("gossip", "server"):
        measurement = measure_shardwright(settings | {"parallel.sync": mode}, SLOW_BANDWIDTH)
        print_measurement(mode, measurement)


def compare_time_to_loss(settings, step_count, directory):
    ddp = measure_peer(settings, SLOW_BANDWIDTH, directory)
    print_measurement("DDP, fp16", ddp)
    for quarters in range(5, 13):
        changes = DILOCO | SHORT_RUN | {"train.steps": step_count * quarters // 4}
        diloco = measure_shardwright(settings | changes, SLOW_BANDWIDTH)
        print_measurement("diloco", diloco)
        if diloco.valid_loss <= ddp.valid_loss:
            speedup = sum(ddp.step_seconds) / sum(diloco.step_seconds)
            print(f"diloco reaches that loss {speedup:.1f} times faster")
            break


def compare_with_slow_replica(settings, directory):
    env = install_worker_hook(directory, "slow_links", "install_slow_replica")
    for changes in (DILOCO, {"parallel.sync": "server", "sync.delay": 16}):
        measurement = measure_shardwright(settings | changes, SLOW_BANDWIDTH, env)
        print_measurement(f"{changes['parallel.sync']}, one at half speed", measurement)


def main():
    from time_to_loss import VOCAB_SIZE, write_text_inputs

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", nargs="+")
    parser.add_argument("--steps", type=int, default=256)
    parser.add_argument("--parts", nargs="+", default=["modes", "race", "unequal"])
    parser.add_argument("--set", nargs="+", default=[], metavar="KEY=VALUE")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        settings = write_text_inputs(args.text, directory) | {
            "train.steps": args.steps,
            "train.global_batch": 2,
            "train.compile": "off",
            "train.device": "cpu",
            "train.precision": "fp32",  # like the peer
            "optim.lr": 1e-3,
            "parallel.ranks": 2,
            "parallel.tp": 1,
            "parallel.cp": 1,
            "parallel.pp": 1,
        }
        settings |= dict(pair.split("=") for pair in args.set)
        config = build_llama_config(4, 256, 768, 4, 2, VOCAB_SIZE, tied=True)
        (directory / "config.json").write_text(json.dumps(config))
        if "modes" in args.parts:
            compare_sync_modes(settings)
        if "race" in args.parts:
            compare_time_to_loss(settings, args.steps, directory)
        if "unequal" in args.parts:
            compare_with_slow_replica(settings, directory)


if __name__ == "__main__":
    if sys.argv[1:2] == ["--rank"]:
        run_peer_rank(*sys.argv[2:])
    else:
        main()
