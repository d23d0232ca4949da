"""Training any `nn.Module`: `fit` runs the loop, and `start` lets the caller write it."""

import contextlib
import gc
import os
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

from shardwright.errors import InputError
from shardwright.job.results import TrainResult
from shardwright.launch.endpoint import has_external_launcher
from shardwright.launch.launcher import (
    apply_saved_settings,
    lock_run_directory,
    read_settings,
    run_job,
    translate_os_errors,
)
from shardwright.settings.load import SettingsSource
from shardwright.settings.schema import Settings

if TYPE_CHECKING:
    from torch import Tensor, nn

    from shardwright.job.custom_task import CustomTask
    from shardwright.job.preparation import Job
    from shardwright.objectives.custom.objective import CustomBatch
    from shardwright.training.module_mirror import ModuleMirror
    from shardwright.training.trainer import Trainer

UserLossFunction = Callable[[Any, Any], tuple[Any, Any]]
CollateFunction = Callable[[list[Any]], Any]


def fit(
    model: "nn.Module | Callable[[], nn.Module]",
    dataset: Any,
    loss: UserLossFunction,
    settings: SettingsSource = None,
    /,
    *,
    valid: Any = None,
    collate: CollateFunction | None = None,
    workers: int = 0,
    **sections: Mapping[str, Any],
) -> TrainResult:
    """Train any module with data parallelism, on every GPU or on the CPU's cores.

    Only a run whose `run.dir` is set explicitly is resumed.

    Args:
        model: A module, which has the trained weights when the call returns. Alternatively, a
            function that builds one on each rank; use `load` to get the weights afterwards.
        dataset: A map-style dataset: an object with a length and indexing, such as a list.
        loss: A function `loss(model, batch)` that returns the sum of the loss over the batch,
            and the count of its terms. A step's loss is the total sum divided by the total count.
        settings: The path of a TOML file, a `Settings`, or a mapping, as for `train`.
        valid: A map-style dataset for validation.
        collate: A function that makes a batch from a list of samples. The default is PyTorch's
            `default_collate`.
        workers: The number of data loader processes on each rank.
        **sections: Settings by section, which override `settings`.

    Returns:
        The state of the run when this job ended.

    Raises:
        InputError: If the settings, the model or a dataset are invalid, a setting applies only to
            language models, or the run in `run.dir` has another model, dataset or loss function.
        RunError: If the job failed after it started, and restarts did not recover it.

    Examples:
        >>> def compute_loss(model, batch):
        ...     inputs, targets = batch
        ...     return (model(inputs) - targets).square().sum(), len(inputs)
        >>> fit(model, dataset, compute_loss, train={"epochs": 3}, optim={"lr": 1e-3})
    """
    from torch import nn

    from shardwright.job.custom_task import CustomTask
    from shardwright.model.module_copy import copy_module
    from shardwright.objectives.custom.parameter_hooks import collect_parameter_hooks

    requested = _read_custom_settings(model, settings, sections)
    if dataset is None:
        raise InputError("fit needs a dataset; with start, your own loop can pass the batches")
    task = CustomTask(model, loss, collate, workers)
    if isinstance(model, nn.Module):
        if any(parameter.is_cuda for parameter in model.parameters()):
            task.model = copy_module(model, lambda tensor: tensor.cpu())
        task.parameter_hooks = collect_parameter_hooks(model)
    with lock_run_directory(requested) as endpoint:
        job = _prepare_job(requested, task, dataset, valid)
        result = run_job("train", requested, lambda: job, endpoint)
        _load_trained_weights(model, job, result)
    return result


@contextlib.contextmanager
def start(
    model: "nn.Module | Callable[[], nn.Module]",
    dataset: Any,
    loss: UserLossFunction,
    settings: SettingsSource = None,
    /,
    *,
    valid: Any = None,
    collate: CollateFunction | None = None,
    workers: int = 0,
    **sections: Mapping[str, Any],
) -> Iterator["Session"]:
    """Open a training session for a loop that the caller writes. This is a context manager.

    It trains as `fit` does, but the calling process is a rank: the only one, or one of those that
    `torchrun` has started.

    Args:
        model: A module, or a function that builds one.
        dataset: A map-style dataset. With None, the caller passes its own batches to
            `Session.step`, and must set `train.steps` and `train.global_batch`.
        loss: A function `loss(model, batch)` that returns a sum and a count, as for `fit`.
        settings: The path of a TOML file, a `Settings`, or a mapping, as for `train`.
        valid: A map-style dataset for validation.
        collate: A function that makes a batch from a list of samples.
        workers: The number of data loader processes on each rank.
        **sections: Settings by section, which override `settings`.

    Yields:
        The session. Leaving the `with` block without an exception calls its `end`.

    Raises:
        InputError: As for `fit`; also if `parallel.sync` is not `step`, or the settings request
            several ranks or hosts without `torchrun`.
        RunError: If the job failed after it started.

    Examples:
        >>> with shardwright.start(model, dataset, loss, train={"steps": 100}) as session:
        ...     for batches in session:
        ...         print(session.step(*batches)["loss"])
    """
    from shardwright.job.custom_task import CustomTask
    from shardwright.launch.worker import enter_world, open_unsupervised_channel
    from shardwright.training import tasks

    requested = _read_custom_settings(model, settings, sections)
    if requested.parallel.sync != "step":
        raise InputError(
            f"parallel.sync = {requested.parallel.sync} needs fit, which runs local SGD's rounds"
        )
    if not has_external_launcher() and (requested.parallel.ranks > 1 or requested.cluster.address):
        raise InputError("start runs in this process; for more ranks, run the script with torchrun")
    with (
        lock_run_directory(requested),
        open_unsupervised_channel(handles_stop_signals=True) as channel,
    ):
        task = CustomTask(model, loss, collate, workers, has_own_loop=True)
        job = _prepare_job(requested, task, dataset, valid)
        rendezvous_file = channel.directory / "rendezvous"
        rendezvous_url = "env://" if has_external_launcher() else rendezvous_file.as_uri()
        with (
            enter_world(job, rendezvous_url, channel) as world,
            tasks.open_trainer(world, job, channel) as trainer_or_result,
        ):
            if isinstance(trainer_or_result, TrainResult):  # The run has no steps left.
                _load_trained_weights(model, job, trainer_or_result)
            session = Session(trainer_or_result)
            yield session
            session.end()


class Session:
    """A run whose steps the caller takes. `start` creates it.

    Iterating over a session yields, for each remaining step, the list of this rank's
    micro-batches. Pass each list to `step`.

    Attributes:
        result: The state of the run once the session has ended, and None until then.
    """

    def __init__(self, run: "Trainer | TrainResult") -> None:
        self.result: TrainResult | None = run if isinstance(run, TrainResult) else None
        self._trainer: Any = run
        self._yielded_batches: list[CustomBatch] = []
        self._mirror = None if self.result else self._create_mirror()

    def _create_mirror(self) -> "ModuleMirror | None":
        """Return a mirror of the caller's module, if the caller holds it on every rank."""
        from shardwright.training.module_mirror import ModuleMirror

        engine = self._trainer.engine
        get_original = engine.objective.get_original
        if get_original() is not None and get_original() is not engine.objective.task.model:
            gc.collect()  # A function has built the module, and the caller may not hold it.
        original = get_original()
        is_held = all(engine.world.gather_objects(original is not None))
        return ModuleMirror(original, engine) if is_held else None

    @property
    def done(self) -> int:
        """The number of completed steps, including those before a resume. A rollback lowers it."""
        return self.result.step if self.result else self._trainer.progress.step

    @property
    def ended(self) -> bool:
        """Whether the last step is complete, or a signal has stopped the run."""
        return self.result is not None or self._trainer.has_ended

    def __iter__(self) -> Iterator[list[Any]]:
        """Iterate over the remaining steps.

        Yields:
            This rank's micro-batches for one step.

        Raises:
            InputError: If the run has no dataset, or the loop did not call `step` for a list.
        """
        while not self.ended:
            if "train" not in self._trainer.job.samples:
                raise InputError("the run has no dataset: call step with batches of your own")
            previous_step_count = self._trainer.executed_step_count
            self._yielded_batches = self._trainer.fetch_batches().batches
            batches = [batch.data for batch in self._yielded_batches if batch.has_samples]
            yield batches or [self._yielded_batches[0].data]
            if self._trainer.executed_step_count == previous_step_count and not self.ended:
                raise InputError("the loop must call step once for each list of batches")

    def step(self, *batches: Any) -> dict[str, Any]:
        """Run one optimizer step. Every rank must call it.

        Args:
            *batches: This rank's micro-batches. Their gradients are accumulated.

        Returns:
            The metrics of the step, such as `step`, `loss` and `grad_norm`.

        Raises:
            InputError: If the run has ended, or `batches` is empty.
        """
        if self.ended:
            raise InputError("the run has ended")
        if not batches:
            raise InputError("step needs a batch")
        self._apply_edits()
        expected_step = self.done + 1
        micro_batches = self._create_micro_batches(batches)
        metrics = self._trainer.run_step(self._trainer.engine.objective.pad_batches(micro_batches))
        if self._mirror:
            has_rolled_back = self.done != expected_step
            self._mirror.update_original(includes_frozen=has_rolled_back)
        return metrics

    def _create_micro_batches(self, batches: tuple[Any, ...]) -> "list[CustomBatch]":
        """Restore the padding that iteration omitted, so that the step equals that of `fit`."""
        from shardwright.objectives.custom.objective import CustomBatch

        sample_flags = [batch.has_samples for batch in self._yielded_batches]
        self._yielded_batches = []
        if sum(sample_flags) != len(batches):  # The caller has made or regrouped the batches.
            has_samples = any(sample_flags) or not sample_flags
            return [CustomBatch(batch, has_samples) for batch in batches]
        remaining_batches = iter(batches)
        return [
            CustomBatch(next(remaining_batches) if has_samples else batches[0], has_samples)
            for has_samples in sample_flags
        ]

    def _apply_edits(self) -> None:
        """Apply the caller's changes to the module since the last step, then run deferred saves."""
        if self._mirror and self._mirror.update_sharded():
            self._trainer.defer_saves()
        self._trainer.save_deferred()

    def end(self) -> None:
        """End the session and set `result`. Every rank must call it, or leave the `with` block.

        If steps remain, a checkpoint is saved first. A second call does nothing.
        """
        if self.result is None:
            self._apply_edits()
            if not self._trainer.has_ended:
                self._trainer.stop_early()
            self.result = self._trainer.finish_run()


def gather(x: "Tensor") -> "tuple[Tensor, int]":
    """Gather the rows of a tensor from all ranks, differentiably, inside a loss function.

    A contrastive loss uses it to get the negatives of other ranks. Every rank must call it.
    Outside a loss function of `fit` or `start`, it returns `(x, 0)`.

    Args:
        x: This rank's rows, of shape `[row_count, ...]`. `row_count` may differ between ranks.

    Returns:
        The rows of all ranks, and the index of this rank's first row among them.
    """
    from shardwright.objectives.custom import objective

    return objective.gather(x)


def load(model: "nn.Module", run: str | os.PathLike[str]) -> "nn.Module":
    """Load the weights and buffers of a checkpoint into a module, in place.

    Args:
        model: A module with the structure of the one that was trained.
        run: A checkpoint, or a run directory, whose newest valid checkpoint is used.

    Returns:
        The same `model`.

    Raises:
        InputError: If `run` has no valid checkpoint, or the checkpoint does not match `model`.
    """
    from shardwright.checkpoint import full_model, state
    from shardwright.checkpoint.run_directory import find_checkpoints

    with translate_os_errors():
        checkpoint, manifest = state.find_newest_valid(find_checkpoints("load", run))
        full_model.load_into_module(model, checkpoint, manifest)
    return model


def _read_custom_settings(
    model: Any, settings: SettingsSource, sections: Mapping[str, Any]
) -> Settings:
    from torch import nn

    from shardwright.job.settings_resolution import apply_custom_model_name

    requested = apply_saved_settings(read_settings(settings, sections), settings)
    if not callable(model):
        raise InputError("the model must be an nn.Module, or a function that builds one")
    is_module = isinstance(model, nn.Module)
    if is_module and not requested.saves:
        raise InputError(
            "the module gets its weights from a checkpoint, so checkpoint.every cannot be 0"
        )
    has_several_ranks = has_external_launcher() and requested.parallel.ranks > 1
    if not requested.run.dir and (requested.cluster.address or has_several_ranks):
        raise InputError("run.dir is required where several processes run the script")
    return apply_custom_model_name(requested, type(model).__name__ if is_module else "model")


def _prepare_job(requested: Settings, task: "CustomTask", dataset: Any, valid: Any) -> "Job":
    from shardwright.job.loss_fingerprint import fingerprint_function
    from shardwright.job.preparation import prepare_custom_training

    _check_dataset(dataset)
    _check_dataset(valid)
    # The ranks may not have the source of the loss function, so it is read in this process.
    task.loss_fingerprints = fingerprint_function(task.loss)
    with translate_os_errors():
        return prepare_custom_training(requested, task, dataset, valid)


def _check_dataset(dataset: Any) -> None:
    if dataset is None:
        return
    if not (hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__") and len(dataset)):
        raise InputError("a dataset needs samples, a length and indexing, as a list has")


def _load_trained_weights(model: Any, job: "Job", result: TrainResult) -> None:
    from torch import nn

    from shardwright.checkpoint.run_directory import RunDirectory

    if isinstance(model, nn.Module) and result.step:
        load(model, RunDirectory.from_settings(job.settings).checkpoints.get_directory(result.step))
