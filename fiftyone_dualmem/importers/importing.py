"""The public functions that import images, predictions and ground truth from files."""

import logging
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import fiftyone as fo
import numpy as np

from fiftyone_dualmem.core.arrays import Array, BoolArray
from fiftyone_dualmem.core.boxes import Images
from fiftyone_dualmem.core.errors import InvalidArgumentError, format_count
from fiftyone_dualmem.core.progress import Progress
from fiftyone_dualmem.importers.detector_embeddings import (
    require_writable_detector_embeddings,
    store_detector_embeddings,
)
from fiftyone_dualmem.importers.image_directory import plan_image_import
from fiftyone_dualmem.importers.reading import (
    Annotations,
    FieldContent,
    Predictions,
    read_annotations,
    read_predictions,
)
from fiftyone_dualmem.importers.results import ImportFilesResult, ImportResult
from fiftyone_dualmem.importers.split_tags import plan_split_tags
from fiftyone_dualmem.io.codecs.class_file import Classes
from fiftyone_dualmem.io.files import PathLike
from fiftyone_dualmem.io.ingest.alignment import ImportOptions
from fiftyone_dualmem.storage import attributes, fields
from fiftyone_dualmem.storage.boxes import read_boxes
from fiftyone_dualmem.storage.commit import Changes, ImageColumns, commit_changes, validate_changes
from fiftyone_dualmem.storage.commit.merge import Merge, plan_merge
from fiftyone_dualmem.storage.ground_truth import CROWD_INFO
from fiftyone_dualmem.storage.label_content import plan_category_info
from fiftyone_dualmem.storage.lock import with_dataset_lock
from fiftyone_dualmem.storage.selection import (
    SampleCollection,
    SampleSelection,
    get_root_dataset,
    list_detection_fields,
)

_MIN_COVERAGE = 0.9  # fraction of the images with boxes that a file must cover to replace the whole field
_COCO_ID_TEXT = {
    "coco_id_text": attributes.Attribute(fo.StringField, "The image's id in COCO files, as text", conventional=True)
}


@with_dataset_lock
def import_images(samples: SampleCollection, folder: PathLike, *, progress: Progress = None) -> int:
    """Add the images of a directory tree that are not in the dataset yet, and return their number.

    A sample whose file was moved or renamed into the directory is relinked to it, and is not counted.

    Args:
        samples: a dataset or a view.
        folder: a directory of images.
        progress: whether to show progress, or a callback.

    Example:
        ```python
        added = dm.import_images(dataset, "images/")
        ```
    """
    dataset = get_root_dataset(samples)
    image_plan = plan_image_import(dataset, folder)
    image_columns = [image_plan.filepath_columns, plan_split_tags(dataset, list(image_plan.new_images.path), {})]
    commit_changes(dataset, Changes(images=image_plan.new_images, image_columns=image_columns), progress)
    for note in image_plan.notes:
        logging.getLogger(__name__).warning(note)
    return len(image_plan.new_images)


def import_predictions(
    samples: SampleCollection,
    path: Predictions,
    pred_field: str = "predictions",
    *,
    format: str | None = None,
    classes: Classes | None = None,
    first_id: int | None = None,
    unknown_id: int | str | None = None,
    box_format: str | None = None,
    frame: str | None = None,
    match_by: str | None = None,
    detector_features: PathLike | None = None,
    overwrite: bool = False,
) -> ImportResult:
    """Import a detector's boxes for the collection's images. Omitted options are inferred; ambiguity raises an error.

    Args:
        samples: a dataset or a view.
        path: a file or directory; or in-memory detections, keyed by image name or listed in the collection's order.
        pred_field: the field of predicted boxes.
        format: coco, voc, yolo, per-image, csv, undetr, unsniffer or recorded.
        classes: the names of the class ids: a list, a mapping, a file, or an order such as "m-owodb" or "uod".
        first_id: the id of the first of `classes`.
        unknown_id: the class id of unknown boxes, or "none".
        box_format: xywh, xyxy or cxcywh in pixels; with the suffix "n", in normalized coordinates.
        frame: the coordinate frame: the "upright" image, the "stored" pixels, or the size "listed" in the file.
        match_by: whether a numeric image name is an annotation "id" or a file name "stem". "stem" also matches an
            image in a different directory than the file states.
        detector_features: an .npz file with source `ids` and the detector's embeddings as `vectors`.
        overwrite: whether to replace the boxes of a previous import on the file's images. Manual edits, deletions,
            drawn boxes and review decisions are preserved.

    Example:
        ```python
        dm.import_predictions(dataset, "predictions.json", "predictions")
        ```
    """
    options = ImportOptions(
        format, classes, first_id, unknown_id, box_format, frame, detector_features, match_by=match_by
    )
    return import_files(samples, predictions=path, pred_field=pred_field, options=options, overwrite=overwrite).done[0]


def import_annotations(
    samples: SampleCollection,
    path: Annotations,
    gt_field: str = "ground_truth",
    *,
    format: str | None = None,
    image_list: PathLike | None = None,
    classes: Classes | None = None,
    box_format: str | None = None,
    frame: str | None = None,
    match_by: str | None = None,
    crowds: str | None = None,
    keep_empty: bool = False,
    overwrite: bool = False,
) -> ImportResult:
    """Import ground truth for the collection's images.

    Args:
        samples: a dataset or a view.
        path: an export's directory or YAML file, a label file or directory, or a list of them to merge.
        gt_field: the ground truth field.
        format: coco, voc, yolo, csv, cvat or label-studio.
        image_list: a file with the images to import from a VOC directory, one per line.
        classes: the names of YOLO's class ids, if there is no classes.txt or data.yaml.
        box_format: the coordinate format, such as "xywh" or "cxcywhn".
        frame: the coordinate frame: "upright", "stored" or "listed".
        match_by: whether a numeric image name is an annotation "id" or a file name "stem".
        crowds: whether boxes with `iscrowd` are single "objects" or crowd "regions".
        keep_empty: whether an image that is listed without boxes, or that has no YOLO file while others in its
            directory do, is a verified negative. By default it is unlabeled.
        overwrite: as in `import_predictions`.

    Example:
        ```python
        dm.import_annotations(dataset, "instances.json", "ground_truth")
        ```
    """
    options = ImportOptions(
        format, classes, box_format=box_format, frame=frame, image_list=image_list, match_by=match_by, crowds=crowds
    )
    imports = import_files(
        samples, annotations=path, gt_field=gt_field, gt_options=options, keep_empty=keep_empty, overwrite=overwrite
    )
    return imports.done[0]


@with_dataset_lock
def import_files(
    samples: SampleCollection,
    images: PathLike | None = None,
    predictions: Predictions | None = None,
    annotations: Annotations | None = None,
    *,
    pred_field: str = "predictions",
    gt_field: str = "ground_truth",
    options: ImportOptions | None = None,
    gt_options: ImportOptions | None = None,
    likely_classes: Mapping[Any, str] | None = None,
    keep_empty: bool = False,
    overwrite: bool = False,
    folder_only: bool = False,
    dry_run: bool = False,
    progress: Progress = None,
) -> ImportFilesResult:
    """Import any of images, predictions and annotations. All inputs are validated before the first write.

    Args:
        samples: a dataset or a view.
        images: a directory of images.
        predictions: a detector's boxes, as in `import_predictions`.
        annotations: labels, as in `import_annotations`.
        pred_field: the field of predicted boxes.
        gt_field: the ground truth field.
        options: the options for reading `predictions`.
        gt_options: the options for reading `annotations`.
        likely_classes: class id -> name that the predictions probably use, such as a filter's.
        keep_empty: whether images without labeled boxes are verified negatives.
        overwrite: whether to replace the boxes of a previous import.
        folder_only: whether to match image names only within `images`, instead of the whole collection.
        dry_run: whether to read and validate the inputs without writing.
        progress: whether to show progress, or a callback.

    Example:
        ```python
        dm.import_files(dataset, "images/", "predictions.json", "instances.json")
        ```
    """
    dataset = get_root_dataset(samples)
    if annotations and predictions is not None and pred_field == gt_field:
        raise InvalidArgumentError(
            f"`pred_field` and `gt_field` are both {gt_field!r}.", hint="Import them into different fields."
        )
    image_plan = plan_image_import(dataset, images)
    new_images = image_plan.new_images
    selection = SampleSelection(samples, moved_paths=image_plan.moved_paths)
    if folder_only:
        selection = replace(selection, samples=dataset, only=image_plan.sample_ids)
    all_images = Images.concatenate([selection.images, new_images])
    stored_coco_ids = np.append(selection.coco_ids, [None] * len(new_images))

    contents = []
    coco_ids = stored_coco_ids
    if annotations:
        classes = options.classes if options else None
        labels = read_annotations(annotations, gt_field, all_images, coco_ids, gt_options, keep_empty, classes)
        contents.append(_add_negative_images(selection, labels) if keep_empty else labels)
        coco_ids = labels.matched.merge_coco_ids(coco_ids)
    if predictions is not None:
        ground_truth = contents[0] if contents else None
        contents.append(
            read_predictions(
                selection,
                predictions,
                pred_field,
                gt_field,
                all_images,
                coco_ids,
                options,
                ground_truth,
                likely_classes,
            )
        )
        coco_ids = np.where(np.equal(coco_ids, np.array(None)), contents[-1].matched.merge_coco_ids(coco_ids), coco_ids)

    changes = Changes(
        images=new_images, merges=[_plan_field_merge(selection, content, overwrite) for content in contents]
    )
    for content in contents:
        source = content.matched.source
        info = fields.update_import_info(
            dataset, content.field, source.categories, source.last_positional_id, content.paths
        )
        changes.field_info[content.field] = info | plan_category_info(
            dataset, content.field, source.category_attributes
        )
        if content.embeddings:
            require_writable_detector_embeddings(dataset, content.field)
    if annotations:
        changes.field_info[gt_field] |= _plan_crowd_info(contents[0], changes.merges[0])
    label_splits = _get_label_splits(contents[0], changes.merges[0], len(selection.images)) if annotations else {}
    changes.image_columns.append(plan_split_tags(dataset, list(new_images.path), label_splits))
    changes.image_columns += _plan_coco_id_columns(dataset, all_images, stored_coco_ids, coco_ids)
    changes.image_columns.append(image_plan.filepath_columns)
    changes_dataset = bool(len(new_images) or image_plan.moved_paths) or any(
        merge.changed.any() for merge in changes.merges
    )
    changes_dataset |= any(content.embeddings for content in contents)

    if dry_run:
        validate_changes(dataset, changes)
        sample_ids = list(selection.images.id)
    else:
        sample_ids = [*selection.images.id, *commit_changes(dataset, changes, progress)]
    results = []
    for content, merge in zip(contents, changes.merges, strict=True):
        embedding_count = 0
        if content.embeddings and not dry_run:
            embedding_count = store_detector_embeddings(
                SampleSelection(dataset, only=sample_ids), merge, *content.embeddings
            )
        label_ids = np.full(len(content.matched.taken), None)
        label_ids[content.matched.taken] = merge.ids
        preserved_notes = _describe_preserved_boxes(content, merge, overwrite)
        results.append(
            ImportResult(
                content.matched, content.field, label_ids, int(content.covered.sum()), embedding_count, preserved_notes
            )
        )
    return ImportFilesResult(results, changes_dataset, list(map(str, sample_ids)), image_plan.notes)


def _plan_field_merge(selection: SampleSelection, content: FieldContent, overwrite: bool) -> Merge:
    """Plan the merge of `content`, which changes only the images that its file lists.

    There is one exception. If a format omits images without boxes, and the file replaces most boxes on at least
    `_MIN_COVERAGE` of the images, it applies to all images. Otherwise two detectors' boxes would be mixed.
    """

    def plan_for_images(covered_mask: BoolArray) -> Merge:
        merge = plan_merge(
            selection, content.field, content.boxes, covered_mask, content.kind, overwrite, content.omits_empty
        )
        return replace(merge, dimensions=content.embeddings[0].shape[1] if content.embeddings else 0)

    merge = plan_for_images(content.covered)
    has_boxes = merge.stored_counts > 0
    is_listed = has_boxes & content.covered
    is_new_detector = len(merge.removed) + len(merge.superseded) > merge.stored_counts[is_listed].sum() / 2
    if content.omits_empty and is_new_detector and _MIN_COVERAGE * has_boxes.sum() <= is_listed.sum() < has_boxes.sum():
        return plan_for_images(content.covered | has_boxes)
    return merge


def _add_negative_images(selection: SampleSelection, labels: FieldContent) -> FieldContent:
    """Cover the images without a YOLO label file as negatives, unless another import has labeled them."""
    matched = labels.matched
    if not matched.source.omits_backgrounds:
        return labels
    has_no_file = matched.get_sibling_mask(matched.rows) & ~labels.covered
    if labels.field in list_detection_fields(selection.dataset):
        has_no_file[: len(selection.images)] &= ~read_boxes(selection, labels.field)[1]
    if not has_no_file.any():
        return labels
    covered_mask = labels.covered | has_no_file
    image_count = format_count(has_no_file.sum(), "image")
    note = f"No label file, so imported as negatives: {image_count}"
    if has_no_file.sum() > labels.covered.sum():  # typical of a dataset whose labeling has only started
        covered_mask = labels.covered
        note = (
            f"No label file, and more than the labeled images, so imported as unlabeled: {image_count}. "
            "Create an empty label file for each image without objects"
        )
    source = replace(matched.source, notes=(*matched.source.notes, note))
    return replace(labels, matched=replace(matched, source=source), covered=covered_mask)


def _get_label_splits(labels: FieldContent, merge: Merge, existing_image_count: int) -> dict[Any, str]:
    """Return image id -> split for new and newly labeled images only, so that a removed tag is not restored."""
    images = labels.boxes.images
    is_new = (np.arange(len(images)) >= existing_image_count) | (merge.changed & (merge.stored_counts == 0))
    return {
        image_id: split
        for split, split_mask in labels.matched.splits.items()
        for image_id in images.id[split_mask & is_new]
    }


def _plan_crowd_info(labels: FieldContent, merge: Merge) -> dict[str, str]:
    """Return the field info that declares the remaining `iscrowd` boxes to be regions, unless other boxes remain."""
    has_crowds = labels.boxes.get_flag("iscrowd").any()
    return {CROWD_INFO: "regions"} if has_crowds and not merge.stored_counts[~labels.covered].any() else {}


def _describe_preserved_boxes(content: FieldContent, merge: Merge, overwrite: bool) -> tuple[str, ...]:
    notes = []
    if merge.edits_kept:
        notes.append(f"{format_count(merge.edits_kept, 'box')} edited or deleted in the dataset, overriding the file")
    if len(merge.superseded):
        box_count = format_count(len(merge.superseded), "box")
        notes.append(f"{box_count} of a previous import with edits or review decisions, excluded from all metrics")
    is_unlisted = (merge.stored_counts > 0) & ~content.covered & ~merge.changed
    if overwrite and len(merge.removed) and is_unlisted.any():
        notes.append(f"the previous boxes on {format_count(is_unlisted.sum(), 'image')} that the file does not list")
    return tuple(notes)


def _plan_coco_id_columns(dataset: fo.Dataset, images: Images, stored_ids: Array, new_ids: Array) -> list[ImageColumns]:
    """Plan the storage of COCO image ids, for later files that have only ids. A user's own ids are not replaced."""
    is_text = np.array([isinstance(coco_id, str) for coco_id in new_ids], dtype=bool)
    columns = []
    for declared, type_mask in ((attributes.COCO_ID, ~is_text), (_COCO_ID_TEXT, is_text)):
        ((name, attribute),) = declared.items()
        field = dataset.get_field(name)
        update_mask = type_mask & (stored_ids != new_ids)
        if field is not None and field.description != attribute.description:
            update_mask &= np.equal(stored_ids, np.array(None))
        if field is None or (not field.read_only and isinstance(field, attribute.field_type)):
            columns.append(ImageColumns("", images.id[update_mask], {name: new_ids[update_mask]}, declared))
    return columns
