"""Tune a trained detector's two thresholds and compute its open-world metrics on held-out images."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import numpy as np
from scipy.stats import median_abs_deviation

from fiftyone_dualmem.core.arrays import IntArray
from fiftyone_dualmem.core.boxes import Boxes
from fiftyone_dualmem.core.classes import normalize_class_name
from fiftyone_dualmem.core.geometry import find_best_overlap
from fiftyone_dualmem.core.matching import MATCH_IOU, GroundTruth
from fiftyone_dualmem.core.progress import ProgressCallback
from fiftyone_dualmem.detection.detector import Detector, predict_queries
from fiftyone_dualmem.detection.inference import UNKNOWN, DetectionPipeline
from fiftyone_dualmem.evaluation.metrics.open_world import Benchmark, MetricValues
from fiftyone_dualmem.evaluation.metrics.protocols import get_protocol

if TYPE_CHECKING:
    from fiftyone_dualmem.detection.backends import Queries

METRIC_LABELS = {"known_map": "Known mAP", "u_ap": "U-AP", "u_f1": "U-F1", "u_pre": "U-PRE", "u_rec": "U-REC"}
_MIN_MATCH_COUNT = 20
_UNLIMITED_TOP_K = 10**6


@dataclass(frozen=True)
class Validation:
    """A network's queries on labeled images, on which any `PostprocessConfig` can be evaluated."""

    truth: Boxes
    queries: Mapping[int, "Queries"]

    @classmethod
    def from_detector(cls, detector: Detector, truth: Boxes, on_progress: ProgressCallback) -> "Validation":
        queries = {}
        for row, image_queries in predict_queries(detector.backend, truth.images.path):
            queries[row] = image_queries
            on_progress("Validating", len(queries), len(truth.images))
        return cls(truth, queries)

    def predict_boxes(self, detector: Detector) -> Boxes:
        images = self.truth.images
        detections = {
            row: detector.select_detections(queries, images.size[row]) for row, queries in self.queries.items()
        }
        return DetectionPipeline(detector).collect_boxes(images, detections, None)

    def _get_ground_truth(self, detector: Detector) -> GroundTruth:
        return GroundTruth(self.truth, detector.config.classes, np.ones(len(self.truth.images), dtype=bool))

    def find_min_known(self, detector: Detector) -> float:
        """Return the class probability threshold with the best F1 on the known objects. Other labels are ignored."""
        config = detector.config
        class_indices = {normalize_class_name(name): n for n, name in enumerate(config.classes)}

        def compute_group_keys(boxes: Boxes) -> IntArray:
            return boxes.image_index * len(class_indices) + np.array(
                [class_indices[normalize_class_name(label)] for label in boxes.label], int
            )

        all_known = replace(config, postprocessing=replace(config.postprocessing, min_known=-1))
        predictions = self.predict_boxes(replace(detector, config=all_known))
        predictions = predictions[np.argsort(-predictions.confidence)]
        known = self.truth[self._get_ground_truth(detector).known]
        overlap, _ = find_best_overlap(
            predictions.xyxy, compute_group_keys(predictions), known.xyxy, compute_group_keys(known)
        )
        true_positives = np.cumsum(overlap >= MATCH_IOU)
        if true_positives.max(initial=0) < _MIN_MATCH_COUNT:
            return config.postprocessing.min_known
        best_index = int(np.argmax(true_positives / (np.arange(1, len(true_positives) + 1) + len(known))))
        return round(float(predictions.confidence[best_index : best_index + 2].mean()), 4)

    def find_min_ips(self, detector: Detector) -> float:
        """Return the median IPS of the unknown candidates, mostly background, plus two robust standard deviations.

        No loss constrains the IPS of background, so its level differs between networks.
        """
        predictions = self.predict_boxes(replace(detector, top_k=_UNLIMITED_TOP_K))
        scores = predictions.confidence[predictions.label == UNKNOWN]
        if len(scores) < 10 * _MIN_MATCH_COUNT:
            return detector.config.postprocessing.min_ips
        threshold = np.median(scores) + 2 * median_abs_deviation(scores, scale="normal")
        return max(round(float(threshold), 4), detector.config.postprocessing.min_ips)

    def compute_metrics(self, detector: Detector) -> MetricValues:
        """Return the metrics. Those of unknown boxes are omitted if no novel object is labeled."""
        predictions = self.predict_boxes(detector)
        truth = self._get_ground_truth(detector)
        unknown = predictions.label == UNKNOWN
        values = Benchmark(predictions[~unknown], truth, truth.complete, get_protocol("default")).compute_metrics(
            predictions[unknown]
        )
        return {name: values[name] for name in METRIC_LABELS if name == "known_map" or truth.novel.any()}
