"""Token stores: detecting and repairing damage, changing source files, and permissions."""

import json
import os
import pickle
import shutil
import stat

import fsspec
import numpy as np
import pytest

from shardwright import InputError, files
from shardwright.data import cache, checksums, pretokenized, records, store_writer, tokenize
from shardwright.data.checksums import DamagedStoreError
from shardwright.data.store import TokenStore
from tests.data.support import save_checkpoint
from tests.support import harness

RECORD_COUNT = 300
RECORD_LENGTH = 8
CONVERSATIONS = [
    {"prompt": f"question {index}", "completion": f"answer {index}"} for index in range(40)
]


@pytest.fixture
def settings(tmp_path):
    ids = np.random.default_rng(0).integers(1, 200, (RECORD_COUNT, RECORD_LENGTH)).tolist()
    rows = [{"input_ids": row, "labels": [-100, *row[1:]]} for row in ids]
    return {
        "model.source": "tiny",
        "run.dir": tmp_path / "run",
        "data.train": harness.write_jsonl(tmp_path / "a.jsonl", rows),
        "data.cache": tmp_path / "cache",
        "data.seq_len": 32,
        "train.global_batch": 2,
    }


@pytest.fixture
def large_stores(monkeypatch):
    """Treat the tests' stores as large ones: many blocks, none verified at the start."""
    monkeypatch.setattr(checksums, "BLOCK_BYTES", 64)
    monkeypatch.setattr(cache, "_EAGER_VERIFY_BYTES", 0)
    monkeypatch.setattr(cache, "_EAGER_VERIFY_INDEX_BYTES", 0)


def read_epoch(job):
    samples = pickle.loads(pickle.dumps(job.samples["train"]))
    count = samples.samples_per_epoch
    return [array.tolist() for array in samples.read_rows(range(count), count)]


def get_store(job):
    return job.sources[0].stores[0]


def flip_bit(path, offset=None):
    content = bytearray(path.read_bytes())
    content[len(content) // 16 * 8 if offset is None else offset] ^= 1
    path.write_bytes(content)


def strip_checksums(directory):
    """Convert a store to the format of release 0.1, without checksums or a revision."""
    for path in directory.glob("*.xxh3"):
        path.unlink()
    metadata = files.read_json(directory / "store.json")
    metadata = {
        key: value for key, value in metadata.items() if key not in ("checksum", "revision")
    }
    (directory / "store.json").write_text(json.dumps(metadata))


@pytest.mark.parametrize(
    ("name", "damage"),
    [
        *((name, flip_bit) for name in ("tokens.bin", "labels.bin", "offsets.bin", "tokens.xxh3")),
        ("tokens.bin", lambda path: os.truncate(path, 10)),
        ("offsets.xxh3", os.unlink),
        ("store.json", os.unlink),
        ("store.json", lambda path: path.write_text("")),
        ("store.json", lambda path: path.write_text("{}")),
        ("store.json", lambda path: path.write_text('{"format": 1}')),
        ("store.json", lambda path: flip_bit(path, path.read_text().index('"format"') + 10)),
        ("store.json", lambda path: flip_bit(path, path.read_text().index('"hash"') + 12)),
    ],
)
def test_a_small_damaged_store_is_rebuilt_by_the_same_command(settings, caplog, name, damage):
    job = harness.prepare_job(settings)
    expected = job.identity.data, read_epoch(job)
    damage(get_store(job).directory / name)
    job = harness.prepare_job(settings)
    assert (job.identity.data, read_epoch(job)) == expected
    assert "Rebuilding the damaged token store" in caplog.text


@pytest.mark.parametrize(
    "array_name", ["tokens", "labels", "offsets", "starts", "sequences", "parent offsets"]
)
def test_damage_in_a_large_store_stops_the_read_and_is_repaired_next(
    settings, large_stores, array_name
):
    harness.write_jsonl(settings["data.train"], CONVERSATIONS)
    settings |= {"data.seq_len": 64, "data.valid_share": 0.1}
    job = harness.prepare_job(settings)
    expected = read_epoch(job)
    view = get_store(job)
    if array_name == "parent offsets":  # only building a view reads them
        flip_bit(view.tokens.directory / "offsets.bin")
        for directory in set(view.directory.parent.glob("*/")) - {view.tokens.directory}:
            shutil.rmtree(directory)
    else:
        flip_bit(getattr(view, array_name).path)
        with pytest.raises(DamagedStoreError, match=f"{array_name}.bin has a wrong checksum"):
            read_epoch(harness.prepare_job(settings))
    assert read_epoch(harness.prepare_job(settings)) == expected


def test_only_the_blocks_that_are_read_are_verified(settings, large_stores):
    directory = get_store(harness.prepare_job(settings)).directory
    expected = np.fromfile(directory / "tokens.bin", "<u2")
    flip_bit(directory / "tokens.bin", 64 * 10)
    flip_bit(directory / "offsets.bin", 64 * 10)
    store = TokenStore(directory)
    assert store.tokens.take(np.array([319, 352])).tolist() == expected[[319, 352]].tolist()
    assert store.offsets.searchsorted(RECORD_LENGTH * 200) == 200
    reads = [
        lambda: store.tokens[351],
        lambda: store.tokens[300:321],
        lambda: store.tokens.take(np.array([0, 340])),
        lambda: store.offsets.searchsorted(RECORD_LENGTH * 83),
    ]
    for read in reads:
        with pytest.raises(DamagedStoreError, match="at byte 640"):
            read()


@pytest.mark.parametrize("is_damaged", [False, True])
def test_a_store_without_checksums_is_verified_once(settings, large_stores, caplog, is_damaged):
    harness.write_jsonl(
        settings["data.train"], [{"text": f"document {index}"} for index in range(50)]
    )
    job = harness.prepare_job(settings)
    expected = job.identity.data, read_epoch(job)
    directory = get_store(job).directory
    strip_checksums(directory)
    if is_damaged:
        flip_bit(directory / "tokens.bin")
    with caplog.at_level("INFO"):
        for _ in range(2):
            job = harness.prepare_job(settings)
            assert (job.identity.data, read_epoch(job)) == expected
    assert (get_store(job).directory, get_store(job).has_checksums) == (directory, True)
    assert (caplog.text.count("Verifying"), caplog.text.count("tokenizing")) == (1, is_damaged)


def test_an_outdated_store_is_used_only_by_the_runs_that_started_on_it(
    settings, tmp_path, monkeypatch
):
    (tmp_path / "a.tsv").write_text('id\ttext\n1\t"To be\n2\tor not\n3\t6 feet 2"\n' * 9)
    settings |= {"data.train": tmp_path / "a.tsv", "data.seq_len": 8}
    with monkeypatch.context() as earlier_release:
        earlier_release.setattr("shardwright.data.delimited._has_merged_rows", lambda *_: False)
        earlier_release.setattr("shardwright.data.delimited._uses_quoting", lambda *_: True)
        old_job = harness.prepare_job(settings)
    expected = read_epoch(old_job)
    save_checkpoint(old_job, 1)
    strip_checksums(get_store(old_job).directory)
    (tmp_path / "a.tsv").chmod(0o600)
    new_job = harness.prepare_job(settings | {"run.dir": tmp_path / "new"})
    assert stat.S_IMODE(get_store(old_job).directory.stat().st_mode) == 0o700
    save_checkpoint(new_job, 1)
    assert (get_store(old_job).document_count, get_store(new_job).document_count) == (9, 27)
    assert read_epoch(harness.prepare_job(settings)) == expected
    resumed_new_job = harness.prepare_job(settings | {"run.dir": tmp_path / "new"})
    assert read_epoch(resumed_new_job) == read_epoch(new_job)


def test_an_outdated_store_does_not_hide_a_field_that_is_refused_now(settings, monkeypatch):
    rows = [{"text": "a caption"}] * 8 + [{"text": "a caption", "image": "a.png"}]
    harness.write_jsonl(settings["data.train"], rows)
    with monkeypatch.context() as earlier_release:
        earlier_release.setattr(
            records.RecordParser, "parse_record", lambda _, row: records.TextRecord(row["text"])
        )
        directory = get_store(harness.prepare_job(settings)).directory
    strip_checksums(directory)
    metadata = files.read_json(directory / "store.json") | {"used": {"field": True}}
    (directory / "store.json").write_text(json.dumps(metadata))
    with pytest.raises(InputError, match=r"line 9: .*image"):
        harness.prepare_job(settings)


def test_the_records_of_a_store_without_a_revision_are_checked_once(settings, monkeypatch):
    harness.write_jsonl(settings["data.train"], [{"text": "a caption"}] * 9)
    directory = get_store(harness.prepare_job(settings)).directory
    strip_checksums(directory)
    assert get_store(harness.prepare_job(settings)).directory == directory
    monkeypatch.setattr(store_writer, "RecordReader", None)
    assert get_store(harness.prepare_job(settings)).directory == directory


@pytest.fixture
def token_file(settings, tmp_path):
    np.save(path := tmp_path / "a.npy", np.arange(1, 257, dtype=np.int32).reshape(8, 32))
    settings["data.train"] = path
    return path


@pytest.mark.parametrize("token_id", [-1, 100_000])
def test_an_id_outside_the_vocabulary_is_caught_in_a_verified_block(
    settings, token_file, monkeypatch, token_id
):
    monkeypatch.setattr(checksums, "_STAT_INTERVAL_SECONDS", 1e9)
    samples = harness.prepare_job(settings).samples["train"]
    samples.read_rows(range(8), 8)
    np.load(token_file, "r+")[3, 3] = token_id
    with pytest.raises(DamagedStoreError, match=f"a.npy has id {token_id}, outside the model's"):
        samples.read_rows(range(8), 8)


def test_a_token_file_that_is_rewritten_during_a_run_stops_it(settings, token_file, monkeypatch):
    monkeypatch.setattr(checksums, "_STAT_INTERVAL_SECONDS", -1)
    samples = harness.prepare_job(settings).samples["train"]
    expected = samples.read_rows(range(8), 8).tokens.tolist()
    os.utime(token_file, (1, 1))
    assert samples.read_rows(range(8), 8).tokens.tolist() == expected
    np.save(token_file, np.load(token_file)[::-1].copy())
    with pytest.raises(DamagedStoreError, match=r"a\.npy has a wrong checksum"):
        samples.read_rows(range(8), 8)


def test_a_token_file_that_changes_while_it_is_indexed_is_refused(
    settings, token_file, monkeypatch
):
    read_layout = pretokenized._read_layout

    def corrupt_and_read_layout(*arguments):
        flip_bit(token_file)
        return read_layout(*arguments)

    monkeypatch.setattr(pretokenized, "_read_layout", corrupt_and_read_layout)
    with pytest.raises(InputError, match=r"a\.npy has changed since it was hashed"):
        harness.prepare_job(settings)


@pytest.mark.parametrize("edit", ["plain", "same time", "half a record", "reverted", "remote"])
def test_a_file_edited_while_it_is_tokenized_is_not_cached(settings, tmp_path, monkeypatch, edit):
    original = b'{"text": "old words"}\n' * 9
    edited = original[:-5] if edit == "half a record" else original.replace(b"old", b"new")
    if edit == "remote":
        path = files.resolve_location(f"memory://{tmp_path.name}/b.jsonl")
    else:
        path = tmp_path / "b.jsonl"
    path.write_bytes(original)
    settings["data.train"] = str(path)
    iterate_batches = tokenize.BatchTokenizer.__iter__
    if edit != "remote":
        os.utime(path, (1, 1))

    def edit_and_iterate(batch_tokenizer):
        path.write_bytes(edited)
        if edit == "same time":
            os.utime(path, (1, 1))
        yield from iterate_batches(batch_tokenizer)
        if edit == "reverted":
            path.write_bytes(original)

    with monkeypatch.context() as patch:
        patch.setattr(tokenize.BatchTokenizer, "__iter__", edit_and_iterate)
        with pytest.raises(InputError, match=r"b\.jsonl changed while it was being tokenized"):
            harness.prepare_job(settings)
    assert not list(tmp_path.glob("cache/stores/*/"))


@pytest.mark.parametrize("progress", ["", "{}", '{"sizes": {"tokens.bin": 999999}}'])
def test_damaged_progress_restarts_the_tokenization(settings, progress):
    store = get_store(harness.prepare_job(settings))
    partial = store.directory.rename(store.directory.with_suffix(".partial"))
    (partial / store_writer.PROGRESS_NAME).write_text(progress)
    assert get_store(harness.prepare_job(settings)).metadata == store.metadata


def get_derived_modes(cache_directory):
    """Return the union of the group and other bits of all that was derived from the corpus."""
    paths = [*cache_directory.glob("stores/*/"), *cache_directory.glob("stores/*/*")]
    hash_files = [path for path in cache_directory.glob("hashes/*") if path.suffix != ".lock"]
    assert paths and hash_files
    return np.bitwise_or.reduce([path.stat().st_mode & 0o077 for path in paths + hash_files])


@pytest.fixture
def default_umask():
    previous = os.umask(0o022)
    yield
    os.umask(previous)


@pytest.mark.parametrize(
    ("file_mode", "directory_mode", "expected"),
    [(0o600, 0o755, 0), (0o644, 0o700, 0), (0o640, 0o755, 0o050), (0o644, 0o755, 0o055)],
)
def test_stores_are_no_more_readable_than_their_sources(
    settings, tmp_path, monkeypatch, default_umask, file_mode, directory_mode, expected
):
    monkeypatch.setattr(files.time, "time", lambda: 1e12)  # so that hashes are cached
    (corpus := tmp_path / "corpus").mkdir(directory_mode)
    harness.write_jsonl(corpus / "a.jsonl", CONVERSATIONS).chmod(file_mode)
    np.save(corpus / "b.npy", np.ones((9, 4), np.int32))
    (corpus / "b.npy").chmod(file_mode)
    (tmp_path / "link.jsonl").symlink_to(corpus / "a.jsonl")
    settings |= {"data.train": [tmp_path / "link.jsonl", corpus / "b.npy"], "data.valid_share": 0.2}
    harness.prepare_job(settings)
    assert get_derived_modes(tmp_path / "cache") == expected
    corpus.chmod(0o700)
    harness.prepare_job(settings)
    assert get_derived_modes(tmp_path / "cache") == 0


def test_the_store_of_a_url_and_the_default_cache_are_private(settings, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    (tmp_path / "shardwright").mkdir(0o755)
    fsspec.filesystem("memory").pipe(url := f"memory://{tmp_path.name}/a.txt", b"words " * 30)
    del settings["data.cache"]
    store = get_store(harness.prepare_job(settings | {"data.train": url}))
    directories = [store.directory, tmp_path / "shardwright"]
    assert [stat.S_IMODE(path.stat().st_mode) for path in directories] == [0o700, 0o700]


def test_another_users_private_store_is_not_modified(settings, monkeypatch):
    private = get_store(harness.prepare_job(settings))
    monkeypatch.setattr(os, "access", lambda path, mode: path != private.directory)
    rebuilt = get_store(harness.prepare_job(settings))
    assert (rebuilt.directory != private.directory, rebuilt.hash) == (True, private.hash)
    assert TokenStore(private.directory).tokens.tolist() == rebuilt.tokens.tolist()


def test_a_local_hub_dataset_is_converted_in_a_private_directory(settings, tmp_path):
    pytest.importorskip("datasets")
    (corpus := tmp_path / "corpus").mkdir(0o700)
    harness.write_jsonl(corpus / "train.jsonl", [{"text": "words " * 30}])
    (converted,) = harness.prepare_job(settings | {"data.train": f"hf:{corpus}"}).sources[0].files
    (directory,) = tmp_path.glob("cache/datasets/*")
    assert converted.name.startswith(f"{directory}/")
    assert stat.S_IMODE(directory.stat().st_mode) == 0o700
