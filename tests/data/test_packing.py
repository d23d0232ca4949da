"""Packing documents into sequences, and the permutations that shuffle them."""

import collections
import random

import numpy as np
import pytest

from shardwright.data import packing
from shardwright.data.packing import StoreStream
from shardwright.data.shuffle import compute_permutation, permute_index
from tests.data.support import read_documents, write_numbered_documents


@pytest.mark.parametrize("seed", range(8))
def test_packing_loses_no_target_and_crosses_no_document(build_store, tmp_path, monkeypatch, seed):
    monkeypatch.setattr(packing, "LARGE_STORE_DOCUMENTS", 29 + seed % 2)
    monkeypatch.setattr(packing, "BLOCK_DOCUMENTS", 4)
    generator = random.Random(seed)
    lengths = [generator.choice([1, 2, 5, 16, 41]) for _ in range(30)]
    seq_len = generator.randint(2, 40)
    store = build_store(
        write_numbered_documents(tmp_path / "a.jsonl", lengths), None, vocab_size=2000
    )
    samples = StoreStream(store, seq_len, seed)
    starts = {ids[0] for ids in read_documents(store)}
    epochs = []
    for epoch in range(3):
        count = samples.samples_per_epoch
        tokens, targets, positions, _ = samples.read_rows(
            range(epoch * count, (epoch + 1) * count), count
        )
        assert sorted(tokens[tokens > 0]) == list(range(1, sum(lengths) + 1))
        is_end = np.isin(tokens + 1, [*starts, 1, sum(lengths) + 1])
        assert (targets == np.where(is_end, -100, tokens + 1)).all()
        is_start = np.isin(tokens, list(starts)) | (np.arange(seq_len) == 0)
        assert ((positions == 0) == is_start)[tokens > 0].all()
        assert ((np.diff(positions) == 1) | (positions[:, 1:] == 0)).all()
        epochs.append(tokens.tobytes())
    assert len(set(epochs)) == 3


def test_records_of_seq_len_are_one_sequence_each(build_store, tmp_path):
    store = build_store(write_numbered_documents(tmp_path / "a.jsonl", [4] * 30), None)
    rows = StoreStream(store, 4, 0).read_rows(range(30), 30).tokens.tolist()
    assert rows != read_documents(store)
    assert sorted(rows) == read_documents(store)
    assert StoreStream(store, 4, 0).read_rows([17], 1).tokens.tolist() == [rows[17]]
    assert StoreStream(store, 4, 1).read_rows(range(30), 30).tokens.tolist() != rows


def test_permutations_are_bijective_and_uniform():
    for count in (1, 2, 3, 17, 256, 1000):
        assert sorted(permute_index(index, count, 5) for index in range(count)) == list(
            range(count)
        )
    first_entry_counts = collections.Counter(permute_index(0, 10, seed) for seed in range(5000))
    assert 400 < min(first_entry_counts.values()) <= max(first_entry_counts.values()) < 600


def test_the_order_is_part_of_the_checkpoint_format():
    """A checkpoint holds only a position, so a change here changes what a resumed run reads."""
    assert [permute_index(index, 1000, 7) for index in range(4)] == [779, 305, 930, 984]
    assert compute_permutation(6, 7).tolist() == [2, 0, 1, 5, 4, 3]
