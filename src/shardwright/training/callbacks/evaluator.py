"""Computes the validation loss, during training and for the `eval` command."""

import logging
import math

import torch

from shardwright.job.preparation import Job
from shardwright.job.results import EvalResult
from shardwright.layout.flops import count_sequence_flops
from shardwright.observe.console import format_plural
from shardwright.plan.selection import should_compile
from shardwright.runtime.profiler_ranges import record_range
from shardwright.training.callbacks.base import Callback, Metrics
from shardwright.training.engine import TrainingEngine

log = logging.getLogger(__name__)

_MAX_EXPONENT = 700  # `math.exp` overflows near 710


class Evaluator(Callback):
    """Adds `valid_loss` to the metrics every `train.valid_every` steps, and at the last step."""

    def is_due(self, step: int) -> bool:
        train = self.state.settings.train
        is_periodic_step = train.valid_every > 0 and step % train.valid_every == 0
        return (step == train.steps or is_periodic_step) and "valid" in self.state.job.samples

    def add_metrics(self, metrics: Metrics) -> None:
        state = self.state
        if not self.is_due(metrics["step"]):
            return
        if state.valid_loss is None:
            sample_count = state.job.samples["valid"].samples_per_epoch
            log.info(f"Validating on {format_plural(sample_count, 'sample')}.")
        state.valid_loss = run_validation(state.engine, state.job).loss
        metrics["valid_loss"] = state.valid_loss


def estimate_validation_flops(job: Job) -> float:
    forward_flops = count_sequence_flops(job.model.config, job.settings.data.seq_len) / 3
    return forward_flops * job.samples["valid"].samples_per_epoch


def run_validation(engine: TrainingEngine, job: Job) -> EvalResult:
    """Run one epoch of the validation data. All ranks of the engine's mesh must call it."""
    train, world = engine.settings.train, engine.world
    # A forward-only graph is compiled separately, which costs more than a short validation saves.
    validation_count = train.steps // train.valid_every if train.valid_every else 1
    rank_flops = validation_count * estimate_validation_flops(job) / world.size
    compiles = should_compile(rank_flops, world.hardware, train.precision)
    if world.device.type == "cuda" and engine.mesh.pp.size() > 1:
        # These sends may open new NCCL connections, which allocate outside PyTorch's cache.
        torch.cuda.empty_cache()
    with (
        torch.compiler.set_stance("default" if compiles else "force_eager"),
        record_range("validation"),
    ):
        loss, target_count = engine.compute_validation_loss(job.samples["valid"])
    return EvalResult(loss, math.exp(min(loss, _MAX_EXPONENT)), target_count)
