"""The missing-label and label error rates of a training set, from its random check or else from labeled images."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from fiftyone_dualmem.core.arrays import BoolArray, FloatArray, IntArray, indices_to_mask
from fiftyone_dualmem.core.boxes import Boxes
from fiftyone_dualmem.core.classes import is_in_classes
from fiftyone_dualmem.core.defaults import MAX_MISSING_RATE
from fiftyone_dualmem.core.errors import format_count, format_names
from fiftyone_dualmem.core.geometry import find_best_overlap
from fiftyone_dualmem.core.matching import MATCH_IOU
from fiftyone_dualmem.core.verdicts import Verdict
from fiftyone_dualmem.filtering.api.class_names import list_known_classes
from fiftyone_dualmem.filtering.api.context import RunContext
from fiftyone_dualmem.review.api.state import get_pending_mask, read_completed_classes
from fiftyone_dualmem.storage.attributes import PROPOSAL
from fiftyone_dualmem.storage.checks import read_check
from fiftyone_dualmem.storage.promoted import Promotion
from fiftyone_dualmem.training_data.acceptance_sampling import AcceptancePlan
from fiftyone_dualmem.training_data.api.check import MIN_CHECKED_IMAGES, QualitySampleResults
from fiftyone_dualmem.training_data.api.coverage import count_boxes, find_confident_detections, find_exhaustive_images
from fiftyone_dualmem.training_data.api.labels import select_class_labels
from fiftyone_dualmem.training_data.api.pseudo_labels import evaluate_detections, match_same_class
from fiftyone_dualmem.training_data.estimators import (
    ClassEstimates,
    ProportionEstimate,
    estimate_error_rate,
    estimate_missing_rate,
    estimate_rate_from_labels,
)

_MIN_NOVEL_LABELS = 20  # needed for an estimate from labeled images


@dataclass(frozen=True)
class Quality:
    missing: ClassEstimates  # missing-label rates
    wrong: ClassEstimates  # label error rates
    method: str
    known_classes: tuple[str, ...] = ()
    is_lower_bound: bool = False  # boxes are left unreviewed or a class has no evidence, so more may be missing

    @property
    def summary(self) -> str:
        qualifier = "at least" if self.is_lower_bound else "about"
        missing = f"the set lacks {qualifier} {self.missing.overall} of the new classes' objects"
        if self.missing.overall is None:
            missing = "the set has no object of a new class"
        wrong = f"{self.wrong.overall} of their boxes are wrong"
        if self.wrong.overall is None:
            wrong = "none of their boxes was checked"
        summary = f"By {self.method}, {missing}, and {wrong}."
        if incomplete_known_classes := [name for name in self.incomplete_classes if name in self.known_classes]:
            summary += (
                f" It also lacks over {MAX_MISSING_RATE:.0%} of "
                f"{format_count(len(incomplete_known_classes), 'known class')}, where no "
                "labels cover them: `complete_classes` queues the detector's boxes there."
            )
        return summary

    @property
    def incomplete_classes(self) -> list[str]:
        """Return the classes above `MAX_MISSING_RATE`: new classes first, each by descending rate."""
        names = [name for name, estimate in self.missing.items() if estimate > MAX_MISSING_RATE]
        return sorted(names, key=lambda name: (name in self.known_classes, -self.missing[name]))

    def to_dict(self) -> dict[str, Any]:
        return {"method": self.method, "missing": self.missing.to_dict(), "wrong": self.wrong.to_dict()}


class QualityMixin:
    """A result with a `quality`, which is None for a set that was never checked."""

    quality: Quality | None

    @property
    def missing(self) -> ClassEstimates | None:
        """Return the missing-label rate of each class."""
        return self.quality.missing if self.quality else None

    @property
    def wrong(self) -> ClassEstimates | None:
        """Return the label error rate of each class."""
        return self.quality.wrong if self.quality else None

    def format_class_rates(self, name: str) -> tuple[str, str]:
        estimates = [
            class_estimates.get(name) if class_estimates else None for class_estimates in (self.missing, self.wrong)
        ]
        missing, wrong = ("not checked" if estimate is None else str(estimate) for estimate in estimates)
        return missing, wrong


def estimate_quality(
    context: RunContext, field: str, promotion: Promotion, stored: Boxes, image_mask: BoolArray
) -> Quality | None:
    """Estimate the quality of the labels on the images in `image_mask`. `context` must cover the whole dataset."""
    classes = promotion.trained_classes
    all_labels = select_class_labels(stored, classes)
    labels = all_labels[image_mask[all_labels.image_index] & ~all_labels.get_flag("iscrowd")]
    is_new = ~is_in_classes(np.array(classes, dtype=object), list_known_classes(context))
    uncertain_mask = image_mask & ~find_exhaustive_images(context, classes)
    if not image_mask.any():
        return None
    if not uncertain_mask.any():
        is_labeled = is_in_classes(np.array(classes, dtype=object), context.labels.labeled_classes)
        zero_estimates = ClassEstimates.from_classes(
            classes,
            [ProportionEstimate(0, 0, 0) if has_labels else None for has_labels in is_labeled],
            ProportionEstimate(0, 0, 0),
        )
        return Quality(zero_estimates, zero_estimates, "its complete ground truth")
    check_results = QualitySampleResults.from_run_context(context, field, classes, promotion.renames)
    if check_results and check_results.is_complete and check_results.is_representative_of(uncertain_mask):
        quality = _estimate_from_check(context, check_results, all_labels, labels, classes, is_new, uncertain_mask)
    else:
        quality = _estimate_from_labels(context, promotion, labels, is_new, image_mask, uncertain_mask)
    return quality and replace(quality, known_classes=tuple(np.array(classes, dtype=object)[~is_new]))


def describe_next_check_step(context: RunContext, field: str, promotion: Promotion) -> str:
    check_results = QualitySampleResults.from_run_context(context, field, promotion.trained_classes, promotion.renames)
    if check_results is None and (check := read_check(context.dataset, field)):
        added_classes = format_names([name for name in promotion.trained_classes if name not in check.classes])
        return (
            f"Its last check was sampled before the class {added_classes} was added, so it does not cover it. "
            "Run `complete_classes`, promote, and review a new `build_check`. "
            "Or omit the class from `classes` in `promote`."
        )
    if check_results is None or check_results.is_complete:
        return "To estimate its missing-label rate, finish images, run `build_check`, review it, and promote again."
    pending_boxes = format_count(int((~check_results.boxes.get_flag("is_judged")).sum()), "box")
    pending_images = format_count(int((~check_results.is_confirmed).sum()), "whole image")
    return f"Its check has {pending_boxes} and {pending_images} pending; `build_check` shows them."


def _count_class_boxes(boxes: Boxes, class_count: int) -> IntArray:
    """Return the number of boxes per image and class, shape (images, classes)."""
    counts = np.zeros((len(boxes.images), class_count), dtype=np.int64)
    np.add.at(counts, (boxes.image_index, boxes.attrs["class_index"]), 1)
    return counts


def _estimate_from_check(
    context: RunContext,
    check_results: QualitySampleResults,
    all_labels: Boxes,
    labels: Boxes,
    classes: list[str],
    is_new: BoolArray,
    uncertain_mask: BoolArray,
) -> Quality | None:
    is_in_population = uncertain_mask[check_results.images]
    images = check_results.images[is_in_population]
    if len(images) < min(MIN_CHECKED_IMAGES, uncertain_mask.sum()):
        return None
    label_counts = _count_class_boxes(labels, len(classes)).sum(axis=0)
    checked_boxes = select_class_labels(check_results.boxes, classes)
    added = labels[match_same_class(labels, check_results.initial_labels) < 0]
    missing_counts = _count_class_boxes(added, len(classes))[images]
    unsampled_mask = check_results.population & ~indices_to_mask(len(uncertain_mask), check_results.images)
    initial_counts = dict(zip(check_results.check.classes, check_results.check.unsampled_label_counts, strict=True))
    # Labels added or removed since sampling adjust the estimate, except those that the check itself rejected.
    current_counts = _count_class_boxes(all_labels, len(classes)) + _count_class_boxes(
        checked_boxes[~checked_boxes.get_flag("is_right")], len(classes)
    )
    net_added_counts = current_counts[unsampled_mask].sum(axis=0) - np.array([initial_counts[name] for name in classes])
    net_added_counts = net_added_counts * (unsampled_mask & uncertain_mask).sum() / max(unsampled_mask.sum(), 1)
    inclusion_probabilities = check_results.inclusion_probabilities[is_in_population]
    # Added labels that match detections cannot extrapolate to more objects than there are unlabeled detections.
    detected, unlabeled_counts = _match_detections(context, added, labels, classes, unsampled_mask & uncertain_mask)
    extrapolated = (1 / inclusion_probabilities - 1) @ _count_class_boxes(detected, len(classes))[images]
    net_added_counts += np.maximum(extrapolated - net_added_counts.clip(0) - unlabeled_counts, 0)

    missing = np.empty(len(classes), dtype=object)
    missing[~is_new] = estimate_missing_rate(
        label_counts[~is_new], net_added_counts[~is_new], missing_counts[:, ~is_new], inclusion_probabilities
    )[0]
    missing[is_new], overall = estimate_missing_rate(
        label_counts[is_new], net_added_counts[is_new], missing_counts[:, is_new], inclusion_probabilities
    )

    checked_boxes = checked_boxes[uncertain_mask[checked_boxes.image_index]]
    unchecked_labels = labels[
        (labels.attrs["origin"] != "ground_truth") & (match_same_class(labels, checked_boxes) < 0)
    ]
    parts = checked_boxes[~checked_boxes.get_flag("is_right")], checked_boxes, unchecked_labels, labels
    counts = np.column_stack([np.bincount(part.attrs["class_index"], minlength=len(classes)) for part in parts])
    wrong = ClassEstimates.from_classes(
        classes, [estimate_error_rate(*row) for row in counts], estimate_error_rate(*counts[is_new].sum(axis=0))
    )
    method = f"a random check of {len(checked_boxes):,} boxes and {len(images):,} whole images"
    return Quality(ClassEstimates.from_classes(classes, list(missing), overall), wrong, method)


def _match_detections(
    context: RunContext, added: Boxes, labels: Boxes, classes: list[str], image_mask: BoolArray
) -> tuple[Boxes, FloatArray]:
    """Return the `added` labels that match a detection, and per class the unlabeled detections in `image_mask`."""
    boxes = context.boxes
    is_detection = is_in_classes(boxes.label, list_known_classes(context)) & ~boxes.get_flag(PROPOSAL)
    detections = boxes[is_detection & (boxes.attrs["verdict"] != Verdict.BACKGROUND.value)]
    unlabeled_counts = count_boxes(detections[match_same_class(detections, labels) < 0], classes)[image_mask].sum(
        axis=0
    )
    return added[match_same_class(added, detections) >= 0], unlabeled_counts


def _scale_estimate(estimate: ProportionEstimate | None, fraction: float) -> ProportionEstimate | None:
    """Return the estimate for a set of which `fraction` is affected. If none of it is, nothing was estimated."""
    return None if estimate is None or not fraction else estimate.scale_by(fraction)


def _estimate_from_labels(
    context: RunContext,
    promotion: Promotion,
    labels: Boxes,
    is_new: BoolArray,
    image_mask: BoolArray,
    uncertain_mask: BoolArray,
) -> Quality | None:
    """Estimate from labeled images. An object that no kept detection matches is missed by the review."""
    classes = promotion.trained_classes
    truth = context.truth.boxes
    objects = select_class_labels(
        truth[~truth.get_flag("iscrowd") & context.predictions.predicted[truth.image_index]], classes
    )
    novel = objects[is_new[objects.attrs["class_index"]] & context.truth.complete[objects.image_index]]
    if context.run.discovery or len(novel) < _MIN_NOVEL_LABELS or read_completed_classes(context)[uncertain_mask].any():
        return None
    boxes = context.boxes
    kept = boxes[context.predictions.context.stream & ~boxes.get_flag("suppressed") & ~boxes.get_flag(PROPOSAL)]
    novel = novel[kept.count_per_image()[novel.image_index] > 0]  # images without a kept box are never reviewed
    unmatched = novel[find_best_overlap(novel.xyxy, novel.image_index, kept.xyxy, kept.image_index)[0] < MATCH_IOU]
    evaluated_detections, is_correct = evaluate_detections(context)
    is_confident = evaluated_detections.confidence >= promotion.known_confidence
    known = objects[~is_new[objects.attrs["class_index"]]]
    undetected = known[match_same_class(known, evaluated_detections[is_confident]) < 0]

    added_counts = _count_class_boxes(labels[labels.attrs["origin"] != "ground_truth"], len(classes)).sum(axis=0)
    missing = np.empty(len(classes), dtype=object)
    unlabeled_mask = image_mask & ~context.labels.labeled
    for class_mask, missed_objects, all_objects, affected_mask in (
        (~is_new, undetected, known, unlabeled_mask),
        (is_new, unmatched, novel, uncertain_mask),
    ):
        class_rates, overall = estimate_rate_from_labels(
            _count_class_boxes(missed_objects, len(classes))[:, class_mask],
            _count_class_boxes(all_objects, len(classes))[:, class_mask],
            added_counts[class_mask],
        )
        affected_fraction = affected_mask.sum() / image_mask.sum()
        missing[class_mask] = [_scale_estimate(estimate, affected_fraction) for estimate in class_rates]

    # A manual decision gives no evidence of its own error rate. Detections have their error rate on labeled images,
    # and boxes that were accepted in bulk are within the bound of their acceptance plan.
    def estimate_class_error_rate(names: list[str]) -> ProportionEstimate | None:
        origin = labels.attrs["origin"][is_in_classes(labels.label, names)]
        detector_fraction = (origin == "detector").sum() / max(len(origin), 1)
        bulk_error_bound = AcceptancePlan.error * (origin == "model").sum() / max(len(origin), 1)
        if not detector_fraction:
            return ProportionEstimate(bulk_error_bound / 2, 0, bulk_error_bound) if bulk_error_bound else None
        is_selected = is_confident & is_in_classes(evaluated_detections.label, names)
        detected = estimate_error_rate((is_selected & ~is_correct).sum(), is_selected.sum(), 1, 1)
        if detected is None:
            return None
        detector_error_rate = detected.scale_by(detector_fraction)
        return ProportionEstimate(
            detector_error_rate + bulk_error_bound / 2,
            detector_error_rate.low,
            detector_error_rate.high + bulk_error_bound,
        )

    names = np.array(classes, dtype=object)
    has_unlabeled_objects = (
        added_counts + count_boxes(find_confident_detections(context), classes)[image_mask].sum(axis=0)
    ) > 0
    is_unestimated = np.array([estimate is None for estimate in missing]) & (is_new | has_unlabeled_objects)
    return Quality(
        ClassEstimates.from_classes(classes, list(missing), _scale_estimate(overall, affected_fraction)),
        ClassEstimates.from_classes(
            classes,
            [estimate_class_error_rate([name]) for name in classes],
            estimate_class_error_rate(list(names[is_new])),
        ),
        f"the labels of {context.complete.sum():,} other images",
        is_lower_bound=bool(
            (get_pending_mask(context) & uncertain_mask[boxes.image_index]).any() or is_unestimated.any()
        ),
    )
