"""The result of `compare`."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from fiftyone_dualmem.core.errors import format_count
from fiftyone_dualmem.core.matching import TAGS
from fiftyone_dualmem.core.tabular import TabularResult
from fiftyone_dualmem.evaluation.metrics.protocols import Protocol
from fiftyone_dualmem.evaluation.metrics.stream import METRICS
from fiftyone_dualmem.evaluation.reports.open_world import METRIC_LABELS, UNPUBLISHED, append_footnote, format_metric
from fiftyone_dualmem.io import files, table

if TYPE_CHECKING:
    from pandas import DataFrame

_SETTINGS = {"predictions": "Predictions", "known_classes": "Known classes", "critic": "Critic", "alpha": "Budget"}
_COUNTS = {tag: f"Unknown boxes: {label}" for tag, label in TAGS.items()}


@dataclass(frozen=True, repr=False)
class Comparison(TabularResult):
    protocol: Protocol
    images: int
    left_out: int  # images that are evaluable in some of the runs, but not in all
    records: list[dict[str, Any]]  # one for each run's raw stream, and one for its filtered stream
    notes: list[str]

    @property
    def headers(self) -> tuple[str, ...]:  # type: ignore[override]
        return ("Metric", *(f"{record['run']} ({record['stream']})" for record in self.records))

    @property
    def summary(self) -> str:
        runs = format_count(len({record["run"] for record in self.records}), "run")
        sentences = [
            f"Compared {runs} on {format_count(self.images, 'held-out labeled image')}, by the "
            f"{self.protocol.name} protocol ({self.protocol.description})."
        ]
        if self.left_out:
            sentences.append(
                f"Excluded: {format_count(self.left_out, 'image')} on which only some runs can be evaluated."
            )
        return " ".join([*sentences, *self.notes])

    @property
    def columns(self) -> dict[str, list[Any]]:
        names = dict.fromkeys(name for record in self.records for name in record)
        return {name: [record.get(name) for record in self.records] for name in names}

    def rows(self) -> list[tuple[Any, ...]]:
        """Return the transposed table, with one row for each metric, which fits a screen."""
        columns = self.columns
        probes = {
            name: f"Area under the ROC curve: {name.removeprefix('auroc_')}"
            for name in columns
            if name.startswith("auroc_")
        }
        setting_rows = [
            (label, *("-" if value is None else str(value) for value in columns[name]))
            for name, label in (_SETTINGS | _COUNTS).items()
        ]
        metric_labels = METRICS | METRIC_LABELS | probes
        return setting_rows + [
            (label, *(format_metric(name, value) for value in columns[name])) for name, label in metric_labels.items()
        ]

    def format_table(self, style: str) -> str:
        return append_footnote(super().format_table(style), style)

    def to_dict(self) -> dict[str, Any]:
        return {"records": self.records, "notes": [UNPUBLISHED]}

    def to_dataframe(self) -> "DataFrame":
        """Return one row for each run's raw stream, and one for its filtered stream."""
        from pandas import DataFrame

        return DataFrame(self.columns)

    def to_csv(self, path: files.PathLike) -> None:
        table.write_table(path, self.columns)
