"""Train one small model with each parallel layout on two CPU ranks, and compare the results.

Only the layout changes. The weights, the samples, the batch of 8 sequences, the micro-batch of 1,
fp32 and AdamW are the same in every row, and so is the loss. docs/performance.md has the table.
"""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "benchmarks"))

from layouts import measure_layout
from workloads import Workload

# With so small a vocabulary, the pipeline's stages cost about the same.
CONFIG = {
    "model_type": "llama",
    "num_hidden_layers": 4,
    "hidden_size": 256,
    "intermediate_size": 768,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "vocab_size": 64,
}
WORKLOAD = Workload(CONFIG, seq_len=256, sequences_per_rank=4, peer_micro_batch=1)
STEP_COUNT = 4
# Each layout's keys in [parallel], and what to look for in its row.
LAYOUTS = {
    "one process": ({"ranks": 1}, "what every other row must reproduce"),
    "DDP": ({"zero": 0}, "each rank has all of the state, and half of the batch"),
    "ZeRO-1": ({"zero": 1}, "half of the state, for the same traffic"),
    "ZeRO-2": ({"zero": 2}, "gradients are also sharded, and reduced after every micro-batch"),
    "ZeRO-3": ({"zero": 3}, "weights are also sharded, and gathered before every use"),
    "tensor": ({"tp": 2}, "half of each matrix; activations are sent in every block"),
    "context, ring": ({"cp": 2}, "half of each sequence; keys and values circulate"),
    "context, Ulysses": ({"cp": 2, "cp_method": "ulysses"}, "an all-to-all shards by heads"),
    "GPipe": ({"pp": 2, "schedule": "gpipe"}, "half of the layers; all micro-batches are held"),
    "1F1B": (
        {"pp": 2, "schedule": "1f1b"},
        "the same bubble in theory, with two micro-batches held",
    ),
    "interleaved": ({"pp": 2, "schedule": "interleaved"}, "shorter stages shorten the bubble"),
    "zero-bubble": ({"pp": 2, "schedule": "zero-bubble"}, "weight gradients fill the bubble"),
    "DualPipe": ({"pp": 2, "schedule": "dualpipe"}, "each forward is paired with a backward"),
}

rows = []
for name, (keys, explanation) in LAYOUTS.items():
    flags = " ".join(f"--parallel.{key.replace('_', '-')} {value}" for key, value in keys.items())
    print(f"{name} ({flags}): {explanation}", flush=True)
    measured = measure_layout(WORKLOAD, STEP_COUNT, **keys)
    sizes = " | ".join(f"{measured[part] / 1e6:11.1f}" for part in ("state", "activations", "sent"))
    rows.append(f"| {name:<16} | {sizes} | {measured['idle']:5.1%} | {measured['loss']:.5f} |")

print(f"\nMB per rank, the pipeline's idle fraction, and the loss of step {STEP_COUNT}:\n")
print(f"| {'layout':<16} |       state | activations | sent / step |  idle |    loss |")
print(f"|{'-' * 18}|{'------------:|' * 3}------:|--------:|", *rows, sep="\n")
