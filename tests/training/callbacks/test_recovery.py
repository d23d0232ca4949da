"""Snapshots, background saves, integrity checks and object storage, without a supervisor."""

import contextlib
import dataclasses
import errno
import json
import re
import shutil
import threading
import time
from unittest import mock

import numpy as np
import pytest
import torch

import shardwright
from shardwright import InputError, RunError, files
from shardwright.checkpoint import state
from shardwright.checkpoint.manifest import Manifest
from shardwright.checkpoint.run_directory import RunDirectory, find_checkpoints
from shardwright.launch.elastic.failure import Failure, RestartBudget
from shardwright.model.layers import MLP
from shardwright.runtime.control_channel import STOP_REQUEST
from shardwright.threads import run_in_background
from shardwright.training.callbacks import checkpointer, evaluator, loss_spikes
from shardwright.training.engine import TrainingEngine
from tests.support import harness

COMMON = {
    "train.steps": 6,
    "train.micro_batch": 2,
    "optim.lr": 1e-3,
    "checkpoint.every": 2,
    "checkpoint.keep": 5,
    "model.dropout": 0.1,
    "parallel.zero": 0,
    "parallel.tp": 1,
    "parallel.cp": 1,
    "parallel.pp": 1,
}
REPLAY_LAYOUTS = {
    "zero-3": {"parallel.zero": 3, "train.recompute": "full", "train.offload": "disk"},
    "tp": {"parallel.tp": 2},
    "pp": {"parallel.pp": 2, "parallel.schedule": "zero-bubble"},
}


class InjectedCrash(Exception):
    pass


@contextlib.contextmanager
def call_before_each_step(action):
    """Call `action(engine, step)` at the start of each step."""
    original_run_step = TrainingEngine.run_step

    def run_step(engine, optimizer, batches, step, *args, **kwargs):
        action(engine, step)
        return original_run_step(engine, optimizer, batches, step, *args, **kwargs)

    with mock.patch.object(TrainingEngine, "run_step", run_step):
        yield


def train_with_blocked_writer(world, settings, has_snapshots):
    """The checkpoint of step 2 is not written until step 4 begins."""
    is_unblocked = threading.Event()
    original_save = state.save_checkpoint

    def save_checkpoint(*args):
        assert is_unblocked.wait(60), "training waited for the checkpoint"
        return original_save(*args)

    def unblock_writer(_, step):
        if step == 4:
            is_unblocked.set()

    with (
        mock.patch.object(state, "save_checkpoint", save_checkpoint),
        call_before_each_step(unblock_writer),
        harness.open_control_channel(world, has_snapshots) as channel,
    ):
        harness.run_training(world, settings, channel)


def train_with_crash(world, settings, is_supervised, corrupts_snapshot=False):
    """Crash in step 4 and restart. Return the steps that ran after the restart."""

    def raise_crash(_, step):
        if step == 4:
            raise InjectedCrash

    steps = []
    world = dataclasses.replace(world, ranks_per_host=world.size)
    with harness.open_control_channel(world, True, is_supervised) as channel:
        with call_before_each_step(raise_crash), pytest.raises(InjectedCrash):
            harness.run_training(world, settings, channel)
        if corrupts_snapshot and world.rank == 1:
            (channel.memory_directory / "snapshot-0/rank-00001.safetensors").write_bytes(b"torn")
        with call_before_each_step(lambda _, step: steps.append(step)):
            harness.run_training(world, settings, channel)
    return steps


def train_with_bit_flip(world, settings, is_recurring=False):
    """Flip a bit of a weight on rank 1 in step 3. Return the message of any `RunError`."""
    has_flipped = False
    world = dataclasses.replace(world, ranks_per_host=world.size)

    def flip_bit(engine, step):
        nonlocal has_flipped
        if step == 3 and world.rank == 1 and (is_recurring or not has_flipped):
            has_flipped = True
            engine.shards[3].local.view(torch.int32).view(-1)[5] ^= 1 << 12

    with call_before_each_step(flip_bit), harness.open_control_channel(world) as channel:
        try:
            harness.run_training(world, settings, channel)
        except RunError as error:
            return str(error)


def train_with_wrong_activation(world, settings):
    """One activation is wrong on rank 1, once, in step 6."""
    original_forward = MLP.forward
    current_step = 0
    has_injected = False

    def forward(self, x):
        nonlocal has_injected
        y = original_forward(self, x)
        if current_step == 6 and world.rank == 1 and not has_injected:
            has_injected = True
            y = y.index_put((torch.tensor(2), torch.tensor(3)), torch.tensor(0.5))
        return y

    def record_step(_, step):
        nonlocal current_step
        current_step = step

    with mock.patch.object(MLP, "forward", forward), call_before_each_step(record_step):
        harness.run_training(world, settings)


def train_with_straggler(world, settings):
    original_forward = MLP.forward

    def forward(self, x):
        time.sleep(0.03 * world.rank)
        return original_forward(self, x)

    with mock.patch.object(MLP, "forward", forward):
        harness.run_training(world, settings)


def train_with_stop_request(world, settings, phase):
    """Only rank 1 gets a stop request, during `phase`. The same command then runs again."""
    targets = {"validation": (evaluator, "run_validation"), "save": (state, "save_checkpoint")}
    module, name = targets[phase]
    original_function = getattr(module, name)
    with harness.open_control_channel(world, True, False) as channel:

        def request_stop_and_call(*args):
            if world.rank == 1:
                channel.send_request(STOP_REQUEST)
            return original_function(*args)

        with mock.patch.object(module, name, request_stop_and_call):
            result = harness.run_training(world, settings, channel)["result"]
    saved_steps = world.run_on_rank_zero(RunDirectory(result.run_dir).checkpoints.list_steps)
    harness.run_training(world, settings)
    return result.interrupted, result.step, saved_steps[0]


def train_without_free_memory(world, settings):
    with (
        mock.patch.object(checkpointer, "estimate_free_host_memory", return_value=0),
        harness.open_control_channel(world) as channel,
    ):
        harness.run_training(world, settings, channel)
        return list(channel.memory_directory.iterdir())


def write_spike_data(directory, make_settings):
    """Write documents that are all equal, except for random ones in steps 26 to 36.

    Return the settings that train on them.
    """
    path = directory / "spike.jsonl"
    harness.write_jsonl(path, [{"input_ids": [index] * 16} for index in range(100)])
    settings = {
        "data.train": str(path),
        "train.global_batch": 2,
        "train.steps": 38,
        "optim.lr": 0.01,
        "model.dropout": 0,
    }
    samples = harness.prepare_job(make_settings("order", settings)).samples["train"]
    generator = np.random.default_rng(0)
    random_documents = {
        int(index): {"input_ids": generator.integers(100, size=16).tolist()}
        for index in samples.read_rows(range(50, 72), 22).tokens[:, 0]
    }
    easy_document = {"input_ids": [1, 2, 3, 4] * 4}
    harness.write_jsonl(path, [random_documents.get(index, easy_document) for index in range(100)])
    return settings | {"optim.schedule": "constant", "checkpoint.every": 6}


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return tmp_path_factory.mktemp("recovery")


@pytest.fixture(scope="module")
def make_settings(inputs, root):
    return lambda name, overrides=(): {
        **inputs,
        **COMMON,
        "run.dir": str(root / name),
        **dict(overrides),
    }


@pytest.fixture(scope="module")
def bucket():
    from moto.server import ThreadedMotoServer  # the GPU tests import this file without moto

    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    env = dict.fromkeys(("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"), "test")
    env |= {"AWS_ENDPOINT_URL": "http://{}:{}".format(*server.get_host_and_port())}
    env |= {"AWS_EC2_METADATA_DISABLED": "true", "NO_PROXY": "127.0.0.1", "no_proxy": "127.0.0.1"}
    with mock.patch.dict("os.environ", env):
        files.resolve_location("s3://runs").mkdir()
        yield "s3://runs"
    server.stop()


@pytest.fixture(scope="module")
def results(make_settings, root, bucket, inputs):
    snapshots = {"recovery.snapshot_every": 1, "checkpoint.every": 6}
    validation = {"data.valid": inputs["data.train"], "train.valid_every": 1}
    spike = write_spike_data(root, make_settings)
    remote = {"checkpoint.url": f"{bucket}/a", "checkpoint.keep": 2}
    # Each case is (function, overrides of the settings, further arguments).
    definitions = {
        "baseline": (harness.run_training, {}),
        "blocked-snapshot": (train_with_blocked_writer, {}, True),
        "blocked-copy": (train_with_blocked_writer, {}, False),
        "no-memory": (train_without_free_memory, {}),
        "shared-snapshots": (train_with_crash, snapshots, True),
        "local-snapshots": (train_with_crash, snapshots, False),
        "torn-snapshot": (train_with_crash, snapshots, True, True),
        "bit-flip": (train_with_bit_flip, {"recovery.snapshot_every": 1}),
        "recurring-bit-flip": (train_with_bit_flip, {}, True),
        "wrong-activation": (train_with_wrong_activation, {"recovery.check_every": 3}),
        "straggler": (train_with_straggler, {"train.steps": 20, "train.global_batch": 2}),
        "validation": (train_with_stop_request, validation, "validation"),
        "save": (train_with_stop_request, {}, "save"),
        "spike": (harness.run_training, spike),
        "automatic-skip": (harness.run_training, spike | {"recovery.spikes": "skip"}),
        "explicit-skip": (harness.run_training, spike | {"data.skip": "25-35"}),
        "remote": (harness.run_training, remote | {"train.stop_after": 4}),
    }
    for name, layout in REPLAY_LAYOUTS.items():
        for interval in (0, 1):
            overrides = layout | {"recovery.check_every": interval, "train.steps": 2}
            definitions[f"{name}-{interval}"] = harness.run_training, overrides
    cases = {
        name: (function, make_settings(name, overrides), *arguments)
        for name, (function, overrides, *arguments) in definitions.items()
    }
    cases["remote-resumed"] = harness.run_training, make_settings("remote", {"checkpoint.keep": 2})
    branch_settings = {
        "run.from": f"{bucket}/a/step-4",
        "run.dir": str(root / "branch"),
        "train.steps": 1,
        "parallel.tp": 2,
        "optim.lr": 0,
    }
    cases["branch"] = harness.run_training, branch_settings
    return harness.run_on_ranks(2, cases)


def read_events(root, name):
    path = root / name / "logs/events.jsonl"
    return [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []


def assert_runs_identical(root, name, expected_name="baseline", step=6):
    """Compare the checkpoints of `step`, and the losses of all steps."""

    def read_progress(checkpoint):
        return Manifest.read(checkpoint).progress.model_dump(exclude={"replayed"})

    def read_losses(run_name):
        return [(line["step"], line["loss"]) for line in harness.read_metrics(root / run_name)]

    actual = root / name / f"checkpoints/step-{step}"
    expected = root / expected_name / f"checkpoints/step-{step}"
    harness.assert_identical(harness.read_checkpoint(actual), harness.read_checkpoint(expected))
    assert read_progress(actual) == read_progress(expected)
    assert read_losses(name) == read_losses(expected_name)


@pytest.mark.parametrize("name", ["blocked-snapshot", "blocked-copy"])
def test_later_steps_do_not_change_a_background_save(results, root, name):
    assert results[name]
    assert_runs_identical(root, name, step=2)


def test_insufficient_host_memory_disables_snapshots(results, root):
    assert results["no-memory"] == [[], []]
    assert "host memory is insufficient" in (root / "no-memory/logs/train.log").read_text()
    assert_runs_identical(root, "no-memory")


@pytest.mark.parametrize(
    ("name", "first_step"), [("shared-snapshots", 4), ("local-snapshots", 4), ("torn-snapshot", 3)]
)
def test_restart_resumes_from_last_valid_snapshot(results, root, name, first_step):
    assert results[name] == [list(range(first_step, 7))] * 2
    assert_runs_identical(root, name)


def test_bit_flip_in_a_replica_is_rolled_back(results, root):
    assert results["bit-flip"] == [None, None]
    (event,) = read_events(root, "bit-flip")
    assert "rank 0 or rank 1 has a corrupt copy of weights/layers.0" in event["message"]
    assert_runs_identical(root, "bit-flip")


def test_recurring_corruption_ends_the_run(results, root):
    messages = results["recurring-bit-flip"]
    assert all("after 3 rollbacks without progress" in message for message in messages)
    assert RunDirectory(root / "recurring-bit-flip").checkpoints.list_steps() == [2]


def test_failed_replay_names_the_rank_and_rolls_back_to_last_checked_step(results, root):
    assert results["wrong-activation"]
    (event,) = read_events(root, "wrong-activation")
    assert re.match(r"After step 6, rank 1 on \S+ failed the determinism check", event["message"])
    assert len(list((root / "wrong-activation").glob("checkpoints/undone-step-4-*"))) == 1
    assert_runs_identical(root, "wrong-activation")


@pytest.mark.parametrize("name", REPLAY_LAYOUTS)
def test_replays_do_not_change_the_result(results, root, name):
    assert results[f"{name}-1"]
    assert read_events(root, f"{name}-1") == []
    assert_runs_identical(root, f"{name}-1", f"{name}-0", step=2)


def test_straggler_is_reported(results, root):
    assert results["straggler"]
    prefixes = [event["message"][:20] for event in read_events(root, "straggler")]
    assert prefixes == ["Straggler: rank 1 on"]


@pytest.mark.parametrize("phase", ["validation", "save"])
def test_stop_request_outside_a_step_stops_all_ranks_at_the_same_step(results, root, phase):
    (is_interrupted, step, saved_step), second_rank_result = results[phase]
    assert (is_interrupted, saved_step) == (True, step)
    assert second_rank_result == (True, step, step)
    assert_runs_identical(root, phase)


def test_spike_is_reported_or_its_samples_are_skipped(results, root):
    def list_events(name):
        events = read_events(root, name)
        return [(event["kind"], event["step"]) for event in events if event["kind"] != "straggler"]

    assert results["explicit-skip"]
    assert list_events("spike") == [("spike", 35)]
    assert list_events("automatic-skip") == [("rollback", 35)]
    assert_runs_identical(root, "automatic-skip", "explicit-skip", step=38)


def test_noise_and_a_brief_peak_are_not_spikes():
    generator = np.random.default_rng(0)
    losses = (2 + 9 / np.sqrt(np.arange(1, 5000)) + generator.normal(0, 0.2, 4999)).tolist()
    losses[3000:3005] = [9.0] * 5
    high_step_counts = [
        loss_spikes.count_high_steps(losses[:end][-loss_spikes.HISTORY_STEPS :])
        for end in range(len(losses))
    ]
    assert 5 <= max(high_step_counts) < loss_spikes.SPIKE_STEPS


def test_object_storage_saves_prunes_resumes_branches_and_exports(results, root, bucket, tmp_path):
    storage = RunDirectory(root / "remote").checkpoints
    assert storage.list_steps() == [6, 4]
    assert not (root / "remote/checkpoints").exists()
    assert sorted(path.name for path in storage.path.glob("*step-*")) == ["step-4", "step-6"]
    for name in ("rank-00000.safetensors", "rank-00001.safetensors"):
        expected = (root / "baseline/checkpoints/step-6" / name).read_bytes()
        assert (storage.get_directory(6) / name).read_bytes() == expected
    saved_weights = {
        key.removeprefix("weights/"): tensor
        for key, tensor in harness.read_checkpoint(root / "baseline/checkpoints/step-4").items()
        if key.startswith("weights/")
    }
    loaded_weights = harness.assemble_tensors(rank["initial"] for rank in results["branch"])
    harness.assert_identical(loaded_weights, saved_weights)

    (storage.get_directory(8) / "rank-00000.safetensors").write_bytes(b"an interrupted save")
    (storage.get_directory(6) / "rank-00001.safetensors").write_bytes(b"damaged")
    exports = (
        shardwright.export(f"{bucket}/a", tmp_path / "a"),
        shardwright.export(root / "baseline", tmp_path / "b", 4),
    )
    assert len({(export / "model.safetensors").read_bytes() for export in exports}) == 1
    storage.resume_from_step(4, "damaged")
    prefixes = sorted(path.name[:14] for path in storage.path.glob("*step-*"))
    assert prefixes == ["damaged-step-6", "step-4"]


@pytest.mark.parametrize(
    ("name", "url", "message"),
    [
        ("new", "s3://no-such-bucket/a", "cannot write to s3://no-such-bucket/a"),
        ("new", "nonsense://a/b", "cannot open nonsense://a/b"),
        ("new", "s3://me:secret@runs/a", "put its credentials in the environment"),
        ("baseline", "s3://runs/b", "newest checkpoint is in .*baseline/checkpoints; copy it"),
    ],
)
def test_invalid_checkpoint_url_is_rejected_at_startup(results, make_settings, name, url, message):
    with pytest.raises(InputError, match=message):
        shardwright.train(make_settings(name, {"checkpoint.url": url}))


def test_checkpoints_can_move_to_another_directory(results, make_settings, root, tmp_path):
    new_directory = shutil.copytree(root / "baseline/checkpoints", tmp_path / "moved")
    job = harness.prepare_job(make_settings("baseline", {"checkpoint.url": str(new_directory)}))
    assert job.checkpoints[0] == new_directory / "step-6"


def test_transient_storage_error_does_not_invalidate_a_checkpoint(results, root, monkeypatch):
    directories = find_checkpoints("run.dir", root / "baseline")
    original_checksum = files.compute_file_checksum
    monkeypatch.setattr(time, "sleep", lambda _: None)

    def find_step_with_errors(error_number, error_count):
        errors = iter([OSError(error_number, "failed")] * error_count)

        def compute_checksum(path):
            if path.parent == directories[0] and (error := next(errors, None)):
                raise error
            return original_checksum(path)

        monkeypatch.setattr(files, "compute_file_checksum", compute_checksum)
        return state.find_newest_valid(directories)[1].progress.step

    assert find_step_with_errors(errno.ESTALE, 2) == 6
    assert find_step_with_errors(errno.EIO, 3) == 4
    with pytest.raises(RunError, match="cannot read"):
        find_step_with_errors(errno.ESTALE, 3)


def test_writer_error_is_raised_while_other_ranks_are_still_writing():
    failed_save = run_in_background(lambda: 1 / 0)
    failed_save.exception()
    instance = mock.Mock(_pending_save=failed_save, wait_for_save=failed_save.result)
    with pytest.raises(ZeroDivisionError):
        checkpointer.Checkpointer.handle_step_end(instance)


def test_device_fault_ends_only_its_own_host():
    try:
        raise RuntimeError("CUDA error: uncorrectable ECC error encountered")
    except RuntimeError as error:
        failure = Failure.from_exception(error, "rank 9", 9, is_multi_host=True)
    local_budget, remote_budget = RestartBudget(5), RestartBudget(5)
    for budget in (local_budget, remote_budget, remote_budget):
        budget.record_failure(failure, 0, budget is local_budget)
    with pytest.raises(RunError, match="the same error twice"):
        local_budget.record_failure(failure, 0)


def test_restart_budget_ends_only_runs_without_progress():
    budget = RestartBudget(2)
    for step in (5, 9, 0, 12, 12):
        budget.record_failure(Failure("killed", "killed", step=step), 0)
    with pytest.raises(RunError, match="no further than step 12"):
        budget.record_failure(Failure("frozen", "frozen", step=11), 0)
    failure = Failure("error", "failed", "KeyError f 3")
    budget = RestartBudget(9)
    for checkpoint_step in (0, 10):
        budget.record_failure(failure, checkpoint_step)
    with pytest.raises(RunError, match="the same error twice"):
        budget.record_failure(failure, 10)
    with pytest.raises(InputError):
        RestartBudget(9).record_failure(Failure("input", "bad data"), 0)
