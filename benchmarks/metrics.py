"""Time the open-world metrics against pycocotools, on the same generated boxes.

    python benchmarks/metrics.py [--images 2000]

Both start from boxes in memory. pycocotools does the minimum that gives the same known mAP: one area range, one
detection limit, and only the protocol's IoU thresholds. Building its index is not timed. Ours computes all metrics.
"""

import argparse
import contextlib
import io
import time

import numpy as np
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from fiftyone_dualmem.core.arrays import to_object_array
from fiftyone_dualmem.core.boxes import Boxes, Images
from fiftyone_dualmem.core.classes import SPLITS
from fiftyone_dualmem.core.geometry import to_xywh, to_xyxy
from fiftyone_dualmem.core.matching import GroundTruth
from fiftyone_dualmem.evaluation.metrics.open_world import Benchmark
from fiftyone_dualmem.evaluation.metrics.protocols import PROTOCOLS, MatchingRules

KNOWN_CLASSES = SPLITS["m-owodb/t1"]
LABELS = to_object_array([*KNOWN_CLASSES, "unknown"])
OBJECTS, BOXES = 7, 100  # per image, as in COCO and from a DETR


def generate(image_count: int) -> tuple[Boxes, Boxes]:
    """Return (boxes, truth). Half of the boxes are unknown, and a third overlap an object, most with its label."""
    rng = np.random.default_rng(0)
    names = to_object_array(map(str, range(image_count)))
    images = Images(names, names, np.full((image_count, 2), 640.0))

    def sample_boxes(per_image: int) -> Boxes:
        box_count = image_count * per_image
        xyxy = to_xyxy(np.hstack([rng.uniform(0, 440, (box_count, 2)), rng.uniform(30, 200, (box_count, 2))]))
        label = LABELS[rng.integers(0, 2 * len(KNOWN_CLASSES), box_count).clip(max=len(KNOWN_CLASSES))]
        return Boxes(images, np.repeat(np.arange(image_count), per_image), xyxy, label, rng.random(box_count))

    boxes, truth = sample_boxes(BOXES), sample_boxes(OBJECTS)
    matched_rows = np.flatnonzero(rng.random(len(boxes)) < 1 / 3)
    object_rows = boxes.image_index[matched_rows] * OBJECTS + rng.integers(0, OBJECTS, len(matched_rows))
    boxes.xyxy[matched_rows] = truth.xyxy[object_rows] + rng.uniform(-12, 12, (len(matched_rows), 4))
    boxes.label[matched_rows] = np.where(
        rng.random(len(matched_rows)) < 0.8, truth.label[object_rows], boxes.label[matched_rows]
    )
    return boxes, truth


def to_coco(boxes: Boxes) -> COCO:
    category_ids = {label: index for index, label in enumerate(LABELS)}
    coco = COCO()
    rows = zip(
        boxes.image_index.tolist(), to_xywh(boxes.xyxy).tolist(), boxes.label, boxes.confidence.tolist(), strict=True
    )
    coco.dataset = {
        "images": [{"id": index} for index in range(len(boxes.images))],
        "categories": [{"id": index} for index in category_ids.values()],
        "annotations": [
            {
                "id": index,
                "image_id": image,
                "bbox": box,
                "area": 1,
                "category_id": category_ids[label],
                "score": score,
                "iscrowd": 0,
            }
            for index, (image, box, label, score) in enumerate(rows, 1)
        ],
    }
    coco.createIndex()
    return coco


def run_pycocotools(boxes: Boxes, truth: Boxes, rules: MatchingRules) -> tuple[float, float]:
    with contextlib.redirect_stdout(io.StringIO()):
        evaluation = COCOeval(to_coco(truth), to_coco(boxes), "bbox")
        settings = evaluation.params
        settings.iouThrs, settings.areaRng, settings.maxDets = np.array(rules.ious), settings.areaRng[:1], [BOXES]
        start = time.perf_counter()
        evaluation.evaluate()
        evaluation.accumulate()
    return time.perf_counter() - start, float(evaluation.eval["precision"][:, :, : len(KNOWN_CLASSES)].mean())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--images", type=int, default=2000)
    boxes, truth = generate(parser.parse_args().images)
    print(f"{len(boxes):,} boxes and {len(truth):,} objects on {len(boxes.images):,} images")
    images = np.ones(len(boxes.images), dtype=bool)
    for protocol in PROTOCOLS.values():
        start = time.perf_counter()
        unknown_mask = boxes.label == "unknown"
        metrics = Benchmark(
            boxes[~unknown_mask], GroundTruth(truth, KNOWN_CLASSES, images), images, protocol
        ).compute_metrics(boxes[unknown_mask])
        seconds = time.perf_counter() - start
        line = f"{protocol.name:8} {seconds:6.2f} s, known mAP {metrics['known_map']:.6f}"
        if protocol.known.allows_next_best:
            peer_seconds, known_map = run_pycocotools(boxes, truth, protocol.known)
            line += f"; pycocotools {peer_seconds:6.2f} s, known mAP {known_map:.6f}; "
            line += f"{peer_seconds / seconds:.1f} times as fast"
        print(line, flush=True)


if __name__ == "__main__":
    main()
