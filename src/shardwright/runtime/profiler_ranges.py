"""Named ranges for `torch.profiler`, which are recorded only in the steps of `log.profile`.

`observe/trace_analysis.py` attributes time by their labels. Like the profiler itself, the switch
is process-wide.
"""

import contextlib
from collections.abc import Iterator

from torch.profiler import record_function

_name_prefix: str | None = None


@contextlib.contextmanager
def enable_ranges(name_prefix: str) -> Iterator[None]:
    """Record ranges in the block, each named `name_prefix` + label. All ranks must enter it."""
    global _name_prefix
    _name_prefix = name_prefix
    try:
        yield
    finally:
        _name_prefix = None


def is_profiling() -> bool:
    """Return whether ranges are enabled. During a step, the result is the same on all ranks."""
    return _name_prefix is not None


@contextlib.contextmanager
def record_range(label: str) -> Iterator[None]:
    """Record the block, or the decorated function, as a range if ranges are enabled."""
    if _name_prefix is None:
        yield
    else:
        with record_function(_name_prefix + label):
            yield
