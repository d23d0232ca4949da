"""Preparing a job: everything that can be checked and opened before a rank starts."""

import logging
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from shardwright import files
from shardwright.architectures.fallback import build_external_config
from shardwright.architectures.source import is_hub_name
from shardwright.checkpoint.manifest import Identity, Manifest, Progress
from shardwright.checkpoint.settings_file import read_settings_file
from shardwright.data.errors import TransientInputError
from shardwright.data.source import DataSource
from shardwright.errors import InputError
from shardwright.job import data_sources, model_selection, resume, sample_order, settings_resolution
from shardwright.job.custom_task import CustomTask, DatasetSampler
from shardwright.job.model_source import ModelInputs, add_chat_stop_tokens
from shardwright.job.revision import select_sources
from shardwright.job.starting_point import StartingPoint, find_evaluation_start, find_training_start
from shardwright.settings import rules
from shardwright.settings.schema import Settings

log = logging.getLogger(__name__)


@dataclass
class Job:
    """The validated inputs of one command, which the launcher sends to every rank.

    The weights come from the newest valid one of `checkpoints`, else from `weight_files`, else
    from the random seed.
    """

    settings: Settings  # resolved, except for the keys that depend on the hardware
    model: ModelInputs
    checkpoints: list[Path]
    weight_files: list[Path]
    is_resumed: bool = False  # whether `checkpoints` belong to this run
    custom_task: CustomTask | None = None  # for `fit` and `start`
    objective: Any = None  # a `TokenObjective` that replaces next-token prediction
    objective_fingerprints: dict[str, str] = field(default_factory=dict)
    is_training: bool = True
    samples: dict[str, Any] = field(default_factory=dict)  # by split: "train" and "valid"
    sources: list[DataSource] = field(default_factory=list)  # of the training split
    identity: Identity = field(default_factory=lambda: Identity(weights="", tokenizer="", data=""))
    settings_content: bytes | None = None  # the run's settings.toml when the job was prepared
    device_count: int = 0  # GPUs or CPU cores available to a job on one host; 0 if not known

    @property
    def batch_sequence_count(self) -> int:
        """The number of sequences that the ranks divide among themselves at a time."""
        if self.is_training:
            return self.settings.train.global_batch
        return self.samples["valid"].samples_per_epoch

    def adopt_skipped_samples(self, manifest: Manifest) -> None:
        """Skip the samples that this run has skipped since the job was prepared."""
        if manifest.identity.skips != self.identity.skips:
            self.set_sample_order(manifest)

    def skip_samples(self, position: int, count: int, progress: Progress) -> None:
        """Skip `count` samples at `position`, or at `progress` if that is later."""
        position = max(position, progress.samples)
        self.identity.skips[position] = self.identity.skips.get(position, 0) + count
        self._update_training_samples(progress)

    def set_sample_order(self, manifest: Manifest | None) -> None:
        """Order the training samples, continuing from `manifest` if the job reads its data."""
        previous_identity = None
        progress = Progress()
        if manifest and self.is_resumed:
            previous_identity = manifest.identity
            progress = manifest.progress
        elif manifest and resume.continues_parent_data(self.settings, self.identity, manifest):
            previous_identity = manifest.identity
            progress = Progress(samples=manifest.progress.samples)
        sample_order.plan_sample_order(self.settings, self.identity, previous_identity, progress)
        self._update_training_samples(progress)

    def _update_training_samples(self, progress: Progress) -> None:
        if self.sources:
            self.samples["train"] = sample_order.create_training_stream(
                self.sources, self.settings, self.identity, progress
            )
        elif "train" in self.samples:
            self.samples["train"].skips = self.identity.skips


def prepare_training(requested: Settings, allow_resume: bool = True) -> Job:
    """Prepare the job of `train`.

    The paths in `requested` must be absolute. With `allow_resume`, it must set `run.dir`, and the
    job resumes any run in that directory.
    """
    settings_content = read_settings_file(Path(requested.run.dir)) if allow_resume else None
    start = find_training_start(requested, allow_resume)
    job = _open_model(requested, start, is_training=True, finds_weights=True)
    job.settings_content = settings_content
    _open_training_data(job, requested, start)
    job.identity.weights = _compute_weights_hash(job, requested, start)
    _resolve_schedule(job, job.samples["train"].samples_per_epoch)
    _check_training_job(job, requested, start)
    job.set_sample_order(start.manifest)
    return job


def prepare_verification(requested: Settings) -> Job:
    """Prepare the job of `verify`, which ignores the run directory."""
    job = prepare_training(requested, allow_resume=False)
    if job.model.config.is_external or job.settings.parallel.sync != "step":
        raise InputError("verify needs a native architecture, and parallel.sync = step")
    return job


def prepare_data(requested: Settings) -> Job:
    """Prepare only the samples of a training job, without opening any weights."""
    start = find_training_start(requested, allow_resume=bool(requested.run.dir))
    job = _open_model(requested, start, is_training=True, finds_weights=False)
    _open_training_data(job, requested, start)
    _resolve_schedule(job, job.samples["train"].samples_per_epoch)
    job.set_sample_order(start.manifest)
    return job


def prepare_evaluation(requested: Settings) -> Job:
    """Prepare the job of `evaluate`."""
    start = find_evaluation_start(requested)
    job = _open_model(requested, start, is_training=False, finds_weights=True)
    _open_data(job)
    return job


def prepare_custom_training(requested: Settings, task: CustomTask, dataset: Any, valid: Any) -> Job:
    """Prepare the job of `fit` or `start`. If `dataset` is None, the caller passes each batch."""
    rules.check_custom_training_settings(requested, has_data=dataset is not None)
    start = find_training_start(requested, allow_resume=True)
    settings = settings_resolution.inherit_from_run(requested, start)
    config = build_external_config(settings.model.source)
    settings = settings_resolution.apply_custom_model_defaults(settings, config)
    job = Job(
        settings,
        ModelInputs(config, tokenizer=None, files={}),
        start.checkpoints,
        weight_files=[],
        is_resumed=start.is_resumed,
        custom_task=task,
        settings_content=read_settings_file(Path(requested.run.dir)),
    )
    if valid is not None:
        job.samples["valid"] = DatasetSampler(valid, None)
    if dataset is not None:
        job.samples["train"] = DatasetSampler(dataset, settings.run.seed)
        job.identity.data = f"{len(dataset)} samples"
    _resolve_schedule(job, settings.train.global_batch if dataset is None else len(dataset))
    _check_training_job(job, requested, start)
    job.set_sample_order(start.manifest)
    return job


def _open_model(
    requested: Settings, start: StartingPoint, is_training: bool, finds_weights: bool
) -> Job:
    """Return a job that has its model, and does not have its data yet."""
    model_selection.check_model_origin(requested, start)
    settings = settings_resolution.inherit_from_run(requested, start)
    rules.require_keys(settings, "model.source")
    data_sources.check_data_settings(settings, is_training)
    sources = select_sources(requested, settings, start.manifest)
    settings = settings_resolution.pin_revision(settings, sources, start)
    settings = settings_resolution.apply_cache_default(settings)
    model = model_selection.open_job_model(settings, sources, start)
    model_selection.report_ignored_weight_settings(requested, sources, start)
    settings = settings_resolution.apply_model_defaults(settings, model.config, start)
    weights = model_selection.find_source_weights(settings, sources, start) if finds_weights else []
    return Job(
        settings, model, start.checkpoints, weights, start.is_resumed, is_training=is_training
    )


def _open_data(job: Job, resumed_hash: str = "") -> None:
    data = job.settings.data
    sources_by_split = data_sources.open_sources(data, job.model, job.is_training, resumed_hash)
    job.settings = settings_resolution.redact_data_urls(job.settings)
    job.samples = {
        split: sample_order.create_sequential_stream(sources, data.seq_len)
        for split, sources in sources_by_split.items()
    }
    job.sources = sources_by_split.get("train", [])
    stores = [store for source in job.sources for store in source.stores]
    has_conversations = any(store.has_conversations for store in stores)
    if data.chat_template != "none" and (has_conversations or data.chat_template):
        add_chat_stop_tokens(job.model, Path(data.cache), data.chat_template_kwargs)


def _open_training_data(job: Job, requested: Settings, start: StartingPoint) -> None:
    """Open the data, and record in `job.identity` everything except the weights."""
    manifest = start.manifest
    try:
        _open_data(job, manifest.identity.data if manifest and job.is_resumed else "")
    except InputError as error:
        if not job.is_resumed or isinstance(error, TransientInputError):
            raise
        raise InputError(
            f"{str(error).removesuffix('.')}. To continue from this run's weights with other data, "
            f"use another run.dir and set run.from = {requested.run.dir}"
        ) from None
    saved_revision = manifest.identity.revision if manifest else ""
    job.identity.revision = saved_revision or requested.model.revision
    job.identity.tokenizer = job.model.tokenizer_hash
    job.identity.added = job.model.added_tokens
    job.identity.data = data_sources.compute_content_hash(job.sources)


def _compute_weights_hash(job: Job, requested: Settings, start: StartingPoint) -> str:
    """Return the hash of the run's initial weight files, or "" if it has none."""
    source = requested.model.source
    is_pinned = is_hub_name(source) and not job.weight_files
    if start.manifest and (job.settings.run.from_ or not source or is_pinned):
        return start.manifest.identity.weights  # The source's files were not opened.
    if job.weight_files:
        return files.compute_content_hash(job.weight_files, Path(job.settings.data.cache))
    return ""


def _resolve_schedule(job: Job, samples_per_epoch: int) -> None:
    job.settings = settings_resolution.apply_schedule_defaults(
        job.settings, job.model.config, samples_per_epoch, is_pretrained=bool(job.weight_files)
    )


def _check_training_job(job: Job, requested: Settings, start: StartingPoint) -> None:
    settings = job.settings
    if start.manifest and job.is_resumed:
        resume.check_resume(settings, job.identity, start.manifest)
    rules.check_training_settings(settings, has_validation_data="valid" in job.samples)
    if settings.optim.warmup_steps > settings.train.steps:
        log.warning(
            "optim.warmup_steps is above train.steps, so the learning rate never reaches optim.lr."
        )
    for message in rules.describe_ineffective_keys(requested, settings).values():
        log.info(message)
