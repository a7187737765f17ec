"""The result of `evaluate_open_world`."""

from dataclasses import dataclass
from typing import Any

from fiftyone_dualmem.core.errors import format_count
from fiftyone_dualmem.core.tabular import TabularResult
from fiftyone_dualmem.evaluation.metrics.open_world import MetricValues
from fiftyone_dualmem.evaluation.metrics.protocols import Protocol

METRIC_LABELS = {
    "known_map": "Mean average precision of the known classes (known mAP)",
    "u_recall": "Unknown recall (U-Recall)",
    "wi": "Wilderness impact at a recall of 0.8 (WI)",
    "a_ose": "Absolute open-set error (A-OSE)",
    "u_ap": "Unknown average precision (U-AP)",
    "u_f1": "Harmonic mean of unknown precision and recall (U-F1)",
    "u_pre": "Unknown precision (U-PRE)",
    "u_rec": "Unknown recall, by its other name (U-REC)",
    "udr": "Unknown detection recall (UDR) *",
    "udp": "Unknown detection precision (RE-OWOD's UDP) *",
    "box_precision": "Box precision (DualMem's UDP) *",
}
UNPUBLISHED = (
    "* These have no published reference code. UDR and UDP follow a description of the RE-OWOD paper. Box precision, "
    "novel / (novel + background + known) over the unknown boxes, is the formula that fits the DualMem paper's tables."
)


def format_metric(name: str, value: float | None) -> str:
    if value is None:
        return "-"
    styles = {"a_ose": ",", "wi": ".4f", "fupi": ".2f"}
    return format(value, styles.get(name, ".1%"))


@dataclass(frozen=True, repr=False)
class OpenWorldResult(TabularResult):
    """Open-world metrics, as fractions in [0, 1]. An undefined metric is None, as in `filtered` without a filter."""

    protocol: Protocol
    images: int  # for known mAP
    open_images: int  # for the other metrics
    raw: MetricValues
    filtered: MetricValues
    known_ap: dict[str, float]  # by class
    notes: list[str]
    headers = ("Metric", "Raw", "Filtered")

    @property
    def summary(self) -> str:
        scope_text = format_count(self.images, "labeled image")
        if self.open_images != self.images:
            requirement = "a novel object" if self.protocol.needs_novel else "complete labels"
            scope_text += f" for known mAP, and on the {self.open_images:,} with {requirement} for the rest"
        sentence = f"Evaluated by the {self.protocol.name} protocol ({self.protocol.description}) on {scope_text}."
        return " ".join([sentence, *self.notes])

    def rows(self) -> list[tuple[Any, ...]]:
        return [
            (label, format_metric(metric, self.raw[metric]), format_metric(metric, self.filtered[metric]))
            for metric, label in METRIC_LABELS.items()
        ]

    def format_table(self, style: str) -> str:
        return append_footnote(super().format_table(style), style)

    def to_dict(self) -> dict[str, Any]:
        return {
            "protocol": self.protocol.name,
            "images": {"known_map": self.images, "others": self.open_images},
            "raw": self.raw,
            "filtered": self.filtered,
            "known_ap": self.known_ap,
            "notes": [UNPUBLISHED],
        }


def append_footnote(table: str, style: str) -> str:
    return f"{table}<p><small>{UNPUBLISHED}</small></p>" if style == "html" else f"{table}\n{UNPUBLISHED}"
