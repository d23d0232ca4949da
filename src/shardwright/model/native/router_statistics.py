"""Router statistics of a step over all ranks, for metrics and for router bias updates.

The load-balancing loss is computed in the forward pass, by `Router` in `experts.py`.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from shardwright.architectures.model_config import MoeConfig
from shardwright.model.native.decoder import Decoder
from shardwright.model.native.experts import MixtureOfExperts
from shardwright.settings.schema import MoeSettings


def collect_router_statistics(
    models: list[Decoder],
    experts: MoeConfig,
    moe: MoeSettings,
    skip: Tensor,
    sum_over_ranks: Callable[[Tensor], Any],
) -> Tensor:
    """Return each expert layer's `Routing.statistics`, and update trainable routers' biases."""
    statistics = skip.new_zeros(
        len(experts.layer_indices), experts.expert_count + 2, dtype=torch.float64
    )
    routers = {}
    for model in models:
        for layer_index, block in model.blocks.items():
            if isinstance(block.mlp, MixtureOfExperts) and block.router_statistics is not None:
                row = experts.layer_indices.index(layer_index)
                statistics[row] = block.router_statistics
                block.router_statistics = None
                routers[row] = block.mlp.router
    sum_over_ranks(statistics)
    for row, router in routers.items():
        if moe.balance == "bias" and router.bias is not None and router.weight.requires_grad:
            load = statistics[row, :-2]
            router.bias += (load.mean() - load).sign().float() * moe.bias_rate * ~skip
    return statistics


def summarize_router_statistics(statistics: Tensor, moe: MoeSettings) -> dict[str, Any]:
    load = statistics[:, :-2].cpu()
    dropped_count, loss = statistics[:, -2:].sum(0).tolist()
    relative_load = load / load.mean(1, keepdim=True)
    metrics: dict[str, Any] = {
        "expert_load_max": relative_load.amax(1).round(decimals=4).tolist(),
        "expert_load_min": relative_load.amin(1).round(decimals=4).tolist(),
    }
    if moe.balance == "loss":
        metrics["balance_loss"] = loss
    if moe.capacity_factor:
        metrics["dropped_share"] = dropped_count / float(load.sum())
    return metrics
