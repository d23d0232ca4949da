"""The task of training a `transformers` causal language model on next-token prediction."""

import functools
import json
import logging
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from shardwright.architectures.source import CONFIG_FILE
from shardwright.checkpoint.full_model import build_transformers_model
from shardwright.data.records import NO_TARGET
from shardwright.job.custom_task import CustomTask
from shardwright.job.preparation import Job
from shardwright.objectives.custom.objective import gather
from shardwright.parallel.world import World
from shardwright.training.huggingface import isolation, unpacking
from shardwright.training.huggingface.balance_loss import BalanceLoss, find_balance_loss
from shardwright.training.huggingface.isolation import Batching

log = logging.getLogger(__name__)


def build_transformers_task(job: Job, world: World | None = None) -> CustomTask:
    """Return the task. Its first model build also probes the model to configure the loss."""
    config = json.loads(job.model.files[CONFIG_FILE])
    settings = job.settings
    loss = NextTokenLoss()

    def build_model() -> nn.Module:
        model = build_transformers_model(config, job.weight_files, settings.model.dropout).eval()
        if loss.batching is None:
            isolation.check_causal(model)
            loss.balance = find_balance_loss(model, settings.moe) if job.is_training else None
            loss.batching = _agree_on_batching(model, settings.data.seq_len, world)
        return model.train()

    return CustomTask(build_model, loss)


def _agree_on_batching(model: Any, row_length: int, world: World | None) -> Batching:
    """Choose the batching on rank 0, because all ranks must run the same collectives."""
    device = world.device if world else torch.device("cpu")
    choose_batching = functools.partial(isolation.choose_batching, model, row_length, device)
    batching = world.run_on_rank_zero(choose_batching) if world else choose_batching()
    torch.cuda.empty_cache()  # the planner counts the free memory next
    if batching is not Batching.PACKED:
        log.info(
            f"transformers' {model.config.model_type} was not shown to keep packed documents apart "
            f"in {row_length} tokens, so it runs with {batching.value}."
        )
    return batching


@dataclass
class NextTokenLoss:
    """Returns the summed cross-entropy of packed rows, and the number of targets."""

    batching: Batching | None = None
    balance: BalanceLoss | None = None

    def __call__(self, model: Any, rows: dict[str, Tensor]) -> tuple[Tensor, Tensor]:
        target_counts = (rows["targets"] != NO_TARGET).sum(1)
        balance = self.balance if model.training else None
        options = {"use_cache": False} | ({"output_router_logits": True} if balance else {})
        losses, statistics = [], []
        for inputs, targets, row_indices in self._build_batches(model, rows):
            output = model(**inputs, **options)
            logits = output.logits.flatten(0, 1).float()
            losses.append(
                F.cross_entropy(logits, targets.flatten(), ignore_index=NO_TARGET, reduction="sum")
            )
            if balance:
                statistics.append(
                    balance.compute_statistics(
                        output.router_logits, row_indices, len(target_counts)
                    )
                )
        total = torch.stack(losses).sum()
        if balance:  # it contributes a gradient, but is not part of the logged loss
            balance_loss = balance.compute_loss(torch.stack(statistics).sum(0), target_counts)
            total = total + (balance_loss - balance_loss.detach())
        return total, target_counts.sum()

    def _build_batches(
        self, model: Any, rows: dict[str, Tensor]
    ) -> Iterator[tuple[dict[str, Tensor], Tensor, Tensor]]:
        """Yield the model's inputs, their targets, and each token's packed row (-1 for padding)."""
        tokens, targets, lengths = rows["tokens"], rows["targets"], rows["lengths"]
        if self.batching is Batching.PACKED:
            # Without a mask or a cache, `transformers` finds document boundaries from positions.
            row_count, row_length = tokens.shape
            is_real = torch.arange(row_length, device=tokens.device) < lengths[:, None]
            row_indices = torch.arange(row_count, device=tokens.device)[:, None].where(is_real, -1)
            yield {"input_ids": tokens, "position_ids": rows["positions"]}, targets, row_indices
            return
        documents = unpacking.list_documents(rows["positions"], lengths)
        switch_length = isolation.find_rotary_switch_length(model.config)
        groups = unpacking.group_documents(
            documents, self.batching is Batching.PADDED, switch_length
        )
        # Each call gathers and reduces sharded weights, so all ranks need the same call count.
        group_counts, _ = gather(torch.tensor([len(groups)], device=tokens.device))
        call_count = max([1, *group_counts.tolist()])
        for index in range(call_count):
            group = groups[index] if index < len(groups) else []
            batch_tokens, batch_targets, row_indices = unpacking.gather_batch(
                tokens, targets, group
            )
            yield {"input_ids": batch_tokens}, batch_targets, row_indices
