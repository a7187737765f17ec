import numpy as np
import pytest
from helpers import make_boxes
from hypothesis import given
from hypothesis import strategies as st
from pycocotools import mask

from fiftyone_dualmem import DualMemError
from fiftyone_dualmem.core import geometry
from fiftyone_dualmem.core.arrays import to_object_array
from fiftyone_dualmem.core.classes import SPLITS, find_voc_images, resolve_known_classes
from fiftyone_dualmem.core.matching import GroundTruth, tag_by_iou
from fiftyone_dualmem.core.prefilter import Prefilter

BOX = [0, 0, 10, 10]


@pytest.mark.parametrize(
    ("objects", "complete", "tag", "match"),
    [
        ([("kite", [0, 0, 10, 5], 0), ("cat", BOX, 0)], True, "pos", 0),  # IoU 0.5 with a novel object has priority
        ([("kite", [0, 0, 10, 4.9], 0), ("cat", [0, 0, 10, 5], 0)], True, "known", 1),
        ([("kite", [0, 0, 10, 3], 0)], True, "amb", 0),
        ([("kite", [0, 0, 10, 2.9], 0)], True, "neg", -1),
        ([], True, "neg", -1),
        ([("kite", BOX, 1)], True, "amb", -1),  # a crowd is not an object
        ([("cat", [0, 0, 90, 6], 1)], True, "amb", -1),
        ([("cat", [0, 0, 90, 4], 1)], True, "neg", -1),
        ([("cat", [0, 0, 90, 90], 1), ("kite", BOX, 0)], True, "pos", 1),
        ([("cat", BOX, 0)], False, "known", 0),
        ([("cat", [0, 0, 10, 4], 0)], False, "", -1),
        ([], False, "", -1),
    ],
)
def test_tag_priority(objects, complete, tag, match):
    truth = make_boxes([t[1] for t in objects], [t[0] for t in objects], iscrowd=[t[2] for t in objects])
    tags = tag_by_iou(make_boxes([BOX]), GroundTruth(truth, ["cat"], np.array([complete])))
    assert (tags.tag[0], tags.match[0]) == (tag, match)


@given(st.integers(0, 10**6), st.integers(0, 30), st.integers(0, 30))
def test_best_overlap_agrees_with_pycocotools(seed, n, m):
    rng = np.random.default_rng(seed)
    a, b = rng.uniform(0, 20, (n, 4)), rng.uniform(0, 20, (m, 4))
    keys_a, keys_b = rng.integers(0, 4, n), rng.integers(0, 4, m)
    iou_matrix = np.reshape(mask.iou(a, b, [0] * m), (n, m)) * (keys_a[:, None] == keys_b)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(geometry, "_PAIR_CHUNK_SIZE", 17)
        best_iou, best_indices = geometry.find_best_overlap(geometry.to_xyxy(a), keys_a, geometry.to_xyxy(b), keys_b)
    assert best_iou == pytest.approx(iou_matrix.max(axis=1, initial=0))
    assert list(best_indices) == [row.argmax() if row.any() else -1 for row in iou_matrix]


def test_benchmark_split_sizes():
    assert [len(set(classes)) for classes in SPLITS.values()] == [20, 40, 60, 80, 19, 40, 60, 80]
    assert set(SPLITS["m-owodb/t4"]) == set(SPLITS["s-owodb/t4"])


def test_known_classes_accept_voc_and_coco_names():
    assert resolve_known_classes("TVMonitor, dining_table,Sofa", ["tv", "diningtable", "couch"]) == (
        "couch",
        "dining table",
        "tv",
    )


@pytest.mark.parametrize(
    ("classes", "message"),
    [(["persn"], "'persn'.*nearest is 'person'"), ("m-owodb/t5", "no split"), ("", "`known_classes` is empty")],
)
def test_invalid_known_classes_raise(classes, message):
    with pytest.raises(DualMemError, match=message):
        resolve_known_classes(classes, ["person", "kite"])


def test_voc_images_require_voc_stems_and_labels():
    stems, image = to_object_array(["000001", "2008_000002", "000000000003"]), np.array([0, 2])
    assert list(find_voc_images(stems, image, to_object_array(["sofa", "kite"]))) == [True, True, False]
    assert not find_voc_images(stems, image, to_object_array(["kite", "kite"])).any()


def test_prefilter_ranks_unknown_boxes_per_image():
    labels, confidence = ["cat", "unknown", "Unknown", "unknown", "unknown"], [0.9, 0.2, 0.4, 0.3, 0.05]
    boxes = make_boxes([BOX] * 5, labels, [0, 0, 0, 0, 1], confidence, images=2)
    assert list(Prefilter(top_k=2).get_passing_mask(boxes)) == [False, False, True, True, True]
    assert list(Prefilter(min_confidence=0.3).get_passing_mask(boxes)) == [False, False, True, True, False]
