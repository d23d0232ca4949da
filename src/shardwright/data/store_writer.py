"""Tokenizing data files into a token store, resumably."""

import contextlib
import dataclasses
import json
import logging
import os
import shutil
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from shardwright import files
from shardwright.data.cache import PROGRESS_NAME, locate_store, open_cached_store
from shardwright.data.checksums import DamagedStoreError
from shardwright.data.discovery import DataFile
from shardwright.data.errors import TransientInputError
from shardwright.data.readers import READER_VERSION, RecordReader, is_plain_text
from shardwright.data.records import RECORD_FORMAT_VERSION, TextRecord
from shardwright.data.snapshot import SourceSnapshot
from shardwright.data.store import CHUNK_ELEMENTS, STORE_FORMAT, TokenStore, append_array
from shardwright.data.tokenize import BatchTokenizer, TokenizationState, TokenizedBatch
from shardwright.data.tokenizer import Tokenizer
from shardwright.errors import InputError
from shardwright.permissions import restrict_directory
from shardwright.settings.data import DataSettings

log = logging.getLogger(__name__)

SAVE_INTERVAL_SECONDS = 10
_LOG_INTERVAL_SECONDS = 10
REVISION = [READER_VERSION, RECORD_FORMAT_VERSION]  # of the code that converts files to tokens
# The fields of `TokenizationState` that are only needed to resume. The others become metadata.
_POSITION_FIELDS = ("position", "text", "repeated", "first")
# The values that stand for uncompressed text and JSON files in a cache key, since release 0.1.
_KEY_VALUE_BY_KIND = {"text": False, "json": True}


def open_store(
    setting: str,
    data_files: Sequence[DataFile],
    data: DataSettings,
    tokenizer: Tokenizer | None,
    vocab_size: int,
    accept_outdated: bool = False,
) -> TokenStore:
    """Return the token store for `data_files`, tokenizing them unless it is cached.

    A store of an earlier `REVISION` may have different tokens. It is returned only with
    `accept_outdated`. Otherwise a new store is built, and the outdated one is kept for the runs
    that started on it.
    """
    cache_directory = Path(data.cache)
    snapshot = SourceSnapshot(setting, data_files, cache_directory)
    key = _build_cache_key(snapshot, data, tokenizer, vocab_size)
    revised_key = [*key, REVISION]
    try:
        store = TokenStore(locate_store(cache_directory, key))
        is_outdated = not accept_outdated and (
            locate_store(cache_directory, revised_key).exists()
            or not _is_current(store, data_files, data, vocab_size)
        )
    except DamagedStoreError:  # also raised if the store does not exist
        is_outdated = locate_store(cache_directory, revised_key).exists()

    def write_arrays(directory: Path) -> dict[str, Any]:
        try:
            return _tokenize_files(directory, setting, snapshot, data, tokenizer, vocab_size)
        except InputError:
            snapshot.check_local_files()  # report a concurrent write, not the incomplete record
            raise

    is_local = not any(file.filesystem or file.is_private for file in data_files)
    source_paths = snapshot.local_paths if is_local else None
    if is_outdated:
        with contextlib.suppress(FileNotFoundError):
            restrict_directory(locate_store(cache_directory, key), source_paths)
        key = revised_key
    return open_cached_store(
        cache_directory, key, write_arrays, source_paths, vocab_size=vocab_size
    )


def _build_cache_key(
    snapshot: SourceSnapshot, data: DataSettings, tokenizer: Tokenizer | None, vocab_size: int
) -> list[Any]:
    """Return all inputs that determine a store's content.

    Options are omitted while they have their defaults, so that older stores keep their keys.
    """
    data_files = snapshot.data_files
    kinds = [file.kind + file.compression for file in data_files]
    key = [
        STORE_FORMAT,
        snapshot.content_hash,
        [_KEY_VALUE_BY_KIND.get(kind, kind) for kind in kinds],
        [data.field, data.separator, tokenizer.cache_key if tokenizer else None, vocab_size],
    ]
    options = [
        data.prompt_field,
        data.completion_field,
        data.chat_template == "none",
        data.bad_records == "skip",
        [(index, file.version) for index, file in enumerate(data_files) if file.filesystem],
    ]
    if any(options):
        key += options
    # These are serialized here, because the order of an object's keys can affect a chat template.
    if data.chat_template_kwargs or data.ignore_fields:
        key.append(json.dumps([data.chat_template_kwargs, sorted(data.ignore_fields)]))
    return key


def _is_current(
    store: TokenStore, data_files: Sequence[DataFile], data: DataSettings, vocab_size: int
) -> bool:
    """Return whether the current `REVISION` would write the same tokens as `store` has.

    A store that records no revision is current if it holds text that every revision reads alike.
    """
    metadata = store.metadata
    if "revision" in metadata:
        return metadata["revision"] == REVISION
    text_files = [file for file in data_files if file.kind == "text"]
    record_files = [file for file in data_files if file.kind != "text"]
    record_kinds = set(metadata.get("used", ["field"]))
    return (
        not (metadata.get("whole") or metadata.get("labels"))
        and (record_kinds == {"field"} or not record_files)
        and not any(file.kind in ("csv", "tsv") for file in data_files)
        and all(is_plain_text(file, data, vocab_size) for file in text_files)
        and _has_only_text(store, record_files, data, vocab_size)
    )


def _has_only_text(
    store: TokenStore, record_files: Sequence[DataFile], data: DataSettings, vocab_size: int
) -> bool:
    """Return whether every record of `record_files` is still accepted as plain text.

    Earlier revisions ignored fields next to the text that are now rejected, such as an image. The
    records are read once for each revision: a marker file in `store` caches a true result.
    """
    marker = store.directory / f"revision-{'-'.join(map(str, REVISION))}"
    if not record_files or marker.exists():
        return True
    log.info(f"Checking the records of the token store {store.directory}")
    reader = RecordReader(record_files, data, vocab_size)
    if not all(isinstance(record, TextRecord) for _, record in reader):
        return False
    with contextlib.suppress(OSError):  # the cache may be read-only
        marker.touch()
    return True


def _tokenize_files(
    directory: Path,
    setting: str,
    snapshot: SourceSnapshot,
    data: DataSettings,
    tokenizer: Tokenizer | None,
    vocab_size: int,
) -> dict[str, Any]:
    """Write the arrays to `directory`, resuming from any saved progress. Return the metadata."""
    dtype = "<u2" if vocab_size <= 1 << 16 else "<i4"
    total_bytes = sum(file.size for file in snapshot.data_files)
    metadata, state, has_target = _restore_progress(directory)
    resume_note = f", resuming after {metadata['tokens']:,} tokens" if metadata["tokens"] else ""
    log.info(f"{setting}: tokenizing {total_bytes / 1e6:,.1f} MB{resume_note}")

    reader = RecordReader(snapshot.data_files, data, vocab_size, state.position)
    last_save_time = time.monotonic()
    first_unchecked_file = state.position[0]
    with _report_progress(setting, total_bytes) as update_progress:
        for batch in BatchTokenizer(reader, tokenizer, state):
            if batch.labels is not None and not metadata["labels"]:
                _backfill_labels(directory, metadata["tokens"], dtype)
                metadata["labels"] = True
            remaining_bytes = _estimate_remaining_bytes(metadata, batch, dtype, total_bytes)
            _check_disk_space(directory, setting, remaining_bytes)
            _append_batch(directory, metadata, batch, dtype)
            has_target = has_target or batch.has_target
            update_progress(batch.bytes_read, metadata["tokens"])
            if batch.state and time.monotonic() - last_save_time >= SAVE_INTERVAL_SECONDS:
                file_index = batch.state.position[0]
                snapshot.check_local_files(slice(first_unchecked_file, file_index + 1))
                _save_progress(directory, metadata, batch.state, has_target)
                last_save_time = time.monotonic()
                first_unchecked_file = file_index
    snapshot.check_unchanged()
    if not has_target:
        raise InputError(f"{setting} {_describe_missing_targets(metadata, state)}")
    statistics = {
        name: value
        for name, value in dataclasses.asdict(state).items()
        if name not in _POSITION_FIELDS
    }
    return metadata | statistics | {"dtype": dtype}


def _backfill_labels(directory: Path, token_count: int, dtype: str) -> None:
    """Start `labels.bin` with the `token_count` tokens so far, which are their own labels."""
    for first in range(0, token_count, CHUNK_ELEMENTS):
        byte_offset = first * np.dtype(dtype).itemsize
        ids = np.fromfile(directory / "tokens.bin", dtype, CHUNK_ELEMENTS, offset=byte_offset)
        append_array(directory / "labels.bin", ids, "<i4")


def _append_batch(
    directory: Path, metadata: dict[str, Any], batch: TokenizedBatch, dtype: str
) -> None:
    """Append `batch` to the arrays in `directory`, and update the counts in `metadata`."""
    append_array(directory / "tokens.bin", batch.ids, dtype)
    append_array(directory / "offsets.bin", metadata["tokens"] + batch.document_ends)
    if metadata["labels"]:
        labels = batch.ids if batch.labels is None else batch.labels
        append_array(directory / "labels.bin", labels, "<i4")
    metadata["tokens"] += len(batch.ids)
    metadata["documents"] += len(batch.document_ends)


def _describe_missing_targets(metadata: dict[str, Any], state: TokenizationState) -> str:
    if metadata["tokens"] > metadata["documents"]:
        description = "has no targets: every label is -100"
    elif state.blank > 1:
        description = f"is empty: {state.blank:,} records have no text or answer"
    else:
        description = "is empty"
    if state.bad:
        description += f"; skipped {state.first_bad}"
    return description


def _save_progress(
    directory: Path, metadata: dict[str, Any], state: TokenizationState, has_target: bool
) -> None:
    sizes = {path.name: path.stat().st_size for path in directory.glob("*.bin")}
    for name in sizes:
        files.sync_to_disk(directory / name)
    progress = {
        "about": metadata,
        "state": dataclasses.asdict(state),
        "has_target": has_target,
        "sizes": sizes,
    }
    files.write_atomically(directory / PROGRESS_NAME, files.serialize_json(progress))


def _restore_progress(directory: Path) -> tuple[dict[str, Any], TokenizationState, bool]:
    """Truncate the arrays to the last `_save_progress`, and return the values that it saved.

    If there is no usable progress file, `directory` is reset to an empty store.
    """
    with contextlib.suppress(InputError, FileNotFoundError, KeyError, TypeError, AttributeError):
        progress = files.read_json(directory / PROGRESS_NAME)
        sizes = progress["sizes"]
        is_complete = all((directory / name).stat().st_size >= size for name, size in sizes.items())
        if is_complete and progress["about"]["revision"] == REVISION:
            for path in directory.glob("*.bin"):
                os.truncate(path, sizes.get(path.name, 0))
            return progress["about"], TokenizationState(**progress["state"]), progress["has_target"]
    for path in list(directory.iterdir()):
        path.unlink()
    append_array(directory / "offsets.bin", [0])
    metadata = {"revision": REVISION, "tokens": 0, "documents": 0, "labels": False}
    return metadata, TokenizationState(), False


def _estimate_remaining_bytes(
    metadata: dict[str, Any], batch: TokenizedBatch, dtype: str, total_input_bytes: int
) -> float:
    """Extrapolate from the input read so far to the bytes still to write, including `batch`."""
    bytes_per_token = np.dtype(dtype).itemsize + (4 if metadata["labels"] else 0)
    written_bytes = metadata["tokens"] * bytes_per_token + metadata["documents"] * 8
    batch_bytes = len(batch.ids) * bytes_per_token + len(batch.document_ends) * 8
    scale = max(1, total_input_bytes / max(batch.bytes_read, 1))
    return (written_bytes + batch_bytes) * scale - written_bytes


def _check_disk_space(directory: Path, setting: str, required_bytes: float) -> None:
    free_bytes = shutil.disk_usage(directory).free
    if required_bytes > free_bytes:
        raise TransientInputError(
            f"data.cache: {setting} needs about {required_bytes / 1e6:,.0f} MB more in "
            f"{directory.parents[1]}, which has {free_bytes / 1e6:,.0f} MB free; "
            "free disk space, or set data.cache to another directory"
        )


@contextlib.contextmanager
def _report_progress(setting: str, total_bytes: int) -> Iterator[Callable[[int, int], None]]:
    """Yield a callback that takes the bytes read and the tokens written.

    It updates a progress bar on a terminal, and otherwise logs a line periodically.
    """
    if sys.stderr.isatty() and log.isEnabledFor(logging.INFO):
        from rich.console import Console
        from rich.progress import Progress

        with Progress(console=Console(stderr=True), transient=True, refresh_per_second=2) as bar:
            task = bar.add_task(setting, total=total_bytes or None)

            def update_bar(bytes_read: int, token_count: int) -> None:
                bar.update(task, completed=bytes_read, description=f"{token_count:,} tokens")

            yield update_bar
        return
    last_log_time = time.monotonic()

    def log_progress(bytes_read: int, token_count: int) -> None:
        nonlocal last_log_time
        if time.monotonic() - last_log_time > _LOG_INTERVAL_SECONDS:
            fraction = bytes_read / max(total_bytes, bytes_read, 1)
            log.info(f"{setting}: {fraction:.0%}, {token_count:,} tokens so far")
            last_log_time = time.monotonic()

    yield log_progress
