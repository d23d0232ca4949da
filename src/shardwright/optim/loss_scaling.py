"""Loss scaling, which keeps fp16 gradients from vanishing or overflowing."""

from dataclasses import dataclass

INITIAL_SCALE = 2.0**16
_MAX_SCALE = 2.0**40
_GROWTH_INTERVAL_STEPS = 1000  # steps without an overflow


@dataclass
class LossScale:
    """A dynamic loss scale. It depends only on global statistics, so all ranks have the same."""

    value: float = INITIAL_SCALE
    steps_since_change: int = 0

    def update_scale(self, has_overflowed: bool) -> None:
        """Halve the scale after an overflow, and double it after an interval without one."""
        if has_overflowed:
            self.steps_since_change = 0
            self.value = max(self.value / 2, 1)
            return
        self.steps_since_change = (self.steps_since_change + 1) % _GROWTH_INTERVAL_STEPS
        if self.steps_since_change == 0:
            self.value = min(self.value * 2, _MAX_SCALE)
