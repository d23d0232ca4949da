"""Recognizing the train, validation and test splits of a dataset by the paths of its files."""

import collections
import os
import re
from collections.abc import Sequence

from shardwright.errors import InputError

DATASET_DICT_NAME = "dataset_dict.json"  # beside the split directories that `save_to_disk` writes
_SPLIT_ALIASES = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("validation", "valid", "val", "dev", "eval", "evaluation"), "validation"),
    **dict.fromkeys(("test", "testing"), "test"),
}
_SPLIT_NAME = re.compile(rf"(?<![a-z])({'|'.join(_SPLIT_ALIASES)})(?![a-z])")
_SHARD_NUMBER = re.compile(r"-of-\d+(-[0-9a-f]{16})?|[-_.]?\d+")

# The files of each split, by the split's name.
_SplitGroup = dict[str, list[str]]


def find_other_splits(
    setting: str, names: Sequence[str], dataset_dict_paths: Sequence[str]
) -> set[str]:
    """Return the files of a directory that belong to a split that `setting` is not for.

    `dataset_dict_paths` has the paths of its `dataset_dict.json` files.
    """
    candidates = ("validation", "test") if setting == "data.valid" else ("train",)
    groups = _group_by_name(names)
    excluded: set[str] = set()
    for directory in sorted(map(os.path.dirname, dataset_dict_paths)):
        group: _SplitGroup = collections.defaultdict(list)
        for name in names:
            if name.startswith(f"{directory}/"):
                split = name[len(directory) + 1 :].partition("/")[0]
                group[_SPLIT_ALIASES.get(split.lower(), split)].append(name)
        if len(group) > 1:
            if group.keys().isdisjoint(candidates):
                first_split_names = next(iter(group.values()))
                raise InputError(
                    f"{setting}: {directory} has the splits {', '.join(group)}; "
                    f"name one, such as {os.path.dirname(first_split_names[0])}"
                )
            groups.append(group)
    for group in groups:
        selected_split = next(split for split in candidates if split in group)
        excluded.update(name for split in group if split != selected_split for name in group[split])
    return excluded


def find_held_out_files(names: Sequence[str]) -> list[str]:
    """Return the validation and test files among `names` whose train split is there too."""
    groups = _group_by_name(names)
    return [
        name for group in groups for split in group if split != "train" for name in group[split]
    ]


def _group_by_name(names: Sequence[str]) -> list[_SplitGroup]:
    """Return the datasets that have a train split and another.

    Splits are siblings whose names differ only in the split's name and in shard numbers, so
    `night-train.txt` and `turing-test.txt` are not.
    """
    groups: dict[tuple[str, str], _SplitGroup] = collections.defaultdict(dict)
    for name in names:
        lowered = name.lower()
        for match in _SPLIT_NAME.finditer(lowered):
            parent, _, prefix = lowered[: match.start()].rpartition("/")
            suffix = lowered[match.end() :].partition("/")[0]
            template = _SHARD_NUMBER.sub("", f"{prefix}*{suffix}")
            groups[parent, template].setdefault(_SPLIT_ALIASES[match[1]], []).append(name)
    return [group for group in groups.values() if "train" in group and len(group) > 1]
