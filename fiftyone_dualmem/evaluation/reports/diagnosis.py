"""The result of `diagnose`."""

from dataclasses import dataclass
from typing import Any

from fiftyone_dualmem.core.boxes import Boxes
from fiftyone_dualmem.evaluation.metrics.probes import FOLDS, Probe
from fiftyone_dualmem.evaluation.reports.figures import probe_figures, stream_figures
from fiftyone_dualmem.evaluation.reports.figures.style import Figure
from fiftyone_dualmem.evaluation.reports.illustrated import FigureResult
from fiftyone_dualmem.filtering.results import Decomposition
from fiftyone_dualmem.models.encoders import DETECTOR_QUERY_CRITIC

_MIN_AUROC_GAIN = 0.05  # the smallest difference that the summary reports as a gain


@dataclass(frozen=True, eq=False, repr=False)
class Diagnosis(FigureResult):
    decomposition: Decomposition
    boxes: Boxes  # the probed boxes
    total: int  # number of novel and background boxes, of which `boxes` may be a seeded sample
    probes: dict[str, Probe]
    pending: list[str]  # critics whose probes are not computed yet
    headers = ("Signal", "Area under the ROC curve (AUROC)", "Overlap (OVL)")

    @property
    def summary(self) -> str:
        if not self.probes:
            return f"Probes need novel boxes and background on at least {FOLDS} labeled images each."
        aurocs = {name: probe.auroc for name, probe in self.probes.items()}
        best_signal = max(aurocs, key=aurocs.__getitem__)
        confidence_auroc = aurocs.get("confidence")
        parts = []
        if confidence_auroc is not None:
            parts.append(
                f"The detector's confidence separates novel objects from background "
                f"{_describe_auroc(confidence_auroc)} (AUROC {confidence_auroc:.2f})."
            )
        if best_signal != "confidence":
            parts.append(
                f"The signal {best_signal} separates them "
                f"{_describe_auroc(aurocs[best_signal])} ({aurocs[best_signal]:.2f})."
            )
            if confidence_auroc is not None:
                has_gain = aurocs[best_signal] > confidence_auroc + _MIN_AUROC_GAIN
                effect = "should remove much more than" if has_gain else "may gain little over"
                parts.append(f"A filter on it {effect} a confidence threshold.")
        if (
            aurocs.get(DETECTOR_QUERY_CRITIC.name, 0)
            > max(confidence_auroc or 0.5, aurocs.get("objectness", 0)) + _MIN_AUROC_GAIN
        ):
            parts.append("The detector's query embeddings contain information that its scalar score discards.")
        if len(self.boxes) < self.total:
            parts.append(f"The probes use a seeded sample of {len(self.boxes):,} of {self.total:,} boxes.")
        return " ".join(parts)

    def rows(self) -> list[tuple[Any, ...]]:
        return [
            (name, f"{probe.auroc:.3f} ± {probe.spread:.3f}", f"{probe.ovl:.3f}") for name, probe in self.probes.items()
        ]

    def to_dict(self) -> dict[str, Any]:
        return {
            name: {"auroc": probe.auroc, "auroc_spread": probe.spread, "ovl": probe.ovl}
            for name, probe in self.probes.items()
        }

    def figures(self) -> dict[str, Figure]:
        return stream_figures.plot_stream(self.decomposition.boxes) | probe_figures.plot_probes(self.probes)


def _describe_auroc(auroc: float) -> str:
    grades = ((0.9, "very well"), (0.8, "well"), (0.65, "weakly"), (0.45, "little better than chance"))
    return next((description for min_auroc, description in grades if auroc >= min_auroc), "worse than chance")
