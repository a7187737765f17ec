"""A simulated reviewer that takes its decisions from complete ground truth."""

from collections.abc import Sequence

import numpy as np

import fiftyone_dualmem as dm
from fiftyone_dualmem.core.arrays import FloatArray, IntArray
from fiftyone_dualmem.core.classes import is_in_classes
from fiftyone_dualmem.core.defaults import LABEL_FIELD
from fiftyone_dualmem.core.geometry import find_best_overlap, to_xywh, to_xyxy
from fiftyone_dualmem.core.matching import MATCH_IOU
from fiftyone_dualmem.core.verdicts import Verdict
from fiftyone_dualmem.io.files import PathLike
from fiftyone_dualmem.storage.ground_truth import read_truth
from fiftyone_dualmem.storage.selection import SampleCollection, SampleSelection


class ScriptedReviewer:
    """Records decisions under the reviewer name "script". The labels in `answers` are never added to `dataset`."""

    def __init__(self, dataset: SampleCollection, pred_field: str, answers: PathLike) -> None:
        self._review = dm.Review(dataset, pred_field, reviewer="script")
        clone = dataset.select_fields().clone()
        dm.import_annotations(clone, answers, "answers")
        self._answers, _ = read_truth(SampleSelection(clone), "answers")
        clone.delete()
        self._image_indices = {str(sample_id): row for row, sample_id in enumerate(self._answers.images.id)}

    def _match_boxes(self, boxes: Sequence[Sequence[float]], sample_id: str) -> tuple[FloatArray, IntArray]:
        """Return each normalized xywh box's highest IoU with an object of its image, and that object's row."""
        answers = self._answers
        image_index = np.full(len(boxes), self._image_indices[sample_id])
        return find_best_overlap(
            to_xyxy(np.reshape(boxes, (-1, 4))), image_index, answers.xyxy / answers.scale, answers.image_index
        )

    def review(self, queue: SampleCollection) -> int:
        """Record a decision for each box of `queue`, and return the number recorded."""
        verdicts = {}
        columns = queue.values(["id", "sample_id", f"{self._review.field}.bounding_box"])
        for label_id, sample_id, box in zip(*columns, strict=True):
            [iou], [row] = self._match_boxes([box], sample_id)
            is_match = iou >= MATCH_IOU
            verdicts[label_id] = (
                (Verdict.NOVEL.value, self._answers.label[row]) if is_match else (Verdict.BACKGROUND.value, None)
            )
        return self._review.record(verdicts)

    def draw_missing(self, images: SampleCollection, label_field: str = LABEL_FIELD) -> int:
        """Add a manual box for each unlabeled object of the promoted classes on `images`."""
        answers = self._answers
        is_promoted_class = is_in_classes(answers.label, self._review.dataset.classes[label_field])
        normalized_boxes = to_xywh(answers.xyxy / answers.scale).tolist()
        manual_boxes = []
        for sample_id, boxes in zip(*images.values(["id", f"{label_field}.detections.bounding_box"]), strict=True):
            ious, rows = self._match_boxes(boxes or [], sample_id)
            object_rows = np.flatnonzero(is_promoted_class & (answers.image_index == self._image_indices[sample_id]))
            missing_rows = np.setdiff1d(object_rows, rows[ious >= MATCH_IOU])
            manual_boxes += [dm.Drawn(sample_id, normalized_boxes[row], answers.label[row]) for row in missing_rows]
        return self._review.record({}, drawn=manual_boxes)
