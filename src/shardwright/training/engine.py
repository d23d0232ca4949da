"""The training step and validation: the same code for every model, objective and layout."""

import functools
import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from shardwright.data.shuffle import derive_seed
from shardwright.errors import InputError
from shardwright.layout.rules import compute_micro_batch_shape, replace_unchecked
from shardwright.model.batch import MicroBatch
from shardwright.model.output import FusedLoss
from shardwright.model.spec import Capability, MetricsFunction, ModelSpec
from shardwright.objectives.base import Objective, StepBatches
from shardwright.optim.loss_scaling import LossScale
from shardwright.optim.optimizer import Optimizer
from shardwright.parallel import collectives, zero
from shardwright.parallel.mesh import Mesh
from shardwright.parallel.pipeline import GradientAccumulation, Pipeline
from shardwright.parallel.shard import Shard
from shardwright.parallel.sharded_model import ShardedModel
from shardwright.runtime.device import copy_to_device
from shardwright.runtime.memory import get_peak_memory, keep_freed_memory, return_freed_memory
from shardwright.settings.schema import Settings
from shardwright.training.block_monitor import BlockMonitor
from shardwright.training.noise_scale import NoiseScale


@dataclass
class StepResult:
    """A step's statistics over the whole job, which are the same on every rank."""

    loss: float
    grad_norm: float
    target_count: int  # the number of terms in the loss
    flops: float
    peak_memory: int
    flags: list[bool]  # each is true if it was on any rank
    extra_metrics: dict[str, Any]  # metrics that only some runs have
    has_overflowed: bool  # in fp16, with a loss scale that has now been lowered

    @property
    def is_finite(self) -> bool:
        return math.isfinite(self.loss) and math.isfinite(self.grad_norm)


class _BackwardResult(NamedTuple):
    """What a step's forward and backward passes produce, beside the gradients."""

    losses: list[Tensor]  # those computed on this rank
    # Over the job: FLOPs, loss terms, and the first micro-batches' terms and their squares.
    totals: Tensor
    scale: Tensor | float  # the factor by which losses and gradients are too large
    unused_shards: Collection[Shard]  # of the parameters that no rank has used
    block_order: Tensor  # over the job: the hash of the order of blocks, and its square
    objective_statistics: Tensor


def get_compute_dtype(settings: Settings) -> torch.dtype:
    dtypes = {"fp32": torch.float32, "fp16": torch.float16}
    return dtypes.get(settings.train.precision, torch.bfloat16)


def configure_heap(settings: Settings) -> None:
    """On CPU ranks, make malloc return freed memory if the layout saves memory, or keep it."""
    if settings.train.device != "cpu":
        return
    if settings.parallel.zero == 3 or settings.train.offload == "disk":
        return_freed_memory()
    else:
        keep_freed_memory()


class TrainingEngine:
    """Trains the model of `spec` on `objective`, over `mesh`, with resolved `settings`.

    Construction allocates the weights, which `initialize_weights` or a checkpoint must then fill.
    Every method is collective. Engines share no state, so a process may have several.
    """

    pipeline_class: type[Pipeline] = Pipeline

    def __init__(
        self, spec: ModelSpec, objective: Objective, settings: Settings, mesh: Mesh
    ) -> None:
        configure_heap(settings)
        self.spec, self.objective, self.settings = spec, objective, settings
        self.mesh, self.world, self.dtype = mesh, mesh.world, get_compute_dtype(settings)
        compute_loss = functools.partial(_compute_scaled_loss, objective)
        self.model = ShardedModel(spec, settings, mesh, self.dtype, compute_loss)
        self.shards = self.model.shards
        self.block_monitor = BlockMonitor(self.model.blocks, self.world.device)
        self.noise_scale = NoiseScale(self.model)
        self.loss_scale = LossScale() if self.dtype == torch.float16 else None
        self._runners: dict[tuple[int, int], GradientAccumulation | Pipeline] = {}
        objective.attach(self.model, settings)

    def initialize_weights(self, shards: Sequence[Shard] | None = None) -> None:
        """Give `shards`, by default all, the values that a run starts with."""
        self.spec.initialize_shards(self.shards if shards is None else shards)

    def prepare_batches(self, samples: Any, first: int, count: int = 0) -> StepBatches:
        """Return this rank's part of `count` samples, by default a global batch, from `first`."""
        count = count or self.settings.train.global_batch
        return self.objective.prepare_batches(samples, first, count)

    def get_runner(self, sample_count: int) -> GradientAccumulation | Pipeline:
        """Return what runs a step of `sample_count`. A pipeline has fixed micro-batch shapes."""
        settings = replace_unchecked(self.settings, "train", global_batch=sample_count)
        if (key := compute_micro_batch_shape(settings)) not in self._runners:
            if settings.parallel.pp > 1:
                self._runners[key] = self.pipeline_class(self.model, settings)
            else:
                self._runners[key] = GradientAccumulation(
                    self.model,
                    settings,
                    self.objective.run_backward,
                    self.objective.finish_micro_batch,
                )
        return self._runners[key]

    def run_step(
        self,
        optimizer: Optimizer,
        batches: StepBatches,
        step: int,
        learning_rate: float,
        collect_flags: Callable[[], Sequence[bool]] = tuple,
        is_replayed: bool = False,
    ) -> Callable[[], StepResult]:
        """Enqueue a whole step without waiting for the device. Calling the result waits for it.

        If `is_replayed`, the first micro-batch runs twice, and `block_monitor` traces both runs.
        """
        result = self._run_forward_backward(batches, step, is_replayed)
        loss, scale = self._sum_losses(result.losses) / result.scale, result.scale
        self.model.finish_gradients()
        skipped_shards = self.objective.adjust_gradients(step, scale, result.unused_shards)
        first_norms = torch.cat([*self._first_gradient_norms, loss.new_zeros(1).float()])
        monitored = self.noise_scale.monitored_weights
        squared_norms = torch.stack(
            [
                optimizer.compute_squared_gradient_norm(lambda shard: shard.name not in monitored),
                optimizer.compute_squared_gradient_norm(lambda shard: shard.name in monitored),
                first_norms.double().square().sum(),
            ]
        )
        host_values = self._create_tensor(get_peak_memory(self.world.device), *collect_flags())
        local_statistics = torch.cat([loss[None], squared_norms / scale**2, host_values])
        statistics = collectives.all_gather_tensor(local_statistics[None], self.mesh.all_ranks)
        sums = statistics[:, :3].sum(0)
        skip = ~sums.isfinite().all() | (result.totals[1] == 0)
        seed = derive_seed(self.settings.run.seed, "rounding", step)
        optimizer.step(learning_rate, sums[1:].sum().sqrt(), skip, seed, scale, skipped_shards)
        sum_over_ranks = functools.partial(dist.all_reduce, group=self.mesh.all_ranks)
        metrics_functions: list[MetricsFunction] = [
            functools.partial(self._check_block_order, result.block_order),
            self.spec.finish_step(skip, sum_over_ranks),
            self.objective.finish_step(skip, result.objective_statistics),
        ]
        return functools.partial(self._wait_for_step, statistics, result.totals, metrics_functions)

    def _run_forward_backward(
        self, batches: StepBatches, step: int, is_replayed: bool
    ) -> _BackwardResult:
        loss_scale = self.loss_scale.value if self.loss_scale else 1.0
        if not self.objective.counts_before_forward:
            # An estimate of the true scale, so that fp16 gradients stay in range.
            provisional_scale = loss_scale / batches.sample_count
            for batch in batches.batches:
                batch.scale = provisional_scale
            losses = self._run_micro_batches(batches, step, is_replayed)
            return self._count_after_backward(batches, losses, provisional_scale)
        counts = [batch.count for batch in batches.batches]
        totals = self._create_tensor(batches.flops, sum(counts), counts[0], counts[0] ** 2)
        dist.all_reduce(totals, group=self.mesh.dp)
        term_scale = loss_scale / torch.where(totals[1] > 0, totals[1], 1).float()
        auxiliary_scales = self._create_tensor(1 / batches.sample_count, loss_scale).float()
        for batch in batches.batches:
            batch.scale, batch.auxiliary_scales = term_scale, auxiliary_scales
        losses = self._run_micro_batches(batches, step, is_replayed)
        return _BackwardResult(losses, totals, loss_scale, (), totals[:0], totals[:0])

    def _run_micro_batches(
        self, batches: StepBatches, step: int, is_replayed: bool
    ) -> list[Tensor]:
        runner = self.get_runner(batches.sample_count)
        self.model.used_names = set()
        self.block_monitor.order_hash = 0
        with self.objective.wrap_step(batches, is_replayed):
            if is_replayed:
                self.block_monitor.start_trace()
                self.objective.set_random_seed(step)
                # A pipeline's schedule needs all of its micro-batches.
                runner.run_forward_backward(
                    batches.batches if self.mesh.pp.size() > 1 else batches.batches[:1]
                )
                for shard in self.shards:
                    shard.tensor.grad = None
                self.spec.discard_statistics()
                self.objective.discard_replay()
                self.block_monitor.start_trace()
            gradient_queue = self.model.hooks.gradient_queue
            self._first_gradient_norms = gradient_queue.record_next_norms(
                self.noise_scale.get_due_handles(step)
            )
            self.objective.set_random_seed(step)
            return runner.run_forward_backward(batches.batches)

    def _count_after_backward(
        self, batches: StepBatches, losses: list[Tensor], provisional_scale: float
    ) -> _BackwardResult:
        """Sum the loss terms and what each rank has used, with one collective."""
        is_static = self.model.has_capability(Capability.STATIC_GRAPH)
        trained_shards = [] if is_static else [shard for shard in self.shards if shard.is_trained]
        is_used = [
            shard.name in self.model.used_names
            if shard.tensor.ndim
            else shard.tensor.grad is not None
            for shard in trained_shards
        ]
        order_hash = self.block_monitor.order_hash
        order = [] if is_static else [order_hash, order_hash**2]
        statistics = self.objective.collect_statistics()
        values = self._create_tensor(batches.flops, 0, 0, 0, *is_used, *order, *statistics)
        values[1] += sum(batch.count for batch in batches.batches)
        dist.all_reduce(values, group=self.mesh.dp)
        sizes = [4, len(is_used), len(order), len(statistics)]
        totals, use_counts, order_sums, statistic_sums = values.split(sizes)
        unused_shards = set()
        if not all(is_used):  # only then does the host wait for the device
            pairs = zip(trained_shards, use_counts.tolist(), strict=True)
            unused_shards = {shard for shard, use_count in pairs if not use_count}
        for shard in trained_shards:
            if shard.tensor.grad is None:
                shard.tensor.grad = torch.zeros_like(shard.tensor)
        scale = provisional_scale * torch.where(totals[1] > 0, totals[1], 1)
        return _BackwardResult(losses, totals, scale, unused_shards, order_sums, statistic_sums)

    def _check_block_order(self, order_sums: Tensor) -> dict[str, Any]:
        if len(order_sums):
            hash_sum, square_sum = map(int, order_sums.tolist())
            if hash_sum**2 != square_sum * self.mesh.dp.size():  # the variance is not zero
                raise InputError(
                    "the ranks have called different blocks; in model.blocks, name classes that "
                    "every sample passes through, or none"
                )
        return {}

    def _wait_for_step(
        self, statistics: Tensor, totals: Tensor, metrics_functions: list[MetricsFunction]
    ) -> StepResult:
        extra_metrics = {
            name: value for function in metrics_functions for name, value in function().items()
        }
        columns = statistics.T.tolist()
        loss, other_square, monitored_square, first_square = map(sum, columns[:4])
        peak_memories, *flag_columns = columns[4:]
        flops, term_count, *first_term_counts = totals.tolist()
        norm = math.sqrt(other_square + monitored_square)
        has_overflowed = False
        if term_count and math.isfinite(norm + first_square):
            noise = self.noise_scale.update_estimate(
                first_square, monitored_square, term_count, *first_term_counts
            )
            if noise:
                extra_metrics["noise_scale"] = noise
        if self.loss_scale and math.isfinite(loss):
            extra_metrics["loss_scale"] = self.loss_scale.value
            has_overflowed = not math.isfinite(norm) and self.loss_scale.value > 1
            self.loss_scale.update_scale(not math.isfinite(norm))
        flags = list(map(any, flag_columns))
        peak_memory = int(max(peak_memories))
        return StepResult(
            loss,
            norm,
            math.ceil(term_count),
            flops,
            peak_memory,
            flags,
            extra_metrics,
            has_overflowed,
        )

    @torch.no_grad()
    def compute_validation_loss(self, samples: Any) -> tuple[float, int]:
        """Return the mean loss over one epoch of `samples`, and the number of its terms."""
        roots = [stage.root for stage in self.model.local_stages]
        modes = {module: module.training for root in roots for module in root.modules()}
        for root in roots:
            root.eval()
        runner = self.get_runner(self.settings.train.global_batch)
        loss, count = self._sum_losses([]), self._sum_losses([])
        for batch in self.objective.prepare_validation_batches(samples):
            loss = loss + self._sum_losses(runner.run_forward(batch))
            count = count + batch.count
        for module, is_training in modes.items():
            module.training = is_training
        for root in roots:
            zero.reshard_modules(root)
        dist.all_reduce(count, group=self.mesh.dp)
        dist.all_reduce(loss, group=self.mesh.all_ranks)
        return float(loss / count), int(count)

    def _create_tensor(self, *values: float) -> Tensor:
        return copy_to_device(torch.tensor(values, dtype=torch.float64), self.world.device)

    def _sum_losses(self, losses: list[Tensor]) -> Tensor:
        """Return this rank's term of a sum over all ranks."""
        total = torch.zeros((), dtype=torch.float64, device=self.world.device)
        total = sum((loss.detach() for loss in losses), total)
        if self.objective.uses_fused_loss:
            return total
        return total / (self.mesh.tp.size() * self.mesh.cp.size())  # each has the whole loss


def _compute_scaled_loss(objective: Objective, output: Any, batch: MicroBatch) -> Tensor:
    loss = objective.compute_loss(output, batch)
    total, count = loss.total, loss.count
    if isinstance(total, FusedLoss) != objective.uses_fused_loss:
        raise InputError("a custom objective must compute its loss from compute_log_probs")
    if (count is None) != objective.counts_before_forward:
        raise InputError("a TokenObjective gives its count in count_terms, not in LossOutput")
    if isinstance(total, FusedLoss):
        return total.scaled_value
    if count is not None:
        batch.count = count
    return total.float().sum() * batch.scale
