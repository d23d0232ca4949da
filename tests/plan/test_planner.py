"""The `plan` and `probe` commands, and the planner's role in `train`."""

import contextlib
import dataclasses
import itertools
import json
import logging
import math
import subprocess
import sys
import tomllib
from pathlib import Path
from types import SimpleNamespace

import pytest

import shardwright
from shardwright import InputError, RunError
from shardwright.api import planning
from shardwright.architectures.config_reader import parse_model_config
from shardwright.architectures.presets import PRESETS
from shardwright.cli.main import main
from shardwright.diagnostics import probe
from shardwright.layout.hardware import (
    DEVICES,
    Hardware,
    describe_listed_device,
    describe_local_cpu,
    detect_local_gpus,
    identify_device,
)
from shardwright.observe import console
from shardwright.plan.measurements import (
    ClusterMeasurements,
    describe_slow_outliers,
    describe_socket_fallback,
)
from shardwright.settings.load import format_toml, load_settings
from shardwright.training import layout_selection
from shardwright.training.callbacks import forecast
from tests.support import harness, model_configs

JOB = {
    "model.source": "8b",
    "cluster.device": "h100",
    "train.global_batch": 16,
    "data.seq_len": 8192,
}
PINNED_LAYOUT = {f"parallel.{name}": 1 for name in ("tp", "cp", "pp", "ep", "zero")}
PINNED_LAYOUT |= {"train.micro_batch": 1, "train.recompute": "none", "train.offload": "none"}
DEEPSEEK = {
    "model_type": "deepseek_v3",
    "num_hidden_layers": 61,
    "hidden_size": 7168,
    "intermediate_size": 18432,
    "num_attention_heads": 128,
    "vocab_size": 129280,
}


def plan_job(overrides=None, **options):
    return shardwright.make_plan(JOB | (overrides or {}), **options)


def write_config(config, directory):
    """Write config.json to `directory`, and return the directory as a `model.source`."""
    (directory / "config.json").write_text(json.dumps(config))
    return str(directory)


@contextlib.contextmanager
def capture_messages():
    messages = []
    handler = logging.Handler()
    handler.emit = lambda record: messages.append(record.getMessage())
    with console._attach_handler(handler):
        yield messages


def test_plan_command_needs_only_a_config_and_does_not_import_torch(tmp_path):
    flags = JOB | {"model.source": write_config(DEEPSEEK, tmp_path), "cluster.hosts": 64}
    argv = harness.build_command("plan", "--json", flags=flags | {"train.global_batch": 512})[3:]
    code = f"import sys; from shardwright.cli.main import main; assert main({argv}) == 0; "
    code += "assert 'torch' not in sys.modules"
    layouts = json.loads(subprocess.check_output([sys.executable, "-c", code]))["layouts"]
    step_seconds = [layout["step_seconds"] for layout in layouts]
    assert len(layouts) > 1
    assert step_seconds == sorted(step_seconds)
    for layout in layouts:
        assert layout["fits"]
        assert layout["settings"]["parallel.ranks"] == 512
        assert sum(layout["seconds"].values()) == pytest.approx(layout["step_seconds"])
        assert sum(layout["memory_bytes"].values()) == pytest.approx(layout["peak_memory_bytes"])


def test_printed_flags_reproduce_the_layout(capsys):
    argv = harness.build_command("plan", flags=JOB | {"cluster.hosts": 4})[3:]
    assert main(argv) == 0
    output = capsys.readouterr().out
    assert "Data parallelism alone" in output
    assert main([*argv, "--json", *output.splitlines()[-1].split()]) == 0
    (reproduced,) = json.loads(capsys.readouterr().out)["layouts"]
    assert reproduced["step_seconds"] == plan_job({"cluster.hosts": 4}).layouts[0].step_seconds


@pytest.mark.parametrize(
    "cluster", [{}, {"cluster.memory_gib": 30}, {"cluster.hosts": 2, "cluster.network_gbps": 25}]
)
def test_search_matches_exhaustive_enumeration(cluster):
    requested = planning._apply_cluster_defaults(load_settings(JOB | cluster, {}), None)
    search = planning._create_search(requested, parse_model_config(PRESETS["8b"], "8b"), 1e6)
    rank_count = requested.parallel.ranks
    schedules = [
        ("1f1b", 1),
        ("interleaved", 2),
        ("interleaved", 4),
        ("zero-bubble", 2),
        ("dualpipe", 2),
    ]
    best_seconds = math.inf
    for tp, cp, pp, zero, micro_batch, recompute in itertools.product(
        (1, 2, 4, 8), (1, 2), (1, 2, 4), range(4), (1, 2), ("none", "selective", "full")
    ):
        if tp * cp * pp > rank_count:
            continue
        shard = rank_count // (tp * pp) if zero else 1
        train = {"micro_batch": micro_batch, "recompute": recompute}
        for schedule, virtual_stages in schedules if pp > 1 else schedules[:1]:
            parallel = {"tp": tp, "cp": cp, "pp": pp, "zero": zero, "shard": shard}
            parallel |= {"schedule": schedule, "virtual_stages": virtual_stages}
            settings = load_settings(search.requested, {"parallel": parallel, "train": train})
            estimate = search.estimator.estimate_layout(settings)
            if estimate.fits:
                best_seconds = min(best_seconds, estimate.step_seconds)
    assert math.isfinite(best_seconds)
    assert plan_job(cluster).layouts[0].step_seconds <= 1.005 * best_seconds


@pytest.mark.parametrize(
    "explicit_values",
    [
        {"parallel.tp": 4, "train.recompute": "full"},
        {"parallel.zero": 0},
        {"parallel.shard": 2, "train.micro_batch": 2},
        {"parallel.schedule": "gpipe"},
        {"parallel.virtual_stages": 3},
        {"parallel.cp_method": "ulysses"},
        {"train.offload": "cpu"},
    ],
)
def test_explicit_keys_are_kept_and_take_effect(explicit_values):
    for layout in plan_job(explicit_values).layouts:
        assert layout.fits
        assert layout.settings.items() >= explicit_values.items()


def test_pinned_layout_is_estimated_even_if_it_does_not_fit():
    (layout,) = plan_job(PINNED_LAYOUT).layouts
    assert not layout.fits
    assert layout.peak_memory_bytes > 80 << 30
    assert plan_job(PINNED_LAYOUT | {"cluster.device": "h200"}).layouts[0].fits


def test_plan_reports_required_device_count_if_nothing_fits():
    cluster = {"cluster.device": "rtx4090", "cluster.devices_per_host": 2, "train.offload": "none"}
    plan = plan_job(cluster)
    assert not any(layout.fits for layout in plan.layouts)
    assert f"{plan.devices_needed} devices would fit" in plan.why
    assert plan_job(cluster | {"parallel.ranks": plan.devices_needed}).layouts[0].fits
    assert not plan_job(cluster | {"parallel.ranks": plan.devices_needed // 2}).layouts[0].fits


def test_planner_prefers_no_offload_then_host_memory_then_disk():
    def plan_offload(**cluster):
        plan = plan_job({"cluster": cluster, "parallel.ranks": 1})
        return plan.layouts[0].settings["train.offload"]

    assert plan_offload(memory_gib=180) == "none"
    assert plan_offload(host_memory_gib=512) == "cpu"
    assert plan_offload(host_memory_gib=64) == "disk"


def test_days_cost_and_goodput_follow_from_mtbf():
    run = {"train.tokens": "100B", "cluster.price": 2, "cluster.hosts": 2}
    reliable = plan_job(run | {"cluster.mtbf_hours": 1e6}).layouts[0]
    unreliable = plan_job(run | {"cluster.mtbf_hours": 1e2}).layouts[0]
    assert reliable.days == pytest.approx(100e9 / reliable.tokens_per_second / 86400, rel=0.01)
    assert reliable.cost == pytest.approx(reliable.days * 24 * 16 * 2)
    assert reliable.checkpoint_minutes == pytest.approx(100 * unreliable.checkpoint_minutes)
    # To first order, the loss is the saves, as much again in repeated work, and ten minutes for
    # each failure.
    save_seconds = 8.03e9 * 12 / 2e9
    mtbf_seconds = 100 * 3600 / 16
    expected_loss = math.sqrt(2 * save_seconds / mtbf_seconds) + 600 / mtbf_seconds
    assert 1 - unreliable.goodput == pytest.approx(expected_loss, rel=0.1)
    assert unreliable.days == pytest.approx(reliable.days * reliable.goodput / unreliable.goodput)


@pytest.mark.parametrize("device", DEVICES)
def test_every_listed_device_has_a_plan(device):
    plan = plan_job({"model.source": "1b", "cluster.device": device, "data.seq_len": 1024})
    assert plan.layouts[0].fits
    assert 0.05 < plan.layouts[0].mfu < DEVICES[device].sustained_fraction


def test_local_gpus_are_detected_with_nvidia_smi(tmp_path, monkeypatch):
    executable = tmp_path / "nvidia-smi"
    executable.write_text(
        "#!/bin/sh\nfor i in 1 2 3 4; do echo 'NVIDIA A100-SXM4-40GB, 40960 MiB, 8.0'; done"
    )
    monkeypatch.setenv("PATH", str(tmp_path))
    assert detect_local_gpus() == {"device": "cpu"}
    executable.chmod(0o755)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "1,3")
    assert detect_local_gpus() == {"device": "a100-40gb", "devices_per_host": 2, "memory_gib": 40}
    assert identify_device(Hardware("cuda", "Tesla T4", 1, 1, False, False, True)) == "v100"


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"cluster.device": "H100"}, "did you mean h100"),
        ({"model.source": None}, "model.source is required"),
        ({"parallel.tp": 3, "cluster.hosts": 1}, "does not divide the 8 ranks"),
        ({"parallel.ranks": 64, "cluster.hosts": 2, "cluster.devices_per_host": 8}, "limit of 16"),
        ({"cluster.device": "v100", "train.precision": "bf16"}, "use fp16"),
        ({"cluster.file": "/nonexistent.json"}, "cannot read"),
        ({"parallel.schedule": "1f1b", "parallel.virtual_stages": 2}, "cannot run 2 virtual"),
    ],
)
def test_invalid_input_is_rejected(overrides, message):
    with pytest.raises(InputError, match=message):
        plan_job(overrides)


def test_cluster_file_overrides_nominal_rates(tmp_path):
    path = tmp_path / "cluster.json"
    ClusterMeasurements(
        device="h100",
        hosts=2,
        devices_per_host=4,
        memory=80 << 30,
        matmul={"half": 300e12},
        bandwidth=2.5e12,
    ).write(path)
    layout = plan_job({"cluster.device": None, "cluster.file": path}).layouts[0]
    assert layout.settings["parallel.ranks"] == 8
    assert layout.step_seconds > 1.8 * plan_job().layouts[0].step_seconds
    with pytest.raises(InputError, match="measured on h100, not b200"):
        plan_job({"cluster.device": "b200", "cluster.file": path})
    invalid_path = tmp_path / "invalid.json"
    for fields, message in [
        ({"format": 2}, "has format 2"),
        ({"bandwidth": 0}, "invalid bandwidth"),
    ]:
        invalid_path.write_text(json.dumps(json.loads(path.read_text()) | fields))
        with pytest.raises(InputError, match=message):
            plan_job({"cluster.file": invalid_path})
    with pytest.raises(InputError, match="is not a cluster file"):
        shardwright.probe(write_config({}, tmp_path) + "/config.json")


def test_probe_warns_of_slow_ranks_and_socket_fallback():
    rates = {"0": 100, "1": 95, "2": 60, "3": 100}
    (warning,) = describe_slow_outliers("Rank {} multiplies", rates)
    assert "Rank 2 multiplies at 60%" in warning
    socket_log = "NCCL INFO Using network Socket"
    assert "uses TCP sockets" in describe_socket_fallback(socket_log, ["mlx5_0"], "a")
    assert not describe_socket_fallback(socket_log, [], "a")
    assert not describe_socket_fallback("NCCL INFO Using network IB", ["mlx5_0"], "a")


def test_dry_run_steps_each_stage_and_detects_a_shape_error(tmp_path, monkeypatch, capsys):
    config = harness.BASE_CONFIG | model_configs.ARCHITECTURES["deepseek_v3"]
    source = write_config(config | {"num_hidden_layers": 2}, tmp_path)
    parallel = {"ranks": 256, "tp": 2, "cp": 2, "pp": 2, "ep": 2, "schedule": "zero-bubble"}
    job = {"model.source": source, "data.seq_len": 16, "parallel": parallel}
    plan_job(job, rehearse=True)
    assert [line.split()[2] for line in capsys.readouterr().err.splitlines()] == ["0", "4"]
    monkeypatch.setattr(
        "shardwright.parallel.tensor.SequenceParallelHooks.scatter_tokens", lambda self, x: x
    )
    with pytest.raises(RunError, match="rank 0 failed"):
        plan_job(job, rehearse=True)


def test_free_host_memory_is_capacity_minus_estimate():
    def estimate_free_memory(hardware, overrides):
        job = JOB | PINNED_LAYOUT | {"model.source": "1b", "parallel.ranks": 1} | overrides
        job |= {"train.precision": "fp32", "train.compile": "off"}
        layout = plan_job(job).layouts[0]
        world = SimpleNamespace(hardware=hardware)
        settings = load_settings(job, layout.settings)
        config = parse_model_config(PRESETS["1b"], "1b")
        return forecast.estimate_free_host_memory(world, settings, config), layout

    cpu = describe_local_cpu(1)
    free_bytes, layout = estimate_free_memory(
        cpu, {"cluster": {"device": "cpu", "memory_gib": 100}}
    )
    assert free_bytes == (100 << 30) - layout.peak_memory_bytes > 0
    free_bytes, _ = estimate_free_memory(cpu, {"cluster": {"device": "cpu", "memory_gib": 1}})
    assert free_bytes == 0
    free_bytes, layout = estimate_free_memory(
        describe_listed_device("h100"), {"cluster.host_memory_gib": 64, "train.offload": "cpu"}
    )
    assert 0 < free_bytes == (62 << 30) - layout.memory_bytes["host"] < 50 << 30


@pytest.fixture
def select_layout(monkeypatch):
    """A function that returns rank 0's settings and messages for Llama 3 8B on H100s."""

    def run_selection(requested, rank_count, saved=None, ranks_per_host=2, gib=80, host_gib=512):
        monkeypatch.setenv("LOCAL_WORLD_SIZE", str(ranks_per_host))
        host_bytes = int(host_gib * 2**30)
        monkeypatch.setattr(layout_selection, "get_host_memory_bytes", lambda: host_bytes)
        world = SimpleNamespace(
            size=rank_count,
            ranks_per_host=ranks_per_host,
            hardware=dataclasses.replace(describe_listed_device("h100"), memory_bytes=gib << 30),
            run_on_rank_zero=lambda function: function(),
        )
        job = SimpleNamespace(
            settings=load_settings(requested, {}).fill(JOB | {"train.steps": 1000}),
            model=SimpleNamespace(config=parse_model_config(PRESETS["8b"], "8b")),
            is_training=True,
        )
        manifest = SimpleNamespace(settings=saved.in_force()) if saved else None
        with capture_messages() as messages:
            settings = layout_selection.select_layout(world, job, 1e20, manifest)
        return settings, "\n".join(messages)

    return run_selection


def test_saved_settings_file_resumes_on_another_rank_count(select_layout):
    saved, _ = select_layout({"parallel.tp": 2, "parallel.pp": 2}, 4)
    settings_file = tomllib.loads(format_toml(saved))
    assert (settings_file["parallel"]["tp"], settings_file["parallel"]["pp"]) == (2, 2)
    resumed, output = select_layout(settings_file, 4, saved)
    assert resumed.in_force() == saved.in_force()
    assert output == ""
    resumed, _ = select_layout(settings_file, 8, saved)
    assert resumed.parallel.pp == 2
    replanned, output = select_layout(settings_file, 3, saved, ranks_per_host=3)
    assert replanned.parallel.ranks == 3
    assert "no effect" not in output
    assert "not valid for this rank count, so it is planned again.\nThe planner chose" in output
    # A layout that does not just repeat a checkpoint's is the user's explicit request.
    for requested, checkpoint_settings in ((settings_file, None), ({"parallel.tp": 4}, saved)):
        with pytest.raises(InputError, match="does not divide the 3 ranks"):
            select_layout(requested, 3, checkpoint_settings)


def test_resume_replans_if_memory_hosts_or_keys_change(select_layout):
    saved, _ = select_layout({"train.recompute": "full", "parallel.pp": 1, "parallel.cp": 1}, 4)
    for same_hardware in ({}, {"host_gib": 511.5}):
        resumed, output = select_layout({}, 4, saved, **same_hardware)
        assert (resumed.parallel, resumed.train, output) == (saved.parallel, saved.train, "")
    for other_hardware in ({"gib": 94}, {"gib": 40}, {"host_gib": 256}, {"ranks_per_host": 4}):
        _, output = select_layout({}, 4, saved, **other_hardware)
        assert "The planner chose" in output
    resumed, _ = select_layout({"parallel.schedule": "gpipe"}, 4, saved)
    assert resumed.parallel.pp > 1
    resumed, _ = select_layout({"parallel.cp_method": "ulysses"}, 4, saved)
    assert resumed.parallel.cp > 1
    resumed, output = select_layout(tomllib.loads(format_toml(saved)), 4, saved, gib=40)
    assert resumed.cluster.memory_gib == 40
    assert "cluster.memory_gib is lowered to the 40" in output


@pytest.mark.parametrize(("host_gib", "offload"), [(512, "cpu"), (16, "disk")])
def test_train_warns_and_minimizes_memory_if_nothing_fits(select_layout, host_gib, offload):
    settings, output = select_layout({}, 1, ranks_per_host=1, gib=6, host_gib=host_gib)
    assert (settings.train.offload, settings.train.recompute) == (offload, "full")
    assert "This may not fit: it needs" in output


def run_short_probe(world):
    probe._MEASUREMENT_SECONDS = 0.01
    return probe.probe_hardware(world)


def run_training_with_output(world, settings):
    """Return this rank's messages, and the run's settings file after training."""
    with capture_messages() as messages:
        harness.run_training(world, settings)
    settings_text = Path(settings["run.dir"], "settings.toml").read_text()
    return "\n".join(messages), tomllib.loads(settings_text)


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    return tmp_path_factory.mktemp("planned")


@pytest.fixture(scope="module")
def results(inputs, directory):
    """The results by rank of each case, on two ranks. The last three cases are one run."""
    settings = inputs | {"run.dir": str(directory / "run"), "train.steps": 9}
    # With these rates the job is long, and only a pipeline avoids most traffic on the slow link.
    cluster_file = directory / "slow.json"
    rates = {"matmul": {"fp32": 1e9}, "bandwidth": 1e9, "remote": (1e4, 1e-3)}
    ClusterMeasurements(device="cpu", **rates).write(cluster_file)
    overrides_by_case = {
        "default": {"run.dir": str(directory / "default")},
        "planned": {"cluster.file": str(cluster_file), "train.stop_after": 5},
        "resumed": {"train.stop_after": 7},
        "other hardware": {"cluster.memory_gib": 3},
    }
    cases = {"probe": (run_short_probe,)}
    for name, overrides in overrides_by_case.items():
        cases[name] = run_training_with_output, settings | overrides
    return harness.run_on_ranks(2, cases)


def test_probe_measures_every_rate(results, tmp_path):
    rates = results["probe"][0].rates
    assert (rates.device, rates.hosts * rates.devices_per_host) == ("cpu", 2)
    assert rates.remote is not None  # The harness presents each rank as a separate host.
    rates.write(tmp_path / "cluster.json")
    assert ClusterMeasurements.read(tmp_path / "cluster.json") == rates


def test_train_logs_its_layout_and_prediction(results, directory):
    output, planned = results["planned"][0]
    _, default = results["default"][0]
    assert (planned["parallel"]["pp"], default["parallel"]["pp"]) == (2, 1)
    assert "The planner chose dp 1, zero 1, pp 2" in output
    assert output.count("Predicted ") == output.count("; measured ") == 1
    losses = [record["loss"] for record in harness.read_metrics(directory / "run")]
    expected = [record["loss"] for record in harness.read_metrics(directory / "default")]
    assert losses == pytest.approx(expected, rel=1e-4)


def test_resumed_run_keeps_its_layout_unless_hardware_changed(results):
    _, planned = results["planned"][0]
    resumed_output, resumed = results["resumed"][0]
    _, replanned = results["other hardware"][0]
    assert resumed["parallel"] == planned["parallel"]
    assert "planner chose" not in resumed_output
    assert replanned["parallel"]["pp"] == 1
