"""Permissions that make a derived file no more readable than the files it was derived from."""

import contextlib
import functools
import os
import stat
from collections.abc import Sequence
from pathlib import Path

OWNER_ONLY = stat.S_IRWXU


def compute_access_mask(target: Path, sources: Sequence[Path] | None) -> int:
    """Return the permission bits that `target`, which must exist, may have.

    Its group, or everyone, gets access only if they can read all `sources` and traverse the
    directories above them. Directories that are also above `target` protect both alike, and do not
    count. `sources` is None if their readers are unknown, as for a URL.
    """
    if sources is None:
        return OWNER_ONLY
    group_id = target.stat().st_gid
    mask = 0o777
    visited = set(target.resolve().parents)
    resolve_directory = functools.cache(Path.resolve)
    for source in sources:
        mask &= _get_granted_bits(source, stat.S_IROTH, group_id)
        is_link = source.is_symlink()
        directory = source.resolve().parent if is_link else resolve_directory(source.parent)
        while directory not in visited:
            visited.add(directory)
            mask &= _get_granted_bits(directory, stat.S_IXOTH, group_id)
            directory = directory.parent
        if mask == OWNER_ONLY:
            break
    return mask


def restrict_directory(directory: Path, sources: Sequence[Path] | None) -> None:
    """Remove from `directory` and its files any access that `sources` do not grant."""
    mask = compute_access_mask(directory, sources)
    for path in (directory, *directory.iterdir()):
        restrict_file(path, mask)


def restrict_file(path: Path, mask: int) -> None:
    """Clear the permission bits outside `mask`, if this user and the file system can."""
    with contextlib.suppress(OSError):
        mode = stat.S_IMODE(path.stat().st_mode)
        if excess := mode & 0o777 & ~mask:
            path.chmod(mode & ~excess)


def _get_granted_bits(path: Path, other_bit: int, group_id: int) -> int:
    """Return the rwx bits of the user classes that have the permission `other_bit` on `path`."""
    status = path.stat()
    group_bit = other_bit << 3
    if not status.st_mode & group_bit:
        return OWNER_ONLY
    if status.st_mode & other_bit:
        return 0o777
    if status.st_gid == group_id and not _has_access_control_list(path):
        return OWNER_ONLY | stat.S_IRWXG
    return OWNER_ONLY


def _has_access_control_list(path: Path) -> bool:
    """With an ACL, a mode's group bits are an upper bound and not the group's permissions."""
    try:
        return "system.posix_acl_access" in os.listxattr(path)
    except (OSError, AttributeError):  # no extended attributes on this file system or platform
        return False
