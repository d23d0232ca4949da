"""Saving, resuming, branching and exporting."""

import itertools
import json
import math
import os
import shutil
from pathlib import Path
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file, save_file

import shardwright
from shardwright import InputError, RunError
from shardwright.checkpoint import hub_export, state, tensor_io
from shardwright.checkpoint.manifest import Manifest
from shardwright.checkpoint.run_directory import RunDirectory, find_checkpoints
from shardwright.checkpoint.storage import CheckpointStorage
from shardwright.data.packing import StoreStream
from shardwright.kernels import weight_gradients
from shardwright.runtime.control_channel import ControlChannel
from shardwright.training.callbacks import checkpointer
from shardwright.training.engine import TrainingEngine
from tests.support import harness, oracle

# 10 steps of 7 samples pass through the 18 sequences almost four times.
BASE_SETTINGS = {"train.steps": 10, "optim.warmup_steps": 3, "optim.lr": 1e-3, "optim.eps": 1e-6}
BASE_SETTINGS |= {"train.micro_batch": 2, "checkpoint.every": 1, "checkpoint.keep": 10}


class InjectedProcessExit(BaseException):
    pass


def resume_after_every_step(world, settings):
    return [
        harness.run_training(world, {**settings, "train.stop_after": step})
        for step in range(1, settings["train.steps"] + 1)
    ]


def record_sample_positions(world, settings):
    with mock.patch.object(
        StoreStream, "fill_row", autospec=True, side_effect=StoreStream.fill_row
    ) as fill:
        harness.run_training(world, settings)
    return [call.args[1] for call in fill.call_args_list]


def crash_at_each_write(world, settings, kind):
    """Crash at each rename, sync and delete of a run in turn, and then resume the run."""
    patch_free_memory = mock.patch.object(
        checkpointer, "estimate_free_host_memory", return_value=0 if kind == "waiting" else 1e9
    )
    for crash_index in itertools.count():
        case_settings = {**settings, "run.dir": f"{settings['run.dir']}/{crash_index}"}
        calls = itertools.count()

        def add_crash(original, crash_index=crash_index, calls=calls):
            def call_or_crash(*args, **kwargs):
                if next(calls) == crash_index:
                    raise InjectedProcessExit
                return original(*args, **kwargs)

            return call_or_crash

        harness.prepare_job(case_settings)
        patches = {
            name: add_crash(getattr(os, name)) for name in ("replace", "rename", "fsync", "rmdir")
        }
        try:
            prune = mock.patch.object(
                CheckpointStorage,
                "prune_checkpoints",
                autospec=True,
                side_effect=CheckpointStorage.prune_checkpoints,
            )
            with mock.patch.multiple(os, **patches), prune as committed, patch_free_memory:
                harness.run_training(
                    world, case_settings, ControlChannel(Path(case_settings["run.dir"]).parents[1])
                )
            return crash_index
        except InjectedProcessExit:
            if committed.called:
                assert RunDirectory(Path(case_settings["run.dir"])).checkpoints.list_steps(), (
                    "the committed checkpoint was lost"
                )
        harness.run_training(world, case_settings)


def train_with_nan_gradients(world, settings):
    """From step 3 on, rank 1's gradients are NaN."""
    original = weight_gradients.add_product
    patch_step = mock.patch.object(
        TrainingEngine, "run_step", autospec=True, side_effect=TrainingEngine.run_step
    )

    def add_corrupted_product(weight, left, right):
        is_corrupted = world.rank == 1 and step.call_count >= 3
        original(weight, left * torch.nan if is_corrupted else left, right)

    patch_product = mock.patch.object(weight_gradients, "add_product", add_corrupted_product)
    with patch_step as step, patch_product, pytest.raises(RunError) as caught:
        harness.run_training(world, settings)
    return str(caught.value)


def capture_input_error(world, settings):
    with pytest.raises(InputError) as caught:
        harness.run_training(world, settings)
    return str(caught.value)


def copy_and_damage(world, source, target, kind):
    def copy_and_edit():
        shutil.copytree(source, target)
        checkpoint = Path(target, "checkpoints/step-10")
        path = checkpoint / "rank-00001.safetensors"
        if kind == "flipped":
            content = bytearray(path.read_bytes())
            content[-5] ^= 1
            path.write_bytes(content)
        elif kind == "truncated":
            os.truncate(path, 1000)
        elif kind == "swapped":
            shutil.copy(checkpoint.with_name("step-9") / path.name, path)
        elif kind == "missing":
            path.unlink()
        else:
            path = checkpoint / "manifest.json"
            path.write_text(path.read_text().replace('"samples": 70', '"samples": 71'))

    world.run_on_rank_zero(copy_and_edit)


DAMAGE_KINDS = ("flipped", "truncated", "swapped", "missing", "manifest")


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return tmp_path_factory.mktemp("checkpoints")


@pytest.fixture(scope="module")
def make_settings(inputs, root):
    """A function of a run's name and changes that returns its settings, with a tied model."""
    tied = str(harness.make_model(root / "tied", tie_word_embeddings=True, rope_theta=500.0))

    def build_settings(name, changes=()):
        return {
            **inputs,
            **BASE_SETTINGS,
            "model.source": tied,
            "run.dir": str(root / name),
            **dict(changes),
        }

    return build_settings


@pytest.fixture(scope="module")
def results(make_settings, root):
    zero3 = {"parallel.zero": 3}
    dropout = {"model.dropout": 0.2, "train.precision": "bf16"}
    timed_saves = make_settings("clock", {"checkpoint.minutes": 1e-9})
    del timed_saves["checkpoint.every"]
    sgd = {"optim.name": "sgd", "optim.lr": 0.1, "optim.clip": 0}
    cooldown = {"run.from": str(root / "uninterrupted/checkpoints/step-6"), "train.steps": 2}
    cooldown |= {"optim.schedule": "wsd", "optim.decay_steps": 2, "run.dir": str(root / "cooldown")}
    constant = {"optim.schedule": "constant", "train.steps": 4}
    copy = {"run.from": str(root / "four/checkpoints/step-4"), "train.steps": 1, "optim.lr": 0}
    empty = [{"input_ids": [1] * 16, "labels": [-100] * 16}, {"input_ids": [1] * 16}]
    sparse = {"data.train": str(harness.write_jsonl(root / "sparse.jsonl", empty))}
    sparse |= {"train.global_batch": 1, "train.steps": 2}

    results = harness.run_on_ranks(
        4,
        {
            "on-4": (
                record_sample_positions,
                make_settings("moved", {**zero3, "train.stop_after": 4}),
            )
        },
    )
    shutil.copytree(root / "moved", root / "four")
    three_rank_settings = {"parallel.zero": 0, "train.stop_after": 7, "train.micro_batch": 1}
    later_results = [
        harness.run_on_ranks(
            3, {"on-3": (record_sample_positions, make_settings("moved", three_rank_settings))}
        )
    ]
    two_rank_cases = {
        "on-2": (record_sample_positions, make_settings("moved", {"parallel.zero": 2})),
        "uninterrupted": (harness.run_training, make_settings("uninterrupted", zero3)),
        "resumed": (resume_after_every_step, make_settings("resumed", zero3)),
        "uninterrupted-dropout": (
            harness.run_training,
            make_settings("uninterrupted-dropout", dropout),
        ),
        "resumed-dropout": (resume_after_every_step, make_settings("resumed-dropout", dropout)),
        "sgd": (resume_after_every_step, make_settings("sgd", sgd)),
        "again": (harness.run_training, make_settings("uninterrupted")),
        "cooldown": (record_sample_positions, cooldown),
        "constant": (harness.run_training, make_settings("constant", constant)),
        "short": (harness.run_training, make_settings("extended", {**constant, "train.steps": 3})),
        "extended": (harness.run_training, make_settings("extended", constant)),
        "parent": (harness.run_training, make_settings("parent", {**constant, "train.steps": 3})),
        "branch": (
            harness.run_training,
            {
                "run.from": str(root / "parent"),
                "run.dir": str(root / "branch"),
                "train.steps": 1,
                "optim.schedule": "constant",
                "train.micro_batch": 2,
                "train.precision": "fp32",
            },
        ),
        "kept": (
            harness.run_training,
            make_settings("kept", {"checkpoint.keep": 2, "checkpoint.keep_every": 4}),
        ),
        "clock": (harness.run_training, timed_saves),
        "unsaved": (harness.run_training, make_settings("unsaved", {"checkpoint.every": 0})),
        "nan": (train_with_nan_gradients, make_settings("nan", {"checkpoint.keep": 1})),
        "sparse": (harness.run_training, make_settings("sparse", sparse)),
    }
    for kind in DAMAGE_KINDS:
        two_rank_cases[f"damage-{kind}"] = (
            copy_and_damage,
            root / "uninterrupted",
            root / kind,
            kind,
        )
        two_rank_cases[kind] = (harness.run_training, make_settings(kind, zero3))
    later_results.append(harness.run_on_ranks(2, two_rank_cases))

    weights = load_file(root / "tied/model.safetensors")
    embedding = weights["model.embed_tokens.weight"]
    variants = {
        "incomplete": {
            name: tensor for name, tensor in weights.items() if name != "model.norm.weight"
        },
        "extra": {**weights, "model.layers.4.mlp.up_proj.weight": embedding.clone()},
        "wrong-shape": {**weights, "model.embed_tokens.weight": embedding[:50].clone()},
        "untied": {**weights, "lm_head.weight": embedding + 1},
    }
    one_rank_cases = {
        "copy": (harness.run_training, {**copy, "run.dir": str(root / "copy")}),
        "reference": (harness.run_training, make_settings("reference", {"train.steps": 2})),
    }
    for kind in ("waiting", "copy"):
        case_settings = make_settings(f"crashes-{kind}", {"train.steps": 2, "checkpoint.keep": 1})
        one_rank_cases[f"crashes-{kind}"] = crash_at_each_write, case_settings, kind
    for name, tensors in variants.items():
        save_file(tensors, shutil.copytree(root / "tied", root / name) / "model.safetensors")
        one_rank_cases[name] = (
            capture_input_error,
            make_settings(f"run-{name}", {"model.source": str(root / name)}),
        )
    later_results.append(harness.run_on_ranks(1, one_rank_cases))
    for other_results in later_results:
        results |= other_results
        results.errors |= other_results.errors
    return results


def read_tensors(root, name, step=10):
    return harness.read_checkpoint(root / name / f"checkpoints/step-{step}")


def read_history(root, name):
    keys = ("step", "tokens", "loss", "grad_norm", "lr")
    return [[line[key] for key in keys] for line in harness.read_metrics(root / name)]


@pytest.mark.parametrize("suffix", ["", "-dropout"])
def test_resuming_after_every_step_is_bit_identical(results, root, suffix):
    assert results[f"resumed{suffix}"][0][-1]["result"].finished
    harness.assert_identical(
        read_tensors(root, f"uninterrupted{suffix}"), read_tensors(root, f"resumed{suffix}")
    )
    assert read_history(root, f"resumed{suffix}") == read_history(root, f"uninterrupted{suffix}")
    assert [line[:2] for line in read_history(root, "resumed")] == [
        [step, step * 112] for step in range(1, 11)
    ]


def test_the_learning_rate_after_each_resume_follows_the_schedule(results):
    for step, records in enumerate(results["sgd"][0], 1):
        cosine = 0.01 + 0.09 * (1 + math.cos(math.pi * (step - 3) / 7)) / 2
        for name in (("norm.weight", 0), ("embed_tokens.weight", 0)):
            update = records["initial"][name][2] - records["weights"][name][2]
            applied = float(update.norm() / records["gradients"][name][2].norm())
            assert applied == pytest.approx(0.1 * step / 3 if step <= 3 else cosine, rel=1e-3)


def test_resuming_on_other_layouts_reads_the_same_samples(results, root):
    for case, first, stop in (("on-4", 0, 28), ("on-3", 28, 49), ("on-2", 49, 70)):
        read = sorted(itertools.chain(*results[case]))
        assert read == list(range(first, stop + 7))  # with the batch that is read ahead
    torch.testing.assert_close(
        read_history(root, "moved"), read_history(root, "uninterrupted"), rtol=0, atol=1e-5
    )
    torch.testing.assert_close(
        read_tensors(root, "moved"), read_tensors(root, "uninterrupted"), rtol=0, atol=1e-5
    )


def test_resharding_is_bit_identical(results, root):
    loaded = harness.assemble_tensors(rank["initial"] for rank in results["copy"])
    stored = {
        name.removeprefix("weights/"): tensor
        for name, tensor in read_tensors(root, "four", 4).items()
        if name.startswith("weights/")
    }
    harness.assert_identical(loaded, stored)


def test_a_finished_run_does_nothing(results):
    assert results["again"][0].keys() == {"result"}
    result = results["again"][0]["result"]
    assert (result.step, result.finished) == (10, True)


def test_a_constant_schedule_can_be_extended(results, root):
    assert results["extended"]
    harness.assert_identical(read_tensors(root, "extended", 4), read_tensors(root, "constant", 4))


def test_a_branch_keeps_optimizer_state_and_data_position(results, root):
    harness.assert_identical(read_tensors(root, "branch", 1), read_tensors(root, "constant", 4))
    assert min(itertools.chain(*results["cooldown"])) == 42
    assert [(line[0], line[4]) for line in read_history(root, "cooldown")] == [(1, 5e-4), (2, 0)]


def test_retention_settings_select_the_kept_steps(results, root):
    assert results["unsaved"]
    kept = {
        name: RunDirectory(root / name).checkpoints.list_steps() for name in ("kept", "unsaved")
    }
    assert kept == {"kept": [10, 9, 8, 4], "unsaved": []}
    assert RunDirectory(root / "clock").checkpoints.list_steps()[-1] == 1


def test_pruning_orders_by_step_and_not_by_time(tmp_path):
    storage = CheckpointStorage(tmp_path)
    for step in (100, 10, 9):
        storage.get_directory(step).mkdir(parents=True)
    storage.prune_checkpoints(keep=2, keep_every=0)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["step-10", "step-100"]


def test_periodic_checkpoints_survive_a_change_of_keep_every(results, root, tmp_path):
    storage = RunDirectory(shutil.copytree(root / "kept", tmp_path / "run")).checkpoints
    storage.prune_checkpoints(keep=1, keep_every=3)
    assert storage.list_steps() == [10, 9, 8, 4]


def test_a_checkpoint_is_refused_as_run_dir_as_source_and_with_another_tokenizer(
    results, make_settings, root
):
    checkpoint = root / "kept/checkpoints/step-4"
    for key in ("run.dir", "model.source"):
        with pytest.raises(InputError, match=r"checkpoint; (use )?run\.from"):
            shardwright.train(make_settings("unused", {key: checkpoint}))
    with pytest.raises(InputError, match="another tokenizer"):
        shardwright.evaluate(
            run={"dir": checkpoint}, data={"tokenizer": "bytes", "valid": __file__}
        )


@pytest.mark.parametrize("name", ["crashes-waiting", "crashes-copy"])
def test_a_crash_at_any_write_loses_nothing(results, root, name):
    (count,) = results[name]
    assert count > 20
    for crash_index in range(count):
        harness.assert_identical(
            read_tensors(root, f"{name}/{crash_index}", 2), read_tensors(root, "reference", 2)
        )
        assert read_history(root, f"{name}/{crash_index}") == read_history(root, "reference")


@pytest.mark.parametrize("kind", DAMAGE_KINDS)
def test_damage_is_logged_and_the_previous_checkpoint_is_used(results, root, kind, caplog):
    assert results[kind]
    harness.assert_identical(read_tensors(root, kind), read_tensors(root, "uninterrupted"))
    assert read_history(root, kind) == read_history(root, "uninterrupted")
    (damaged_checkpoint,) = (root / kind).glob("checkpoints/damaged-step-10-*")
    name = "manifest.json" if kind == "manifest" else "rank-00001.safetensors"
    with pytest.raises(InputError, match=f"{damaged_checkpoint.name}/{name}"):
        state.find_newest_valid([damaged_checkpoint])
    assert (
        state.find_newest_valid([damaged_checkpoint, damaged_checkpoint.with_name("step-9")])[
            1
        ].progress.step
        == 9
    )
    assert name in caplog.text


def test_steps_that_are_not_finite_are_skipped_and_end_the_run(results, root):
    assert all("not finite in steps 3 to 7" in message for message in results["nan"])
    skip_reasons = [line.get("skipped") for line in harness.read_metrics(root / "nan")]
    assert skip_reasons == [None] * 2 + ["not finite"] * 5
    assert RunDirectory(root / "nan").checkpoints.list_steps() == [2]
    assert all(tensor.isfinite().all() for tensor in read_tensors(root, "nan", 2).values())


def test_a_step_with_no_targets_is_skipped(results, root):
    assert results["sparse"]
    skip_reasons = {line.get("skipped") for line in harness.read_metrics(root / "sparse")}
    assert skip_reasons == {None, "no targets"}
    assert Manifest.read(root / "sparse/checkpoints/step-2").progress.updates == 1
    assert all(tensor.isfinite().all() for tensor in read_tensors(root, "sparse", 2).values())


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("incomplete", "model.norm.weight is missing"),
        ("extra", "does not define the tensor model.layers.4"),
        ("wrong-shape", "has shape [50, 32]; config.json requires [101, 32]"),
        ("untied", "lm_head.weight differs from the embedding"),
    ],
)
def test_weights_that_do_not_match_their_config_are_refused(results, name, message):
    assert message in results[name][0]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"run.seed": 1}, "run.seed is 1 and was 0"),
        ({"optim.lr": 0.5}, "optim.lr is 0.5 and was 0.001"),
        ({"train.global_batch": 6}, "train.global_batch is 6 and was 7"),
        ({"data.seq_len": 8}, "data.seq_len is 8 and was 16"),
        ({"train.steps": 20}, "train.steps is 20 and was 10.* rates of steps already taken"),
        ({"train.steps": 5}, "10 are done"),
        ({"data.train": "other.jsonl"}, "other data files .data.train is .*other.jsonl and was"),
        (
            {"data.tokenizer": "bytes"},
            "other tokenizer files .data.tokenizer is bytes and was unset",
        ),
        (
            {"model.source": "untied"},
            "other weights files .model.source is .*untied and was .*tied",
        ),
        ({"model.source": "deeper"}, "its layer_count is 5, and was 4"),
    ],
)
def test_a_resume_that_would_change_completed_steps_is_refused(
    results, make_settings, root, changes, message
):
    harness.make_data(root / "other.jsonl", [16] * 18)
    harness.make_model(root / "deeper", tie_word_embeddings=True, num_hidden_layers=5)
    paths = {
        key: str(root / value)
        for key, value in changes.items()
        if key in ("data.train", "model.source")
    }
    before = (root / "uninterrupted/settings.toml").read_text()
    with pytest.raises(InputError, match=f"{message}.*run.from"):
        shardwright.train(make_settings("uninterrupted", {**changes, **paths}))
    assert (root / "uninterrupted/settings.toml").read_text() == before


def test_moved_inputs_and_the_recorded_settings_resume(results, make_settings, root, tmp_path):
    settings = make_settings("uninterrupted")
    settings["data.train"] = str(shutil.copy(settings["data.train"], tmp_path))
    settings["model.source"] = str(shutil.copytree(settings["model.source"], tmp_path / "model"))
    for source in (settings, root / "uninterrupted/settings.toml", root / "cooldown/settings.toml"):
        assert harness.prepare_job(source).is_resumed


def test_a_directory_that_is_in_use_or_is_not_a_run_is_refused(make_settings, root):
    with (
        RunDirectory(root / "busy").acquire_lock(),
        pytest.raises(InputError, match="in use by another job"),
    ):
        shardwright.train(make_settings("busy"))
    (root / "unrelated").mkdir()
    (root / "unrelated/settings.toml").write_text("# my notes")
    with pytest.raises(InputError, match=r"would overwrite its settings\.toml"):
        shardwright.train(make_settings("unrelated"))
    assert os.listdir(root / "unrelated") == ["settings.toml"]


def test_a_newer_format_is_refused_and_not_treated_as_damage(results, root, tmp_path):
    run = shutil.copytree(root / "constant", tmp_path / "run")
    path = run / "checkpoints/step-4/manifest.json"
    Manifest.read(path.parent).model_copy(update={"format": 2}).write(path.parent)
    with pytest.raises(InputError, match="has format 2"):
        state.find_newest_valid(find_checkpoints("run.dir", run))


@pytest.mark.parametrize("file_bytes", [1 << 30, 30000])
def test_export_loads_in_transformers(
    results, make_settings, root, tmp_path, monkeypatch, file_bytes
):
    monkeypatch.setattr(hub_export, "MAX_FILE_BYTES", file_bytes)
    output_directory = shardwright.export(
        root / "uninterrupted", tmp_path / "out", step=9, dtype="float32"
    )
    assert (len(list(output_directory.glob("*.safetensors"))) > 1) == (file_bytes == 30000)
    model, loading_info = oracle.AutoModelForCausalLM.from_pretrained(
        output_directory, output_loading_info=True
    )
    assert not any(loading_info.values())
    rows = (
        harness.prepare_job(make_settings("uninterrupted"))
        .samples["train"]
        .read_rows(range(63, 70), 7)
    )
    assert oracle.compute_mean_loss(model, rows)[0].item() == pytest.approx(
        read_history(root, "uninterrupted")[9][2], abs=1e-5
    )
    config = json.loads((output_directory / "config.json").read_text())
    assert config.items() >= json.loads((root / "tied/config.json").read_text()).items()
    assert (
        len(
            harness.prepare_job(
                make_settings("new", {"model.source": str(output_directory)})
            ).weight_files
        )
        >= 1
    )


def test_export_streams_chunks_and_indexes_files_within_the_size_limit(
    results, root, tmp_path, monkeypatch
):
    monkeypatch.setattr(hub_export, "MAX_FILE_BYTES", 10000)  # less than the embedding
    monkeypatch.setattr(hub_export, "_READ_BATCH_ELEMENTS", 500)
    monkeypatch.setattr(hub_export, "_READ_BATCH_ELEMENTS_PER_FILE", 0)
    with mock.patch.object(tensor_io, "read_slices", wraps=tensor_io.read_slices) as read_slices:
        shardwright.export(root / "kept", tmp_path, dtype="float32")
    for call in read_slices.call_args_list:
        assert sum(tensor_slice.tensor.numel() for tensor_slice in call.args[1]) <= 750

    tensors_by_file = {path.name: load_file(path) for path in tmp_path.glob("*.safetensors")}
    weight_map = {}
    total_bytes = 0
    for file_name, tensors in tensors_by_file.items():
        file_bytes = sum(tensor.nbytes for tensor in tensors.values())
        assert file_bytes <= 10000 or len(tensors) == 1
        weight_map |= dict.fromkeys(tensors, file_name)
        total_bytes += file_bytes
    index = json.loads((tmp_path / "model.safetensors.index.json").read_text())
    assert index == {"metadata": {"total_size": total_bytes}, "weight_map": weight_map}
    assert weight_map.keys() == load_file(root / "tied/model.safetensors").keys()


def test_export_defaults_and_errors(results, root, tmp_path):
    output_directory = shardwright.export(root / "kept", tmp_path)
    expected = read_tensors(root, "kept")["weights/norm.weight"].bfloat16()
    assert torch.equal(
        load_file(output_directory / "model.safetensors")["model.norm.weight"], expected
    )
    with pytest.raises(InputError, match="is not empty"):
        shardwright.export(root / "kept", output_directory)
    with pytest.raises(InputError, match="no checkpoint of step 5; it has 4, 8, 9, 10"):
        shardwright.export(root / "kept", output_directory / "new", step=5)
    with pytest.raises(InputError, match="no checkpoint"):
        shardwright.evaluate(run={"dir": root / "unsaved"})
