"""Distinguishes a sustained rise of the loss from noise, using only `Progress.losses`."""

import statistics

from shardwright.checkpoint.manifest import Progress
from shardwright.training.callbacks.base import Callback, Rollback, TrainerState
from shardwright.training.callbacks.metrics_logger import MetricsLogger
from shardwright.training.engine import StepResult

SPIKE_STEPS = 10  # consecutive high losses that make a spike
_BASELINE_STEPS = 30
_MIN_BASELINE_STEPS = 10
HISTORY_STEPS = _BASELINE_STEPS + SPIKE_STEPS
_MAX_SKIPS = 3  # near one data position


class LossSpikeDetector(Callback):
    """Logs a `spike` event, or with `recovery.spikes = skip` rolls back and skips its samples."""

    def __init__(self, state: TrainerState, metrics_logger: MetricsLogger) -> None:
        super().__init__(state)
        self._metrics_logger = metrics_logger
        self._skips_samples = state.settings.recovery.spikes == "skip"

    def check_step(self, result: StepResult) -> Rollback | None:
        if not (result.is_finite and result.target_count):
            return None
        record_loss(self.state.progress, result.loss)
        if count_high_steps(self.state.progress.losses) == SPIKE_STEPS:
            return self._handle_spike()
        return None

    def may_roll_back(self) -> bool:
        """Return whether the loss is high, and will cause a rollback if it stays high."""
        losses = self.state.progress.losses
        return self._skips_samples and 0 < count_high_steps(losses) < SPIKE_STEPS

    def _handle_spike(self) -> Rollback | None:
        progress, schedule = self.state.progress, self.state.batch_schedule
        first_high_step = progress.step - SPIKE_STEPS + 1
        cause = (
            f"the loss has been high since step {first_high_step}: {progress.losses[-1]:.4g}, "
            f"against a baseline of {compute_baseline(progress.losses):.4g}"
        )
        if self._skips_samples:
            # The first high loss results from the update of the step before it.
            last_good_step = first_high_step - 2
            count = schedule.count_samples(progress.step) - schedule.count_samples(last_good_step)
            position = progress.samples - count
            if not self._has_reached_skip_limit(position, count):
                return Rollback(last_good_step, cause, (position, count))
            advice = "Skipping samples has not helped"
        else:
            advice = "recovery.spikes = skip would roll back and skip those samples"
        message = f"Spike: {cause}. The last checkpoint before it is not pruned. {advice}."
        self._metrics_logger.log_event("spike", progress.step, message)
        return None

    def _has_reached_skip_limit(self, position: int, sample_count: int) -> bool:
        """Return whether `_MAX_SKIPS` times `sample_count` samples near `position` are skipped."""
        limit = _MAX_SKIPS * sample_count
        skips = self.state.job.identity.skips
        return (
            sum(count for start, count in skips.items() if abs(start - position) < limit) >= limit
        )


def compute_baseline(losses: list[float]) -> float:
    """Return the median of the losses before the last `SPIKE_STEPS`."""
    return statistics.median(losses[:-SPIKE_STEPS])


def count_high_steps(losses: list[float]) -> int:
    """Return how many consecutive losses at the end of `losses` are far above the baseline."""
    if len(losses) < _MIN_BASELINE_STEPS + SPIKE_STEPS:
        return 0
    baseline = compute_baseline(losses)
    # The median absolute deviation, scaled to approximate a standard deviation.
    deviation = 1.5 * statistics.median(abs(loss - baseline) for loss in losses[:-SPIKE_STEPS])
    threshold = baseline + max(4 * deviation, 0.1 * abs(baseline))
    return next(count for count, loss in enumerate(reversed(losses)) if loss <= threshold)


def record_loss(progress: Progress, loss: float) -> None:
    """Add the loss of `progress.step`, and record the first step of any rise or spike."""
    progress.losses = [*progress.losses, loss][-HISTORY_STEPS:]
    high_step_count = count_high_steps(progress.losses)
    if not high_step_count:
        progress.rise_start = None
        return
    # Skipped steps record no loss, so the earliest estimate of the first step is the right one.
    first_step = progress.step - high_step_count + 1
    progress.rise_start = min(first_step, progress.rise_start or first_step)
    if high_step_count == SPIKE_STEPS and progress.rise_start not in progress.spike_starts:
        progress.spike_starts = [*progress.spike_starts, progress.rise_start]
