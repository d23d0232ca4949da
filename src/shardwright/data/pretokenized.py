"""Pretokenized files (Megatron, NumPy and raw), which are read in place.

Their stores hold only the document offsets and the block checksums.
"""

import logging
import math
import os
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

from shardwright import files
from shardwright.data.cache import open_cached_store
from shardwright.data.checksums import ChecksumWriter, get_checksum_path
from shardwright.data.discovery import DataFile, get_megatron_counterpart
from shardwright.data.errors import summarize_error
from shardwright.data.records import describe_invalid_id
from shardwright.data.store import CHUNK_ELEMENTS, STORE_FORMAT, TokenStore, append_array
from shardwright.errors import InputError
from shardwright.settings.data import DataSettings

log = logging.getLogger(__name__)

# The magic bytes, the version, the dtype code, the sequence count and the document count plus 1.
_INDEX_HEADER = struct.Struct("<9sQBQQ")
_DTYPE_BY_CODE = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}


class MegatronIndex:
    """A Megatron `.idx` file.

    The header is followed by each sequence's length (int32), each sequence's byte offset in the
    `.bin` file (int64), and the document boundaries as sequence indices (int64).
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        with path.open("rb") as file:
            header = file.read(_INDEX_HEADER.size).ljust(_INDEX_HEADER.size, b"\xff")
        magic, version, dtype_code, sequence_count, boundary_count = _INDEX_HEADER.unpack(header)
        if (magic, version) != (b"MMIDIDX\0\0", 1) or dtype_code not in _DTYPE_BY_CODE:
            raise InputError(f"{path} does not have the header of a Megatron index of token ids")
        if path.stat().st_size < _INDEX_HEADER.size + 12 * sequence_count + 8 * boundary_count:
            raise InputError(f"{path} is shorter than its header says")
        if not sequence_count:
            raise InputError(f"{path} is empty")
        self._sequence_count = sequence_count
        self._boundary_count = boundary_count
        self.dtype = np.dtype(_DTYPE_BY_CODE[dtype_code])
        self._lengths = self._map_section("<i4", 0, sequence_count)
        self._byte_offsets = self._map_section("<i8", 4 * sequence_count, sequence_count)
        self.token_count = int(self._lengths.sum(dtype=np.int64))

    def iterate_document_ends(self) -> Iterator[np.ndarray]:
        """Validate the index, and yield in chunks the token offsets at which documents end."""
        self._check_byte_offsets()
        sequence_count, item_bytes = self._sequence_count, self.dtype.itemsize
        all_boundaries = self._map_section("<i8", 12 * sequence_count, self._boundary_count)
        last_boundary = 0
        for first in range(0, self._boundary_count, CHUNK_ELEMENTS):
            boundaries = np.array(all_boundaries[first : first + CHUNK_ELEMENTS])
            is_decreasing = (np.diff(boundaries, prepend=last_boundary) < 0).any()
            if is_decreasing or boundaries[-1] > sequence_count:
                raise InputError(f"{self.path} is damaged: its documents are out of order")
            last_boundary = int(boundaries[-1])
            offsets = self._byte_offsets[np.minimum(boundaries, sequence_count - 1)] // item_bytes
            ends = np.where(boundaries < sequence_count, offsets, self.token_count)
            yield ends[1:] if first == 0 and boundaries[0] == 0 else ends
        # Megatron's GPT loader reads only the sequences, so a writer may omit the boundaries. Each
        # sequence after the last boundary is then a document.
        for first in range(last_boundary, sequence_count, CHUNK_ELEMENTS):
            chunk = slice(first, first + CHUNK_ELEMENTS)
            yield self._byte_offsets[chunk] // item_bytes + self._lengths[chunk]

    def _check_byte_offsets(self) -> None:
        """Raise `InputError` unless the sequences are contiguous in the `.bin` file."""
        earlier_tokens = 0
        for first in range(0, self._sequence_count, CHUNK_ELEMENTS):
            chunk = slice(first, first + CHUNK_ELEMENTS)
            lengths = self._lengths[chunk].astype(np.int64)
            expected = (earlier_tokens + np.cumsum(lengths) - lengths) * self.dtype.itemsize
            if lengths.min() < 0 or (expected != self._byte_offsets[chunk]).any():
                raise InputError(f"{self.path} is damaged: its offsets do not follow its lengths")
            earlier_tokens += int(lengths.sum())

    def _map_section(self, dtype: str, byte_offset: int, length: int) -> np.ndarray:
        """Memory-map the array that starts `byte_offset` bytes after the header."""
        if not length:
            return np.empty(0, dtype)
        return np.memmap(self.path, dtype, "r", _INDEX_HEADER.size + byte_offset, (length,))


def open_token_file(
    file: DataFile, data: DataSettings, eos_id: int | None, vocab_size: int
) -> TokenStore:
    """Return the store that reads `file` in place, indexing the file unless that is cached.

    `eos_id` ends the documents of a one-dimensional file that has no Megatron index.
    """
    path = Path(file.name).absolute()
    cache_directory = Path(data.cache)
    index_path = _find_megatron_index(path) if file.suffix == ".bin" else None
    source_paths = [path, index_path] if index_path else [path]
    content_hash = files.compute_content_hash(source_paths, cache_directory)
    read_options = None if index_path else [data.raw_dtype, eos_id]
    key = [[STORE_FORMAT, "in place", content_hash, file.suffix, read_options], vocab_size]

    def write_arrays(directory: Path) -> dict[str, Any]:
        log.info(f"Checking and indexing {path}")
        return _index_token_file(
            directory, path, index_path, content_hash, data.raw_dtype, eos_id, vocab_size
        )

    return open_cached_store(cache_directory, key, write_arrays, source_paths, path, vocab_size)


def _find_megatron_index(bin_path: Path) -> Path | None:
    index_path = Path(get_megatron_counterpart(str(bin_path)))
    return index_path if index_path.exists() else None


def _index_token_file(
    directory: Path,
    path: Path,
    index_path: Path | None,
    content_hash: str,
    raw_dtype: str,
    eos_id: int | None,
    vocab_size: int,
) -> dict[str, Any]:
    """Validate `path`, write its offsets and checksums to `directory`, and return the metadata."""
    megatron_index = MegatronIndex(index_path) if index_path else None
    dtype, header_bytes, shape = _read_layout(path, megatron_index, raw_dtype)
    token_count = int(np.prod(shape))
    file_bytes = path.stat().st_size
    expected_bytes = header_bytes + token_count * dtype.itemsize
    if file_bytes != expected_bytes:
        raise InputError(f"{path} has {file_bytes:,} bytes and should have {expected_bytes:,}")
    if token_count < 2:
        raise InputError(f"{path} is empty")

    offsets_path = directory / "offsets.bin"
    counts = {"documents": 0, "blank": 0, "tokens": 0}

    def add_documents(ends: np.ndarray) -> None:
        nonempty_ends = ends[np.diff(ends, prepend=counts["tokens"]) > 0]
        append_array(offsets_path, nonempty_ends)
        counts["blank"] += len(ends) - len(nonempty_ends)
        counts["documents"] += len(nonempty_ends)
        counts["tokens"] = int(ends.max(initial=counts["tokens"]))

    append_array(offsets_path, [0])
    if megatron_index:
        for ends in megatron_index.iterate_document_ends():
            add_documents(ends)

    checksum_writer = ChecksumWriter(get_checksum_path(directory / "tokens.bin"))
    file_hash = xxhash.xxh3_128(np.fromfile(path, np.uint8, header_bytes).tobytes())
    for first in range(0, token_count, CHUNK_ELEMENTS):
        ids = np.fromfile(path, dtype, CHUNK_ELEMENTS, offset=header_bytes + first * dtype.itemsize)
        if len(ids) != min(CHUNK_ELEMENTS, token_count - first):
            break  # The file has been truncated, which the hash comparison below reports.
        content = ids.tobytes()
        checksum_writer.update(content)
        file_hash.update(content)
        if ids.min() < 0 or ids.max() >= vocab_size:
            index = int(np.argmax((ids < 0) | (ids >= vocab_size)))
            reason = describe_invalid_id("id", ids[index], vocab_size)
            raise InputError(f"{path}, token {first + index + 1:,}: {reason}")
        if len(shape) == 2:  # each row is a document
            row_length = shape[1]
            first_row_end = (first // row_length + 1) * row_length
            add_documents(np.arange(first_row_end, first + len(ids) + 1, row_length))
        elif not megatron_index and eos_id is not None:
            add_documents(first + 1 + np.flatnonzero(ids == eos_id))
    checksum_writer.finish()

    file_hashes = [file_hash.hexdigest()]
    if index_path:
        file_hashes.append(files.compute_file_checksum(index_path))
    if files.compute_digest(file_hashes) != content_hash:
        raise InputError(
            f"{path} has changed since it was hashed: it is being written, or is damaged. "
            "Wait for its writer or restore it, then run the command again"
        )
    if counts["tokens"] < token_count:
        add_documents(np.array([token_count]))
    return {**counts, "dtype": dtype.str, "header": header_bytes, "labels": False}


def _read_layout(
    path: Path, megatron_index: MegatronIndex | None, raw_dtype: str
) -> tuple[np.dtype, int, tuple[int, ...]]:
    """Return the dtype of the token ids in `path`, the header's size in bytes, and their shape."""
    if megatron_index:
        return megatron_index.dtype, 0, (megatron_index.token_count,)
    with path.open("rb") as file:
        has_numpy_header = file.read(6) == b"\x93NUMPY"
    if has_numpy_header:
        try:
            array = np.load(path, mmap_mode="r", allow_pickle=False)
        except Exception as error:  # a corrupt header raises many exception types
            raise InputError(f"cannot read {path}: {summarize_error(error)}") from None
        if array.dtype.kind not in "iu" or array.ndim not in (1, 2) or array.flags.fnc:
            raise InputError(
                f"{path} holds {array.dtype} of shape {list(array.shape)}; token ids must be "
                "integers, in a 1-D array or a 2-D array in C order"
            )
        return array.dtype, array.offset, array.shape
    if raw_dtype == "none":
        if path.suffix.lower() == ".bin":
            missing = f"index {os.path.basename(get_megatron_counterpart(str(path)))}"
        else:
            missing = "NumPy header"
        raise InputError(f"{path} has no {missing}; if it holds raw token ids, set data.raw_dtype")
    dtype = np.dtype(raw_dtype).newbyteorder("<")
    return dtype, 0, (math.ceil(path.stat().st_size / dtype.itemsize),)
