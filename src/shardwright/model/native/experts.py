"""A mixture-of-experts layer: the router, with its load balancing, and the experts."""

import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from shardwright.architectures.model_config import ModelConfig, MoeConfig
from shardwright.kernels import grouped_matmul
from shardwright.kernels.experts_fused import FusedExpertsFunction, TokenRouting
from shardwright.kernels.grouped_matmul import GroupedLinearFunction, SelectRowsFunction
from shardwright.model.layers import ACTIVATIONS, MLP, Linear
from shardwright.model.parallel_hooks import ParallelHooks
from shardwright.settings.schema import Settings


class Routing(NamedTuple):
    """The experts that a router has selected for each token, and their weights."""

    expert_indices: Tensor  # [T, k]; the value `expert_count` marks a dropped assignment
    weights: Tensor  # [T, k]
    statistics: Tensor  # [experts + 2]: the loads, the dropped assignments, the balance loss


class _AddToLoss(torch.autograd.Function):
    """Returns `x`, and in backward treats `term` as a term of the loss."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, term: Tensor) -> Tensor:
        return x.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
        return grad, grad.new_ones(())


def _sum_by_index(index: Tensor, weights: Tensor, size: int) -> Tensor:
    """Sum `weights` into `size` bins by `index`, along the last axis."""
    return weights.new_zeros(*index.shape[:-1], size).scatter_add(-1, index, weights)


class Router(nn.Module):
    """Selects the top-k experts of each token, and adds the load balancing loss to backward."""

    def __init__(
        self, hidden_size: int, config: MoeConfig, settings: Settings, hooks: ParallelHooks
    ) -> None:
        super().__init__()
        moe = settings.moe
        self.config, self.hooks = config, hooks
        self.capacity_factor = moe.capacity_factor
        self.has_balance_loss = moe.balance == "loss"
        self.balance_weight = moe.balance_weight
        self.layer_weight = 1 / len(config.layer_indices)
        self.weight = nn.Parameter(torch.empty(config.expert_count, hidden_size))
        self.bias: Tensor | None
        has_bias = config.uses_sigmoid or moe.balance == "bias"
        self.register_buffer("bias", torch.empty(config.expert_count) if has_bias else None)

    def forward(
        self, x: Tensor, token_indices: Tensor, token_mask: Tensor, auxiliary_scales: Tensor
    ) -> Routing:
        """Route `x` [T, hidden size], the tokens at `token_indices` [T] of the micro-batch.

        `token_mask` [rows, length] covers the whole micro-batch, and is false for padding.
        """
        config = self.config
        expert_count, top_k = config.expert_count, config.top_k
        logits = x.float() @ self.weight.float().T
        scores = logits.sigmoid() if config.uses_sigmoid else logits.softmax(1)
        selected = self._select_experts(scores.detach())
        weights = scores.gather(1, selected)
        if config.normalize_weights:
            weights = weights / (weights.sum(1, keepdim=True) + 1e-20)

        is_token = token_mask.flatten()[token_indices, None].expand_as(selected)
        is_kept = is_token
        balance_loss = scores.new_zeros(())
        if self.has_balance_loss or self.capacity_factor:
            # Both are defined over whole rows, whose tokens may be on several ranks.
            assignments = selected.new_zeros(token_mask.numel(), top_k)
            assignments = assignments.index_copy(0, token_indices, selected)
            assignments = self.hooks.ep.sum_over_token_ranks(assignments).view(len(token_mask), -1)
            assignment_mask = token_mask.repeat_interleave(top_k, 1)
            if self.has_balance_loss:
                row_indices = token_indices // token_mask.shape[1]
                balance_loss = self._compute_balance_loss(
                    scores, assignments, assignment_mask, row_indices, is_token[:, :1]
                )
                balance_loss = balance_loss * auxiliary_scales[0]
                scaled_loss = balance_loss * auxiliary_scales[1] * self.balance_weight
                weights = _AddToLoss.apply(weights, scaled_loss)
            if self.capacity_factor:
                is_within_capacity = self._is_within_capacity(assignments, assignment_mask)
                is_kept = is_token & is_within_capacity.view(-1, top_k)[token_indices]
        load = _sum_by_index(selected.flatten(), is_token.flatten().float(), expert_count)
        dropped_count = (is_token & ~is_kept).sum().float()
        statistics = torch.cat([load, torch.stack([dropped_count, balance_loss.detach()])])
        fallback: Tensor | int = expert_count
        if not self.capacity_factor:
            # All padding would select the same experts, so it is spread evenly, with zero weight.
            fallback = (token_indices[:, None] * top_k + selected) % expert_count
        expert_indices = torch.where(is_kept, selected, fallback)
        return Routing(expert_indices, weights * config.scaling_factor * is_kept, statistics)

    def _select_experts(self, scores: Tensor) -> Tensor:
        config = self.config
        scores = scores if self.bias is None else scores + self.bias
        if config.top_k_groups < config.group_count:
            # Only the groups whose two best experts have the highest total score are eligible.
            by_group = scores.unflatten(1, (config.group_count, -1))
            best_groups = by_group.topk(2).values.sum(2).topk(config.top_k_groups).indices
            group_indices = torch.arange(config.group_count, device=best_groups.device)
            is_eligible = (best_groups[:, None] == group_indices[:, None]).any(2)
            scores = by_group.where(is_eligible[..., None], -torch.inf).flatten(1)
        return scores.topk(config.top_k).indices

    def _compute_balance_loss(
        self,
        scores: Tensor,
        assignments: Tensor,
        assignment_mask: Tensor,
        row_indices: Tensor,
        is_token: Tensor,
    ) -> Tensor:
        """Return the local tokens' part of the balance loss, summed over rows.

        A row's loss is expert_count * sum(fraction of assignments * mean probability).
        """
        expert_count = self.config.expert_count
        assignment_counts = assignment_mask.sum(1, keepdim=True).clamp(min=1)
        loads = _sum_by_index(assignments, assignment_mask.float(), expert_count)
        fractions = loads / assignment_counts
        factor = expert_count * self.config.top_k * self.layer_weight
        coefficients = fractions * factor / assignment_counts
        return (scores / scores.sum(1, keepdim=True) * coefficients[row_indices] * is_token).sum()

    def _is_within_capacity(self, assignments: Tensor, assignment_mask: Tensor) -> Tensor:
        """Return which assignments are kept. An expert accepts a row's tokens in order."""
        expert_count = self.config.expert_count
        assignment_counts = assignment_mask.sum(1, keepdim=True).double()
        capacity = (assignment_counts * self.capacity_factor / expert_count).ceil()
        experts, order = assignments.where(assignment_mask, expert_count).sort(dim=1, stable=True)
        indices = torch.arange(assignments.shape[1], device=assignments.device)
        queue_positions = indices - torch.searchsorted(experts, experts)
        return torch.empty_like(queue_positions).scatter(1, order, queue_positions) < capacity


def apply_gate(activation: Callable, gates: Tensor, ups: Tensor, weights: Tensor) -> Tensor:
    """Apply the gated activation and the routing `weights`, so expert outputs are not saved."""
    return activation(gates) * ups * weights.to(ups.dtype)


class RoutedExperts(nn.Module):
    """The experts' MLPs. Each weight stacks the matrices of all experts by rows."""

    def __init__(
        self, config: ModelConfig, moe: MoeConfig, drops_tokens: bool, hooks: ParallelHooks
    ) -> None:
        super().__init__()
        self.hooks = hooks
        self.expert_count, self.drops_tokens = moe.expert_count, drops_tokens
        self.activation = ACTIVATIONS[config.activation]
        self.gate_proj = Linear(config.hidden_size, moe.expert_count * moe.intermediate_size)
        self.up_proj = Linear(config.hidden_size, moe.expert_count * moe.intermediate_size)
        self.down_proj = Linear(moe.intermediate_size, moe.expert_count * config.hidden_size)
        self.select_rows, self.apply_gate = grouped_matmul.select_rows, apply_gate
        self.is_fused = False  # whether to use the Triton kernels

    def compile_kernels(self) -> None:
        """Compile the elementwise parts. Not with static shapes, as the row count may vary."""
        self.select_rows = torch.compile(self.select_rows)
        self.apply_gate = torch.compile(self.apply_gate)

    def forward(self, x: Tensor, expert_indices: Tensor, weights: Tensor) -> Tensor:
        """x [T, hidden size], expert_indices and weights [T, k] -> [T, hidden size]"""
        # Each expert gets an extra row of zeros. None is empty, so all ranks run every collective.
        all_experts = torch.arange(self.expert_count, device=x.device)
        assignments = torch.cat([expert_indices.flatten(), all_experts])
        order = assignments.argsort(stable=True)
        positions = torch.arange(len(order), device=x.device)
        slots = torch.empty_like(order).scatter_(0, order, positions)[: expert_indices.numel()]
        counts = _sum_by_index(assignments, torch.ones_like(assignments), self.expert_count + 1)
        counts = counts[:-1]  # the last bin has the dropped assignments
        if self.drops_tokens:
            order = order[: int(counts.sum())]
        source_tokens = (order // expert_indices.shape[1])[:, None]
        token_slots = slots.view_as(expert_indices)
        weights = SelectRowsFunction.apply(
            weights.view(-1, 1), order[:, None], slots[:, None], grouped_matmul.select_rows
        )
        if self.is_fused and self.hooks.ep.size == 1:
            # The extra rows have a routing weight of zero, so they may read any token.
            token_of_row = source_tokens[:, 0].clamp(max=len(x) - 1).int()
            routing = TokenRouting(token_of_row, token_slots, self.select_rows)
            return self._apply_fused(x, weights, counts, routing)
        rows = SelectRowsFunction.apply(x, source_tokens, token_slots, self.select_rows)
        rows = self.hooks.ep.dispatch_rows(rows, weights, counts, self._apply_experts)
        return SelectRowsFunction.apply(rows, token_slots, source_tokens, self.select_rows)

    def _apply_fused(
        self, x: Tensor, weights: Tensor, counts: Tensor, routing: TokenRouting | None
    ) -> Tensor:
        layers = self.gate_proj, self.up_proj, self.down_proj
        handles, matrices = [layer.handle for layer in layers], [layer.weight for layer in layers]
        group_ends = counts.cumsum(0).int()
        return FusedExpertsFunction.apply(x, weights, group_ends, routing, handles, *matrices)

    def _apply_experts(self, rows: Tensor, weights: Tensor, counts: Tensor) -> Tensor:
        if self.is_fused:
            return self._apply_fused(rows, weights, counts, None)
        intermediate_size = self.down_proj.weight.shape[1]
        group_ends: grouped_matmul.GroupEnds
        if grouped_matmul.has_grouped_matmul(rows, rows.shape[1], intermediate_size):
            group_ends = counts.cumsum(0).int()
        else:
            row_counts = self.hooks.ep.read_row_counts(counts, len(rows))
            group_ends = list(itertools.accumulate(row_counts))

        def apply_linear(layer: Linear, x: Tensor) -> Tensor:
            return GroupedLinearFunction.apply(x, layer.weight, group_ends, layer.handle)

        gates, ups = apply_linear(self.gate_proj, rows), apply_linear(self.up_proj, rows)
        intermediate = self.apply_gate(self.activation, gates, ups, weights)
        return apply_linear(self.down_proj, intermediate)


class MixtureOfExperts(nn.Module):
    """Holds the router and the experts, which `DecoderBlock` calls separately."""

    def __init__(
        self, config: ModelConfig, moe: MoeConfig, settings: Settings, hooks: ParallelHooks
    ) -> None:
        super().__init__()
        self.router = Router(config.hidden_size, moe, settings, hooks)
        self.experts = RoutedExperts(config, moe, bool(settings.moe.capacity_factor), hooks)
        shared_size = moe.shared_intermediate_size
        self.shared_experts = MLP(config, shared_size, hooks) if shared_size else None
