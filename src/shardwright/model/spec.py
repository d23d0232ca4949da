"""The contract between a model and the engine that shards and trains it.

A `ModelSpec` describes a model's parameters as plain data and builds its pipeline stages on the
meta device. `parallel` reads nothing else about a model.
"""

import enum
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, Protocol

from torch import Tensor, nn

from shardwright.architectures.model_config import ModelConfig
from shardwright.layout.partition import compute_shard_range
from shardwright.layout.stages import Stage
from shardwright.model.parallel_hooks import ParallelHooks

# The loss of a micro-batch, from the last stage's output and the micro-batch.
LossFunction = Callable[[Any, Any], Tensor]
# Waits for the device and returns a step's additional metrics.
MetricsFunction = Callable[[], dict[str, Any]]


class Capability(enum.Enum):
    """A property that a model declares in its `ModelDescription`."""

    # The planner and the FLOP count describe the model.
    COST_MODEL = enum.auto()
    # Every micro-batch calls the same blocks and uses every trained parameter.
    STATIC_GRAPH = enum.auto()
    # The model computes with 16-bit weights. Without this, it gets fp32 weights, for autocast.
    LOW_PRECISION_WEIGHTS = enum.auto()


@dataclass(frozen=True)
class Partition:
    """How tensor parallelism (`tp`) or expert parallelism (`ep`) divides a parameter."""

    group: Literal["tp", "ep"]
    axis: int
    granularity: int = 1  # elements that stay together, such as an attention head
    alignments: tuple[int, ...] = (1,)  # preferred multiples of `granularity`, largest first

    def compute_range(self, size: int, shard_count: int, shard_index: int) -> range:
        """Return the indices along `axis`, of `size`, that rank `shard_index` holds."""
        unit_count = size // self.granularity
        units = compute_shard_range(unit_count, shard_count, shard_index, self.alignments)
        return range(units.start * self.granularity, units.stop * self.granularity)


@dataclass(frozen=True)
class ParameterSpec:
    """A parameter, or a buffer that checkpoints hold."""

    shape: tuple[int, ...]  # of the whole tensor; a scalar has (1,)
    is_trained: bool
    is_buffer: bool = False
    # `table` for an embedding or a head, `hidden` for a matrix that Muon updates.
    role: Literal["table", "hidden", ""] = ""
    partition: Partition | None = None  # without one, each tp rank has a partial gradient
    expert_count: int = 0  # how many experts' matrices it stacks by rows
    is_tied: bool = False  # whether both the first and the last stage use it
    has_master_copy: bool = True  # without one, it is stored in the compute dtype


@dataclass(frozen=True)
class ModelDescription:
    """What the engine knows about a whole model. It has no tensors."""

    config: ModelConfig
    parameters: dict[str, ParameterSpec]
    stages: list[Stage]
    capabilities: frozenset[Capability]


class ShardingUnit(NamedTuple):
    """A module whose parameters are gathered and reduced together."""

    module: nn.Module
    has_experts: bool = False
    is_read_in_backward: bool = True


@dataclass
class ModelStage:
    """One pipeline stage.

    `root(x, batch)` takes the previous stage's output, or None in the first stage. It returns
    [tokens, hidden size], or in the last stage the loss.
    """

    stage: Stage
    root: nn.Module
    model: nn.Module  # `root` or a child, whose parameter names are those of the description
    blocks: list[nn.Module]  # the repeated modules, in the order of forward
    units: list[ShardingUnit]  # inner ones first; `root` has the remaining parameters
    tied_head: nn.Module | None = None
    # By name, the handles of the weights whose local gradient covers a whole micro-batch.
    whole_batch_weights: dict[str, int] = field(default_factory=dict)


class ParameterShard(Protocol):
    """The slice of a parameter that a rank holds."""

    @property
    def name(self) -> str: ...
    @property
    def offset(self) -> tuple[int, ...]: ...
    @property
    def local(self) -> Tensor: ...
    def get_slice(self, whole: Tensor) -> Tensor: ...


class ModelSpec(Protocol):
    """Builds and initializes one model. An instance serves one engine."""

    description: ModelDescription

    def build_stage(
        self, stage: Stage, hooks: ParallelHooks, compute_loss: LossFunction
    ) -> ModelStage:
        """Return `stage` with whole parameters on the meta device."""

    def apply_transforms(self, stage: ModelStage) -> None:
        """Apply compilation, recompute and FP8, once `stage`'s parameters are partitioned."""

    def initialize_shards(self, shards: Sequence[ParameterShard]) -> None:
        """Write the initial values, which must not depend on the layout. All ranks call it."""

    def discard_statistics(self) -> None:
        """Drop what forward has accumulated in this step, as its micro-batches will run again."""

    def finish_step(self, skip: Tensor, sum_over_ranks: Callable[[Tensor], Any]) -> MetricsFunction:
        """Update the state that has no gradient, unless `skip`. `sum_over_ranks` is in place."""
