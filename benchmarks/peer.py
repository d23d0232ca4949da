"""One rank of a peer, training a `transformers` model on random tokens. `compare.py` starts it.

Each peer is set up for speed: fp32 master weights and state, fused AdamW, clipping at 1, SDPA, and
every block and the loss compiled.
"""

import argparse
import contextlib
import json
import os
import resource
import time

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import (
    CPUOffloadPolicy,
    MixedPrecisionPolicy,
    OffloadPolicy,
    fully_shard,
)
from torch.distributed.tensor import DTensor
from transformers import AutoConfig, AutoModelForCausalLM
from workloads import WORKLOADS

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
LEARNING_RATE = 3e-4


def create_adamw(parameters):
    return torch.optim.AdamW(parameters, LEARNING_RATE, (0.9, 0.95), weight_decay=0.1, fused=True)


class TorchTrainer:
    """A plain training loop. Each micro-batch runs inside `create_context(is_last)`."""

    def __init__(self, model, create_context):
        self.model = model
        self.create_context = create_context
        # The tensor parallelism of `transformers` mixes sharded and plain parameters, which cannot
        # share a fused call.
        parameter_types = sorted({type(parameter) for parameter in model.parameters()}, key=str)
        self.groups = [
            [parameter for parameter in model.parameters() if type(parameter) is parameter_type]
            for parameter_type in parameter_types
        ]
        self.optimizer = create_adamw([{"params": group} for group in self.groups])

    def run_step(self, batches, learning_rate=LEARNING_RATE):
        for group in self.optimizer.param_groups:
            group["lr"] = learning_rate
        for batch in batches:
            with self.create_context(batch is batches[-1]):
                (self.model(input_ids=batch, labels=batch).loss / len(batches)).backward()
        self._clip_gradients()
        self.optimizer.step()
        self.optimizer.zero_grad()

    def _clip_gradients(self):
        group_norms = []
        for group in self.groups:
            gradients = [parameter.grad for parameter in group]
            norm = torch.nn.utils.get_total_norm(gradients, foreach=True)
            group_norms.append(norm.full_tensor() if isinstance(norm, DTensor) else norm)
        total_norm = torch.stack(group_norms).norm()
        for group in self.groups:
            torch.nn.utils.clip_grads_with_norm_(group, 1.0, total_norm, foreach=True)


class DeepSpeedTrainer:
    def __init__(self, model, args):
        os.environ["DS_ACCELERATOR"] = DEVICE
        import deepspeed

        config = {
            "train_micro_batch_size_per_gpu": args.micro_batch,
            "gradient_accumulation_steps": args.sequences // args.micro_batch,
            "gradient_clipping": 1.0,
            "bf16": {"enabled": args.bf16},
            "zero_optimization": {"stage": 1},
        }
        if args.peer == "deepspeed-nvme":
            config["zero_optimization"] = build_nvme_config(model, f"{args.output_path}.nvme")
            config["optimizer"] = {"type": "AdamW", "params": {"lr": LEARNING_RATE}}
            optimizer = None
        else:
            optimizer = create_adamw(model.parameters())
        self.engine = deepspeed.initialize(model=model, optimizer=optimizer, config=config)[0]

    def run_step(self, batches):
        for batch in batches:
            self.engine.backward(self.engine(input_ids=batch, labels=batch).loss)
            self.engine.step()


def build_nvme_config(model, nvme_path):
    offload = {"device": "nvme", "nvme_path": nvme_path}
    max_parameter_size = max(parameter.numel() for parameter in model.parameters())
    block_size = sum(parameter.numel() for parameter in model.model.layers[0].parameters())
    buffers = {"buffer_size": max_parameter_size + 4096, "buffer_count": 24, "max_in_cpu": 0}
    return {
        "stage": 3,
        "offload_optimizer": offload,
        "offload_param": offload | buffers,
        "sub_group_size": max_parameter_size,
        # Each parameter in flight takes a buffer, so it prefetches only one block.
        "stage3_prefetch_bucket_size": block_size,
        "stage3_max_reuse_distance": 0,
    }


def enable_autocast(model, args):
    model.forward = torch.autocast(DEVICE, torch.bfloat16, enabled=args.bf16)(model.forward)


def create_tensor_parallel_trainer(model, args):
    enable_autocast(model, args)
    return TorchTrainer(model, lambda is_last: contextlib.nullcontext())


def reload_with_tensor_parallelism(model, directory):
    """`transformers` shards a model only while it loads one."""
    from transformers.distributed import DistributedConfig

    model.save_pretrained(directory)
    dist.barrier()
    return AutoModelForCausalLM.from_pretrained(
        directory,
        dtype=torch.float32,
        attn_implementation="sdpa",
        distributed_config=DistributedConfig(tp_size=dist.get_world_size()),
    ).train()


def create_ddp_trainer(model, args):
    enable_autocast(model, args)
    ddp_model = torch.nn.parallel.DistributedDataParallel(
        model, gradient_as_bucket_view=True, broadcast_buffers=False
    )
    return TorchTrainer(
        ddp_model, lambda is_last: contextlib.nullcontext() if is_last else ddp_model.no_sync()
    )


def create_fsdp2_trainer(model, args):
    is_zero3 = args.peer.startswith("fsdp2-zero3")
    mesh = init_device_mesh(DEVICE, (dist.get_world_size(),))
    precision_policy = MixedPrecisionPolicy(torch.bfloat16 if args.bf16 else None, torch.float32)
    offload_policy = CPUOffloadPolicy() if args.peer.endswith("offload") else OffloadPolicy()
    for module in (*model.model.layers, model):
        fully_shard(
            module,
            mesh=mesh,
            mp_policy=precision_policy,
            reshard_after_forward=is_zero3 and module is not model,
            offload_policy=offload_policy,
        )

    def configure_gradient_sync(is_last):
        model.set_requires_gradient_sync(is_last or is_zero3)
        model.set_reshard_after_backward(is_last or is_zero3)
        return contextlib.nullcontext()

    return TorchTrainer(model, configure_gradient_sync)


def create_trainer(args):
    config = AutoConfig.for_model(**WORKLOADS[args.workload].config, use_cache=False)
    trainer_name, _, kernels = args.peer.partition("+")
    if kernels:  # `liger-loss` replaces only the head and the loss, and `liger` also the blocks
        from liger_kernel.transformers import apply_liger_kernel_to_llama

        in_blocks = kernels == "liger"
        apply_liger_kernel_to_llama(rope=in_blocks, rms_norm=in_blocks, swiglu=in_blocks)
    with torch.device(DEVICE):
        model = AutoModelForCausalLM.from_config(config, attn_implementation="sdpa").float().train()
    if trainer_name == "hf-tp":
        model = reload_with_tensor_parallelism(model, f"{args.output_path}.model")
    if kernels != "liger":
        for block in model.model.layers:
            block.compile()
    if not kernels:
        model.loss_function = torch.compile(model.loss_function)
    factories = {
        "ddp": create_ddp_trainer,
        "fsdp2": create_fsdp2_trainer,
        "deepspeed": DeepSpeedTrainer,
        "hf": create_tensor_parallel_trainer,
    }
    return factories[trainer_name.partition("-")[0]](model, args)


def get_peak_memory():
    if DEVICE == "cuda":
        return torch.cuda.max_memory_allocated()
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024


def main():
    parser = argparse.ArgumentParser()
    for name in ("peer", "workload", "output_path"):
        parser.add_argument(name)
    for name in ("--steps", "--sequences", "--micro-batch"):
        parser.add_argument(name, type=int, required=True)
    parser.add_argument("--bf16", action="store_true")
    args = parser.parse_args()
    if DEVICE == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    if args.peer.endswith("offload"):  # its optimizer runs on the host
        torch.set_num_threads(len(os.sched_getaffinity(0)))
    dist.init_process_group("nccl" if DEVICE == "cuda" else "gloo")
    workload = WORKLOADS[args.workload]
    trainer = create_trainer(args)
    torch.manual_seed(0 if args.peer == "hf-tp" else dist.get_rank())  # tp ranks share their data
    step_seconds = []
    for _ in range(args.steps):
        shape = (args.sequences, workload.seq_len)
        ids = torch.randint(workload.config["vocab_size"], shape, device=DEVICE)
        dist.barrier()
        start = time.perf_counter()
        trainer.run_step(ids.split(args.micro_batch))
        dist.barrier()
        torch.get_device_module(DEVICE).synchronize()
        step_seconds.append(time.perf_counter() - start)
    if dist.get_rank() == 0:
        with open(args.output_path, "w") as file:
            json.dump({"seconds": step_seconds, "memory": get_peak_memory()}, file)
    dist.barrier()
    os._exit(0)  # DDP's destructor can hang on Gloo


if __name__ == "__main__":
    main()
