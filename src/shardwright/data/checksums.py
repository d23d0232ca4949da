"""Memory-mapped arrays that verify the checksum of each block when it is first read."""

import contextlib
import functools
import math
import time
from collections.abc import Iterable
from pathlib import Path
from typing import Any, Literal

import numpy as np
import xxhash

from shardwright.errors import RunError

BLOCK_BYTES = 1 << 16  # part of the store format
SUSPECT_MARKER = "suspect"  # a store with this file is verified in full when it is next opened
_READ_BYTES = 1 << 23
_STAT_INTERVAL_SECONDS = 1.0


class DamagedStoreError(RunError):
    """A file of the token store in `directory` does not have the content that was written."""

    def __init__(self, directory: Path, reason: str) -> None:
        super().__init__(directory, reason)
        self.directory = directory
        self.reason = reason

    def __str__(self) -> str:
        return (
            f"the token store {self.directory} is damaged: {self.reason}. "
            "Run the same command again: it rebuilds the store from the data files."
        )


class ChecksumWriter:
    """Writes the XXH3-64 of each block of a byte stream to `path`, as little-endian uint64."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._pending = b""  # the incomplete last block
        path.write_bytes(b"")

    def update(self, content: bytes) -> None:
        view = memoryview(self._pending + content)
        end = len(view) - len(view) % BLOCK_BYTES
        self._append_checksums(
            view[start : start + BLOCK_BYTES] for start in range(0, end, BLOCK_BYTES)
        )
        self._pending = bytes(view[end:])

    def finish(self) -> None:
        self._append_checksums([self._pending] if self._pending else [])

    def _append_checksums(self, blocks: Iterable[bytes | memoryview]) -> None:
        with self._path.open("ab") as file:
            file.write(np.array(list(map(xxhash.xxh3_64_intdigest, blocks)), "<u8").data)


def get_checksum_path(array_path: Path) -> Path:
    return array_path.with_suffix(".xxh3")


def write_checksums(array_path: Path) -> str:
    """Write the block checksums of a file, and return its `compute_file_checksum` in one pass."""
    writer = ChecksumWriter(get_checksum_path(array_path))
    file_hash = xxhash.xxh3_128()
    with array_path.open("rb") as file:
        while content := file.read(_READ_BYTES):
            writer.update(content)
            file_hash.update(content)
    writer.finish()
    return file_hash.hexdigest()


class VerifiedArray:
    """A read-only 1-D array of the store in `directory`, with a part of `ndarray`'s interface.

    Each read verifies the blocks that it touches, unless this process has verified them since the
    file was last modified. `checksum_path` is None for a store that has no checksums. With
    `value_range`, `take` also checks that every value is in it.
    """

    def __init__(
        self,
        directory: Path,
        path: Path,
        dtype: str,
        length: int,
        checksum_path: Path | None,
        header_bytes: int = 0,
        value_range: range | None = None,
    ) -> None:
        self.directory = directory
        self.path = path
        self.dtype = np.dtype(dtype)
        self.length = length
        self.checksum_path = checksum_path
        self.header_bytes = header_bytes
        self.value_range = value_range
        self.nbytes = length * self.dtype.itemsize
        self._block_length = BLOCK_BYTES // self.dtype.itemsize
        self._block_count = math.ceil(self.nbytes / BLOCK_BYTES)
        self._reset_verification(None)
        self._next_stat_time = -math.inf

    def __reduce__(self) -> tuple[Any, ...]:
        location = self.directory, self.path, self.dtype.str, self.length, self.checksum_path
        return VerifiedArray, (*location, self.header_bytes, self.value_range)

    def __len__(self) -> int:
        return self.length

    def __getitem__(self, index: int | np.integer | slice) -> Any:
        values = self._get_values()
        if self._unverified_count:
            if isinstance(index, slice):
                span = range(self.length)[index]
            else:
                position = range(self.length)[index]
                span = range(position, position + 1)
            if span:
                low, high = sorted((span[0], span[-1]))
                self._verify_blocks(
                    range(low // self._block_length, high // self._block_length + 1)
                )
        return values[index]

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.array(self[:], dtype, copy=copy)

    def tolist(self) -> list[int]:
        return self[:].tolist()

    def take(self, indices: np.ndarray, mode: Literal["raise", "clip"] = "raise") -> np.ndarray:
        values = self._get_values().take(indices, mode=mode)
        if self._unverified_count:
            blocks = indices // self._block_length
            is_verified = self._verified.take(blocks, mode=mode)
            if not is_verified.all():
                blocks = np.unique(blocks[~is_verified])
                self._verify_blocks(np.minimum(blocks, self._block_count - 1).tolist())
        if self.value_range is not None and values.size:
            lowest = int(values.min()) if self.dtype.kind == "i" else 0
            for value in (lowest, int(values.max())):
                if value not in self.value_range:
                    raise self._report_damage(
                        f"{self.path} has id {value}, outside the model's vocabulary of "
                        f"{self.value_range.stop}"
                    )
        return values

    def searchsorted(self, value: int, side: Literal["left", "right"] = "left") -> int:
        """Search, and verify only the two entries around the result, which determine it."""
        index = int(self._get_values().searchsorted(value, side))
        self[max(index - 1, 0) : index + 1]  # the read verifies the blocks
        return index

    def verify_all(self) -> None:
        self._get_values()
        self._verify_blocks(range(self._block_count))

    def check_sizes(self) -> tuple[int, int]:
        """Check both files' sizes, and return the array file's inode and modification time."""
        expected_sizes = {self.checksum_path: 8 * self._block_count} if self.checksum_path else {}
        expected_sizes[self.path] = self.header_bytes + self.nbytes  # last, for `status` below
        for path, expected in expected_sizes.items():
            try:
                status = path.stat()
            except FileNotFoundError:
                raise self._report_damage(f"{path} is missing") from None
            if status.st_size != expected:
                raise self._report_damage(f"{path} has {status.st_size:,} bytes, not {expected:,}")
        return status.st_ino, status.st_mtime_ns

    def _reset_verification(self, file_version: tuple[int, int] | None) -> None:
        self._file_version = file_version
        self._verified = np.zeros(self._block_count, bool)
        self._unverified_count = self._block_count if self.checksum_path else 0

    def _get_values(self) -> np.ndarray:
        """Return the unverified memory map, and check periodically whether the file has changed."""
        if (now := time.monotonic()) > self._next_stat_time:
            if (file_version := self.check_sizes()) != self._file_version:
                self._reset_verification(file_version)
            self._next_stat_time = now + _STAT_INTERVAL_SECONDS
        return _map_files(self, self._file_version)[0]

    def _verify_blocks(self, blocks: Iterable[int]) -> None:
        if not self._unverified_count:
            return
        values, checksums = _map_files(self, self._file_version)
        for block in blocks:
            if self._verified[block]:
                continue
            content = values[block * self._block_length : (block + 1) * self._block_length]
            if xxhash.xxh3_64_intdigest(content.data) != int(checksums[block]):
                offset = self.header_bytes + block * BLOCK_BYTES
                raise self._report_damage(f"{self.path} has a wrong checksum at byte {offset:,}")
            self._verified[block] = True
            self._unverified_count -= 1

    def _report_damage(self, reason: str) -> DamagedStoreError:
        """Mark the store for a full verification, and return the error to raise."""
        with contextlib.suppress(OSError):
            (self.directory / SUSPECT_MARKER).touch()
        return DamagedStoreError(self.directory, reason)


@functools.lru_cache(maxsize=256)  # a map holds its file open, and a corpus may have thousands
def _map_files(array: VerifiedArray, file_version: object) -> tuple[np.ndarray, np.ndarray]:
    """Return the values and the checksums of `array`. `file_version` only keys the cache."""
    values, checksums = np.empty(0, array.dtype), np.empty(0, "<u8")
    if array.length:
        values = np.memmap(array.path, array.dtype, "r", array.header_bytes, (array.length,))
        if array.checksum_path:
            checksums = np.memmap(array.checksum_path, "<u8", "r")
    return np.asarray(values), np.asarray(checksums)
