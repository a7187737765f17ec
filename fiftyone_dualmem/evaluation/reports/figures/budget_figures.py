"""Figures of the trade-off between lost novel boxes and removed background."""

from dataclasses import replace
from typing import Any

import numpy as np

from fiftyone_dualmem.core.boxes import Boxes
from fiftyone_dualmem.core.errors import format_percent
from fiftyone_dualmem.evaluation.metrics.stream import Estimate
from fiftyone_dualmem.evaluation.reports.figures.stream_figures import SIZE_LABELS
from fiftyone_dualmem.evaluation.reports.figures.style import (
    ACCENT,
    COLORS,
    SERIES,
    Figure,
    escape_text,
    get_exclusive_bound,
    make_axis,
    make_class_axis,
    make_figure,
    make_marker_line,
)
from fiftyone_dualmem.evaluation.reports.selections import BoxQuery
from fiftyone_dualmem.filtering.model import Filter

_MAX_CLASSES = 25
_SCORE_BIN_COUNT = 40
_SUPPRESSED_RANGE = (get_exclusive_bound(0), None)


def plot_trade_off(sweep: list[dict[str, Any]], alpha: float) -> Figure:
    selected_mask = [point["alpha"] == alpha for point in sweep]
    curve = {
        "type": "scatter",
        "mode": "lines+markers+text",
        "x": [point["nmh"] for point in sweep],
        "y": [point["fupi"] for point in sweep],
        "ids": [str(BoxQuery(score=_SUPPRESSED_RANGE, alpha=point["alpha"], held_out=True)) for point in sweep],
        "customdata": [format_percent(point["alpha"]) for point in sweep],
        "text": [f"budget {format_percent(alpha)}" if is_selected else "" for is_selected in selected_mask],
        "textposition": "top right",
        "cliponaxis": False,
        "line": {"color": SERIES[1]},
        "marker": {
            "size": [15 if is_selected else 8 for is_selected in selected_mask],
            "color": [ACCENT if is_selected else SERIES[1] for is_selected in selected_mask],
        },
        "hovertemplate": "budget %{customdata}: %{x:.1%} lost, %{y:.2f} background boxes per image<extra></extra>",
    }
    x = make_axis("novel boxes lost (NMH)", tickformat=".0%", rangemode="tozero")
    return make_figure("Trade-off by budget", [curve], x, make_axis("background per image (FUPI)", rangemode="tozero"))


def plot_loss_by(group_by: str, lost: dict[str, Estimate], fitted_filter: Filter) -> Figure:
    names = list(lost)
    title = f"Novel boxes lost, by {group_by}"
    if group_by == "class":
        names = sorted(names, key=lambda name: (-lost[name].count, -lost[name].total))[:_MAX_CLASSES]
        if len(names) < len(lost):
            title += f" (the {len(names)} of {len(lost)} with the most losses)"
    estimates = [lost[name] for name in names]
    query = BoxQuery("pos", score=_SUPPRESSED_RANGE, alpha=fitted_filter.alpha, held_out=True)
    queries = [replace(query, label=name) if group_by == "class" else replace(query, size=name) for name in names]
    bars = {
        "type": "bar",
        "x": [escape_text(name) if group_by == "class" else SIZE_LABELS[name] for name in names],
        "y": [estimate.value for estimate in estimates],
        "ids": list(map(str, queries)),
        "customdata": [f"{estimate.count:,} of {estimate.total:,}" for estimate in estimates],
        "error_y": {
            "array": [estimate.high - estimate.value for estimate in estimates],
            "arrayminus": [estimate.value - estimate.low for estimate in estimates],
            "color": SERIES[0],
            "thickness": 1,
            "width": 3,
        },
        "marker": {"color": SERIES[1]},
        "hovertemplate": "%{x}: %{customdata} boxes lost<extra></extra>",
    }
    y = make_axis("lost, with 95% interval", tickformat=".0%", rangemode="tozero")
    x = make_class_axis() if group_by == "class" else make_axis(type="category")
    return make_figure(title, [bars], x, y, **make_marker_line("y", fitted_filter.alpha, "budget"))


def plot_scores(boxes: Boxes, fitted_filter: Filter) -> Figure:
    """Plot histograms of score minus threshold for background, kept and lost novel boxes, with a bin edge at 0."""
    boxes = boxes[np.isfinite(fitted_filter.compute_margins(boxes, boxes.attrs["score"]))]
    margins = fitted_filter.compute_margins(boxes, boxes.attrs["score"])
    tag = boxes.attrs["tag"]
    width = float(np.ptp(np.append(margins, 0))) / _SCORE_BIN_COUNT or 1.0
    bin_index = np.ceil(margins / width).astype(int)
    groups = (
        ("background", "neg", tag == "neg", COLORS["neg"], 0.35),
        ("novel, kept", "pos", (tag == "pos") & (bin_index <= 0), COLORS["pos"], 0.85),
        ("novel, lost", "pos", (tag == "pos") & (bin_index > 0), SERIES[1], 0.85),
    )
    traces = []
    for name, group_tag, box_mask, color, opacity in groups:
        bins, counts = np.unique(bin_index[box_mask], return_counts=True)
        spans = [
            (get_exclusive_bound((index - 1) * width), get_exclusive_bound(index * width)) for index in bins.tolist()
        ]
        traces.append(
            {
                "type": "bar",
                "name": name,
                "x": ((bins - 0.5) * width).tolist(),
                "y": counts.tolist(),
                "width": width,
                "ids": [
                    str(BoxQuery(group_tag, score=span, alpha=fitted_filter.alpha, held_out=True)) for span in spans
                ],
                "marker": {"color": color, "opacity": opacity},
                "hovertemplate": f"{name}: %{{y:,}} boxes<extra></extra>",
            }
        )
    x = make_axis("score minus the threshold for the box's size")
    line = make_marker_line("x", 0, "threshold")
    line["annotations"][0] |= {"yanchor": "top", "xanchor": "left"}
    return make_figure("Scores of lost and kept novel boxes", traces, x, make_axis("boxes"), barmode="overlay", **line)
