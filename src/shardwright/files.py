"""Durable writes, locks and checksums, on a disk or in object storage."""

import contextlib
import errno
import fcntl
import hashlib
import json
import os
import re
import resource
import shutil
import stat
import time
import uuid
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, cast

import xxhash

from shardwright.errors import InputError
from shardwright.permissions import compute_access_mask, restrict_file

MAX_JSON_BYTES = 64 << 20
_ENOTSUPP = 524  # internal to Linux, but some network file systems return it
_NO_LOCK_ERRNOS = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP, _ENOTSUPP)


def resolve_location(location: str | os.PathLike[str]) -> Path:
    """Return a `Path`, or for a URL a `UPath`, which has the same interface but cannot rename."""
    location = str(location).removeprefix("file://")
    if "://" not in location:
        return Path(location)
    from upath import UPath

    try:
        path = UPath(location, use_listings_cache=False)  # other processes write there too
        path.fs  # noqa: B018 (raises if the protocol's library is not installed)
    except (ImportError, ValueError) as error:
        raise InputError(f"cannot open {location}: {error}") from None
    return cast(Path, path)


def is_remote(path: Path) -> bool:
    return not isinstance(path, Path)


def make_directory(directory: Path) -> None:
    if not is_remote(directory):  # in object storage, it would create a bucket
        directory.mkdir(parents=True, exist_ok=True)


def make_private_directory(directory: Path) -> None:
    """Create `directory` with access for its owner only, or restrict an existing one."""
    directory.mkdir(stat.S_IRWXU, parents=True, exist_ok=True)
    if directory.stat().st_mode & (stat.S_IRWXG | stat.S_IRWXO):
        directory.chmod(stat.S_IRWXU)


def remove_tree(directory: Path) -> None:
    if is_remote(directory):
        cast(Any, directory).fs.rm(str(directory), recursive=True)
    else:
        shutil.rmtree(directory)


def read_json(path: Path) -> dict[str, Any]:
    """Return the JSON object in `path`. Raises InputError if it is unreadable or invalid."""
    try:
        return load_json_object(path)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror or error}") from None


def load_json_object(path: Path) -> dict[str, Any]:
    """Like `read_json`, but an OSError propagates to the caller."""
    if path.stat().st_size > MAX_JSON_BYTES:
        raise InputError(f"{path} is larger than the limit of {MAX_JSON_BYTES >> 20} MiB")
    try:
        value = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(value, dict):
        raise InputError(f"{path} must hold a JSON object")
    return value


def serialize_json(value: object) -> bytes:
    return (json.dumps(value, indent=2) + "\n").encode()


def check_format(record: dict[str, Any], version: int, path: Path) -> None:
    if record.get("format") != version:
        raise InputError(
            f"{path} has format {record.get('format')!r} and this release reads format {version}; "
            "upgrade Shardwright"
        )


def sync_to_disk(path: Path) -> None:
    """Flush a file's content, or a directory's entries, to the disk."""
    if is_remote(path):
        return
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def commit_path(partial_path: Path, final_path: Path) -> None:
    """Rename a complete file or directory atomically and durably."""
    sync_to_disk(partial_path)
    os.replace(partial_path, final_path)
    sync_to_disk(final_path.parent)


def write_atomically(path: Path, content: bytes, mode: int = 0o666) -> None:
    if is_remote(path):  # writing an object is atomic
        path.write_bytes(content)
        return
    partial_path = path.with_name(f".{path.name}.{uuid.uuid4().hex}")
    partial_path.touch(mode)
    partial_path.write_bytes(content)
    commit_path(partial_path, path)


@contextlib.contextmanager
def lock_file(path: Path, wait: bool = True) -> Iterator[None]:
    """Hold a lock that the system releases if the process dies.

    Raises BlockingIOError if it is taken and `wait` is false.
    """
    with path.open("a") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
        except OSError as error:
            if error.errno not in _NO_LOCK_ERRNOS:
                raise
            raise InputError(
                f"{path.parent} is on a file system without locks; use another, or mount it with "
                "flock. Checkpoints need none, so checkpoint.url can keep them there"
            ) from None
        yield


def raise_open_file_limit() -> None:
    """Raise the soft limit. 1,024 is too low for a socket per rank, or a file per tensor."""
    with contextlib.suppress(ValueError, OSError):  # macOS rejects its own infinite hard limit
        hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))


def compute_digest(value: object) -> str:
    """Return a hash of the JSON-serializable `value`."""
    return xxhash.xxh3_128_hexdigest(json.dumps(value, sort_keys=True).encode())


def compute_file_checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, xxhash.xxh3_128).hexdigest()


def compute_source_hash(*packages: str) -> str:
    """Return a hash of Shardwright's source code in `packages`, by default in all of them."""
    directories = [Path(__file__).parent / name for name in packages or [""]]
    return compute_digest(
        [
            compute_file_checksum(path)
            for directory in directories
            for path in sorted(directory.rglob("*.py"))
        ]
    )


def compute_content_hash(paths: Sequence[Path], cache_directory: Path) -> str:
    """Return a hash of the content of `paths`. It is cached until their metadata changes."""
    statuses = [path.stat() for path in paths]
    metadata = [
        (status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)
        for status in statuses
    ]
    cache_key = compute_digest([compute_digest(metadata), [str(path) for path in paths]])
    cache_path = cache_directory / "hashes" / cache_key
    cache_path.parent.mkdir(parents=True, exist_ok=True)
    lock_path = cache_path.with_suffix(".lock")
    with lock_file(lock_path):
        mask = compute_access_mask(lock_path, paths)
        with contextlib.suppress(FileNotFoundError, PermissionError):  # it may be another user's
            cached_hash = cache_path.read_bytes()
            if re.fullmatch(rb"[0-9a-f]{32}", cached_hash):
                restrict_file(cache_path, mask)
                return cached_hash.decode()
        # Timestamps are coarse: a file that was just written can change again and keep them.
        is_cacheable = all(time.time() - status.st_ctime > 2 for status in statuses)
        content_hash = compute_digest([compute_file_checksum(path) for path in paths])
        if is_cacheable:
            with contextlib.suppress(PermissionError):
                write_atomically(cache_path, content_hash.encode(), 0o666 & mask)
        return content_hash
