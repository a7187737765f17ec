"""Figures of the unknown boxes by ground-truth tag."""

from collections import Counter
from dataclasses import replace
from typing import Any

import numpy as np

from fiftyone_dualmem.core.arrays import IntArray
from fiftyone_dualmem.core.boxes import Boxes
from fiftyone_dualmem.core.matching import TAGS
from fiftyone_dualmem.evaluation.reports.figures.style import (
    COLORS,
    Figure,
    escape_text,
    make_axis,
    make_class_axis,
    make_figure,
    make_unbounded_bins,
)
from fiftyone_dualmem.evaluation.reports.selections import BoxQuery

SIZE_LABELS = {"small": "small (under 32² px)", "medium": "medium", "large": "large (96² px and over)"}
_MAX_CLASSES = 30


def plot_stream(boxes: Boxes) -> dict[str, Figure]:
    if not len(boxes):
        return {}
    sizes = {description: BoxQuery(size=name) for name, description in SIZE_LABELS.items()}
    figures = {
        "tags": _plot_tag_counts(boxes),
        "tags_by_confidence": _plot_by_confidence(boxes),
        "tags_by_size": _plot_stacked_bars("By box size", make_axis(type="category"), boxes, boxes.size_class, sizes),
        "tags_by_class": _plot_by_class(boxes),
    }
    return {name: figure for name, figure in figures.items() if figure}


def _plot_tag_counts(boxes: Boxes) -> Figure:
    counts = [int((boxes.attrs["tag"] == tag).sum()) for tag in TAGS]
    bars = {
        "type": "bar",
        "x": [f"{description}<br>({tag})" for tag, description in TAGS.items()],
        "y": counts,
        "ids": [str(BoxQuery(tag=tag)) for tag in TAGS],
        "text": [f"{count:,} ({count / len(boxes):.0%})" for count in counts],
        "textposition": "outside",
        "cliponaxis": False,
        "marker": {"color": [COLORS[tag] for tag in TAGS]},
        "hovertemplate": "%{y:,} boxes<extra></extra>",
    }
    return make_figure("Unknown boxes by ground-truth tag", [bars], make_axis(type="category"), make_axis("boxes"))


def _plot_by_confidence(boxes: Boxes) -> Figure | None:
    boxes = boxes[~np.isnan(boxes.confidence)]
    edges = np.unique(np.quantile(boxes.confidence, np.linspace(0, 1, 11))) if len(boxes) else np.empty(0)
    if len(edges) < 3:
        return None
    digits = next(
        precision for precision in range(2, 18) if len({f"{edge:.{precision}g}" for edge in edges}) == len(edges)
    )
    bins = {
        f"≥ {edge:.{digits}g}": BoxQuery(confidence=span)
        for edge, span in zip(edges, make_unbounded_bins(edges), strict=False)
    }
    bin_index = np.searchsorted(edges[1:-1], boxes.confidence, side="right")
    x = make_axis("confidence, in deciles", type="category")
    return _plot_stacked_bars("By the detector's confidence", x, boxes, bin_index, bins)


def _plot_by_class(boxes: Boxes) -> Figure | None:
    boxes = boxes[boxes.attrs["match"] >= 0]
    counts = Counter(boxes.attrs["match_label"])
    class_bins = {name: bin_index for bin_index, (name, _) in enumerate(counts.most_common(_MAX_CLASSES))}
    if not class_bins:
        return None
    title = "By the class of the matched object"
    if len(counts) > len(class_bins):
        title += f" (top {len(class_bins)} of {len(counts)})"
    bin_index = np.array([class_bins.get(name, -1) for name in boxes.attrs["match_label"]])
    return _plot_stacked_bars(
        title, make_class_axis(), boxes, bin_index, {escape_text(name): BoxQuery(label=name) for name in class_bins}
    )


def _plot_stacked_bars(
    title: str, x: dict[str, Any], boxes: Boxes, bin_index: IntArray, bins: dict[str, BoxQuery]
) -> Figure:
    traces = []
    for tag, description in TAGS.items():
        box_mask = (boxes.attrs["tag"] == tag) & (bin_index >= 0)
        if not box_mask.any():
            continue
        bars = {
            "type": "bar",
            "name": description,
            "x": list(bins),
            "y": np.bincount(bin_index[box_mask], minlength=len(bins)).tolist(),
            "ids": [str(replace(query, tag=tag)) for query in bins.values()],
            "marker": {"color": COLORS[tag]},
            "hovertemplate": f"%{{x}}, {description}: %{{y:,}} boxes<extra></extra>",
        }
        traces.append(bars)
    return make_figure(title, traces, x, make_axis("boxes"), barmode="stack")
