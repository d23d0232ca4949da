"""Compare `shardwright.fit` with DDP and FSDP2, on BERT and a ResNet, without compilation.

python benchmarks/any_model.py [bert|resnet ...]
"""

import functools
import json
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import torch
import torch.distributed as dist
from compare import GPU_COUNT, WARM_UP_STEPS
from processes import build_torchrun_command, read_jsonl, run_command
from torch.distributed.fsdp import fully_shard

import shardwright
from shardwright.model.block_discovery import find_blocks
from shardwright.runtime.device import describe_device

sys.path.append(str(Path(__file__).parents[1] / "examples"))
import masked_lm
import resnet

RANK_COUNT = GPU_COUNT or 2
STEP_COUNT = 8
DEVICE = "cuda" if GPU_COUNT else "cpu"
USES_BF16 = describe_device(torch.device(DEVICE), 1).supports_bf16


class Task(NamedTuple):
    build_model: Callable
    dataset: torch.utils.data.Dataset
    compute_loss: Callable
    samples_per_rank: int  # in each step


# BERT-small and ResNet-18.
TASKS = {
    "bert": Task(
        functools.partial(masked_lm.build_model, 512, 4, 30522),
        masked_lm.CountingDataset(9999, 128, 30522),
        masked_lm.compute_loss,
        4,
    ),
    "resnet": Task(
        functools.partial(resnet.build_model, 64, 2),
        resnet.StripeDataset(9999, 128),
        resnet.compute_loss,
        16,
    ),
}


class ModelWithLoss(torch.nn.Module):
    def __init__(self, model, compute_loss):
        super().__init__()
        self.model = model
        self.compute_loss = compute_loss

    def forward(self, batch):
        with torch.autocast(DEVICE, torch.bfloat16, USES_BF16):
            loss_sum, count = self.compute_loss(self.model, batch)
        return loss_sum / count


def run_peer_rank(peer, task_name, output_prefix):
    if GPU_COUNT:
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl" if GPU_COUNT else "gloo")
    task = TASKS[task_name]
    model = ModelWithLoss(task.build_model(), task.compute_loss).to(DEVICE)
    if peer == "ddp":
        model = torch.nn.parallel.DistributedDataParallel(
            model, gradient_as_bucket_view=True, find_unused_parameters=task_name == "bert"
        )
    else:
        for module in (*find_blocks(model, []), model):
            fully_shard(module, reshard_after_forward=False)
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    batches = iter(torch.utils.data.DataLoader(task.dataset, task.samples_per_rank, shuffle=True))
    step_seconds = []
    for _ in range(STEP_COUNT):
        start = time.perf_counter()
        model(next(batches)).backward()
        grad_norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0, foreach=True)
        optimizer.step()
        optimizer.zero_grad()
        grad_norm.item()
        step_seconds.append(time.perf_counter() - start)
    Path(f"{output_prefix}-{dist.get_rank()}").write_text(json.dumps(step_seconds))
    dist.barrier()
    os._exit(0)  # DDP's destructor can hang on Gloo


def run_shardwright(task_name, run_directory):
    task = TASKS[task_name]
    settings = {
        "run.dir": run_directory,
        "train.steps": STEP_COUNT,
        "train.global_batch": task.samples_per_rank * RANK_COUNT,
        "parallel.ranks": RANK_COUNT,
        "checkpoint.every": 0,
    }
    shardwright.fit(task.build_model, task.dataset, task.compute_loss, settings)


def compare_task(task_name):
    with tempfile.TemporaryDirectory() as directory:
        run_command([sys.executable, __file__, "--shardwright", task_name, directory])
        metrics = read_jsonl(Path(directory, "metrics.jsonl"))
        step_seconds = {"shardwright": [line["step_seconds"] for line in metrics]}
        for peer in ("ddp", "fsdp2"):
            arguments = [__file__, "--rank", peer, task_name, f"{directory}/{peer}"]
            run_command(build_torchrun_command(RANK_COUNT, *arguments))
            step_seconds[peer] = json.loads(Path(directory, f"{peer}-0").read_text())
    global_batch = TASKS[task_name].samples_per_rank * RANK_COUNT
    throughputs = {
        trainer: global_batch / statistics.median(seconds[WARM_UP_STEPS:])
        for trainer, seconds in step_seconds.items()
    }
    summary = ", ".join(f"{trainer} {value:.2f}" for trainer, value in throughputs.items())
    speedup = throughputs["shardwright"] / max(throughputs["ddp"], throughputs["fsdp2"])
    print(f"{task_name}, samples/s: {summary}; {speedup:.2f}x")


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["--rank", *arguments]:
            run_peer_rank(*arguments)
        case ["--shardwright", *arguments]:
            run_shardwright(*arguments)
        case task_names:
            for name in task_names or TASKS:
                compare_task(name)
