"""The objective of a loss function that calls an `nn.Module` itself and returns a sum and a count.

The function runs once for each micro-batch and replay. This class makes its side effects on
buffers and parameters those of one call per step in one process.
"""

import contextlib
import contextvars
import dataclasses
import functools
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from shardwright.data.shuffle import derive_seed
from shardwright.errors import InputError
from shardwright.job.custom_task import CustomTask
from shardwright.layout.rules import compute_micro_batch_shape, replace_unchecked
from shardwright.model.batch import MicroBatch
from shardwright.model.spec import MetricsFunction
from shardwright.objectives.base import LossOutput, Objective, StepBatches
from shardwright.objectives.custom.buffers import ModuleBuffers
from shardwright.objectives.custom.data_loader import (
    MicroBatchLoader,
    preserve_random_state,
    seed_everything,
)
from shardwright.objectives.custom.original_guard import refuse_original_module
from shardwright.objectives.custom.parameter_hooks import collect_parameter_hooks
from shardwright.objectives.custom.parameter_writes import ParameterWrites
from shardwright.parallel import collectives
from shardwright.parallel.gathering import gather_values
from shardwright.parallel.shard import Shard
from shardwright.parallel.sharded_model import ShardedModel
from shardwright.settings.schema import Settings

# During a call of the loss function: the data-parallel group, and whether the batch has samples.
_current_call: contextvars.ContextVar[tuple[collectives.Group, bool] | None]
_current_call = contextvars.ContextVar("current_call", default=None)


class CustomBatch(MicroBatch):
    """The caller's `data`. Without samples, it is padding that keeps this rank in collectives."""

    def __init__(self, data: Any, has_samples: bool = True) -> None:
        self.data, self.has_samples = data, has_samples


def gather(x: Tensor) -> tuple[Tensor, int]:
    """Return the rows of `x` from all ranks, and the index of this rank's first row."""
    if (call := _current_call.get()) is None:
        return x, 0
    group, has_samples = call
    row_count = len(x) if has_samples else 0
    counts = collectives.all_gather_tensor(
        torch.tensor([row_count], device=x.device), group
    ).tolist()
    rows = collectives.gather_rows(x[:row_count], counts, group)
    if has_samples:
        return rows, sum(counts[: group.rank()])
    return torch.cat([x, rows]), 0


class CustomObjective(Objective):
    """Runs `task.loss`. `get_original` returns the caller's module, or None once it is freed."""

    def __init__(self, task: CustomTask, get_original: Callable[[], nn.Module | None]) -> None:
        self.task, self.get_original = task, get_original
        original = get_original()
        assert original is not None
        self.parameter_hooks = task.parameter_hooks or collect_parameter_hooks(original)
        self.paused_names: set[str] = set()  # parameters that the caller has frozen for now
        self.may_write_parameters = False  # whether the loss on any rank has tried to
        self._is_replayed = self._has_stepped = False
        self._restore_buffers: Callable[[], None] | None = None

    def attach(self, model: ShardedModel, settings: Settings) -> None:
        super().attach(model, settings)
        (stage,) = model.local_stages
        self._mesh = model.mesh
        self._loader = MicroBatchLoader(self.task, settings)
        self._buffers = ModuleBuffers(stage.model, model.mesh.stage, model.mesh.world.device)
        recomputes = settings.train.recompute != "none"
        self._writes = ParameterWrites(stage.root, stage.blocks, model.shards, recomputes)
        self._trained_shards = [shard for shard in model.shards if shard.is_trained]

    def _split_samples(self, first: int, count: int) -> list[range]:
        """Return this rank's micro-batches as contiguous ranges, so `gather` keeps sample order."""
        batch_count, _ = compute_micro_batch_shape(
            replace_unchecked(self._settings, "train", global_batch=count)
        )
        rank, rank_count = self._mesh.dp.rank(), self._mesh.dp.size()
        range_count = batch_count * rank_count
        bounds = [first + count * index // range_count for index in range(range_count + 1)]
        return [range(bounds[i], bounds[i + 1]) for i in range(rank, range_count, rank_count)]

    def prepare_batches(self, samples: Any, first: int, count: int) -> StepBatches:
        loaded = self._loader.load_batches(samples, first, count, self._split_samples)
        has_samples = map(bool, self._split_samples(first, count))
        return StepBatches(list(map(CustomBatch, loaded, has_samples)), count)

    def pad_batches(self, batches: list[CustomBatch]) -> StepBatches:
        """Collective. Return the caller's `batches`, padded to the largest count of any rank."""
        largest_count = torch.tensor([len(batches)])
        dist.all_reduce(largest_count, dist.ReduceOp.MAX)
        padding_count = int(largest_count) - len(batches)
        padding = [CustomBatch(batches[0].data, False) for _ in range(padding_count)]
        return StepBatches(batches + padding, self._settings.train.global_batch)

    def prepare_validation_batches(self, samples: Any) -> Iterator[CustomBatch]:
        size = self._settings.train.global_batch
        for first in range(0, samples.samples_per_epoch, size):
            count = min(size, samples.samples_per_epoch - first)
            yield from self.prepare_batches(samples, first, count).batches
        self._writes.finish_step()

    def compute_loss(self, output: nn.Module, batch: CustomBatch) -> LossOutput:
        device, dtype = self._mesh.world.device, self._model.dtype
        # Neither padding nor the second forward of recompute may change the buffers.
        self._restore_buffers = None if batch.has_samples else self._buffers.take_snapshot()
        token = _current_call.set((self._mesh.dp, batch.has_samples))
        try:
            with (
                self._writes.record_writes(allows_external_writes=self.task.has_own_loop),
                torch.autocast(device.type, dtype, dtype != torch.float32),
            ):
                data = _move_to_device(batch.data, device, self._is_replayed)
                result = self.task.loss(output, data)
        finally:
            _current_call.reset(token)
        is_pair = isinstance(result, tuple) and len(result) == 2
        if not (is_pair and isinstance(result[0], Tensor) and result[0].numel() == 1):
            raise InputError(
                "the loss must return a sum over the batch and a count: (total, count)"
            )
        if batch.has_samples and self._settings.train.recompute != "none":
            self._restore_buffers = self._buffers.take_snapshot()
        total, count = result[0].float(), torch.as_tensor(result[1]).detach().sum()
        return LossOutput(total, count) if batch.has_samples else LossOutput(total * 0, 0)

    @contextlib.contextmanager
    def wrap_step(self, batches: StepBatches, is_replayed: bool) -> Iterator[None]:
        self._previous_buffers = self._buffers.copy_values()
        self._is_replayed = is_replayed
        self._has_samples = any(batch.has_samples for batch in batches.batches)
        if is_replayed:
            self._undo_replay = self._buffers.take_snapshot()
        # Under no_grad a call leaves no gradient, and only `start` keeps the original current.
        checks_calls = (is_replayed or not self._has_stepped) and not self.task.has_own_loop
        watched_names = [shard.name for shard in self._trained_shards] if checks_calls else []
        with refuse_original_module(self.get_original(), watched_names):
            yield
        self._has_stepped = True

    def set_random_seed(self, step: int) -> None:
        seed, rank = self._settings.run.seed, self._mesh.world.rank
        seed_everything(derive_seed(seed, "step", step, rank))
        torch.manual_seed(derive_seed(seed, "dropout", step, rank))

    def run_backward(self, scaled_loss: Tensor) -> None:
        with self._writes.backward_guard.check_backward():
            scaled_loss.backward()

    def finish_micro_batch(self, is_last: bool) -> None:
        if self._restore_buffers:
            self._restore_buffers()
        if not is_last:
            self._writes.undo_writes()

    def discard_replay(self) -> None:
        self._writes.undo_writes()
        self._undo_replay()

    def collect_statistics(self) -> list[float]:
        writes = self._writes
        digest = min(writes.digests) % 65521
        statistics: list[float] = [digest, digest**2, len(writes.digests) > 1]
        statistics.append(writes.has_intercepted)
        self._written_names = writes.finish_step()
        return statistics

    def adjust_gradients(
        self, step: int, scale: Tensor | float, unused: Collection[Shard]
    ) -> Collection[Shard]:
        paused = [shard for shard in self._trained_shards if shard.name in self.paused_names]
        for shard in paused:
            shard.local_grad.zero_()
        skipped = {*unused, *paused}
        hooked = [
            shard
            for shard in self._trained_shards
            if shard.name in self.parameter_hooks and shard not in skipped
        ]
        if hooked:
            self._apply_parameter_hooks(hooked, step, torch.as_tensor(scale))
        return skipped

    def _apply_parameter_hooks(self, shards: list[Shard], step: int, scale: Tensor) -> None:
        """Run each hook once on the whole gradient of the mean loss, as in one process."""
        seed = derive_seed(self._settings.run.seed, "hooks", step)
        values = gather_values(self._mesh, shards)
        gradients = gather_values(self._mesh, shards, gradients=True)
        with preserve_random_state():
            seed_everything(seed)  # the same on every rank, so that replicas stay equal
            torch.manual_seed(seed)
            for (shard, value), (_, scaled) in zip(values, gradients, strict=True):
                local_scale = scale.to(scaled.device)
                hooks = self.parameter_hooks[shard.name]
                value, gradient = hooks.run_hooks(shard.name, value, scaled / local_scale)
                gradient = gradient * local_scale
                if self._model.dtype == torch.float16:  # clamping must not hide an overflow
                    gradient = torch.where(scaled.isfinite().all(), gradient, scaled)
                shard.local.copy_(shard.get_slice(value))
                shard.local_grad.copy_(shard.get_slice(gradient))

    def finish_step(self, skip: Tensor, statistics: Tensor) -> MetricsFunction:
        self._buffers.synchronize_values(self._previous_buffers, skip, self._has_samples)
        return functools.partial(self._check_writes_agree, statistics)

    def _check_writes_agree(self, statistics: Tensor) -> dict[str, Any]:
        digest_sum, square_sum, varying_count, access_count = map(int, statistics.tolist())
        self.may_write_parameters = access_count > 0
        # The ranks have the same digest if its variance is zero.
        if varying_count or digest_sum**2 != square_sum * self._mesh.dp.size():
            name = min(self._written_names, default="a parameter")
            raise InputError(
                f"the loss or the model writes to {name} values that differ between micro-batches "
                "or ranks; keep state that depends on the batch in a buffer"
            )
        return {}


def _move_to_device(data: Any, device: torch.device, copy: bool) -> Any:
    """With `copy`, a loss that edits its batch leaves the original intact for a replay."""
    if isinstance(data, Tensor):
        return data.to(device, non_blocking=True, copy=copy)
    if isinstance(data, Mapping):
        moved = {key: _move_to_device(value, device, copy) for key, value in data.items()}
        return type(data)(moved)  # type: ignore[call-arg]
    if hasattr(data, "to"):
        return data.to(device)
    if dataclasses.is_dataclass(data) and not isinstance(data, type):
        return dataclasses.replace(data, **_move_to_device(vars(data), device, copy))
    if isinstance(data, list | tuple):
        create_sequence = getattr(type(data), "_make", type(data))
        return create_sequence([_move_to_device(item, device, copy) for item in data])
    return data
