"""Resolving `moe.kernel`, with a trial of one layer's experts on the job's own device."""

import dataclasses
import functools
import logging
from pathlib import Path

import torch
from torch import Tensor, nn

from shardwright.architectures.model_config import ModelConfig
from shardwright.kernels.experts_fused import SIZE_MULTIPLE
from shardwright.kernels.selection import Trial, select_kernel
from shardwright.layout.rules import compute_micro_batch_shape, compute_padded_length
from shardwright.model.native.experts import RoutedExperts
from shardwright.model.parallel_hooks import ParallelHooks
from shardwright.runtime.device import has_triton
from shardwright.settings.schema import Settings

log = logging.getLogger(__name__)

_TOLERANCE = 0.02  # several roundings to bf16
_MAX_TRIAL_WEIGHTS = 1 << 27  # elements in each of the three matrices
_MAX_TRIAL_ROWS = 1 << 17
_MAX_ROWS_PER_EXPERT = 4096


def select_expert_kernel(config: ModelConfig, settings: Settings, device: torch.device) -> str:
    """Return the value of `moe.kernel` for `settings`, whose layout is planned."""
    moe, parallel = config.experts, settings.parallel
    assert moe is not None
    requested = settings.given().get("moe.kernel")
    if reason := _find_obstacle(config, settings, device):
        if requested == "triton":
            log.info(f"moe.kernel = triton needs {reason}, so this job uses pytorch.")
        return "pytorch"
    if requested:
        return requested
    token_count = compute_micro_batch_shape(settings)[1] * compute_padded_length(settings)
    row_count = token_count * moe.top_k * parallel.ep // (parallel.tp * parallel.cp)
    mean_rows = min(max(row_count // moe.expert_count, 1), _MAX_ROWS_PER_EXPERT)
    rows_per_expert = 1 << (mean_rows.bit_length() - 1)  # similar batches share a cached choice
    expert_count = min(
        moe.expert_count // parallel.ep,
        max(1, _MAX_TRIAL_WEIGHTS // (config.hidden_size * moe.intermediate_size)),
        _MAX_TRIAL_ROWS // rows_per_expert,
    )
    trial_moe = dataclasses.replace(
        moe, expert_count=expert_count, top_k=min(moe.top_k, expert_count)
    )
    dtype = torch.float16 if settings.train.precision == "fp16" else torch.bfloat16
    is_compiled = settings.train.compile == "on"
    shape_class = {
        "sizes": [config.hidden_size, moe.intermediate_size, expert_count, trial_moe.top_k],
        "rows_per_expert": rows_per_expert,
        "dtype": str(dtype),
        "is_compiled": is_compiled,
    }

    def create_trials() -> dict[str, Trial]:
        with torch.device("meta"):
            experts = RoutedExperts(config, trial_moe, False, ParallelHooks())
        if is_compiled:
            experts.compile_kernels()
        trial_token_count = rows_per_expert * expert_count // trial_moe.top_k
        return create_expert_trials(experts, trial_token_count, trial_moe.top_k, dtype, device)

    cache_directory = Path(settings.data.cache)
    kernel = select_kernel(
        "experts", shape_class, create_trials, _TOLERANCE, device, cache_directory
    )
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats(device)
    return kernel


def _find_obstacle(config: ModelConfig, settings: Settings, device: torch.device) -> str | None:
    """Return what the Triton kernels need and this job lacks, or None."""
    assert config.experts is not None
    if device.type != "cuda" or torch.cuda.get_device_capability(device) < (8, 0):
        return "an Ampere or later GPU"
    if not has_triton():
        return "Triton and a C compiler"
    if settings.train.precision == "fp32":
        return "a train.precision other than fp32"
    sizes = config.hidden_size, config.experts.intermediate_size
    if config.activation != "silu" or any(size % SIZE_MULTIPLE for size in sizes):
        return f"SwiGLU experts whose sizes are multiples of {SIZE_MULTIPLE}"
    return None


def create_expert_trials(
    experts: RoutedExperts, token_count: int, top_k: int, dtype: torch.dtype, device: torch.device
) -> dict[str, Trial]:
    """Give `experts` random weights, and return a forward and backward pass with each kernel."""
    generator = torch.Generator(device).manual_seed(0)
    draw = functools.partial(torch.randn, generator=generator, device=device, dtype=dtype)
    for layer in (experts.gate_proj, experts.up_proj, experts.down_proj):
        layer.weight = nn.Parameter(draw(layer.weight.shape) * layer.weight.shape[1] ** -0.5)
        layer.weight.grad_dtype = torch.float32
    x, d_out = draw(2, token_count, experts.gate_proj.weight.shape[1])
    scores = draw(token_count, experts.expert_count, dtype=torch.float32).softmax(1)
    routing_weights, expert_indices = scores.topk(top_k)
    inputs = x.requires_grad_(), routing_weights.requires_grad_()

    def run_trial(is_fused: bool) -> list[Tensor]:
        experts.is_fused = is_fused
        experts.zero_grad()
        for _ in range(2):  # the second pass adds to existing weight gradients
            output = experts(inputs[0], expert_indices, inputs[1])
            input_gradients = torch.autograd.grad(output, inputs, d_out)
        weight_gradients = [p.grad for p in experts.parameters() if p.grad is not None]
        return [output.detach(), *input_gradients, *weight_gradients]

    return {"pytorch": lambda: run_trial(False), "triton": lambda: run_trial(True)}
