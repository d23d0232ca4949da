"""This process's peak memory, and the settings of glibc's allocator."""

import ctypes
import resource
import sys

import torch

# The parameters of `mallopt`.
_TRIM_THRESHOLD = -1
_MMAP_THRESHOLD = -3
_MMAP_MAX = -4


def _set_malloc_option(option: int, value: int) -> None:
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(option, value)


def keep_freed_memory() -> None:
    """Keep large freed blocks in the heap, so that each step does not page-fault them again."""
    _set_malloc_option(_MMAP_MAX, 0)
    _set_malloc_option(_TRIM_THRESHOLD, -1)


def return_freed_memory() -> None:
    """Unmap large freed blocks, as fragmentation would cancel the savings of ZeRO-3 and offload."""
    _set_malloc_option(_MMAP_THRESHOLD, 4 << 20)


def get_peak_memory(device: torch.device) -> int:
    """Return the allocator's peak bytes on a GPU, or the process's peak resident set on a CPU."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak if sys.platform == "darwin" else peak * 1024
