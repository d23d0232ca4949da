"""Megatron, NumPy and raw token files, which are read in place."""

import numpy as np
import pytest

from shardwright import InputError
from shardwright.data import pretokenized
from shardwright.data.discovery import find_files
from shardwright.settings.data import DataSettings
from tests.data.support import read_documents, write_megatron_pair


@pytest.fixture
def read_token_file(tmp_path, monkeypatch):
    """A function that indexes a token file in chunks of 2 tokens, and returns its documents."""
    monkeypatch.setattr(pretokenized, "CHUNK_ELEMENTS", 2)

    def read_token_file(path, eos_id=None, **data):
        (file,) = find_files("data.train", [str(path)], tmp_path / "cache")
        settings = DataSettings(cache=tmp_path / "cache", **data)
        store = pretokenized.open_token_file(file, settings, eos_id, vocab_size=50)
        assert not (store.directory / "tokens.bin").exists()
        return read_documents(store)

    return read_token_file


@pytest.mark.parametrize(("dtype", "dtype_code"), [("<u2", 8), ("<i4", 4)])
def test_megatron_pairs_are_read_in_place(read_token_file, tmp_path, dtype, dtype_code):
    prefix = write_megatron_pair(tmp_path / "a", [2, 1, 0, 3], [0, 2, 3, 4], dtype, dtype_code)
    for name in (prefix, f"{prefix}.bin", f"{prefix}.*", tmp_path):
        assert read_token_file(name) == [[1, 2, 3], [4, 5, 6]]


def test_megatron_offsets_can_exceed_32_bits(tmp_path):
    write_megatron_pair(tmp_path / "a", [2**30] * 3, range(4), "<i4", 4)
    ends = np.concatenate(
        list(pretokenized.MegatronIndex(tmp_path / "a.idx").iterate_document_ends())
    )
    assert (ends * 4).tolist() == [2**32, 2**33, 3 * 2**32]


@pytest.mark.parametrize(
    ("name", "damage", "message"),
    [
        ("a.idx", None, "a.bin has no index a.idx"),
        ("a.bin", lambda content: content[:-2], "a.bin has 8 bytes and should have 10"),
        ("a.bin", lambda content: content[:-2] + b"\x32\0", "a.bin, token 5: id 50 is beyond"),
        ("a.idx", lambda content: b"TNT" + content[3:], "header of a Megatron index"),
        ("a.idx", lambda content: content[:-1], "shorter than its header says"),
        (
            "a.idx",
            lambda content: content[:50] + b"\x06" + content[51:],
            "offsets do not follow its lengths",
        ),
    ],
)
def test_a_corrupt_megatron_pair_is_refused(read_token_file, tmp_path, name, damage, message):
    write_megatron_pair(tmp_path / "a", [2, 3], [0, 1, 2])
    path = tmp_path / name
    if damage:
        path.write_bytes(damage(path.read_bytes()))
    else:
        path.unlink()
    with pytest.raises(InputError, match=message):
        read_token_file(tmp_path / "a.bin")


def test_npy_and_raw_token_files_are_split_into_documents(read_token_file, tmp_path):
    tokens = np.array([4, 0, 5, 6, 0, 7], np.uint32)
    path = tmp_path / "a.npy"
    np.save(path, tokens)
    assert (read_token_file(path, eos_id=0), read_token_file(path)) == (
        [[4, 0], [5, 6, 0], [7]],
        [tokens.tolist()],
    )
    np.save(path, tokens.reshape(2, 3))
    assert read_token_file(path, eos_id=0) == [[4, 0, 5], [6, 0, 7]]
    tokens.tofile(path)
    assert read_token_file(path, eos_id=0, raw_dtype="uint32") == [[4, 0], [5, 6, 0], [7]]
    with pytest.raises(InputError, match="has no NumPy header"):
        read_token_file(path)
    for refused in (tokens.astype(float), np.array([[1], [2, 3]], object)):
        np.save(path, refused)
        with pytest.raises(InputError, match=r"a.npy holds float64|cannot read .*a.npy"):
            read_token_file(path)


@pytest.mark.parametrize(
    ("boundaries", "expected_ends"),
    [([], [2, 3, 6, 8]), ([0], [2, 3, 6, 8]), ([0, 2], [3, 6, 8]), ([1, 4], [2, 8])],
)
def test_megatron_sequences_after_the_last_boundary_are_documents(
    tmp_path, monkeypatch, boundaries, expected_ends
):
    monkeypatch.setattr(pretokenized, "CHUNK_ELEMENTS", 3)
    write_megatron_pair(tmp_path / "a", [2, 1, 3, 2], boundaries)
    index = pretokenized.MegatronIndex(tmp_path / "a.idx")
    assert np.concatenate(list(index.iterate_document_ends())).tolist() == expected_ends
