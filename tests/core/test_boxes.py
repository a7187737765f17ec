import numpy as np
import pytest
import torch
import torchvision
from helpers import make_boxes

from fiftyone_dualmem.core.geometry import apply_nms, to_xyxy


def test_get_flag_reads_present_and_optional_columns():
    boxes = make_boxes([[0, 0, 10, 10]] * 2, iscrowd=[0, 1], custom=[1, 0])
    assert boxes.get_flag("iscrowd").tolist() == [False, True]
    assert boxes.get_flag("custom").tolist() == [True, False]
    assert boxes.get_flag("model").tolist() == [False, False]


def test_get_flag_raises_on_undeclared_column():
    with pytest.raises(KeyError, match="'modle'"):
        make_boxes([[0, 0, 10, 10]], model=[1]).get_flag("modle")


@pytest.mark.parametrize("box_count", [0, 1, 200])
def test_nms_matches_torchvision(box_count):
    rng = np.random.default_rng(0)
    xyxy = to_xyxy(rng.uniform(5, 30, (box_count, 4)))
    scores = rng.random(box_count)
    expected = torchvision.ops.nms(torch.tensor(xyxy), torch.tensor(scores), 0.4)
    assert apply_nms(xyxy, scores, 0.4).tolist() == expected.tolist()
