"""Export of a promoted field as a training set."""

import json
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from fiftyone_dualmem.core.arrays import BoolArray, IntArray, StringArray, to_object_array
from fiftyone_dualmem.core.boxes import Boxes
from fiftyone_dualmem.core.classes import is_in_classes, normalize_class_name
from fiftyone_dualmem.core.defaults import MAX_MISSING_RATE, VALIDATION_FRACTION
from fiftyone_dualmem.core.errors import (
    InsufficientDataError,
    InvalidArgumentError,
    MissingPrerequisiteError,
    format_count,
    format_names,
)
from fiftyone_dualmem.core.splits import Split, assign_splits
from fiftyone_dualmem.core.tabular import TabularResult
from fiftyone_dualmem.filtering.api.class_names import list_dataset_classes
from fiftyone_dualmem.filtering.api.context import RunContext, read_run_context
from fiftyone_dualmem.io import files, table
from fiftyone_dualmem.io.export import labeled
from fiftyone_dualmem.io.export.label_content import ContentLosses
from fiftyone_dualmem.io.export.writers import get_writer
from fiftyone_dualmem.io.export.writers.base import DatasetWriter, LabeledDataset
from fiftyone_dualmem.io.pixels import has_high_bit_depth
from fiftyone_dualmem.review.api.state import get_finished_mask, get_pending_mask, get_started_mask
from fiftyone_dualmem.review.similar_names import find_similar_names
from fiftyone_dualmem.storage.commit import Changes, commit_on_success
from fiftyone_dualmem.storage.lock import with_dataset_lock
from fiftyone_dualmem.storage.promoted import Promotion, read_promotion
from fiftyone_dualmem.storage.runs import HELD_OUT, read_runs
from fiftyone_dualmem.storage.scenes import compute_scene_keys
from fiftyone_dualmem.storage.selection import SampleCollection, get_root_dataset, list_sample_ids, require_unedited
from fiftyone_dualmem.storage.splits import SplitRecord, read_user_splits
from fiftyone_dualmem.training_data.api.label_content import attach_current_contents, read_category_attributes
from fiftyone_dualmem.training_data.api.labels import read_promoted_labels, require_current, select_class_labels
from fiftyone_dualmem.training_data.api.quality import Quality, QualityMixin, describe_next_check_step, estimate_quality

QUALITY_VERSION = 1
_MAX_PADDED_CLASS_ID = 100_000
_UNFINISHED_HINT = "To export it anyway, pass `unfinished=True`."


@dataclass(frozen=True, repr=False)
class TrainingSet(QualityMixin, TabularResult):
    path: Path
    images: int
    boxes: int
    notes: list[str]
    classes: dict[str, int]  # box counts, in the order of the class ids
    left_out: dict[str, int]  # box counts of the classes that are in the field but not exported
    quality: Quality | None
    class_ids: dict[str, int]  # as written

    headers = ("Id", "Class", "Boxes", "Objects missing", "Boxes wrong")

    @property
    def summary(self) -> str:
        export_summary = (
            f"Exported {format_count(self.boxes, 'box')} on {format_count(self.images, 'image')} to {self.path}."
        )
        quality_summary = (
            self.quality.summary if self.quality else "It was never checked, so its missing-label rate is unknown."
        )
        return " ".join([export_summary, quality_summary, *self.notes])

    def rows(self) -> list[tuple[object, ...]]:
        return [
            (str(self.class_ids[name]), name, f"{boxes:,}", *self.format_class_rates(name))
            for name, boxes in self.classes.items()
        ]


@with_dataset_lock
def export_training_set(
    samples: SampleCollection,
    label_field: str,
    path: files.PathLike,
    *,
    format: str = "coco",
    labelled_images: bool = False,
    unfinished: bool = False,
    validation: float = VALIDATION_FRACTION,
    seed: int = 0,
    scene_field: str | None = None,
) -> TrainingSet:
    """Write the finished images and their labels to a new directory, split into training and validation sets.

    An image with the sample tag `train`, `val`, `valid` or `test` stays in that split. The others are split by scene.
    An unchecked set, or a missing-label rate over 20% in any class, raises. The result has `missing` and `wrong`.

    Args:
        samples: a dataset or a view.
        label_field: a field that `promote` made.
        path: a new directory.
        format: coco, yolo, or voc for the layout that OWOD code reads.
        labelled_images: also the images with complete ground truth. It must cover the new classes.
        unfinished: export regardless of the missing-label rate, and include images whose review is only started.
        validation: the fraction of the untagged scenes to validate on. An image keeps its split as the set grows.
            A YOLO export without a validation image raises, unless this is 0.
        seed: the seed of the random split.
        scene_field: a sample field that names each image's clip or camera, or "folder". By default, the run's.

    Example:
        ```python
        dm.export_training_set(dataset, "next_task", "task2", format="yolo")
        ```
    """
    writer = get_writer(format)
    if not 0 <= validation < 1:
        raise InvalidArgumentError(f"`validation` must be in [0, 1); got {validation}.")
    promotion = read_promotion(get_root_dataset(samples), label_field)
    require_unedited(samples, label_field)
    context = read_run_context(get_root_dataset(samples), promotion.run, proposals=True)
    in_view = context.scope.contains_ids(list_sample_ids(samples))
    is_started = get_started_mask(context) & in_view
    image_mask = in_view & (
        get_finished_mask(context) | (labelled_images & context.truth.complete) | (unfinished & is_started)
    )
    if not image_mask.any():
        raise MissingPrerequisiteError(
            "No image's review is finished, and an unreviewed object would be trained as background.",
            hint=f"Run `complete_classes` and review its queue. {_UNFINISHED_HINT}",
        )
    stored, _ = read_promoted_labels(context, label_field)
    require_current(context, label_field, promotion, stored, image_mask)
    scene_field = scene_field or context.run.scene_field
    # All images are compared, because frames that are not exported link those that are.
    scenes = compute_scene_keys(context.scope, scene_field, np.ones(len(image_mask), dtype=bool))
    user_splits = read_user_splits(context.scope)
    has_user_split = user_splits != Split.NONE
    is_held_out = image_mask & ~has_user_split & np.isin(scenes, scenes[_get_evaluated_mask(context) & ~has_user_split])
    image_mask &= ~is_held_out
    if not image_mask.any():
        raise InsufficientDataError(
            "All selected images were held out to evaluate a run, or share a scene with one that was.",
            hint="Finish other images.",
        )
    has_boxes = select_class_labels(stored, promotion.trained_classes).count_per_image() > 0
    is_unsupported = image_mask & ~has_boxes & (not writer.supports_images_without_boxes)
    record = SplitRecord(context.scope, validation, seed, scene_field)
    splits = assign_splits(scenes, user_splits, record.read_splits(), image_mask & ~is_unsupported, validation, seed)
    is_written = splits != Split.NONE
    would_leak = image_mask & ~is_unsupported & ~is_written
    image_mask &= ~would_leak
    if not is_written.any():
        reasons = _describe_exclusions(would_leak, is_unsupported)
        raise InsufficientDataError(" ".join(["No image is left to export.", *reasons]))

    selected_labels = stored[image_mask[stored.image_index]]
    excluded_counts = Counter(selected_labels.label[~is_in_classes(selected_labels.label, promotion.trained_classes)])
    quality = estimate_quality(context, label_field, promotion, stored, image_mask)
    if not unfinished:
        _require_distinct_names(context, promotion, excluded_counts)
        _require_quality(quality, describe_next_check_step(context, label_field, promotion))
    if writer.requires_validation_split and validation and Split.VAL not in splits:
        raise InsufficientDataError(
            f"`validation={validation}` selected no validation image from "
            f"{format_count(len(np.unique(scenes[is_written])), 'scene')}, and `format={format!r}` requires one.",
            hint="Finish images of another scene, tag some images as val, or define the scenes with `scene_field`. "
            "To validate on the training images, which overstates accuracy, pass `validation=0`.",
        )

    boxes = select_class_labels(selected_labels, promotion.trained_classes)
    is_crowd = boxes.get_flag("iscrowd") & (not writer.supports_crowd_regions)
    boxes = attach_current_contents(context, label_field, boxes[~is_crowd])
    category_attributes = read_category_attributes(context.dataset, label_field)
    class_indices = {name: index for index, name in enumerate(promotion.indexed_classes)}
    class_ids = promotion.class_ids if writer.supports_arbitrary_class_ids else class_indices
    changes = Changes(image_columns=[record.plan_update(np.where(has_user_split, Split.NONE, splits))])
    with commit_on_success(context.dataset, changes):
        losses = _write_training_set(
            path, writer, boxes.select_images(is_written), class_ids, splits[is_written], quality, category_attributes
        )

    templates = (
        (is_started & ~image_mask & ~is_held_out & ~would_leak, "image", "Left out {} with an unfinished review."),
        (in_view & has_user_split & ~image_mask & ~is_started, "image", "Left out {} of your splits without a review."),
        (is_held_out, "image", "Left out {} of scenes that a run was evaluated on."),
        (is_crowd, "crowd region", "Left out {}, which this format cannot mark."),
        (
            get_pending_mask(context) & (image_mask & is_started)[context.boxes.image_index],
            "pending box",
            "Training will treat {} as background.",
        ),
    )
    notes = [template.format(format_count(mask.sum(), noun)) for mask, noun, template in templates if mask.any()]
    if excluded_counts:
        class_counts = ", ".join(f"{name} ({label_count:,})" for name, label_count in excluded_counts.most_common())
        notes.append(f"Left out the labels of classes that are not promoted: {class_counts}.")
    notes += _describe_exclusions(would_leak, is_unsupported)
    notes += losses.format_notes(boxes)
    notes += _describe_splits(splits, scenes, writer)
    if high_depth_count := sum(map(has_high_bit_depth, context.scope.images.path[is_written])):
        notes.append(
            f"Did not rescale {format_count(high_depth_count, 'image')} of over 8 bits. Ultralytics reads only the top "
            "8 of 16 bits: if the values use less of the range, rescale them alike for training and for prediction."
        )
    box_counts = Counter(boxes.label)
    counts = {name: box_counts[name] for name in class_ids}
    return TrainingSet(
        Path(path).expanduser(),
        int(is_written.sum()),
        len(boxes),
        notes,
        counts,
        dict(excluded_counts),
        quality,
        class_ids,
    )


def _get_evaluated_mask(context: RunContext) -> BoolArray:
    """Return, per image, whether a run held it out and its labels still exist, or this run would evaluate on it."""
    dataset = context.dataset
    gt_fields = {run.held_out_tag: run.gt_field for run in read_runs(dataset)}
    is_tagged = np.zeros(len(context.scope.images), dtype=bool)
    for tag in dataset.distinct("tags"):
        if tag.endswith(HELD_OUT):
            tagged = dataset.match_tags(tag)
            is_tagged |= context.scope.contains_ids(
                tagged.exists(gt_fields.get(tag, context.run.gt_field) or "filepath").values("id")
            )
    if context.run.budget is None:
        return is_tagged
    return is_tagged | (context.complete & context.held_out)


def _require_distinct_names(context: RunContext, promotion: Promotion, excluded_counts: Counter[str]) -> None:
    confirmed_names = {
        *promotion.renames,
        *map(normalize_class_name, list_dataset_classes(context)),
        *context.run.known_classes,
    }
    for name in promotion.trained_classes:
        if normalize_class_name(name) not in confirmed_names and (
            similar_names := find_similar_names(name, excluded_counts)
        ):
            raise InvalidArgumentError(
                f"The class {name!r} may be the same as {similar_names[0]!r}, whose "
                f"{format_count(excluded_counts[similar_names[0]], 'label')} would be trained as background.",
                hint=f"Run `promote` with `rename={{{name!r}: {similar_names[0]!r}}}` to merge them, "
                f"or with `rename={{{name!r}: {name!r}}}` to keep them separate.",
            )


def _require_quality(quality: Quality | None, check_hint: str) -> None:
    if quality and (incomplete_classes := quality.incomplete_classes):
        class_rates = format_names([f"{name} {quality.missing[name]:.0%}" for name in incomplete_classes], 5)
        raise InsufficientDataError(
            f"{quality.summary} Unlabeled objects would be trained as background. The missing-label rate is over "
            f"{MAX_MISSING_RATE:.0%} for {format_count(len(incomplete_classes), 'class')} ({class_rates}).",
            hint="Run `complete_classes` and review its queue, draw the objects without a candidate, then promote and "
            f"run `build_check`. Or promote only the other new classes. {_UNFINISHED_HINT}",
        )
    if quality is None or quality.is_lower_bound:
        raise MissingPrerequisiteError(
            "This training set was never checked in its current state.", hint=f"{check_hint} {_UNFINISHED_HINT}"
        )


def _describe_exclusions(would_leak: BoolArray, is_unsupported: BoolArray) -> list[str]:
    templates = (
        (would_leak, "Left out {} without a split tag, whose scenes are in your test split or in two splits."),
        (is_unsupported, "Left out {} without a box, which this format cannot hold."),
    )
    return [template.format(format_count(mask.sum(), "image")) for mask, template in templates if mask.any()]


def _describe_splits(splits: IntArray, scenes: IntArray, writer: DatasetWriter) -> list[str]:
    sizes = [f"{split.name.lower()} {(splits == split).sum():,}" for split in Split if split and split in splits]
    notes = [f"Images in each split: {', '.join(sizes)}."]
    if Split.TRAIN not in splits:
        notes.append("The train split is empty. To split the images by scene instead, remove their split tags.")
    elif Split.VAL not in splits:
        notes.append("The val split is empty.")
        if writer.requires_validation_split:
            notes.append("The export validates on train instead, which overstates accuracy.")
    is_in_train_scene = (splits > Split.TRAIN) & np.isin(scenes, scenes[splits == Split.TRAIN])
    if is_in_train_scene.any():
        notes.append(
            f"Your split tags put {format_count(is_in_train_scene.sum(), 'image')} into val or test whose scenes "
            "are also in train. They are exported as tagged."
        )
    return notes


def _write_training_set(
    path: files.PathLike,
    writer: DatasetWriter,
    boxes: Boxes,
    class_ids: dict[str, int],
    splits: IntArray,
    quality: Quality | None,
    category_attributes: dict[str, dict[str, Any]],
) -> ContentLosses:
    stems = _choose_stems(boxes.images.stem, writer)
    boxes = boxes.with_attrs(origin=to_object_array(origin or "drawn" for origin in boxes.attrs["origin"]))
    split_names = to_object_array(Split(split).name.lower() for split in splits)
    image_masks = {
        name: split_names == name for name in ("train", "val", "test") if name != "test" or name in split_names
    }
    # An absolute path would disclose the directories and the user name of this machine.
    sources: dict[str, Any] = {
        "stem": stems,
        "filepath": boxes.images.distinct_name,
        "split": split_names,
        "sample_id": map(str, boxes.images.id),
    }
    with labeled.create_dataset_directory(path, _list_classes_by_id(class_ids)) as output_directory:
        losses = writer.write(
            output_directory,
            LabeledDataset(
                boxes, stems, class_ids, image_masks, keep_pixel_values=True, category_attributes=category_attributes
            ),
        )
        table.write_table(output_directory / "sources.csv", sources)
        quality_metrics = quality.to_dict() if quality else dict.fromkeys(["method", "missing", "wrong"])
        files.write_file(
            output_directory / "quality.json", json.dumps({"version": QUALITY_VERSION, **quality_metrics}, indent=2)
        )
    return losses


def _list_classes_by_id(class_ids: dict[str, int]) -> list[str]:
    """Return the lines of `classes.txt`. Placeholders fill the gaps, so that a line's index is its class id."""
    names = {class_id: name for name, class_id in class_ids.items()}
    if max(names) > _MAX_PADDED_CLASS_ID:
        return list(class_ids)
    return [names.get(class_id, f"unused_{class_id}") for class_id in range(max(names) + 1)]


def _choose_stems(original_stems: StringArray, writer: DatasetWriter) -> StringArray:
    """Return `original_stems` if they are unique and valid in the format, else sequential numbers."""
    are_valid = all(map(writer.is_valid_stem, original_stems))
    if are_valid and len({stem.casefold() for stem in original_stems}) == len(original_stems):
        return original_stems
    return to_object_array(f"9{number:011d}" for number in range(1, len(original_stems) + 1))
