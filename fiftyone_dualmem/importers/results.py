"""The results of an import."""

from dataclasses import dataclass
from typing import Any

from fiftyone_dualmem.core.arrays import Array
from fiftyone_dualmem.core.box_formats import is_out_of_bounds
from fiftyone_dualmem.core.errors import format_count, format_names
from fiftyone_dualmem.core.tabular import TabularResult
from fiftyone_dualmem.io.ingest.alignment import MatchedBoxes
from fiftyone_dualmem.io.source import ParsedAnnotations


@dataclass(frozen=True, eq=False, repr=False)
class ImportResult(TabularResult):
    """The counts and warnings of an import into one field."""

    matched: MatchedBoxes
    field: str
    label_ids: Array  # per source box; None where it was not imported
    images: int
    vectors: int = 0  # number of boxes with a detector embedding
    preserved_notes: tuple[str, ...] = ()  # descriptions of the existing boxes that were not replaced

    @property
    def source(self) -> ParsedAnnotations:
        return self.matched.source

    @property
    def boxes(self) -> int:
        return len(self.matched.boxes)

    @property
    def unmatched(self) -> list[str]:
        return self.matched.unmatched

    @property
    def image_paths(self) -> list[str]:
        """The paths of the images that the file lists."""
        rows = self.matched.rows
        return list(self.matched.boxes.images.path[rows[rows >= 0]])

    @property
    def outside(self) -> int:
        """The number of boxes that extend beyond their image. They are stored unclipped."""
        return int(is_out_of_bounds(self.matched.boxes.xyxy, self.matched.boxes.scale, margin=1e-6).sum())

    @property
    def duplicate_count(self) -> int:
        return int(self.matched.duplicates.sum())

    @property
    def crowds(self) -> int:
        return int(self.matched.boxes.get_flag("iscrowd").sum())

    @property
    def summary(self) -> str:
        return (
            f"Imported {format_count(self.boxes, 'box')} on {format_count(self.images, 'image')} into {self.field!r}."
        )

    def list_warnings(self) -> list[tuple[str, str]]:
        """Return (title, details) for the inputs that were skipped and the existing boxes that were preserved."""
        matched = self.matched
        rows = []
        if unmatched := self.unmatched:
            skipped = format_count((matched.rows[self.source.boxes.image_index] < 0).sum(), "box")
            missing = f"{format_count(len(unmatched), 'image')} with {skipped}: {format_names(unmatched)}"
            rows.append(("Missing or unreadable, so skipped", missing))
        if invalid_entries := self.source.skipped:
            entries = "1 entry" if len(invalid_entries) == 1 else f"{len(invalid_entries):,} entries"
            rows.append(("Invalid, so skipped", f"{entries}: {format_names(invalid_entries, 3)}"))
        if matched.too_large:
            rows.append(("Over the limit of 179 megapixels, so unreadable", format_names(matched.too_large)))
        if self.duplicate_count:
            has_imported_duplicates = (matched.duplicates & ~matched.dropped_duplicates).any()
            outcome = "imported as they are" if has_imported_duplicates else "imported once"
            duplicate_count = format_count(self.duplicate_count, "box")
            rows.append(("Exact duplicates", f"{duplicate_count} identical to a previous box, {outcome}"))
        return [*rows, *(("Kept", note) for note in self.preserved_notes)]

    def rows(self) -> list[tuple[Any, ...]]:
        source = self.source
        box_count = format_count(len(source.boxes), "box")
        image_count = format_count(len(source.boxes.images), "image")
        rows = [
            ("Read", f"{box_count} on {image_count}, as {source.format}"),
            ("Matched", format_count((self.matched.rows >= 0).sum(), "image")),
            *self.list_warnings(),
        ]
        if self.outside:
            rows.append(("Beyond the image's edge", f"{format_count(self.outside, 'box')}, stored unclipped"))
        if self.crowds:
            rows.append(
                ("Crowds", f"{format_count(self.crowds, 'box')} with iscrowd, which no metric counts as objects")
            )
        if self.matched.masks:
            rows.append(
                ("Not crowds", f"{format_count(self.matched.masks, 'box')} with iscrowd, imported as single objects")
            )
        if splits := self.matched.splits:
            rows.append(
                ("Splits, as tags", ", ".join(f"{name} {split_mask.sum():,}" for name, split_mask in splits.items()))
            )
        if self.vectors:
            rows.append(("Detector embeddings", format_count(self.vectors, "box")))
        return [*rows, *(("Note", note) for note in source.notes)]


@dataclass(frozen=True, repr=False)
class ImportFilesResult(TabularResult):
    """The result of `import_files`."""

    done: list[ImportResult]  # the annotations, then the predictions
    changes_dataset: bool
    image_ids: list[str]  # the samples that were matched against, with or without boxes
    image_notes: tuple[str, ...] = ()  # relinked samples and skipped files of the image directory

    @property
    def summary(self) -> str:
        return " ".join([*(result.summary for result in self.done), *self.image_notes])

    def rows(self) -> list[tuple[Any, ...]]:
        return [(result.field, *row) for result in self.done for row in result.rows()]
