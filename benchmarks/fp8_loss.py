"""The validation loss after the same 400 steps in bf16 and in FP8, for two seeds.

python benchmarks/fp8_loss.py TEXT_FILE
"""

import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from transformers import AutoTokenizer  # noqa: F401  its first import is not thread-safe

import shardwright

SEEDS = (0, 1)


def measure_valid_loss(directory, precision, seed):
    data_files = {split: directory / f"{split}.txt" for split in ("train", "valid")}
    return shardwright.train(
        run={"dir": directory / f"{precision}-{seed}", "seed": seed},
        model={"source": "30m"},
        data={**data_files, "tokenizer": "bytes", "seq_len": 512, "cache": directory / "cache"},
        train={"steps": 400, "global_batch": 16, "precision": precision, "compile": "on"},
        optim={"lr": 1e-3},
        parallel={"ranks": 1},
        checkpoint={"every": 0},
    ).valid_loss


def main(text_path):
    text = Path(text_path).read_text()
    train_length = len(text) * 19 // 20
    with tempfile.TemporaryDirectory() as name, ThreadPoolExecutor(4) as pool:
        directory = Path(name)
        (directory / "train.txt").write_text(text[:train_length])
        (directory / "valid.txt").write_text(text[train_length:])
        futures = {
            (precision, seed): pool.submit(measure_valid_loss, directory, precision, seed)
            for seed in SEEDS
            for precision in ("bf16", "fp8")
        }
    for seed in SEEDS:
        bf16_loss, fp8_loss = futures["bf16", seed].result(), futures["fp8", seed].result()
        difference = fp8_loss / bf16_loss - 1
        print(f"seed {seed}: bf16 {bf16_loss:.4f}, fp8 {fp8_loss:.4f}, {difference:+.2%}")


if __name__ == "__main__":
    main(*sys.argv[1:])
