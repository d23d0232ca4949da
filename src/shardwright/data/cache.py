"""The cache of token stores: each is built once, verified, and rebuilt if it is damaged."""

import contextlib
import logging
import os
import shutil
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from shardwright import files
from shardwright.data.checksums import SUSPECT_MARKER, DamagedStoreError, write_checksums
from shardwright.data.errors import TransientInputError
from shardwright.data.store import STORE_FORMAT, TokenStore, write_metadata
from shardwright.errors import InputError
from shardwright.permissions import restrict_directory

log = logging.getLogger(__name__)

PROGRESS_NAME = "progress.json"  # in a store that is still being built
# Smaller stores are verified when they are opened, so that the same command rebuilds them. A corpus
# can have thousands of stores that hold no tokens, so their limit is lower.
_EAGER_VERIFY_BYTES = 1 << 25
_EAGER_VERIFY_INDEX_BYTES = 1 << 18


def locate_store(cache_directory: Path, key: object) -> Path:
    """Return the store directory for `key`.

    If that is another user's private directory, return one that is specific to this user.
    """
    directory = cache_directory / "stores" / files.compute_digest(key)
    for path in (directory, directory.with_suffix(".partial")):
        if path.exists() and not os.access(path, os.R_OK | os.X_OK):
            return directory.with_name(f"{directory.name}-{os.geteuid()}")
    return directory


def open_cached_store(
    cache_directory: Path,
    key: object,
    write_arrays: Callable[[Path], dict[str, Any]],
    source_paths: Sequence[Path] | None,
    token_source: Path | TokenStore | None = None,
    vocab_size: int | None = None,
) -> TokenStore:
    """Return the store for `key`, building it first if it is missing or damaged.

    `write_arrays` writes the arrays to a directory and returns the metadata. The store is no more
    readable than `source_paths`: see `compute_access_mask`. `token_source` and `vocab_size` are
    passed to `TokenStore`. Concurrent processes build a store only once.
    """
    directory = locate_store(cache_directory, key)
    store = _open_if_valid(directory, token_source, vocab_size)
    if store is None:
        directory.parent.mkdir(parents=True, exist_ok=True)
        with _lock_store(directory):
            if locate_store(cache_directory, key) != directory:  # another user has just built it
                return open_cached_store(
                    cache_directory, key, write_arrays, source_paths, token_source, vocab_size
                )
            # This lists the parent, because NFS caches the earlier lookup that failed.
            if directory in directory.parent.iterdir():
                store = _verify_or_remove(directory, token_source, vocab_size)
            if store is None:
                holds_tokens = token_source is None
                _build_store(directory, key, write_arrays, source_paths, holds_tokens)
                store = TokenStore(directory, token_source, vocab_size)
    restrict_directory(directory, source_paths)
    return store


def _open_if_valid(
    directory: Path, token_source: Path | TokenStore | None, vocab_size: int | None
) -> TokenStore | None:
    """Return the store if it can be used without a change to the cache."""
    try:
        store = TokenStore(directory, token_source, vocab_size)
        if not store.has_checksums or (directory / SUSPECT_MARKER).exists():
            return None
        limit = _EAGER_VERIFY_BYTES if token_source is None else _EAGER_VERIFY_INDEX_BYTES
        if sum(array.nbytes for array in store.arrays) <= limit:
            for array in store.arrays:
                array.verify_all()
    except (DamagedStoreError, FileNotFoundError):  # or another process is rebuilding it
        return None
    return store


def _verify_or_remove(
    directory: Path, token_source: Path | TokenStore | None, vocab_size: int | None
) -> TokenStore | None:
    """Return the verified store, or remove it and return None. The caller holds the lock."""
    if store := _open_if_valid(directory, token_source, vocab_size):
        return store  # another process has built it
    try:
        store = TokenStore(directory, token_source, vocab_size)
        if store.has_checksums or token_source is None:
            log.info(f"Verifying the token store {directory}")
            _verify_store(store)
            return TokenStore(directory, token_source, vocab_size)
        # An index or view without checksums has no content hash either. A rebuild is identical.
    except DamagedStoreError as error:
        log.warning(f"Rebuilding the damaged token store {directory}: {error.reason}.")
    # The rename makes the removal atomic for processes that do not hold the lock.
    removed_directory = directory.with_suffix(".removed")
    shutil.rmtree(removed_directory, ignore_errors=True)
    shutil.rmtree(directory.rename(removed_directory), ignore_errors=True)
    return None


def _verify_store(store: TokenStore) -> None:
    """Verify all arrays. A store without block checksums gets them if it matches its hash."""
    directory = store.directory
    if store.has_checksums:
        for array in store.arrays:
            array.verify_all()
    else:
        is_writable = os.access(directory, os.W_OK)
        hash_file = write_checksums if is_writable else files.compute_file_checksum
        if _hash_arrays(directory, hash_file) != store.hash:
            raise DamagedStoreError(directory, "its arrays do not match its hash")
        if is_writable:
            write_metadata(directory, store.metadata)
    with contextlib.suppress(OSError):
        (directory / SUSPECT_MARKER).unlink()


def _hash_arrays(directory: Path, hash_file: Callable[[Path], str]) -> str:
    return files.compute_digest([hash_file(path) for path in sorted(directory.glob("*.bin"))])


def _build_store(
    directory: Path,
    key: object,
    write_arrays: Callable[[Path], dict[str, Any]],
    source_paths: Sequence[Path] | None,
    holds_tokens: bool,
) -> None:
    """Build the store in a `.partial` directory, then rename that to `directory`.

    Saved progress survives an interruption or a transient error.
    """
    partial_directory = directory.with_suffix(".partial")
    if not (partial_directory / PROGRESS_NAME).exists():
        shutil.rmtree(partial_directory, ignore_errors=True)
        partial_directory.mkdir()
    restrict_directory(partial_directory, source_paths)
    try:
        metadata = write_arrays(partial_directory)
    except InputError as error:
        has_progress = (partial_directory / PROGRESS_NAME).exists()
        if not (isinstance(error, TransientInputError) and has_progress):
            shutil.rmtree(partial_directory, ignore_errors=True)
        raise
    content_hash = _hash_arrays(partial_directory, write_checksums)
    store_hash = content_hash if holds_tokens else files.compute_digest(key)
    identity = {"format": STORE_FORMAT, "hash": store_hash}
    write_metadata(partial_directory, identity | metadata)
    files.commit_path(partial_directory, directory)
    (directory / PROGRESS_NAME).unlink(missing_ok=True)


@contextlib.contextmanager
def _lock_store(directory: Path) -> Iterator[None]:
    lock_path = directory.with_suffix(".lock")
    with contextlib.ExitStack() as stack:
        try:
            stack.enter_context(files.lock_file(lock_path, wait=False))
        except BlockingIOError:
            log.info("Waiting for another process that is preparing the same data.")
            stack.enter_context(files.lock_file(lock_path))
        yield
