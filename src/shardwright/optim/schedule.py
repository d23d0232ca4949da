"""The learning rate as a function of the step."""

import math

from shardwright.settings.batch_schedule import BatchSchedule
from shardwright.settings.schema import Settings


def compute_learning_rate(settings: Settings, step: int) -> float:
    """Return the learning rate of `step`, which counts from 1."""
    optim, batch_schedule = settings.optim, BatchSchedule(settings)

    def count_full_batches(step_count: int) -> float:
        """The schedule is in full batches, so it follows the tokens during batch warm-up."""
        return batch_schedule.count_samples(step_count) / settings.train.global_batch

    if step <= optim.warmup_steps:
        return optim.lr * count_full_batches(step) / count_full_batches(optim.warmup_steps)
    decay_start = get_decay_start(settings)
    if optim.schedule == "constant" or step <= decay_start:
        return optim.lr
    start = count_full_batches(decay_start)
    end = count_full_batches(decay_start + max(optim.decay_steps, 1))
    progress = min(1.0, (count_full_batches(step) - start) / (end - start))
    factor = (1 + math.cos(math.pi * progress)) / 2 if optim.schedule == "cosine" else 1 - progress
    return optim.min_lr + (optim.lr - optim.min_lr) * factor


def get_decay_start(settings: Settings) -> int:
    """Return the last step before the learning rate decays."""
    optim = settings.optim
    return (
        settings.train.steps - optim.decay_steps if optim.schedule == "wsd" else optim.warmup_steps
    )


def has_same_history(old: Settings, new: Settings, step_count: int) -> bool:
    """Return whether two schedules have the same learning rates in the first `step_count` steps."""
    # The schedules are smooth between these breakpoints, so a few points of each segment suffice.
    breakpoints = {1, step_count // 2, step_count}
    for settings in (old, new):
        start = get_decay_start(settings)
        breakpoints |= {settings.optim.warmup_steps, start, start + settings.optim.decay_steps}
    steps = {
        step + offset
        for step in breakpoints
        for offset in (-1, 0, 1)
        if 1 <= step + offset <= step_count
    }
    return all(
        compute_learning_rate(old, step) == compute_learning_rate(new, step) for step in steps
    )
