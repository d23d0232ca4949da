"""The files that a directory or glob matches: links, runs, caches, splits and validation files."""

import json
import os
import shutil
from pathlib import Path

import pytest

from shardwright import InputError
from shardwright.checkpoint.run_directory import RunDirectory
from shardwright.data.discovery import find_files
from tests.data.support import save_checkpoint
from tests.support import harness


def write_files(root, *names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(json.dumps({"text": f"the content of {name} " * 9}) + "\n")


def find_names(root, pattern="", setting="data.train"):
    data_files = find_files(setting, [os.path.join(root, pattern)], root.parent / "cache")
    return [os.path.relpath(file.name, root) for file in data_files]


def get_training_names(job):
    return [os.path.basename(file.name) for source in job.sources for file in source.files]


@pytest.fixture
def corpus(tmp_path):
    return tmp_path / "corpus"


@pytest.fixture
def settings(tmp_path, corpus):
    paths = {"run.dir": tmp_path / "run", "data.train": corpus, "data.cache": tmp_path / "cache"}
    return paths | {"model.source": "tiny", "data.seq_len": 8, "train.global_batch": 1}


@pytest.mark.parametrize("pattern", ["", "**", "**/*.txt", "**/**/*.txt"])
def test_each_file_is_found_once_whatever_links_to_it(tmp_path, corpus, pattern):
    write_files(tmp_path, "corpus/b.txt", "corpus/v2/c.txt", "elsewhere/d.txt", "sibling/e.txt")
    links = {"latest": "v2", "self": ".", "again": ".", "up": "..", "a.txt": "b.txt", "x": "x"}
    for name, target in (links | {"external": "../elsewhere"}).items():
        (corpus / name).symlink_to(target)
    (corpus / "hard.txt").hardlink_to(corpus / "b.txt")
    if pattern == "**":  # it matches files of any type
        (corpus / "x").unlink()
    assert find_names(corpus, pattern) == ["b.txt", "external/d.txt", "v2/c.txt"]


def test_a_broken_link_is_reported(corpus):
    write_files(corpus, "a.txt")
    (corpus / "b.txt").symlink_to("absent.txt")
    with pytest.raises(InputError, match=r"b\.txt is a broken symbolic link"):
        find_names(corpus)


@pytest.mark.parametrize("pattern", ["", "**/*.json*"])
def test_only_real_run_directories_are_excluded(corpus, settings, pattern):
    write_files(corpus, "a.jsonl", "sport/b.jsonl", "sport/metrics.jsonl", "sport/run.json")
    job = harness.prepare_job(settings | {"run.dir": corpus / "runs/first"})
    RunDirectory.from_settings(job.settings).begin_job(job.settings, 0, "")
    write_files(corpus, "runs/first/metrics.jsonl", "runs/first/export/config.json")
    expected = ["a.jsonl", "sport/b.jsonl", "sport/metrics.jsonl", "sport/run.json"]
    assert find_names(corpus, pattern) == expected
    write_files(corpus, "runs/first/samples.jsonl")
    assert find_names(corpus, "runs/*/*.jsonl") == ["runs/first/samples.jsonl"]


@pytest.mark.parametrize("cache_name", [".", "corpus", "corpus/cache"])
def test_the_cache_may_be_above_at_or_in_the_corpus(tmp_path, corpus, settings, cache_name):
    write_files(corpus, "a.jsonl", "stores/b.jsonl")
    settings["data.cache"] = tmp_path / cache_name
    for train in (corpus, corpus, f"{corpus}/**/*.json*"):
        job = harness.prepare_job(settings | {"data.train": train})
        assert get_training_names(job) == ["a.jsonl", "b.jsonl"]


@pytest.mark.parametrize(
    ("training", "validation", "unused"),
    [
        (["train.jsonl"], ["val.jsonl"], ["test.jsonl"]),
        (["train/a.txt", "train/b.txt"], ["test/c.txt"], []),
        (["d/train-00000-of-00002.csv", "d/train-00001-of-00002.csv"], ["d/dev-0-of-1.csv"], []),
        (["wiki.train.txt"], ["wiki.valid.txt"], ["wiki.test.txt"]),
    ],
)
def test_each_setting_selects_its_split_of_a_directory(corpus, training, validation, unused):
    write_files(corpus, *training, *validation, *unused)
    assert find_names(corpus) == training
    assert find_names(corpus, setting="data.valid") == validation


def test_names_that_only_resemble_splits_are_all_read(corpus):
    names = ["contest.txt", "night-train.txt", "test/a.txt", "turing-test.txt"]
    write_files(corpus, *names)
    assert find_names(corpus) == names


def test_a_saved_dataset_dict_is_read_by_split(corpus, settings):
    datasets = pytest.importorskip("datasets")
    counts = {"train": 6, "test": 2, "unsupervised": 3}
    splits = {
        split: datasets.Dataset.from_dict({"text": [split] * count})
        for split, count in counts.items()
    }
    datasets.DatasetDict(splits).save_to_disk(corpus)
    shutil.copy(next(corpus.glob("test/*.arrow")), corpus / "train/data-00001-of-00002.arrow")
    job = harness.prepare_job(settings | {"data.valid": corpus})
    assert [job.samples[split].store.document_count for split in ("train", "valid")] == [6, 2]
    (corpus / "train").rename(corpus / "english")
    with pytest.raises(InputError, match="has the splits english, test, unsupervised; name one"):
        harness.prepare_job(settings)


def test_a_glob_that_matches_a_test_split_logs_a_warning(corpus, settings, caplog):
    write_files(corpus, "train.jsonl", "test.jsonl")
    job = harness.prepare_job(settings | {"data.train": f"{corpus}/*.jsonl"})
    assert get_training_names(job) == ["test.jsonl", "train.jsonl"]
    assert "test.jsonl is trained on" in caplog.text


@pytest.mark.parametrize("make_alias", [None, os.symlink, os.link, shutil.copy])
def test_a_validation_file_in_the_corpus_is_not_trained_on(
    tmp_path, corpus, settings, caplog, make_alias
):
    write_files(corpus, "a.jsonl", "b.jsonl")
    settings["data.valid"] = tmp_path / "held_out.jsonl" if make_alias else corpus / "b.jsonl"
    if make_alias:
        make_alias(corpus / "b.jsonl", settings["data.valid"])
    assert get_training_names(harness.prepare_job(settings)) == ["a.jsonl"]
    assert "measured on training data" not in caplog.text
    job = harness.prepare_job(settings | {"data.train": [corpus / "a.jsonl", corpus / "b.jsonl"]})
    assert get_training_names(job) == ["a.jsonl", "b.jsonl"]
    assert "b.jsonl is in both data.train and data.valid, so the validation loss" in caplog.text


def test_a_run_that_started_on_all_files_resumes_on_them(corpus, settings):
    write_files(corpus, "held_out.jsonl", "test.jsonl", "train.jsonl")
    first = harness.prepare_job(settings | {"data.train": f"{corpus}/*"})
    save_checkpoint(first, 1)
    resumed = harness.prepare_job(settings | {"data.valid": corpus / "held_out.jsonl"})
    assert (resumed.is_resumed, resumed.identity.data) == (True, first.identity.data)


def test_a_directory_matches_only_data_files_and_a_glob_any_file(tmp_path):
    for name in (
        "b.txt",
        "a.jsonl",
        "deep/c.TXT",
        "README.md",
        "deep/d.csv.gz",
        "a.jsonl.gz",
        "dataset_info.json",
        "cache-7ca5d8441736dbb1.arrow",
        "model.bin",
        ".hidden/d.txt",
        "cache/e.json",
        "runs/a/run.json",
        "runs/a/metrics.jsonl",
    ):
        (tmp_path / "[x]" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "[x]" / name).touch()

    def find_base_names(pattern):
        return [
            Path(file.name).name
            for file in find_files("data.train", [f"{tmp_path}/{pattern}"], tmp_path / "[x]/cache")
        ]

    assert find_base_names("[x]") == ["a.jsonl", "b.txt", "c.TXT", "d.csv.gz"]
    assert find_base_names("*/*.md") == ["README.md"]
    with pytest.raises(InputError, match=r"data.train: no such file or directory: .*\*.csv"):
        find_base_names("*.csv")
