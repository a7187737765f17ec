"""The quality check of a training set: a second review of random boxes, and a full inspection of random images."""

from dataclasses import dataclass, replace
from datetime import datetime, timezone

import fiftyone as fo
import numpy as np

from fiftyone_dualmem.core.arrays import (
    BoolArray,
    FloatArray,
    IntArray,
    indices_to_mask,
    rank_within_groups,
    to_object_array,
)
from fiftyone_dualmem.core.boxes import Boxes
from fiftyone_dualmem.core.classes import is_in_classes, normalize_class_name
from fiftyone_dualmem.core.defaults import CHECKED_BOXES, CHECKED_IMAGES, LABEL_FIELD
from fiftyone_dualmem.core.errors import InvalidArgumentError, MissingPrerequisiteError, format_count
from fiftyone_dualmem.core.tabular import TabularResult
from fiftyone_dualmem.core.verdicts import get_verdict_mask
from fiftyone_dualmem.filtering.api.context import RunContext, read_run_context
from fiftyone_dualmem.review.api.finish import FinishResult, confirm_images
from fiftyone_dualmem.review.api.queue import replace_queue, require_queue_size
from fiftyone_dualmem.review.api.state import CHECK, get_finished_mask, get_started_mask, match_verdicts
from fiftyone_dualmem.storage.boxes import read_image_attribute
from fiftyone_dualmem.storage.checks import LabelRecord, QualitySample, read_check
from fiftyone_dualmem.storage.commit import Changes
from fiftyone_dualmem.storage.commit.saved_views import save_view
from fiftyone_dualmem.storage.image_set import ImageSet
from fiftyone_dualmem.storage.lock import with_dataset_lock
from fiftyone_dualmem.storage.promoted import read_promotion
from fiftyone_dualmem.storage.selection import SampleCollection, get_root_dataset, list_sample_ids
from fiftyone_dualmem.training_data.api.coverage import find_exhaustive_images
from fiftyone_dualmem.training_data.api.labels import read_promoted_labels, require_current, select_class_labels
from fiftyone_dualmem.training_data.estimators import sample_proportional_to_size

MIN_CHECKED_IMAGES = 5
_MAX_ADDED_IMAGE_FRACTION = 0.05


@dataclass(frozen=True, repr=False)
class Check(TabularResult):
    boxes: fo.DatasetView  # the queue, as patches
    images: fo.DatasetView
    view_name: str  # the saved view of `images`

    @property
    def summary(self) -> str:
        return (
            f"The check has {format_count(len(self.boxes), 'box')} pending in the queue, and "
            f"{format_count(len(self.images), 'image')} in the saved view {self.view_name!r}. Review each box. On each "
            "image, draw the unlabeled objects of your classes, and confirm it. Then promote again."
        )


@dataclass(frozen=True, eq=False)
class QualitySampleResults:
    """A stored quality check, matched to the current images and review decisions."""

    check: QualitySample
    population: BoolArray
    images: IntArray  # sampled for full inspection
    inclusion_probabilities: FloatArray
    is_confirmed: BoolArray
    initial_labels: Boxes
    boxes: Boxes  # with `is_judged` and `is_right`

    @classmethod
    def from_run_context(
        cls, context: RunContext, field: str, classes: list[str], renames: dict[str, str]
    ) -> "QualitySampleResults | None":
        """Return None if no stored check covers `classes`."""
        check = read_check(context.dataset, field)
        if check is None or not set(classes) <= set(check.classes):
            return None
        rows = {name: row for row, name in enumerate(_list_image_identifiers(context))}
        present = [(rows[name], probability) for name, probability in check.inclusion_probabilities if name in rows]
        images = np.array([row for row, _ in present], dtype=np.int64)
        sampled_at = np.datetime64(check.created_at)
        confirmed_at = read_image_attribute(context.scope, context.run.pred_field, "confirmed_at")[images].astype(
            "datetime64[ms]"
        )
        reviewed = context.predictions.reviewed
        boxes = _from_label_records(context, check.boxes, rows)
        verdict, name = match_verdicts(boxes, reviewed[reviewed.attrs["at"] >= sampled_at])
        renamed_classes = to_object_array(
            normalize_class_name(renames.get(class_name, class_name)) for class_name in name
        )
        is_correct = get_verdict_mask(verdict, "is_exportable") & (
            renamed_classes == to_object_array(map(normalize_class_name, boxes.label))
        )
        return cls(
            check,
            check.population.get_mask(context.scope),
            images,
            np.array([probability for _, probability in present]),
            confirmed_at >= sampled_at,
            _from_label_records(context, check.initial_labels, rows),
            boxes.with_attrs(is_judged=verdict != "", is_right=is_correct),
        )

    @property
    def is_complete(self) -> bool:
        return bool(self.is_confirmed.all() and self.boxes.get_flag("is_judged").all())

    def is_representative_of(self, image_mask: BoolArray) -> bool:
        """Return whether at most 5% of the selected images were added after sampling."""
        return (image_mask & ~self.population).sum() <= _MAX_ADDED_IMAGE_FRACTION * image_mask.sum()


def _list_image_identifiers(context: RunContext) -> list[str]:
    """Return identifiers that are independent of file paths and sample ids. Duplicate files are numbered."""
    copy_counts: dict[int, int] = {}
    names = []
    for key in context.scope.keys.tolist():
        copy_counts[key] = copy_counts.get(key, 0) + 1
        names.append(f"{key} {copy_counts[key]}")
    return names


def _to_label_records(context: RunContext, boxes: Boxes) -> list[LabelRecord]:
    names = to_object_array(_list_image_identifiers(context))[boxes.image_index]
    return list(zip(names, boxes.label, (boxes.xyxy / boxes.scale).tolist(), strict=True))


def _from_label_records(context: RunContext, records: list[LabelRecord], rows: dict[str, int]) -> Boxes:
    images = context.boxes.images
    present = [record for record in records if record[0] in rows]
    image_index = np.array([rows[name] for name, _, _ in present], dtype=np.int64)
    xyxy = np.reshape([normalized_box for _, _, normalized_box in present], (-1, 4)) * np.tile(
        images.size[image_index], 2
    )
    return Boxes(
        images, image_index, xyxy, to_object_array(label for _, label, _ in present), np.ones(len(image_index))
    )


@with_dataset_lock
def build_check(
    samples: SampleCollection,
    label_field: str = LABEL_FIELD,
    *,
    boxes: int = CHECKED_BOXES,
    images: int = CHECKED_IMAGES,
    unfinished: bool = False,
) -> Check:
    """Sample boxes and images from the finished images, so that `promote` can estimate the label quality.

    Review `check.boxes`, which is the queue. Draw the missing boxes on `check.images`, then call `confirm_check`.
    If the previous check is incomplete, this returns its pending part.

    Args:
        samples: a dataset or a view.
        label_field: the field that `promote` writes.
        boxes: how many boxes to sample. More give narrower intervals.
        images: how many images to sample for full inspection.
        unfinished: check the started images too.

    Example:
        ```python
        check = dm.build_check(dataset, "next_task", boxes=60, images=20)
        ```
    """
    require_queue_size(boxes)
    if images < MIN_CHECKED_IMAGES:
        raise InvalidArgumentError(f"`images` must be at least {MIN_CHECKED_IMAGES}; got {images}.")
    promotion = read_promotion(get_root_dataset(samples), label_field)
    classes = promotion.trained_classes
    context = read_run_context(get_root_dataset(samples), promotion.run, proposals=True)
    image_mask = (get_finished_mask(context) | (unfinished & get_started_mask(context))) & ~find_exhaustive_images(
        context, classes
    )
    image_mask &= context.scope.contains_ids(list_sample_ids(samples))
    check_results = QualitySampleResults.from_run_context(context, label_field, classes, promotion.renames)
    changes = Changes(requires_persistence=True)
    if check_results and not check_results.is_complete and check_results.is_representative_of(image_mask):
        sampled_boxes = replace(check_results.boxes[~check_results.boxes.get_flag("is_judged")], attrs={})
        sampled_images = check_results.images[~check_results.is_confirmed]
    elif not image_mask.any():
        raise MissingPrerequisiteError(
            f"No image is finished, so {label_field!r} has nothing to check.", hint="Run `complete_classes` first."
        )
    else:
        stored, _ = read_promoted_labels(context, label_field)
        require_current(context, label_field, promotion, stored, image_mask)
        labels = select_class_labels(stored[image_mask[stored.image_index]], classes)
        check, sampled_boxes, sampled_images = sample_check(
            context, labels, image_mask, classes, boxes, images, np.random.default_rng()
        )
        changes.field_info = {label_field: check.info}
    queue = replace_queue(context, sampled_boxes, sampled_boxes.label + "?", CHECK, changes)
    view = context.dataset.select(list(map(str, context.scope.images.id[sampled_images])))
    name = save_view(context.dataset, context.run, "images to check", "Draw what these lack, then confirm them", view)
    return Check(queue, view, name)


def confirm_check(
    samples: SampleCollection, label_field: str = LABEL_FIELD, *, reviewer: str | None = None
) -> FinishResult:
    """Record that you inspected the check's images in full, and drew every missing box.

    Args:
        samples: a dataset or a view.
        label_field: the field that `promote` writes.
        reviewer: who is recorded as the reviewer.

    Example:
        ```python
        dm.confirm_check(dataset, "next_task", reviewer="kim")
        ```
    """
    promotion = read_promotion(get_root_dataset(samples), label_field)
    context = read_run_context(get_root_dataset(samples), promotion.run)
    check_results = QualitySampleResults.from_run_context(
        context, label_field, promotion.trained_classes, promotion.renames
    )
    if check_results is None:
        raise MissingPrerequisiteError(
            f"The classes of {label_field!r} have no check yet.", hint="Run `build_check` first."
        )
    images = context.dataset.select(
        list(map(str, context.scope.images.id[check_results.images[~check_results.is_confirmed]]))
    )
    return confirm_images(images, context.run.pred_field, reviewer=reviewer, key=context.run.key)


def sample_check(
    context: RunContext,
    labels: Boxes,
    image_mask: BoolArray,
    classes: list[str],
    box_count: int,
    image_count: int,
    rng: np.random.Generator,
) -> tuple[QualitySample, Boxes, IntArray]:
    """Return the check, its boxes and its image indices. Images with more labels and decisions are oversampled.

    Those images also miss the most labels.
    """
    now = datetime.now(timezone.utc).replace(tzinfo=None).isoformat(timespec="milliseconds")
    population = np.flatnonzero(image_mask)
    sizes = 1 + np.sqrt(labels.count_per_image()) + context.predictions.reviewed.count_per_image() / 2
    sampled_indices, inclusion_probabilities = sample_proportional_to_size(sizes[population], image_count, rng)
    sampled_images = population[sampled_indices]
    is_on_sampled_image = indices_to_mask(len(image_mask), sampled_images)[labels.image_index]
    checkable_labels = labels[rng.permutation(np.flatnonzero(labels.attrs["origin"] != "ground_truth"))]
    is_known = is_in_classes(checkable_labels.label, context.run.known_classes)
    strides = np.where(is_known, 2, 1)  # two boxes of new classes per box of a known class
    sampling_order = rank_within_groups(is_known.astype(int), np.zeros(len(checkable_labels))) * strides
    sampled_boxes = replace(checkable_labels[np.argsort(sampling_order, kind="stable")[:box_count]], attrs={})
    check = QualitySample(
        now,
        classes,
        ImageSet().with_selection(context.scope, image_mask),
        list(
            zip(
                to_object_array(_list_image_identifiers(context))[sampled_images],
                inclusion_probabilities.tolist(),
                strict=True,
            )
        ),
        _to_label_records(context, labels[is_on_sampled_image]),
        np.bincount(labels.attrs["class_index"][~is_on_sampled_image], minlength=len(classes)).tolist(),
        _to_label_records(context, sampled_boxes),
    )
    return check, sampled_boxes, sampled_images
