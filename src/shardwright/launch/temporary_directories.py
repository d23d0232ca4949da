"""A job's private directories on this host, which are deleted even if the job is killed."""

import contextlib
import fcntl
import os
import shutil
import socket
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path

from shardwright.runtime.control_channel import ControlChannel

_SHARED_MEMORY_ROOT = Path("/dev/shm")
_SHARED_MEMORY_PREFIX = "shardwright-job-"
# Deletes the directory $0 when its standard input is closed, as it is when the parent exits.
_CLEANUP_SCRIPT = 'trap "" INT TERM HUP USR1; read _; rm -rf -- "$0"'


@contextlib.contextmanager
def create_control_channel(is_supervised: bool) -> Iterator[ControlChannel]:
    """Yield a channel in new directories. It has no `memory_directory` without /dev/shm."""
    with contextlib.ExitStack() as stack:
        # Hosts may share the temporary directory, but a directory lock is local to one host.
        prefix = f"shardwright-{socket.gethostname()}+"
        temporary_root = Path(tempfile.gettempdir())
        directory = stack.enter_context(_create_private_directory(temporary_root, prefix))
        memory_directory = None
        if os.access(_SHARED_MEMORY_ROOT, os.W_OK):
            memory_directory = stack.enter_context(
                _create_private_directory(_SHARED_MEMORY_ROOT, _SHARED_MEMORY_PREFIX)
            )
        yield ControlChannel(directory, memory_directory, is_supervised)


@contextlib.contextmanager
def _create_private_directory(parent: Path, prefix: str) -> Iterator[Path]:
    _delete_abandoned_directories(parent, prefix)
    # The name is hidden until the lock is held, so that no other job takes it for abandoned.
    hidden_directory = Path(tempfile.mkdtemp(prefix=f".{prefix}", dir=parent))
    with _lock_directory(hidden_directory):
        directory = hidden_directory.rename(parent / hidden_directory.name.removeprefix("."))
        cleanup_process = subprocess.Popen(
            ["/bin/sh", "-c", _CLEANUP_SCRIPT, directory],
            stdin=subprocess.PIPE,
            start_new_session=True,
        )
        try:
            yield directory
        finally:
            shutil.rmtree(directory, ignore_errors=True)
            cleanup_process.kill()
            cleanup_process.communicate()


def _delete_abandoned_directories(parent: Path, prefix: str) -> None:
    """Delete the unlocked directories of jobs that were killed with their cleanup process."""
    for directory in parent.glob(f"{prefix}*"):
        with contextlib.suppress(OSError), _lock_directory(directory):
            if directory.lstat().st_uid == os.getuid():
                shutil.rmtree(directory)


@contextlib.contextmanager
def _lock_directory(directory: Path) -> Iterator[None]:
    """Raises OSError if another process holds the lock."""
    descriptor = os.open(directory, os.O_RDONLY | os.O_DIRECTORY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        yield
    finally:
        os.close(descriptor)
