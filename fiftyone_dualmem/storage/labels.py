"""A run's ground truth and the matches of its predictions, both computed lazily."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from fiftyone_dualmem.core.arrays import BoolArray
from fiftyone_dualmem.core.boxes import Boxes
from fiftyone_dualmem.core.classes import find_voc_images, is_in_classes
from fiftyone_dualmem.core.errors import MissingPrerequisiteError
from fiftyone_dualmem.core.matching import GroundTruth, MatchResults, tag_by_iou
from fiftyone_dualmem.storage import promoted
from fiftyone_dualmem.storage.ground_truth import read_truth
from fiftyone_dualmem.storage.runs import Run
from fiftyone_dualmem.storage.selection import SampleSelection


@dataclass(frozen=True, eq=False)
class Labels:
    """The labels of the selected images, ignoring label filters: an object that a view hides is not background."""

    selection: SampleSelection
    run: Run
    predictions: Boxes

    @cached_property
    def _stored(self) -> tuple[Boxes, BoolArray]:
        field = self.run.gt_field
        if field is None:
            no_boxes = self.predictions[:0].with_attrs(id=np.empty(0, dtype=object))
            return no_boxes, np.zeros(len(self.selection.images), dtype=bool)
        if not self.selection.dataset.has_sample_field(field):
            raise MissingPrerequisiteError(
                f"The ground truth field {field!r} of the run {self.run.key!r} no longer exists.",
                hint="Run `tag_unknowns` with the current `gt_field`. The filter is preserved.",
            )
        return read_truth(self.selection, field)

    @cached_property
    def labeled(self) -> BoolArray:
        """Per image: whether at least the known classes are labeled."""
        if self.run.gt_field is None:
            return self._stored[1]
        return self._stored[1] | self.run.empty.get_mask(self.selection)

    @cached_property
    def labeled_classes(self) -> list[str]:
        """The classes that have a box in the label field, on any image of the dataset."""
        if self.selection.is_full_dataset or self.run.gt_field is None:
            return sorted(set(self._stored[0].label))
        return list(self.selection.dataset.distinct(f"{self.run.gt_field}.detections.label"))

    def covers(self, boxes: Boxes) -> BoolArray:
        """Return, per box of a known class, whether its image's labels have every object of that class.

        Labels are no evidence about a class of which they have no box, unless the image is declared empty.
        """
        is_empty = self.run.empty.get_mask(self.selection)
        return self.labeled[boxes.image_index] & (
            is_in_classes(boxes.label, self.labeled_classes) | is_empty[boxes.image_index]
        )

    @cached_property
    def truth(self) -> GroundTruth:
        run = self.run
        boxes = self._stored[0]
        known_only = run.known_only.get_mask(self.selection)
        if run.gt_field:
            known_only |= promoted.is_partial(self.selection, run.gt_field)
        if run.split and run.split.startswith("m-owodb"):
            known_only |= find_voc_images(boxes.images.stem, boxes.image_index, boxes.label)
        return GroundTruth(boxes, run.known_classes, self.labeled & ~known_only)

    @cached_property
    def tags(self) -> MatchResults:
        """The match of every prediction. It is computed from the current boxes and labels, so it is never stale."""
        return tag_by_iou(self.predictions, self.truth)
