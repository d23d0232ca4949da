"""A data source: the files and token stores behind one entry of a mixture."""

from dataclasses import dataclass
from typing import NamedTuple

from shardwright.data.discovery import DataFile
from shardwright.data.mixing import MixedStream
from shardwright.data.packing import ORDER_VERSION, SampleStream, StoreStream
from shardwright.data.store import TokenStore


@dataclass
class DataSource:
    """The data that has one weight in a mixture.

    Each pretokenized file has its own store, and all other files share one.
    """

    name: str
    files: list[DataFile]
    stores: list[TokenStore]

    def create_stream(
        self, seq_len: int, seed: int | None, order_version: int = ORDER_VERSION
    ) -> SampleStream:
        """Return the samples of all stores, which are shuffled unless `seed` is None."""
        return join_streams(
            [StoreStream(store, seq_len, seed, order_version) for store in self.stores]
        )


class OpenedSources(NamedTuple):
    """The sources of a job, before and after the validation split and conversation packing."""

    tokenized: list[DataSource]  # all documents of the files
    packed: dict[str, list[DataSource]]  # by split: `train` and `valid`


def join_streams(streams: list[SampleStream]) -> SampleStream:
    """Return a stream whose epoch has each sample of `streams` once."""
    return MixedStream(streams) if len(streams) > 1 else streams[0]


def sum_counts(stores: list[TokenStore], metadata_key: str) -> int:
    """Sum a counter in the metadata of `stores`. A store without `metadata_key` counts as 0."""
    return sum(store.metadata.get(metadata_key, 0) for store in stores)
