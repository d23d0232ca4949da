"""The two ways to run a step's micro-batches: one after another, or through a pipeline."""

import functools
import logging
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import pipelining

from shardwright.kernels import weight_gradients
from shardwright.layout.rules import V_SCHEDULES, compute_micro_batch_shape, compute_padded_length
from shardwright.model.spec import ModelStage
from shardwright.parallel import zero
from shardwright.parallel.sharded_model import ShardedModel
from shardwright.runtime import torch_compat
from shardwright.runtime.profiler_ranges import is_profiling, record_range
from shardwright.settings.schema import Settings

_SCHEDULES = {
    "gpipe": pipelining.ScheduleGPipe,
    "1f1b": pipelining.Schedule1F1B,
    "interleaved": pipelining.ScheduleInterleaved1F1B,
    "zero-bubble": pipelining.ScheduleZBVZeroBubble,
    "dualpipe": pipelining.ScheduleDualPipeV,
}


class GradientAccumulation:
    """Runs micro-batches sequentially.

    After each forward, it calls `run_backward(loss)` and then `finish_micro_batch(is_last)`.
    """

    def __init__(
        self,
        model: ShardedModel,
        settings: Settings,
        run_backward: Callable[[Tensor], None],
        finish_micro_batch: Callable[[bool], None],
    ) -> None:
        self._root = model.local_stages[0].root
        self._zero_stage = settings.parallel.zero
        self._run_backward, self._finish_micro_batch = run_backward, finish_micro_batch

    def run_forward_backward(self, batches: list[Any]) -> list[Tensor]:
        """Run forward and backward, and return the losses that were computed on this rank."""
        losses = []
        for batch in batches:
            is_last = batch is batches[-1]
            zero.configure_micro_batch(self._root, self._zero_stage, is_last)
            losses.append(self._root(None, batch))
            self._run_backward(losses[-1])
            self._finish_micro_batch(is_last)
        return losses

    def run_forward(self, batch: Any) -> list[Tensor]:
        loss = self._root(None, batch)
        self._finish_micro_batch(False)
        return [loss]


class _BatchStage(torch_compat.PipelineStage):
    """Passes each forward its micro-batch object, which PyTorch cannot split from a batch."""

    batches: list[Any]

    def forward_one_chunk(
        self, fwd_chunk_id: int, args: Any, kwargs: Any = None, *rest: Any, **options: Any
    ) -> Any:
        kwargs = {"batch": self.batches[fwd_chunk_id]}
        with record_range(f"stage F {self.stage_index} {fwd_chunk_id}"):
            return super().forward_one_chunk(fwd_chunk_id, args, kwargs, *rest, **options)

    def backward_one_chunk(self, bwd_chunk_id: int, *args: Any, **kwargs: Any) -> Any:
        with record_range(f"stage B {self.stage_index} {bwd_chunk_id}"):
            return super().backward_one_chunk(bwd_chunk_id, *args, **kwargs)

    def backward_weight_one_chunk(self, bwd_chunk_id: int, *args: Any, **kwargs: Any) -> Any:
        with record_range(f"stage W {self.stage_index} {bwd_chunk_id}"):
            return super().backward_weight_one_chunk(bwd_chunk_id, *args, **kwargs)


class Pipeline:
    """Runs a fixed number of micro-batches of one shape through PyTorch's pipeline schedules."""

    def __init__(self, model: ShardedModel, settings: Settings) -> None:
        self.model, self.layout = model, settings.parallel
        batch_count, row_count = compute_micro_batch_shape(settings)
        device, hidden_size = model.mesh.world.device, model.description.config.hidden_size
        token_count = (
            row_count * compute_padded_length(settings) // (self.layout.cp * self.layout.tp)
        )
        self.allocate_boundary = functools.partial(
            torch.empty, token_count, hidden_size, dtype=model.dtype, device=device
        )
        # The batches have the tokens and targets, but PyTorch needs a tensor to split for each.
        self._placeholder = torch.zeros(batch_count, device=device)
        self.stages = [self._create_stage(stage) for stage in model.local_stages]

    def _create_stage(self, local_stage: ModelStage) -> _BatchStage:
        if self.layout.zero < 3:
            zero.keep_gathered(local_stage.root)
        hidden = self.allocate_boundary(requires_grad=True)
        loss = self._placeholder[0].clone().requires_grad_()
        return _BatchStage(
            local_stage.root,
            local_stage.stage.index,
            len(self.model.description.stages),
            self._placeholder.device,
            input_args=self._placeholder[:1] if local_stage.stage.is_first else hidden,
            output_args=loss if local_stage.stage.is_last else hidden,
            group=self.model.mesh.pp,
            dw_builder=functools.partial(self._finish_backward, local_stage),
        )

    @functools.cached_property
    def schedule(self) -> Any:
        stages: Any = self.stages if self.layout.virtual_stages > 1 else self.stages[0]
        # After any error it logs the whole schedule, which hides the cause.
        logging.getLogger("torch.distributed.pipelining.schedules").setLevel(logging.CRITICAL)
        schedule_class = _SCHEDULES[self.layout.schedule]
        batch_count = len(self._placeholder)
        return schedule_class(stages, batch_count, lambda loss, _: loss, scale_grads=False)

    def _finish_backward(self, local_stage: ModelStage) -> weight_gradients.GradientJob:
        """Return a function that computes the weight gradients that this backward deferred."""
        if self.layout.zero == 3:
            for block in local_stage.blocks:
                zero.reshard_modules(block)
        return self.model.hooks.gradient_queue.take_deferred()

    @record_range("pipeline")
    def run_forward_backward(self, batches: list[Any]) -> list[Tensor]:
        """Run forward and backward, and return the losses that were computed on this rank."""
        for stage in self.stages:
            stage.batches = batches
        losses: list[Tensor] = []
        inputs = [self._placeholder] if self.stages[0].is_first else []
        queue = self.model.hooks.gradient_queue
        queue.is_deferring = self.layout.schedule in V_SCHEDULES
        try:
            self.schedule.step(
                *inputs, target=self._placeholder, losses=losses, return_outputs=False
            )
        finally:
            queue.is_deferring = False
        if is_profiling():
            # Otherwise a stage that finishes early would wait in the next collective, and the
            # profile would count that time as communication instead of as pipeline bubble.
            dist.all_reduce(self._placeholder.new_zeros(1), group=self.model.mesh.pp)
        return losses

    def run_forward(self, batch: Any) -> list[Tensor]:
        """Run forward through each stage in turn. With no backward, no schedule is needed."""
        ranks = [stage.rank for stage in self.model.description.stages]
        group = self.model.mesh.pp
        x = None
        for local_stage in self.model.local_stages:
            stage = local_stage.stage
            if not stage.is_first and ranks[stage.index - 1] != stage.rank:
                x = self.allocate_boundary()
                dist.recv(x, group=group, group_src=ranks[stage.index - 1])
            x = local_stage.root(x, batch)
            if stage.is_last:
                return [x]
            if ranks[stage.index + 1] != stage.rank:
                dist.send(x, group=group, group_dst=ranks[stage.index + 1])
        return []
