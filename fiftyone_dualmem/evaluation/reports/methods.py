"""The result of `compare_methods`."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from fiftyone_dualmem.core.arrays import BoolArray, FloatArray
from fiftyone_dualmem.core.boxes import Boxes
from fiftyone_dualmem.core.errors import format_count, format_fraction, format_percent
from fiftyone_dualmem.evaluation.metrics.baselines import MethodResult
from fiftyone_dualmem.evaluation.reports.figures.style import (
    ACCENT,
    SERIES,
    Figure,
    escape_text,
    get_exclusive_bound,
    make_axis,
    make_figure,
)
from fiftyone_dualmem.evaluation.reports.illustrated import FigureResult
from fiftyone_dualmem.evaluation.reports.selections import BoxQuery


@dataclass(frozen=True, eq=False, repr=False)
class MethodComparison(FigureResult):
    boxes: Boxes  # the novel and background test boxes
    scores: dict[str, FloatArray]
    results: dict[str, MethodResult]
    reference: str
    alpha: float
    suppressed: BoolArray  # by the run's filter, at its calibrated thresholds
    headers = ("Method", "Background removed", "Gain (95% interval)", "Small novel boxes lost", "AUROC")

    @property
    def summary(self) -> str:
        return f"{self.finding} {self.as_applied}"

    @property
    def finding(self) -> str:
        filter_name = next(iter(self.results))
        image_count = len(np.unique(self.boxes.image_index))
        return (
            f"With each threshold set to lose {format_percent(self.alpha)} of the novel boxes on "
            f"{format_count(image_count, 'held-out image')}, {filter_name} removes "
            f"{self._format_removed(filter_name)} of the background, and the paper's {self.reference} "
            f"{self._format_removed(self.reference)}. Gains are relative to the latter."
        )

    @property
    def as_applied(self) -> str:
        """The filter's metrics at its calibrated thresholds, and why they differ from the comparison's."""
        is_novel = self.boxes.attrs["tag"] == "pos"
        return (
            f"As applied, the filter removes {_format_true_fraction(self.suppressed[~is_novel])} of this background "
            f"and loses {_format_true_fraction(self.suppressed[is_novel], 1)} of these novel boxes. "
            "The values differ because the comparison sets each threshold in hindsight, from these images' labels. "
            "The filter's thresholds were calibrated on other images, with a safety margin for the recall guarantee."
        )

    def _format_removed(self, method: str) -> str:
        background = self.scores[method][self.boxes.attrs["tag"] == "neg"]
        return _format_true_fraction(background > self.results[method].threshold)

    def rows(self) -> list[tuple[Any, ...]]:
        return [(name, *format_cells(result, name == self.reference)) for name, result in self.results.items()]

    def to_dict(self) -> dict[str, Any]:
        def encode_result(result: MethodResult) -> dict[str, Any]:
            return {
                "cut": result.threshold,
                "removed": result.removed,
                "gain": result.gain,
                "lost_by_size": [None if np.isnan(lost) else lost for lost in result.lost_by_size],
                "auroc": result.auroc,
            }

        methods = {name: encode_result(result) for name, result in self.results.items()}
        return {"reference": self.reference, "methods": methods}

    def figures(self) -> dict[str, Figure]:
        names = sorted(self.results, key=lambda name: self.results[name].removed)
        bars = {
            "type": "bar",
            "orientation": "h",
            "y": list(map(escape_text, names)),
            "x": [self.results[name].removed for name in names],
            "ids": [
                str(BoxQuery("pos", score=(get_exclusive_bound(self.results[name].threshold), None), method=name))
                for name in names
            ],
            "texttemplate": "%{x:.0%}",
            "marker": {"color": [ACCENT if name == next(iter(self.results)) else SERIES[1] for name in names]},
            "hovertemplate": "%{x:.1%}. Click for the novel boxes that it loses<extra></extra>",
        }
        title = f"Background removed at a loss of {format_percent(self.alpha)}"
        x = make_axis(tickformat=".0%", range=[0, 1])
        return {"methods": make_figure(title, [bars], x, make_axis(type="category"), height=100 + 26 * len(names))}


def _format_true_fraction(mask: BoolArray, digits: int = 0) -> str:
    return format_fraction(int(mask.sum()), len(mask), digits)


def format_cells(result: MethodResult, is_reference: bool) -> tuple[str, ...]:
    gain = "-" if is_reference else f"{100 * result.gain[0]:+.0f} to {100 * result.gain[1]:+.0f} points"
    small = "-" if np.isnan(result.lost_by_size[0]) else f"{result.lost_by_size[0]:.0%}"
    return f"{result.removed:.1%}", gain, small, f"{result.auroc:.3f}"
