"""TensorBoard, Weights & Biases, profiles and the HTML reports."""

import html.parser
import json
import os
import shutil
import struct
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import shardwright
from shardwright.cli.main import main
from shardwright.observe import diagrams
from shardwright.observe.history import RunHistory
from shardwright.observe.trace_analysis import RANGE_PREFIX, Trace
from shardwright.settings.load import load_settings
from tests.support import harness

MARKUP = '<a href="x">&amp;<img src=x onerror=alert(1)>{{ 1 }}<!--<script>'


def run_tracked_training(world, settings):
    """Stop at step 2, resume to 5, then delete that checkpoint and rerun 4 and 5 on other data."""
    os.environ |= {"WANDB_MODE": "offline", "WANDB_CONFIG_DIR": settings["run.dir"]}
    harness.run_training(world, settings | {"train.stop_after": 2})
    harness.run_training(world, settings)
    world.run_on_rank_zero(lambda: shutil.rmtree(Path(settings["run.dir"], "checkpoints/step-5")))
    harness.run_training(world, settings | {"data.skip": "4"})
    if world.rank == 0:
        sys.modules["wandb"].teardown()


@pytest.fixture(scope="module")
def get_run(inputs, tmp_path_factory):
    """A function that returns the directory of the run "tracked", "1f1b" or "zero-bubble"."""
    directory = tmp_path_factory.mktemp("runs")
    common = inputs | {
        "model.source": str(harness.make_model(directory / "model", num_hidden_layers=2)),
        "train.global_batch": 4,
        "train.micro_batch": 1,
        "parallel.zero": 1,
    }
    tracked = {
        "run.dir": str(directory / "tracked"),
        "log.tensorboard": "on",
        "log.wandb": "trial",
        "log.profile": "1-2",
        "train.steps": 5,
        "checkpoint.every": 3,
    }
    cases = {"tracked": (run_tracked_training, common | tracked)}
    for schedule in ("1f1b", "zero-bubble"):
        pipelined = {
            "run.dir": str(directory / schedule),
            "parallel.pp": 2,
            "parallel.schedule": schedule,
            "log.profile": "3-9",
        }
        cases[schedule] = harness.run_training, common | pipelined
    results = harness.run_on_ranks(2, cases)

    def get_run_directory(name):
        assert results[name]  # The lookup raises if the case failed.
        return directory / name

    return get_run_directory


class ParsedPage(html.parser.HTMLParser):
    """The tags, charts and table rows of a report. Parsing fails on any external reference."""

    def __init__(self, path):
        super().__init__()
        self.tags = []
        self.charts = {}  # the traces, by title
        self.rows = []
        self.current_element = None
        self.feed(Path(path).read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.current_element = dict(attributes).get("type", tag)
        if tag == "tr":
            self.rows.append([])
        assert not dict(attributes).keys() & {"src", "href"}

    def handle_data(self, text):
        if self.current_element == "application/json":
            chart = json.loads(text)
            self.charts[chart["title"]] = chart["data"]
        elif self.current_element in ("td", "th"):
            self.rows[-1].append(text)
        self.current_element = None

    def get_row(self, label):
        return next(row[1:] for row in self.rows if row and row[0] == label)


def write_run(directory, metrics, **records_by_log):
    """Create a run directory with `metrics` and a JSON Lines file for each of `records_by_log`."""
    (directory / "logs").mkdir(parents=True)
    harness.write_jsonl(directory / "metrics.jsonl", metrics)
    for name, records in records_by_log.items():
        harness.write_jsonl(directory / "logs" / f"{name}.jsonl", records)
    return directory


def read_losses(run_directory):
    return [record["loss"] for record in harness.read_metrics(run_directory)]


def test_tensorboard_shows_each_step_once(get_run):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    events = EventAccumulator(str(get_run("tracked") / "tensorboard")).Reload().Scalars("loss")
    assert [event.step for event in events] == [1, 2, 3, 4, 5]
    assert [event.value for event in events] == pytest.approx(read_losses(get_run("tracked")))


def read_wandb_losses(path):
    """Return the (step, loss) pairs in a wandb log.

    The log consists of blocks of 32 KiB, and a record may be split into fragments across them.
    """
    from wandb.proto.wandb_internal_pb2 import Record

    header_size, block_size = 7, 32768
    full_fragment, last_fragment = 1, 4
    data = path.read_bytes()
    offset = header_size
    record_bytes = b""
    losses = []
    while offset + header_size <= len(data):
        _, size, fragment_type = struct.unpack_from("<IHB", data, offset)
        offset += header_size
        record_bytes += data[offset : offset + size]
        offset += size
        if (padding := -offset % block_size) < header_size:
            offset += padding
        if fragment_type in (full_fragment, last_fragment):
            history = Record.FromString(record_bytes).history
            record_bytes = b""
            for item in history.item:
                if "loss" in (item.key, *item.nested_key):
                    losses.append((history.step.num, float(item.value_json)))
    return losses


def test_wandb_resumes_after_a_stop_and_starts_a_new_run_after_a_rollback(get_run):
    losses_by_run = {}
    paths = get_run("tracked").glob("wandb/offline-*/*.wandb")
    # The timestamps in the names have a resolution of only one second.
    for path in sorted(paths, key=os.path.getmtime):
        losses_by_run.setdefault(path.name, []).extend(read_wandb_losses(path))
    first, second = losses_by_run.values()
    metrics = harness.read_metrics(get_run("tracked"))
    expected = [(record["step"], record["loss"]) for record in metrics]
    assert [step for step, _ in first] == [1, 2, 3, 4, 5]
    assert second == expected
    assert first != expected
    assert first[:3] == expected[:3]


def test_wandb_does_not_receive_the_command_line(get_run):
    logs = [path.read_bytes() for path in get_run("tracked").glob("wandb/offline-*/*.wandb")]
    assert logs
    assert not any(sys.executable.encode() in log for log in logs)
    assert not list(get_run("tracked").glob("wandb/*/files/requirements.txt"))


def test_resume_inherits_tensorboard_but_no_other_log_key(get_run):
    log = harness.prepare_job({"run.dir": str(get_run("tracked"))}).settings.log
    assert (log.tensorboard, log.wandb, log.profile) == ("on", "", "")


def test_trackers_are_disabled_by_default(get_run):
    assert not {"tensorboard", "wandb"} & {path.name for path in get_run("1f1b").iterdir()}


@pytest.mark.parametrize("value", ["0", "5-3", "2,4", "all"])
def test_invalid_profile_range_is_rejected(inputs, value):
    with pytest.raises(shardwright.InputError, match=r"log\.profile"):
        harness.prepare_job(inputs | {"log.profile": value})


def test_profiling_is_rejected_under_local_sgd(inputs):
    with pytest.raises(shardwright.InputError, match="step together"):
        harness.prepare_job(inputs | {"log.profile": 2, "parallel.sync": "gossip"})


def test_uninstalled_tracker_is_rejected(inputs, monkeypatch):
    monkeypatch.setitem(sys.modules, "wandb", None)
    with pytest.raises(shardwright.InputError, match="pip install wandb"):
        harness.prepare_job(inputs | {"log.wandb": "trial"})


@pytest.mark.parametrize("name", ["tracked", "1f1b", "zero-bubble"])
def test_profile_has_each_part_and_the_order_of_the_schedule(get_run, name):
    run = RunHistory(get_run(name), name)
    is_pipelined = name != "tracked"
    assert run.profile["steps"] == ("3-3" if is_pipelined else "1-2")
    assert len(list(run.logs_directory.glob("profile-*/rank-*.json.gz"))) == 2
    for rank, profile in enumerate(run.profile["ranks"]):
        empty_parts = [part for part, seconds in profile["seconds"].items() if not seconds]
        assert empty_parts == (["validation"] if is_pipelined else ["bubble", "validation"])
        simulated = diagrams.simulate_timeline(run.settings)[rank] if is_pipelined else []
        expected = [label for label, _, _ in simulated]
        assert [label for label, _, _ in profile["timeline"]] == expected


def test_layout_and_profiling_do_not_change_the_loss(get_run):
    expected = read_losses(get_run("tracked"))[:3]
    assert read_losses(get_run("1f1b"))[:3] == pytest.approx(expected, rel=1e-5)


def test_gpu_trace_counts_only_time_that_no_compute_kernel_overlaps():
    def build_event(category, name, start, end, **args):
        times = {"ts": start, "dur": end - start}
        return {"ph": "X", "cat": category, "name": name, "args": args, **times}

    ranges = [
        ("profile", 0, 200),
        ("step", 0, 30),
        ("pipeline", 1, 20),
        ("stage F 1 0", 5, 15),
        ("optimizer", 25, 30),
        ("data", 30, 130),
        ("checkpoint", 150, 190),
    ]
    events = [build_event("user_annotation", RANGE_PREFIX + name, *span) for name, *span in ranges]
    events.append(build_event("gpu_user_annotation", RANGE_PREFIX + "optimizer", 0, 200))
    kernels = [  # name, launch time, start, end
        ("ncclDevKernel_SendRecv", 2, 3, 40),
        ("gemm", 6, 40, 70),
        ("ncclDevKernel_AllGather", 7, 60, 85),
        ("triton_poi_fused", 8, 85, 100),
        ("multi_tensor_apply_kernel", 26, 100, 110),
    ]
    for index, (name, launch_time, start, end) in enumerate(kernels):
        category = "cuda_driver" if "triton" in name else "cuda_runtime"
        events += [
            build_event("kernel", name, start, end, correlation=index),
            build_event(category, "launch", launch_time, launch_time + 1, correlation=index),
        ]
    trace = Trace(events)
    breakdown = trace.compute_time_breakdown()
    assert {part: round(seconds * 1e6) for part, seconds in breakdown.items()} == {
        "compute": 45,
        "communication": 15,
        "bubble": 37,
        "optimizer": 10,
        "data": 20,
        "checkpoint": 40,
        "validation": 0,
        "other": 33,
    }
    assert trace.build_timeline() == [("F 1 0", 40, 100)]


@pytest.mark.parametrize(
    ("schedule", "idle_time"), [("gpipe", 9), ("1f1b", 9), ("interleaved", 9), ("zero-bubble", 3)]
)
def test_simulated_timeline_has_the_bubble_of_its_formula(schedule, idle_time):
    virtual_stages = 1 if schedule in ("gpipe", "1f1b") else 2
    parallel = {"ranks": 4, "pp": 4, "schedule": schedule, "virtual_stages": virtual_stages}
    train = {"global_batch": 8, "micro_batch": 1}
    timeline = diagrams.simulate_timeline(load_settings({"parallel": parallel}, {"train": train}))
    end_time = max(end for spans in timeline.values() for _, _, end in spans)
    assert end_time == 3 * 8 * virtual_stages + idle_time


def test_report_overlays_runs_with_their_predictions(get_run, tmp_path):
    path = shardwright.report(get_run("tracked"), get_run("1f1b"), out=tmp_path / "both.html")
    page = ParsedPage(path)
    for trace in page.charts["Loss"]:
        assert trace["y"] == read_losses(get_run(trace["name"]))
    throughput_names = [trace["name"] for trace in page.charts["Throughput, tokens/s"]]
    assert throughput_names[1::2] == ["predicted", "predicted"]
    assert len(page.get_row("step, predicted")) == len(page.get_row("useful time")) == 2
    assert "1f1b: the pipeline, profiled" in page.charts
    assert page.get_row("step") == ["5 of 5", "3 of 3"]


def test_useful_time_excludes_rolled_back_and_skipped_steps_and_time_between_jobs(tmp_path):
    def build_record(step, time, **fields):
        return {"step": step, "time": time, "step_seconds": 10, "loss": 1, **fields}

    logs = {
        "starts": [
            {"began": 0, "time": 5, "again": False},
            {"began": 40, "time": 45, "again": True},
            {"began": 1000, "time": 1005, "again": False},
        ],
        "metrics-after-1-0": [build_record(2, 25)],
    }
    metrics = [
        build_record(1, 15),
        build_record(2, 55),
        build_record(3, 1015, skipped="not finite", loss=None),
    ]
    breakdown = RunHistory(write_run(tmp_path, metrics, **logs), "").compute_time_breakdown()
    assert list(breakdown.values()) == [20, 10, 10, 30]


def test_downsampling_keeps_extremes_and_corrupt_lines_are_skipped(tmp_path):
    metrics = [{"step": step, "loss": 2 + np.sin(step)} for step in range(1, 20_002)]
    metrics[7776] |= {"loss": 99.0, "expert_load_max": [1.5, 3.0], "expert_load_min": [0.5, 0.25]}
    metrics[123]["loss"] = -1.0
    metrics[5]["loss"] = None
    path = write_run(tmp_path, metrics) / "metrics.jsonl"
    path.write_text(path.read_text().replace('{"step": 50,', "\0\0") + '{"step": 20002, "lo')
    page = ParsedPage(shardwright.report(tmp_path))
    trace = page.charts["Loss"][0]
    loss_by_step = dict(zip(trace["x"], trace["y"], strict=True))
    assert len(loss_by_step) < 2100
    assert (loss_by_step[7777], loss_by_step[124], max(loss_by_step)) == (99, -1, 20_001)
    expert_loads = [traces[0]["y"] for title, traces in page.charts.items() if "Expert" in title]
    assert expert_loads == [[3], [0.25]]


def test_report_accepts_runs_without_timestamps_or_steps(get_run, tmp_path):
    old_metrics = harness.read_metrics(get_run("1f1b"))
    for record in old_metrics:
        del record["time"]
    for name, metrics in {"old": old_metrics, "new": []}.items():
        shutil.copy(get_run("1f1b") / "settings.toml", write_run(tmp_path / name, metrics))
    path = shardwright.report(tmp_path / "old", tmp_path / "new", out=tmp_path / "a.html")
    page = ParsedPage(path)
    assert page.get_row("step") == ["3 of 3", "0 of 3"]
    assert page.get_row("useful time")[0].endswith("in steps")


def test_report_lists_damaged_files_and_draws_the_rest(tmp_path):
    logs = {"starts": [{"time": 1}], "events": [{"time": "noon"}, {"time": 1, "step": None}]}
    run_directory = write_run(tmp_path, [{"step": 1, "loss": 2, "time": 3}], **logs)
    (run_directory / "settings.toml").write_text("[train\n")
    (run_directory / "logs/profile.json").write_text("{}")
    page = ParsedPage(shardwright.report(run_directory))
    assert page.get_row("could not be read") == ["settings.toml, profile.json"]
    assert page.charts["Loss"][0]["y"] == [2]


def test_report_names_the_layout_of_an_outdated_profile(get_run, tmp_path):
    run_directory = shutil.copytree(get_run("1f1b"), tmp_path / "run")
    shutil.copy(get_run("tracked") / "settings.toml", run_directory)
    charts = ParsedPage(shardwright.report(run_directory)).charts
    assert any("the pipeline, profiled with dp 1" in title for title in charts)


def test_report_escapes_markup_and_does_not_import_torch(tmp_path):
    message = f"</script>{MARKUP}"
    event = {"time": 1, "kind": message, "step": 1, "message": message}
    run_directory = write_run(tmp_path / MARKUP, [{"step": 1, "loss": 1}], events=[event])
    code = "import sys, shardwright; shardwright.report(sys.argv[1]); exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", code, run_directory], check=True)
    page = ParsedPage(run_directory / "report.html")
    assert not {"a", "img"} & set(page.tags)
    assert page.get_row("1")[1:] == [message, message]
    trace_name = page.charts["Loss"][0]["name"]
    assert html.unescape(trace_name) == MARKUP
    assert "<" not in trace_name


def test_report_rejects_invalid_arguments(tmp_path, capsys):
    run_directory = str(write_run(tmp_path / "run", []))
    for arguments, message in [
        ([str(tmp_path)], "not a run directory"),
        ([run_directory, "--out", f"{run_directory}/metrics.jsonl"], "must end in .html"),
        ([run_directory, "--out", f"{run_directory}/no/page.html"], "cannot write"),
    ]:
        assert main(["report", *arguments]) == 2
        assert message in capsys.readouterr().err


def test_plan_page_has_a_bar_for_each_layout(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("run.toml").write_text('model.source = "1b"\ncluster.device = "h100"\nparallel.ranks = 2')
    assert main(["plan", "--json", "--html", "run.toml"]) == 0
    layouts = json.loads(capsys.readouterr().out)["layouts"]
    seconds, gib = (
        np.sum([trace["x"] for trace in traces], axis=0)
        for traces in ParsedPage("plan.html").charts.values()
    )
    assert seconds == pytest.approx([layout["step_seconds"] for layout in layouts])
    assert gib * 2**30 == pytest.approx([layout["peak_memory_bytes"] for layout in layouts])
