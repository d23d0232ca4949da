"""Selecting among the matched files: excluding other splits, and validation data from training."""

import collections
import itertools
from collections.abc import Sequence
from pathlib import Path

from shardwright import files
from shardwright.data.discovery import DataFile, get_identities
from shardwright.settings.data import DataSettings

_HASH_CACHE_THRESHOLD_BYTES = 1 << 20  # the hashes of larger files are kept in the cache

# Lists of files, by split (`train` or `valid`) and then by source name.
SourceFiles = dict[str, dict[str, list[DataFile]]]


def select_files(
    matched_files: SourceFiles, data: DataSettings
) -> tuple[SourceFiles, set[DataFile]]:
    """Exclude other splits, and the validation files that a training directory or glob matches.

    Also returns the training files that are validation files too, whether excluded or not.
    """
    selected = {
        split: {
            name: [file for file in data_files if not file.is_other_split]
            for name, data_files in sources.items()
        }
        for split, sources in matched_files.items()
    }
    if len(selected) < 2:
        return selected, set()
    training_files = [file for data_files in matched_files["train"].values() for file in data_files]
    overlap = _find_overlap(training_files, selected["valid"]["data.valid"], Path(data.cache))
    match_counts = collections.Counter(file.pattern for file in training_files)
    for name, data_files in selected["train"].items():
        kept_files = [
            file for file in data_files if file not in overlap or match_counts[file.pattern] == 1
        ]
        selected["train"][name] = kept_files or data_files
    return selected, overlap


def list_earlier_selections(matched_files: SourceFiles, selected: SourceFiles) -> list[SourceFiles]:
    """Return the selections of earlier releases, on which a resumed run may have started."""
    with_overlap = {
        name: [file for file in data_files if not file.is_other_split]
        for name, data_files in matched_files["train"].items()
    }
    variants = [selected["train"], with_overlap, matched_files["train"]]
    return [
        selected | {"train": variant}
        for previous, variant in itertools.pairwise(variants)
        if variant != previous
    ]


def _find_overlap(
    training_files: Sequence[DataFile], validation_files: Sequence[DataFile], cache_directory: Path
) -> set[DataFile]:
    """Return the `training_files` that are `validation_files`, or links or local copies of one."""
    identities = set(get_identities(validation_files))
    pairs = zip(training_files, get_identities(training_files), strict=True)
    overlap = {file for file, identity in pairs if identity in identities}

    def get_local_files(data_files: Sequence[DataFile], sizes: set[int]) -> list[DataFile]:
        return [
            file for file in data_files if not file.filesystem and file.size and file.size in sizes
        ]

    def hash_content(file: DataFile) -> str:
        if file.size > _HASH_CACHE_THRESHOLD_BYTES:
            return files.compute_content_hash([Path(file.name)], cache_directory)
        return files.compute_file_checksum(Path(file.name))

    candidates = get_local_files(training_files, {file.size for file in validation_files})
    candidates = [file for file in candidates if file not in overlap]
    originals = get_local_files(validation_files, {file.size for file in candidates})
    hashes = set(map(hash_content, originals))
    return overlap | {file for file in candidates if hashes and hash_content(file) in hashes}
