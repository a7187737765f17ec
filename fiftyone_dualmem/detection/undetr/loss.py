"""The loss of UN-DETR (equations 1 to 8 of its paper), which supervises the instance presence score (IPS).

The matching, focal and box losses are those of `transformers`.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torchvision.ops import box_convert, generalized_box_iou_loss
from transformers.loss.loss_deformable_detr import DeformableDetrHungarianMatcher, DeformableDetrImageLoss

from fiftyone_dualmem.detectors.recipe import TrainingConfig

Target = dict[str, Tensor]
"""One image's `class_labels` (n,) and `boxes` (n, 4) as in `Stage`; in pretraining also `vectors` (n, d)."""
Match = tuple[Tensor, Tensor]
"""Query indices, and the index of each one's object."""

WEIGHTS = {"loss_ips": 3, "loss_ce": 2, "loss_bbox": 5, "loss_giou": 2, "loss_selection": 2, "loss_imitation": 1}
GOOD_GIOU = 0.6  # tau
POOR_IPS = 0.5  # C

_matcher = DeformableDetrHungarianMatcher(class_cost=2, bbox_cost=5, giou_cost=2)


@dataclass(frozen=True)
class Stage:
    """The predictions of the encoder or of one decoder layer, for a batch of b images with q queries each."""

    logits: Tensor  # (b, q, classes)
    boxes: Tensor  # (b, q, 4) normalized cxcywh
    presence: Tensor  # (b, q): the IPS before its sigmoid
    queries: Tensor | None = None  # (b, q, width)


def match_queries(logits: Tensor, boxes: Tensor, target: Target, matching_count: int) -> list[Match]:
    """Run Hungarian matching on one image `matching_count` times, each time on the queries that are still unmatched."""
    unmatched_mask = torch.ones(len(boxes), dtype=torch.bool)
    matches = []
    for _ in range(matching_count):
        rows = unmatched_mask.nonzero()[:, 0]
        outputs = {"logits": logits[None, rows], "pred_boxes": boxes[None, rows]}
        if len(rows) and len(target["boxes"]):
            queries, objects = _matcher(outputs, [target])[0]
        else:
            queries = objects = rows[:0]
        matches.append((rows[queries], objects))
        unmatched_mask[rows[queries]] = False
    return matches


@torch.no_grad()
def compute_ips_targets(
    logits: Tensor, boxes: Tensor, target: Target, matches: Sequence[Match], giou_weight: float
) -> tuple[Tensor, Tensor]:
    """Return the supervised queries, and their targets: alpha GIoU + beta P_f where GIoU > tau, and C elsewhere.

    P_f, the probability of any known class, is the sum of the class sigmoids, up to 1.
    """
    queries, objects = map(torch.cat, zip(*matches, strict=True))
    predicted = box_convert(boxes[queries], "cxcywh", "xyxy")
    labeled = box_convert(target["boxes"][objects], "cxcywh", "xyxy")
    giou = 1 - generalized_box_iou_loss(predicted, labeled)
    foreground = logits[queries].sigmoid().sum(dim=1).clamp(max=1)
    return queries, torch.where(giou > GOOD_GIOU, giou_weight * giou + (1 - giou_weight) * foreground, POOR_IPS)


def compute_stage_losses(
    stage: Stage, targets: Sequence[Target], config: TrainingConfig, distilled: Tensor | None = None
) -> Target:
    """Return the unweighted loss terms of one stage, each divided by the number of objects."""
    is_encoder = stage.queries is None
    object_count = max(sum(len(target["boxes"]) for target in targets), 1)
    images = list(zip(stage.logits, stage.boxes, targets, strict=True))
    matches = [match_queries(*image, config.matchings) for image in images]
    first_matches = [image_matches[0] for image_matches in matches]  # the later matchings supervise only the IPS
    detr_loss = DeformableDetrImageLoss(_matcher, stage.logits.shape[-1], focal_alpha=0.25, losses=[])
    outputs = {"logits": stage.logits, "pred_boxes": stage.boxes}
    losses = detr_loss.loss_labels(outputs, targets, first_matches, object_count) | detr_loss.loss_boxes(
        outputs, targets, first_matches, object_count
    )
    if is_encoder and not config.unbiased:
        detr_loss.num_classes = 1
        class_agnostic_targets = [{"class_labels": 0 * target["class_labels"]} for target in targets]
        focal = detr_loss.loss_labels(
            {"logits": stage.presence[..., None]}, class_agnostic_targets, first_matches, object_count
        )
        losses["loss_selection"] = focal["loss_ce"]
    else:
        giou_weight = config.encoder_giou_weight if is_encoder else config.giou_weight
        ips_targets = [
            compute_ips_targets(*image, image_matches, giou_weight)
            for image, image_matches in zip(images, matches, strict=True)
        ]
        errors = [
            presence[rows].sigmoid() - ips for presence, (rows, ips) in zip(stage.presence, ips_targets, strict=True)
        ]
        losses["loss_ips"] = torch.cat(errors).abs().sum() / object_count
    if distilled is not None:
        errors = [
            predicted[i] - target["vectors"][j]
            for predicted, target, (i, j) in zip(distilled, targets, first_matches, strict=True)
        ]
        losses["loss_imitation"] = torch.cat(errors).abs().mean(dim=1).sum() / object_count
    return losses


def compute_total_loss(
    stages: Sequence[Stage], targets: Sequence[Target], config: TrainingConfig, distilled: Tensor | None
) -> Tensor:
    """Return the weighted loss. `distilled` (b, q, d) is the last stage's prediction of the critic's embeddings."""
    terms = [
        compute_stage_losses(stage, targets, config, distilled if stage is stages[-1] else None) for stage in stages
    ]
    return torch.stack([WEIGHTS[name] * value for losses in terms for name, value in losses.items()]).sum()
