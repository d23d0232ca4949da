"""`verify`: compares a few steps of a layout with the same steps of one process."""

import copy
import dataclasses
import logging
import math
import re
from typing import Any

import torch
from torch import Tensor

from shardwright.architectures.model_config import ModelConfig
from shardwright.job.preparation import Job
from shardwright.job.results import VerifyResult
from shardwright.layout.rules import compute_dp_degree
from shardwright.optim.optimizer import Optimizer
from shardwright.optim.schedule import compute_learning_rate
from shardwright.parallel.shard import Shard
from shardwright.parallel.world import World
from shardwright.plan.selection import count_training_flops
from shardwright.settings.schema import Settings
from shardwright.training import restore
from shardwright.training.engine import StepResult, TrainingEngine
from shardwright.training.engine_factory import create_decoder_engine
from shardwright.training.layout_selection import select_layout

log = logging.getLogger(__name__)

STEP_COUNT = 3
TOLERANCE = 1e-4
# Each rank also holds a whole reference model, and runs the whole batch through it.
_MAX_PARAMETERS = {"cpu": 30e6, "cuda": 500e6}
_MAX_SEQ_LEN = {"cpu": 256, "cuda": 4096}
_SINGLE_PROCESS_SETTINGS = {
    **{f"parallel.{name}": 1 for name in ("ranks", "shard", "tp", "cp", "pp", "ep")},
    **{"parallel.zero": 0, "parallel.schedule": "1f1b", "parallel.virtual_stages": 1},
    **{"train.compile": "off", "train.recompute": "none", "train.micro_batch": 1},
    **{"train.offload": "none", "train.offload_activations": "none", "train.cuda_graphs": "off"},
}


class _RecordingOptimizer(Optimizer):
    """Records each step's gradients, and applies `reference_gradients` instead if they are set.

    Adam magnifies rounding errors in tiny gradients, which would hide an error in the update.
    """

    reference_gradients: dict[str, Tensor] | None = None

    def step(self, *args: Any, **kwargs: Any) -> None:
        self.gradients = {shard: shard.local_grad.clone() for shard in self.shards}
        if self.reference_gradients:
            for shard in self.shards:
                shard.local_grad.copy_(shard.get_slice(self.reference_gradients[shard.name]))
        super().step(*args, **kwargs)


def verify_layout(world: World, job: Job) -> VerifyResult:
    """Collective. Return the largest relative errors of the job's layout in `STEP_COUNT` steps."""
    settings = select_layout(world, job, count_training_flops(job.settings, job.model.config))
    settings, config = _reduce_workload(settings, job)
    reference, engine = engines = [
        create_decoder_engine(world, engine_settings, config, copy.copy(job.objective))
        for engine_settings in (settings.replace(_SINGLE_PROCESS_SETTINGS), settings)
    ]
    reference_optimizer = _RecordingOptimizer(reference.model, settings)
    optimizer = _RecordingOptimizer(engine.model, settings)
    is_full_model = config == job.model.config
    checkpoint = restore.find_checkpoint(world, job) if is_full_model else None
    for new_engine in engines:
        if is_full_model:
            restore.load_initial_state(new_engine, None, job, checkpoint)
        else:
            new_engine.initialize_weights()
    samples = job.samples["train"].with_seq_len(settings.data.seq_len)
    trained_names = [shard.name for shard in reference.shards if shard.is_trained]

    def compute_weight_error() -> float:
        actual = {shard: shard.local for shard in engine.shards}
        expected = {shard.name: shard.local for shard in reference.shards}
        return max(_compute_errors(world, actual, expected, trained_names).values())

    def run_step(engine: TrainingEngine, optimizer: Optimizer, step: int) -> StepResult:
        batches = engine.prepare_batches(samples, (step - 1) * settings.train.global_batch)
        result = engine.run_step(optimizer, batches, step, compute_learning_rate(settings, step))()
        world.barrier()
        return result

    max_errors = {"weights": compute_weight_error()}
    max_gradient_errors: dict[str, float] = {}
    for step in range(1, STEP_COUNT + 1):
        expected = run_step(reference, reference_optimizer, step)
        expected_gradients = {
            shard.name: gradient for shard, gradient in reference_optimizer.gradients.items()
        }
        optimizer.reference_gradients = expected_gradients
        actual = run_step(engine, optimizer, step)
        # A gradient that is zero up to rounding, such as a key bias's, has no meaningful norm.
        min_norm = 1e-3 * expected.grad_norm
        gradient_errors = _compute_errors(
            world, optimizer.gradients, expected_gradients, trained_names, min_norm
        )
        _update_maxima(max_gradient_errors, gradient_errors)
        norm_difference = actual.grad_norm - expected.grad_norm
        errors = {
            "loss": _compute_relative_error(actual.loss - expected.loss, expected.loss),
            "grad_norm": _compute_relative_error(norm_difference, expected.grad_norm),
            "weights": compute_weight_error(),
        }
        _update_maxima(max_errors, errors)
    is_equal = max(*max_errors.values(), *max_gradient_errors.values()) <= TOLERANCE
    return VerifyResult(is_equal, TOLERANCE, gradients=max_gradient_errors, **max_errors)


def _compute_relative_error(difference: float, magnitude: float) -> float:
    ratio = abs(difference) / magnitude if magnitude else abs(difference)
    return math.inf if math.isnan(ratio) else ratio


def _update_maxima(maxima: dict[str, float], values: dict[str, float]) -> None:
    maxima |= {name: max(value, maxima.get(name, 0)) for name, value in values.items()}


def _compute_errors(
    world: World,
    actual: dict[Shard, Tensor],
    expected: dict[str, Tensor],
    trained_names: list[str],
    min_norm: float = 0,
) -> dict[str, float]:
    """Collective. Return, by name, the norm of the error over the norm of the `expected` tensor.

    `actual` has this rank's slices. The divisor is at least `min_norm`.
    """
    local_squares = []
    for shard, values in actual.items():
        whole = expected[shard.name]
        norm = max(float(torch.linalg.vector_norm(whole, dtype=torch.float64)), min_norm)
        difference = values.to(whole) - shard.get_slice(whole)
        error = float(torch.linalg.vector_norm(difference, dtype=torch.float64))
        square = _compute_relative_error(error, norm) ** 2 / shard.replica_count
        local_squares.append((shard.name, square))
    squares = dict.fromkeys(trained_names, 0.0)
    for rank_squares in world.gather_objects(local_squares):
        for name, square in rank_squares:
            squares[name] = squares.get(name, 0) + square
    return {name: math.sqrt(square) for name, square in squares.items()}


def _reduce_workload(settings: Settings, job: Job) -> tuple[Settings, ModelConfig]:
    """Return a job that is quick to check, with the same layout and every kind of layer."""
    train, parallel, config = settings.train, settings.parallel, job.model.config
    seq_len = min(settings.data.seq_len, _MAX_SEQ_LEN[train.device])
    row_count = min(train.micro_batch, 2)
    # Enough for a full schedule on every rank, and one more sample to make the split uneven.
    sufficient_batch = compute_dp_degree(parallel) * row_count * 2 * parallel.pp + 1
    changes: dict[str, Any] = {
        "train.precision": "fp32",  # reduced precision and dropout may differ between layouts
        "optim.moments": "fp32",
        "model.dropout": 0.0,
        "data.seq_len": seq_len,
        "train.micro_batch": row_count,
        "train.global_batch": min(
            train.global_batch,
            sufficient_batch,
            job.samples["train"].with_seq_len(seq_len).samples_per_epoch,
        ),
    }
    if train.device == "cuda":
        changes["train.cuda_graphs"] = "off"  # they do not support fp32
    previous = settings.in_force()
    settings = settings.without("train.batch_warmup")
    if changed := [
        f"{name} = {value}" for name, value in changes.items() if previous.get(name, value) != value
    ]:
        log.info(f"For the check: {', '.join(changed)}.")
    if config.parameter_count > _MAX_PARAMETERS[train.device]:
        config = _shrink_model(config, parallel.pp * max(parallel.virtual_stages, 1), seq_len)
        log.info(
            f"The model is too large to hold twice, so it is reduced to {config.layer_count} "
            f"layers of hidden size {config.hidden_size}, with random weights."
        )
        # Patterns with digits are dropped, as the layers are renumbered.
        for name in previous.keys() & {"model.freeze", "lora.targets"}:
            changes[name] = [pattern for pattern in previous[name] if not re.search(r"\d", pattern)]
    return settings.replace(changes), config


def _shrink_model(config: ModelConfig, stage_count: int, seq_len: int) -> ModelConfig:
    """Return a small model with the counts that a layout divides: heads, experts, vocabulary."""
    layer_count = min(config.layer_count, max(stage_count, 2))
    kept_layers = [
        *range(layer_count // 2),
        *range(config.layer_count - (layer_count + 1) // 2, config.layer_count),
    ]
    changes: dict[str, Any] = {
        "hidden_size": min(config.hidden_size, 128),
        "intermediate_size": min(config.intermediate_size, 256),
        "head_dim": min(config.head_dim, 16),
        "sliding_windows": tuple(
            min(config.sliding_windows[index], seq_len // 3 + 1) for index in kept_layers
        ),
    }
    if config.latent:
        sizes = {
            "q_rank": min(config.latent.q_rank, 32),
            "kv_rank": 32,
            "rotary_dim": 8,
            "v_dim": 8,
        }
        changes |= {"head_dim": 16, "latent": dataclasses.replace(config.latent, **sizes)}  # type: ignore[arg-type]
    if experts := config.experts:
        expert_layers = tuple(
            new for new, old in enumerate(kept_layers) if old in experts.layer_indices
        )
        expert_layers = expert_layers or (layer_count - 1,)
        sizes = {
            "intermediate_size": min(experts.intermediate_size, 32),
            "shared_intermediate_size": min(experts.shared_intermediate_size, 256),
        }
        changes["experts"] = dataclasses.replace(experts, layer_indices=expert_layers, **sizes)  # type: ignore[arg-type]
    return dataclasses.replace(config, **changes)
