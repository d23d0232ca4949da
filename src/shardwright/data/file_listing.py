"""Listing local files, visiting each directory once and excluding Shardwright's own output."""

import collections
import functools
import glob
import logging
import os
import re
from collections.abc import Hashable, Iterator, Sequence
from pathlib import Path

from shardwright.settings.run_record import RECORD_NAME, SETTINGS_NAME, is_run_directory

log = logging.getLogger(__name__)

_CACHE_ENTRY = re.compile(r"/(stores|hashes|tokenizers|carried|datasets)/[0-9a-f]{32}[\w.-]*$")
_RUN_ENTRIES = (RECORD_NAME, SETTINGS_NAME, "metrics.jsonl", "logs", "checkpoints")


def list_files(root: Path, cache_directory: Path) -> list[str]:
    """Return the sorted paths, relative to `root`, of the files at any depth below it.

    Hidden files, run directories and caches are excluded. If `root` is itself a run directory or
    `cache_directory`, only the entries that Shardwright has written there are excluded.
    """
    top = os.path.join(root, "")
    names = []
    for directory, entries in _walk_directories(top, os.path.realpath(cache_directory)):
        names += [directory.removeprefix(top) + name for name in entries]
    return sorted(names)


def expand_glob(pattern: str) -> list[str]:
    """Return the sorted matches of `pattern`, where `**` enters each directory only once.

    Wildcards do not match run directories, what a run has written, or the entries of a cache.
    """
    parts = pattern.split("/")
    fixed_count = next(
        (index for index, part in enumerate(parts) if glob.has_magic(part)), len(parts)
    )

    @functools.cache
    def is_generated(path: str) -> bool:
        if path.count("/") < fixed_count:
            return False
        parent, _, name = path.rpartition("/")
        return (
            bool(_CACHE_ENTRY.search(f"/{path}"))
            or (name in _RUN_ENTRIES and _is_run_directory(parent))
            or (bool(parent) and is_generated(parent))
        )

    def is_excluded(path: str) -> bool:
        is_wildcard_match = path.count("/") >= fixed_count
        is_run = is_wildcard_match and os.path.isdir(path) and _is_run_directory(path)
        return is_run or is_generated(path)

    return sorted(path for path in _match_glob(parts) if not is_excluded(path.rstrip("/")))


def _match_glob(parts: list[str]) -> Iterator[str]:
    """Yield the matches of the pattern whose path components are `parts`."""
    if "**" not in parts:
        yield from glob.glob("/".join(parts))
        return
    index = parts.index("**")
    remaining_parts = parts[index + 1 :]
    top_directories = glob.glob("/".join([*parts[:index], ""])) if index else [""]
    for top in top_directories:
        for directory, names in _walk_directories(top):
            if remaining_parts:
                yield from _match_glob([*glob.escape(directory).split("/")[:-1], *remaining_parts])
            else:
                yield from (directory + name for name in names)
        if top and not remaining_parts:
            yield top


def _walk_directories(top: str, real_cache: str = "") -> Iterator[tuple[str, list[str]]]:
    """Yield each directory's path, which ends in a slash or is empty, and the names of its files.

    Links are followed last, so a directory that is also reachable without one keeps that path.
    """
    visited = {str(parent) for parent in Path(top).resolve().parents}  # a link to these is a cycle
    pending = collections.deque([top])
    while pending:
        directory = pending.popleft()
        if (real_path := os.path.realpath(directory)) in visited:
            continue
        visited.add(real_path)
        is_run = _is_run_directory(directory)
        if directory != top and (is_run or real_path == real_cache):
            log.info(f"Skipped {directory}, which is {'a run' if is_run else 'data.cache'}.")
            continue
        with os.scandir(directory or ".") as listing:
            entries = sorted(listing, key=lambda entry: entry.name)
        names = []
        for entry in entries:
            if entry.name.startswith(".") or entry.name == "lost+found":
                continue
            is_run_entry = is_run and entry.name in _RUN_ENTRIES
            if is_run_entry or _CACHE_ENTRY.search(f"{real_path}/{entry.name}"):
                continue
            if entry.is_dir(follow_symlinks=False):
                pending.appendleft(f"{directory}{entry.name}/")
            elif entry.is_symlink() and os.path.isdir(entry.path):
                pending.append(f"{directory}{entry.name}/")
            else:
                names.append(entry.name)
        yield directory, names


def _is_run_directory(directory: str) -> bool:
    """Like `is_run_directory`, but also accept a run with metrics whose record a crash emptied."""
    record = Path(directory, RECORD_NAME)
    is_emptied = os.path.isfile(record) and not record.stat().st_size
    has_metrics = is_emptied and record.with_name("metrics.jsonl").exists()
    return has_metrics or is_run_directory(record.parent)


def identify_files(paths: Sequence[str]) -> Iterator[Hashable]:
    """Yield for each path a value that is equal for all symbolic and hard links to its file."""
    resolve_directory = functools.cache(os.path.realpath)
    for path in paths:
        status = os.stat(path) if os.path.exists(path) else None
        if status and status.st_nlink > 1:  # some file systems have no unique inode numbers
            yield status.st_dev, status.st_ino
        elif os.path.islink(path):
            yield os.path.realpath(path)
        else:
            directory, name = os.path.split(path)
            yield os.path.join(resolve_directory(directory), name)
