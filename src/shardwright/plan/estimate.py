"""Estimates of the step time and peak memory of a layout."""

import collections
from dataclasses import dataclass
from typing import NamedTuple

from shardwright.architectures.model_config import ModelConfig
from shardwright.layout.matrices import describe_embedding, list_block_matrices
from shardwright.layout.rules import (
    DEGREES,
    RESIDENT_ACTIVATION_BYTES,
    V_SCHEDULES,
    compute_dp_degree,
    compute_micro_batch_shape,
    count_recomputed_layers,
    get_element_bytes,
)
from shardwright.layout.stages import Stage, split_into_stages
from shardwright.plan import schedule
from shardwright.plan.block_cost import (
    TIME_PARTS,
    Cost,
    MicroBatchCostModel,
    compute_embedding_weight_cost,
    sum_costs,
)
from shardwright.plan.framework_profile import SHARDWRIGHT_PROFILE, FrameworkProfile
from shardwright.plan.machines import GIB, ClusterModel
from shardwright.plan.state_memory import RankPartition, StateCostModel
from shardwright.settings.schema import ParallelSettings, Settings

# The memory of a process before it has a model. On a GPU, the allocator does not count it.
IDLE_BYTES = {"cpu": 0.33 * GIB, "cuda": 2 * GIB}
# The remainder is a margin for fragmentation and for estimation error.
USABLE_MEMORY_FRACTION = {"cpu": 0.7, "cuda": 0.94}
# Fragmentation of a CPU rank's heap is a constant plus a fraction of its tensors. A heap that keeps
# freed memory adds a fraction of the weights, whose copies are reallocated in each step, and a
# further fraction if the weights are not sharded.
_HEAP_BASE_BYTES = 31 << 20
_FRAGMENTATION_FRACTION = 0.08
_WEIGHT_COPY_FRACTION = 0.47
_UNSHARDED_COPY_FRACTION = 1.25
_ACTIVATION_REUSE_FRACTION = 0.75  # of freed activation memory, which gradients reuse
_COMPILER_BYTES = 70 << 20  # the memory that compilation leaves allocated in a CPU rank
_JITTER_FRACTION = 0.01  # of the busy time, for each process group that waits for its slowest rank
_MAX_PINNED_FRACTION = 0.85  # of a host's memory, which offload may use
# At best, a schedule divides the bubble of `pp - 1` micro-batches by this factor.
_BUBBLE_DIVISORS = {"dualpipe": 3, "zero-bubble": 6}

# "embedding", "head", or a representative layer's index and whether it recomputes.
_SegmentKind = str | tuple[int, bool]
_SegmentCounts = tuple[tuple[_SegmentKind, int], ...]


@dataclass(frozen=True)
class Estimate:
    """The predicted time and memory of the layout in `settings`."""

    settings: Settings
    seconds: dict[str, float]  # of a step, by part
    memory: dict[str, float]  # bytes of the rank with the highest peak, by part
    excess_bytes: float  # over the capacity of the device or of the host, whichever is greater

    @property
    def fits(self) -> bool:
        return self.excess_bytes <= 0

    @property
    def step_seconds(self) -> float:
        return sum(self.seconds.values())

    @property
    def peak_memory(self) -> int:
        return int(_sum_device_bytes(self.memory))


class _StageContents(NamedTuple):
    layer_count: int
    segments: _SegmentCounts


class _PipelineRank(NamedTuple):
    """Represents all pipeline ranks whose stages have the same contents."""

    rank: int  # the lowest of those ranks
    layer_counts: tuple[int, ...]  # by stage
    stage_costs: list[Cost]
    partition: RankPartition


class Estimator:
    """Estimates layouts of one model, batch and precision, and caches what they have in common.

    The `settings` that its methods take must differ from `base_settings` only in layout keys.
    """

    def __init__(
        self,
        config: ModelConfig,
        base_settings: Settings,
        cluster: ClusterModel,
        framework: FrameworkProfile = SHARDWRIGHT_PROFILE,
    ) -> None:
        self.config = config
        self.base_settings = base_settings
        self.cluster = cluster
        self.framework = framework
        self.evaluation_count = 0.0  # layouts estimated, plus simulations at their relative cost
        self._representative_layers = _find_representative_layers(config, base_settings)
        whole_model = Stage(0, 0, range(config.layer_count), is_first=True, is_last=True)
        self._model_segments = self._count_segments(whole_model)
        self._segment_cache: dict[object, dict[_SegmentKind, Cost]] = {}
        self._stage_cache: dict[object, list[tuple[int, _StageContents]]] = {}
        self._rank_cache: dict[object, tuple[list[Cost], list[_PipelineRank]]] = {}
        self._bubble_cache: dict[object, float] = {}  # in micro-batches, as last simulated

    @property
    def capacity_bytes(self) -> float:
        """The highest peak memory that counts as fitting."""
        device_type = self.cluster.device_type
        idle_bytes = IDLE_BYTES[device_type]
        usable = USABLE_MEMORY_FRACTION[device_type] * (self.cluster.memory_bytes - idle_bytes)
        # A CPU rank's peak includes its idle memory.
        return usable + idle_bytes if device_type == "cpu" else usable

    def estimate_layout(self, settings: Settings, simulated: bool = True) -> Estimate:
        """Return the estimate for `settings`, in which every layout key must be resolved.

        Unless `simulated`, the pipeline bubble is that of a similar layout, or a lower bound.
        """
        self.evaluation_count += 1
        state = StateCostModel(settings, self.cluster, self.framework)
        _, ranks = self._estimate_stages(settings)
        seconds = self._estimate_step(settings, state, ranks, simulated)

        memory_by_rank = [self._estimate_rank_memory(settings, state, rank) for rank in ranks]
        memory = max(memory_by_rank, key=_sum_device_bytes)
        memory["host"] = max(rank_memory["host"] for rank_memory in memory_by_rank)
        excess_bytes = _sum_device_bytes(memory) - self.capacity_bytes
        train = settings.train
        if "cpu" in (train.offload, train.offload_activations) and train.offload != "disk":
            host_capacity = _MAX_PINNED_FRACTION * self.cluster.host_memory_bytes
            excess_bytes = max(excess_bytes, memory["host"] - host_capacity)
        return Estimate(settings, seconds, memory, excess_bytes)

    def compute_lower_bound(self, settings: Settings) -> float:
        """Return a lower bound on the step's seconds under any schedule and any sharding."""
        costs = self._estimate_segments(settings)
        model_seconds = sum(count * costs[kind].seconds for kind, count in self._model_segments)
        micro_batch_count, _ = compute_micro_batch_shape(settings)
        rank_seconds = micro_batch_count * model_seconds / settings.parallel.pp
        return rank_seconds * (1 + _compute_jitter_fraction(settings.parallel))

    def estimate_checkpoint_bytes(self, settings: Settings) -> float:
        unsplit = settings.replace({f"parallel.{name}": 1 for name in ("shard", *DEGREES)})
        _, ranks = self._estimate_stages(unsplit)
        state = StateCostModel(unsplit, self.cluster, self.framework)
        return state.estimate_checkpoint_bytes(ranks[0].partition.total)

    def _build_micro_batch_key(self, settings: Settings) -> tuple[object, ...]:
        """Return the layout values on which the cost of a segment depends."""
        parallel = settings.parallel
        ep_group = self.cluster.network.locate_group(parallel, parallel.ep)
        _, row_count = compute_micro_batch_shape(settings)
        recompute = settings.train.recompute
        return parallel.tp, parallel.cp, parallel.cp_method, ep_group, row_count, recompute

    def _estimate_segments(self, settings: Settings) -> dict[_SegmentKind, Cost]:
        """Return the cost of one micro-batch in each kind of segment."""
        key = self._build_micro_batch_key(settings)
        if key not in self._segment_cache:
            model = MicroBatchCostModel(self.config, settings, self.cluster, self.framework)
            costs: dict[_SegmentKind, Cost] = {
                "embedding": model.estimate_embedding(),
                "head": model.estimate_head(),
            }
            for layer in set(self._representative_layers):
                costs[layer, True] = model.estimate_block(layer, settings.train.recompute)
                if settings.train.recompute_share != 1:
                    costs[layer, False] = model.estimate_block(layer, "none")
            self._segment_cache[key] = costs
        return self._segment_cache[key]

    def _describe_stages(self, settings: Settings) -> list[tuple[int, _StageContents]]:
        """Return the pipeline rank and the contents of each stage."""
        parallel = settings.parallel
        key = parallel.pp, parallel.schedule, parallel.virtual_stages
        if key not in self._stage_cache:
            stages = split_into_stages(self.config, settings, self.framework.splits_by_layer_count)
            self._stage_cache[key] = [
                (stage.rank, _StageContents(len(stage.layers), self._count_segments(stage)))
                for stage in stages
            ]
        return self._stage_cache[key]

    def _count_segments(self, stage: Stage) -> _SegmentCounts:
        recomputed = stage.layers[: count_recomputed_layers(self.base_settings, len(stage.layers))]
        counts = collections.Counter[_SegmentKind](
            (self._representative_layers[layer], layer in recomputed) for layer in stage.layers
        )
        if stage.is_first:
            counts["embedding"] = 1
        if stage.is_last:
            counts["head"] = 1
        return tuple(counts.items())

    def _estimate_stages(self, settings: Settings) -> tuple[list[Cost], list[_PipelineRank]]:
        """Return the cost of each stage, and the pipeline ranks whose contents are distinct."""
        parallel = settings.parallel
        micro_batch_key = self._build_micro_batch_key(settings)
        key = micro_batch_key, parallel.pp, parallel.schedule, parallel.virtual_stages
        if key in self._rank_cache:
            return self._rank_cache[key]
        segment_costs = self._estimate_segments(settings)
        stages = self._describe_stages(settings)
        cost_by_contents = {
            contents: sum_costs((count, segment_costs[kind]) for kind, count in contents.segments)
            for contents in {contents for _, contents in stages}
        }
        stages_by_rank = collections.defaultdict(list)
        for rank, contents in stages:
            stages_by_rank[rank].append(contents)
        # In reverse order, the lowest of the ranks with equal contents is written last.
        distinct_ranks = {
            tuple(rank_stages): rank for rank, rank_stages in reversed(stages_by_rank.items())
        }
        ranks = []
        for rank_stages, rank in distinct_ranks.items():
            stage_costs = [cost_by_contents[contents] for contents in rank_stages]
            segments = {
                kind: segment_costs[kind]
                for contents in rank_stages
                for kind, _ in contents.segments
            }
            partition = self._build_partition(settings, stage_costs, segments)
            layer_counts = tuple(contents.layer_count for contents in rank_stages)
            ranks.append(_PipelineRank(rank, layer_counts, stage_costs, partition))
        self._rank_cache[key] = [cost_by_contents[contents] for _, contents in stages], ranks
        return self._rank_cache[key]

    def _build_partition(
        self, settings: Settings, stage_costs: list[Cost], segments: dict[_SegmentKind, Cost]
    ) -> RankPartition:
        """Summarize one rank from the costs of its stages and of the kinds of its `segments`."""
        total = sum_costs((1, cost) for cost in stage_costs)
        if self.config.has_tied_embeddings and settings.parallel.pp == 1:
            head_matrix = describe_embedding(self.config, settings, head=True)
            total = sum_costs([(1, total), (-1, compute_embedding_weight_cost(head_matrix))])
        embedding = segments.get("embedding", Cost())
        head = segments.get("head", Cost())
        blocks = [cost for kind, cost in segments.items() if kind not in ("embedding", "head")]
        return RankPartition(
            total=total,
            max_block_parameters=max((block.parameters for block in blocks), default=0),
            max_embedding_parameters=max(embedding.parameters, head.parameters),
            max_stage_parameters=max(cost.parameters for cost in stage_costs),
            block_scratch_bytes=max((block.scratch_bytes for block in blocks), default=0),
            head_scratch_bytes=head.scratch_bytes,
        )

    def _compute_boundary_bytes(self, settings: Settings) -> float:
        """Return the bytes that one stage sends to the next for a micro-batch."""
        _, row_count = compute_micro_batch_shape(settings)
        element_count = row_count * settings.data.seq_len * self.config.hidden_size
        rank_count = settings.parallel.tp * settings.parallel.cp
        return element_count * get_element_bytes(settings) / rank_count

    def _estimate_step(
        self, settings: Settings, state: StateCostModel, ranks: list[_PipelineRank], simulated: bool
    ) -> dict[str, float]:
        """Return the seconds of a step by part."""
        parallel, micro_batch_count = settings.parallel, state.micro_batch_count
        slowest = max((rank.partition.total for rank in ranks), key=lambda cost: cost.seconds)
        seconds = {
            part: micro_batch_count * part_seconds
            for part, part_seconds in zip(TIME_PARTS, slowest, strict=False)
        }
        seconds["jitter"] = micro_batch_count * slowest.seconds * _compute_jitter_fraction(parallel)
        if parallel.pp > 1:
            seconds |= self._estimate_pipeline(settings, slowest.seconds, simulated)

        # The first stage finishes last, so the step waits for its reduction and its update.
        first = next(rank for rank in ranks if rank.rank == 0).partition.total
        seconds |= {"dp": 0, "copies": 0}
        is_replicated = compute_dp_degree(parallel) * parallel.cp > 1
        seconds["dp" if is_replicated else "copies"] = state.estimate_transfers(first)
        seconds |= state.estimate_update(first)
        has_separate_head = parallel.pp > 1 and parallel.schedule not in V_SCHEDULES
        if self.config.has_tied_embeddings and has_separate_head:
            # The first and last ranks exchange the gradient of the tied weights.
            head = self._estimate_segments(settings)["head"]
            gradient_bytes = self.framework.gradient_bytes * head.trained_dense_parameters
            shard_bytes = gradient_bytes / parallel.shard
            seconds["pp"] += self.cluster.network.estimate_send(parallel.ranks, shard_bytes)
        offload_seconds = state.estimate_offload(
            settings.train.offload_activations, 2 * micro_batch_count * first.activation_bytes
        )
        seconds["offload"] += self.cluster.estimate_exposed_transfer(
            offload_seconds, micro_batch_count * first.seconds
        )
        return seconds

    def _estimate_pipeline(
        self, settings: Settings, slowest_rank_seconds: float, simulated: bool
    ) -> dict[str, float]:
        """Return the seconds of the transfers between stages, and of the bubble.

        `slowest_rank_seconds` is the time of one micro-batch on the slowest rank.
        """
        parallel, cluster = settings.parallel, self.cluster
        micro_batch_count, _ = compute_micro_batch_shape(settings)
        stage_costs, ranks = self._estimate_stages(settings)
        send_seconds = cluster.network.estimate_send(
            parallel.tp * parallel.cp * parallel.pp, self._compute_boundary_bytes(settings)
        )
        # A rank with one stage blocks on each transfer. With several, it runs another meanwhile.
        overlapped_seconds = send_seconds if parallel.virtual_stages > 1 else 0
        wait_seconds = cluster.estimate_exposed_transfer(send_seconds, overlapped_seconds)
        wait_seconds += 4 * cluster.launch_seconds
        transfer_seconds = 2 * micro_batch_count * parallel.virtual_stages * wait_seconds
        busy_seconds = micro_batch_count * slowest_rank_seconds + transfer_seconds

        bubble_key = (
            parallel.schedule,
            parallel.pp,
            parallel.virtual_stages,
            micro_batch_count,
            settings.train.recompute == "full",
        )
        if simulated:
            end_seconds = schedule.simulate_pipeline(
                parallel.schedule,
                micro_batch_count,
                stage_ranks=[rank for rank, _ in self._describe_stages(settings)],
                action_seconds=[
                    _compute_action_seconds(cost, wait_seconds) for cost in stage_costs
                ],
                send_seconds=max(0, send_seconds - wait_seconds),
            )
            self._bubble_cache[bubble_key] = (end_seconds - busy_seconds) / slowest_rank_seconds
            # Simulating 50 micro-batches of one stage costs about as much as one estimate.
            count = schedule.limit_micro_batch_count("1f1b", parallel.pp, micro_batch_count)
            self.evaluation_count += len(stage_costs) * count / 50
        elif bubble_key in self._bubble_cache:
            end_seconds = busy_seconds + self._bubble_cache[bubble_key] * slowest_rank_seconds
        else:
            fastest_rank_seconds = min(rank.partition.total.seconds for rank in ranks)
            divisor = _BUBBLE_DIVISORS.get(parallel.schedule, parallel.virtual_stages)
            end_seconds = busy_seconds + (parallel.pp - 1) * fastest_rank_seconds / divisor
        return {"pp": transfer_seconds, "bubble": max(0, end_seconds - busy_seconds)}

    def _estimate_rank_memory(
        self, settings: Settings, state: StateCostModel, rank: _PipelineRank
    ) -> dict[str, float]:
        """Return the bytes by part at the peak of `rank`."""
        parallel, partition = settings.parallel, rank.partition
        micro_batch_count = state.micro_batch_count
        is_cpu = self.cluster.device_type == "cpu"
        memory = state.estimate_memory(partition)

        in_flight_counts = [1]
        if parallel.pp > 1:
            in_flight_counts = schedule.count_in_flight(
                parallel.schedule, parallel.pp, micro_batch_count, rank.rank, rank.layer_counts
            )
            if not self.framework.uses_fsdp:
                buffer_count = 2
            elif parallel.virtual_stages > 1:  # Every sent tensor is held until the step ends.
                buffer_count = 2 * parallel.virtual_stages * micro_batch_count
            else:
                buffer_count = sum(in_flight_counts) + 2
            memory["buffers"] += self._compute_boundary_bytes(settings) * buffer_count
        memory["buffers"] += max(partition.block_scratch_bytes, partition.head_scratch_bytes)

        activation_bytes = sum(
            count * cost.activation_bytes
            for count, cost in zip(in_flight_counts, rank.stage_costs, strict=True)
        )
        if state.is_offloaded(settings.train.offload_activations):
            block_bytes = activation_bytes / max(1, sum(in_flight_counts) * max(rank.layer_counts))
            resident_bytes = min(activation_bytes, RESIDENT_ACTIVATION_BYTES + block_bytes)
            memory["host"] = memory["host"] + activation_bytes - resident_bytes
            activation_bytes = resident_bytes
        memory["activations"] = activation_bytes

        if is_cpu and parallel.pp == 1 and not memory["host"]:
            memory |= state.estimate_sequential_memory(
                partition, activation_bytes, self.config.has_tied_embeddings
            )
        elif micro_batch_count == 1 and self.framework.uses_fsdp:
            # Gradients are allocated while activations are freed.
            reusable_bytes = min(activation_bytes, memory["gradients"])
            memory["gradients"] -= _ACTIVATION_REUSE_FRACTION * reusable_bytes
        if is_cpu:
            memory |= _estimate_cpu_overhead(settings, partition, _sum_device_bytes(memory))
        return memory


def _find_representative_layers(config: ModelConfig, settings: Settings) -> list[int]:
    """Return, for each layer, the index of the first layer that has the same cost."""
    selects_by_name = settings.model.freeze or settings.lora.targets
    first_layers: dict[object, int] = {}
    representatives = []
    for layer, window in enumerate(config.sliding_windows):
        if selects_by_name:
            weights: object = tuple(list_block_matrices(config, settings, layer))
        else:
            weights = config.get_layer_experts(layer)
        representatives.append(first_layers.setdefault((window, weights), layer))
    return representatives


def _sum_device_bytes(memory: dict[str, float]) -> float:
    return sum(memory.values()) - memory["host"]


def _estimate_cpu_overhead(
    settings: Settings, partition: RankPartition, tensor_bytes: float
) -> dict[str, float]:
    """Return the bytes of a CPU rank's idle process, and of the fragmentation of its heap."""
    process_bytes = IDLE_BYTES["cpu"]
    if settings.train.compile == "on":
        process_bytes += _COMPILER_BYTES
    heap_bytes = _HEAP_BASE_BYTES + _FRAGMENTATION_FRACTION * tensor_bytes
    keeps_freed_memory = settings.parallel.zero < 3 and settings.train.offload != "disk"
    if keeps_freed_memory:
        fraction = _WEIGHT_COPY_FRACTION
        if settings.parallel.zero == 0:
            fraction += _UNSHARDED_COPY_FRACTION
        heap_bytes += fraction * partition.total.parameters * get_element_bytes(settings)
    return {"process": process_bytes, "heap": heap_bytes}


def _compute_jitter_fraction(parallel: ParallelSettings) -> float:
    degrees = parallel.tp, parallel.cp, parallel.pp, parallel.ep
    return _JITTER_FRACTION * sum(degree > 1 for degree in degrees)


def _compute_action_seconds(cost: Cost, wait_seconds: float) -> tuple[float, float, float, float]:
    """Return a stage's seconds for each kind of action, indexed by the kinds in `schedule`."""
    forward = cost.forward_seconds + wait_seconds
    backward = cost.seconds - cost.forward_seconds + wait_seconds
    return forward, backward, backward - cost.weight_gradient_seconds, cost.weight_gradient_seconds
