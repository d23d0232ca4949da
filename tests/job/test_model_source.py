"""The forms of `model.source`, and what an export preserves of the source."""

import json
import logging
import os
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

import shardwright
from shardwright import InputError, files
from shardwright.architectures.source import find_weight_files
from shardwright.checkpoint.export_config import build_export_config
from shardwright.checkpoint.manifest import Manifest
from shardwright.checkpoint.staging import stage_directory
from shardwright.data.tokenizer import find_tokenizer
from tests.support import harness, mock_hub, model_configs, oracle

BF16_LORA = {"train.precision": "bf16", "lora.rank": 2, "lora.targets": ["o_proj"]}
PREDICTION_LAYER = {
    "model.layers.4.eh_proj.weight": torch.arange(64.0).view(4, 16).bfloat16(),
    "model.layers.4.enorm.weight": torch.arange(32.0),
}
REMOTE_CODE = {"auto_map": {"AutoConfig": "configuration.Config"}, "num_nextn_predict_layers": 1}


def load_weights(directory):
    return {
        name: tensor.clone() for name, tensor in load_file(directory / "model.safetensors").items()
    }


def read_config(directory):
    return json.loads((directory / "config.json").read_text())


def make_chat_model(directory, template):
    harness.make_model(directory, vocab_size=257)
    for name, content in find_tokenizer("", "bytes").files.items():
        (directory / name).write_bytes(content)
    (directory / "chat_template.jinja").write_text(template)
    return directory


def train_from_hub(world, url, cache, settings):
    with mock_hub.use_hub(url, cache):
        return harness.run_training(world, settings)


def resume_from_snapshot(world, settings):
    """Stop with a snapshot as the newest state, then continue from it."""
    with harness.open_control_channel(world) as channel:
        harness.run_training(
            world, settings | {"train.stop_after": 2, "recovery.snapshot_every": 1}, channel
        )
        world.run_on_rank_zero(lambda: shutil.rmtree(f"{settings['run.dir']}/checkpoints"))
        return harness.run_training(world, settings, channel)


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return tmp_path_factory.mktemp("sources")


@pytest.fixture(scope="module")
def hub(root):
    with mock_hub.serve_hub() as hub:
        hub.push(make_chat_model(root / "first-commit", "first"), "release")
        hub.push(root / "first-commit")
        yield hub


@pytest.fixture(scope="module")
def runs(inputs, root, hub):
    """Return the settings and each rank's results, both by case name."""

    def build_settings(name, **changes):
        return {**inputs, "run.dir": str(root / name), "train.steps": 1, **changes}

    deepseek = harness.make_model(root / "deepseek-source", **model_configs.DEEPSEEK, **REMOTE_CODE)
    save_file(load_weights(deepseek) | PREDICTION_LAYER, deepseek / "model.safetensors")
    deepseek_settings = {"model.source": str(deepseek), **BF16_LORA}
    hub_settings = {"model.source": mock_hub.REPOSITORY, "model.revision": "release", **BF16_LORA}
    settings = {
        "first-step": build_settings("frozen", **BF16_LORA, **{"parallel.tp": 2})
        | {"train.steps": 2, "train.stop_after": 1},
        "frozen": {"run.dir": str(root / "frozen"), "train.precision": "bf16", "parallel.zero": 3},
        "parent": build_settings("parent"),
        # With a protocol, a directory is read as object storage is.
        "branch": {
            "run.from": f"local://{root}/parent/checkpoints/step-1",
            "run.dir": str(root / "branch"),
        }
        | {"train.steps": 1, **BF16_LORA},
        "local-sgd": build_settings("local-sgd", **deepseek_settings)
        | {"parallel.sync": "gossip", "sync.every": 1},
        "deepseek": build_settings("deepseek", **deepseek_settings) | {"train.steps": 3},
        "hub": build_settings("hub", **hub_settings),
    }
    cases = {
        name: (harness.run_training, case_settings) for name, case_settings in settings.items()
    }
    cases["deepseek"] = resume_from_snapshot, settings["deepseek"]
    cases["hub"] = train_from_hub, hub.url, root / "hub-cache", settings["hub"]
    return settings, harness.run_on_ranks(2, cases)


@pytest.mark.parametrize("name", ["frozen", "branch", "local-sgd", "deepseek"])
def test_frozen_weights_export_unrounded(runs, root, tmp_path, name):
    settings, results = runs
    assert results[name]
    if name == "branch":
        origin = shardwright.export(root / "parent", tmp_path / "parent", dtype="float32")
    else:
        origin = root / settings["first-step" if name == "frozen" else name]["model.source"]
    expected = load_weights(origin)
    exported = load_weights(shardwright.export(root / name, tmp_path / "out", dtype="float32"))
    assert exported.keys() == expected.keys()
    changed = [key for key in expected if not torch.equal(exported[key], expected[key])]
    assert all("o_proj" in key for key in changed)


def test_a_deepseek_export_has_what_its_config_describes(runs, root, tmp_path):
    assert runs[1]["deepseek"]
    assert "a snapshot in memory" in (root / "deepseek/logs/train.log").read_text()
    output = shardwright.export(f"local://{root}/deepseek/checkpoints/step-3", tmp_path)
    exported = load_weights(output)
    harness.assert_identical({name: exported[name] for name in PREDICTION_LAYER}, PREDICTION_LAYER)
    config = read_config(output)
    assert (config["num_nextn_predict_layers"], "auto_map" in config) == (1, False)


def test_the_config_counts_no_prediction_layer_that_the_export_lacks():
    source = {
        **harness.BASE_CONFIG,
        **model_configs.DEEPSEEK,
        **REMOTE_CODE,
        "architectures": ["DeepseekV3Model"],
    }
    config = build_export_config(source, "float32", ["model.layers.3.input_layernorm.weight"])
    assert config["num_nextn_predict_layers"] == 0
    assert config["architectures"] == ["DeepseekV3ForCausalLM"]


def test_export_gives_older_readers_the_rotary_settings():
    rope = {"rope_type": "linear", "factor": 2.0}
    source = {**harness.BASE_CONFIG, "rope_parameters": {**rope, "rope_theta": 5.0}}
    config = build_export_config(source, "float32", [])
    assert (config["rope_theta"], config["rope_scaling"]) == (5.0, rope)


def test_a_run_stays_at_its_commit_when_the_hub_changes(runs, root, hub, tmp_path):
    settings, commit = runs[0]["hub"], hub.references["release"]
    assert runs[1]["hub"]
    manifest = Manifest.read(root / "hub/checkpoints/step-1")
    assert manifest.settings["model.revision"] == commit
    newer_commit = hub.push(make_chat_model(tmp_path / "second-commit", "second"), "release")
    hub.push(tmp_path / "second-commit")
    unpinned = {name: value for name, value in settings.items() if name != "model.revision"}

    with mock_hub.use_hub(hub.url, tmp_path / "empty-cache"):
        for resumed in (settings, unpinned, settings | {"model.revision": commit}):
            job = harness.prepare_job(resumed)
            assert (job.is_resumed, job.settings.model.revision) == (True, commit)
            assert job.model.files["chat_template.jinja"] == b"first"
        with pytest.raises(InputError, match=r"cannot resume .* other tokenizer files"):
            harness.prepare_job(settings | {"model.revision": "main"})
        new_run_settings = unpinned | {"run.dir": str(tmp_path / "run")}
        assert harness.prepare_job(new_run_settings).settings.model.revision == newer_commit
        old_job = harness.prepare_job(new_run_settings | {"model.revision": commit})
        assert old_job.model.files["chat_template.jinja"] == b"first"
        assert old_job.weight_files[0].parent.name == commit

    adapter = shardwright.export(root / "hub", tmp_path / "adapter", adapter=True)
    assert json.loads((adapter / "adapter_config.json").read_text())["revision"] == commit


@pytest.mark.parametrize(
    ("changes", "download_error", "message"),
    [
        ({}, (401, "GatedRepo"), "is gated: request access at .* `hf auth login` or set HF_TOKEN"),
        ({}, (403, "Forbidden"), "denied access .*HTTP 403.* `hf auth login`"),
        ({"model.source": "owner/private"}, None, "no such model; if it is private, run `hf auth"),
        ({"model.revision": "absent"}, None, "model.revision: .* no branch, tag or commit absent"),
        ({"model.source": "tiny", "model.revision": "main"}, None, "needs a hub model"),
    ],
)
def test_a_hub_error_names_its_remedy(
    inputs, hub, tmp_path, monkeypatch, changes, download_error, message
):
    monkeypatch.setattr(hub, "download_error", download_error)
    settings = {**inputs, "model.source": mock_hub.REPOSITORY, "run.dir": str(tmp_path), **changes}
    with mock_hub.use_hub(hub.url, tmp_path / "cache"), pytest.raises(InputError, match=message):
        harness.prepare_job(settings)


@pytest.mark.parametrize("has_base_model", [False, True])
def test_an_adapter_as_model_source_is_refused(runs, inputs, root, tmp_path, has_base_model):
    assert runs[1]["frozen"]
    adapter = shardwright.export(root / "frozen", tmp_path / "adapter", adapter=True)
    if has_base_model:
        shutil.copytree(inputs["model.source"], adapter, dirs_exist_ok=True)
    with pytest.raises(InputError, match=f"holds a PEFT adapter .* for {inputs['model.source']}"):
        harness.prepare_job(
            {**inputs, "model.source": str(adapter), "run.dir": str(tmp_path / "run")}
        )


@pytest.mark.parametrize(
    "name",
    [
        "model.safetensors.part",
        "model.safetensors.1",
        "model-00001-of-00002.safetensors",
        "pytorch_model.bin.index.json",
        "Unconfirmed 1.crdownload",
        "original/consolidated.00.pth",
        ".cache/huggingface/download/abc.incomplete",
    ],
)
def test_incomplete_weight_files_do_not_give_random_weights(tmp_path, name):
    for other in ("config.json", "tokenizer.model", "data/train.bin", "out/config.json"):
        (tmp_path / other).parent.mkdir(exist_ok=True)
        (tmp_path / other).touch()
    (tmp_path / "out/model.safetensors").touch()
    assert find_weight_files(str(tmp_path)) == []
    (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
    (tmp_path / name).touch()
    with pytest.raises(InputError, match=f"{name} is not read"):
        find_weight_files(str(tmp_path))


def test_a_cached_snapshot_without_weights_does_not_give_random_weights(tmp_path):
    snapshot = tmp_path / "models--owner--model/snapshots" / ("a" * 40)
    snapshot.mkdir(parents=True)
    (snapshot / "config.json").touch()
    with pytest.raises(InputError, match="finish any download"):
        find_weight_files(str(snapshot))


@pytest.mark.parametrize("architecture", model_configs.MOE_ARCHITECTURES)
def test_fused_expert_tensors_load(inputs, tmp_path, architecture):
    reference = oracle.load_model(
        harness.make_model(tmp_path / "separate", **model_configs.ARCHITECTURES[architecture])
    )
    reference.save_pretrained(tmp_path / "fused", save_original_format=False)
    assert any(name.endswith("gate_up_proj") for name in load_weights(tmp_path / "fused"))
    settings = {**inputs, "model.source": str(tmp_path / "fused"), "run.dir": str(tmp_path)}
    torch.testing.assert_close(*harness.compute_logits(settings, reference), rtol=0, atol=1e-5)


def test_a_rotary_key_that_transformers_ignores_is_named(inputs, tmp_path, caplog):
    source = harness.make_model(
        tmp_path / "model", rope_scaling={**model_configs.YARN, "attn_factor": 0.5}
    )
    settings = {**inputs, "model.source": str(source), "run.dir": str(tmp_path)}
    with caplog.at_level(logging.INFO, "shardwright"):
        torch.testing.assert_close(
            *harness.compute_logits(settings, oracle.load_model(source)), rtol=0, atol=1e-5
        )
    assert "ignored, as in transformers: attn_factor" in caplog.text


def kill_while_staging(output_directory, commit_count):
    """Stage three files in a child process that dies after `commit_count` renames."""
    commit = files.commit_path

    def commit_or_exit(*paths):
        nonlocal commit_count
        if (commit_count := commit_count - 1) < 0:
            os._exit(0)
        commit(*paths)

    files.commit_path = commit_or_exit
    with stage_directory(output_directory, ["config.json"]) as directory:
        for name in ("config.json", "stale.json", "model.safetensors"):
            (directory / name).write_text("stale")


@pytest.mark.parametrize("commit_count", [0, 1, 3])
def test_an_export_can_be_retried_after_a_kill(runs, root, tmp_path, commit_count):
    assert runs[1]["parent"]
    output = tmp_path / "out"
    (output / ".export-1a2b3c").mkdir(parents=True)
    process = harness._FORK_CONTEXT.Process(target=kill_while_staging, args=(output, commit_count))
    process.start()
    process.join()
    assert (output / ".export").exists()
    assert not (output / "config.json").exists()

    (output / "notes.txt").touch()
    with pytest.raises(InputError, match="is not empty"):
        shardwright.export(root / "parent", output)
    (output / "notes.txt").unlink()
    shardwright.export(root / "parent", output)
    clean_output = shardwright.export(root / "parent", tmp_path / "clean")
    assert {path.name: path.read_bytes() for path in output.iterdir()} == {
        path.name: path.read_bytes() for path in clean_output.iterdir()
    }


def test_a_running_export_is_not_treated_as_an_interrupted_one(runs, root, tmp_path):
    assert runs[1]["parent"]
    with stage_directory(tmp_path, []) as directory:
        (directory / "weights").touch()
        with pytest.raises(InputError, match="another export is writing"):
            shardwright.export(root / "parent", tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == ["weights"]
