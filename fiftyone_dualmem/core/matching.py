"""Tag unknown boxes by their overlap with the ground truth (DualMem paper, section 3.1)."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from fiftyone_dualmem.core.arrays import BoolArray, FloatArray, IntArray, StringArray
from fiftyone_dualmem.core.boxes import Boxes
from fiftyone_dualmem.core.classes import is_in_classes
from fiftyone_dualmem.core.geometry import OverlapFunction, compute_ioa, compute_iou, find_best_overlap

TAGS = {"pos": "novel object", "known": "known object", "neg": "background", "amb": "unclear"}
MATCH_IOU = 0.5
BACKGROUND_IOU = 0.3


@dataclass(frozen=True, eq=False)
class GroundTruth:
    """Ground-truth boxes, the known classes, and which images are exhaustively labeled."""

    boxes: Boxes
    known_classes: Iterable[str]
    complete: BoolArray  # per image: every object is labeled, so unlabeled regions are background

    @property
    def known(self) -> BoolArray:
        return is_in_classes(self.boxes.label, self.known_classes) & ~self.boxes.get_flag("iscrowd")

    @property
    def novel(self) -> BoolArray:
        return ~self.known & ~self.boxes.get_flag("iscrowd")


@dataclass(frozen=True, eq=False)
class MatchResults:
    tag: StringArray  # a key of `TAGS`, or "" if the labels are insufficient
    match: IntArray  # index of the matched ground-truth box (for "amb", the best overlapping one), or -1
    iou: FloatArray  # with that box; for background, the highest with any ground-truth box


def tag_by_iou(boxes: Boxes, truth: GroundTruth) -> MatchResults:
    """Tag each box, in order of priority: novel object, known object, background, unclear.

    Crowd regions are not objects, but background that lies mostly inside one is unclear.
    On an image without exhaustive labels a box can match an object, but is never background or unclear.
    """

    def find_best_match(truth_mask: BoolArray, measure: OverlapFunction = compute_iou) -> tuple[FloatArray, IntArray]:
        rows = np.flatnonzero(truth_mask)
        value, row = find_best_overlap(
            boxes.xyxy, boxes.image_index, truth.boxes.xyxy[rows], truth.boxes.image_index[rows], measure
        )
        return value.round(9), np.append(rows, -1)[row]  # so that floating-point error cannot flip an IoU of 0.5

    novel_iou, novel_row = find_best_match(truth.novel)
    known_iou, known_row = find_best_match(truth.known)
    in_crowd = find_best_match(truth.boxes.get_flag("iscrowd"), compute_ioa)[0] > 0.5
    rules = {
        "pos": novel_iou >= MATCH_IOU,
        "known": known_iou >= MATCH_IOU,
        "": ~truth.complete[boxes.image_index],
        "neg": (np.maximum(novel_iou, known_iou) < BACKGROUND_IOU) & ~in_crowd,
    }
    tag = np.select(list(rules.values()), list(rules), "amb")
    matches_novel = (tag == "pos") | (novel_iou > known_iou)
    overlap = np.where(tag == "", np.nan, np.where(matches_novel, novel_iou, known_iou))
    nearest = np.where(matches_novel, novel_row, known_row)
    return MatchResults(tag, np.where(overlap >= BACKGROUND_IOU, nearest, -1), overlap)
