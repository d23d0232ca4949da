"""Writing tensor slices to safetensors files, and reading them back with any other slicing.

A file's `offsets` metadata has the offset of each of its slices in the unsharded tensor. A file
without it, such as a Hugging Face weight file, holds unsharded tensors.
"""

import contextlib
import itertools
import json
import shutil
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
import xxhash
from safetensors import SafetensorError, safe_open
from torch import Tensor

from shardwright import files
from shardwright.checkpoint.manifest import FileChecksum
from shardwright.checkpoint.remote import DTYPE_CODES, RemoteFile
from shardwright.errors import InputError, TransientError

_CHUNK_ELEMENTS = 1 << 24
_FLOAT_DTYPE_CODES = ("F64", "F32", "F16", "BF16")


class TensorSlice(NamedTuple):
    """The rectangular region of the tensor `name` that starts at `offset`, with its values."""

    name: str
    tensor: Tensor
    offset: tuple[int, ...]


def _split_rows(tensor: Tensor) -> tuple[Tensor, ...]:
    """Return views of consecutive rows, each of at most `_CHUNK_ELEMENTS` or one row."""
    return tensor.split(max(1, _CHUNK_ELEMENTS * len(tensor) // max(tensor.numel(), 1)))


def split_slice(tensor_slice: TensorSlice) -> Iterator[TensorSlice]:
    """Yield views of `tensor_slice` that are small enough to copy."""
    row, *other_offsets = tensor_slice.offset
    for chunk in _split_rows(tensor_slice.tensor):
        yield TensorSlice(tensor_slice.name, chunk, (row, *other_offsets))
        row += len(chunk)


def sort_by_item_size(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Return `tensors` with the widest dtypes first, so that all are aligned in a file."""
    return dict(sorted(tensors.items(), key=lambda item: -item[1].itemsize))


def write_chunks(
    path: Path, templates: Mapping[str, Tensor], chunks: Iterable[Tensor], metadata: dict[str, str]
) -> FileChecksum:
    """Write a safetensors file with the shapes and dtypes of `templates` and the data of `chunks`.

    `templates` must be in the order of `sort_by_item_size`. Unlike the `safetensors` writer, this
    needs only one chunk in memory at a time.
    """
    header = _build_header(templates, metadata)
    data_blocks: Iterator[Any] = (
        chunk.cpu().contiguous().view(-1).view(torch.uint8).numpy().data for chunk in chunks
    )
    checksum = xxhash.xxh3_128()
    byte_count = 0
    with _open_for_writing(path) as file:
        for block in itertools.chain([header], data_blocks):
            file.write(block)
            checksum.update(block)
            byte_count += len(block)
    return FileChecksum(bytes=byte_count, xxh3_128=checksum.hexdigest())


def _build_header(templates: Mapping[str, Tensor], metadata: dict[str, str]) -> bytes:
    entries: dict[str, object] = {"__metadata__": metadata}
    offset = 0
    for name, template in templates.items():
        entries[name] = {
            "dtype": DTYPE_CODES[template.dtype],
            "shape": template.shape,
            "data_offsets": (offset, offset + template.nbytes),
        }
        offset += template.nbytes
    header = json.dumps(entries).encode()
    header += b" " * (-len(header) % 8)  # aligns the data to 8 bytes
    return len(header).to_bytes(8, "little") + header


def copy_file(source: Path, checksum: FileChecksum, destination: Path) -> FileChecksum:
    """Copy `source`, whose `checksum` is known, to `destination`, and return `checksum`."""
    with source.open("rb") as source_file, _open_for_writing(destination) as destination_file:
        shutil.copyfileobj(source_file, destination_file, 1 << 20)
    return checksum


@contextlib.contextmanager
def _open_for_writing(path: Path) -> Iterator[Any]:
    """Yield a binary file, and sync it on exit. Raises TransientError if writing fails.

    An existing file is overwritten in place: on tmpfs, allocating pages costs more than the copy.
    """
    try:
        is_reused = not files.is_remote(path) and path.exists()
        with path.open("r+b" if is_reused else "wb") as file:
            yield file
            if is_reused:
                file.truncate()
        files.sync_to_disk(path)
    except OSError as error:
        raise TransientError(f"cannot write {path}: {error}") from None


def write_tensors(
    path: Path, tensors: Mapping[str, Tensor], metadata: dict[str, str]
) -> FileChecksum:
    tensors = sort_by_item_size(tensors)
    chunks = [chunk for tensor in tensors.values() for chunk in _split_rows(tensor)]
    return write_chunks(path, tensors, chunks, metadata)


def write_slices(path: Path, slices: Sequence[TensorSlice]) -> FileChecksum:
    offsets = {tensor_slice.name: tensor_slice.offset for tensor_slice in slices}
    tensors = {tensor_slice.name: tensor_slice.tensor for tensor_slice in slices}
    return write_tensors(path, tensors, {"offsets": json.dumps(offsets)})


def open_file(path: Path) -> Any:
    try:
        return RemoteFile(path) if files.is_remote(path) else safe_open(path, "pt")
    except (SafetensorError, OSError) as error:
        raise InputError(f"{path} is not a readable safetensors file: {error}") from None


def read_slices(paths: Iterable[Path], slices: Sequence[TensorSlice], location: object) -> None:
    """Fill `slices` from the stored slices that overlap them, opening `paths` only until done.

    Raises InputError, naming `location`, if the files do not cover every element.
    """
    requested_chunks: dict[str, list[TensorSlice]] = {}
    for tensor_slice in slices:
        if tensor_slice.tensor.numel():
            requested_chunks.setdefault(tensor_slice.name, []).extend(split_slice(tensor_slice))
    missing_counts = {
        name: sum(chunk.tensor.numel() for chunk in chunks)
        for name, chunks in requested_chunks.items()
    }
    for path in paths:
        if not missing_counts:
            break
        file = open_file(path)
        mapped_count = 0
        offsets = json.loads((file.metadata() or {}).get("offsets", "{}"))
        for name in sorted(missing_counts.keys() & file.keys()):
            dtype_code = file.get_slice(name).get_dtype()
            expects_float = requested_chunks[name][0].tensor.is_floating_point()
            if expects_float and dtype_code not in _FLOAT_DTYPE_CODES:
                raise InputError(f"{path}: {name} is {dtype_code}, a quantized type")
            for chunk in requested_chunks[name]:
                if mapped_count >= _CHUNK_ELEMENTS:  # remapping releases the pages already read
                    file = open_file(path)
                    mapped_count = 0
                copied_count = _copy_overlap(file.get_slice(name), offsets.get(name), chunk)
                mapped_count += copied_count
                missing_counts[name] -= copied_count
            if not missing_counts[name]:
                del missing_counts[name]
    if missing_counts:
        raise InputError(f"{location} lacks all or part of the tensor {next(iter(missing_counts))}")


def _copy_overlap(stored: Any, stored_offset: list[int] | None, target: TensorSlice) -> int:
    """Copy the intersection of `stored` and `target`, and return its number of elements."""
    source_index = []
    target_index = []
    for axis, stored_size in enumerate(stored.get_shape()):
        stored_start = stored_offset[axis] if stored_offset else 0
        target_start = target.offset[axis]
        start = max(stored_start, target_start)
        stop = min(stored_start + stored_size, target_start + target.tensor.shape[axis])
        if start >= stop:
            return 0
        source_index.append(slice(start - stored_start, stop - stored_start))
        target_index.append(slice(start - target_start, stop - target_start))
    return target.tensor[tuple(target_index)].copy_(stored[tuple(source_index)]).numel()
