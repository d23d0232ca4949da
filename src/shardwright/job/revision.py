"""Pinning a run to the hub files that it started with, regardless of later commits."""

import logging
from typing import NamedTuple

from shardwright.architectures.source import is_hub_name, resolve_commit
from shardwright.checkpoint.manifest import Manifest
from shardwright.errors import InputError
from shardwright.settings.schema import Settings

log = logging.getLogger(__name__)


class ModelSources(NamedTuple):
    """The sources that a job opens by name. Each is "" if it is unset or the checkpoint has it."""

    model: str
    tokenizer: str
    chat_template: str
    revision: str  # as requested


def select_sources(
    requested: Settings, settings: Settings, manifest: Manifest | None
) -> ModelSources:
    """Return the requested sources, without the hub names whose files the checkpoint contains.

    `settings` is `requested` with the values that it inherits from `manifest`.
    """
    model, data = requested.model, requested.data
    if manifest is None:
        return ModelSources(model.source, data.tokenizer, data.chat_template, model.revision)

    def drop_if_saved(key: str, name: str) -> str:
        return "" if name == manifest.settings.get(key) and is_hub_name(name) else name

    if _is_saved_revision(model.revision, manifest):
        model_source = drop_if_saved("model.source", model.source)
    else:
        model_source = model.source or settings.model.source
    return ModelSources(
        model_source,
        drop_if_saved("data.tokenizer", data.tokenizer),
        drop_if_saved("data.chat_template", data.chat_template),
        model.revision,
    )


def resolve_revision(sources: ModelSources, manifest: Manifest | None) -> str:
    """Return the hub commit of the job's model, or "" if it has none."""
    if is_hub_name(sources.model):
        commit = _resolve_hub_commit(sources.model, sources.revision)
        log.info(f"{sources.model} is at commit {commit}.")
        return commit
    if sources.revision and sources.model:
        raise InputError(
            f"model.revision = {sources.revision} needs a hub model, and model.source is "
            f"{sources.model}"
        )
    if manifest and _is_saved_revision(sources.revision, manifest):
        return manifest.settings.get("model.revision", "")
    return ""


def get_pinned_source(settings: Settings) -> str:
    """Return `model.source`; for a hub model with a `model.revision`, as `owner/model@commit`."""
    model = settings.model
    if model.revision and is_hub_name(model.source):
        return f"{model.source}@{_resolve_hub_commit(model.source, model.revision)}"
    return model.source


def _is_saved_revision(revision: str, manifest: Manifest) -> bool:
    """Return whether `revision` is unset, the run's commit, or the name that the run began with."""
    return revision in ("", manifest.settings.get("model.revision"), manifest.identity.revision)


def _resolve_hub_commit(source: str, revision: str) -> str:
    if "@" in source:
        raise InputError("model.source must be owner/model; give the commit as model.revision")
    return resolve_commit(source, revision)
