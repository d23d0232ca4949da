"""Wall time to one validation loss on real text: DDP with AdamW, and Shardwright with Muon.

python benchmarks/time_to_loss.py TEXT_FILE [TEXT_FILE ...]

Both train the same model on the same batches, and both learning rates are swept. The target is the
peer's best final loss. Shardwright runs increasingly long schedules until one ends below it.
"""

import argparse
import json
import os
import statistics
import sys
import tempfile
import time
from pathlib import Path

import tokenizers
import torch
import torch.distributed as dist
import transformers
from compare import WARM_UP_STEPS
from peer import DEVICE, create_ddp_trainer
from processes import build_torchrun_command, build_train_command, read_jsonl, run_command

from shardwright.architectures.presets import PRESETS
from shardwright.job.preparation import prepare_training
from shardwright.optim.schedule import compute_learning_rate
from shardwright.settings.load import load_settings

VOCAB_SIZE = 2048
SEQ_LEN = 128
GLOBAL_BATCH = 16
MUON = {"optim.name": "muon", "optim.schedule": "wsd", "optim.beta1": 0.7, "optim.table_gain": 3}


def write_text_inputs(text_paths, directory):
    """Write one sequence per record, so that both trainers use the same attention mask.

    Every 40th record is held out. Returns the settings that train on the files.
    """
    tokenizer = tokenizers.ByteLevelBPETokenizer()
    tokenizer.train(text_paths, VOCAB_SIZE, show_progress=False)
    ids = [token for path in text_paths for token in tokenizer.encode(Path(path).read_text()).ids]
    rows = [ids[start : start + SEQ_LEN] for start in range(0, len(ids) - SEQ_LEN, SEQ_LEN)]
    splits = {"train": [row for index, row in enumerate(rows) if index % 40], "valid": rows[::40]}
    for split, split_rows in splits.items():
        lines = (json.dumps({"input_ids": row}) for row in split_rows)
        (directory / f"{split}.jsonl").write_text("\n".join(lines))
    (directory / "config.json").write_text(json.dumps(PRESETS["tiny"] | {"vocab_size": VOCAB_SIZE}))
    return {
        "model.source": str(directory),
        "data.train": str(directory / "train.jsonl"),
        "data.valid": str(directory / "valid.jsonl"),
        "data.seq_len": SEQ_LEN,
        "data.cache": str(directory / "cache"),
        "train.global_batch": GLOBAL_BATCH,
        "train.compile": "on",
        "checkpoint.every": 0,
    }


def run_peer_rank(settings_json, output_prefix):
    dist.init_process_group("nccl" if DEVICE == "cuda" else "gloo")
    job = prepare_training(load_settings(json.loads(settings_json), {}), allow_resume=False)
    settings = job.settings
    torch.manual_seed(0)
    config = transformers.AutoConfig.from_pretrained(settings.model.source, use_cache=False)
    model = transformers.AutoModelForCausalLM.from_config(config).to(DEVICE)
    for block in model.model.layers:
        block.compile()
    model.loss_function = torch.compile(model.loss_function)
    trainer = create_ddp_trainer(model, argparse.Namespace(bf16=settings.train.precision == "bf16"))
    step_seconds = []
    for step in range(settings.train.steps):
        first_position = step * GLOBAL_BATCH + dist.get_rank()
        positions = range(first_position, (step + 1) * GLOBAL_BATCH, dist.get_world_size())
        batch = job.samples["train"].read_rows(positions, len(positions)).tokens
        start = time.perf_counter()
        learning_rate = compute_learning_rate(settings, step + 1)
        trainer.run_step([torch.from_numpy(batch).to(DEVICE)], learning_rate)
        torch.get_device_module(DEVICE).synchronize()
        step_seconds.append(time.perf_counter() - start)
    count = job.samples["valid"].samples_per_epoch
    ids = torch.from_numpy(job.samples["valid"].read_rows(range(count), count).tokens).to(DEVICE)
    with torch.no_grad(), torch.compiler.set_stance("force_eager"):
        valid_loss = model(ids, labels=ids).loss.item()
    Path(f"{output_prefix}-{dist.get_rank()}").write_text(json.dumps([valid_loss, step_seconds]))
    dist.barrier()
    os._exit(0)  # DDP's destructor can hang on Gloo


def report_run(label, settings, valid_loss, step_seconds):
    """Print and return the loss and the training time, which excludes compilation."""
    total_seconds = statistics.median(step_seconds[WARM_UP_STEPS:]) * len(step_seconds)
    print(
        f"{label:12} {len(step_seconds):4} steps  lr {settings['optim.lr']:<6} {valid_loss:.4f}  "
        f"{total_seconds:5.1f} s"
    )
    return valid_loss, total_seconds


def measure_peer(settings, directory):
    arguments = [__file__, "--rank", json.dumps(settings), directory / "peer"]
    run_command(build_torchrun_command(settings["parallel.ranks"], *arguments))
    valid_loss, step_seconds = json.loads((directory / "peer-0").read_text())
    return report_run("DDP, AdamW", settings, valid_loss, step_seconds)


def measure_shardwright(settings):
    with tempfile.TemporaryDirectory() as run_directory:
        run_command(build_train_command(settings | {"run.dir": run_directory}))
        metrics = read_jsonl(Path(run_directory, "metrics.jsonl"))
    step_seconds = [line["step_seconds"] for line in metrics]
    return report_run("Shardwright", settings, metrics[-1]["valid_loss"], step_seconds)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", nargs="+")
    parser.add_argument("--ranks", type=int, default=torch.cuda.device_count() or 2)
    parser.add_argument("--steps", type=int, default=480, help="the peer's step count")
    parser.add_argument("--peer-rates", type=float, nargs="+", default=[3e-3, 6e-3, 1.2e-2])
    parser.add_argument("--rates", type=float, nargs="+", default=[7e-3, 1.4e-2, 2e-2])
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        common = write_text_inputs(args.text, directory) | {"parallel.ranks": args.ranks}
        target_loss, peer_seconds = min(
            measure_peer(common | {"train.steps": args.steps, "optim.lr": lr}, directory)
            for lr in args.peer_rates
        )
        learning_rates = args.rates
        for twelfths in range(4, 13):
            step_count = args.steps * twelfths // 12
            schedule = {"train.steps": step_count, "optim.decay_steps": step_count * 3 // 5}
            results = {
                lr: measure_shardwright(common | MUON | schedule | {"optim.lr": lr})
                for lr in learning_rates
            }
            best_lr = min(results, key=results.__getitem__)
            loss, seconds = results[best_lr]
            if loss <= target_loss:
                fraction = seconds / peer_seconds
                print(f"{fraction:.2f} of the peer's time, {twelfths}/12 of its steps")
                break
            learning_rates = [best_lr]


if __name__ == "__main__":
    if sys.argv[1:2] == ["--rank"]:
        run_peer_rank(*sys.argv[2:])
    else:
        main()
