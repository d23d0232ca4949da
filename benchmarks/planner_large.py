"""Plans for four published runs, compared with their published degrees, and the planning time.

python benchmarks/planner_large.py
"""

import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from workloads import build_llama_config

from shardwright import Settings
from shardwright.plan.report import format_layout


def build_gpt_config(layer_count, hidden_size, head_count, vocab_size=51200, context_length=1024):
    return {
        "model_type": "gpt2",
        "n_positions": context_length,
        "n_layer": layer_count,
        "n_embd": hidden_size,
        "n_head": head_count,
        "vocab_size": vocab_size,
    }


JOB_KEYS = (
    "cluster.device",
    "cluster.hosts",
    "train.global_batch",
    "data.seq_len",
    "train.precision",
)
# The model config, the values of `JOB_KEYS`, and the published degrees.
RUNS = {
    "Llama 3 405B": (
        build_llama_config(126, 16384, 53248, 128, 8, 128256),
        ("h100", 2048, 2048, 8192, "bf16"),
        {"tp": 8, "cp": 1, "pp": 16},
    ),
    "GPT 530B": (
        build_gpt_config(105, 20480, 128, context_length=2048),
        ("a100-80gb", 315, 2520, 2048, "bf16"),
        {"tp": 8, "cp": 1, "pp": 35},
    ),
    "GPT 1T": (
        build_gpt_config(128, 25600, 160, context_length=2048),
        ("a100-80gb", 384, 3072, 2048, "bf16"),
        {"tp": 8, "cp": 1, "pp": 64},
    ),
    "DeepSeek-V3": (
        build_llama_config(61, 7168, 18432, 128, 128, 129280) | {"model_type": "deepseek_v3"},
        ("h100", 256, 15360, 4096, "fp8"),
        {"tp": 1, "cp": 1, "pp": 16, "ep": 64},
    ),
}


def run_planner(label, settings):
    """Time the `plan` command, print its best layout, and return that layout's settings."""
    flags = [f"--{key}={value}" for key, value in settings.items()]
    command = [sys.executable, "-m", "shardwright", "plan", "--json", *flags]
    start = time.perf_counter()
    best = json.loads(subprocess.check_output(command))["layouts"][0]
    seconds = time.perf_counter() - start
    print(
        f"  {label}, in {seconds:.2f} s: {format_layout(Settings().replace(best['settings']))};",
        f"{best['step_seconds']:.1f} s per step, MFU {best['mfu']:.0%}, fits {best['fits']}",
    )
    return best["settings"]


def main():
    for name, (config, values, degrees) in RUNS.items():
        with tempfile.TemporaryDirectory() as directory:
            Path(directory, "config.json").write_text(json.dumps(config))
            job = {"model.source": directory, **dict(zip(JOB_KEYS, values, strict=True))}
            print(name)
            best_layout = run_planner("searched", job)
            run_planner("pinned", job | best_layout)
            published_layout = {f"parallel.{axis}": degree for axis, degree in degrees.items()}
            run_planner("published degrees", job | published_layout)


if __name__ == "__main__":
    main()
