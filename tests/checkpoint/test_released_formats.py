"""Run directories, token stores and cluster files that released commits wrote.

tests/released/generate.py wrote the fixtures. Each run was stopped halfway.
"""

import json
import shutil

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM

import shardwright
from shardwright import InputError
from shardwright.data.store import TokenStore
from shardwright.job.custom_task import CustomTask
from shardwright.job.preparation import prepare_custom_training
from shardwright.settings.load import load_settings
from shardwright.training import tasks
from tests.released import fit_task, generate
from tests.support import harness

COMMITS = ("6b3eadc", "21a394d")
RUNS = [(commit, name) for commit in COMMITS for name in generate.build_cases("", commit)]
FIT_RUN = ("21a394d", "fit")
HISTORY_RUN = ("21a394d", "history")  # trained without the `history` field of its records
LANGUAGE_MODEL_RUNS = [run for run in RUNS if run != FIT_RUN]


def copy_fixtures(directory):
    for commit in COMMITS:
        shutil.copytree(generate.FIXTURES / commit, directory / commit)
    return directory


def get_settings(root, commit, name):
    """Return the settings that started the run, with paths under `root`."""
    settings = generate.build_cases(root / commit, commit)[name]
    return settings | {"run.dir": str(root / commit / f"run-{name}")}


def read_expected(commit, name):
    return json.loads((generate.FIXTURES / commit / "expected.json").read_text())[name]


def assert_losses_match(root, commit, name):
    losses = generate.read_losses(root / commit / f"run-{name}")
    assert losses == pytest.approx(read_expected(commit, name)["losses"], abs=1e-5)


def resume_fit_run(world, settings):
    task = CustomTask(fit_task.build_model, fit_task.compute_loss)
    job = prepare_custom_training(load_settings(settings, {}), task, fit_task.NoisyDataset(), None)
    with harness.open_control_channel(world) as channel:
        return tasks.train(world, job, channel)


def resume_language_model_run(world, settings):
    """Return the result and the run's samples, or the message that refuses the resume."""
    try:
        samples = generate.format_samples(harness.prepare_job(settings).samples["train"].read_rows)
    except InputError as error:
        return str(error)
    return harness.run_training(world, settings)["result"], samples


@pytest.fixture
def root(tmp_path):
    return copy_fixtures(tmp_path)


@pytest.fixture(scope="module")
def resumed_root(tmp_path_factory):
    return copy_fixtures(tmp_path_factory.mktemp("released"))


@pytest.fixture(scope="module")
def results(resumed_root):
    cases = {FIT_RUN: (resume_fit_run, get_settings(resumed_root, *FIT_RUN))}
    for run in LANGUAGE_MODEL_RUNS:
        cases[run] = resume_language_model_run, get_settings(resumed_root, *run)
    branch = get_settings(resumed_root, *HISTORY_RUN)
    branch |= {"run.from": branch["run.dir"], "run.dir": str(resumed_root / "branch")}
    cases["branch"] = resume_language_model_run, branch
    return harness.run_on_ranks(2, cases)


@pytest.mark.parametrize("run", LANGUAGE_MODEL_RUNS, ids="-".join)
def test_run_resumes_with_same_samples_and_losses(results, resumed_root, run):
    case_result = results[run][0]
    if run == HISTORY_RUN and isinstance(case_result, str):
        assert "run.from" in case_result
        return
    assert not isinstance(case_result, str), case_result
    result, samples = case_result
    assert result.finished
    assert samples == read_expected(*run)["samples"]
    assert_losses_match(resumed_root, *run)
    log = (result.run_dir / "logs/train.log").read_text()
    assert f"Resuming after step {generate.STOP_STEP}" in log


def test_chat_run_with_changed_tokens_can_be_branched(results):
    case_result = results["branch"][0]
    assert not isinstance(case_result, str), case_result
    assert case_result[0].finished


def test_fit_run_resumes_with_same_losses(results, resumed_root):
    assert results[FIT_RUN][0].finished
    assert_losses_match(resumed_root, *FIT_RUN)


def test_command_resumes_on_other_layout_without_token_store(root):
    run = "6b3eadc", "tokens"
    shutil.rmtree(root / "6b3eadc/cache")
    settings = get_settings(root, *run) | {"parallel.ranks": 1, "parallel.tp": 1}
    assert shardwright.train(settings).finished
    assert_losses_match(root, *run)


@pytest.mark.parametrize("run", LANGUAGE_MODEL_RUNS, ids="-".join)
def test_checkpoint_exports_same_model(root, run):
    export = shardwright.export(get_settings(root, *run)["run.dir"], root / "out", dtype="float32")
    assert generate.compute_logits(export) == pytest.approx(read_expected(*run)["logits"], abs=1e-5)


def test_lora_checkpoint_exports_adapter(root):
    from peft import PeftModel

    run = "21a394d", "lora"
    run_directory = get_settings(root, *run)["run.dir"]
    adapter = shardwright.export(run_directory, root / "out", dtype="float32", adapter=True)
    base = AutoModelForCausalLM.from_pretrained(root / "21a394d/llama")
    logits = PeftModel.from_pretrained(base, adapter)(torch.tensor([generate.PROMPT_IDS])).logits
    assert logits[0, -1].tolist() == pytest.approx(read_expected(*run)["logits"], abs=1e-5)


def test_fit_checkpoint_loads(root):
    model = shardwright.load(fit_task.build_model(), root / "21a394d/run-fit").eval()
    outputs = model(torch.eye(4)).flatten().tolist()
    assert outputs == pytest.approx(read_expected(*FIT_RUN)["outputs"], abs=1e-6)


@pytest.mark.parametrize("commit", COMMITS)
def test_token_stores_open(root, commit):
    token_files = sorted((root / commit).glob("cache/stores/*/tokens.bin"))
    assert len(token_files) >= 2
    for path in token_files:
        store, tokens = TokenStore(path.parent), np.fromfile(path, "<u2")
        np.testing.assert_array_equal(store.tokens[:], tokens)
        assert store.offsets[-1] == len(tokens)


def test_cluster_file_sets_planned_throughput(root):
    path = root / "21a394d/cluster.json"
    settings = {"model.source": "tiny", "data.seq_len": 64, "train.global_batch": 4}
    settings |= {"parallel.ranks": 2, "train.precision": "fp32", "cluster.device": "cpu"}

    def estimate_step_seconds():
        return shardwright.make_plan(settings, cluster={"file": path}).layouts[0].step_seconds

    measured_seconds = estimate_step_seconds()
    measurements = json.loads(path.read_text())
    measurements["matmul"]["fp32"] /= 100
    path.write_text(json.dumps(measurements))
    assert estimate_step_seconds() > 2 * measured_seconds
