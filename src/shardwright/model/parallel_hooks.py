"""The points at which a model communicates with other ranks.

These classes implement the single-device case. `shardwright.parallel` has their subclasses.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from shardwright.kernels import attention
from shardwright.kernels.weight_gradients import WeightGradientQueue


class TensorParallelHooks:
    """The hooks around partitioned linear layers, for tensor and sequence parallelism."""

    size, rank = 1, 0  # of the tp group

    def select_local_tokens(self, x: Tensor) -> Tensor:
        """Return the part of `x` [T, ...] for the tokens that this rank holds between blocks."""
        return x

    def gather_tokens(self, x: Tensor) -> Tensor:
        """All-gather the tokens, before a column-parallel linear layer."""
        return x

    def scatter_tokens(self, x: Tensor) -> Tensor:
        """Reduce-scatter the partial outputs of a row-parallel linear layer along the tokens."""
        return x

    def all_reduce(self, x: Tensor) -> Tensor:
        """Sum `x` over the tp ranks, and its gradient likewise."""
        return x

    def merge_log_sums(self, log_sums: Tensor) -> Tensor:
        """Return the log-sum-exp over the whole vocabulary, given that over this rank's shard."""
        return log_sums

    def sum_for_replicated_loss(self, x: Tensor) -> Tensor:
        """Sum `x` over the tp ranks, each of which computes the same loss from the result."""
        return x


class ContextParallelHooks:
    """The hooks around the attention kernel, for context parallelism."""

    def get_token_indices(self, row_count: int, length: int) -> Tensor:
        """Return the indices, in the flattened micro-batch, of the tokens that this rank holds."""
        return torch.arange(row_count * length)

    def compute_spans(self, positions: Tensor, window: int) -> Tensor:
        """Return the mask spans that `compute_attention` needs, for `positions` [rows, length]."""
        return attention.compute_spans(positions.flatten(), window)

    def compute_attention(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        mask: attention.AttentionMask,
        scale: float,
        soft_cap: float,
    ) -> Tensor:
        return attention.compute_attention(q, k, v, mask, scale, soft_cap)

    def sum_for_replicated_loss(self, x: Tensor) -> Tensor:
        """Sum `x` over the cp ranks, each of which computes the same loss from the result."""
        return x


class ExpertParallelHooks:
    """The hooks of a mixture-of-experts layer, for expert parallelism."""

    size = 1  # of the ep group

    def sum_over_token_ranks(self, x: Tensor) -> Tensor:
        """Sum `x` over the ranks that hold the tokens of one micro-batch."""
        return x

    def read_row_counts(self, counts: Tensor, row_count: int) -> list[Any]:
        """Return `counts`, a division of rows along its last axis, as a list.

        This waits for the device. `row_count` is the number of local rows, from which a dry run,
        whose tensors have no values, derives the result.
        """
        return counts.tolist()

    def dispatch_rows(
        self, rows: Tensor, weights: Tensor, counts: Tensor, apply_experts: Callable[..., Tensor]
    ) -> Tensor:
        """Return the experts' outputs for `rows`, which are sorted by expert.

        `weights` has each row's routing weight, and `counts` the number of rows of each expert.
        """
        return apply_experts(rows, weights, counts)


class ParallelHooks:
    """All hooks of one model, and the queue of its weight gradients."""

    def __init__(self) -> None:
        self.tp = TensorParallelHooks()
        self.cp = ContextParallelHooks()
        self.ep = ExpertParallelHooks()
        self.gradient_queue = WeightGradientQueue()
