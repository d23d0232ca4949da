"""Compare the throughput of Shardwright and its peers: same model, batch, precision and optimizer.

python benchmarks/compare.py dense-58m
"""

import argparse
import importlib.util
import json
import statistics
import sys
import tempfile
from pathlib import Path

import torch
from processes import build_torchrun_command, build_train_command, read_jsonl, run_command
from workloads import WORKLOADS, write_inputs

from shardwright.architectures.config_reader import parse_model_config
from shardwright.layout.flops import count_sequence_flops
from shardwright.runtime.device import describe_device

WARM_UP_STEPS = 2
GPU_COUNT = torch.cuda.device_count()
# This runs in a subprocess, so that the benchmark's process holds no device memory.
PEAK_FLOPS_SCRIPT = """
import sys, time, torch
device, dtype = sys.argv[1], getattr(torch, sys.argv[2])
torch.set_num_threads(1)
size, repeats = (8192, 1500) if device == "cuda" else (2048, 8)
left, right = torch.randn(2, size, size, device=device, dtype=dtype)
output = left @ right.T
for _ in range(2):  # in the second pass, a GPU has reached its power limit
    start = time.perf_counter()
    for _ in range(repeats):
        torch.mm(left, right.T, out=output)
    output[0, 0].item()
print(repeats * 2 * size**3 / (time.perf_counter() - start))
"""


def get_allocator_env(variant):
    """Return the glibc settings that Shardwright's CPU ranks apply in `runtime/memory.py`."""
    if GPU_COUNT:
        return {}
    if "zero3" in variant or "nvme" in variant:  # these minimize memory, so freed blocks return
        return {"MALLOC_MMAP_THRESHOLD_": str(4 << 20)}
    return {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(1 << 40)}


def measure_shardwright(variant, workload, args, directory):
    """Return the seconds of each step, and the peak memory.

    `variant` is `shardwright`, followed by any of `+fp8`, `+packed` and `+section.key=value`.
    """
    options = variant.split("+")[1:]
    mean_document_length = workload.seq_len // 8 if "packed" in options else None
    settings = write_inputs(workload, directory, args.ranks, args.steps, mean_document_length)
    settings["train.precision"] = "fp8" if "fp8" in options else args.precision
    settings |= dict(option.split("=") for option in options if "=" in option)
    run_command(build_train_command(settings))
    metrics = read_jsonl(directory / "run/metrics.jsonl")
    return [line["step_seconds"] for line in metrics], metrics[-1]["peak_memory_bytes"]


def measure_peer(variant, workload_name, workload, args, directory):
    """Return the seconds of each step, and the peak memory.

    `variant` is `torchtitan` or a name from peer.py, optionally followed by `@MICRO_BATCH`.
    """
    variant, _, micro_batch = variant.partition("@")
    batch_multiplier = args.ranks if variant == "hf-tp" else 1  # each rank gets the global batch
    if variant == "torchtitan":
        arguments = [Path(__file__).with_name("titan.py")]
    else:
        arguments = [Path(__file__).with_name("peer.py"), variant]
    result_path = directory / "result.json"
    arguments += [workload_name, result_path, "--steps", args.steps]
    arguments += ["--sequences", workload.sequences_per_rank * batch_multiplier]
    arguments += ["--micro-batch", micro_batch or workload.peer_micro_batch * batch_multiplier]
    if args.precision == "bf16":
        arguments.append("--bf16")
    run_command(build_torchrun_command(args.ranks, *arguments), get_allocator_env(variant))
    result = json.loads(result_path.read_text())
    return result["seconds"], result["memory"]


def compare_variants(workload_name, args, peak_flops):
    """Print a line for each run. Returns the first variant's speedup over the fastest peer."""
    workload = WORKLOADS[workload_name]
    workload = workload._replace(sequences_per_rank=workload.sequences_per_rank * args.times)
    step_tokens = args.ranks * workload.sequences_per_rank * workload.seq_len
    config = parse_model_config(workload.config, workload_name)
    flops_per_token = count_sequence_flops(config, workload.seq_len) / workload.seq_len
    print(f"\n{workload_name}: {step_tokens:,} tokens per step")
    print(f"{'':28}   tokens/s  TFLOP/s  ceiling    GiB")
    throughputs = {}
    step_seconds = {}
    for variant in args.only * args.rounds:
        if variant.startswith("torchtitan") and workload.config["model_type"] != "llama":
            print(f"{variant:28} skipped: it runs only the Llama workloads", flush=True)
            continue
        with tempfile.TemporaryDirectory() as name:
            directory = Path(name)
            try:
                if variant.startswith("shardwright"):
                    seconds, memory = measure_shardwright(variant, workload, args, directory)
                else:
                    seconds, memory = measure_peer(
                        variant, workload_name, workload, args, directory
                    )
            except RuntimeError as error:
                print(f"{variant:28} failed: {error}", flush=True)
                continue
        step_seconds.setdefault(variant, []).extend(seconds[args.warm_up :])
        throughput = throughputs[variant] = step_tokens / statistics.median(step_seconds[variant])
        rank_flops = throughput * flops_per_token / args.ranks
        flops_columns = f"{rank_flops / 1e12:8.3g} {rank_flops / peak_flops:8.0%}"
        if "packed" in variant:  # short documents need fewer FLOPs than `flops_per_token`
            flops_columns = ""
        line = f"{variant:28} {throughput:10,.0f} {flops_columns:17} {memory / 2**30:6.1f}"
        print(line, flush=True)

    peers = [variant for variant in throughputs if not variant.startswith("shardwright")]
    first_variant = args.only[0]
    if not peers or first_variant in peers or first_variant not in throughputs:
        return None
    fastest_peer = max(peers, key=throughputs.__getitem__)
    speedup = throughputs[first_variant] / throughputs[fastest_peer]
    print(f"{speedup:.2f}x the fastest peer ({fastest_peer})")
    return speedup


def list_installed_variants():
    variants = ["shardwright", "ddp", "fsdp2"]
    if importlib.util.find_spec("deepspeed"):
        variants.append("deepspeed")
    if GPU_COUNT and importlib.util.find_spec("liger_kernel"):
        variants += ["fsdp2+liger", "fsdp2+liger-loss"]
    if GPU_COUNT and importlib.util.find_spec("torchtitan"):
        variants.append("torchtitan")
    return variants


def main():
    hardware = describe_device(torch.device("cuda" if GPU_COUNT else "cpu"), 1)
    variants = list_installed_variants()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="+", choices=WORKLOADS)
    parser.add_argument("--only", nargs="+", default=variants, help=" ".join(variants))
    parser.add_argument("--ranks", type=int, default=GPU_COUNT or 2)
    parser.add_argument("--steps", type=int, default=7, help="including the warm-up steps")
    parser.add_argument("--warm-up", type=int, default=WARM_UP_STEPS, help="steps not timed")
    parser.add_argument(
        "--rounds", type=int, default=1, help="runs of each variant; results are cumulative"
    )
    parser.add_argument("--times", type=int, default=1, help="multiply the global batch by this")
    parser.add_argument(
        "--precision",
        choices=["bf16", "fp32"],
        default="bf16" if hardware.supports_bf16 else "fp32",
    )
    args = parser.parse_args()
    dtype = {"bf16": "bfloat16", "fp32": "float32"}[args.precision]
    command = [sys.executable, "-c", PEAK_FLOPS_SCRIPT, hardware.device_type, dtype]
    peak_flops = float(run_command(command))
    print(
        f"{args.ranks} x {hardware.name}, torch {torch.__version__}, {args.precision}; "
        f"sustained matmul {peak_flops / 1e12:.3g} TFLOP/s per rank"
    )
    speedups = [compare_variants(name, args, peak_flops) for name in args.workloads]
    if len(speedups) > 1 and all(speedups):
        print(f"\nGeometric mean: {statistics.geometric_mean(speedups):.2f}x")


if __name__ == "__main__":
    main()
