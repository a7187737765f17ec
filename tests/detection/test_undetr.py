"""UN-DETR's matching and losses, on cases that are small enough to compute by hand."""

import itertools
import math
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageDraw

from fiftyone_dualmem.core.geometry import compute_iou
from fiftyone_dualmem.core.undetr import PostprocessConfig
from fiftyone_dualmem.detection.undetr.dataset import collate_examples
from fiftyone_dualmem.detection.undetr.loss import (
    Stage,
    compute_ips_targets,
    compute_stage_losses,
    compute_total_loss,
    match_queries,
)
from fiftyone_dualmem.detection.undetr.network import build_network
from fiftyone_dualmem.detection.undetr.selective_search import run_selective_search
from fiftyone_dualmem.detectors.recipe import ROWS, TrainingConfig, get_recipe

# One object, 0.4 on each side. The queries have its center, and 100%, 80%, 50% and 5% of its width.
TARGET = {"class_labels": torch.tensor([0]), "boxes": torch.tensor([[0.5, 0.5, 0.4, 0.4]])}
WIDTHS = (0.2, 0.4, 0.02, 0.32)
PROBABILITIES = ((0.1, 0.1), (0.5, 0.2), (0.1, 0.1), (0.2, 0.1))
IPS = (0.7, 0.6, 0.9, 0.5)


def make_stage(is_encoder=False):
    parts = (
        torch.tensor([PROBABILITIES]).logit(),
        torch.tensor([[[0.5, 0.5, w, 0.4] for w in WIDTHS]]),
        torch.tensor([IPS]).logit(),
    )
    return Stage(*(part.requires_grad_() for part in parts), None if is_encoder else torch.zeros(1, 4, 2))


def compute_focal_loss(probability, is_positive):
    return (
        0.25 * (1 - probability) ** 2 * -math.log(probability)
        if is_positive
        else 0.75 * probability**2 * -math.log(1 - probability)
    )


def test_matching_uses_best_unmatched_query():
    stage = make_stage()
    matches = match_queries(stage.logits[0], stage.boxes[0], TARGET, 5)
    assert [queries.tolist() for queries, _ in matches] == [[1], [3], [0], [2], []]


@given(st.integers(0, 10_000))
def test_matchings_minimize_cost(seed):
    rng = np.random.default_rng(seed)
    probability, boxes, object_boxes = (
        rng.uniform(0.05, 0.9, (5, 2)),
        rng.uniform(0.2, 0.6, (5, 4)),
        rng.uniform(0.2, 0.6, (2, 4)),
    )

    def compute_cost(q, t):
        a, b = (np.concatenate([box[:2] - box[2:] / 2, box[:2] + box[2:] / 2]) for box in (boxes[q], object_boxes[t]))
        union = (boxes[q, 2:].prod() + object_boxes[t, 2:].prod()) / (1 + compute_iou(a, b))
        hull = (np.maximum(a[2:], b[2:]) - np.minimum(a[:2], b[:2])).prod()
        by_class = compute_focal_loss(probability[q, t], True) - compute_focal_loss(probability[q, t], False)
        return 2 * by_class + 5 * abs(boxes[q] - object_boxes[t]).sum() - 2 * (compute_iou(a, b) - 1 + union / hull)

    target, free = {"class_labels": torch.tensor([0, 1]), "boxes": torch.tensor(object_boxes)}, {*range(5)}
    for queries, objects in match_queries(torch.tensor(probability).logit(), torch.tensor(boxes), target, 2):
        best = min(
            itertools.permutations(free, 2), key=lambda pair: compute_cost(pair[0], 0) + compute_cost(pair[1], 1)
        )
        assert tuple(queries[objects.argsort()].tolist()) == best
        free -= {*best}


@pytest.mark.parametrize(
    ("giou_weight", "expected"), [(0.6, (0.88, 0.6, 0.5)), (0, (0.7, 0.3, 0.5)), (1, (1, 0.8, 0.5))]
)
def test_ips_targets(giou_weight, expected):
    logits, boxes = make_stage().logits[0], make_stage().boxes[0]
    queries, ips = compute_ips_targets(logits, boxes, TARGET, match_queries(logits, boxes, TARGET, 3), giou_weight)
    assert queries.tolist() == [1, 3, 0] and ips.tolist() == pytest.approx(expected, abs=1e-5)


def test_losses_match_manual_computation():
    shifted = {**TARGET, "boxes": torch.tensor([[0.5, 0.5, 0.5, 0.4]])}  # GIoU 0.8 and 0.64 for the two matches
    by_class = sum(
        compute_focal_loss(p, (q, c) == (1, 0)) for q, row in enumerate(PROBABILITIES) for c, p in enumerate(row)
    )
    ips = abs(0.6 * 0.8 + 0.4 * 0.7 - 0.6) + abs(0.6 * 0.64 + 0.4 * 0.3 - 0.5)
    losses = {
        name: value.item() for name, value in compute_stage_losses(make_stage(), [shifted], TrainingConfig()).items()
    }
    assert losses == pytest.approx({"loss_ce": by_class, "loss_bbox": 0.1, "loss_giou": 0.2, "loss_ips": ips}, abs=1e-5)
    total = compute_total_loss([make_stage(True), make_stage()], [shifted], TrainingConfig(), None).item()
    assert total == pytest.approx(2 * (3 * ips + 2 * by_class + 5 * 0.1 + 2 * 0.2), abs=1e-4)


def test_second_matching_supervises_only_ips():
    stage = make_stage()
    losses = compute_stage_losses(stage, [{**TARGET, "boxes": TARGET["boxes"] + 0.01}], TrainingConfig())

    def compute_gradient_rows(*names):
        parts = (stage.logits, stage.boxes, stage.presence)
        gradients = torch.autograd.grad(sum(losses[n] for n in names), parts, retain_graph=True, materialize_grads=True)
        return [part[0].reshape(4, -1).any(dim=1).nonzero()[:, 0].tolist() for part in gradients], gradients[0][0]

    assert compute_gradient_rows("loss_ips")[0] == [[], [], [1, 3]]
    assert compute_gradient_rows("loss_bbox", "loss_giou")[0] == [[], [1], []]
    rows, by_class = compute_gradient_rows("loss_ce")
    assert rows == [[0, 1, 2, 3], [], []] and (by_class < 0).nonzero().tolist() == [[1, 0]]


def test_table_3_ablations():
    def compute_ips_loss(row, is_encoder):
        losses = compute_stage_losses(make_stage(is_encoder), [TARGET], get_recipe("paper", row))
        return round(losses["loss_ips"].item(), 4) if "loss_ips" in losses else None

    assert {row: (compute_ips_loss(row, True), compute_ips_loss(row, False)) for row in ROWS} == {
        "ips-class-only": (0.3, 0.3),
        "ips-box-only": (0.7, 0.7),
        "one-to-one": (0.28, 0.28),
        "one-to-three": (0.58, 0.58),
        "selection-by-class": (None, 0.38),
        "selection-box-only": (0.7, 0.38),
        **dict.fromkeys(["plain-nms", "no-pretraining", "all"], (0.38, 0.38)),
    }
    selection = compute_stage_losses(make_stage(True), [TARGET], get_recipe("paper", "selection-by-class"))[
        "loss_selection"
    ]
    assert selection.item() == pytest.approx(sum(compute_focal_loss(p, q == 1) for q, p in enumerate(IPS)), abs=1e-5)
    probabilities, xyxy = np.array([[0.3], [0.1]]), np.array([[0, 0, 10, 10], [0, 0, 10, 9.0]])
    kept = [
        PostprocessConfig(nms=get_recipe("paper", row).nms).select_queries(probabilities, xyxy, np.array([0.6, 0.7]))[0]
        for row in ROWS
    ]
    assert np.concatenate(kept).tolist() == [1] * 6 + [0, 1, 1]


@pytest.fixture(scope="module")
def network():
    torch.manual_seed(0)
    model = build_network(replace(get_recipe("small"), queries=10, backbone_rate=1e-5), classes=2)
    for head in (*model.ips, model.class_embed[-1], *(mlp.layers[-1] for mlp in model.bbox_embed)):
        torch.nn.init.normal_(head.weight, std=0.05)
    return model


def test_query_selection_ranks_by_ips_and_excludes_padding(network):
    batch = collate_examples([(torch.randn(3, 96, 96), TARGET), (torch.randn(3, 128, 192), TARGET)])
    starts = []
    with network.model.register_forward_hook(
        lambda _module, _inputs, outputs: starts.append(outputs.init_reference_points)
    ):
        encoder = network.compute_stages(batch["pixel_values"], batch["pixel_mask"])[0]
    for presence, boxes, start in zip(encoder.presence, encoder.boxes, starts[0], strict=True):
        assert torch.equal(boxes[presence.argsort(descending=True)[:10]], start) and (start < 1).all()
    assert (encoder.presence > -100).sum(dim=1).tolist() == [12 * 12 + 6 * 6, 16 * 24 + 8 * 12]


def test_ips_gradient_excludes_class_and_box_heads(network):
    stages = network.compute_stages(torch.randn(1, 3, 96, 96))
    network.zero_grad()
    sum(compute_stage_losses(stage, [TARGET], network.training_config)["loss_ips"] for stage in stages).backward()
    reached = {name for name, p in network.named_parameters() if p.grad is not None and p.grad.any()}
    assert {"ips.0.weight", "ips.1.weight", "model.backbone.model.layer2.0.conv1.weight"} <= reached
    assert any("encoder.layers.0" in name for name in reached) and any("decoder.layers.1" in name for name in reached)
    assert not any(
        part in name for name in reached for part in ("bbox_embed", "class_embed.0", "class_embed.1", "layer1")
    )
    assert network.class_embed[-1].weight.grad.any(dim=1).tolist() == [True, False, False]


def test_selective_search_finds_one_and_two_color_objects():
    image, object_boxes = Image.new("RGB", (400, 300), "grey"), np.array([[30, 40, 110, 120], [220, 120, 340, 260.0]])
    draw = ImageDraw.Draw(image)
    draw.ellipse(object_boxes[0].tolist(), "red")
    draw.rectangle(object_boxes[1].tolist(), "navy")
    draw.rectangle([220, 190, 340, 260], "blue")
    assert (compute_iou(object_boxes[:, None], run_selective_search(image, 8)).max(axis=1) > 0.8).all()
    assert len(run_selective_search(Image.new("RGB", (50, 40)), 8)) == 0
