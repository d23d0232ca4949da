"""The base class of objectives over the packed token rows of a language model."""

import abc
import math
from collections.abc import Iterator

import numpy as np
import torch

from shardwright.data.packing import SampleStream
from shardwright.data.shuffle import derive_seed
from shardwright.layout.model_flops import ModelFlops
from shardwright.layout.rules import (
    compute_micro_batch_shape,
    compute_padded_length,
    replace_unchecked,
)
from shardwright.model.batch import TokenBatch, TokenRows
from shardwright.model.output import ModelOutput
from shardwright.objectives.base import LossOutput, Objective, StepBatches
from shardwright.parallel.sharded_model import ShardedModel
from shardwright.settings.schema import Settings


class TokenObjective(Objective):
    """The base class of custom objectives over the packed token rows of `data.train`.

    A subclass implements `compute_loss`, and also `count_terms` unless each target is one term of
    the loss. The loss of a step is the sum of all totals, divided by the sum of all counts. The
    same code then runs under every parallel layout.

    Pass an instance as the `objective` of `train` or `evaluate`. Each rank receives a copy of it.

    Example:
        ```python
        class NegativeLogLikelihood(shardwright.TokenObjective):
            def compute_loss(self, output, batch):
                log_probs = output.compute_log_probs(batch.rows.targets)
                return shardwright.LossOutput(-log_probs.sum())
        ```
    """

    counts_before_forward = True

    def count_terms(self, rows: TokenRows) -> float:
        """Count the terms in the loss of one micro-batch. This is called before forward.

        Args:
            rows: The whole micro-batch, which may be only padding.

        Returns:
            The number of terms that `compute_loss` will sum. By default, it is the number of
            targets.
        """
        return int((rows.targets >= 0).sum())

    @abc.abstractmethod
    def compute_loss(self, output: ModelOutput, batch: TokenBatch) -> LossOutput:
        """Compute the summed loss of one micro-batch, in training and in validation.

        Every rank of the last pipeline stage calls this. The tensor-parallel and context-parallel
        ranks of one micro-batch must all compute the same value.

        Args:
            output: The model's output, whose `compute_log_probs` scores target tokens.
            batch: The micro-batch. `batch.rows` is its `TokenRows`, which may be only padding.

        Returns:
            A `LossOutput` whose `total` is the sum of the terms, and whose `count` is None.
        """

    def attach(self, model: ShardedModel, settings: Settings) -> None:
        super().attach(model, settings)
        self._model_flops = ModelFlops(model.description.config, settings)

    def prepare_batches(self, samples: SampleStream, first: int, count: int) -> StepBatches:
        batch_count, row_count = compute_micro_batch_shape(
            replace_unchecked(self._settings, "train", global_batch=count)
        )
        batches = list(self._load_batches(samples, first, count, batch_count, row_count))
        return StepBatches(batches, count, sum(self._count_flops(batch.rows) for batch in batches))

    def prepare_validation_batches(self, samples: SampleStream) -> Iterator[TokenBatch]:
        row_count = compute_micro_batch_shape(self._settings)[1]
        batch_count = math.ceil(
            samples.samples_per_epoch / (self._model.mesh.dp.size() * row_count)
        )
        return self._load_batches(samples, 0, samples.samples_per_epoch, batch_count, row_count)

    def set_random_seed(self, step: int) -> None:
        if self._settings.model.dropout:
            rank = self._model.mesh.world.rank
            torch.manual_seed(derive_seed(self._settings.run.seed, "dropout", step, rank))

    def _load_batches(
        self, samples: SampleStream, first: int, count: int, batch_count: int, row_count: int
    ) -> Iterator[TokenBatch]:
        """Yield `batch_count` micro-batches of one shape, padded with rows that have no targets."""
        model, length = self._model, compute_padded_length(self._settings)
        config, device = model.description.config, model.mesh.world.device
        positions = range(first + model.mesh.dp.rank(), first + count, model.mesh.dp.size())
        for start in range(0, batch_count * row_count, row_count):
            arrays = samples.read_rows(positions[start : start + row_count], row_count, length)
            batch = TokenBatch(
                TokenRows(*map(torch.from_numpy, arrays)), config, model.hooks, device
            )
            batch.count = float(self.count_terms(batch.rows))
            yield batch

    def _count_flops(self, rows: TokenRows) -> float:
        # For each token that is not padding, the keys before it in its document, and itself.
        key_counts = rows.positions.numpy()[rows.get_token_mask().numpy()] + 1

        def count_pairs(window: int) -> int:
            return int((np.minimum(key_counts, window) if window else key_counts).sum())

        return self._model_flops.count_batch(key_counts.size, count_pairs)
