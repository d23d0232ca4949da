"""`train`, `evaluate`, `verify` and `export`.

Most imports are inside the functions, so that importing the package stays fast.
"""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from shardwright.errors import InputError
from shardwright.job.results import EvalResult, TrainResult, VerifyResult
from shardwright.launch.launcher import (
    lock_run_directory,
    log_on_rank_zero,
    open_rendezvous_endpoint,
    read_settings,
    read_training_settings,
    run_job,
    translate_os_errors,
)
from shardwright.observe import console
from shardwright.settings.load import SettingsSource

if TYPE_CHECKING:
    from shardwright.objectives.token import TokenObjective

EXPORT_DTYPES = ("bfloat16", "float32", "float16")


def train(
    settings: SettingsSource = None,
    /,
    *,
    objective: "TokenObjective | None" = None,
    **sections: Mapping[str, Any],
) -> TrainResult:
    """Train a language model, or resume the run that is in `run.dir`.

    The call starts and supervises the ranks. Under `torchrun`, the calling process is a rank.

    Args:
        settings: The path of a TOML file, a `Settings`, or a mapping that nests by section or has
            dotted keys.
        objective: A training objective that replaces next-token prediction. It needs a model of
            a native architecture.
        **sections: Settings by section, such as `train={"steps": 100}`. They override `settings`,
            and a value of None unsets its key.

    Returns:
        The state of the run when this job ended.

    Raises:
        InputError: If the settings, the model or the data are invalid, or differ from those of
            the run in a way that prevents resuming it.
        RunError: If the job failed after it started, and restarts did not recover it.

    Examples:
        >>> train("run.toml", train={"steps": 100}, parallel={"zero": 3})
    """
    requested = read_training_settings(settings, sections)
    from shardwright.job import preparation
    from shardwright.job.custom_objective import set_objective

    with lock_run_directory(requested) as endpoint:
        return run_job(
            "train",
            requested,
            lambda: set_objective(preparation.prepare_training(requested), objective),
            endpoint,
        )


def evaluate(
    settings: SettingsSource = None,
    /,
    *,
    objective: "TokenObjective | None" = None,
    **sections: Mapping[str, Any],
) -> EvalResult:
    """Measure the loss on the validation data.

    The weights are those of the newest checkpoint in `run.dir`, or those of `model.source` if
    `run.dir` is unset. The data is `data.valid`, or the part that `data.valid_share` holds out.

    Args:
        settings: The path of a TOML file, a `Settings`, or a mapping, as for `train`.
        objective: The objective whose loss is measured, in place of next-token prediction.
        **sections: Settings by section, which override `settings`.

    Returns:
        The loss, the perplexity and the number of targets.

    Raises:
        InputError: If the settings, the model or the data are invalid, or `run.dir` has no
            checkpoint.
        RunError: If the job failed after it started.

    Examples:
        >>> evaluate(run={"dir": "runs/first"}, data={"valid": "valid.jsonl"}).loss
    """
    requested = read_settings(settings, sections)
    from shardwright.job import preparation
    from shardwright.job.custom_objective import set_objective

    with log_on_rank_zero("stderr"), open_rendezvous_endpoint(requested) as endpoint:
        return run_job(
            "evaluate",
            requested,
            lambda: set_objective(preparation.prepare_evaluation(requested), objective),
            endpoint,
        )


def verify(
    settings: SettingsSource = None,
    /,
    *,
    objective: "TokenObjective | None" = None,
    **sections: Mapping[str, Any],
) -> VerifyResult:
    """Run a few steps with the parallel layout and with a single process, and compare them.

    The directory `run.dir` is neither read nor written.

    Args:
        settings: The path of a TOML file, a `Settings`, or a mapping, as for `train`.
        objective: A training objective that replaces next-token prediction.
        **sections: Settings by section, which override `settings`.

    Returns:
        The largest differences. If they exceed the tolerance, its `equal` is false.

    Raises:
        InputError: If the settings, the model or the data are invalid, the model is not of a
            native architecture, or `parallel.sync` is not `step`.
        RunError: If the job failed after it started.

    Examples:
        >>> verify("run.toml", parallel={"ranks": 4, "tp": 2}).equal
        True
    """
    requested = read_settings(settings, sections)
    from shardwright.job import preparation
    from shardwright.job.custom_objective import set_objective

    with log_on_rank_zero("stderr"), open_rendezvous_endpoint(requested) as endpoint:
        return run_job(
            "verify",
            requested,
            lambda: set_objective(preparation.prepare_verification(requested), objective),
            endpoint,
        )


def export(
    run_dir: str | os.PathLike[str],
    out_dir: str | os.PathLike[str],
    step: int | None = None,
    dtype: str = "bfloat16",
    adapter: bool = False,
) -> Path:
    """Write a checkpoint as a model directory that `transformers` loads.

    Args:
        run_dir: A run directory, or one checkpoint.
        out_dir: The output directory. It must be new or empty.
        step: The step of the checkpoint. The default is the newest valid checkpoint.
        dtype: The data type of the weights: `"bfloat16"`, `"float32"` or `"float16"`.
        adapter: Whether to write only the LoRA adapter, in the format of PEFT. By default, an
            adapter is merged into the weights.

    Returns:
        The absolute path of the output directory.

    Raises:
        InputError: If there is no such checkpoint, `dtype` is not supported, or `out_dir` is not
            empty or cannot be written.
        RunError: If the disk is full.
    """
    from shardwright.checkpoint.run_directory import find_checkpoints
    from shardwright.checkpoint.staging import check_output_directory

    output_directory = Path(out_dir).resolve()
    checkpoints = find_checkpoints("export", run_dir)
    if dtype not in EXPORT_DTYPES:
        raise InputError(f"dtype {dtype!r} is not one of {', '.join(EXPORT_DTYPES)}")
    check_output_directory(output_directory)
    if step is not None:
        saved_steps = ", ".join(path.name.removeprefix("step-") for path in reversed(checkpoints))
        checkpoints = [path for path in checkpoints if path.name == f"step-{step}"]
        if not checkpoints:
            raise InputError(f"{run_dir} has no checkpoint of step {step}; it has {saved_steps}")
    from shardwright.checkpoint import hub_export, state

    with console.log_to_stream("stdout"), translate_os_errors():
        checkpoint, manifest = state.find_newest_valid(checkpoints)
        hub_export.export_checkpoint(checkpoint, manifest, output_directory, dtype, adapter)
        console.log.info(f"Exported step {manifest.progress.step} to {output_directory} in {dtype}")
    return output_directory
