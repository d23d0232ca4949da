"""The balance loss of a `transformers` model, from its router logits."""

import logging
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from shardwright.architectures.ignored_keys import BALANCE_WEIGHT_KEYS
from shardwright.errors import InputError
from shardwright.settings.schema import MoeSettings

log = logging.getLogger(__name__)


class BalanceLoss(NamedTuple):
    """The load-balancing loss of routers that select `top_k` experts, scaled by `weight`."""

    weight: float
    top_k: int

    def compute_statistics(
        self, router_logits: Sequence[Tensor], row_indices: Tensor, row_count: int
    ) -> Tensor:
        """Return the sums of choices and of probabilities, as [2, layers, row_count, experts].

        `row_indices` has the packed row of each token of the batch, or -1 for padding.
        """
        indices = row_indices.flatten()
        layers = []
        with torch.autocast(indices.device.type, enabled=False):
            membership = (
                indices == torch.arange(row_count, device=indices.device)[:, None]
            ).float()
            for logits in router_logits:
                probabilities = logits.reshape(len(indices), -1).float().softmax(1)
                expert_indices = probabilities.topk(self.top_k).indices
                choices = torch.zeros_like(probabilities).scatter(1, expert_indices, 1.0)
                layers.append(torch.stack([membership @ choices, membership @ probabilities]))
        return torch.stack(layers, 1)

    def compute_loss(self, statistics: Tensor, target_counts: Tensor) -> Tensor:
        """Return the sum of the rows' weighted losses, each times the row's count of targets."""
        choices, probabilities = statistics
        token_counts = (choices.sum(2, keepdim=True) / self.top_k).clamp(min=1)
        products = choices / (token_counts * self.top_k) * probabilities / token_counts
        row_losses = products.sum(2).mean(0) * statistics.shape[-1]
        return self.weight * (row_losses * target_counts).sum()


@torch.no_grad()
def find_balance_loss(model: Any, moe: MoeSettings) -> BalanceLoss | None:
    """Return the balance loss that `moe` requests, or else the model's config, if any."""
    config = model.config.get_text_config()
    explicit_keys = moe.model_fields_set
    if "balance" in explicit_keys and moe.balance == "none":
        return None
    # DBRX has these keys in a nested config.
    keys = vars(getattr(config, "ffn_config", config)) | vars(config)
    coefficient = next((keys[key] for key in BALANCE_WEIGHT_KEYS if keys.get(key)), 0.0)
    if not coefficient and "balance" not in explicit_keys:
        return None
    top_k = getattr(model, "num_experts_per_tok", None) or getattr(config, "num_experts_per_tok", 0)
    tokens = torch.zeros(1, 2, dtype=torch.long)
    output = model(input_ids=tokens, use_cache=False, output_router_logits=True) if top_k else {}
    if not output.get("router_logits") or output.get("aux_loss") is None:
        problem = f"transformers computes no balance loss for this {config.model_type}"
        if "balance" in explicit_keys:
            raise InputError(f"moe.balance = loss: {problem}")
        log.info(f"The config's balance weight of {coefficient} is not applied: {problem}.")
        return None
    # `transformers` counts each selection of an expert as 1, and we count it as 1 / top_k.
    weight = (
        moe.balance_weight if "balance_weight" in explicit_keys else (coefficient or 0.001) * top_k
    )
    return BalanceLoss(weight, top_k)
