"""Each layout's memory, traffic and idle time on two CPU ranks, compared with the formulas.

python benchmarks/layouts.py memory|idle

Traffic is read from the loopback interface's counters, so run it on an otherwise idle host.
examples/learn_layouts.py also uses `measure_layout`.
"""

import collections
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
from workloads import WORKLOADS, write_inputs

from shardwright.architectures.config_reader import parse_model_config

RANK_COUNT = 2
MICRO_BATCH_COUNT = 4
SEQ_LEN = 512


def read_loopback_bytes():
    interface = "lo0" if sys.platform == "darwin" else "lo"
    return psutil.net_io_counters(pernic=True)[interface].bytes_sent


def measure_activation_bytes(run_step):
    """Return the peak size of the storages that `run_step` keeps saved for backward."""
    import torch

    reference_counts = collections.Counter()
    current_bytes = peak_bytes = 0

    class SavedTensor:
        def __init__(self, tensor):
            storage = tensor.untyped_storage()
            self.tensor = tensor.detach()
            self.address = storage.data_ptr()
            self.byte_count = 0 if isinstance(tensor, torch.nn.Parameter) else storage.nbytes()
            self.add_references(1)

        def add_references(self, change):
            nonlocal current_bytes, peak_bytes
            if not self.byte_count:
                return
            if reference_counts[self.address] == 0:
                current_bytes += self.byte_count
            reference_counts[self.address] += change
            if reference_counts[self.address] == 0:
                current_bytes -= self.byte_count
            peak_bytes = max(peak_bytes, current_bytes)

        def __del__(self):
            self.add_references(-1)

    with torch.autograd.graph.saved_tensors_hooks(SavedTensor, lambda saved: saved.tensor):
        run_step()
    return peak_bytes


def record_busy_intervals(engine):
    """Return a list that receives the start and end time of each pipeline stage's computations."""
    intervals = []

    def add_timer(method):
        def call_with_timer(*args, **kwargs):
            start = time.perf_counter()
            result = method(*args, **kwargs)
            intervals.append((start, time.perf_counter()))
            return result

        return call_with_timer

    for stage in getattr(engine.get_runner(engine.settings.train.global_batch), "stages", ()):
        for name in ("forward_one_chunk", "backward_one_chunk", "backward_weight_one_chunk"):
            setattr(stage, name, add_timer(getattr(stage, name)))
    return intervals


def run_rank(directory):
    """Measure on one rank. Rank 0 writes the statistics of all ranks."""
    from one_rank import open_engine

    settings = json.loads((directory / "settings.json").read_text())
    rendezvous_url = (directory / "rendezvous").as_uri()
    with open_engine(settings, rendezvous_url) as (engine, optimizer, run_timed_step):
        world = engine.world
        local_intervals = record_busy_intervals(engine)
        activation_bytes = measure_activation_bytes(lambda: run_timed_step(0))
        idle_fractions = []
        sent_bytes = []
        for step in range(1, settings["train.steps"]):
            local_intervals.clear()
            world.barrier()
            bytes_before = read_loopback_bytes()
            result, _ = run_timed_step(step)
            world.barrier()
            sent_bytes.append((read_loopback_bytes() - bytes_before) / world.size)
            intervals_by_rank = world.gather_objects(local_intervals)
            intervals = [interval for items in intervals_by_rank for interval in items]
            if intervals:
                starts, ends = zip(*intervals, strict=True)
                busy_seconds = sum(end - start for start, end in intervals)
                idle_fractions.append(1 - busy_seconds / ((max(ends) - min(starts)) * world.size))
        state_tensors = [tensor for slot in optimizer.state.values() for tensor in slot.values()]
        state_tensors += [shard.local for shard in engine.shards]
        state_bytes = sum(tensor.nbytes for tensor in state_tensors)
        measurements = {
            "state": max(world.gather_objects(state_bytes)),
            "activations": max(world.gather_objects(activation_bytes)),
            "peak": result.peak_memory,
            "sent": statistics.median(sent_bytes),
            "idle": statistics.median(idle_fractions or [0]),
            "loss": result.loss,
        }
        if world.rank == 0:
            (directory / "measurements.json").write_text(json.dumps(measurements))


def measure_layout(workload, step_count, ranks=RANK_COUNT, **parallel_keys):
    """Return the measurements of `run_rank`. The global batch does not depend on `ranks`."""
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        settings = write_inputs(workload, directory, RANK_COUNT, step_count)
        settings |= {"train.compile": "off", "train.precision": "fp32", "train.device": "cpu"}
        settings |= {"train.micro_batch": 1, "train.recompute": "none", "parallel.zero": 0}
        parallel_keys = {"ranks": ranks, "tp": 1, "cp": 1, "pp": 1, "ep": 1} | parallel_keys
        settings |= {f"parallel.{key}": value for key, value in parallel_keys.items()}
        (directory / "settings.json").write_text(json.dumps(settings))
        env = {**os.environ, "WORLD_SIZE": str(ranks), "LOCAL_WORLD_SIZE": str(ranks)}
        command = [sys.executable, __file__, "rank", name]
        processes = [
            subprocess.Popen(command, env={**env, "RANK": str(rank)}) for rank in range(ranks)
        ]
        if any(process.wait() for process in processes):
            raise SystemExit(1)
        return json.loads((directory / "measurements.json").read_text())


def predict_layouts():
    """Return rows of a workload's name, a layout, and a rank's master weight and sent bytes."""
    dense = parse_model_config(WORKLOADS["dense-58m"].config, "")
    moe = parse_model_config(WORKLOADS["moe-62m"].config, "")
    token_count = RANK_COUNT * MICRO_BATCH_COUNT * SEQ_LEN
    remote_fraction = (RANK_COUNT - 1) / RANK_COUNT

    # All sizes are in bytes of fp32.
    weights = 4 * dense.parameter_count
    weight_shard = weights / RANK_COUNT
    hidden = 4 * token_count * dense.hidden_size
    local_kv = 4 * token_count * 2 * dense.kv_head_count * dense.head_dim / RANK_COUNT
    all_gather = weights * remote_fraction  # a reduce-scatter sends the same
    tensor_traffic = (8 * dense.layer_count + 4) * hidden * remote_fraction
    ring_traffic = dense.layer_count * (3 * RANK_COUNT - 2) * local_kv
    ulysses_traffic = dense.layer_count * 2 * (2 * hidden / RANK_COUNT + local_kv) * remote_fraction
    dense_rows = [
        ({"zero": 0}, weights, 2 * all_gather),
        ({"zero": 1}, weight_shard, 2 * all_gather),
        ({"zero": 2}, weight_shard, (1 + MICRO_BATCH_COUNT) * all_gather),
        ({"zero": 3}, weight_shard, 3 * MICRO_BATCH_COUNT * all_gather),
        ({"tp": RANK_COUNT}, weight_shard, tensor_traffic),
        ({"cp": RANK_COUNT, "cp_method": "ring"}, weights, 2 * all_gather + ring_traffic),
        ({"cp": RANK_COUNT, "cp_method": "ulysses"}, weights, 2 * all_gather + ulysses_traffic),
        ({"pp": RANK_COUNT, "schedule": "1f1b"}, weight_shard, 2 * hidden * remote_fraction),
    ]

    assert moe.experts
    moe_weights = 4 * moe.parameter_count
    expert_weights = 4 * sum(map(moe.count_expert_weights, range(moe.layer_count)))
    shared_weights = moe_weights - expert_weights
    routed_tokens = 4 * moe.layer_count * hidden / RANK_COUNT * moe.experts.top_k
    moe_rows = [
        ({"zero": 0}, moe_weights, 2 * moe_weights * remote_fraction),
        (
            {"ep": RANK_COUNT},
            shared_weights + expert_weights / RANK_COUNT,
            (2 * shared_weights + routed_tokens) * remote_fraction,
        ),
    ]
    return [("dense-58m", *row) for row in dense_rows] + [("moe-62m", *row) for row in moe_rows]


def print_memory_table():
    print(
        "| model | layout | state, MB | theory | activations, MB | peak, MB | sent, MB | theory |"
    )
    print("|---|---|--:|--:|--:|--:|--:|--:|")
    for name, parallel_keys, weight_bytes, sent_bytes in predict_layouts():
        workload = WORKLOADS[name]._replace(sequences_per_rank=MICRO_BATCH_COUNT)
        measured = measure_layout(workload, 2, **parallel_keys)
        sizes = [measured["state"], 3 * weight_bytes]  # AdamW has two moments
        sizes += [measured["activations"], measured["peak"], measured["sent"], sent_bytes]
        layout = ", ".join(f"{key} = {value}" for key, value in parallel_keys.items())
        cells = " | ".join(f"{size / 1e6:,.0f}" for size in sizes)
        print(f"| {name} | {layout} | {cells} |", flush=True)


def print_idle_table():
    # With a tiny vocabulary, the stages have equal costs, as the formulas assume.
    config = WORKLOADS["dense-58m"].config | {"vocab_size": 64}
    # Each schedule's bubble is that of GPipe divided by this.
    bubble_divisors = {"gpipe": 1, "1f1b": 1, "interleaved": 2, "dualpipe": 3, "zero-bubble": 6}
    print("| schedule | micro-batches | idle | formula |\n|---|--:|--:|--:|")
    for schedule, divisor in bubble_divisors.items():
        for micro_batch_count in (4, 8):
            workload = WORKLOADS["dense-58m"]._replace(
                config=config, sequences_per_rank=micro_batch_count // RANK_COUNT, seq_len=256
            )
            measured = measure_layout(workload, 6, pp=RANK_COUNT, schedule=schedule)["idle"]
            predicted = (RANK_COUNT - 1) / (divisor * micro_batch_count + RANK_COUNT - 1)
            line = f"| {schedule} | {micro_batch_count} | {measured:.1%} | {predicted:.1%} |"
            print(line, flush=True)


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["rank", directory_name]:
            run_rank(Path(directory_name))
        case ["memory"]:
            print_memory_table()
        case ["idle"]:
            print_idle_table()
        case _:
            raise SystemExit(__doc__)
