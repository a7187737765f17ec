"""The result of `explain_box`."""

from dataclasses import dataclass
from html import escape

import numpy as np
from PIL import Image

from fiftyone_dualmem.core.boxes import Boxes
from fiftyone_dualmem.core.errors import format_fraction
from fiftyone_dualmem.core.matching import TAGS
from fiftyone_dualmem.core.tabular import TabularResult
from fiftyone_dualmem.evaluation.reports.figures.style import (
    ACCENT,
    COLORS,
    Figure,
    make_axis,
    make_figure,
    make_marker_line,
)
from fiftyone_dualmem.evaluation.reports.thumbnails import Thumbnail, render_crop, to_data_uri
from fiftyone_dualmem.filtering.model import Filter

SIDES = {"pos": "Nearest novel objects", "neg": "Nearest background"}


@dataclass(frozen=True, eq=False, repr=False)
class Explanation(TabularResult):
    box: Boxes  # one row
    score: float
    filter: Filter
    neighbors: dict[str, Boxes]  # `pos` and `neg`, nearest first, with the attributes `cosine` and `id`

    @property
    def threshold(self) -> float:
        return float(self.filter.thresholds[self.box.size_class[0]])

    @property
    def suppressed(self) -> bool:
        return bool(self.filter.get_suppressed_mask(self.box, np.array([self.score]))[0])

    @property
    def summary(self) -> str:
        decision = "Suppressed" if self.suppressed else "Kept"
        relation = "above" if self.suppressed else "not above"
        calibration = self.filter.calibration.scores
        higher_fraction = format_fraction(int((calibration > self.score).sum()), len(calibration))
        tag = self.box.attrs["tag"][0]
        tag_sentence = f" Ground-truth tag: {TAGS[tag]}." if tag else ""
        if np.isinf(self.threshold):
            return f"Kept: the pre-filter alone exhausts the budget for boxes of its size.{tag_sentence}"
        calibration_noun = "boxes" if self.filter.calibration.is_label_free else "novel boxes"
        return (
            f"{decision}: its score, {self.score:.2f}, is {relation} the threshold for its size, {self.threshold:.2f}. "
            f"{higher_fraction} of the calibration set's {calibration_noun} have a higher background score."
            f"{tag_sentence}"
        )

    def render_thumbnail(self, side: int = 200) -> str:
        return _render_data_uri(self.box, 0, ACCENT, side)

    def render_neighbors(self, memory: str) -> list[Thumbnail]:
        """Return a thumbnail of each neighbor in `memory`. It is a gray square if the dataset lacks the image."""
        neighbors = self.neighbors[memory]
        return [
            Thumbnail(_render_data_uri(neighbors, row, COLORS[memory], 144), f"{cosine:.2f} {label}".strip(), "")
            for row, (label, cosine) in enumerate(zip(neighbors.label, neighbors.attrs["cosine"], strict=True))
        ]

    def plot_gauge(self) -> Figure:
        """Plot the score and the threshold within the range of the calibration scores."""
        scores = self.filter.calibration.scores
        scores = scores[np.isfinite(scores)]
        point = {
            "type": "scatter",
            "mode": "markers+text",
            "x": [self.score],
            "y": [0],
            "text": ["this box"],
            "textposition": "bottom center",
            "cliponaxis": False,
            "marker": {"size": 16, "color": COLORS["neg" if self.suppressed else "pos"]},
            "hovertemplate": "score %{x:.3f}<extra></extra>",
        }
        low = min(float(scores.min()), self.score)
        high = max(float(scores.max()), self.score)
        x = make_axis("← kept · score · suppressed →", range=[low - (high - low) / 10, high + (high - low) / 10])
        line = make_marker_line("x", self.threshold, "threshold") if np.isfinite(self.threshold) else {}
        return make_figure("", [point], x | {"zeroline": False}, make_axis(visible=False), height=170, **line)

    def _repr_html_(self) -> str:
        html = f'<p>{escape(self.summary)}</p><img src="{self.render_thumbnail()}">'
        for memory, title in SIDES.items():
            image_tags = (
                f'<img src="{thumbnail.uri}" title="{escape(thumbnail.caption)}" width="110">'
                for thumbnail in self.render_neighbors(memory)
            )
            html += f'<p>{title}</p><div style="display:flex;gap:6px">{"".join(image_tags)}</div>'
        return html


def _render_data_uri(boxes: Boxes, row: int, color: str, side: int) -> str:
    return to_data_uri(render_crop(boxes, row, color, side) or Image.new("RGB", (side, side), "gray"))
