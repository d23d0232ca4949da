"""Deciding whether a job's config, tokenizer and weights come from a source or a checkpoint."""

import logging
from pathlib import Path

from shardwright.architectures.presets import PRESETS
from shardwright.architectures.source import find_weight_files
from shardwright.checkpoint.run_directory import is_run_or_checkpoint
from shardwright.errors import InputError
from shardwright.job import resume
from shardwright.job.model_source import ModelInputs, open_model, read_checkpoint_config
from shardwright.job.revision import ModelSources, get_pinned_source
from shardwright.job.starting_point import StartingPoint
from shardwright.settings.schema import Settings

log = logging.getLogger(__name__)


def check_model_origin(requested: Settings, start: StartingPoint) -> None:
    """Raise InputError unless `model.source` and the checkpoint are of a language model."""
    if start.manifest and "data.train" not in start.manifest.settings:
        raise InputError(
            f"{start.checkpoints[0]} is a checkpoint of a custom module; use shardwright.fit"
        )
    if requested.model.source and is_run_or_checkpoint(Path(requested.model.source)):
        raise InputError(
            f"model.source: {requested.model.source} is a run or a checkpoint; "
            "use run.from, or export it"
        )


def open_job_model(settings: Settings, sources: ModelSources, start: StartingPoint) -> ModelInputs:
    """Open the config and the tokenizer, and check that they are those of any checkpoint.

    A checkpoint contains both, so it does not need its source to still exist.
    """
    data, manifest = settings.data, start.manifest
    cache = Path(data.cache)
    saved_directory = Path()
    if manifest:
        saved_directory = manifest.fetch_model_directory(start.checkpoints[0], cache)

    source = get_pinned_source(settings) if sources.model else str(saved_directory)
    tokenizer = sources.tokenizer
    if not tokenizer and sources.model and data.tokenizer:
        tokenizer = str(saved_directory)
    template = ""
    if data.chat_template not in ("", "none"):
        template = sources.chat_template or str(saved_directory)
    model = open_model(source, tokenizer, cache, settings.model.init, data.add_tokens, template)
    if manifest is None:
        return model

    # A checkpoint's tokenizer contains the added tokens, but does not record which they are.
    model.set_added_tokens(manifest.identity.added)
    checkpoint = start.checkpoints[0]
    resume.check_model_config(read_checkpoint_config(saved_directory), model.config, checkpoint)
    if not start.is_resumed and model.tokenizer_hash != manifest.identity.tokenizer:
        raise InputError(
            f"{checkpoint} was trained with another tokenizer; to add tokens or a "
            "chat template, export it and give the export as model.source"
        )
    return model


def report_ignored_weight_settings(
    requested: Settings, sources: ModelSources, start: StartingPoint
) -> None:
    """Log the keys that would choose the weights, if another run's checkpoint provides them."""
    if start.manifest is None or start.is_resumed:
        return
    values = {"model.source": sources.model, "model.init": requested.given().get("model.init")}
    for key, value in values.items():
        if value and value != start.manifest.settings[key]:
            log.info(f"{key} does not choose the weights: they come from {start.checkpoints[0]}.")


def find_source_weights(
    settings: Settings, sources: ModelSources, start: StartingPoint
) -> list[Path]:
    """Return the weight files of `model.source`, or none if the run does not start from them.

    A resumed run finds them too, to check that they have not changed.
    """
    has_other_checkpoint = settings.run.from_ or (start.checkpoints and not start.is_resumed)
    if has_other_checkpoint or not sources.model or settings.model.init != "auto":
        return []
    source = get_pinned_source(settings)
    return [] if source in PRESETS else find_weight_files(source)
