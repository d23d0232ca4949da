"""A self-contained HTML page of text, tables and Plotly charts, which needs no network."""

import html
import math
from pathlib import Path
from typing import Any

import jinja2
import numpy as np
from plotly.colors import qualitative
from plotly.offline import get_plotlyjs

Chart = dict[str, Any]
Table = list[list[Any]]  # The first row is the header.
PageItem = str | Chart | Table | None
COLORS = qualitative.D3 + qualitative.Set2[2:]
_BUCKET_COUNT = 1000  # of a downsampled curve


def render_page(title: str, sections: dict[str, list[PageItem]]) -> bytes:
    """Return the page, with `sections` keyed by heading. Empty items and sections are omitted."""
    source = Path(__file__).with_suffix(".html").read_text(encoding="utf-8")
    template = jinja2.Template(source, autoescape=True, trim_blocks=True)
    page = template.render(title=title, sections=sections, plotly=get_plotlyjs())
    return page.encode(errors="replace")


def escape_text(text: object) -> str:
    """Escape `text` for a chart, where Plotly interprets some HTML tags, including links."""
    return html.escape(str(text), quote=False)


def build_chart(
    title: str, traces: list[dict[str, Any]], wide: bool = False, **layout: Any
) -> Chart:
    """Return a chart of Plotly `traces` and `layout`, or an empty one if there are no traces."""
    if not traces:
        return {}
    return {"title": title, "data": traces, "layout": layout | {"colorway": COLORS}, "wide": wide}


def downsample_curve(x: np.ndarray, y: np.ndarray) -> dict[str, list[float]]:
    """Return the finite points. A long curve keeps its ends and the extremes of each bucket."""
    is_finite = np.isfinite(y)
    x, y = x[is_finite], y[is_finite]
    if len(y) > 2 * _BUCKET_COUNT:
        bucket_size = math.ceil(len(y) / _BUCKET_COUNT)
        buckets = np.pad(y, (0, -len(y) % bucket_size), "edge").reshape(-1, bucket_size)
        offsets = np.arange(0, len(y), bucket_size)
        minima, maxima = offsets + buckets.argmin(1), offsets + buckets.argmax(1)
        indices = np.unique([0, len(y) - 1, *minima, *maxima])
        x, y = x[indices], y[indices]
    return {"x": x.tolist(), "y": y.tolist()}


def draw_stacked_bars(title: str, rows: list[tuple[str, dict[str, Any]]], unit: str) -> Chart:
    """Return a chart with one horizontal bar for each `(label, values by part)` of `rows`."""
    row_indices = list(range(len(rows)))
    parts = dict.fromkeys(part for _, values in rows for part in values)
    traces = [
        {
            "type": "bar",
            "orientation": "h",
            "name": part,
            "x": [values.get(part, 0) for _, values in rows],
            "y": row_indices,
            "hoverinfo": "x+name",
        }
        for part in parts
    ]
    labels = [escape_text(label) for label, _ in rows]
    return build_chart(
        title,
        traces,
        wide=True,
        barmode="stack",
        height=110 + 28 * len(rows),
        xaxis={"title": {"text": unit}},
        yaxis={"tickvals": row_indices, "ticktext": labels, "autorange": "reversed"},
    )
