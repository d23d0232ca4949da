"""The log messages about the data that a job has opened."""

import logging

from shardwright.data.discovery import DataFile
from shardwright.data.selection import SourceFiles
from shardwright.data.source import DataSource, OpenedSources, sum_counts
from shardwright.data.splits import find_held_out_files
from shardwright.observe.console import format_plural
from shardwright.settings.data import DataSettings

log = logging.getLogger(__name__)

_RECORD_FILE_KINDS = {"json", "csv", "tsv", "parquet", "arrow"}


def report_selection(
    found_files: SourceFiles, sources_by_split: dict[str, list[DataSource]], overlap: set[DataFile]
) -> None:
    """Log the files that were left out, and validation data that is trained on nevertheless."""
    used_files = {
        split: {file for source in sources for file in source.files}
        for split, sources in sources_by_split.items()
    }
    for split in used_files:
        for name, data_files in found_files.get(split, {}).items():
            unused_files = [file for file in data_files if file not in used_files[split]]
            _report_unused_files(name, unused_files)
    training_files = used_files.get("train", set())
    if shared_files := training_files & overlap:
        log.warning(
            f"{min(file.name for file in shared_files)} is in both data.train and data.valid, "
            "so the validation loss is measured on training data."
        )
    elif held_out := find_held_out_files([file.name for file in training_files]):
        log.warning(f"data.train has a validation or test split: {min(held_out)} is trained on.")


def _report_unused_files(source_name: str, unused_files: list[DataFile]) -> None:
    if names := [file.name for file in unused_files if file.is_other_split]:
        count = format_plural(len(names), "file")
        log.info(f"{source_name}: left out {count} of other splits, such as {names[0]}")
    if names := [file.name for file in unused_files if not file.is_other_split]:
        log.info(
            f"{names[0]} is in both data.train and data.valid; "
            f"left {format_plural(len(names), 'such file')} out of training."
        )


def report_sources(opened: OpenedSources, data: DataSettings) -> None:
    """Log the size of each source, its skipped records, and the settings that had no effect."""
    for source in opened.tokenized:
        _report_records(source)
    _report_unused_settings(data, opened.tokenized)
    if data.valid_share and "train" in opened.packed:
        if data.valid:
            log.info("data.valid is validated on; data.valid_share only keeps documents out.")
        else:
            for source, held_out in zip(opened.tokenized, opened.packed["valid"], strict=True):
                _report_held_out_fraction(source, held_out, data)
    for sources in opened.packed.values():
        for source in sources:
            _report_size(source, data)


def _report_records(source: DataSource) -> None:
    name, stores = source.name, source.stores
    if count := sum_counts(stores, "blank"):
        log.info(f"{name}: skipped {format_plural(count, 'record')} with no text or no answer.")
    if count := sum_counts(stores, "bad"):
        example = stores[0].metadata["first_bad"]
        log.warning(f"{name}: skipped {format_plural(count, 'bad record')}, such as {example}")
    if count := sum_counts(stores, "dropped_reasoning"):
        turns = format_plural(count, "earlier turn")
        log.warning(
            f"{name}: the chat template omits the reasoning of {turns}; it is not trained on."
        )
    if count := sum_counts(stores, "unterminated"):
        conversations = format_plural(count, "conversation")
        log.warning(
            f"{name}: the chat template writes no stop token after the last answer of "
            f"{conversations}; end each with an empty user message to train one."
        )


def _report_unused_settings(data: DataSettings, sources: list[DataSource]) -> None:
    if data.separator and not any(map(_has_split_text_file, sources)):
        log.warning(f"data.separator = {data.separator!r} splits no text file.")
    file_kinds = {file.kind for source in sources for file in source.files}
    stores = [store for source in sources for store in source.stores]
    has_conversations = any(store.has_conversations for store in stores)
    # Not every store lists the record formats that it has read.
    assumed_formats = ["field"] if file_kinds & _RECORD_FILE_KINDS else []
    record_formats = {
        name for store in stores for name in store.metadata.get("used", assumed_formats)
    }
    # For each setting: whether the data that it applies to is present, and what that data is.
    requirements = {
        "field": ("field" in record_formats, "records with that field"),
        "raw_dtype": ("tokens" in file_kinds, "token file"),
        "prompt_field": ("pair" in record_formats, "such pairs"),
        "completion_field": ("pair" in record_formats, "such pairs"),
        "too_long": (has_conversations, "conversations"),
        "chat_template_kwargs": (has_conversations, "conversations"),
    }
    for name, (is_present, description) in requirements.items():
        if not is_present and getattr(data, name) != getattr(DataSettings(), name):
            log.warning(f"data.{name} has no effect: the data has no {description}.")


def _has_split_text_file(source: DataSource) -> bool:
    """Return whether `source` has text files, and more documents than files."""
    if not any(file.kind == "text" for file in source.files):
        return False
    document_count = sum_counts(source.stores, "documents") + sum_counts(source.stores, "blank")
    return document_count > len(source.files)


def _report_held_out_fraction(source: DataSource, held_out: DataSource, data: DataSettings) -> None:
    fraction = sum_counts(held_out.stores, "tokens") / sum_counts(source.stores, "tokens")
    if fraction > 3 * data.valid_share + 0.05:
        log.warning(
            f"data.valid_share takes whole documents, and these have {fraction:.0%} of the tokens "
            f"of {source.name}. data.separator splits text files into shorter ones."
        )


def _report_size(source: DataSource, data: DataSettings) -> None:
    name, stores = source.name, source.stores
    for action in ("dropped", "cut"):
        if count := sum_counts(stores, action):
            conversations = format_plural(count, "conversation")
            log.warning(f"{name}: {action} {conversations} over data.seq_len.")
    token_count = sum_counts(stores, "tokens")
    sequence_count = source.create_stream(data.seq_len, None).samples_per_epoch
    has_conversations = any(store.has_conversations for store in stores)
    unit = "conversation" if has_conversations else "document"
    documents = format_plural(sum_counts(stores, "documents"), unit)
    sequences = format_plural(sequence_count, "sequence")
    if has_conversations:
        sequences += f" with {1 - token_count / (sequence_count * data.seq_len):.1%} padding"
    log.info(f"{name}: {documents}, {token_count:,} tokens, {sequences}")
