"""Which settings a job inherits from a checkpoint, and which may differ from the checkpoint's."""

import dataclasses
import logging
from collections.abc import Callable
from pathlib import Path
from typing import Any

from shardwright.architectures.model_config import ModelConfig
from shardwright.checkpoint.manifest import Identity, Manifest
from shardwright.errors import InputError
from shardwright.optim.schedule import has_same_history
from shardwright.settings.data import DataSettings
from shardwright.settings.rules import LENGTH_KEYS, find_unused_keys
from shardwright.settings.schema import Settings, SyncSettings

log = logging.getLogger(__name__)

# Prefixes of the keys that each job chooses again. They affect the speed, and not the result.
_PER_JOB_PREFIXES = (
    "run.dir",
    "model.blocks",
    "moe.kernel",
    "data.cache",
    "train.micro_batch",
    "train.recompute",
    "train.device",
    "train.compile",
    "train.cuda_graphs",
    "train.stop_after",
    "train.timeout",
    "train.offload",
    "parallel.",
    "sync.replica_ranks",
    "checkpoint.url",
    "recovery.snapshot_every",
    "cluster.",
    "log.",
)
_RESULT_NEUTRAL_PREFIXES = (
    *_PER_JOB_PREFIXES,
    "checkpoint.",
    "recovery.",
    "data.valid",
    "train.valid_every",
)
# These may change if the learning rates of the completed steps stay the same.
_SCHEDULE_KEYS = (
    "train.steps",
    "optim.schedule",
    "optim.warmup_steps",
    "optim.decay_steps",
    "optim.min_lr",
)
# These may change for future steps. Each has the function that returns its values by step.
_SAMPLE_ORDER_KEYS: dict[str, Callable[[DataSettings], dict[int, Any]]] = {
    "data.reweight": DataSettings.parse_weights_by_step,
    "data.skip": DataSettings.parse_skipped_steps,
}
# These may change at any step, and the change is logged.
_LOGGED_KEYS = (
    "optim.moments",
    "parallel.sync",
    *(f"sync.{name}" for name in SyncSettings.model_fields),
)
_CHANGEABLE_KEYS = (*_SCHEDULE_KEYS, *_SAMPLE_ORDER_KEYS, "train.precision", *_LOGGED_KEYS)
# These are compared by the content of their files, so that the files may move.
CONTENT_COMPARED_KEYS = (
    "model.source",
    "model.revision",
    "run.from",
    "data.train",
    "data.tokenizer",
    "data.chat_template",
    "data.ignore_fields",
)
# Prefixes of the keys that a branch does not inherit, because it has its own schedule.
_PER_RUN_PREFIXES = (
    *_SCHEDULE_KEYS,
    *_SAMPLE_ORDER_KEYS,
    "run.from",
    "train.batch_warmup",
    "train.valid_every",
    "checkpoint.",
    "log.",
)
# If one of these keys changes, the keys whose defaults depend on it are not inherited.
_DEPENDENT_KEYS = {
    "train.steps": ("optim.decay_steps",),
    **dict.fromkeys(LENGTH_KEYS["train.steps"], ("optim.decay_steps",)),
    "lora.rank": ("lora.alpha", "optim.lr"),
    "optim.schedule": ("optim.decay_steps", "optim.min_lr"),
    "optim.name": ("optim.weight_decay",),
    "moe.balance": ("moe.balance_weight",),
    "checkpoint.minutes": ("checkpoint.every",),
}
# For each hash in `Identity`, the key that names the hashed files.
_HASHED_KEYS = {"weights": "model.source", "tokenizer": "data.tokenizer", "data": "data.train"}


def is_result_neutral(key: str) -> bool:
    """Return whether jobs that differ only in `key` count as the same run."""
    if key in ("data.valid_share", "parallel.sync"):
        return False
    return key.startswith(_RESULT_NEUTRAL_PREFIXES)


def is_inherited(key: str) -> bool:
    """Return whether a resumed run keeps its value of `key` if the job leaves it unset."""
    if key in ("parallel.sync", "log.tensorboard"):
        return True
    return not key.startswith((*_PER_JOB_PREFIXES, "train.precision"))


def select_inherited_values(
    requested: Settings, manifest: Manifest, is_resumed: bool
) -> dict[str, Any]:
    """Return the values of a checkpoint that apply wherever `requested` leaves a key unset."""
    saved = dict(manifest.settings)
    given = requested.given()
    excluded_prefixes: tuple[str, ...] = ()
    if not is_resumed:
        excluded_prefixes += _PER_RUN_PREFIXES
        # A branch has the latest mixture weights of its parent, if it has as many sources.
        for position, weights in manifest.identity.shares.items():
            if position < manifest.progress.samples:
                saved["data.weights"] = weights
        source_count = len(saved.get("data.train", ()))  # A run of `fit` has no sources.
        if "data.train" in given and len(given["data.train"]) != source_count:
            excluded_prefixes += ("data.weights",)
    for key, dependent_keys in _DEPENDENT_KEYS.items():
        if key in given and given[key] != saved.get(key):
            excluded_prefixes += dependent_keys
    if is_resumed and "log.wandb" in saved and "log.wandb" not in given:
        log.info("This job sends nothing to Weights & Biases, as log.wandb is not set again.")
    return {
        key: value
        for key, value in saved.items()
        if is_inherited(key) and not key.startswith(excluded_prefixes)
    }


def continues_parent_data(settings: Settings, identity: Identity, parent: Manifest) -> bool:
    """Return whether a branch has its parent's samples, and so continues from its position."""
    values = settings.in_force()
    has_same_order = all(
        parent.settings.get(key) == values.get(key) for key in ("data.seq_len", "run.seed")
    )
    return has_same_order and parent.identity.data == identity.data


def check_model_config(saved: ModelConfig, current: ModelConfig, checkpoint: Path) -> None:
    """Raise InputError unless the `current` config equals the one `saved` in `checkpoint`."""
    compared_names = [field.name for field in dataclasses.fields(ModelConfig) if field.compare]
    for name in ("layer_count", *compared_names):
        saved_value, current_value = getattr(saved, name), getattr(current, name)
        if saved_value != current_value:
            raise InputError(
                f"model.source is not the model in {checkpoint}: its {name} is {current_value}, "
                f"and was {saved_value}. Use another run.dir, without run.from."
            )


def check_resume(settings: Settings, identity: Identity, manifest: Manifest) -> None:
    """Raise InputError for a change that affects completed steps, and log the other changes."""
    saved = Settings().replace(manifest.settings)
    completed_steps = manifest.progress.step
    changes = _describe_changes(saved, settings)

    def create_error(reason: str) -> InputError:
        return InputError(
            f"cannot resume {settings.run.dir}: {reason}. Use another run.dir to start a new run, "
            "and add run.from to branch from this run."
        )

    for key, change in changes.items():
        if key not in (*_CHANGEABLE_KEYS, *CONTENT_COMPARED_KEYS) or key == "run.from":
            raise create_error(change)
    for hash_name in _HASHED_KEYS:
        if getattr(identity, hash_name) != getattr(manifest.identity, hash_name):
            cause = _explain_content_change(hash_name, changes, saved)
            raise create_error(f"it was started with other {hash_name} files ({cause})")
    if settings.train.steps < completed_steps:
        raise create_error(f"train.steps is {settings.train.steps}, and {completed_steps} are done")
    for key, change in changes.items():
        if key not in _SAMPLE_ORDER_KEYS:
            continue
        if not _has_same_past_samples(key, saved, settings, completed_steps):
            raise create_error(
                f"{change}, which changes the samples of the {completed_steps} steps taken"
            )
        log.info(f"Changed on resume: {change}; past samples stay as they were.")
    schedule_changes = [change for key, change in changes.items() if key in _SCHEDULE_KEYS]
    if not has_same_history(saved, settings, completed_steps):
        raise create_error(
            f"{'; '.join(schedule_changes)}, which changes the learning rates of steps already "
            "taken"
        )
    for key, change in changes.items():
        if key in _LOGGED_KEYS:
            log.info(f"Changed on resume: {change}.")
    for change in schedule_changes:
        log.info(f"Changed on resume: {change}; past learning rates stay as they were.")


def _describe_changes(saved: Settings, current: Settings) -> dict[str, str]:
    """Return a description of each changed key that affects the result."""
    old_values, new_values = saved.in_force(), current.in_force()
    unused_keys = find_unused_keys(current)
    changes = {}
    for key in old_values | new_values:
        old, new = old_values.get(key), new_values.get(key)
        if old != new and not is_result_neutral(key) and key not in unused_keys:
            changes[key] = f"{key} is {_format_value(new)} and was {_format_value(old)}"
    return changes


def _explain_content_change(hash_name: str, changes: dict[str, str], saved: Settings) -> str:
    """Return the most likely cause of a change in one of the hashes of `Identity`."""
    hashed_key = _HASHED_KEYS[hash_name]
    candidate_keys = ["data.chat_template", "data.ignore_fields"]
    if saved.model.revision:
        candidate_keys.append("model.revision")
    for key in (*candidate_keys, hashed_key):
        if key in changes:
            return changes[key]
    cause = f"the files of {hashed_key} have changed"
    return f"{cause}, or this version tokenizes them differently" if hash_name == "data" else cause


def _has_same_past_samples(
    key: str, saved: Settings, current: Settings, completed_steps: int
) -> bool:
    parse_by_step = _SAMPLE_ORDER_KEYS[key]
    old, new = parse_by_step(saved.data), parse_by_step(current.data)
    return all(old.get(step) == new.get(step) for step in old | new if step <= completed_steps)


def _format_value(value: Any) -> str:
    if isinstance(value, list):
        return ", ".join(map(str, value))
    return "unset" if value is None else str(value)
