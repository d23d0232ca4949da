"""The model, the loss function and the dataset that a caller passes to `fit` or `start`."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from shardwright.data.mixing import apply_skips
from shardwright.data.shuffle import derive_seed, permute_index


@dataclass
class CustomTask:
    """A module other than the native decoder, with the functions that train it."""

    model: Any  # an `nn.Module`, or a function that builds one
    loss: Callable[[Any, Any], Any]  # takes the model and a batch; returns a sum and a count
    collate: Callable[[list[Any]], Any] | None = None
    worker_count: int = 0  # data loader processes on each rank
    parameter_hooks: dict[str, Any] = field(default_factory=dict)  # pickling `model` drops them
    loss_fingerprints: dict[str, str] = field(default_factory=dict)
    has_own_loop: bool = False  # whether the caller's process is the rank, as with `start`


@dataclass
class DatasetSampler:
    """An infinite sequence of a dataset's indices, as a pure function of the position.

    `seed` shuffles each epoch; with None, the order is the dataset's. `skips` has the number of
    samples that are skipped at a position.
    """

    dataset: Any
    seed: int | None
    skips: dict[int, int] = field(default_factory=dict)

    @property
    def samples_per_epoch(self) -> int:
        return len(self.dataset)

    def get_draw_index(self, position: int) -> int:
        """Return the index in the infinite sequence, which counts skipped samples too."""
        return apply_skips(position, self.skips)

    def get_dataset_index(self, draw_index: int) -> int:
        epoch, index = divmod(draw_index, self.samples_per_epoch)
        if self.seed is None:
            return index
        return permute_index(index, self.samples_per_epoch, derive_seed(self.seed, "items", epoch))
