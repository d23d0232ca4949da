"""File-backed tensors, of which only a fixed amount is resident at a time.

They are shared memory maps, so any operator can use them, and the kernel writes them back
asynchronously. A thread unmaps their pages whenever too many are resident, which loses no data.
"""

import bisect
import ctypes
import math
import mmap
import os
import tempfile
import threading
import weakref
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
from torch import Tensor

from shardwright.errors import RunError

RESIDENT_BYTES = 128 << 20
_READ_AHEAD_BYTES = 1 << 20  # the kernel truncates longer requests
_libc = ctypes.CDLL(None)


def _call_madvise(address: int, size: int, advice: int) -> None:
    """Call `madvise`. Unlike `mmap.madvise`, this releases the GIL."""
    page_offset = address % mmap.PAGESIZE
    _libc.madvise(
        ctypes.c_void_p(address - page_offset), ctypes.c_size_t(size + page_offset), advice
    )


def _count_resident_file_pages() -> int:
    return int(Path("/proc/self/statm").read_bytes().split()[2])


class MmapStorage:
    """Allocates tensors in unnamed files in `directory`."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self._mappings: weakref.WeakValueDictionary[int, mmap.mmap] = weakref.WeakValueDictionary()
        self._free_mappings: list[mmap.mmap] = []
        self._lock, self._reader = threading.Lock(), ThreadPoolExecutor(1)
        directory.mkdir(parents=True, exist_ok=True)
        stop_event = threading.Event()
        weakref.finalize(self, stop_event.set)
        threading.Thread(
            target=_limit_resident_pages, args=(self._mappings, self._lock, stop_event), daemon=True
        ).start()

    def allocate_zeros(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        if not (size := math.prod(shape) * dtype.itemsize):
            return torch.zeros(shape, dtype=dtype)
        return torch.frombuffer(self._create_mapping(size), dtype=dtype).view(shape)

    def allocate_temporary(self, size: int) -> Tensor:
        """Return `size` bytes whose file is reused once freed, as a new file's pages are slower."""
        self._free_mappings.sort(key=len)
        mapping = None
        if self._free_mappings:  # take the smallest that fits, or else replace the largest
            index = bisect.bisect_left(self._free_mappings, size, key=len)
            mapping = self._free_mappings.pop(min(index, len(self._free_mappings) - 1))
        if mapping is None or len(mapping) < size:
            mapping = self._create_mapping(size)
        view = memoryview(mapping)[:size]
        weakref.finalize(view, self._free_mappings.append, mapping)
        return torch.frombuffer(view, dtype=torch.uint8)

    def _create_mapping(self, size: int) -> mmap.mmap:
        try:
            # An unnamed file is deleted when its process exits, for any reason.
            with tempfile.TemporaryFile(dir=self.directory) as file:
                os.posix_fallocate(file.fileno(), 0, size)  # so a full disk is not a later SIGBUS
                mapping = mmap.mmap(file.fileno(), size)
        except OSError as error:
            raise RunError(
                f"train.offload_dir: cannot allocate {size / 1e6:,.0f} MB more in "
                f"{self.directory}: {error.strerror}"
            ) from None
        address = ctypes.addressof(ctypes.c_char.from_buffer(mapping))
        _call_madvise(address, size, mmap.MADV_HUGEPAGE)  # far fewer faults, where supported
        with self._lock:
            self._mappings[address] = mapping
        return mapping

    def read_ahead(self, tensors: Iterable[Tensor]) -> None:
        """Start reading `tensors` into the page cache."""
        self._reader.submit(
            _prefetch_ranges, [(tensor.data_ptr(), tensor.nbytes) for tensor in tensors]
        )


def _prefetch_ranges(ranges: list[tuple[int, int]]) -> None:
    for address, size in ranges:
        for start in range(0, size, _READ_AHEAD_BYTES):
            _call_madvise(address + start, min(_READ_AHEAD_BYTES, size - start), mmap.MADV_WILLNEED)


def _limit_resident_pages(
    mappings: weakref.WeakValueDictionary, lock: threading.Lock, stop_event: threading.Event
) -> None:
    baseline_pages = _count_resident_file_pages()  # libraries, and the token store
    while not stop_event.wait(0.02):
        if (_count_resident_file_pages() - baseline_pages) * mmap.PAGESIZE > RESIDENT_BYTES:
            with lock:
                # These references keep the addresses from being reused by other memory.
                live_mappings = list(mappings.items())
            while live_mappings:
                address, mapping = live_mappings.pop()
                _call_madvise(address, len(mapping), mmap.MADV_DONTNEED)
                del mapping
            baseline_pages = _count_resident_file_pages()
