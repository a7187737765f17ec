"""Open-world metrics on arrays: against manual calculation, pycocotools and a loop-based reference."""

import numpy as np
import pytest
from helpers import make_boxes
from hypothesis import given, settings
from hypothesis import strategies as st
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from fiftyone_dualmem.core.errors import DualMemError
from fiftyone_dualmem.core.geometry import to_xywh
from fiftyone_dualmem.core.matching import GroundTruth, tag_by_iou
from fiftyone_dualmem.evaluation.metrics.open_world import Benchmark, compute_box_precision
from fiftyone_dualmem.evaluation.metrics.protocols import PROTOCOLS, get_protocol
from fiftyone_dualmem.evaluation.metrics.stream import EvaluationSet

KNOWN = ("car", "cat")
A, B, C, D, BACKGROUND_BOX = ([x, 0, x + 10, 10] for x in (0, 20, 40, 60, 80))
with_seeds = given(st.integers(0, 2**32))


def compute_metrics(boxes, objects, protocol="default", complete=True):
    images = np.ones(len(boxes.images), dtype=bool)
    unknown = boxes.label == "unknown"
    benchmark = Benchmark(
        boxes[~unknown], GroundTruth(objects, KNOWN, images & complete), images, get_protocol(protocol)
    )
    return benchmark.compute_metrics(boxes[unknown])


def test_metrics_match_manual_calculation():
    objects = make_boxes([A, B, C, D], ["car", "kite", "kite", "vase"])
    labels = ["car"] * 3 + ["unknown"] * 3
    boxes = make_boxes([C, A, C, BACKGROUND_BOX, B, B], labels, confidence=[0.9, 0.8, 0.7, 0.9, 0.8, 0.7])
    expected = {"known_map": 1 / 2, "u_recall": 1 / 3, "wi": 1 / 2, "a_ose": 2, "u_f1": 1 / 3, "u_pre": 1 / 3}
    expected |= {"u_rec": 1 / 3, "udr": 2 / 3, "udp": 1 / 2}
    assert compute_metrics(boxes, objects) == pytest.approx(expected | {"u_ap": 34 / 101 / 2})
    assert compute_metrics(boxes, objects, "prob") == pytest.approx(expected | {"u_ap": 4 / 11 / 2, "known_map": 1 / 4})
    assert compute_metrics(boxes, objects, "ore") == pytest.approx(expected | {"u_ap": 1 / 3 / 2, "known_map": 1 / 4})
    assert compute_metrics(boxes, objects, "uod") == pytest.approx(expected | {"u_ap": 4 / 11 / 2, "a_ose": 1})
    assert compute_box_precision(np.array(["pos", "pos", "neg", "known", "amb", ""])) == 1 / 2


@pytest.mark.parametrize(
    ("box", "attrs", "recalls"),
    [
        pytest.param([0, 0, 10, 5], {}, [1, 0, 0, 1], id="an overlap of exactly one half"),
        pytest.param([0, 0, 10, 4.8], {}, [0, 0, 0, 1], id="pixels counted inclusively"),
        pytest.param([0, 0, 10, 5.04], {}, [1, 0, 0, 1], id="corners rounded to one decimal"),
        pytest.param(A, {"times_listed": [3]}, [1, 1 / 3, 1 / 3, 1], id="an image listed three times"),
        pytest.param(A, {"times_listed": [None]}, [1, 1, 1, 1], id="an image listed once"),
        pytest.param(A, {"iscrowd": [1]}, [None, 1, 1, 1], id="a crowd"),
        pytest.param(A, {"difficult": [1]}, [1, None, None, 1], id="a difficult object"),
    ],
)
def test_protocol_edge_cases(box, attrs, recalls):
    actual = [compute_metrics(make_boxes(box), make_boxes(A, "kite", **attrs), name)["u_recall"] for name in PROTOCOLS]
    assert actual == pytest.approx(recalls)


@pytest.mark.parametrize(
    ("protocol", "known_map"), [("default", 1), ("ore", 1), ("uod", (1 + (51 + 50 * 2 / 3) / 101) / 2)]
)
def test_difficult_known_object_is_ignored_except_by_uod(protocol, known_map):
    objects = make_boxes([A, B, C], ["car", "car", "cat"], difficult=[1, 0, 0])
    boxes = make_boxes([A, A, B, C], ["car", "car", "car", "cat"])
    assert compute_metrics(boxes, objects, protocol)["known_map"] == pytest.approx(known_map)


@pytest.mark.parametrize(("protocol", "precision"), [("default", 1), ("prob", 1 / 2), ("uod", 1)])
def test_false_positives_on_known_only_images_depend_on_protocol(protocol, precision):
    objects = make_boxes([A, A, B], ["kite", "car", "cat"], image=[0, 1, 1], images=2)
    boxes = make_boxes([A, D, A, B], ["unknown", "unknown", "car", "cat"], image=[0, 1, 1, 1], images=2)
    actual = compute_metrics(boxes, objects, protocol, complete=np.array([True, False]))
    assert (actual["u_pre"], actual["known_map"]) == pytest.approx((precision, 1))


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_undefined_metrics_are_none(protocol):
    assert {v for n, v in compute_metrics(make_boxes([]), make_boxes([]), protocol).items() if n != "a_ose"} == {None}
    unranked = make_boxes([A, B], ["car", "unknown"], confidence=np.nan)
    actual = compute_metrics(unranked, make_boxes([A, B], ["car", "kite"]), protocol)
    assert [actual[name] for name in ("known_map", "wi", "u_ap", "u_recall")] == [None, None, None, 1]


def test_misspelled_protocol_gets_suggestion():
    with pytest.raises(DualMemError, match="nearest is 'prob'"):
        get_protocol("porb")


def generate_boxes(seed, difficult=0.15):
    """Return (boxes, objects), dense on a coarse grid, so that ties and competing matches are common."""
    rng = np.random.default_rng(seed)
    image_count = 3

    def sample_boxes(count, labels, **attrs):
        corner, image = rng.integers(0, 3, (count, 2)), np.sort(rng.integers(0, image_count, count))
        xyxy = np.hstack([corner, corner + rng.integers(3, 7, (count, 2))]) * 2
        return make_boxes(
            xyxy, rng.choice(labels, count).tolist(), image, rng.integers(1, 12, count) / 16, image_count, **attrs
        )

    count = rng.integers(1, 30)
    objects = sample_boxes(
        count, [*KNOWN, "kite", "vase"], iscrowd=rng.random(count) < 0.15, difficult=rng.random(count) < difficult
    )
    objects = objects.with_attrs(times_listed=rng.integers(1, 4, image_count)[objects.image_index])
    return sample_boxes(rng.integers(1, 60), [*KNOWN, "unknown", "unknown", "other"]), objects


def to_coco(boxes):
    xywh = to_xywh(boxes.xyxy).tolist()
    rows = zip(boxes.image_index, xywh, boxes.label, boxes.confidence, boxes.get_flag("iscrowd"), strict=True)
    index = COCO()
    index.dataset = {
        "images": [{"id": number} for number in range(len(boxes.images))],
        "categories": [{"id": number} for number in range(len(KNOWN))],
        "annotations": [
            {
                "id": number,
                "image_id": image_id,
                "bbox": box,
                "area": 1,
                "category_id": KNOWN.index(label),
                "score": score,
                "iscrowd": crowd,
            }
            for number, (image_id, box, label, score, crowd) in enumerate(rows, 1)
            if label in KNOWN
        ],
    }
    index.createIndex()
    return index


def compute_coco_stats(boxes, objects):
    evaluation = COCOeval(to_coco(objects), to_coco(boxes), "bbox")
    evaluation.evaluate()
    evaluation.accumulate()
    evaluation.summarize()
    return [None if value < 0 else value for value in evaluation.stats[:2]]


@with_seeds
def test_known_map_matches_pycocotools(seed):
    boxes, objects = generate_boxes(seed, difficult=0)
    actual = [compute_metrics(boxes, objects, protocol)["known_map"] for protocol in ("uod", "default")]
    assert actual == pytest.approx(compute_coco_stats(boxes, objects))


def test_only_uod_limits_detections_to_100():
    boxes, objects = make_boxes([BACKGROUND_BOX] * 100 + [A], "car"), make_boxes(A, "car")
    assert compute_metrics(boxes, objects, "uod")["known_map"] == compute_coco_stats(boxes, objects)[0] == 0
    assert compute_metrics(boxes, objects)["known_map"] == pytest.approx(1 / 101)


@with_seeds
def test_default_u_recall_matches_report(seed):
    boxes, objects = generate_boxes(seed)
    complete = np.array([True, False, True])
    truth = GroundTruth(objects, KNOWN, complete)
    unknown = boxes[(boxes.label == "unknown") & complete[boxes.image_index]]
    tags = tag_by_iou(unknown, truth)
    evaluation_set = EvaluationSet(
        unknown.with_attrs(tag=tags.tag, match=tags.match),
        complete,
        objects.count_per_image(truth.novel),
        np.arange(len(complete)),
    )
    expected = evaluation_set.compute_metrics(np.zeros(len(unknown), dtype=bool))["u_recall"]
    assert compute_metrics(boxes, objects, complete=complete)["u_recall"] == (expected and expected.value)


def compute_reference_metrics(boxes, objects, protocol):
    """Follow a published evaluator's steps, one box at a time, in its coordinate convention."""
    is_voc = protocol != "uod"
    shift = np.array([1, 1, 0, 0]) * is_voc
    object_classes = [c if c in KNOWN else "unknown" for c in objects.label]
    is_difficult = objects.get_flag("difficult") & is_voc
    repeat_counts = dict(zip(objects.image_index, objects.attrs["times_listed"], strict=True))
    listed = [i for i in range(len(boxes.images)) for _ in range(repeat_counts.get(i, 1) if is_voc else 1)]
    listed = [
        i for i in listed if is_voc or any(k == "unknown" for k in np.array(object_classes)[objects.image_index == i])
    ]

    def find_overlaps(row, name):
        values, a = {}, boxes.xyxy[row] + shift
        for j, b in enumerate(objects.xyxy + shift):
            if objects.image_index[j] == boxes.image_index[row] and object_classes[j] == name:
                intersection = np.clip(np.minimum(a[2:], b[2:]) - np.maximum(a[:2], b[:2]) + 1, 0, None).prod()
                values[j] = intersection / ((a[2:] - a[:2] + 1).prod() + (b[2:] - b[:2] + 1).prod() - intersection)
        return {j: value for j, value in values.items() if value > 0.5}

    def evaluate_class(labels, name):
        rows = [r for r in range(len(boxes)) if boxes.label[r] in labels for i in listed if i == boxes.image_index[r]]
        total = sum(
            object_classes[j] == name and not is_difficult[j] and objects.image_index[j] == i
            for j in range(len(object_classes))
            for i in listed
        )
        matched_objects, detection_count, error_count, steps = set(), 0, 0, []
        for row in sorted(rows, key=lambda r: -boxes.confidence[r]):
            ious = find_overlaps(row, name)
            best = max(ious, key=ious.get, default=None)
            if best is None or not is_difficult[best]:
                detection_count += 1
                matched_objects |= {best} - {None}
            error_count += bool(find_overlaps(row, "unknown"))
            steps.append(
                (
                    len(matched_objects) / max(total, 1),
                    len(matched_objects) / max(detection_count, 1),
                    detection_count,
                    error_count,
                )
            )
        recalls = np.arange(1, total + 1) / total if protocol == "ore" else np.arange(0, 1.1, 0.1)
        ap = np.mean([max((p for r, p, *_ in steps if r >= level), default=0) for level in recalls]) if total else 0
        return {
            "rows": rows,
            "total": total,
            "taken": matched_objects,
            "seen": detection_count,
            "wrong": error_count,
            "steps": steps,
            "ap": ap,
        }

    def compute_fraction(numerator, denominator):
        return numerator / denominator if denominator else None

    known, novel, known_on_novel = (
        [evaluate_class([c], c) for c in KNOWN],
        evaluate_class(["unknown"], "unknown"),
        evaluate_class(KNOWN, "unknown"),
    )
    wi_steps = [min(c["steps"], key=lambda step: abs(step[0] - 0.8)) for c in known if c["steps"]]
    located = novel["taken"] | {
        j for row in known_on_novel["rows"] for j in find_overlaps(row, "unknown") if not is_difficult[j]
    }
    values = {
        "u_recall": compute_fraction(len(novel["taken"]), novel["total"]),
        "u_pre": compute_fraction(len(novel["taken"]), novel["seen"]),
        "u_ap": novel["ap"] if novel["total"] else None,
        "wi": compute_fraction(sum(wi_step[3] for wi_step in wi_steps), sum(wi_step[2] for wi_step in wi_steps)),
        "a_ose": (known_on_novel["wrong"] if is_voc else len(known_on_novel["taken"])) if listed else None,
        "udr": compute_fraction(len(located), novel["total"]),
        "udp": compute_fraction(len(novel["taken"]), len(located)),
    }
    if is_voc and any(c["total"] for c in known):
        values["known_map"] = np.mean([c["ap"] for c in known])
    return values


@pytest.mark.parametrize("protocol", ["prob", "ore", "uod"])
@settings(max_examples=40)
@with_seeds
def test_published_protocol_matches_loop_reference(protocol, seed):
    boxes, objects = generate_boxes(seed)
    expected, actual = compute_reference_metrics(boxes, objects, protocol), compute_metrics(boxes, objects, protocol)
    assert {name: actual[name] for name in expected} == pytest.approx(expected)
