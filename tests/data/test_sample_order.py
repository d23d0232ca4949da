"""Mixtures, skips and the validation split, in a run that is resumed and branched."""

import collections
import itertools
import pickle
import random
import shutil
import tracemalloc

import numpy as np
import pytest

import shardwright
from shardwright import InputError, files
from shardwright.checkpoint.manifest import Manifest
from shardwright.data import packing, views
from shardwright.data.mixing import _WeightedRoundRobin
from shardwright.data.store import TokenStore
from shardwright.job.preparation import prepare_evaluation
from shardwright.parallel.world import join_world
from shardwright.settings.batch_schedule import BatchSchedule
from shardwright.settings.schema import TrainSettings
from shardwright.training import restore, tasks
from tests.data.support import save_checkpoint, write_numbered_documents
from tests.support import harness


@pytest.fixture
def settings(tmp_path):
    """Two sources with one sequence per record. Their records are numbered from 0 and 100."""
    paths = [
        harness.write_jsonl(tmp_path / name, [{"input_ids": [number] * 4} for number in numbers])
        for name, numbers in (("a.jsonl", range(60)), ("b.jsonl", range(100, 120)))
    ]
    return {
        "model.source": "tiny",
        "run.dir": tmp_path / "run",
        "data.train": paths,
        "data.seq_len": 4,
        "train.global_batch": 8,
        "train.steps": 20,
    }


def read_steps(job, first_step=0, last_step=20, start_position=0):
    """Return the record numbers in each step after `first_step`, through `last_step`."""
    schedule = BatchSchedule(job.settings)
    samples = pickle.loads(pickle.dumps(job.samples["train"]))
    bounds = [
        start_position + schedule.count_samples(step) for step in range(first_step, last_step + 1)
    ]
    return [
        samples.read_rows(range(start, end), end - start).tokens[:, 0].tolist()
        for start, end in itertools.pairwise(bounds)
    ]


def flatten_steps(steps):
    return [number for step in steps for number in step]


@pytest.mark.parametrize("seed", range(4))
def test_round_robin_is_proportional_and_reads_each_source_without_gaps(seed):
    generator = random.Random(seed)
    weights = [1, *generator.choices([0, 0.1, 1 / 3, 2, 7], k=3 * seed)]
    schedule = _WeightedRoundRobin(weights)
    counts = [0] * len(weights)
    for draw_index in range(500):
        assert schedule.count_samples(draw_index) == counts
        assert np.abs(counts - draw_index * np.array(weights) / sum(weights)).max() <= 2
        source, earlier_count = schedule.select_source(draw_index)
        assert earlier_count == counts[source] and weights[source]
        counts[source] += 1


def test_weights_change_at_their_step_under_batch_warmup(settings, caplog):
    overrides = {"data.weights": [3, 1], "data.reweight": ["6:1,1", "11:0,1"]}
    with caplog.at_level("INFO"):
        steps = read_steps(
            harness.prepare_job(settings | overrides | {"train.batch_warmup": ["4:48"]})
        )
    proportions = [sum(number >= 100 for number in step) / len(step) for step in steps]
    assert proportions == [0.25] * 5 + [0.5] * 5 + [1] * 10
    second_source = [number for number in flatten_steps(steps) if number >= 100]
    assert all(
        sorted(second_source[start : start + 20]) == list(range(100, 120))
        for start in range(0, 100, 20)
    )
    assert "(a.jsonl): 27.7% of the run, 0.683 epochs" in caplog.text
    assert "(b.jsonl): 72.3% of the run, 5.35 epochs" in caplog.text


@pytest.mark.parametrize("mixture", [{}, {"data.weights": [1, 2], "data.reweight": ["3:2,1"]}])
def test_a_skip_added_on_resume_does_not_change_earlier_steps(settings, mixture):
    job = harness.prepare_job(settings | mixture)
    expected = read_steps(job, last_step=24)
    save_checkpoint(job, 5)
    job = harness.prepare_job({"run.dir": settings["run.dir"], "data.skip": ["6-8", "12"]})
    assert read_steps(job) == expected[:5] + expected[8:14] + expected[15:]
    save_checkpoint(job, 7)
    assert read_steps(harness.prepare_job({"run.dir": settings["run.dir"]})) == read_steps(job)
    for skip in ("6-9", "12", "7"):
        with pytest.raises(InputError, match="changes the samples of the 7 steps taken"):
            harness.prepare_job(settings | {"data.skip": skip})


def test_a_skip_at_a_reweight_step_skips_samples_of_the_new_weights(settings):
    settings |= {"data.weights": [1, 0], "data.reweight": "4:0,1"}
    expected = read_steps(harness.prepare_job(settings), last_step=22)
    assert (
        read_steps(harness.prepare_job(settings | {"data.skip": "4-5"}))
        == expected[:3] + expected[5:]
    )


def test_a_branch_with_other_weights_continues_in_each_source(settings, tmp_path):
    parent = harness.prepare_job(
        settings | {"data.weights": [1, 1], "data.reweight": "3:3,1", "data.skip": "2"}
    )
    save_checkpoint(parent, 4)
    branch = {"run.from": settings["run.dir"], "run.dir": tmp_path / "branch", "train.steps": 5}
    assert read_steps(harness.prepare_job(branch), last_step=5, start_position=32) == read_steps(
        parent, 4, 9
    )
    job = harness.prepare_job(branch | {"data.weights": [1, 0]})
    manifest = Manifest.read(job.checkpoints[0])
    assert restore.get_initial_progress(job, (None, manifest)).samples == 32
    actual = read_steps(job, last_step=3, start_position=32)
    assert (
        flatten_steps(actual)
        == [number for number in flatten_steps(read_steps(parent, 4)) if number < 100][:24]
    )
    save_checkpoint(job, 2, start_position=32)
    assert (
        read_steps(
            harness.prepare_job({"run.dir": tmp_path / "branch"}), last_step=3, start_position=32
        )
        == actual
    )


@pytest.mark.parametrize("lengths", [[4] * 120, [1, 7, 2, 6] * 30], ids=["unpacked", "packed"])
def test_each_sample_occurs_once_per_epoch_across_resumes_on_other_rank_counts(
    settings, tmp_path, lengths
):
    model = harness.make_model(tmp_path / "model", vocab_size=500, num_hidden_layers=1)
    settings |= {
        "model.source": model,
        "data.train": write_numbered_documents(tmp_path / "c.jsonl", lengths),
    }
    settings |= {"train.global_batch": 12, "train.steps": 30}
    expected = read_steps(harness.prepare_job(settings), last_step=30)
    actual = []
    for rank_count, first_step, last_step in ((4, 0, 3), (2, 3, 15), (3, 15, 20), (1, 20, 30)):
        job = harness.prepare_job(settings | {"parallel.ranks": rank_count})
        for position in range(12 * first_step, 12 * last_step, 12):
            positions_by_rank = [
                range(position + rank, position + 12, rank_count) for rank in range(rank_count)
            ]
            rows = [
                job.samples["train"].read_rows(positions, len(positions)).tokens
                for positions in positions_by_rank
            ]
            actual.append(np.stack(rows, 1).reshape(12, 4))
        save_checkpoint(job, last_step)
    assert [step[:, 0].tolist() for step in actual] == expected
    epochs = np.reshape(actual, (3, -1))
    assert (np.sort(epochs) == np.arange(1, 481)).all()
    assert len({epoch.tobytes() for epoch in epochs}) == 3


def test_uneven_files_are_all_used_and_too_little_data_is_refused(settings, tmp_path):
    np.save(tmp_path / "c.npy", np.arange(200, 224).repeat(4).reshape(24, 4))
    settings |= {"data.train": [settings["data.train"][1], tmp_path / "c.npy"], "train.steps": None}
    job = harness.prepare_job(settings)
    assert job.settings.train.steps == 6
    assert sorted(flatten_steps(read_steps(job))[:44]) == [*range(100, 120), *range(200, 224)]
    with pytest.raises(InputError, match=r"3 sequences .* train.global_batch = 8"):
        harness.prepare_job(
            settings | {"data.train": write_numbered_documents(tmp_path / "d.jsonl", [4] * 3)}
        )


def test_the_validation_share_is_whole_documents_of_each_source(settings, tmp_path, monkeypatch):
    monkeypatch.setattr(views, "CHUNK_ELEMENTS", 7)
    settings |= {"data.weights": [3, 1], "data.valid_share": 0.1, "train.valid_every": 2}
    job = harness.prepare_job(settings)
    held_out = job.samples["valid"].read_rows(range(8), 8).tokens[:, 0].tolist()
    assert job.samples["valid"].samples_per_epoch == 8
    assert job.samples["train"].samples_per_epoch == 72
    assert collections.Counter(number >= 100 for number in held_out) == {False: 6, True: 2}
    assert sorted(held_out + flatten_steps(read_steps(job, last_step=9))) == [
        *range(60),
        *range(100, 120),
    ]
    reseeded = harness.prepare_job(settings | {"run.seed": 1}).samples["valid"]
    assert reseeded.read_rows(range(8), 8).tokens[:, 0].tolist() == held_out

    settings |= {
        "model.source": harness.make_model(tmp_path / "model", vocab_size=120),
        "train.steps": 3,
    }
    for name, value in {"RANK": "0", "WORLD_SIZE": "1", "GLOO_SOCKET_IFNAME": "lo"}.items():
        monkeypatch.setenv(name, value)
    with join_world(TrainSettings(device="cpu"), (tmp_path / "rendezvous").as_uri()) as world:
        last_valid_loss = harness.run_training(world, settings)["result"].valid_loss
        requested = shardwright.Settings().replace({"run.dir": settings["run.dir"]})
        result = tasks.evaluate(world, prepare_evaluation(requested))
    metrics = harness.read_metrics(settings["run.dir"])
    assert ["valid_loss" in line for line in metrics] == [False, True, True]
    assert (result.loss, result.tokens) == (pytest.approx(last_valid_loss), 24)
    with pytest.raises(InputError, match=r"data.valid_share is 0.2 and was 0.1"):
        harness.prepare_job(settings | {"data.valid_share": 0.2})


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"data.weights": [1]}, "a weight for each of the 2 entries"),
        ({"data.weights": "0,0"}, "one above 0"),
        ({"data.reweight": "5:1,1"}, "needs data.weights"),
        ({"data.weights": [1, 1], "data.reweight": "5=1,1"}, "is not STEP:WEIGHTS"),
        ({"data.weights": [1, 1], "data.reweight": ["5:1,2", "4:1,1"]}, "a step after 5"),
        ({"data.skip": "9-3"}, "data.skip: '9-3' is not a range"),
        ({"data.train": __file__, "data.valid_share": 0.1}, "set data.separator"),
    ],
)
def test_invalid_settings_are_reported(settings, overrides, message):
    with pytest.raises(InputError, match=message):
        harness.prepare_job(settings | overrides)


def test_a_run_of_release_0_1_keeps_its_store_hash_and_order(settings, tmp_path, monkeypatch):
    """The constants were printed by that release."""
    monkeypatch.setattr(packing, "LARGE_STORE_DOCUMENTS", 100)
    texts = [{"text": f"{number} " * (number % 7)} for number in range(5000)]
    data = harness.write_jsonl(
        tmp_path / "c.jsonl", [*texts, {"input_ids": [1, 2], "labels": [1, 5]}]
    )
    job = harness.prepare_job(settings | {"data.train": data, "data.seq_len": 64})
    assert job.samples["train"].store.directory.name == "70b11c11b3165a0820498fdaea12269f"
    assert job.identity.data == "589cebc7d03a3d0eeb7ed4fe7a56eae7"
    save_checkpoint(job, 1, order=1)
    shutil.rmtree(job.samples["train"].store.directory)
    resumed = harness.prepare_job({"run.dir": settings["run.dir"]})
    rows = resumed.samples["train"].read_rows(range(0, 3000, 7), 430)
    assert (
        files.compute_digest([array.tolist() for array in rows])
        == "7cb2d36b2c7466d2a72af9d5259779fd"
    )


def test_a_store_of_a_billion_documents_is_opened_without_an_index(tmp_path):
    """Only the last block of this sparse store has tokens."""
    document_count = 10**9 // 1024 * 1024 + 1024
    token_count = 4096
    with (tmp_path / "offsets.bin").open("wb") as file:
        file.seek(8 * (document_count - 1024))
        file.write(np.arange(0, token_count + 1, 4).tobytes())
    np.arange(token_count, dtype="<u2").tofile(tmp_path / "tokens.bin")
    metadata = {"format": 1, "hash": "", "dtype": "<u2", "labels": False}
    (tmp_path / "store.json").write_bytes(
        files.serialize_json(metadata | {"documents": document_count, "tokens": token_count})
    )
    tracemalloc.start()
    rows = packing.StoreStream(TokenStore(tmp_path), 2048, 0).read_rows([10**12, 10**12 + 1], 2)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert sorted(rows.tokens.ravel()) == list(range(token_count))
    assert peak_bytes < 1 << 20
