"""Packing documents into sequences, as a pure function of the seed and the sample position.

In each epoch the documents are shuffled and concatenated, the resulting token stream is split into
sequences, and the sequences are shuffled. Documents are shuffled within blocks of consecutive
documents. The blocks of a small store are shuffled too. Those of a large store keep their order,
so that a rank does not need to build an index.
"""

import abc
import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from shardwright.data.records import NO_TARGET
from shardwright.data.shuffle import compute_permutation, derive_seed, permute_index
from shardwright.data.store import TokenStore

BLOCK_DOCUMENTS = 1024
LARGE_STORE_DOCUMENTS = 1 << 20
# The version of the sample order. A run keeps the version that it started with. Version 1 treats
# every store as small.
ORDER_VERSION = 2
# The blocks of a large store share this many document permutations, because computing one costs
# more than reading a sequence.
_SHARED_ORDER_COUNT = 1024


def _compute_order(count: int, seed: int | None, *labels: object) -> np.ndarray:
    """Return a permutation of `range(count)`, which is the identity if `seed` is None."""
    if seed is None:
        return np.arange(count)
    return compute_permutation(count, derive_seed(seed, *labels))


_get_cached_order = functools.lru_cache(maxsize=_SHARED_ORDER_COUNT + 64)(_compute_order)


class SampleRows(NamedTuple):
    """A batch of packed sequences, as int64 arrays."""

    tokens: np.ndarray  # [rows, seq_len]
    targets: np.ndarray  # [rows, seq_len], already shifted: the label of the following token
    positions: np.ndarray  # [rows, seq_len], restarting at 0 with each sequence and document
    lengths: np.ndarray  # [rows], the number of tokens before the padding


class SampleStream(abc.ABC):
    """An infinite, randomly accessible stream of sequences: the trainer's interface to its data.

    A sample depends only on its position, so any rank can read any sample in any order.
    """

    seq_len: int
    samples_per_epoch: int

    @abc.abstractmethod
    def with_seq_len(self, seq_len: int) -> "SampleStream":
        """Return a stream of the same data in sequences of a shorter `seq_len`."""

    @abc.abstractmethod
    def fill_row(self, position: int, row: np.ndarray) -> int:
        """Write the sample at `position` into `row`, and return its token count.

        `row` is [3, length], for the tokens, targets and positions. The rest of it is unchanged.
        """

    def read_rows(self, positions: Sequence[int], row_count: int, length: int = 0) -> SampleRows:
        """Return the samples at `positions`, padded to `row_count` rows of `length` tokens.

        `length` defaults to `seq_len`. Padding has token 0 and no target, and is its own document.
        """
        length = length or self.seq_len
        arrays = np.empty((3, row_count, length), np.int64)
        lengths = np.zeros(row_count, np.int64)
        for row_index in range(row_count):
            token_count = 0
            if row_index < len(positions):
                token_count = self.fill_row(positions[row_index], arrays[:, row_index])
            lengths[row_index] = token_count
            if token_count < length:
                arrays[:2, row_index, token_count:] = [[0], [NO_TARGET]]
                arrays[2, row_index, token_count:] = np.arange(length - token_count)
        return SampleRows(arrays[0], arrays[1], arrays[2], lengths)


class StoreStream(SampleStream):
    """The sequences of one token store. If `seed` is None, they keep the store's order."""

    def __init__(
        self, store: TokenStore, seq_len: int, seed: int | None, order_version: int = ORDER_VERSION
    ) -> None:
        self.store = store
        self.seq_len = seq_len
        self.seed = seed
        self.order_version = order_version
        if store.has_conversations:
            self.samples_per_epoch = store.metadata["sequences"]
        else:
            self.samples_per_epoch = math.ceil(store.token_count / seq_len)
        self._is_large = store.document_count > LARGE_STORE_DOCUMENTS and order_version > 1
        self._get_block_order = functools.lru_cache(maxsize=2)(self._compute_block_order)
        self._get_document_order = functools.lru_cache(maxsize=4)(self._compute_document_order)

    def __reduce__(self) -> tuple[type, tuple[Any, ...]]:
        return StoreStream, (self.store, self.seq_len, self.seed, self.order_version)

    def with_seq_len(self, seq_len: int) -> "StoreStream":
        return StoreStream(self.store, seq_len, self.seed, self.order_version)

    def fill_row(self, position: int, row: np.ndarray) -> int:
        store = self.store
        epoch, index = divmod(int(position), self.samples_per_epoch)
        if self.seed is not None:
            epoch_seed = derive_seed(self.seed, "sequences", epoch)
            index = permute_index(index, self.samples_per_epoch, epoch_seed)

        if store.has_conversations:
            first_document, end_document = store.sequences[index : index + 2]
            bounds = store.offsets[first_document : end_document + 1]
            # A sequence that was packed for a larger `seq_len` keeps its end, which has an answer.
            offset = max(int(bounds[0]), int(bounds[-1]) - self.seq_len)
            starts = store.starts[first_document:end_document]
            return self._copy_tokens(starts, bounds, offset, self.seq_len, row)

        stream_offset = index * self.seq_len
        length = min(self.seq_len, store.token_count - stream_offset)
        filled_count = 0
        while filled_count < length:
            block, offset = self._locate_block(epoch, stream_offset + filled_count)
            starts, bounds = self._get_document_order(epoch, block)
            filled_count += self._copy_tokens(
                starts, bounds, offset, length - filled_count, row[:, filled_count:]
            )
        return length

    def _copy_tokens(
        self, starts: np.ndarray, bounds: np.ndarray, offset: int, max_count: int, row: np.ndarray
    ) -> int:
        """Copy up to `max_count` tokens from `offset` in some concatenated documents into `row`.

        `starts` [documents] has their indices in the store's tokens, and `bounds` [documents + 1]
        their offsets in the concatenation. Returns the number of tokens copied.
        """
        count = min(max_count, int(bounds[-1]) - offset)
        low, high = bounds.searchsorted((offset + 1, offset + count)).tolist()
        row_bounds = bounds[low - 1 : high + 1] - offset
        shifts = starts[low - 1 : high] - row_bounds[:-1]
        last_document_continues = row_bounds[-1] > count
        row_bounds[0] = 0
        row_bounds[-1] = count
        lengths = row_bounds[1:] - row_bounds[:-1]
        row_indices = np.arange(count)
        store_indices = shifts.repeat(lengths) + row_indices
        document_ends = row_bounds[1:-1] if last_document_continues else row_bounds[1:]

        row[0, :count] = self.store.tokens.take(store_indices)
        row[1, :count] = self.store.labels.take(store_indices + 1, mode="clip")
        row[1][document_ends - 1] = NO_TARGET
        row[2, :count] = row_indices - row_bounds[:-1].repeat(lengths)
        return count

    def _locate_block(self, epoch: int, stream_offset: int) -> tuple[int, int]:
        """Return the block at `stream_offset` in the epoch's tokens, and the offset within it."""
        if self._is_large:
            offsets = self.store.offsets
            block = (int(offsets.searchsorted(stream_offset, "right")) - 1) // BLOCK_DOCUMENTS
            return block, stream_offset - int(offsets[block * BLOCK_DOCUMENTS])
        blocks, bounds = self._get_block_order(epoch)
        index = int(bounds.searchsorted(stream_offset, "right")) - 1
        return int(blocks[index]), stream_offset - int(bounds[index])

    def _compute_block_order(self, epoch: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the blocks in the order of `epoch`, and their bounds in its token stream."""
        lengths = np.diff(self.store.offsets[:-1:BLOCK_DOCUMENTS], append=self.store.token_count)
        blocks = _compute_order(len(lengths), self.seed, "blocks", epoch)
        return blocks, np.append(0, np.cumsum(lengths[blocks]))

    def _compute_document_order(self, epoch: int, block: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the `starts` and `bounds` (see `_copy_tokens`) of a block's shuffled documents."""
        first_document = block * BLOCK_DOCUMENTS
        end_document = first_document + BLOCK_DOCUMENTS
        offsets = self.store.offsets[first_document : end_document + 1]
        order_index = block % _SHARED_ORDER_COUNT if self._is_large else block
        order = _get_cached_order(len(offsets) - 1, self.seed, "documents", epoch, order_index)
        bounds = np.zeros(len(offsets), np.int64)
        (offsets[1:] - offsets[:-1]).take(order).cumsum(out=bounds[1:])
        return self.store.starts[first_document:end_document].take(order), bounds
