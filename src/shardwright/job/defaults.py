"""The default values that follow from the model and the data, for `settings_resolution`."""

import contextlib
import logging
import os
from pathlib import Path
from typing import Any

from shardwright.architectures.model_config import ModelConfig
from shardwright.errors import InputError
from shardwright.files import make_private_directory
from shardwright.settings.batch_schedule import BatchSchedule
from shardwright.settings.rules import LENGTH_KEYS
from shardwright.settings.schema import Settings

log = logging.getLogger(__name__)

CUSTOM_MODEL_LEARNING_RATE = 1e-3
DEFAULT_GLOBAL_BATCH = 32
MAX_STEP_COUNT = 10**9
_DEFAULT_SEQ_LEN = 2048
_MAX_DEFAULT_WARMUP_STEPS = 2000


def get_cache_directory(settings: Settings) -> Path:
    """Return `data.cache`, or else the user's cache directory, which is created if possible."""
    if settings.data.cache:
        return Path(settings.data.cache)
    directory = Path(os.getenv("XDG_CACHE_HOME") or Path.home() / ".cache", "shardwright")
    with contextlib.suppress(OSError):  # A command that writes nothing needs no cache.
        make_private_directory(directory)
    return directory


def compute_model_defaults(settings: Settings, config: ModelConfig) -> dict[str, Any]:
    """Return the defaults for a model, and check the values that `settings` have for those keys."""
    seq_len = settings.data.seq_len or max(2, min(_DEFAULT_SEQ_LEN, config.context_length))
    _check_seq_len(seq_len, config)
    values: dict[str, Any] = {"data.seq_len": seq_len}
    if settings.lora.rank:
        values["lora.alpha"] = 2.0 * settings.lora.rank
    return values | _compute_moe_defaults(settings, config)


def _check_seq_len(seq_len: int, config: ModelConfig) -> None:
    if seq_len <= config.context_length:
        return
    problem = f"data.seq_len = {seq_len} is beyond the model's context of {config.context_length}"
    if config.rope is None:
        raise InputError(f"{problem}, where it has no positions")
    if config.rope.kind == "dynamic":
        raise InputError(f"{problem}, where dynamic rotary scaling is not supported")
    log.info(f"{problem}.")


def _compute_moe_defaults(settings: Settings, config: ModelConfig) -> dict[str, Any]:
    given = settings.given()
    if config.is_external:
        if settings.moe.balance == "bias":
            raise InputError(
                "moe.balance = bias needs a native architecture, and "
                f"{config.architecture} is not one; use loss or none"
            )
        return {"moe.balance": "loss"} if settings.moe.balance_weight else {}
    experts = config.experts
    if experts is None:
        for key in ("moe.balance", "moe.balance_weight", "moe.capacity_factor", "moe.kernel"):
            if key in given:
                log.info(f"{key} has no effect: the model has no experts.")
        return {}
    balance = given.get("moe.balance", "bias" if experts.uses_sigmoid else "loss")
    if balance == "bias" and not experts.uses_sigmoid:
        log.warning(
            f"{config.architecture} has no tensor for the bias of moe.balance = bias: to export, "
            "finish with a branch that has moe.balance = loss."
        )
    if balance == "loss":
        return {"moe.balance": balance, "moe.balance_weight": experts.balance_weight}
    return {"moe.balance": balance}


def choose_global_batch(settings: Settings, samples_per_epoch: int) -> int:
    """Return `train.global_batch` or its default. It must not exceed one epoch."""
    batch_size = settings.train.global_batch or min(DEFAULT_GLOBAL_BATCH, samples_per_epoch)
    if batch_size <= samples_per_epoch:
        return batch_size
    if settings.data.seq_len:
        size = f"data.train makes {samples_per_epoch} sequences of {settings.data.seq_len} tokens"
    else:
        size = f"the dataset has {samples_per_epoch} samples"
    raise InputError(f"{size}, fewer than train.global_batch = {batch_size}")


def compute_schedule(
    settings: Settings, config: ModelConfig, samples_per_epoch: int, is_pretrained: bool
) -> dict[str, Any]:
    """Return the step counts, the learning rates and the weight decay of a run.

    Each value is the one in `settings`, else its default. A length in tokens or epochs takes
    precedence over one in steps, which may be inherited. `train.global_batch` must be set.
    """
    batch_schedule = BatchSchedule(settings)
    given, optim = settings.given(), settings.optim

    def get_length_in_samples(steps_key: str) -> float | None:
        tokens_key, epochs_key = LENGTH_KEYS[steps_key]
        if tokens_key in given:
            return given[tokens_key] / settings.data.seq_len
        return given[epochs_key] * samples_per_epoch if epochs_key in given else None

    def get_step_count(steps_key: str, default: int) -> int:
        sample_count = get_length_in_samples(steps_key)
        if sample_count is None:
            return given.get(steps_key, default)
        return _validate_step_count(steps_key, batch_schedule.count_steps(sample_count))

    steps = get_step_count("train.steps", batch_schedule.count_steps(samples_per_epoch))
    default_warmup_steps = 0 if settings.run.from_ else min(steps // 20, _MAX_DEFAULT_WARMUP_STEPS)
    warmup_steps = get_step_count("optim.warmup_steps", default_warmup_steps)
    learning_rate = given.get("optim.lr", _choose_learning_rate(settings, config, is_pretrained))
    values = {
        "train.steps": steps,
        "optim.warmup_steps": warmup_steps,
        "optim.lr": learning_rate,
        "optim.weight_decay": given.get("optim.weight_decay", 0.0 if optim.name == "sgd" else 0.1),
    }
    if optim.schedule == "constant":
        return values

    is_cosine = optim.schedule == "cosine"
    decay_samples = get_length_in_samples("optim.decay_steps")
    if decay_samples is None:
        remaining_steps = max(steps - warmup_steps, 0)
        default_decay_steps = remaining_steps if is_cosine else min(steps // 5, remaining_steps)
        decay_steps = given.get("optim.decay_steps", default_decay_steps)
    elif is_cosine:  # The decay starts after the warmup.
        end_position = batch_schedule.count_samples(warmup_steps) + decay_samples
        decay_steps = batch_schedule.count_steps(end_position) - warmup_steps
    else:  # The decay ends with the run.
        start_position = batch_schedule.count_samples(steps) - decay_samples
        decay_steps = steps - batch_schedule.count_steps(start_position)
    if decay_samples is not None:
        decay_steps = _validate_step_count("optim.decay_steps", decay_steps)
    default_min_lr = float(f"{learning_rate / 10:.12g}") if is_cosine else 0.0
    return values | {
        "optim.decay_steps": decay_steps,
        "optim.min_lr": given.get("optim.min_lr", default_min_lr),
    }


def _validate_step_count(steps_key: str, step_count: int) -> int:
    """Return a step count that was converted from another unit, raised to the key's minimum."""
    if step_count > MAX_STEP_COUNT:
        other_keys = " or ".join(LENGTH_KEYS[steps_key])
        raise InputError(f"{other_keys} makes {step_count:,} steps; the limit is a billion")
    return max(step_count, 1 if steps_key == "train.steps" else 0)


def _choose_learning_rate(settings: Settings, config: ModelConfig, is_pretrained: bool) -> float:
    if settings.lora.rank:
        return 2e-4
    if is_pretrained:
        return 2e-5
    learning_rate = min(2e-3, 0.6 / max(config.hidden_size, 1))
    return float(f"{learning_rate:.2g}")
