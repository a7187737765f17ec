"""Datasets with hidden classes, and an error-free scripted reviewer."""

from collections import Counter
from pathlib import Path

import fiftyone as fo
import numpy as np

import fiftyone_dualmem as dm
from fiftyone_dualmem.core.boxes import Boxes
from fiftyone_dualmem.core.classes import SPLITS, is_in_classes, normalize_class_name
from fiftyone_dualmem.core.geometry import find_best_overlap, to_xywh, to_xyxy
from fiftyone_dualmem.storage.boxes import read_boxes
from fiftyone_dualmem.storage.selection import SampleSelection

F = fo.ViewField


def load_directory(directory):
    dataset = fo.Dataset()
    dm.import_files(
        dataset, directory / "images", directory / "known.json", directory / "labels.json", pred_field="known"
    )
    dm.import_annotations(dataset, directory / "hidden.json", "hidden")
    return dataset, dataset.distinct("ground_truth.detections.label")


def load_coco(directory, list_file, max_images):
    """Load the first `max_images` images of the list file, with VOC's classes as the known classes."""
    dataset = fo.Dataset()
    files = directory / "images", directory / "predictions.json", directory / "instances.json"
    dm.import_files(dataset, *files, pred_field="known", gt_field="hidden")
    stems = set(sorted((directory / list_file).read_text().split())[:max_images])
    dataset.delete_samples(
        [
            sample
            for sample, path in zip(*dataset.values(["id", "filepath"]), strict=True)
            if Path(path).stem not in stems
        ]
    )
    voc = set(map(normalize_class_name, SPLITS["m-owodb/t1"]))
    known = [name for name in dataset.distinct("hidden.detections.label") if normalize_class_name(name) in voc]
    dataset.filter_labels("hidden", F("label").is_in(known), only_matches=False).clone_sample_field(
        "hidden", "ground_truth"
    )
    return dataset, known


class Reviewer:
    def __init__(self, dataset, known) -> None:
        self.scope = SampleSelection(dataset)
        self.all = read_boxes(self.scope, "hidden", {"iscrowd": "iscrowd"})[0]
        self.is_hidden = ~is_in_classes(self.all.label, known) & ~self.all.get_flag("iscrowd")
        self.hidden = self.all[self.is_hidden]
        self.labeled = self.all[is_in_classes(self.all.label, known)]
        self.decision_budget = 2 * len(self.hidden)
        self.classes = [name for name, count in Counter(self.hidden.label).items() if count >= 15]

    def match_objects(self, image_index, normalized_boxes, among=None):
        """Return the row of the hidden object that each normalized xyxy box matches, or -1."""
        among = self.hidden if among is None else among
        ious, object_rows = find_best_overlap(
            normalized_boxes, image_index, among.xyxy / among.scale, among.image_index
        )
        return np.where(ious >= 0.5, object_rows, -1)

    def review_queue(self, queue, field, key="dualmem"):
        """Record a decision for each box of `queue`, and return the row of its hidden object, or -1."""
        ids, samples, boxes = queue.values(["id", "sample_id", f"{field}.bounding_box"])
        image_indices = {str(sample): index for index, sample in enumerate(self.scope.images.id)}
        query = np.array([image_indices[sample] for sample in samples], dtype=int), to_xyxy(np.reshape(boxes, (-1, 4)))
        object_rows = self.match_objects(*query)
        verdicts = [
            ("novel", self.hidden.label[index]) if index >= 0 else ("background", None) for index in object_rows
        ]
        dm.Review(self.scope.dataset, field, reviewer="script", key=key).record(dict(zip(ids, verdicts, strict=True)))
        return object_rows

    def find_missing(self, labels: Boxes, classes):
        """Return the mask of the hidden objects of `classes` that have no label of the correct class."""
        match = self.match_objects(labels.image_index, labels.xyxy / labels.scale)
        is_correct = (match >= 0) & (self.hidden.label[match] == labels.label)
        return ~np.isin(np.arange(len(self.hidden)), match[is_correct]) & is_in_classes(self.hidden.label, classes)

    def draw_boxes(self, rows, field):
        boxes = self.hidden[rows]
        manual_boxes = zip(
            boxes.images.id[boxes.image_index], to_xywh(boxes.xyxy / boxes.scale), boxes.label, strict=True
        )
        dm.Review(self.scope.dataset, field, reviewer="script").record(
            {}, drawn=[dm.Drawn(*fields) for fields in manual_boxes]
        )
