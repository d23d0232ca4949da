"""Refuse to resume a run whose objective, or whose `fit` dataset or loss function, has changed.

A fingerprint has named components, and only those that both runs have are compared. So a field
that is not reproducible, or a checkpoint without fingerprints, never refuses a resume.
"""

import collections
import contextlib
import itertools
import math
import os
import time
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
import xxhash
from torch.utils.data import DataLoader, Dataset

from shardwright.checkpoint.manifest import Manifest
from shardwright.data.shuffle import derive_seed, permute_index
from shardwright.errors import InputError
from shardwright.job.custom_objective import OBJECTIVE_COMPONENT
from shardwright.job.custom_task import CustomTask
from shardwright.job.preparation import Job
from shardwright.objectives.custom.data_loader import preserve_random_state, seed_everything
from shardwright.parallel.world import World

# The digest of all but floating-point values, then a projection of those and their norm. Floats
# are compared with a tolerance, as another CPU or library may round them differently.
Fingerprint = tuple[str, float, float]

_GROUP_BOUNDS = (0, 16, 128, 1024)  # groups of samples; later ones are read if reading is fast
_TIME_BUDGET_SECONDS = 1.0
_READ_COUNT = 3  # of each sample; a field counts only if every read gives the same value
_MAX_DEPTH = 6
_MAX_FIELDS = 32  # by name; any others share one fingerprint
_RELATIVE_TOLERANCE = 1e-4


def check_fingerprints(world: World, job: Job, resumed: Manifest | None) -> None:
    """Record the fingerprints in `job.identity`, and compare them with those of `resumed`."""
    previous = resumed.identity.fingerprints if resumed else {}
    custom_task = job.custom_task
    if not (custom_task or job.objective or previous):
        return

    def compute_and_compare() -> dict[str, Fingerprint]:
        digests = custom_task.loss_fingerprints if custom_task else job.objective_fingerprints
        current = {name: (digest, 0.0, 0.0) for name, digest in digests.items()}
        if custom_task and "train" in job.samples:
            current |= fingerprint_dataset(job.samples["train"].dataset, custom_task)
        changed_name = find_difference(previous, current)
        if resumed and (OBJECTIVE_COMPONENT in previous) != (OBJECTIVE_COMPONENT in current):
            changed_name = OBJECTIVE_COMPONENT
        if changed_name:
            raise InputError(
                f"cannot resume {job.settings.run.dir}: {changed_name} has changed since the run "
                "was started. Use another run.dir to start a new run, and add run.from to branch "
                "from this run."
            )
        return current

    job.identity.fingerprints = previous | world.run_on_rank_zero(compute_and_compare)


def find_difference(
    previous: Mapping[str, Fingerprint], current: Mapping[str, Fingerprint]
) -> str | None:
    """Return the name of the first component that both have, and that differs."""
    for name, (digest, projection, norm) in current.items():
        if name not in previous:
            continue
        old_digest, old_projection, _ = previous[name]
        if digest != old_digest or abs(projection - old_projection) > _RELATIVE_TOLERANCE * norm:
            return name
    return None


def fingerprint_dataset(dataset: Any, custom_task: CustomTask) -> dict[str, Fingerprint]:
    """Fingerprint each field of a fixed selection of samples, after `custom_task.collate`."""
    reader: Any = _FingerprintReader(dataset, custom_task.collate)
    # A file that the dataset opened in this process would be shared by all later workers.
    if custom_task.worker_count:
        reader = DataLoader(
            reader, None, num_workers=1, collate_fn=dict, multiprocessing_context="fork"
        )
    with preserve_random_state():
        return next(iter(reader))


class _FingerprintReader(Dataset):
    """A dataset whose only item is the fingerprints, so that a worker can compute them."""

    def __init__(self, dataset: Any, collate: Any) -> None:
        self._dataset = dataset
        self._collate = collate

    def __len__(self) -> int:
        return 1

    def __getitem__(self, index: int) -> dict[str, Fingerprint]:
        fingerprints: dict[tuple[str, str], Fingerprint] = {}
        unstable_fields: set[str] = set()
        sample_count = len(self._dataset)
        start_time = time.monotonic()
        for first, stop in itertools.pairwise(_GROUP_BOUNDS):
            positions = range(first, min(stop, sample_count))
            estimated_seconds = (time.monotonic() - start_time) * positions.stop / max(first, 1)
            if not positions or (first and estimated_seconds > _TIME_BUDGET_SECONDS):
                break
            indices = [
                permute_index(position, sample_count, derive_seed("fingerprint"))
                for position in positions
            ]
            fields, *repeats = (self._read_group(indices) for _ in range(_READ_COUNT))
            for field, fingerprint in fields.items():
                fingerprints[field, f"{first + 1} to {positions.stop}"] = fingerprint
                if any(repeat.get(field) != fingerprint for repeat in repeats):
                    unstable_fields.add(field)
        return {
            f"the dataset (sample{field}, in probes {group})": fingerprint
            for (field, group), fingerprint in fingerprints.items()
            if field not in unstable_fields
        }

    def _read_group(self, indices: list[int]) -> dict[str, Fingerprint]:
        fields: dict[str, _FieldDigest] = collections.defaultdict(_FieldDigest)
        for index in indices:
            seed_everything(derive_seed("fingerprint", index))
            try:
                sample = self._dataset[index]
            except Exception:  # training reports it, if it ever reaches this sample
                return {}
            with contextlib.suppress(Exception):  # `collate` may need several samples
                sample = self._collate([sample]) if self._collate else sample
            if isinstance(sample, Mapping | list | tuple):
                fields[".keys()"].update(
                    repr([key for key, _ in _get_children(sample, "")]).encode()
                )
            for field, value in _flatten_fields(sample, "", _MAX_DEPTH):
                is_named = field in fields or len(fields) < _MAX_FIELDS
                fields[field if is_named else "[...]"].update(value)
        return {field: digest.get_fingerprint() for field, digest in fields.items()}


class _FieldDigest:
    """Accumulates the values of one field into a `Fingerprint`."""

    def __init__(self) -> None:
        self._hash = xxhash.xxh3_64()
        self._projection = self._squared_norm = 0.0
        self._float_count = 0

    def update(self, value: np.ndarray | bytes) -> None:
        if isinstance(value, bytes):
            self._hash.update(value + b"\0")
            return
        self._hash.update(str(value.shape).encode())
        if value.dtype.kind != "f":
            self._hash.update(value.astype("<i8").tobytes())
            return
        floats = np.nan_to_num(value.astype(np.float64).ravel(), posinf=0, neginf=0)
        floats = np.arcsinh(floats)  # so that one huge value does not hide the others
        positions = np.arange(self._float_count, self._float_count + floats.size)
        weights = (positions * positions * 40503 + positions * 7919 + 1) % 65521 / 32760 - 1
        self._projection += float((floats * weights).sum())
        self._squared_norm += float((floats * floats).sum())
        self._float_count += floats.size

    def get_fingerprint(self) -> Fingerprint:
        return self._hash.hexdigest(), self._projection, math.sqrt(self._squared_norm)


def _flatten_fields(value: Any, field: str, depth: int) -> Iterator[tuple[str, np.ndarray | bytes]]:
    """Yield the values in a sample with their fields. No memory address is among them."""
    if isinstance(value, torch.Tensor) and value.layout == torch.strided and not value.is_nested:
        value = value.detach().cpu()
        value = (value.double() if value.is_floating_point() else value).numpy()
    if isinstance(value, str | os.PathLike):  # files may move
        text = str(value)
        text = os.path.basename(text) if os.path.isabs(text) else text
        yield field, text.encode(errors="replace")
    elif isinstance(value, bytes):
        yield field, value
    elif isinstance(value, int):
        yield field, str(value).encode()
    elif isinstance(value, float) or hasattr(type(value), "__array_interface__"):
        array = np.asarray(value)
        if array.dtype.kind in "biuf":
            yield field, array
        elif depth:
            yield from _flatten_fields(array.tolist(), field, depth - 1)
    elif depth:
        for key, child in _get_children(value, field):
            yield from _flatten_fields(child, field + key, depth - 1)


def _get_children(value: Any, field: str) -> list[tuple[str, Any]]:
    if isinstance(value, list | tuple):
        is_one_field = bool(field) or len(value) > _MAX_FIELDS
        if is_one_field and all(type(item) in (int, float) for item in value):
            return [("[:]", np.array(value))]
        return [(f"[{index}]", child) for index, child in enumerate(value)]
    if isinstance(value, Mapping):
        keys = sorted((key for key in value if isinstance(key, str | int)), key=str)
        return [(f"[{key!r}]", value[key]) for key in keys]
    names = sorted({*getattr(value, "__dict__", ()), *getattr(value, "__slots__", ())})
    return [(f".{name}", getattr(value, name, None)) for name in names if not name.startswith("__")]
