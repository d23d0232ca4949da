"""Diagrams of a layout: the placement of its ranks on hosts, and the timeline of its pipeline."""

import collections
import math
from typing import Any

import numpy as np

from shardwright.layout.rules import V_SCHEDULES, compute_dp_degree, compute_micro_batch_shape
from shardwright.observe.page import COLORS, Chart, build_chart, escape_text
from shardwright.plan import schedule
from shardwright.settings.schema import Settings

# For each global rank, its actions as (label, start, end). A label is "KIND STAGE MICRO_BATCH".
Timeline = dict[int, list[tuple[str, float, float]]]

_ACTION_NAMES = {"F": "forward", "B": "backward", "W": "weight gradients"}
_ACTION_LETTERS = {
    schedule.FORWARD: "F",
    schedule.PAIRED_FORWARD: "F",
    schedule.BACKWARD: "B",
    schedule.INPUT_GRADIENT: "B",
    schedule.WEIGHT_GRADIENT: "W",
}
_MAX_LABELLED_HOSTS = 32
_MAX_DRAWN_FORWARDS = 2000


def draw_rank_grid(title: str, settings: Settings, hosts: list[str]) -> Chart:
    """Return a grid with a row for each of `hosts` and a cell for each rank."""
    parallel = settings.parallel
    ranks = np.arange(parallel.ranks)
    mesh_shape = compute_dp_degree(parallel), parallel.pp, parallel.cp, parallel.tp
    dp, pp, cp, tp = np.unravel_index(ranks, mesh_shape)
    ep = ((dp * parallel.cp + cp) * parallel.tp + tp) % parallel.ep
    coordinates = {"dp": dp, "pp": pp, "cp": cp, "tp": tp, "ep": ep}
    split_axes = [axis for axis, indices in coordinates.items() if indices.any()]
    labels = []
    for rank in range(parallel.ranks):
        position = " ".join(f"{axis}{coordinates[axis][rank]}" for axis in split_axes)
        labels.append(f"<b>rank {rank}</b><br>{position}")

    ranks_per_host = math.ceil(parallel.ranks / len(hosts))
    color_indices, color_meaning = (pp, "stage") if parallel.pp > 1 else (dp, "replica")
    heatmap = {
        "type": "heatmap",
        "x": (ranks % ranks_per_host).tolist(),
        "y": (ranks // ranks_per_host).tolist(),
        "z": color_indices.tolist(),
        "text": labels,
        "hoverinfo": "text",
        "colorscale": [[0, "#d6e6f4"], [1, "#fdbe85"]],
        "showscale": False,
        "xgap": 3,
    }
    y_axis = {"autorange": "reversed", "showgrid": False, "ticks": ""}
    if len(hosts) <= _MAX_LABELLED_HOSTS:
        heatmap |= {"ygap": 3, "texttemplate": "%{text}"}
        y_axis |= {"tickvals": list(range(len(hosts))), "ticktext": list(map(escape_text, hosts))}
    return build_chart(
        f"{title}: a row is a host, and a colour a {color_meaning}",
        [heatmap],
        wide=True,
        height=70 + 44 * min(len(hosts), _MAX_LABELLED_HOSTS),
        xaxis={"visible": False},
        yaxis=y_axis,
    )


def simulate_timeline(settings: Settings) -> Timeline:
    """Return the schedule's timeline if a forward and each half of a backward take 1 time unit."""
    parallel = settings.parallel
    stage_count = parallel.pp * parallel.virtual_stages
    micro_batch_count, _ = compute_micro_batch_shape(settings)
    if micro_batch_count * stage_count > _MAX_DRAWN_FORWARDS:
        micro_batch_count = schedule.limit_micro_batch_count("1f1b", parallel.pp, micro_batch_count)
    actions_by_rank = [
        schedule.list_actions(
            parallel.schedule, parallel.pp, parallel.virtual_stages, micro_batch_count, rank
        )
        for rank in range(parallel.pp)
    ]
    timeline: Timeline = {rank: [] for rank in range(parallel.pp)}
    # For each action letter and stage: the micro-batches that are ready, with their ready times.
    ready: dict[tuple[str, int], list[tuple[int, float]]] = collections.defaultdict(list)
    ready["F", 0] = [(micro_batch, 0) for micro_batch in range(micro_batch_count)]
    for _ in range(sum(map(len, actions_by_rank))):  # Each round schedules at least one action.
        for rank, spans in timeline.items():
            while len(spans) < len(actions_by_rank[rank]):
                kind, local_index = actions_by_rank[rank][len(spans)]
                if parallel.schedule in V_SCHEDULES and local_index == 1:
                    stage = stage_count - 1 - rank
                else:
                    stage = local_index * parallel.pp + rank
                letter = _ACTION_LETTERS[kind]
                if not ready[letter, stage]:
                    break
                micro_batch, ready_time = ready[letter, stage].pop(0)
                previous_end = spans[-1][2] if spans else 0
                start = max(ready_time, previous_end)
                end = start + (2 if kind == schedule.BACKWARD else 1)
                spans.append((f"{letter} {stage} {micro_batch}", start, end))
                if letter == "F":
                    successor = ("B", stage) if stage == stage_count - 1 else ("F", stage + 1)
                    ready[successor].append((micro_batch, end))
                elif letter == "B":
                    ready["B", stage - 1].append((micro_batch, end))
                if kind == schedule.INPUT_GRADIENT:
                    ready["W", stage].append((micro_batch, end))
    return {rank * parallel.tp * parallel.cp: spans for rank, spans in timeline.items()}


def draw_timeline(title: str, timeline: Timeline, unit: str, scale: float = 1) -> Chart:
    """Return a Gantt chart of `timeline`, whose times are multiplied by `scale` to give `unit`."""
    origin = min((start for spans in timeline.values() for _, start, _ in spans), default=0)
    # For each action letter, the arrays of a Plotly bar trace.
    bars: dict[str, dict[str, list[Any]]] = {
        letter: collections.defaultdict(list) for letter in _ACTION_NAMES
    }
    for rank, spans in timeline.items():
        for label, start, end in spans:
            letter, stage, micro_batch = label.split()
            if letter in bars:
                bars[letter]["y"].append(f"rank {rank}")
                bars[letter]["base"].append((start - origin) * scale)
                bars[letter]["x"].append((end - start) * scale)
                bars[letter]["text"].append(int(micro_batch))
                bars[letter]["hovertext"].append(f"stage {int(stage)}")
    traces = [
        {
            "type": "bar",
            "orientation": "h",
            "name": name,
            "textangle": 0,
            "textposition": "inside",
            "insidetextanchor": "middle",
            "marker": {"color": color, "line": {"color": "white", "width": 0.5}},
            **bars[letter],
        }
        for (letter, name), color in zip(_ACTION_NAMES.items(), COLORS, strict=False)
        if bars[letter]
    ]
    return build_chart(
        title,
        traces,
        wide=True,
        barmode="overlay",
        height=110 + 36 * len(timeline),
        xaxis={"title": {"text": unit}},
        yaxis={"autorange": "reversed"},
    )
