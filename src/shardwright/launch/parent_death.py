"""Termination of a child's process group when its parent exits, for any reason.

The parent holds the only write end of a pipe, and the child holds the read end.
"""

import fcntl
import os
import signal
import sys


def kill_group_on_close(read_descriptor: int, process_group: int) -> None:
    """Have Linux send SIGKILL to `process_group` when the write end of the pipe is closed.

    The kernel sends the signal, so it also ends a child that is stopped or that holds the GIL.
    """
    if sys.platform == "linux":
        fcntl.fcntl(read_descriptor, fcntl.F_SETOWN, -process_group)
        fcntl.fcntl(read_descriptor, fcntl.F_SETSIG, signal.SIGKILL)
        fcntl.fcntl(read_descriptor, fcntl.F_SETFL, os.O_ASYNC)


def wait_for_close_and_kill_group(read_descriptor: int) -> None:
    """The portable fallback, for a thread of the child. It covers a parent that exited early."""
    os.read(read_descriptor, 1)
    os.killpg(0, signal.SIGKILL)
