"""The gradient noise scale: the batch size, in tokens, above which a larger batch gains little.

The expected squared norm of a gradient is signal + noise / batch size. The ranks' first
micro-batches and the whole step give two such equations (McCandlish et al., 2018).
"""

from shardwright.parallel.sharded_model import ShardedModel

_INTERVAL_STEPS = 4  # a measurement costs a pass over the gradients
_DECAY = 0.95  # of the running sums of signal and noise


class NoiseScale:
    """Estimates it from the linear layers whose local gradient covers a whole micro-batch."""

    def __init__(self, model: ShardedModel) -> None:
        self.signal = 0.0
        self.noise = 0.0
        self.monitored_weights = {
            name: handle
            for stage in model.local_stages
            for name, handle in stage.whole_batch_weights.items()
        }

    def get_due_handles(self, step: int) -> list[int]:
        """Return the handles of the weights whose first gradients are measured in `step`."""
        return list(self.monitored_weights.values()) if step % _INTERVAL_STEPS == 1 else []

    def update_estimate(
        self,
        first_squared_norm: float,
        step_squared_norm: float,
        target_count: float,
        first_count_sum: float,
        first_count_square_sum: float,
    ) -> float | None:
        """Add one step's measurement, and return the noise scale if it is defined.

        The `first_` values are sums over the ranks' first micro-batches: of their squared gradient
        norms, their target counts and the squares of those. The others are of the whole step.
        """
        fraction = first_count_sum / target_count
        squared_fraction = first_count_square_sum / target_count**2
        is_single_micro_batch = fraction - squared_fraction < 1e-9
        if not first_squared_norm or is_single_micro_batch:
            return None
        excess = first_squared_norm - squared_fraction * step_squared_norm
        noise = excess / (fraction - squared_fraction)
        self.noise = _DECAY * self.noise + noise * target_count
        self.signal = _DECAY * self.signal + step_squared_norm - noise
        return self.noise / self.signal if self.signal > 0 and self.noise > 0 else None
