"""Shortening of the stack dumps that `faulthandler` writes, for display in failure messages."""

import re

_MAX_FRAMES = 15
# Since Python 3.14, a fatal error's dump ends with a C stack, whose header this does not match.
_THREAD_HEADER = re.compile(r"^(?:Current thread|Thread) 0x.*\(most recent call first\):$", re.M)
_FRAME = re.compile(r"^  File .*$", re.M)


def parse_main_thread_frames(dump: str) -> list[str]:
    """Return the main thread's Python frames in the last dump of `dump`, innermost last."""
    frames = _FRAME.findall(_THREAD_HEADER.split(dump)[-1])  # the main thread is dumped last
    frames = [frame for frame in frames if "torch/nn/modules/module.py" not in frame]
    return frames[:_MAX_FRAMES][::-1]
