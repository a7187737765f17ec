"""The common style of all figures, legible on light and dark backgrounds."""

import math
from html import escape
from itertools import pairwise
from typing import Any

from fiftyone_dualmem.core.arrays import FloatArray

Figure = dict[str, Any]
"""A Plotly figure as plain data. The `ids` of a trace are the serialized `BoxQuery` of each bar or point."""

# Okabe and Ito's colorblind-safe palette.
COLORS = {"pos": "#009E73", "known": "#56B4E9", "neg": "#D55E00", "amb": "#9A9A9A"}
SERIES = ("#9A9A9A", "#0072B2", "#CC79A7", "#E69F00", "#56B4E9", "#009E73")
ACCENT = "#E69F00"
_GRID = "rgba(128,128,128,0.2)"


def escape_text(text: str) -> str:
    """Escape user text for a Plotly label, which interprets a subset of HTML and %{...} templates."""
    return escape(text, quote=False).replace("%{", "%&#123;").replace("$", "&#36;")


def make_axis(title: str = "", **settings: Any) -> dict[str, Any]:
    return {
        "title": {"text": title},
        "gridcolor": _GRID,
        "zerolinecolor": _GRID,
        "automargin": True,
        "showgrid": settings.get("type") != "category",
        **settings,
    }


def make_class_axis() -> dict[str, Any]:
    """Return a category axis that labels every bar. By default, Plotly skips labels when there are many."""
    return make_axis(type="category", tickmode="linear", dtick=1, tickfont={"size": 10})


def make_figure(
    title: str, traces: list[dict[str, Any]], x: dict[str, Any], y: dict[str, Any], **layout: Any
) -> Figure:
    title_position = {"x": 0.01, "y": 1, "yref": "container", "yanchor": "top", "pad": {"t": 10}}
    base = {
        "title": {"text": title, **title_position, "font": {"size": 15}},
        "xaxis": x,
        "yaxis": y,
        "height": 320,
        "margin": {"l": 10, "r": 15, "t": 70 if len(traces) > 1 else 45, "b": 10},
        "showlegend": len(traces) > 1,
        "legend": {"orientation": "h", "x": 0, "y": 1.02, "yanchor": "bottom", "traceorder": "normal"},
        "paper_bgcolor": "rgba(0,0,0,0)",
        "plot_bgcolor": "rgba(0,0,0,0)",
        "hovermode": "closest",
    }
    return {"data": traces, "layout": base | layout}


def make_marker_line(axis_name: str, value: float, label: str) -> dict[str, Any]:
    """Return the layout of a dashed line across the figure, at `value` on the "x" or "y" axis."""
    other_axis = "y" if axis_name == "x" else "x"
    line = {
        f"{axis_name}0": value,
        f"{axis_name}1": value,
        f"{other_axis}0": 0,
        f"{other_axis}1": 1,
        f"{other_axis}ref": "paper",
    }
    annotation = {
        axis_name: value,
        other_axis: 1,
        f"{other_axis}ref": "paper",
        "text": label,
        "showarrow": False,
        "yanchor": "bottom",
    }
    return {
        "shapes": [{"type": "line", "line": {"color": ACCENT, "dash": "dash", "width": 2}, **line}],
        "annotations": [
            {**annotation, "xanchor": "right" if axis_name == "y" else "center", "font": {"color": ACCENT}}
        ],
    }


def get_exclusive_bound(value: float) -> float:
    """Return the next float above `value`, as the start of a range that excludes it."""
    return math.nextafter(value, math.inf)


def make_unbounded_bins(edges: FloatArray) -> list[tuple[float | None, float | None]]:
    """Return (low, high) for each bin, with None for the outer bounds of the first and the last."""
    bounds = [None, *map(float, edges[1:-1]), None]
    return list(pairwise(bounds))
