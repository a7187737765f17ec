"""Train the small UN-DETR on generated images, as rows of the paper's Table 3, and evaluate it on other images.

Six classes are labeled, and three are not. Each row is compared with the same network using its class confidence
instead of the IPS, at the threshold with the best U-F1 on a third set. The IPS keeps the threshold from training, which
uses no label of an unknown object.
"""

import argparse
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
from tabulate import tabulate

from fiftyone_dualmem.demo import generate
from fiftyone_dualmem.detection.detector import Detector, open_detector
from fiftyone_dualmem.detection.trainer import DetectorTrainer
from fiftyone_dualmem.detection.validation import METRIC_LABELS, Validation
from fiftyone_dualmem.detectors.recipe import ROWS, get_recipe
from fiftyone_dualmem.io.ingest import directory
from fiftyone_dualmem.io.ingest.alignment import ImportOptions

KNOWN_CLASSES = ("car", "house", "tree", "balloon", "mushroom", "snowman")
SPLITS = {"training": (600, 1), "tuning": (150, 2), "test": (400, 3)}


def discard_progress(*_):
    pass


def load_split(output_directory, name):
    if not (output_directory / name / "annotations.json").exists():
        generate(output_directory / name, *SPLITS[name])
    return directory.read_truth(
        [output_directory / name / "annotations.json"],
        directory.read_images(output_directory / name / "images", None),
        ImportOptions(),
    )


def train_detector(output_directory, row, truth):
    config = get_recipe("small", row)
    seconds = [time.perf_counter()]
    pretrained_directory = output_directory / f"pretrained-{'all' if row == 'plain-nms' else row}"
    if config.pretraining:
        DetectorTrainer(pretrained_directory, replace(config, nms="ips"), discard_progress).pretrain_network(
            truth.boxes.images
        )
    seconds.append(time.perf_counter())
    DetectorTrainer(output_directory / row, config, discard_progress).train_network(
        truth.boxes, KNOWN_CLASSES, truth.source.categories, pretrained_directory
    )
    return open_detector(output_directory / row), np.diff([*seconds, time.perf_counter()]) / 60


def with_class_confidence(validation: Validation) -> Validation:
    return replace(
        validation,
        queries={
            index: queries._replace(ips=queries.probability.max(axis=1))
            for index, queries in validation.queries.items()
        },
    )


def with_threshold(detector: Detector, threshold) -> Detector:
    postprocessing = replace(detector.config.postprocessing, min_ips=threshold)
    return replace(detector, config=replace(detector.config, postprocessing=postprocessing))


def main(output_directory, rows, test_split):
    training, tuning, test = (load_split(output_directory, name) for name in ("training", "tuning", test_split))
    table = []
    for row in rows:
        detector, minutes = train_detector(output_directory, row, training)
        tune, validation = (
            Validation.from_detector(detector, truth.boxes, discard_progress) for truth in (tuning, test)
        )
        baseline = with_class_confidence(tune)
        best = max(
            (with_threshold(detector, threshold) for threshold in np.geomspace(0.005, 0.5, 40)),
            key=lambda candidate: baseline.compute_metrics(candidate)["u_f1"],
        )
        for score, metrics in (
            ("IPS", validation.compute_metrics(detector)),
            ("class confidence", with_class_confidence(validation).compute_metrics(best)),
        ):
            table.append([row, score, *(100 * (metrics[name] or 0) for name in METRIC_LABELS), *minutes])
    headers = ["Row", "Score", *METRIC_LABELS.values(), "Pretraining, min", "Training, min"]
    print(tabulate(table, headers, "github", floatfmt=".1f"))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path, help="the directory for images and models, which reruns reuse")
    parser.add_argument("--rows", nargs="*", choices=ROWS, default=["all", "no-pretraining"], help="none for all nine")
    parser.add_argument("--on", choices=("test", "tuning"), default="test")
    args = parser.parse_args()
    main(args.out, args.rows or ROWS, args.on)
