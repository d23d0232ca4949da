"""The callback interface, and the state that the trainer shares with its callbacks."""

import contextlib
import dataclasses
from typing import Any, NamedTuple

from shardwright.checkpoint.manifest import Progress
from shardwright.checkpoint.run_directory import RunDirectory
from shardwright.job.preparation import Job
from shardwright.observe.console import format_rank_name
from shardwright.optim.optimizer import Optimizer
from shardwright.parallel.world import World
from shardwright.runtime.control_channel import ControlChannel
from shardwright.settings.batch_schedule import BatchSchedule
from shardwright.settings.schema import Settings
from shardwright.training.engine import StepResult, TrainingEngine

Metrics = dict[str, Any]  # one line of metrics.jsonl


class Rollback(NamedTuple):
    """A request to restore the newest snapshot or checkpoint that is not later than `step`."""

    step: int
    cause: str  # a clause for the log and for error messages
    skipped_samples: tuple[int, int] | None = None  # the first position and the sample count


@dataclasses.dataclass
class TrainerState:
    """The state of one rank's trainer. The same object is used before and after a rollback."""

    world: World
    job: Job
    channel: ControlChannel
    settings: Settings  # of the whole job; `engine.settings` are those of one local SGD replica
    engine: TrainingEngine
    optimizer: Optimizer
    run_directory: RunDirectory
    batch_schedule: BatchSchedule
    progress: Progress = dataclasses.field(default_factory=Progress)
    # The flags of `Callback.collect_flags` after the last step, each true if it was on any rank.
    flags: dict[str, bool] = dataclasses.field(default_factory=dict)
    loss: float | None = None
    valid_loss: float | None = None
    nonfinite_step_count: int = 0  # consecutive, without fp16 overflows
    replays_step: bool = False  # whether the current step runs its first micro-batch twice
    is_final_step: bool = False  # whether this job ends after the current step
    defers_saves: bool = False  # whether saves wait for `Trainer.save_deferred`

    @property
    def replica_world(self) -> World:
        """The ranks that run each step together: all ranks, or one replica's under local SGD."""
        return dataclasses.replace(self.world, control_group=self.engine.mesh.all_ranks)

    @property
    def rank_name(self) -> str:
        return format_rank_name(self.world.rank, self.world.ranks_per_host < self.world.size)


class Callback(contextlib.AbstractContextManager):
    """Work that the trainer runs around its steps. Every hook does nothing by default.

    Lifetime: each rank creates its callbacks, in the same order, once the weights are loaded, and
    enters them as context managers. A rollback exits them and creates new ones, so a value that
    must outlast it belongs in `TrainerState`, and one that must outlast a restart in `Progress`.

    Order: the hooks of a step run in the order in which they are defined here, and each hook runs
    on the callbacks in their order of creation. The first `Rollback` that is returned cancels all
    remaining hooks of the step except `write_metrics`. All ranks must return the same one.

    Collectives: each hook states which ranks call it together. Under local SGD, replicas run their
    steps independently, and `add_metrics` and `handle_step_end` run only when all synchronize.
    """

    def __init__(self, state: TrainerState) -> None:
        self.state = state

    def __exit__(self, *exception_info: Any) -> None:
        """Release resources. After an exception, other ranks may be gone: use no collective."""

    def handle_run_start(self) -> None:
        """Called by all ranks once all callbacks exist, at the start and after each rollback."""

    def handle_step_start(self, step: int) -> None:
        """Called by the ranks of `state.replica_world` before `step`, outside its timing."""

    def collect_flags(self) -> dict[str, bool]:
        """Return this rank's flags, with the same names in the same order on every call.

        They are OR-reduced with the step's statistics into `state.flags`, at no extra collective.
        It is called while the device is busy, and must neither block nor communicate.
        """
        return {}

    def check_step(self, result: StepResult) -> Rollback | None:
        """Check the step that led to `state.progress`. Called by `state.replica_world`."""
        return None

    def add_metrics(self, metrics: Metrics) -> None:
        """Add entries to the metrics of a step that passed its checks. Called by all ranks."""

    def write_metrics(self, metrics: Metrics) -> None:
        """Receive a step's final metrics. Under local SGD, only rank 0 calls it, and later."""

    def handle_step_end(self) -> Rollback | None:
        """Called by all ranks at the same step, with `state.flags` and `is_final_step` set."""
        return None
