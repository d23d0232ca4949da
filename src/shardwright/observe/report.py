"""The contents of the HTML reports on runs and on a plan."""

import collections
import math
import time
from datetime import timedelta
from typing import Any

import numpy as np

from shardwright.observe import diagrams
from shardwright.observe.history import OVERHEAD_LABEL, RunHistory
from shardwright.observe.page import (
    COLORS,
    Chart,
    PageItem,
    Table,
    build_chart,
    downsample_curve,
    draw_stacked_bars,
    escape_text,
)
from shardwright.observe.trace_analysis import STEP_PARTS
from shardwright.plan.machines import GIB
from shardwright.plan.report import Plan, format_layout, format_memory

_CURVE_TITLES = {
    "loss": "Loss",
    "valid_loss": "Validation loss",
    "grad_norm": "Gradient norm",
    "lr": "Learning rate",
    "tokens_per_second": "Throughput, tokens/s",
    "peak_memory_bytes": "Peak memory of a rank, GiB",
    "noise_scale": "Gradient noise scale, tokens",
    "expert_load_max": "Expert load: maximum over mean",
    "expert_load_min": "Expert load: minimum over mean",
    "balance_loss": "Balance loss",
    "dropped_share": "Fraction of expert assignments that were dropped",
}
# Maps the planner's parts of a step to those of a profile. Any other part counts as compute.
_PROFILE_PARTS = dict.fromkeys(("dp", "tp", "cp", "pp", "ep", "jitter"), "communication")
_PROFILE_PARTS |= {"bubble": "bubble", "optimizer": "optimizer"}
_MAX_LISTED_EVENTS = 200
_MAX_LISTED_RANKS = 16
_MAX_MARKED_POINTS = 20  # A longer curve has no markers.
_MAX_OPAQUE_POINTS = 500  # Longer curves form bands, which would hide each other if opaque.


def build_run_sections(runs: list[RunHistory]) -> dict[str, list[PageItem]]:
    """Return the sections of a page that compares `runs`."""
    breakdowns = [(run.name, run.compute_time_breakdown()) for run in runs]
    summaries = [
        _summarize_run(run, breakdown) for run, (_, breakdown) in zip(runs, breakdowns, strict=True)
    ]
    settings = [run.settings.in_force() if run.settings.given() else {} for run in runs]
    event_tables: list[PageItem] = []
    for run in runs:
        if rows := _list_events(run):
            event_tables.append([["step", "time", "event", run.name], *rows])
    return {
        "Summary": [_build_comparison_table(runs, summaries)],
        "Curves": [_draw_curves(runs, metric) for metric in _CURVE_TITLES],
        "Time": [
            draw_stacked_bars("The whole run", breakdowns, "seconds"),
            *map(_draw_step_breakdown, runs),
        ],
        "Layout": [chart for run in runs for chart in _draw_layout(run)],
        "Events": event_tables,
        "Settings": [_build_comparison_table(runs, settings)],
    }


def _build_comparison_table(runs: list[RunHistory], columns: list[dict[str, Any]]) -> Table | None:
    """Return a table with one of `columns` for each run, without the rows that are empty."""
    rows = []
    for label in dict.fromkeys(label for column in columns for label in column):
        cells = [column.get(label, "") for column in columns]
        if any(cell != "" for cell in cells):
            rows.append([label, *cells])
    return [["", *(run.name for run in runs)], *rows] if rows else None


def _summarize_run(run: RunHistory, time_breakdown: dict[str, float]) -> dict[str, Any]:
    """Return the run's column of the summary table."""
    summary = _describe_job(run)
    summary["could not be read"] = ", ".join(run.unreadable_files)
    statistics = {
        "tokens": (_get_last_value(run, "tokens"), "{:,.0f}".format),
        "loss": (_get_last_value(run, "loss"), "{:.4f}".format),
        "validation loss": (_get_last_value(run, "valid_loss"), "{:.4f}".format),
        "tokens/s": (_compute_recent_median(run, "tokens_per_second"), "{:,.0f}".format),
        "MFU": (_compute_recent_median(run, "mfu") or np.nan, "{:.1%}".format),
        "step, measured": (_compute_recent_median(run, "step_seconds"), "{:.3g} s".format),
        "step, predicted": (_get_prediction(run, "step_seconds"), "{:.3g} s".format),
        "memory, measured": (_get_last_value(run, "peak_memory_bytes"), format_memory),
        "memory, predicted": (_get_prediction(run, "peak_memory_bytes"), format_memory),
    }
    for label, (value, format_value) in statistics.items():
        summary[label] = format_value(value) if np.isfinite(value) else ""
    event_counts = collections.Counter(event.get("kind") for event in run.events)
    summary["restarts"] = str(event_counts["restart"])
    summary["rollbacks"] = str(event_counts["rollback"])
    summary["skipped steps"] = f"{run.is_skipped.sum():,}"
    if total_seconds := sum(time_breakdown.values()):
        useful_fraction = time_breakdown["useful steps"] / total_seconds
        duration = timedelta(seconds=round(total_seconds))
        scope = "all" if OVERHEAD_LABEL in time_breakdown else "steps"
        summary["useful time"] = f"{useful_fraction:.1%} of {duration} in {scope}"
    return summary


def _describe_job(run: RunHistory) -> dict[str, str]:
    settings, parallel = run.settings, run.settings.parallel
    progress = f"{run.steps.max(initial=0):,.0f}"
    if settings.train.steps > 0:
        progress += f" of {settings.train.steps:,}"
    if not parallel.ranks:  # The settings are missing or unresolved.
        return {"step": progress}
    layout = _format_run_layout(run)
    if parallel.sync != "step":
        layout += f", sync {parallel.sync}"
    device = run.last_start.get("device") or settings.cluster.device
    return {
        "model": settings.model.source,
        "step": progress,
        "ranks": f"{parallel.ranks} x {device}",
        "layout": layout,
    }


def _get_last_value(run: RunHistory, metric: str) -> float:
    values = run[metric]
    finite_values = values[np.isfinite(values)]
    return finite_values[-1] if len(finite_values) else np.nan


def _compute_recent_median(run: RunHistory, metric: str) -> float:
    values = run.get_recent_values(metric)
    return float(np.median(values)) if len(values) else np.nan


def _get_prediction(run: RunHistory, metric: str) -> float:
    """Return the planner's prediction of `metric` at the last start, or NaN."""
    prediction = run.last_start.get("predicted")
    if not prediction:
        return np.nan
    step_seconds = sum(prediction["seconds"].values())
    step_tokens = run.settings.train.global_batch * run.settings.data.seq_len
    derived = {"step_seconds": step_seconds, "tokens_per_second": step_tokens / step_seconds}
    return (prediction | derived).get(metric, np.nan)


def _draw_curves(runs: list[RunHistory], metric: str) -> Chart:
    """Return a chart of `metric` in each run, with its prediction and, for the loss, the events."""
    unit = GIB if metric == "peak_memory_bytes" else 1
    traces: list[dict[str, Any]] = []
    for index, run in enumerate(runs):
        points = downsample_curve(run.steps, run[metric] / unit)
        point_count = len(points["x"])
        if point_count == 0:
            continue
        color = COLORS[index % len(COLORS)]
        style: dict[str, Any] = {
            "name": escape_text(run.name),
            "legendgroup": f"run {index}",
            "line": {"color": color},
        }
        if len(runs) > 1 and point_count > _MAX_OPAQUE_POINTS:
            style["opacity"] = 0.6
        mode = "lines" if point_count > _MAX_MARKED_POINTS else "lines+markers"
        traces.append(style | points | {"mode": mode})

        prediction = _get_prediction(run, metric) / unit
        if np.isfinite(prediction):
            prediction_line = {
                "name": "predicted",
                "x": [run.last_start.get("step", 0), points["x"][-1]],
                "y": [prediction, prediction],
                "mode": "lines",
                "line": {"color": color, "dash": "dot"},
                "showlegend": index == 0,
            }
            traces.append(style | prediction_line)
        if metric == "loss" and (events := _list_events(run)):
            traces.append(style | _build_event_markers(events, points, color))
    y_axis = {
        "exponentformat": "e" if metric == "lr" else "SI",
        "rangemode": "normal" if metric.endswith("loss") else "tozero",
    }
    x_axis = {"title": {"text": "step"}}
    return build_chart(_CURVE_TITLES[metric], traces, showlegend=True, xaxis=x_axis, yaxis=y_axis)


def _build_event_markers(
    events: Table, points: dict[str, list[float]], color: str
) -> dict[str, Any]:
    """Return a trace with a marker for each of `events`, on the curve through `points`."""
    steps = [step for step, _, _, _ in events]
    outline = {"width": 2, "color": "#000"}
    return {
        "x": steps,
        "y": np.interp(steps, points["x"], points["y"]).tolist(),
        "text": [escape_text(kind) for _, _, kind, _ in events],
        "showlegend": False,
        "mode": "markers",
        "marker": {"color": color, "symbol": "x", "size": 11, "line": outline},
    }


def _format_run_layout(run: RunHistory) -> str:
    return format_layout(run.settings.fill({"parallel.shard": max(1, run.settings.parallel.ranks)}))


def _describe_profile(run: RunHistory) -> str:
    """Return "profiled", with the profile's layout if the run has changed layout since."""
    layout = run.profile.get("layout")
    return f"profiled with {layout}" if layout and layout != _format_run_layout(run) else "profiled"


def _draw_step_breakdown(run: RunHistory) -> Chart:
    """Return a chart of a step's parts: as predicted, as profiled, and for a sample of ranks."""
    rows: list[tuple[str, dict[str, Any]]] = []
    if prediction := run.last_start.get("predicted"):
        predicted_seconds = dict.fromkeys(STEP_PARTS, 0.0)
        for part, seconds in prediction["seconds"].items():
            predicted_seconds[_PROFILE_PARTS.get(part, "compute")] += seconds
        rows.append(("predicted", predicted_seconds))
    if profile := run.profile:
        profiled = [(f"steps {profile['steps']}, {_describe_profile(run)}", profile["seconds"])]
        rank_count = len(profile["ranks"])
        for rank in range(0, rank_count, math.ceil(rank_count / _MAX_LISTED_RANKS)):
            profiled.append((f"rank {rank}", profile["ranks"][rank]["seconds"]))
        # Validation is not part of a step.
        rows += [(label, parts | {"validation": 0}) for label, parts in profiled]
    return draw_stacked_bars(f"{run.name}: a step", rows, "seconds")


def _draw_layout(run: RunHistory) -> list[Chart]:
    settings, parallel = run.settings, run.settings.parallel
    if not parallel.ranks:
        return []
    hosts = run.last_start.get("hosts") or ["hosts not recorded"]
    charts = [diagrams.draw_rank_grid(run.name, settings, hosts)]
    if parallel.pp > 1 and settings.train.micro_batch:
        title = f"{run.name}: the {parallel.schedule} schedule, with stages of equal cost"
        simulated = diagrams.simulate_timeline(settings)
        charts.append(diagrams.draw_timeline(title, simulated, "forwards of one stage"))
    profiled = {
        rank: rank_profile["timeline"]
        for rank, rank_profile in enumerate(run.profile.get("ranks", []))
        if rank_profile["timeline"]
    }
    title = f"{run.name}: the pipeline, {_describe_profile(run)}"
    charts.append(diagrams.draw_timeline(title, profiled, "ms", scale=1e-3))
    return charts


def _list_events(run: RunHistory) -> Table:
    """Return `[step, time, kind, message]` for the latest events and skipped steps, by step."""
    rows: Table = []
    for event in run.events[-_MAX_LISTED_EVENTS:]:
        timestamp = time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(event["time"]))
        rows.append([event.get("step", 0), timestamp, event.get("kind"), event.get("message")])
    for index in np.flatnonzero(run.is_skipped)[-_MAX_LISTED_EVENTS:].tolist():
        reason = run.table["skipped"][index].as_py()
        rows.append([int(run.steps[index]), "", "skipped", reason])
    return sorted(rows, key=lambda row: row[0])


def build_plan_sections(plan: Plan) -> dict[str, list[PageItem]]:
    """Return the sections of a page that compares the layouts of `plan`."""
    table = [["layout", "step", "MFU", "memory", "settings"]]
    time_rows, memory_rows = [], []
    for layout in plan.layouts:
        name = layout.name
        step_time = f"{layout.step_seconds:.4g} s"
        peak_memory = format_memory(layout.peak_memory_bytes)
        table.append([name, step_time, f"{layout.mfu:.1%}", peak_memory, layout.flags])
        time_rows.append((name, layout.seconds))
        device_gib = {
            part: byte_count / GIB
            for part, byte_count in layout.memory_bytes.items()
            if part != "host"
        }
        memory_rows.append((name, device_gib))
    title = "Predicted peak memory of a rank, and the usable capacity"
    memory_chart = draw_stacked_bars(title, memory_rows, "GiB")
    capacity_gib = plan.room_bytes / GIB
    position = {"x0": capacity_gib, "x1": capacity_gib, "yref": "paper", "y0": 0, "y1": 1}
    memory_chart["layout"]["shapes"] = [{"type": "line", "line": {"dash": "dash"}, **position}]
    return {
        "Summary": [plan.summary, plan.why, plan.layouts[0].run],
        "Time": [draw_stacked_bars("Predicted step time", time_rows, "seconds")],
        "Memory": [memory_chart],
        "Layouts, best first": [table],
    }
