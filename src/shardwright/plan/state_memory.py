"""The memory and time that one rank spends on weights, gradients and optimizer state."""

from typing import NamedTuple

from shardwright.layout.rules import (
    compute_dp_degree,
    compute_expert_shard_count,
    compute_micro_batch_shape,
    get_element_bytes,
    is_offload_effective,
)
from shardwright.plan.block_cost import Cost
from shardwright.plan.framework_profile import FrameworkProfile
from shardwright.plan.machines import ClusterModel
from shardwright.settings.schema import OptimSettings, Settings

_STAGING_BYTES = 128 << 20  # of offloaded state that is on the device during its update
# FSDP's own work to gather or reduce one unit takes as long as launching this many operators.
_FSDP_HOOK_OPERATOR_COUNT = 25
_PAGE_FAULT_FACTOR = 10  # the time to fault in new pages, relative to a pass over them
_GLOO_ALL_REDUCE_FACTOR = 1.2  # the time of Gloo's all-reduce, relative to its sends


class RankPartition(NamedTuple):
    """The part of the model that one rank computes."""

    total: Cost
    max_block_parameters: float
    max_embedding_parameters: float  # of its embedding or its head
    max_stage_parameters: float
    block_scratch_bytes: float = 0  # the maximum over its blocks
    head_scratch_bytes: float = 0


def _compute_moment_bytes(optim: OptimSettings) -> int:
    """Return the bytes of optimizer state per trained parameter."""
    moment_count = {"adamw": 2, "muon": 1, "sgd": 1 if optim.momentum else 0}[optim.name]
    return moment_count * (2 if optim.moments == "bf16" else 4)


def estimate_module_bytes(
    settings: Settings, trained_count: int, parameter_count: int
) -> tuple[int, int]:
    """Return the bytes of all sharded state and of a checkpoint, from parameter counts alone.

    This serves modules whose structure the planner does not know.
    """
    checkpoint_bytes = 4 * parameter_count + _compute_moment_bytes(settings.optim) * trained_count
    return checkpoint_bytes + 4 * trained_count, checkpoint_bytes


class StateCostModel:
    """Estimates the training state of one rank under the layout in `settings`.

    A `cost` parameter is the total over the segments that the rank computes.
    """

    def __init__(
        self, settings: Settings, cluster: ClusterModel, framework: FrameworkProfile
    ) -> None:
        self.settings = settings
        self.cluster = cluster
        self.framework = framework
        self.parallel = parallel = settings.parallel
        self.element_bytes = get_element_bytes(settings)
        self.moment_bytes = _compute_moment_bytes(settings.optim)
        self.expert_shard_count = compute_expert_shard_count(parallel)
        self.micro_batch_count, _ = compute_micro_batch_shape(settings)
        self.shards_weights = parallel.zero == 3
        self.reduces_every_micro_batch = parallel.zero >= 2 and parallel.pp == 1
        self.reduction_count = self.micro_batch_count if self.reduces_every_micro_batch else 1

    def is_offloaded(self, target: str) -> bool:
        return is_offload_effective(target, self.cluster.device_type)

    def _count_owned_parameters(self, cost: Cost) -> tuple[float, float]:
        """Return the trained and the frozen parameters whose master copy the rank holds."""
        dense_shards, expert_shards = self.parallel.shard, self.expert_shard_count
        total = cost.dense_parameters / dense_shards + cost.expert_parameters / expert_shards
        trained = cost.trained_dense_parameters / dense_shards
        trained += cost.trained_expert_parameters / expert_shards
        return trained, total - trained

    def _estimate_optimizer_bytes(self, cost: Cost) -> float:
        parameter_count, _ = self._count_owned_parameters(cost)
        if self.settings.optim.name == "muon":  # Embeddings also have AdamW's second moment.
            embeddings = min(cost.embedding_parameters, cost.trained_dense_parameters)
            parameter_count += embeddings / self.parallel.shard
        return parameter_count * self.moment_bytes

    def estimate_checkpoint_bytes(self, cost: Cost) -> float:
        trained, frozen = self._count_owned_parameters(cost)
        return 4 * trained + self.element_bytes * frozen + self._estimate_optimizer_bytes(cost)

    def estimate_memory(self, partition: RankPartition) -> dict[str, float]:
        """Return bytes by part. "host" is in host memory or on disk, and the rest on the device."""
        parallel, cost = self.parallel, partition.total
        element_bytes, gradient_bytes = self.element_bytes, self.framework.gradient_bytes
        trained, frozen = self._count_owned_parameters(cost)

        memory = dict.fromkeys(("weights", "gradients", "optimizer", "buffers", "host"), 0.0)
        sharded = {
            "weights": 4 * trained,
            "gradients": 0.0,
            "optimizer": self._estimate_optimizer_bytes(cost),
        }
        if self.shards_weights:
            memory["weights"] = self.framework.shard_bytes * trained
        else:
            memory["weights"] = element_bytes * cost.parameters
        if self.shards_weights or self.framework.uses_fsdp:
            sharded["weights"] += element_bytes * frozen
        if self.reduces_every_micro_batch:
            sharded["gradients"] = gradient_bytes * trained
        else:
            memory["gradients"] = gradient_bytes * cost.trained_parameters

        if self.is_offloaded(self.settings.train.offload):
            memory["host"] = sum(sharded.values())
            if not self.reduces_every_micro_batch:
                memory["host"] += gradient_bytes * trained
            if parallel.shard < compute_dp_degree(parallel) * parallel.cp:
                # FSDP2 keeps the gradient shards on the device for the all-reduce over replicas.
                memory["gradients"] += sharded["gradients"]
        else:
            for part, byte_count in sharded.items():
                memory[part] += byte_count

        memory["buffers"] = self._estimate_buffer_bytes(partition)
        memory["buffers"] += min(memory["host"], _STAGING_BYTES)
        return memory

    def _estimate_buffer_bytes(self, partition: RankPartition) -> float:
        """Return the bytes of gathered weights and of communication buffers."""
        parallel, cost = self.parallel, partition.total
        element_bytes, gradient_bytes = self.element_bytes, self.framework.gradient_bytes
        largest_unit = max(partition.max_block_parameters, partition.max_embedding_parameters)
        byte_count = 0.0
        if self.shards_weights and parallel.pp > 1:
            # PyTorch's schedules keep up to three stages gathered.
            gathered = min(parallel.virtual_stages, 3) * partition.max_stage_parameters
            byte_count = element_bytes * min(cost.parameters, gathered)
        elif self.shards_weights:
            # These are the unit in use, the prefetched unit, and the flat buffer that receives it.
            byte_count = element_bytes * (largest_unit + 2 * partition.max_block_parameters)
        if self.reduces_every_micro_batch:
            # These are a unit's unsharded gradient, and the flat copy that is being reduced.
            unit_bytes = 2 * gradient_bytes * largest_unit
            byte_count += unit_bytes * cost.trained_parameters / cost.parameters
        if self.settings.train.cuda_graphs == "on":
            # These are the graph's static copies, and the flat buffers.
            weight_bytes = element_bytes * cost.parameters
            byte_count += weight_bytes + 2 * gradient_bytes * cost.trained_parameters
        return byte_count

    def estimate_sequential_memory(
        self, partition: RankPartition, activation_bytes: float, has_tied_embeddings: bool
    ) -> dict[str, float]:
        """Return the parts of the memory that differ on a CPU rank.

        A CPU runs nothing asynchronously, so the buffers of the head and of a block never coexist.
        """
        cost = partition.total
        has_one_micro_batch = self.micro_batch_count == 1
        # Bytes per parameter: of gathered weights, of an unsharded gradient that is reduced
        # immediately through a flat copy, and of weights that backward frees.
        gathered = self.element_bytes if self.shards_weights else 0
        gradient = 0.0
        if has_one_micro_batch or self.parallel.zero >= 2:
            gradient = 4 * cost.trained_parameters / cost.parameters
        freed = self.element_bytes - gathered if has_one_micro_batch else 0

        embedding_bytes = (gradient + gathered) * partition.max_embedding_parameters
        block_peak = partition.block_scratch_bytes
        block_peak += (2 * gradient + gathered - freed) * partition.max_block_parameters
        if has_tied_embeddings:
            block_peak += embedding_bytes
        flat_gradient_bytes = gradient * partition.max_embedding_parameters
        head_peak = embedding_bytes + max(partition.head_scratch_bytes, flat_gradient_bytes)
        memory = {"buffers": max(block_peak, head_peak)}
        if has_one_micro_batch:
            # Gradient shards are allocated while activations and gathered weights are freed.
            trained, _ = self._count_owned_parameters(cost)
            memory["gradients"] = max(0, 4 * trained - activation_bytes - freed * cost.parameters)
        return memory

    def estimate_transfers(self, cost: Cost) -> float:
        """Return the seconds that the gathers and reductions add to a step."""
        parallel, cluster = self.parallel, self.cluster
        overlapped_transfers = self.framework.overlapped_transfers
        unit_count = max(cost.unit_count, 1)
        gather, reduce_scatter, all_reduce = self._estimate_collectives(cost)
        # The fraction of the weights that backward gathers again.
        regathered = 1 - cost.embedding_parameters / cost.parameters if self.shards_weights else 0
        gather_count = self.micro_batch_count * (1 + regathered) if self.shards_weights else 1
        seconds = self._estimate_copies(cost, gather_count)

        def estimate_exposed(transfer_seconds: float, compute_seconds: float) -> float:
            """The first unit's gather, or the last unit's reduction, cannot overlap compute."""
            if "dp" not in overlapped_transfers:
                compute_seconds = 0
            overlappable = transfer_seconds * (1 - 1 / unit_count)
            exposed = cluster.estimate_exposed_transfer(overlappable, compute_seconds)
            return transfer_seconds / unit_count + exposed

        compute_seconds = cost.seconds
        forward = compute_seconds * cost.forward_seconds / max(compute_seconds, 1e-12)
        backward = compute_seconds - forward
        # The transfers that repeat for each further micro-batch.
        repeated_gather = gather if self.shards_weights else 0
        repeated_reduce = reduce_scatter if self.reduction_count > 1 else 0
        repeated = estimate_exposed(repeated_gather, forward)
        repeated += estimate_exposed(gather * regathered + repeated_reduce, backward)
        seconds += (self.micro_batch_count - 1) * repeated
        # The transfers of the first forward and of the last backward.
        final_transfers = gather * regathered + reduce_scatter + all_reduce
        if parallel.pp > 1 and "dp-pp" not in overlapped_transfers:
            # A pipeline reduces only after its last backward.
            return seconds + estimate_exposed(gather, forward) + final_transfers
        overlapping_micro_batches = parallel.pp if parallel.virtual_stages > 1 else 1
        seconds += estimate_exposed(gather, forward * overlapping_micro_batches)
        return seconds + estimate_exposed(final_transfers, backward * overlapping_micro_batches)

    def _estimate_collectives(self, cost: Cost) -> tuple[float, float, float]:
        """Return the seconds of one all-gather, reduce-scatter and all-reduce of every unit."""
        parallel, network = self.parallel, self.cluster.network
        unit_count = max(cost.unit_count, 1)
        gather = reduce_scatter = all_reduce = 0.0
        for parameter_count, trained_count, stride, shard_count in (
            (cost.dense_parameters, cost.trained_dense_parameters, parallel.tp, parallel.shard),
            (
                cost.expert_parameters,
                cost.trained_expert_parameters,
                parallel.ep,
                self.expert_shard_count,
            ),
        ):
            if not parameter_count:
                continue
            replica_count = parallel.ranks // (parallel.pp * stride * shard_count)
            shards = network.locate_group(parallel, shard_count, stride)
            replicas = network.locate_group(parallel, replica_count, stride * shard_count)
            weight_bytes = self.element_bytes * parameter_count / unit_count
            gradient_bytes = self.framework.gradient_bytes * trained_count / unit_count
            shard_bytes = gradient_bytes / shard_count
            gather += unit_count * network.estimate_all_gather(shards, weight_bytes)
            reduce_scatter += unit_count * network.estimate_all_gather(shards, gradient_bytes)
            all_reduce += unit_count * 2 * network.estimate_all_gather(replicas, shard_bytes)
        if self.cluster.device_type == "cpu":
            all_reduce *= _GLOO_ALL_REDUCE_FACTOR
        return gather, reduce_scatter, all_reduce

    def _estimate_copies(self, cost: Cost, gather_count: float) -> float:
        """Return the seconds of the local work around a step's collectives."""
        cluster = self.cluster
        seconds = 0.0
        if self.framework.uses_fsdp:  # It casts, and copies to and from its flat buffers.
            trained, frozen = self._count_owned_parameters(cost)
            copied_bytes = gather_count * ((4 + self.element_bytes) * (trained + frozen))
            if self.parallel.shard > 1:
                copied_bytes += gather_count * 2 * self.element_bytes * cost.parameters
            copied_bytes += self.reduction_count * 8 * cost.trained_parameters
            copied_bytes += (self.reduction_count - 1) * 12 * trained
            seconds = copied_bytes / cluster.memory_bandwidth
        if cluster.device_type == "cpu":
            if self.shards_weights:  # The heap returns freed pages, and faults them in again.
                mapped_bytes = self.micro_batch_count * cost.mapped_bytes
                seconds += mapped_bytes * _PAGE_FAULT_FACTOR / cluster.memory_bandwidth
            hook_count = (gather_count + self.reduction_count) * max(cost.unit_count, 1)
            seconds += hook_count * _FSDP_HOOK_OPERATOR_COUNT * cluster.launch_seconds
        return seconds

    def estimate_update(self, cost: Cost) -> dict[str, float]:
        """Return the seconds of the optimizer step, and of moving offloaded state."""
        cluster, parallel = self.cluster, self.parallel
        trained, frozen = self._count_owned_parameters(cost)
        # The gradient norm reads the gradient. The update reads it again, and reads and writes
        # the weights and moments. A CPU writes back what it has just read at almost no cost.
        if cluster.device_type == "cpu":
            bytes_per_parameter = 12 + self.moment_bytes
        else:
            bytes_per_parameter = 16 + 2 * self.moment_bytes
        seconds = trained * bytes_per_parameter / cluster.memory_bandwidth
        seconds += 10 * cost.unit_count * cluster.launch_seconds
        if self.settings.optim.name == "muon":
            stage_ranks = parallel.ranks // parallel.pp
            matrix_count = max(7 * cost.unit_count, 1)
            seconds += cost.muon_flops / cluster.matmul_flops / min(stage_ranks, matrix_count)
            group = cluster.network.locate_group(parallel, stage_ranks)
            seconds += 2 * cluster.network.estimate_all_to_all(group, self.element_bytes * trained)

        gather_count = 2 * self.micro_batch_count if self.shards_weights else 1
        moved_bytes = trained * (16 + 2 * self.moment_bytes + 8 * self.reduction_count)
        moved_bytes += (4 * trained + self.element_bytes * frozen) * gather_count
        offload_seconds = self.estimate_offload(self.settings.train.offload, moved_bytes)
        return {"optimizer": seconds, "offload": offload_seconds}

    def estimate_offload(self, target: str, byte_count: float) -> float:
        """Return the seconds to move `byte_count` between the device and the offload `target`."""
        seconds: float = 0
        if target != "none" and self.cluster.device_type == "cuda":
            seconds = byte_count / self.cluster.host_link_bandwidth
        if target == "disk":
            seconds = max(seconds, byte_count / self.cluster.disk_bandwidth)
        return seconds
