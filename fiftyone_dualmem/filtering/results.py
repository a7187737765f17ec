"""The results of `tag_unknowns`, `compute_embeddings` and `apply_filter`."""

from dataclasses import dataclass

from fiftyone_dualmem.core.boxes import Boxes
from fiftyone_dualmem.core.errors import format_count, format_names
from fiftyone_dualmem.core.matching import TAGS
from fiftyone_dualmem.core.tabular import TabularResult
from fiftyone_dualmem.filtering.drift import Drift
from fiftyone_dualmem.filtering.model import Filter
from fiftyone_dualmem.models.encoders import Critic


@dataclass(frozen=True, eq=False, repr=False)
class Decomposition(TabularResult):
    """The unknown boxes of the exhaustively labeled images, with the attributes `tag` and `match_label`."""

    boxes: Boxes
    images: int
    unlabeled_box_count: int  # unknown boxes on other images
    notes: list[str]
    headers = ("Category", "Tag", "Boxes", "Fraction")

    @property
    def counts(self) -> dict[str, int]:
        return {tag: int((self.boxes.attrs["tag"] == tag).sum()) for tag in TAGS}

    @property
    def summary(self) -> str:
        unlabeled_note = (
            f" Images without complete labels have {self.unlabeled_box_count:,} more."
            if self.unlabeled_box_count
            else ""
        )
        total = len(self.boxes)
        if not total:
            return f"No unknown box lies on an image with complete labels.{unlabeled_note}"
        counts = self.counts
        breakdown = (
            f"Of {format_count(total, 'unknown box')} on {format_count(self.images, 'labeled image')}, "
            f"{counts['pos']:,} ({counts['pos'] / total:.0%}) are novel objects and "
            f"{counts['neg']:,} ({counts['neg'] / total:.0%}) are background.{unlabeled_note}"
        )
        return " ".join([breakdown, *self.notes])

    def rows(self) -> list[tuple[str, ...]]:
        total = max(len(self.boxes), 1)
        return [(TAGS[tag], tag, f"{count:,}", f"{count / total:.1%}") for tag, count in self.counts.items()]


@dataclass(frozen=True, repr=False)
class EmbeddingResult(TabularResult):
    critic: Critic
    computed: int
    reused: int
    failed: int
    failed_images: list[str]

    @property
    def notes(self) -> list[str]:
        if not self.failed:
            return []
        return [
            f"{format_count(self.failed, 'box')} cannot be scored: the box is empty, its image is unreadable or too "
            f"large, or it has no precomputed embedding. Such boxes are kept. See {format_names(self.failed_images)}."
        ]

    @property
    def summary(self) -> str:
        message = f"Embedded {format_count(self.computed, 'box')}; {self.reused:,} already had an embedding."
        if self.critic.is_precomputed:
            message = f"Using the precomputed embeddings of {format_count(self.reused, 'box')}."
        return " ".join([message, *self.notes])


@dataclass(frozen=True, repr=False)
class ApplyResult(TabularResult):
    boxes: int
    suppressed: int
    cut: int  # how many of the suppressed boxes the pre-filter (`top_k`, `min_confidence`) removed
    filter: Filter
    embedded: EmbeddingResult
    marks: Boxes  # all the boxes of the images, with `id`, `tag`, `score`, `suppressed` and `verdict`
    drift: Drift | None = None  # of the images outside the calibration set

    @property
    def notes(self) -> list[str]:
        if self.drift and self.drift.found:
            return [self.drift.warning, *self.embedded.notes]
        return self.embedded.notes

    @property
    def kept(self) -> int:
        return self.boxes - self.suppressed

    @property
    def summary(self) -> str:
        prefilter_note = f" ({self.cut:,} of them by `top_k` or `min_confidence`)" if self.cut else ""
        message = (
            f"Kept {self.kept:,} of {format_count(self.boxes, 'unknown box')} "
            f"and suppressed {self.suppressed:,}{prefilter_note}."
        )
        return "\n".join([f"{message} {self.filter.summary}", *self.notes])
