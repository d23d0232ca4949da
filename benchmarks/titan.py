"""One rank of torchtitan's own trainer and Llama, on random tokens. `compare.py` starts it.

It needs torchtitan 0.2.2: later releases do not import under torch 2.11. As in `peer.py`, master
weights and state are fp32, AdamW is fused, and every block and the loss are compiled. torchtitan
itself chooses autocast on one GPU and FSDP2 on several.
"""

import argparse
import dataclasses
import importlib.util
import json
import os
import sys
import time
from unittest.mock import Mock

import torch
import torch.distributed as dist
from workloads import WORKLOADS

# torchtitan imports these for a loader and a log that are not used here.
if not importlib.util.find_spec("datasets"):
    sys.modules["datasets"] = sys.modules["datasets.distributed"] = Mock()
if not importlib.util.find_spec("tensorboard"):
    sys.modules["torch.utils.tensorboard"] = Mock()

from torchtitan.config import JobConfig
from torchtitan.models import llama3
from torchtitan.models.llama3.model.args import RoPEScalingArgs
from torchtitan.protocols.train_spec import register_train_spec
from torchtitan.tools.logging import init_logger
from torchtitan.tools.utils import device_module
from torchtitan.train import Trainer


class TiedLlama(llama3.Transformer):
    """torchtitan's Llama cannot tie embeddings. Tie them after allocation, which would undo it."""

    def init_weights(self, buffer_device=None):
        super().init_weights(buffer_device)
        self.tok_embeddings.weight = self.output.weight


class TimedTrainer(Trainer):
    def __init__(self, job):
        super().__init__(job)
        self.step_seconds = []

    def train_step(self, batches):
        dist.barrier()
        start = time.perf_counter()
        super().train_step(batches)
        dist.barrier()
        device_module.synchronize()
        self.step_seconds.append(time.perf_counter() - start)


def build_train_spec(workload, args):
    config = workload.config
    model_args = llama3.TransformerModelArgs(
        dim=config["hidden_size"],
        n_layers=config["num_hidden_layers"],
        n_heads=config["num_attention_heads"],
        n_kv_heads=config["num_key_value_heads"],
        vocab_size=config["vocab_size"],
        norm_eps=config["rms_norm_eps"],
        rope_scaling_args=RoPEScalingArgs(scaling_factor=1),
        # There is no argument for the intermediate size, so a tiny one is rounded up to it.
        ffn_dim_multiplier=1 / config["hidden_size"],
        multiple_of=config["intermediate_size"],
    )

    def generate_batches(dp_rank, **_):
        shape = args.steps * args.sequences, workload.seq_len + 1
        generator = torch.Generator().manual_seed(dp_rank)
        batches = torch.randint(model_args.vocab_size, shape, generator=generator).split(
            args.micro_batch
        )
        return [({"input": ids[:, :-1].contiguous()}, ids[:, 1:].contiguous()) for ids in batches]

    return dataclasses.replace(
        llama3.get_train_spec(),
        model_cls=TiedLlama if config["tie_word_embeddings"] else llama3.Transformer,
        model_args={args.workload: model_args},
        build_dataloader_fn=generate_batches,
        build_tokenizer_fn=None,
        state_dict_adapter=None,
    )


def build_job_config(workload, args):
    """torchtitan's defaults for AdamW and for clipping equal those of `peer.py`."""
    job = JobConfig()
    job.job.dump_folder = f"{args.output_path}.logs"
    job.model.name, job.model.flavor = "workload", args.workload
    job.training.steps, job.training.seq_len = args.steps, workload.seq_len
    job.training.local_batch_size = args.micro_batch
    job.training.global_batch_size = args.sequences * int(os.environ["WORLD_SIZE"])
    job.training.mixed_precision_param = "bfloat16" if args.bf16 else "float32"
    job.optimizer.lr = 3e-4
    job.lr_scheduler.warmup_steps, job.lr_scheduler.min_lr_factor = 0, 1.0
    job.compile.enable = True
    job.activation_checkpoint.mode = "none"
    job.parallelism.fsdp_reshard_after_forward = "never"
    job.metrics.log_freq = args.steps + 1  # logging a step resets the peak memory
    return job


def main():
    parser = argparse.ArgumentParser()
    for name in ("workload", "output_path"):
        parser.add_argument(name)
    for name in ("--steps", "--sequences", "--micro-batch"):
        parser.add_argument(name, type=int, required=True)
    parser.add_argument("--bf16", action="store_true")
    args = parser.parse_args()
    workload = WORKLOADS[args.workload]
    if workload.config["model_type"] != "llama":
        parser.error("torchtitan runs only the Llama workloads")
    init_logger()  # or its warnings go to stderr, where compare.py looks for the error
    register_train_spec("workload", build_train_spec(workload, args))
    trainer = TimedTrainer(build_job_config(workload, args))
    trainer.train()
    if dist.get_rank() == 0:
        memory = device_module.max_memory_allocated()
        with open(args.output_path, "w") as file:
            json.dump({"seconds": trainer.step_seconds, "memory": memory}, file)
    trainer.close()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
