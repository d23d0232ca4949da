"""Micro-batches. The decoder's is a flat token sequence whose positions delimit documents."""

from typing import NamedTuple

import torch
from torch import Tensor

from shardwright.architectures.model_config import ModelConfig
from shardwright.kernels import attention
from shardwright.model.parallel_hooks import ParallelHooks
from shardwright.runtime.device import copy_to_device


class MicroBatch:
    """What the engine reads and writes on the micro-batch of any objective."""

    count: Tensor | float = 0  # the number of terms in its loss
    scale: Tensor | float = 1.0  # the weight of each term, by which its loss is multiplied
    # For an auxiliary loss inside the model: the weight of each sample, and the loss scale.
    auxiliary_scales: Tensor


class TokenRows(NamedTuple):
    """The packed rows of a whole micro-batch, on the CPU.

    A row may hold several sequences, followed by padding. Every rank that computes part of the
    micro-batch has all of its rows.

    Attributes:
        tokens: The token ids, of shape `[rows, length]`.
        targets: The token that follows each token, of shape `[rows, length]`. A negative value
            means that the token has no target, as in a prompt or in padding.
        positions: Each token's position in its sequence, of shape `[rows, length]`.
        lengths: The number of tokens before the padding in each row, of shape `[rows]`.
    """

    tokens: Tensor
    targets: Tensor
    positions: Tensor
    lengths: Tensor

    def get_token_mask(self) -> Tensor:
        """Return a mask of the tokens that are not padding.

        Returns:
            A boolean CPU tensor of shape `[rows, length]`.
        """
        return torch.arange(self.tokens.shape[1]) < self.lengths[:, None]

    def sum_by_sequence(self, token_values: Tensor) -> Tensor:
        """Sum a value of each token over each sequence. The sum is differentiable.

        A sequence is a document or a conversation, or the part of one that lies in a row.

        Args:
            token_values: A tensor of shape `[rows, length]`, on any device.

        Returns:
            An fp32 tensor of shape `[sequences]`, in row order, on the device of
            `token_values`. Padding has no entry.
        """
        starts = (self.positions.flatten() == 0).nonzero()[:, 0]  # padding starts at 0 too
        lengths = starts.diff(append=torch.tensor([self.tokens.numel()]))
        sequence_indices = self.get_token_mask().flatten()[starts].nonzero()[:, 0]
        values = token_values.flatten().float()
        device = values.device
        sums = torch.segment_reduce(
            values, "sum", lengths=copy_to_device(lengths, device), unsafe=True
        )
        return sums[copy_to_device(sequence_indices, device)]


class TokenBatch(MicroBatch):
    """The decoder's micro-batch.

    `rows` is the whole micro-batch, on the CPU. The other tensors are on `device`. `tokens`,
    `targets` and `positions` [T] are this rank's part: the flattened rows at `token_indices`.
    """

    def __init__(
        self, rows: TokenRows, config: ModelConfig, hooks: ParallelHooks, device: torch.device
    ) -> None:
        self.rows = rows
        token_indices = hooks.cp.get_token_indices(*rows.tokens.shape)
        local_values = [
            x.flatten()[token_indices] for x in (rows.tokens, rows.targets, rows.positions)
        ]
        stacked = copy_to_device(torch.stack([*local_values, token_indices]), device)
        self.tokens, self.targets, self.positions, self.token_indices = stacked
        self.attention_masks = {
            window: attention.create_mask(hooks.cp.compute_spans(rows.positions, window), device)
            for window in set(config.sliding_windows)
        }
        self.token_mask = copy_to_device(rows.get_token_mask(), device)  # of the whole micro-batch
        self.auxiliary_scales = torch.ones(2, device=device)
