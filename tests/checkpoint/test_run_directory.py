"""Run directories that are copied, moved, edited or damaged."""

import errno
import json
import os
import shutil
import tomllib
from pathlib import Path
from unittest import mock

import pytest

from shardwright import InputError, RunError
from shardwright.checkpoint.manifest import DamagedCheckpointError, Identity, Manifest, Progress
from shardwright.checkpoint.run_directory import RunDirectory
from shardwright.checkpoint.storage import CheckpointStorage
from shardwright.job.preparation import prepare_training
from shardwright.launch import launcher
from shardwright.observe.metrics import MetricsFile
from shardwright.settings.load import load_settings
from shardwright.training import resource_checks, tasks
from shardwright.training.callbacks import loss_spikes
from shardwright.training.callbacks.checkpointer import Checkpointer
from tests.support import harness

BASE_SETTINGS = {"train.steps": 8, "train.stop_after": 3, "checkpoint.every": 1, "optim.lr": 1e-3}


def prepare_job(source=None, overrides=None):
    """Return the job that `train` would start."""
    requested = launcher.read_training_settings(source, overrides or {})
    with launcher.lock_run_directory(requested):
        return launcher._assign_devices(prepare_training(requested), None)


def run_training(world, source=None, overrides=None):
    """Run all of `train` in this rank, without its supervisor."""
    requested = launcher.read_training_settings(source, overrides or {})
    with launcher.lock_run_directory(requested):
        harness.run_training(world, requested.given())


def list_steps(run_directory):
    return RunDirectory(run_directory).checkpoints.list_steps()


def replace_text(path, old, new):
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new, 1))


def read_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def copy_and_train(world, root, copy_function):
    copy = shutil.copytree(
        root / "base", root / copy_function, copy_function=COPY_FUNCTIONS[copy_function]
    )
    before = read_files(root / "base")
    run_training(world, copy / "settings.toml")
    return before == read_files(root / "base")


COPY_FUNCTIONS = {"copy": shutil.copy2, "hard-links": os.link}


def move_and_train(world, root, settings):
    run_training(world, settings)
    Path(settings["run.dir"]).rename(root / "moved")
    run_training(world, root / "moved/settings.toml")


def edit_and_train(world, root):
    run = shutil.copytree(root / "base", root / "edited")
    replace_text(run / "settings.toml", "keep = 3", "keep = 100  # for a study")
    run_training(world, None, {"run.dir": run, "train.stop_after": 5})
    run_training(world, None, {"run.dir": run})


def damage_and_train(world, root):
    run = shutil.copytree(root / "base", root / "damaged")
    (run / "run.json").write_bytes(b"")
    replace_text(run / "checkpoints/step-3/manifest.json", '"format"', '"formaT"')
    replace_text(run / "metrics.jsonl", '{"step": 1,', '{"step"! 1,')
    run_training(world, None, {"run.dir": run})


def restart_on_a_full_disk(world, settings):
    usage = shutil.disk_usage(".")._replace(free=0)
    with (
        harness.open_control_channel(world) as channel,
        mock.patch("shutil.disk_usage", return_value=usage),
    ):
        error_types = []
        for channel.is_restart in (False, True):
            with pytest.raises((InputError, RunError), match="free, and the run needs") as caught:
                tasks.train(world, harness.prepare_job(settings), channel)
            error_types.append(caught.type)
    return error_types


def train_with_spike(world, settings):
    """From step 30 on, the spike detector gets a loss that is ten times as high."""
    record_loss = loss_spikes.record_loss

    def record_scaled_loss(progress, loss):
        record_loss(progress, loss * (10 if progress.step >= 30 else 1))

    with mock.patch.object(loss_spikes, "record_loss", record_scaled_loss):
        for stop_after in (34, 42, 50):
            run_training(world, settings, {"train.stop_after": stop_after})


def train_with_actions(world, settings, actions):
    """Call `actions[step]` after that step, when no save is in progress."""
    original_save = Checkpointer.save_state

    def act_and_save(checkpointer, progress, *args, **kwargs):
        checkpointer.wait_for_save()
        actions.get(progress.step, lambda: None)()
        original_save(checkpointer, progress, *args, **kwargs)

    with mock.patch.object(Checkpointer, "save_state", act_and_save):
        run_training(world, settings, {"train.stop_after": 8})


def edit_while_training(world, settings):
    path = Path(settings["run.dir"], "settings.toml")
    actions = {
        3: lambda: replace_text(path, "keep = 3", "keep = 4\nkeep_every = 2"),
        7: lambda: replace_text(path, "[optim]", "[optim"),
    }
    train_with_actions(world, settings, actions)


def move_while_training(world, settings, new_path):
    with pytest.raises(RunError, match=f"Step 3 is saved there.*run.dir = {new_path}"):
        train_with_actions(world, settings, {3: lambda: Path(settings["run.dir"]).rename(new_path)})
    run_training(world, new_path / "settings.toml")


def train_with_low_estimate(world, settings):
    usage = shutil.disk_usage(".")._replace(free=1000)
    with (
        mock.patch("shutil.disk_usage", return_value=usage),
        mock.patch.object(resource_checks, "estimate_decoder_bytes", return_value=(0, 0)),
        pytest.raises(RunError, match=r"free, and the run needs .* for a checkpoint"),
    ):
        run_training(world, settings)


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return tmp_path_factory.mktemp("run-directories")


@pytest.fixture(scope="module")
def results(inputs, root):
    def make_settings(name, changes=None):
        return {**inputs, **BASE_SETTINGS, "run.dir": str(root / name), **(changes or {})}

    spike = {
        "train.steps": 50,
        "train.global_batch": 4,
        "checkpoint.every": 4,
        "checkpoint.keep": 1,
    }
    moving = make_settings("before-move", {"checkpoint.url": str(root / "moved-storage")})
    cases = {
        "base": (run_training, make_settings("base")),
        "url": (run_training, make_settings("url", {"checkpoint.url": str(root / "storage")})),
        "url-again": (run_training, None, {"run.dir": root / "url", "train.stop_after": 4}),
        "copy": (copy_and_train, root, "copy"),
        "hard-links": (copy_and_train, root, "hard-links"),
        "moved": (move_and_train, root, moving),
        "edited": (edit_and_train, root),
        "damaged": (damage_and_train, root),
        "full disk": (restart_on_a_full_disk, make_settings("full")),
        "live edit": (edit_while_training, make_settings("live-edit")),
        "live move": (move_while_training, make_settings("before-live-move"), root / "live-move"),
        "low estimate": (train_with_low_estimate, make_settings("low-estimate")),
        "spike": (train_with_spike, make_settings("spike", spike)),
    }
    return harness.run_on_ranks(1, cases)


@pytest.fixture
def run(results, root, tmp_path):
    """A copy of a run that has checkpoints of steps 1 to 3."""
    assert results["base"]
    return shutil.copytree(root / "base", tmp_path / "run")


@pytest.fixture
def url_run(run, tmp_path):
    """Like `run`, but with its checkpoints in the sibling directory `storage`."""
    (run / "checkpoints").rename(tmp_path / "storage")
    begin_job(prepare_job(None, {"run.dir": run, "checkpoint.url": tmp_path / "storage"}))
    return run


def begin_job(job):
    """Do what rank 0 does to the run directory before step 4."""
    directory = RunDirectory.from_settings(job.settings)
    directory.begin_job(job.settings, 3, "damaged", job.settings_content, job.device_count)
    return directory


def use_first_record_format(run_directory):
    url = RunDirectory(run_directory).checkpoint_url
    record = {"format": 1} | ({"checkpoints": url} if url else {})
    (run_directory / "run.json").write_text(json.dumps(record))


def list_losses(run_directory):
    return [line["loss"] for line in harness.read_metrics(run_directory)]


@pytest.mark.parametrize("name", COPY_FUNCTIONS)
def test_the_settings_file_of_a_copy_continues_the_copy(results, root, name):
    assert results[name] == [True], "the original has changed"
    assert list_steps(root / name) == [8, 7, 6]
    assert [start["step"] for start in read_starts(root / name)][-1] == 3


def read_starts(run_directory):
    return map(json.loads, (run_directory / "logs/starts.jsonl").read_text().splitlines())


def test_the_settings_file_of_a_moved_run_continues_it(results, root):
    assert results["moved"]
    assert not (root / "before-move").exists()
    assert [start["step"] for start in read_starts(root / "moved")] == [0, 3]
    assert list_losses(root / "moved") == list_losses(root / "copy")


def test_the_same_command_finds_its_run_in_a_moved_working_directory(inputs, tmp_path, monkeypatch):
    (tmp_path / "project").mkdir()
    shutil.copy(inputs["data.train"], tmp_path / "project/data.jsonl")
    settings = {**inputs, "data.train": "data.jsonl"}
    monkeypatch.chdir(tmp_path / "project")
    name = begin_job(prepare_job(settings)).path.name
    for working_directory in (tmp_path / "renamed", tmp_path / "renamed-again"):
        monkeypatch.chdir(Path.cwd().rename(working_directory))
        assert begin_job(prepare_job(settings)).path == working_directory / "runs" / name
    assert Path(prepare_job(settings, {"run.seed": 1}).settings.run.dir).name != name


@pytest.mark.parametrize("record", ["current", "first format", "empty", "missing"])
@pytest.mark.parametrize("name", ["settings.toml", "variant.toml"])
def test_any_settings_file_in_a_copy_refers_to_the_copy(run, record, name):
    (run / name).write_text((run / "settings.toml").read_text())
    if record == "first format":
        use_first_record_format(run)
    elif record == "empty":
        (run / "run.json").write_text("")
    elif record == "missing":
        (run / "run.json").unlink()
    for _ in range(2):
        job = prepare_job(run / name)
        assert (job.settings.run.dir, job.is_resumed) == (str(run), True)
        begin_job(job)


def test_an_edited_run_dir_is_refused_only_in_the_generated_file(run, root, tmp_path):
    replace_text(run / "settings.toml", str(root / "base"), str(tmp_path / "other"))
    with pytest.raises(InputError, match=r"run\.dir = .*other.*belongs to the run in"):
        prepare_job(run / "settings.toml")
    assert prepare_job(run / "settings.toml", {"run.dir": run}).is_resumed
    variant = shutil.copy(run / "settings.toml", run / "variant.toml")
    assert load_settings(variant, {}).run.dir == str(tmp_path / "other")


def test_a_project_with_similar_file_names_is_not_a_run(inputs, tmp_path):
    (tmp_path / "run.json").write_text('{"experiment": 7}')
    (tmp_path / "settings.toml").write_text('[run]\ndir = "elsewhere"')
    assert load_settings(tmp_path / "settings.toml", {}).run.dir == "elsewhere"
    with pytest.raises(InputError, match=r"would overwrite its run\.json"):
        prepare_job(inputs, {"run.dir": tmp_path})


@pytest.mark.parametrize("owner_file", ["valid", "damaged", "missing"])
def test_a_copy_may_not_write_to_the_url_of_the_original(results, root, tmp_path, owner_file):
    assert results["url-again"]
    copy = shutil.copytree(root / "url", tmp_path / "copy")
    owner_path = root / "storage/.owner.json"
    content = owner_path.read_bytes()
    if owner_file == "damaged":
        owner_path.write_bytes(content.replace(b"/url", b"/urm"))
    elif owner_file == "missing":
        owner_path.unlink()
    try:
        for source, overrides in ((copy / "settings.toml", {}), (None, {"run.dir": copy})):
            with pytest.raises(InputError, match=f"belongs to the run in {root / 'url'}"):
                prepare_job(source, overrides)
        assert prepare_job(root / "url/settings.toml").is_resumed
    finally:
        owner_path.write_bytes(content)
    storage = shutil.copytree(root / "storage", tmp_path / "storage")
    assert prepare_job(copy / "settings.toml", {"checkpoint.url": storage}).is_resumed


def test_a_copy_may_not_write_through_a_symlink(run, tmp_path):
    (run / "checkpoints").symlink_to((run / "checkpoints").rename(tmp_path / "scratch"))
    (tmp_path / "original").symlink_to(run)
    with mock.patch("shardwright.checkpoint.ownership._infer_owner", return_value=None):
        begin_job(prepare_job(run / "settings.toml"))
    assert prepare_job(tmp_path / "original/settings.toml").is_resumed
    copy = shutil.copytree(run, tmp_path / "copy", symlinks=True)
    with pytest.raises(InputError, match=f"belongs to the run in {run}"):
        prepare_job(copy / "settings.toml")


def test_another_runs_default_storage_is_refused_as_url(run, inputs, tmp_path):
    with pytest.raises(InputError, match=f"belongs to the run in {run}"):
        prepare_job(inputs, {"run.dir": tmp_path / "new", "checkpoint.url": run / "checkpoints"})


def test_on_another_host_only_the_same_directory_owns_the_url(url_run, tmp_path):
    copy = shutil.copytree(url_run, tmp_path / "copy")
    with mock.patch("socket.gethostname", return_value="other-host"):
        assert prepare_job(url_run / "settings.toml").is_resumed
        assert prepare_job(url_run.rename(tmp_path / "renamed") / "settings.toml").is_resumed
        with pytest.raises(InputError, match=r"If this run replaces it, delete .*\.owner\.json"):
            prepare_job(copy / "settings.toml")
        (tmp_path / "storage/.owner.json").unlink()
        assert prepare_job(copy / "settings.toml").is_resumed


@pytest.mark.parametrize("fixture_name", ["run", "url_run"])
def test_a_job_does_not_save_where_another_has_taken_over(request, fixture_name):
    job = prepare_job(request.getfixturevalue(fixture_name) / "settings.toml")
    first, second = begin_job(job), begin_job(job)
    second.check_before_save()
    with pytest.raises(RunError, match="this job does not write to it"):
        first.check_before_save()


@pytest.mark.parametrize("is_first_format", [False, True])
def test_a_run_that_has_lost_its_checkpoints_does_not_start_again(run, is_first_format):
    if is_first_format:
        use_first_record_format(run)
    shutil.rmtree(run / "checkpoints")
    before = read_files(run)
    with pytest.raises(InputError, match="has saved checkpoints, but there are none in"):
        prepare_job(run / "settings.toml")
    assert read_files(run) == before


def test_an_edit_persists_for_all_later_jobs(results, root):
    assert results["edited"]
    assert list_steps(root / "edited") == [8, 7, 6, 5, 4, 3, 2, 1]
    assert load_settings(root / "edited/settings.toml", {}).checkpoint.keep == 100
    assert any("# for a study" in path.read_text() for path in root.glob("edited/**/*.toml"))


@pytest.mark.parametrize("is_first_format", [False, True])
def test_an_edit_persists_if_its_job_saves_no_checkpoint(run, is_first_format):
    if is_first_format:
        use_first_record_format(run)
    replace_text(run / "settings.toml", "keep = 3", "keep = 100")
    for _ in range(2):
        job = prepare_job(None, {"run.dir": run})
        assert job.settings.checkpoint.keep == 100
        begin_job(job)


def test_an_edit_during_a_job_survives_its_restart(run):
    job = prepare_job(None, {"run.dir": run})
    begin_job(job)
    replace_text(run / "settings.toml", "keep = 3", "keep = 100")
    begin_job(job)
    assert prepare_job(None, {"run.dir": run}).settings.checkpoint.keep == 100


def test_a_running_job_prunes_by_the_edited_values(results, root):
    assert results["live edit"]
    assert list_steps(root / "live-edit") == [8, 7, 6, 5, 4, 2]


def test_a_run_that_is_moved_during_its_job_stays_in_one_directory(results, root):
    assert results["live move"]
    assert not (root / "before-live-move").exists()
    assert [start["step"] for start in read_starts(root / "live-move")] == [0, 3]
    assert list_losses(root / "live-move") == list_losses(root / "copy")


def test_the_exact_checkpoint_size_is_checked_before_the_first_step(results, root):
    assert results["low estimate"]
    assert harness.read_metrics(root / "low-estimate") == []


def test_an_edit_applies_to_the_default_run_directory(inputs, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    job = prepare_job(inputs)
    begin_job(job)
    replace_text(Path(job.settings.run.dir, "settings.toml"), "keep = 3", "keep = 100")
    assert prepare_job(inputs).settings.checkpoint.keep == 100


@pytest.mark.parametrize(
    ("old", "new", "overrides", "message"),
    [
        ("lr = 0.001", "lr = 0.002", {}, "optim.lr is 0.002 and was 0.001"),
        ("keep = 3", "keep = 9", {"checkpoint.keep": 3}, "checkpoint.keep was edited in"),
        ("steps = 8", "steps = 9", {"train.epochs": 2}, "train.steps was edited in"),
        ("keep = 3", "kept = 9", {}, "settings.toml: unknown setting checkpoint.kept"),
        ("[optim]", "[optim", {}, "settings.toml is not valid TOML.*or delete it"),
    ],
)
def test_an_edit_that_cannot_apply_is_refused_by_name(run, old, new, overrides, message):
    replace_text(run / "settings.toml", old, new)
    before = read_files(run)
    with pytest.raises(InputError, match=message):
        prepare_job(None, {"run.dir": run, **overrides})
    assert read_files(run) == before


def test_a_new_flag_overrides_an_edit(run, capsys):
    replace_text(run / "settings.toml", "keep = 3", "keep = 100")
    assert prepare_job(None, {"run.dir": run, "checkpoint.keep": 5}).settings.checkpoint.keep == 5
    assert "overrides the edited checkpoint.keep" in capsys.readouterr().out


def test_a_removed_key_is_logged_and_keeps_its_value(run, capsys):
    replace_text(run / "settings.toml", "every = 1\n", "")
    assert prepare_job(None, {"run.dir": run}).settings.checkpoint.every == 1
    assert "no longer sets checkpoint.every" in capsys.readouterr().out


def test_a_run_with_several_damaged_files_continues(results, root):
    assert results["damaged"]
    assert [start["step"] for start in read_starts(root / "damaged")] == [0, 2]
    assert list_losses(root / "damaged") == list_losses(root / "copy")[1:]
    assert RunDirectory(root / "damaged").record.has_checkpoints


def iterate_damage(path, stop=None):
    """Flip a bit in each byte of the file in turn, up to `stop`."""
    content = path.read_bytes()
    for index, byte in enumerate(content[:stop]):
        path.write_bytes(content[:index] + bytes([byte ^ 2]) + content[index + 1 :])
        yield index


def test_no_damaged_byte_of_run_json_loses_the_url(url_run):
    for index in iterate_damage(url_run / "run.json", stop=400):
        assert list_steps(url_run) == [3, 2, 1], index


def test_no_damaged_byte_of_a_manifest_is_parsed_as_a_newer_format(run):
    for _ in iterate_damage(run / "checkpoints/step-3/manifest.json", stop=100):
        with pytest.raises(DamagedCheckpointError):
            Manifest.read(run / "checkpoints/step-3")


def test_a_run_json_of_a_later_format_is_refused(run):
    RunDirectory(run).record.model_copy(update={"format": 2}).write(run)
    with pytest.raises(InputError, match="has format 2"):
        prepare_job(None, {"run.dir": run})


@pytest.mark.parametrize("bad_line", [b"\xff\n", b"\n", b'{"step": 92}\n', b'{"step": 1e999}\n'])
def test_only_an_invalid_metrics_line_is_discarded(tmp_path, bad_line):
    first, third, fourth = (b'{"step": %d}\n' % step for step in (1, 3, 4))
    path = tmp_path / "metrics.jsonl"
    path.write_bytes(first + bad_line + third + fourth)
    metrics = MetricsFile(path, 3, tmp_path)
    metrics.write({"step": 4})
    metrics.close()
    assert path.read_bytes() == first + third + fourth
    assert next(tmp_path.glob("metrics-after-3-*")).read_bytes() == bad_line + fourth


def test_pruning_keeps_an_unreadable_manifest_and_a_symlink_target(run, tmp_path):
    storage = CheckpointStorage(run / "checkpoints")
    replace_text(storage.get_directory(1) / "manifest.json", "{", "[")
    storage.get_directory(2).symlink_to(storage.get_directory(2).rename(tmp_path / "archived"))
    storage.prune_checkpoints(keep=1, keep_every=0)
    assert sorted(os.listdir(storage.path)) == ["step-1", "step-3"]
    assert Manifest.read(tmp_path / "archived").progress.step == 2


def test_pruning_keeps_added_files_and_a_renamed_checkpoint(run):
    storage = CheckpointStorage(run / "checkpoints")
    shutil.copytree(storage.get_directory(3), storage.get_directory(4))
    storage.get_directory(5).mkdir()
    (storage.get_directory(1) / "evaluation.txt").write_text("the best so far")
    (storage.get_directory(2) / ".DS_Store").touch()
    storage.prune_checkpoints(keep=1, keep_every=0)
    assert storage.list_steps() == [5, 4, 1]


def test_a_save_keeps_an_export_and_is_not_displaced_by_a_later_name(run):
    storage = CheckpointStorage(run / "checkpoints")
    (storage.get_directory(1) / "manifest.json").unlink()
    shutil.copytree(storage.get_directory(2), storage.get_directory(9999))
    manifest = Manifest.read(storage.get_directory(3).rename(storage.get_partial_directory(3)))
    manifest.settings["checkpoint.keep"] = 1
    storage.commit_checkpoint(manifest)
    assert storage.list_steps() == [9999, 3, 1]


def test_the_checkpoint_before_a_spike_stays_across_resumes(results, root):
    assert results["spike"]
    assert "high since step 30" in (root / "spike/logs/events.jsonl").read_text()
    assert list_steps(root / "spike") == [50, 28]


@pytest.mark.parametrize(
    ("every", "high_steps", "expected_steps"),
    [
        (10, range(60, 101), [100, 90, 80, 50]),
        (1, range(60, 75), [100, 99, 98, 59, 58]),
        (1, range(60, 65), [100, 99, 98]),  # too brief to be reported
    ],
)
def test_which_checkpoints_a_spike_keeps(tmp_path, every, high_steps, expected_steps):
    storage, progress = CheckpointStorage(tmp_path), Progress()
    contents = {"identity": Identity(weights="", tokenizer="", data=""), "slots": [], "shapes": {}}
    for progress.step in range(1, 101):
        if progress.step != 63:  # a skipped step records no loss
            loss_spikes.record_loss(progress, 9.0 if progress.step in high_steps else 2.0)
        if progress.step % every == 0:
            storage.get_partial_directory(progress.step).mkdir()
            settings = {"checkpoint.keep": 3}
            storage.commit_checkpoint(
                Manifest(progress=progress, settings=settings, files={}, **contents)
            )
    assert storage.list_steps() == expected_steps


def test_a_resumed_run_keeps_its_rank_count_on_the_same_cores(run):
    def prepare_on(core_count, overrides=None):
        with (
            mock.patch.object(launcher, "count_cores", return_value=core_count),
            mock.patch("shardwright.plan.selection.count_cores", return_value=core_count),
        ):
            return prepare_job(None, {"run.dir": run, "train.device": "cpu", **(overrides or {})})

    job = prepare_on(2)
    assert job.settings.parallel.ranks == 1
    begin_job(job)
    assert tomllib.loads((run / "settings.toml").read_text())["parallel"]["ranks"] == 1
    assert prepare_on(2).settings.parallel.ranks == 1
    assert prepare_on(2, {"parallel.tp": 2}).settings.parallel.ranks == 2
    assert prepare_on(4).settings.parallel.ranks > 1


def test_a_disk_that_fills_raises_run_error(results):
    assert results["full disk"] == [[InputError, RunError]]
    with pytest.raises(RunError, match="No space"), launcher.translate_os_errors():
        raise OSError(errno.ENOSPC, "No space left on device", "tokens.bin")
