"""What an objective can compute from the decoder's last stage. Full logits never exist."""

from dataclasses import dataclass

from torch import Tensor

from shardwright.model.batch import TokenBatch
from shardwright.model.layers import Embedding
from shardwright.model.parallel_hooks import ParallelHooks
from shardwright.runtime.device import copy_to_device


@dataclass(frozen=True)
class FusedLoss:
    """This rank's part of a scaled loss whose gradients are already computed.

    Backward ignores its upstream gradient, so it has no arithmetic, and only the engine reads it.
    """

    scaled_value: Tensor


class ModelOutput:
    """The output of the decoder's last stage, which `TokenObjective.compute_loss` receives.

    It holds the final hidden states of a micro-batch and the output head, and hides how the
    vocabulary and the tokens are sharded. The full logits are never stored.
    """

    def __init__(
        self, hidden: Tensor, head: Embedding, batch: TokenBatch, hooks: ParallelHooks
    ) -> None:
        self._hidden, self._head, self._batch, self._hooks = hidden, head, batch, hooks

    def compute_cross_entropy(self) -> FusedLoss:
        """Return the summed loss of the batch's targets, in one pass with its gradients."""
        return FusedLoss(self._head(self._hidden, self._batch.targets, self._batch.scale))

    def compute_log_probs(self, targets: Tensor) -> Tensor:
        """Compute the log-probability that the model gives to each of `targets`.

        Every tensor-parallel and context-parallel rank of the micro-batch must call this with the
        same `targets`. Each receives the whole result, and must compute the same loss from it.
        Backward recomputes the logits, one chunk of tokens at a time.

        Args:
            targets: Token ids of shape `[rows, length]`, such as `batch.rows.targets`.
                Element `[i, j]` is scored as the token that follows `batch.rows.tokens[i, j]`.

        Returns:
            A differentiable fp32 tensor of shape `[rows, length]` on the training device. It is 0
            where `targets` is negative.
        """
        token_indices = self._batch.token_indices
        flat_targets = targets.flatten()
        if flat_targets.device != token_indices.device:
            flat_targets = copy_to_device(flat_targets, token_indices.device)
        partial = self._head(self._hidden, flat_targets[token_indices])
        local = self._hooks.tp.sum_for_replicated_loss(partial)
        scattered = local.new_zeros(len(flat_targets)).index_copy(0, token_indices, local)
        return self._hooks.cp.sum_for_replicated_loss(scattered).view_as(targets)
