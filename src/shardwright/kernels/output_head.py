"""The output head and cross-entropy, fused by token chunks so full logits are never stored."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from shardwright.kernels import weight_gradients
from shardwright.layout.flops import count_loss_chunks


def _apply_soft_cap(logits: Tensor, logit_cap: float) -> Tensor:
    return logit_cap * (logits.float() / logit_cap).tanh() if logit_cap else logits.float()


def compute_log_sums(logits: Tensor, logit_cap: float) -> Tensor:
    """Return each row's log-sum-exp, in the form that the compiler's online softmax matches."""
    x = _apply_soft_cap(logits, logit_cap)
    row_max = x.amax(1, keepdim=True)
    return (row_max + (x - row_max).exp_().sum(1, keepdim=True).log())[:, 0]


def _scale_gradient(x: Tensor, probabilities: Tensor, weights: Tensor, logit_cap: float) -> Tensor:
    scaled = probabilities.mul_(weights[:, None])
    return scaled.mul_(1 - (x / logit_cap).square()) if logit_cap else scaled


def write_logit_gradients(
    logits: Tensor, log_sums: Tensor, weights: Tensor, logit_cap: float
) -> None:
    """Overwrite `logits` [T, vocab] with the weighted loss's gradient, except at the targets."""
    x = _apply_soft_cap(logits, logit_cap)
    logits.copy_(_scale_gradient(x, (x - log_sums[:, None]).exp_(), weights, logit_cap))


@dataclass
class OutputHead:
    """Computes losses over the vocabulary shard that starts at `first_token_id`.

    `merge_log_sums` combines this shard's log-sum-exp with those of the other shards.
    """

    logit_cap: float = 0.0
    first_token_id: int = 0
    max_shard_rows: int = 0  # of the largest shard, so that all ranks use the same chunk size
    merge_log_sums: Callable[[Tensor], Tensor] = lambda log_sums: log_sums
    compute_log_sums: Callable[..., Tensor] = compute_log_sums
    write_logit_gradients: Callable[..., None] = write_logit_gradients
    is_compiled: bool = False

    def __call__(
        self,
        hidden: Tensor,
        weight: Tensor,
        targets: Tensor,
        scale: Tensor | float,
        rows: weight_gradients.TrainableRows | None = None,
    ) -> Tensor:
        """Return `scale` times the summed loss of the `targets` [T] that are in this shard.

        Negative targets are ignored. The weight gradient is accumulated during this call, while
        each chunk's logits exist, so `backward` must be called on the unscaled result.
        """
        token_weights = (targets >= 0) * scale
        local_targets = targets - self.first_token_id
        return _FusedCrossEntropy.apply(
            hidden, weight, local_targets, token_weights, self, torch.is_grad_enabled(), rows
        )

    def compute_log_probs(
        self,
        hidden: Tensor,
        weight: Tensor,
        targets: Tensor,
        rows: weight_gradients.TrainableRows | None = None,
    ) -> Tensor:
        """Return the log-probability of each of `targets` [T], or 0 if `weight` lacks its row.

        It is differentiable: backward computes each chunk's logits again.
        """
        return _LogProbs.apply(hidden, weight, targets, self, rows)

    def get_chunk_size(self, token_count: int, vocab_size: int, device_type: str) -> int:
        """Return the tokens per chunk: a multiple of 64, or all `token_count` of them."""
        chunk_count = count_loss_chunks(token_count, vocab_size, device_type, self.is_compiled)
        return min(token_count, math.ceil(token_count / (64 * chunk_count)) * 64)


def _process_chunks(
    hidden: Tensor,
    weight: Tensor,
    targets: Tensor,
    token_weights: Tensor | None,
    head: OutputHead,
    rows: weight_gradients.TrainableRows | None,
) -> tuple[Tensor, Tensor, Tensor]:
    """Return each token's loss, whether `weight` has its target's row, and `hidden`'s gradient.

    `targets` index `weight`. With `token_weights`, it computes the gradients of the weighted sum of
    the losses, and adds those of `weight` and `rows` to their sums. Without, it computes none.
    """
    token_count, vocab_size = len(hidden), len(weight)
    padded_weight = weight
    if weight.is_cuda and vocab_size % 8:  # tensor cores need aligned rows
        padded_weight = F.pad(weight, (0, 0, 0, -vocab_size % 64))
    chunk_size = head.get_chunk_size(
        token_count, head.max_shard_rows or vocab_size, hidden.device.type
    )
    buffer = hidden.new_empty(chunk_size, len(padded_weight))
    clamped_targets = targets.clamp(0, vocab_size - 1)
    is_local = (targets == clamped_targets).float()
    losses, d_hidden = torch.empty_like(is_local), torch.empty_like(hidden)
    row_indices = torch.arange(chunk_size, device=hidden.device)[:, None]
    for start in range(0, token_count, chunk_size):
        chunk = slice(start, start + chunk_size)
        padded_logits = torch.mm(hidden[chunk], padded_weight.T, out=buffer[: token_count - start])
        logits, columns = padded_logits[:, :vocab_size], clamped_targets[chunk, None]
        log_sums = head.merge_log_sums(head.compute_log_sums(logits, head.logit_cap))
        target_logits = _apply_soft_cap(logits.gather(1, columns), head.logit_cap)
        losses[chunk] = log_sums - target_logits[:, 0]
        if token_weights is None:
            continue
        head.write_logit_gradients(logits, log_sums, token_weights[chunk], head.logit_cap)
        target_residuals = (-losses[chunk]).exp() - is_local[chunk]
        target_gradient = _scale_gradient(
            target_logits, target_residuals[:, None], token_weights[chunk], head.logit_cap
        )
        # Not `scatter_`, which on a CPU converts all the logits to fp32 and back.
        logits[row_indices[: len(columns)], columns] = target_gradient.to(logits.dtype)
        torch.mm(padded_logits, padded_weight, out=d_hidden[chunk])
        if weight.requires_grad:
            weight_gradients.add_product(weight, logits.T, hidden[chunk])
        if rows:
            row_gradients = logits[:, rows.table_indices].T.float() @ hidden[chunk].float()
            weight_gradients.get_accumulator(rows.weight)[rows.weight_indices] += row_gradients
    return losses, is_local, d_hidden


class _FusedCrossEntropy(torch.autograd.Function):
    """Computes the gradients during forward, so backward ignores the upstream gradient."""

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        targets: Tensor,
        token_weights: Tensor,
        head: OutputHead,
        is_training: bool,
        rows: weight_gradients.TrainableRows | None,
    ) -> Tensor:
        losses, is_local, d_hidden = _process_chunks(
            hidden, weight, targets, token_weights if is_training else None, head, rows
        )
        ctx.save_for_backward(d_hidden)
        return (losses * token_weights * is_local).sum()

    @staticmethod
    def backward(ctx: Any, _grad: Tensor) -> tuple[Tensor | None, ...]:
        return ctx.saved_tensors[0], None, None, None, None, None, None


class _LogProbs(torch.autograd.Function):
    """Computes log-probabilities. Backward recomputes the logits of each chunk."""

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        targets: Tensor,
        head: OutputHead,
        rows: weight_gradients.TrainableRows | None,
    ) -> Tensor:
        ctx.save_for_backward(hidden, targets)
        ctx.weight, ctx.head, ctx.rows = weight, head, rows
        local_targets = targets - head.first_token_id
        losses, is_local, _ = _process_chunks(hidden, weight, local_targets, None, head, rows)
        return -losses * is_local

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        hidden, targets = ctx.saved_tensors
        head, rows = ctx.head, ctx.rows
        if rows:  # ZeRO-3 has gathered the weight again
            rows.write_into(ctx.weight)
        token_weights = torch.where(targets >= 0, -grad, 0)
        _, _, d_hidden = _process_chunks(
            hidden, ctx.weight, targets - head.first_token_id, token_weights, head, rows
        )
        return d_hidden, None, None, None, None
