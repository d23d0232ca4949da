"""The contract between an objective and the engine."""

import abc
import contextlib
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from shardwright.model.output import FusedLoss
from shardwright.model.spec import MetricsFunction
from shardwright.parallel.shard import Shard
from shardwright.parallel.sharded_model import ShardedModel
from shardwright.settings.schema import Settings


@dataclass(frozen=True)
class LossOutput:
    """The loss of one micro-batch, which `compute_loss` returns.

    The loss of a step is the sum of the totals of all micro-batches on all ranks, divided by the
    sum of their counts. It therefore does not depend on how the batch is divided.

    Attributes:
        total: The sum, not the mean, of the loss terms, as a differentiable scalar tensor.
        count: The number of terms in `total`. A `TokenObjective` must leave it None, as its
            `count_terms` counts the terms before forward.
    """

    total: Tensor | FusedLoss
    count: Tensor | float | None = None


@dataclass
class StepBatches:
    """This rank's micro-batches of one step. All ranks have equally many."""

    batches: list[Any]  # each a `MicroBatch`
    sample_count: int  # the samples of the step, over all ranks
    flops: float = 0.0  # the model FLOPs of `batches`


class Objective(abc.ABC):
    """Prepares micro-batches and computes their loss. An instance serves one engine.

    Within a step, the engine calls `wrap_step`. It then calls `compute_loss`, `run_backward` and
    `finish_micro_batch` for each micro-batch, and finally `collect_statistics`, `adjust_gradients`
    and `finish_step`.
    """

    # Whether each micro-batch has its `count` before forward. The loss is then normalized before
    # backward, which auxiliary losses inside a model and the fused loss both require.
    counts_before_forward = False
    uses_fused_loss = False  # whether `compute_loss` returns a `FusedLoss`

    def attach(self, model: ShardedModel, settings: Settings) -> None:
        """Called once on each rank, before any other method."""
        self._model, self._settings = model, settings

    @abc.abstractmethod
    def prepare_batches(self, samples: Any, first: int, count: int) -> StepBatches:
        """Return this rank's part of `count` samples from position `first`."""

    @abc.abstractmethod
    def prepare_validation_batches(self, samples: Any) -> Iterator[Any]:
        """Yield this rank's micro-batches of one epoch. All ranks yield equally many."""

    @abc.abstractmethod
    def compute_loss(self, output: Any, batch: Any) -> LossOutput:
        """Return the loss of `batch`, from the `output` of the model's last stage."""

    def wrap_step(
        self, batches: StepBatches, is_replayed: bool
    ) -> contextlib.AbstractContextManager[None]:
        """Return a context for all forward and backward passes of a step."""
        return contextlib.nullcontext()

    @abc.abstractmethod
    def set_random_seed(self, step: int) -> None:
        """Seed the generators that forward uses, from `step` alone, so no state is saved."""

    def run_backward(self, scaled_loss: Tensor) -> None:
        """Run the backward pass of one micro-batch. A pipeline does not call this."""
        scaled_loss.backward()

    def finish_micro_batch(self, is_last: bool) -> None:
        """Called after backward, or in validation after forward, unless there is a pipeline."""
        return None

    def discard_replay(self) -> None:
        """Undo the side effects of the passes so far, as the step's micro-batches run again."""
        return None

    def collect_statistics(self) -> list[float]:
        """Return values that `finish_step` receives summed over the data-parallel ranks."""
        return []

    def adjust_gradients(
        self, step: int, scale: Tensor | float, unused: Collection[Shard]
    ) -> Collection[Shard]:
        """Edit the reduced gradients, which are `scale` times too large.

        Return the shards that the optimizer must not update. No rank has used those in `unused`.
        """
        return unused

    def finish_step(self, skip: Tensor, statistics: Tensor) -> MetricsFunction:
        """Called after the optimizer's update, which was skipped if `skip`."""
        return dict
