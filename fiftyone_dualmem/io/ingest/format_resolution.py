"""Resolution of an ambiguous box format or image reference, by counting the ground-truth objects that each matches."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from fiftyone_dualmem.core.arrays import FloatArray, IntArray
from fiftyone_dualmem.core.box_formats import BOX_FORMATS, from_corners, is_out_of_bounds, to_corners, to_pixels
from fiftyone_dualmem.core.boxes import Boxes, Images
from fiftyone_dualmem.core.errors import InvalidFileError, format_count
from fiftyone_dualmem.core.geometry import find_best_overlap
from fiftyone_dualmem.core.hints import format_reference
from fiftyone_dualmem.core.matching import MATCH_IOU
from fiftyone_dualmem.io.source import ParsedAnnotations

MAX_SCORED_BOXES = 50_000
_MIN_MATCH_COUNT = 3
_MIN_OBJECT_COUNT = 30
_MIN_MATCH_FRACTION = 0.2  # of the maximum possible match count
_YOLO_COLUMNS = ("cx", "cy", "w", "h", "confidence")
_SWAPPED_YOLO_COLUMNS = ("confidence cx cy w h", "cy cx h w confidence", "cy cx w h confidence", "cx cy h w confidence")
_EDGE_TOLERANCE = 0.01  # in normalized coordinates; YOLO writers clip boxes to the image


@dataclass(frozen=True, eq=False)
class FormatResolver:
    """Scores interpretations of a file. `rows` has each source image's index in `available_images`, or -1."""

    source: ParsedAnnotations
    available_images: Images
    truth: Boxes | None  # on the available images
    box_format: str | None  # the user's option

    def choose_images(self, candidates: Mapping[str, IntArray]) -> str | None:
        """Return the key of the image assignment whose boxes clearly match the most objects, or None."""
        return self._find_clear_best({name: self._count_best_matches(rows) for name, rows in candidates.items()})

    def is_random_match(self, rows: IntArray) -> bool:
        """Return whether the boxes match the objects of their images as rarely as those of other images."""
        max_match_count = self._count_possible_matches(rows)
        shuffled_rows = rows.copy()
        shuffled_rows[rows >= 0] = np.roll(rows[rows >= 0], (rows >= 0).sum() // 2)
        match_count = self._count_best_matches(rows)
        return (
            max_match_count >= _MIN_OBJECT_COUNT
            and match_count < _MIN_MATCH_FRACTION * max_match_count
            and match_count <= 2 * self._count_best_matches(shuffled_rows) + 1
        )

    def choose_box_format(self, rows: IntArray, is_truth: bool) -> str | None:
        """Return the box format that overrides the file's default, if any. Raise if the labels contradict that."""
        if self.box_format:
            return self.box_format
        if self.source.may_be_centers and self._choose_corner_or_center(rows, is_truth) == "cxcywh":
            return "cxcywh"
        default_format = self.source.box_format
        match_counts = {name: self._count_matches(rows, name) for name in self._box_formats}
        best = max(match_counts, key=match_counts.__getitem__)
        if match_counts[best] >= max(
            _MIN_MATCH_COUNT,
            4 * match_counts[default_format] + 1,
            _MIN_MATCH_FRACTION * self._count_possible_matches(rows),
        ):
            raise InvalidFileError(
                f"{self.source.path}: read as {default_format}, its boxes match "
                f"{format_count(match_counts[default_format], 'labeled object')}, "
                f"and as {best} they match {match_counts[best]:,}.",
                hint=f"Specify the format, such as {format_reference('box_format', best, is_truth)}.",
            )
        if self.source.format == "yolo":
            self._check_yolo_column_order(rows, is_truth)
        return None

    def _check_yolo_column_order(self, rows: IntArray, is_truth: bool) -> None:
        """Raise if the labeled objects or the image edges show that the columns are in another order."""
        boxes = self.source.boxes
        has_confidences = bool(np.isfinite(boxes.confidence).all())
        columns = np.column_stack([from_corners(boxes.xyxy, "cxcywh"), boxes.confidence])
        match_count = self._count_matches(rows, "cxcywhn")
        min_match_count = max(
            _MIN_MATCH_COUNT, 4 * match_count + 1, _MIN_MATCH_FRACTION * self._count_possible_matches(rows)
        )
        outside_count = _count_outside_boxes(boxes.xyxy)
        are_many_outside = outside_count >= max(_MIN_MATCH_COUNT, 0.1 * len(boxes))

        orders = [order for order in _SWAPPED_YOLO_COLUMNS if has_confidences or order.endswith("confidence")]
        match_counts = {}
        orders_inside_image = []
        for order in orders:
            xyxy = to_corners(columns[:, [order.split().index(name) for name in _YOLO_COLUMNS[:4]]], "cxcywh")
            reordered = replace(self, source=replace(self.source, boxes=replace(boxes, xyxy=xyxy)))
            match_counts[order] = reordered._count_matches(rows, "cxcywhn")
            if not _count_outside_boxes(xyxy):
                orders_inside_image.append(order)

        best_order = max(orders, key=match_counts.__getitem__)
        if match_counts[best_order] >= min_match_count:
            reason = (
                f"its boxes match {format_count(match_count, 'labeled object')}, "
                f"and {match_counts[best_order]:,} if read as"
            )
        elif are_many_outside and not match_count and orders[0] in orders_inside_image and has_confidences:
            best_order = orders[0]
            reason = (
                f"{outside_count:,} of {format_count(len(boxes), 'box')} extend past the image, and none if read as"
            )
        else:
            return
        suggested_columns = best_order if has_confidences else best_order.removesuffix(" confidence")
        raise InvalidFileError(
            f"{self.source.path}: read as '{self.source.columns}', {reason} 'class {suggested_columns}'.",
            hint=f"Reorder the columns. If they are correct, pass "
            f"{format_reference('box_format', 'cxcywhn', is_truth)}.",
        )

    def _choose_corner_or_center(self, rows: IntArray, is_truth: bool) -> str:
        choices = ("xywh", "cxcywh")
        if chosen := self._find_clear_best({name: self._count_matches(rows, name) for name in choices}):
            return chosen
        normalized_boxes = {name: self._sample_boxes(rows, name)[0] for name in choices}
        outside_counts = {
            name: int(is_out_of_bounds(xyxy, np.ones_like(xyxy)).sum()) for name, xyxy in normalized_boxes.items()
        }
        best, other = sorted(choices, key=outside_counts.__getitem__)
        if outside_counts[other] > 5 * outside_counts[best] or not len(normalized_boxes[best]):
            return best
        raise InvalidFileError(
            f"{self.source.path}: x and y could be a box's top-left corner, or its center as Roboflow writes it.",
            hint=f"Pass {format_reference('box_format', 'xywh', is_truth)} for corners, "
            f"or {format_reference('box_format', 'cxcywh', is_truth)} for centers.",
        )

    def _find_clear_best(self, match_counts: Mapping[str, int]) -> str | None:
        best, second = sorted(match_counts, key=lambda name: -match_counts[name])
        min_count = min(_MIN_MATCH_COUNT, len(self.source.boxes))
        return best if match_counts[best] >= max(min_count, 2 * match_counts[second] + 1) else None

    def _sample_boxes(self, rows: IntArray, box_format: str) -> tuple[FloatArray, IntArray]:
        """Return the normalized boxes of a bounded subset of the matched images, and each box's image index."""
        boxes = self.source.boxes
        sampled_image_mask = (rows >= 0) & (np.cumsum(rows >= 0) % (len(boxes) // MAX_SCORED_BOXES + 1) == 0)
        sampled_box_mask = sampled_image_mask[boxes.image_index]
        listed_sizes = boxes.images.size
        scale = np.tile(
            np.where(np.isnan(listed_sizes), self.available_images.size[rows], listed_sizes)[
                boxes.image_index[sampled_box_mask]
            ],
            2,
        )
        normalized_boxes = to_pixels(boxes.xyxy[sampled_box_mask], self.source.box_format, box_format, scale) / scale
        return np.nan_to_num(normalized_boxes), rows[boxes.image_index[sampled_box_mask]]

    def _count_matches(self, rows: IntArray, box_format: str) -> int:
        """Return the number of ground-truth objects that a box matches."""
        if self.truth is None:
            return 0
        normalized_boxes, image_index = self._sample_boxes(rows, box_format)
        overlap, _ = find_best_overlap(
            self.truth.xyxy / self.truth.scale, self.truth.image_index, normalized_boxes, image_index
        )
        return int((overlap >= MATCH_IOU).sum())

    def _count_best_matches(self, rows: IntArray) -> int:
        return max(
            self._count_matches(rows, name) for name in ([self.box_format] if self.box_format else self._box_formats)
        )

    @property
    def _box_formats(self) -> list[str]:
        """The file's default box format, followed by the others with the same unit."""
        default_format = self.source.box_format
        return [
            default_format,
            *(
                name
                for name in BOX_FORMATS
                if name != default_format and name.endswith("n") == default_format.endswith("n")
            ),
        ]

    def _count_possible_matches(self, rows: IntArray) -> int:
        if self.truth is None:
            return 0
        _, image_index = self._sample_boxes(rows, self.source.box_format)
        return int(
            min(np.isin(self.truth.image_index, image_index).sum(), np.isin(image_index, self.truth.image_index).sum())
        )


def _count_outside_boxes(normalized_xyxy: FloatArray) -> int:
    return int(is_out_of_bounds(normalized_xyxy, np.ones_like(normalized_xyxy), _EDGE_TOLERANCE).sum())
