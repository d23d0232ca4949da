"""Versioned JSON records with a checksum, to distinguish damage from a newer format."""

from pathlib import Path
from typing import Any

from shardwright import files


def write_record(path: Path, record: dict[str, Any]) -> None:
    files.write_atomically(
        path, files.serialize_json({**record, "checksum": files.compute_digest(record)})
    )


def verify_record(record: dict[str, Any], version: int, path: Path) -> bool:
    """Return whether `record` matches its checksum.

    Raises InputError if it has a later format than `version`, whose checksum may be computed
    differently. If the checksum matches with `format = version`, that value itself is damaged.
    """
    content = {name: value for name, value in record.items() if name != "checksum"}
    matches_version = record.get("checksum") == files.compute_digest({**content, "format": version})
    stored_version = record.get("format")
    if type(stored_version) is int and stored_version > version and not matches_version:
        files.check_format(record, version, path)
    return matches_version and stored_version == version
