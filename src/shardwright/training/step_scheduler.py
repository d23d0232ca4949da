"""Step schedulers decide which steps and samples a rank runs, and when all ranks synchronize."""

import abc
from typing import TYPE_CHECKING

from shardwright.checkpoint.state import TrainingState
from shardwright.training import restore
from shardwright.training.callbacks.base import TrainerState

if TYPE_CHECKING:
    from shardwright.training.trainer import Trainer


class StepScheduler(abc.ABC):
    """Drives a `Trainer` through its public methods. All ranks call each method together."""

    supports_rollback: bool  # if false, a failed check restarts the job instead

    @abc.abstractmethod
    def initialize_state(self, state: TrainerState, found: restore.FoundState) -> TrainingState:
        """Create the scheduler's tensors, load them from `found`, and return all tensors to save.

        The engine's weights and the optimizer's state have already been loaded.
        """

    @abc.abstractmethod
    def run_steps(self, trainer: "Trainer") -> None:
        """Run steps until `trainer.has_ended`."""


class SynchronousScheduler(StepScheduler):
    """All ranks run every step together (`parallel.sync = step`)."""

    supports_rollback = True

    def initialize_state(self, state: TrainerState, found: restore.FoundState) -> TrainingState:
        return restore.collect_state(state.engine, state.optimizer)

    def run_steps(self, trainer: "Trainer") -> None:
        while not trainer.has_ended:
            trainer.run_step(trainer.fetch_batches())
