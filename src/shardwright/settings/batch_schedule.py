"""The global batch size of each step, during and after batch warmup. Steps count from 1."""

import math
from typing import NamedTuple

from pydantic import TypeAdapter, ValidationError

from shardwright.errors import InputError
from shardwright.settings.fields import Count
from shardwright.settings.schema import Settings

_ENTRY_ADAPTER = TypeAdapter(tuple[Count, Count])


class _BatchPhase(NamedTuple):
    """Consecutive steps that have the same batch size."""

    previous_steps: int
    previous_samples: int
    batch_size: int


class BatchSchedule:
    """Converts between step counts and sample counts, according to `train.batch_warmup`."""

    def __init__(self, settings: Settings) -> None:
        train = settings.train
        step_count = sample_count = previous_token_limit = 0
        self._phases: list[_BatchPhase] = []
        for entry in train.batch_warmup:
            batch_size, token_limit = _parse_entry(entry)
            if batch_size > train.global_batch or token_limit <= previous_token_limit:
                raise InputError(
                    f"train.batch_warmup: {entry} must have at most train.global_batch = "
                    f"{train.global_batch} sequences, and more tokens than the entry before"
                )
            sample_limit = _divide_rounding_up(token_limit, settings.data.seq_len)
            phase_steps = _divide_rounding_up(sample_limit - sample_count, batch_size)
            if phase_steps > 0:
                self._phases.append(_BatchPhase(step_count, sample_count, batch_size))
                step_count += phase_steps
                sample_count += phase_steps * batch_size
            previous_token_limit = token_limit
        self._phases.append(_BatchPhase(step_count, sample_count, train.global_batch))

    def get_batch_size(self, step: int) -> int:
        return self.count_samples(step) - self.count_samples(step - 1)

    def count_samples(self, steps: int) -> int:
        """Return the number of samples in the first `steps` steps."""
        phase = max(phase for phase in self._phases if phase.previous_steps <= max(steps, 0))
        return phase.previous_samples + (steps - phase.previous_steps) * phase.batch_size

    def count_steps(self, samples: float) -> int:
        """Return the smallest number of steps that contain at least `samples` samples."""
        phase = max(phase for phase in self._phases if phase.previous_samples <= max(samples, 0))
        phase_steps = (samples - phase.previous_samples) / phase.batch_size
        return phase.previous_steps + math.ceil(round(phase_steps, 9))


def _divide_rounding_up(dividend: int, divisor: int) -> int:
    """Divide in integers, because a token count can exceed the precision of a float."""
    return (dividend + divisor - 1) // divisor


def _parse_entry(entry: str) -> tuple[int, int]:
    """Return the batch size of a `train.batch_warmup` entry, and the token count where it ends."""
    try:
        batch_size, token_limit = _ENTRY_ADAPTER.validate_python(entry.split(":"))
    except ValidationError:
        batch_size = 0
    if batch_size < 1:
        raise InputError(f"train.batch_warmup: {entry!r} is not SEQUENCES:TOKENS, such as 64:2B")
    return batch_size, token_limit
