"""The result of `evaluate_filter` and `run`."""

import json
import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from fiftyone_dualmem.core.arrays import BoolArray
from fiftyone_dualmem.core.boxes import Boxes
from fiftyone_dualmem.core.errors import InsufficientDataError, format_count, format_fraction, format_percent
from fiftyone_dualmem.core.matching import TAGS
from fiftyone_dualmem.core.prefilter import Prefilter
from fiftyone_dualmem.evaluation.metrics.objects import ObjectMetrics, measure_objects
from fiftyone_dualmem.evaluation.metrics.stream import METRICS, Estimate, EvaluationSet
from fiftyone_dualmem.evaluation.reports import thumbnails
from fiftyone_dualmem.evaluation.reports.diagnosis import Diagnosis
from fiftyone_dualmem.evaluation.reports.figures import budget_figures, probe_figures, stream_figures
from fiftyone_dualmem.evaluation.reports.figures.style import Figure
from fiftyone_dualmem.evaluation.reports.illustrated import FigureResult
from fiftyone_dualmem.evaluation.reports.methods import MethodComparison
from fiftyone_dualmem.evaluation.reports.open_world import OpenWorldResult
from fiftyone_dualmem.evaluation.reports.templates import render
from fiftyone_dualmem.filtering.model import Filter
from fiftyone_dualmem.filtering.results import ApplyResult, Decomposition
from fiftyone_dualmem.io import files

FORMAT_VERSION = 2
SWEPT_ALPHAS = (0.01, 0.02, 0.03, 0.05, 0.075, 0.1, 0.125, 0.15, 0.2, 0.25, 0.3, 0.4, 0.5)
SLIDER_ALPHAS = tuple(step / 200 for step in range(1, 101))  # 0.5% to 50%
BUDGET_FIGURES = {"trade_off": "Trade-off", "lost_by_size": "By size", "lost_by_class": "By class", "scores": "Scores"}


@dataclass(frozen=True)
class MetricRow:
    """One of `METRICS` before and after the filter, with its formatting."""

    name: str
    raw: Estimate | None
    filtered: Estimate | None

    @property
    def label(self) -> str:
        return METRICS[self.name]

    def format_value(self, value: float) -> str:
        return f"{value:.2f}" if self.name == "fupi" else f"{value:.1%}"

    def format_interval(self, estimate: Estimate) -> str:
        return f"{self.format_value(estimate.low)} to {self.format_value(estimate.high)}"

    def format_counts(self, estimate: Estimate) -> str:
        if self.name == "fupi":
            return f"{estimate.count:,} on {format_count(estimate.total, 'image')}"
        return f"{estimate.count:,} of {estimate.total:,}"

    def format_cell(self, estimate: Estimate | None) -> str:
        return (
            f"{self.format_value(estimate.value)} ({self.format_interval(estimate)}), {self.format_counts(estimate)}"
            if estimate
            else "-"
        )


@dataclass(eq=False, repr=False)
class Report(FigureResult):
    """`tags` counts all the labeled images; `raw` and `filtered` are computed on the evaluation images.

    `raw` covers all unknown boxes. `filtered` covers those that pass both the pre-filter and the filter.
    """

    decomposition: Decomposition
    evaluation_set: EvaluationSet  # its boxes have the attributes `score` and `cut`
    filter: Filter | None
    scored: Boxes  # the full stream with the same two attributes, labeled or not
    prefilter: Prefilter
    applied: ApplyResult | None = None
    diagnosis: Diagnosis | None = None
    open_world: OpenWorldResult | None = None
    methods: MethodComparison | None = None
    notes: list[str] = field(default_factory=list)
    headers = ("Metric (95% interval)", "Raw", "Filtered")

    @property
    def tags(self) -> dict[str, int]:
        return self.decomposition.counts

    @property
    def images(self) -> int:
        """The number of evaluation images."""
        return int(self.evaluation_set.images.sum())

    @property
    def raw(self) -> dict[str, float | None]:
        return _get_values(self._raw)

    @property
    def _raw(self) -> dict[str, Estimate | None]:
        return self.evaluation_set.compute_metrics(np.zeros(len(self.evaluation_set.boxes), dtype=bool))

    @property
    def _filtered(self) -> dict[str, Estimate | None]:
        return (
            self.compute_metrics(self.filter) if self.filter or self.prefilter.description else dict.fromkeys(METRICS)
        )

    @property
    def by_cut(self) -> dict[str, float | None] | None:
        """The metrics of the pre-filter (`top_k`, `min_confidence`) alone, or None if there is none."""
        return _get_values(self.compute_metrics(None)) if self.prefilter.description else None

    @property
    def filtered(self) -> dict[str, float | None]:
        return _get_values(self._filtered)

    def get_suppressed_mask(self, fitted_filter: Filter | None) -> BoolArray:
        return _get_suppressed_mask(self.evaluation_set.boxes, fitted_filter)

    def compute_metrics(self, fitted_filter: Filter | None) -> dict[str, Estimate | None]:
        """Return the metrics of the boxes that pass the pre-filter and `fitted_filter`."""
        return self.evaluation_set.compute_metrics(self.get_suppressed_mask(fitted_filter))

    @property
    def objects(self) -> dict[str, ObjectMetrics]:
        """Object-level metrics of the `objects` and `kept` selections. Empty without a filter or novel boxes."""
        boxes = self.evaluation_set.boxes
        if self.filter is None or not (boxes.attrs["tag"] == "pos").any():
            return {}
        match = np.where(boxes.attrs["tag"] == "pos", boxes.attrs["match"], -1)
        probabilities = boxes.attrs["probability"]
        selected_mask = self.filter.get_object_mask(probabilities, boxes.attrs["score"])
        return {
            "objects": measure_objects(match, selected_mask, probabilities, self.images),
            "kept": measure_objects(match, ~self.get_suppressed_mask(self.filter), boxes.confidence, self.images),
        }

    @property
    def _objects_summary(self) -> str:
        if not (object_metrics := self.objects):
            return ""
        metrics = object_metrics["objects"]
        has_no_guarantee = self.filter and self.filter.min_object_probability is None
        guarantee_note = f"{self.filter.object_promise} " if self.filter and has_no_guarantee else ""
        recall = format_fraction(round((1 - metrics.lost) * metrics.objects), metrics.objects)
        return (
            f"One box for each object finds {recall} of the novel objects that the detector covers, with "
            f"{metrics.needless:.1f} false positives per image; the kept boxes have "
            f"{object_metrics['kept'].needless:.1f}. {guarantee_note}"
        )

    def sweep(self) -> list[dict[str, Any]]:
        """Return the metrics at each alpha that the calibration set supports."""
        if self.filter is None:
            return []
        points = []
        for alpha in sorted({*SWEPT_ALPHAS, self.filter.alpha}):
            try:
                candidate_filter = self.filter.with_alpha(alpha)
            except InsufficientDataError:
                continue
            points.append(
                {
                    "alpha": alpha,
                    "thresholds": list(candidate_filter.thresholds_by_size.values()),
                    **_get_values(self.compute_metrics(candidate_filter)),
                }
            )
        return points

    def describe_budgets(self) -> dict[float, str]:
        """Return a short description of the effect of each of `SLIDER_ALPHAS` on the evaluation images."""
        if self.filter is None or not self.images:
            return {}
        tags = self.evaluation_set.boxes.attrs["tag"]
        background_mask = tags == "neg"
        novel_mask = tags == "pos"
        descriptions = {}
        for alpha in SLIDER_ALPHAS:
            try:
                suppressed = self.get_suppressed_mask(self.filter.with_alpha(alpha))
            except InsufficientDataError:
                descriptions[alpha] = f"{format_percent(alpha)}: too few labeled novel boxes for a recall guarantee"
                continue
            removed = _format_suppressed_fraction(suppressed[background_mask], 0)
            lost = _format_suppressed_fraction(suppressed[novel_mask], 1)
            descriptions[alpha] = f"{format_percent(alpha)}: background removed {removed}, novel boxes lost {lost}"
        return descriptions

    def lost_by(self, aspect: str) -> dict[str, Estimate]:
        """Return the fraction of novel boxes lost, by "class" or by "size"."""
        return self.evaluation_set.compute_loss_by(aspect, self.get_suppressed_mask(self.filter)) if self.filter else {}

    @property
    def summary(self) -> str:
        if self.filter is None:
            return f"{self.decomposition.summary}{self._prefilter_summary}"
        if not self.images:
            suppressed = int(_get_suppressed_mask(self.scored, self.filter).sum())
            return (
                f"The filter suppressed {suppressed:,} of {format_count(len(self.scored), 'unknown box')}, but no "
                "labeled image is outside its calibration set, so its effect could not be measured."
            )
        return (
            f"{self._objects_summary}On {format_count(self.images, 'held-out labeled image')}, the filter "
            f"{self._describe_effect('removed', 'lost', 'encountered')}, against a budget of "
            f"{format_percent(self.filter.alpha)}."
            f"{self._prefilter_summary}"
        )

    @property
    def preview(self) -> str:
        """The summary for an alpha that has not been applied."""
        assert self.filter
        start = f"Preview: with a budget of {format_percent(self.filter.alpha)}, the filter"
        if not self.images:
            suppressed = int(_get_suppressed_mask(self.scored, self.filter).sum())
            return f"{start} would suppress {suppressed:,} of {format_count(len(self.scored), 'unknown box')}."
        effect = self._describe_effect("remove", "lose", "encounter")
        return (
            f"{start} would {effect}, on {format_count(self.images, 'held-out labeled image')}. "
            f"{self._objects_summary}{self._prefilter_summary.strip()}"
        )

    def _describe_effect(self, remove: str, lose: str, encounter: str) -> str:
        """Describe the removed background and lost novel boxes. The arguments are verbs in the sentence's tense."""
        metrics = self._filtered
        removed = f"{encounter} no background"
        if sg := metrics["sg"]:
            removed = f"{remove} {format_fraction(sg.count, sg.total)} of the background boxes"
        lost = f"{encounter} no novel object"
        if nmh := metrics["nmh"]:
            lost = f"{lose} {format_fraction(nmh.count, nmh.total, 1)} of the boxes on novel objects"
        return f"{removed} and {lost}"

    @property
    def _prefilter_summary(self) -> str:
        lost = self.compute_metrics(None)["nmh"] if self.prefilter.description else None
        if lost is None:
            return ""
        suffix = ", which these metrics include" if self.filter else ""
        fraction = format_fraction(lost.count, lost.total, 1)
        return f" The pre-filter ({self.prefilter.description}) alone lost {fraction} of the novel boxes{suffix}."

    def list_metric_rows(self) -> list[MetricRow]:
        """Return one row for each of `METRICS`, or an empty list if there are no evaluation images."""
        if not self.images:
            return []
        raw = self._raw
        filtered = self._filtered
        raw["sg"] = raw["nmh"] = raw["objects_lost"] = None
        return [MetricRow(name, raw[name], filtered[name]) for name in METRICS]

    def rows(self) -> list[tuple[Any, ...]]:
        return [(row.label, row.format_cell(row.raw), row.format_cell(row.filtered)) for row in self.list_metric_rows()]

    def to_dict(self) -> dict[str, Any]:
        fitted_filter = self.filter
        tags = self.evaluation_set.boxes.attrs["tag"]
        embedding = None
        drift = None
        if self.applied:
            embedded = self.applied.embedded
            embedding = {"computed": embedded.computed, "reused": embedded.reused, "failed": embedded.failed}
            if drift_result := self.applied.drift:
                drift = {
                    "layout": drift_result.layout,
                    "look": drift_result.look,
                    "images": drift_result.images,
                    "found": drift_result.found,
                }
        return {
            "format_version": FORMAT_VERSION,
            "summary": self.summary,
            "notes": self.notes + self.decomposition.notes,
            "images": {"labelled": self.decomposition.images, "evaluation": self.images},
            "tags": self.tags,
            "evaluation_tags": {tag: int((tags == tag).sum()) for tag in TAGS},
            "objects": {
                name: {"objects": metrics.objects, "lost": metrics.lost, "needless": metrics.needless, "ap": metrics.ap}
                for name, metrics in self.objects.items()
            },
            "raw": self.raw,
            "filtered": self.filtered,
            "by_cut": self.by_cut,
            "intervals": {"raw": _get_intervals(self._raw), "filtered": _get_intervals(self._filtered)},
            "open_world": self.open_world.to_dict() if self.open_world else None,
            "filter": fitted_filter.describe() if fitted_filter else None,
            "embedding": embedding,
            "sweep": self.sweep() if self.images else [],
            "nmh_by_size": self._encode_losses("size"),
            "nmh_by_class": self._encode_losses("class"),
            "comparison": self.methods.to_dict() if self.methods else None,
            "drift": drift,
            "probes": self.diagnosis.to_dict() if self.diagnosis else {},
        }

    def _encode_losses(self, aspect: str) -> dict[str, dict[str, float]]:
        return {
            name: {"nmh": lost.value, "lost": lost.count, "boxes": lost.total}
            for name, lost in self.lost_by(aspect).items()
        }

    def plot_budget(self, names: Iterable[str] = BUDGET_FIGURES) -> dict[str, Figure]:
        fitted_filter = self.filter
        if not fitted_filter or not (self.evaluation_set.boxes.attrs["tag"] == "pos").any():
            return {}
        plotters: dict[str, Callable[[], Figure]] = {
            "trade_off": lambda: budget_figures.plot_trade_off(self.sweep(), fitted_filter.alpha),
            "lost_by_size": lambda: budget_figures.plot_loss_by("size", self.lost_by("size"), fitted_filter),
            "lost_by_class": lambda: budget_figures.plot_loss_by("class", self.lost_by("class"), fitted_filter),
            "scores": lambda: budget_figures.plot_scores(self.evaluation_set.boxes, fitted_filter),
        }
        return {name: plotters[name]() for name in names}

    def plot_stream(self) -> dict[str, Figure]:
        return stream_figures.plot_stream(self.decomposition.boxes)

    def plot_probes(self) -> dict[str, Figure]:
        return probe_figures.plot_probes(self.diagnosis.probes) if self.diagnosis else {}

    def figures(self) -> dict[str, Figure]:
        return self.plot_stream() | self.plot_budget() | self.plot_probes()

    def to_html(self) -> str:
        boxes = self.evaluation_set.boxes if len(self.evaluation_set.boxes) else self.scored
        boxes = boxes.with_attrs(removed=_get_suppressed_mask(boxes, self.filter))
        scenes = thumbnails.render_comparisons(boxes) if self.filter else []
        return render(
            "report.html", result=self, scenes=scenes, galleries=thumbnails.build_galleries(boxes, bool(self.filter))
        )

    def save(self, folder: files.PathLike) -> None:
        """Write report.json and report.html."""
        files.write_file(Path(folder) / "report.json", json.dumps(self.to_dict(), indent=2, allow_nan=False))
        files.write_file(Path(folder) / "report.html", self.to_html())


def _get_suppressed_mask(boxes: Boxes, fitted_filter: Filter | None) -> BoolArray:
    is_prefiltered = boxes.get_flag("cut")
    return (
        is_prefiltered | fitted_filter.get_suppressed_mask(boxes, boxes.attrs["score"])
        if fitted_filter
        else is_prefiltered
    )


def _get_values(metrics: dict[str, Estimate | None]) -> dict[str, float | None]:
    return {name: estimate.value if estimate else None for name, estimate in metrics.items()}


def _get_intervals(metrics: dict[str, Estimate | None]) -> dict[str, list[float] | None]:
    return {
        name: [estimate.low, estimate.high] if estimate and math.isfinite(estimate.high) else None
        for name, estimate in metrics.items()
    }


def _format_suppressed_fraction(suppressed: BoolArray, digits: int) -> str:
    return format_fraction(int(suppressed.sum()), len(suppressed), digits) if len(suppressed) else "none"
