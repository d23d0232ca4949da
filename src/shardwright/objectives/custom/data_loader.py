"""Micro-batches of a user's dataset, prefetched by `DataLoader` workers if there are any."""

import contextlib
import itertools
import random
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset, default_collate

from shardwright.data.packing import SampleStream
from shardwright.data.shuffle import derive_seed
from shardwright.job.custom_task import CustomTask, DatasetSampler
from shardwright.layout.rules import compute_padded_length
from shardwright.settings.schema import Settings


def seed_everything(seed: int) -> None:
    """Seed the host's random number generators: Python's, NumPy's and PyTorch's."""
    random.seed(seed)
    np.random.seed(seed % 2**32)
    torch.default_generator.manual_seed(seed)


@contextlib.contextmanager
def preserve_random_state() -> Iterator[None]:
    """Restore the host's generators, or a caller's loop would repeat its draws after validation."""
    states = random.getstate(), np.random.get_state(), torch.get_rng_state()
    yield
    random.setstate(states[0])
    np.random.set_state(states[1])
    torch.set_rng_state(states[2])


class _SeededDataset(Dataset):
    """Seeds each sample by its draw index, so its random values do not depend on the reader."""

    def __init__(
        self, sampler: DatasetSampler, seed: int, collate: Callable[[list[Any]], Any]
    ) -> None:
        self.sampler, self.seed, self.collate = sampler, seed, collate

    def __getitem__(self, draw_indices: list[int]) -> Any:
        return self.collate(list(map(self._load_sample, draw_indices)))

    def _load_sample(self, draw_index: int) -> Any:
        seed_everything(derive_seed(self.seed, "sample", draw_index))
        return self.sampler.dataset[self.sampler.get_dataset_index(draw_index)]


class MicroBatchLoader:
    """Loads a step's micro-batches. Prefetching restarts whenever the access pattern changes."""

    def __init__(self, task: CustomTask, settings: Settings) -> None:
        self.task, self.settings = task, settings
        # For training (True) and validation (False): the previous first position, the access
        # pattern, and the iterator of the following batches.
        self._prefetch_states: dict[bool, tuple[int, object, Iterator[Any]]] = {}

    @preserve_random_state()
    def load_batches(
        self,
        samples: DatasetSampler | SampleStream,
        first: int,
        count: int,
        split_samples: Callable[..., list[range]],
    ) -> list[Any]:
        """Return a batch for each range of `split_samples(first, count)`.

        An empty range of a dataset gets another sample of the same step as padding. A zero weight
        does not cancel a NaN, so a sample from any other step could make this one non-finite.
        """
        if isinstance(samples, SampleStream):
            return [
                self._load_token_rows(samples, positions)
                for positions in split_samples(first, count)
            ]
        is_training = samples.seed is not None
        skips = dict(samples.skips)
        initial_state: tuple[int, object, Iterator[Any]] = (first - count, None, iter(()))
        previous_first, expected, batches = self._prefetch_states.get(is_training, initial_state)
        # A local SGD replica reads only its own part of each step.
        stride = first - previous_first if first > previous_first else count
        if expected != (stride, count, skips) or first <= previous_first:
            batches = self._create_iterator(
                samples, itertools.count(first, stride), count, split_samples
            )
        self._prefetch_states[is_training] = first, (stride, count, skips), batches
        return list(itertools.islice(batches, len(split_samples(first, count))))

    def _load_token_rows(self, samples: SampleStream, positions: range) -> dict[str, torch.Tensor]:
        rows = samples.read_rows(
            positions, max(len(positions), 1), compute_padded_length(self.settings)
        )
        return {name: torch.from_numpy(array) for name, array in rows._asdict().items()}

    def _create_iterator(
        self,
        sampler: DatasetSampler,
        step_starts: Iterator[int],
        count: int,
        split_samples: Callable[..., list[range]],
    ) -> Iterator[Any]:
        ranges = itertools.chain.from_iterable(split_samples(first, count) for first in step_starts)
        draw_indices = (
            [sampler.get_draw_index(position) for position in positions or [positions.start]]
            for positions in ranges
        )
        dataset = _SeededDataset(
            sampler, self.settings.run.seed, self.task.collate or default_collate
        )
        options: dict[str, Any] = {"num_workers": self.task.worker_count, "collate_fn": lambda x: x}
        if self.task.worker_count:
            options["multiprocessing_context"] = "fork"
        is_pinned = self.settings.train.device == "cuda"
        return iter(
            DataLoader(dataset, None, sampler=draw_indices, pin_memory=is_pinned, **options)
        )
