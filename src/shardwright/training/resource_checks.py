"""Check disk space before training, and add advice to out-of-memory errors."""

import contextlib
import os
import shutil
import socket
import sys
from collections.abc import Iterator
from pathlib import Path

import torch

from shardwright import files
from shardwright.architectures.model_config import ModelConfig
from shardwright.checkpoint.run_directory import RunDirectory
from shardwright.errors import InputError, RunError
from shardwright.parallel.world import World
from shardwright.plan.report import format_memory, format_memory_breakdown
from shardwright.runtime.memory import get_peak_memory
from shardwright.settings.schema import Settings
from shardwright.training.callbacks.forecast import create_estimator

_CHECKPOINT_PURPOSE = "a checkpoint"


def estimate_decoder_bytes(
    world: World, settings: Settings, config: ModelConfig
) -> tuple[float, float]:
    """Return the bytes of training state that one rank offloads, and those of a checkpoint."""
    estimator = create_estimator(world, settings, config)
    state_only_settings = settings.replace({"train.offload_activations": "none"})
    estimate = estimator.estimate_layout(state_only_settings, simulated=False)
    return estimate.memory["host"], estimator.estimate_checkpoint_bytes(settings)


def check_disk_space(
    world: World, settings: Settings, offload_bytes: float, checkpoint_bytes: float
) -> None:
    """Raise on all ranks unless one checkpoint, and each rank's `offload_bytes`, fit on disk."""
    train = settings.train
    run_directory = RunDirectory.from_settings(settings)
    storage = run_directory.checkpoints
    if "disk" in (train.offload, train.offload_activations) and sys.platform != "linux":
        raise InputError("offload to disk needs Linux")
    requirements = {}  # the directory and the bytes, by purpose
    if train.offload == "disk":
        hostname = socket.gethostname()
        host_bytes = offload_bytes * world.gather_objects(hostname).count(hostname)
        if host_bytes:
            requirements["train.offload = disk"] = train.offload_dir or settings.run.dir, host_bytes
    if settings.saves and world.rank == 0 and not files.is_remote(storage.path):
        checkpoint_directory = run_directory.checkpoint_url or settings.run.dir
        requirements[_CHECKPOINT_PURPOSE] = checkpoint_directory, checkpoint_bytes
    sizes_by_device: dict[int, dict[str, float]] = {}
    local_error = None
    for purpose, (directory, size) in requirements.items():
        ancestors = (Path(directory), *Path(directory).parents)
        existing_path = next(path for path in ancestors if path.exists())
        sizes = sizes_by_device.setdefault(os.stat(existing_path).st_dev, {})
        sizes[purpose] = size
        usage = shutil.disk_usage(existing_path)
        free_bytes = usage.free
        if purpose == _CHECKPOINT_PURPOSE:
            # The files of an interrupted save are deleted before the next save.
            for incomplete_directory in storage.list_incomplete_directories():
                free_bytes += sum(path.stat().st_size for path in incomplete_directory.iterdir())
        if usage.total and sum(sizes.values()) > free_bytes:  # some mounts report a total of 0
            needs = " and ".join(
                f"{format_memory(byte_count)} for {name}" for name, byte_count in sizes.items()
            )
            local_error = (
                f"{directory} has {format_memory(free_bytes)} free, and the run needs {needs}"
            )
    if error := next(filter(None, world.gather_objects(local_error)), None):
        raise InputError(f"{error}; free disk space, or move run.dir or train.offload_dir")


def check_checkpoint_space(world: World, settings: Settings, rank_bytes: int) -> None:
    """Repeat `check_disk_space` with the exact size of a checkpoint, once the state is loaded.

    The estimate does not know the source's unused tensors, or the dtypes of its frozen weights.
    """
    try:
        check_disk_space(world, settings, 0, sum(world.gather_objects(rank_bytes)))
    except InputError as error:
        raise RunError(str(error)) from None  # the run directory has been written to


@contextlib.contextmanager
def explain_out_of_memory(world: World, settings: Settings, config: ModelConfig) -> Iterator[None]:
    """Turn an allocation failure in the block into a `RunError` that suggests settings."""
    try:
        yield
    except (RuntimeError, MemoryError) as raised:
        error: BaseException = raised
        while type(error) is RuntimeError and error.__cause__:  # pipeline stages wrap every error
            error = error.__cause__
        is_memory_error = isinstance(error, torch.OutOfMemoryError | MemoryError)
        if not is_memory_error and "can't allocate memory" not in str(error):
            raise
        cause = str(error).partition("\n")[0][:300]
        summary = f"out of memory after using {format_memory(get_peak_memory(world.device))}"
        savings = _suggest_memory_savings(settings, world)
        if config.is_external:
            raise RunError(f"{summary}: {cause}\nLower train.micro_batch. {savings}") from None
        estimator = create_estimator(world, settings, config)
        estimate = estimator.estimate_layout(settings, simulated=False)
        raise RunError(
            f"{summary}: {cause}\nThe planner expected {format_memory(estimate.peak_memory)}: "
            f"{format_memory_breakdown(estimate.memory)}. Lower train.micro_batch, or lower "
            f"cluster.memory_gib to have it choose a layout that uses less memory.\n{savings}"
        ) from None


def _suggest_memory_savings(settings: Settings, world: World) -> str:
    """List the memory-saving settings that are not in use yet, grouped by what they reduce."""
    train, is_cuda = settings.train, world.device.type == "cuda"
    target = "cpu" if is_cuda and train.offload == "none" else "disk"
    options_by_goal = {
        "For fewer activations": {
            "train.recompute = full": train.recompute != "full",
            f"train.offload_activations = {target}": train.offload_activations != target,
            "a shorter data.seq_len": True,
        },
        "For less state": {
            "parallel.zero = 3": settings.parallel.zero < 3 and world.size > 1,
            f"train.offload = {target}": train.offload != target,
            "optim.moments = bf16": settings.optim.moments != "bf16",
            "lora.rank": not settings.lora.rank,
            "more ranks": is_cuda,
        },
    }
    sentences = []
    for goal, options in options_by_goal.items():
        if available := [option for option, is_available in options.items() if is_available]:
            sentences.append(f"{goal}: {', '.join(available)}.")
    return " ".join(sentences)
