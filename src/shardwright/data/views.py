"""Views: stores that select or reorder the documents of a parent store without copying tokens."""

import bisect
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from shardwright.data.cache import open_cached_store
from shardwright.data.records import NO_TARGET
from shardwright.data.shuffle import hash_integers
from shardwright.data.store import CHUNK_ELEMENTS, METADATA_NAME, TokenStore, append_array
from shardwright.errors import InputError

WINDOW_DOCUMENTS = 1 << 14  # consecutive conversations that are packed together

# The alternatives to a larger `data.seq_len`, by the current value of `data.too_long`.
_TOO_LONG_HINTS = {
    "stop": ", or set data.too_long to drop or cut",
    "drop": ", or set data.too_long to cut",
    "cut": "",
}


def split_store(
    store: TokenStore, valid_fraction: float, held_out: bool, cache_directory: Path
) -> TokenStore:
    """Return the validation documents of `store` if `held_out`, or else its training documents.

    The split is stratified and independent of the run's seed: the documents are divided into
    nearly equal ranges, and one document of each range is held out.
    """
    document_count = store.document_count
    range_count = max(1, round(document_count * valid_fraction))

    def compute_range_starts(range_indices: np.ndarray) -> np.ndarray:
        return (range_indices * document_count + range_count - 1) // range_count

    def write_arrays(directory: Path) -> dict[str, Any]:
        view = _ViewWriter(directory, store)
        for first_document, starts, lengths in _iterate_chunks(store, CHUNK_ELEMENTS):
            document_indices = first_document + np.arange(len(starts))
            range_indices = document_indices * range_count // document_count
            range_starts = compute_range_starts(range_indices)
            range_lengths = compute_range_starts(range_indices + 1) - range_starts
            hashes = (hash_integers(range_indices, 0) >> np.uint64(1)).astype(np.int64)
            is_held_out = document_indices == range_starts + hashes % range_lengths
            is_kept = is_held_out == held_out
            view.add_documents(starts[is_kept], lengths[is_kept])
        return view.metadata

    key = ["split", store.hash, store.has_conversations, range_count, held_out]
    return _open_view(cache_directory, key, write_arrays, store)


def pack_conversations(
    store: TokenStore, seq_len: int, too_long: str, cache_directory: Path, source_name: str
) -> TokenStore:
    """Return a view that packs conversations into sequences, without splitting any across two.

    `too_long` is the value of `data.too_long`. With `cut`, a conversation is still dropped if it
    has no target after truncation.
    """

    def write_arrays(directory: Path) -> dict[str, Any]:
        view = _ViewWriter(directory, store)
        sequences_path = directory / "sequences.bin"
        append_array(sequences_path, [0])
        counts = {"sequences": 0, "dropped": 0, "cut": 0}
        max_length = 0
        for _, starts, lengths in _iterate_chunks(store, WINDOW_DOCUMENTS):
            max_length = max(max_length, int(lengths.max()))
            is_kept = lengths <= seq_len
            if too_long == "cut":
                for index in np.flatnonzero(~is_kept):
                    targets = store.labels[starts[index] + 1 : starts[index] + seq_len]
                    is_kept[index] = (targets != NO_TARGET).any()
                    counts["cut"] += int(is_kept[index])
            counts["dropped"] += int((~is_kept).sum())
            starts = starts[is_kept]
            lengths = np.minimum(lengths[is_kept], seq_len)
            order, sequence_ends = _pack_sequences(lengths.tolist(), seq_len)
            earlier_documents = view.metadata["documents"]
            append_array(sequences_path, [earlier_documents + end for end in sequence_ends])
            view.add_documents(starts[order], lengths[order])
            counts["sequences"] += len(sequence_ends)
        if counts["dropped"] and (too_long == "stop" or not counts["sequences"]):
            raise InputError(
                f"{source_name}: {counts['dropped']:,} of {store.document_count:,} conversations "
                f"are longer than data.seq_len = {seq_len}, the longest {max_length:,} tokens; "
                f"increase data.seq_len{_TOO_LONG_HINTS[too_long]}"
            )
        return view.metadata | counts

    key = ["whole", store.hash, seq_len, too_long]
    return _open_view(cache_directory, key, write_arrays, store)


def _open_view(
    cache_directory: Path,
    key: object,
    write_arrays: Callable[[Path], dict[str, Any]],
    parent: TokenStore,
) -> TokenStore:
    """Return the cached view for `key`, which is no more readable than `parent`."""
    source_paths = [parent.directory / METADATA_NAME]
    return open_cached_store(cache_directory, key, write_arrays, source_paths, parent)


def _pack_sequences(lengths: list[int], seq_len: int) -> tuple[list[int], list[int]]:
    """Return an order of the documents, and the indices in that order at which sequences end.

    A sequence takes the longest remaining document, then random ones while a document of median
    length would still fit after them, then the best fits. Best-fit decreasing alone leaves more
    padding, and groups documents of similar length.
    """
    remaining = sorted((length, index) for index, length in enumerate(lengths))
    random_values = hash_integers(np.arange(len(remaining)), 0).tolist()
    order: list[int] = []
    sequence_ends = []
    while remaining:
        capacity = seq_len
        candidate = len(remaining) - 1
        while candidate >= 0:
            length, document_index = remaining.pop(candidate)
            order.append(document_index)
            capacity -= length
            if not remaining:
                break
            candidate = random_values.pop() % len(remaining)
            median_length = remaining[len(remaining) // 2][0]
            if remaining[candidate][0] + median_length > capacity:
                candidate = bisect.bisect_left(remaining, (capacity + 1,)) - 1
        sequence_ends.append(len(order))
    return order, sequence_ends


def _iterate_chunks(
    store: TokenStore, chunk_documents: int
) -> Iterator[tuple[int, np.ndarray, np.ndarray]]:
    """Yield the index of each chunk's first document, and its documents' starts and lengths."""
    for first in range(0, store.document_count, chunk_documents):
        lengths = np.diff(store.offsets[first : first + chunk_documents + 1])
        yield first, store.starts[first : first + len(lengths)], lengths


class _ViewWriter:
    """Writes `starts.bin` and `offsets.bin` of a view, and accumulates its metadata."""

    def __init__(self, directory: Path, parent: TokenStore) -> None:
        self.directory = directory
        self.metadata: dict[str, Any] = {
            "documents": 0,
            "tokens": 0,
            "whole": parent.has_conversations,
        }
        append_array(directory / "offsets.bin", [0])

    def add_documents(self, starts: np.ndarray, lengths: np.ndarray) -> None:
        append_array(self.directory / "starts.bin", starts)
        append_array(self.directory / "offsets.bin", self.metadata["tokens"] + np.cumsum(lengths))
        self.metadata["documents"] += len(starts)
        self.metadata["tokens"] += int(lengths.sum())
