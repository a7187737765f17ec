"""Planning of the merge of new boxes into a field. This module does not write.

An existing box keeps its id and its attributes. Manual work takes precedence over the new boxes: an edited box is
unchanged, a deleted box is not added again, and a drawn, reviewed or tagged box is never removed.
"""

from dataclasses import dataclass, replace
from enum import Enum

import fiftyone as fo
import numpy as np
from bson import ObjectId

from fiftyone_dualmem.core.arrays import (
    Array,
    BoolArray,
    IntArray,
    indices_to_mask,
    pause_garbage_collection,
    to_object_array,
)
from fiftyone_dualmem.core.boxes import Boxes
from fiftyone_dualmem.core.errors import ConflictError, format_count, format_names
from fiftyone_dualmem.core.geometry import compute_iou
from fiftyone_dualmem.core.label_content import CONTENT
from fiftyone_dualmem.core.matching import MATCH_IOU
from fiftyone_dualmem.storage.attributes import LOG, SUPERSEDED
from fiftyone_dualmem.storage.boxes import read_boxes, read_columns
from fiftyone_dualmem.storage.commit import content_merge
from fiftyone_dualmem.storage.commit.checksums import WriteChecksums, read_checksums
from fiftyone_dualmem.storage.fields import read_import_info, require_field_name
from fiftyone_dualmem.storage.label_content import DOCUMENT, get_derived_names, serialize_contents
from fiftyone_dualmem.storage.selection import SampleSelection, list_detection_fields


class MergeKind(Enum):
    PREDICTIONS = "predictions"  # a box that is retained only for its manual work is flagged as superseded
    LABELS = "labels"
    COPIES = "copies"  # of other fields' boxes, whose ids are their source ids


@dataclass(frozen=True, eq=False)
class Merge:
    field: str
    boxes: Boxes  # the new boxes, with the attributes to store
    ids: Array  # per box: its label id, or None if a user deleted it
    is_written: BoolArray  # per box: false if the stored box takes precedence
    checksums: Array  # per image
    changed: BoolArray  # per image
    removed: Boxes
    superseded: Boxes
    stored_counts: IntArray  # per image: the number of boxes before the merge
    edits_kept: int = 0  # number of new boxes that a manual edit or deletion overrides
    emptied: BoolArray | None = None  # per image: whether the field is set to None
    dimensions: int = 0  # of the embeddings that will be added to the boxes
    content_patches: Array | None = None  # per box: the mask and attributes to set, or None


@dataclass(frozen=True, eq=False)
class _FieldState:
    """The state of the field before the merge."""

    boxes: Boxes
    has_field: BoolArray  # per image: whether the field is set
    written: WriteChecksums
    checksum_texts: Array  # per image: the serialized checksums, or None
    is_edited: BoolArray  # per box: whether a user edited or drew it
    is_reviewed: BoolArray


@pause_garbage_collection()
def plan_merge(
    selection: SampleSelection,
    field: str,
    boxes: Boxes,
    covered: BoolArray,
    kind: MergeKind,
    overwrite: bool,
    fill_rest: bool = False,
    were_edited: BoolArray | None = None,
) -> Merge:
    """Plan to make `boxes` the content of `field` on the `covered` images.

    Args:
        boxes: the new boxes. Their images are those of `selection`, followed by any that will be added.
        overwrite: whether boxes of a previous import may be replaced.
        fill_rest: whether the other images get an empty list if their field is None.
        were_edited: the images without checksums on which a stored box that differs from the new one is a manual edit.
    """
    require_field_name(selection.dataset, field)
    with_documents = boxes
    if CONTENT in boxes.attrs:
        with_documents = boxes.with_attrs(**{DOCUMENT: serialize_contents(selection.dataset, field, boxes)})
    boxes = replace(boxes, attrs={name: boxes.attrs[name] for name in boxes.attrs if name not in (CONTENT, DOCUMENT)})
    new_checksums = WriteChecksums.from_boxes(boxes)
    checksum_texts = new_checksums.serialize_per_image(len(boxes.images))
    ids = to_object_array(ObjectId() for _ in range(len(boxes)))
    if field not in list_detection_fields(selection.dataset):
        no_boxes = boxes[:0].with_attrs(id=ids[:0])
        all_mask = np.ones(len(boxes), dtype=bool)
        merge = Merge(
            field,
            boxes,
            ids,
            all_mask,
            checksum_texts,
            covered | fill_rest,
            no_boxes,
            no_boxes,
            no_boxes.count_per_image(),
        )
        return _add_content_patches(merge, content_merge.plan_patches(with_documents, ids, {}))

    state = _read_field_state(selection, field, boxes)
    stored_boxes = state.boxes
    has_checksums = state.checksum_texts.astype(bool)
    exact_rows = _find_key_indices(new_checksums.label_keys, WriteChecksums.from_boxes(stored_boxes).label_keys)
    # These boxes were written before, and have been edited or deleted since.
    was_changed = (exact_rows < 0) & np.isin(new_checksums.label_keys, state.written.label_keys)
    modified_rows = _match_modified_boxes(boxes, stored_boxes, exact_rows, was_changed | (kind is MergeKind.COPIES))
    is_edited = state.is_edited.copy()
    if were_edited is not None:
        is_edited[modified_rows[modified_rows >= 0]] |= (were_edited & ~has_checksums)[
            boxes.image_index[modified_rows >= 0]
        ]
    is_protected = is_edited | state.is_reviewed
    is_unmatched = covered[stored_boxes.image_index] & ~indices_to_mask(len(stored_boxes), exact_rows)
    documents = content_merge.read_stored_documents(
        selection.dataset, field, with_documents, stored_boxes[covered[stored_boxes.image_index]]
    )
    has_manual_work = is_protected | _has_user_attributes(
        selection.dataset, field, stored_boxes, is_unmatched & ~is_protected, documents
    )

    stored_rows = np.where(
        (modified_rows >= 0) & np.append(has_manual_work, False)[modified_rows], modified_rows, exact_rows
    )
    is_matched = stored_rows >= 0
    is_deleted = was_changed & ~is_matched
    ids[is_matched] = stored_boxes.attrs["id"][stored_rows[is_matched]]
    ids[is_deleted] = None
    is_written = ~is_deleted & ~np.append(is_protected, False)[stored_rows]

    is_leftover = covered[stored_boxes.image_index] & ~indices_to_mask(len(stored_boxes), stored_rows)
    is_removed = is_leftover & ~has_manual_work
    is_drawn = np.equal(stored_boxes.attrs["source_id"], np.array(None))
    is_superseded = (
        is_leftover & has_manual_work & ~is_drawn & ~stored_boxes.get_flag(SUPERSEDED) & (kind is MergeKind.PREDICTIONS)
    )
    is_moved = is_written & is_matched & (exact_rows < 0)
    replaced_image_mask = (
        stored_boxes.count_per_image(is_removed | is_superseded) + boxes.count_per_image(is_moved)
    ) > 0
    patches = content_merge.plan_patches(with_documents, ids, documents)
    if patches is not None:
        replaced_image_mask |= boxes.count_per_image(patches.overwrites) > 0
    if kind is not MergeKind.COPIES:
        # Without checksums, a box that the field lacks may have been deleted by a user.
        replaced_image_mask |= (
            ~has_checksums & (stored_boxes.count_per_image() > 0) & (boxes.count_per_image(~is_matched) > 0)
        )
        _require_replaceable(
            selection,
            field,
            stored_boxes,
            replaced_image_mask,
            is_leftover & has_manual_work & ~is_protected,
            overwrite,
        )

    is_different = is_written & ~is_matched
    is_different[is_matched] = is_written[is_matched] & ~_get_equality_mask(
        boxes[is_matched], stored_boxes[stored_rows[is_matched]]
    )
    is_different[is_matched] |= stored_boxes.get_flag(SUPERSEDED)[stored_rows[is_matched]]
    changed_image_mask = covered & (
        replaced_image_mask | (boxes.count_per_image(is_different) > 0) | (checksum_texts != state.checksum_texts)
    )
    changed_image_mask |= fill_rest & ~state.has_field
    edits_kept = int((is_deleted | np.append(is_edited, False)[stored_rows]).sum())
    merge = Merge(
        field,
        boxes,
        ids,
        is_written,
        checksum_texts,
        changed_image_mask,
        stored_boxes[is_removed],
        stored_boxes[is_superseded],
        stored_boxes.count_per_image(),
        edits_kept,
    )
    return _add_content_patches(merge, patches)


def _add_content_patches(merge: Merge, patches: content_merge.ContentPatches | None) -> Merge:
    if patches is None:
        return merge
    has_patch = merge.boxes.count_per_image(patches.documents.astype(bool)) > 0
    return replace(merge, content_patches=patches.documents, changed=merge.changed | has_patch)


def _read_field_state(selection: SampleSelection, field: str, new_boxes: Boxes) -> _FieldState:
    attrs = {name: name for name in (*new_boxes.attrs, "iscrowd", "difficult", LOG, SUPERSEDED)}
    boxes, has_field = read_boxes(selection, field, attrs, with_normalized_boxes=True)
    written, checksum_texts = read_checksums(selection, field)
    is_unwritten = ~np.isin(WriteChecksums.from_boxes(boxes).content_keys, written.content_keys)
    # Without checksums, only a drawn box is recognizable: it has no source id, in a field whose other boxes do.
    has_id = np.not_equal(boxes.attrs["source_id"], np.array(None))
    is_edited = np.where(checksum_texts.astype(bool)[boxes.image_index], is_unwritten, ~has_id & has_id.any())
    if "origin" in boxes.attrs:
        is_edited |= ~boxes.get_flag("origin")
    is_reviewed = boxes.get_flag(LOG)

    added_image_count = len(new_boxes.images) - len(has_field)
    has_field = np.append(has_field, np.zeros(added_image_count, dtype=bool))
    checksum_texts = np.append(checksum_texts, np.full(added_image_count, None))
    images = replace(new_boxes.images, size=np.vstack([boxes.images.size, new_boxes.images.size[len(boxes.images) :]]))
    return _FieldState(replace(boxes, images=images), has_field, written, checksum_texts, is_edited, is_reviewed)


def _find_key_indices(keys: IntArray, reference_keys: IntArray) -> IntArray:
    """Return the index of each of `keys` in `reference_keys`, or -1."""
    _, key_indices, reference_indices = np.intersect1d(keys, reference_keys, return_indices=True)
    rows = np.full(len(keys), -1)
    rows[key_indices] = reference_indices
    return rows


def _match_modified_boxes(
    new_boxes: Boxes, stored_boxes: Boxes, exact_rows: IntArray, id_suffices: BoolArray
) -> IntArray:
    """Return, for each new box without an exact match, the row of its modified stored version, or -1.

    Another file may use the same source ids, so unless `id_suffices` the two must overlap or have equal confidences.
    """
    unmatched_rows = np.flatnonzero(~indices_to_mask(len(stored_boxes), exact_rows))
    row_by_source_id = {
        (stored_boxes.image_index[row], str(stored_boxes.attrs["source_id"][row])): row for row in unmatched_rows
    }
    modified_rows = np.full(len(new_boxes), -1)
    if row_by_source_id:
        for row in np.flatnonzero(exact_rows < 0):
            modified_rows[row] = row_by_source_id.pop(
                (new_boxes.image_index[row], str(new_boxes.attrs["source_id"][row])), -1
            )
    rows = np.flatnonzero(modified_rows >= 0)
    new_candidates = new_boxes[rows]
    stored_candidates = stored_boxes[modified_rows[rows]]
    overlaps = (
        compute_iou(new_candidates.xyxy / new_candidates.scale, stored_candidates.xyxy / stored_candidates.scale)
        >= MATCH_IOU
    )
    modified_rows[
        rows[~(id_suffices[rows] | overlaps | (new_candidates.confidence == stored_candidates.confidence))]
    ] = -1
    return modified_rows


def _has_user_attributes(
    dataset: fo.Dataset, field: str, boxes: Boxes, box_mask: BoolArray, documents: content_merge.StoredDocuments
) -> BoolArray:
    """Return which boxes in `box_mask` have a label tag, or an attribute from neither the plugin nor an evaluation."""
    derived_names = get_derived_names(dataset)
    is_set = {"$not": {"$in": ["$$pair.v", {"$literal": [None, [], {}]}]}}
    pairs = {"$filter": {"input": {"$objectToArray": "$$this"}, "as": "pair", "cond": is_set}}
    columns = {"id": "_id", "names": {"$map": {"input": pairs, "as": "pair", "in": "$$pair.k"}}}
    annotated_ids = set()
    for _, values in read_columns(dataset, field, boxes.images.id[np.unique(boxes.image_index[box_mask])], columns):
        for label_id, names in zip(values["id"], values["names"], strict=True):
            user_names = set(names) - derived_names - content_merge.get_unedited_names(documents.get(label_id, {}))
            embedding_names = {name for name in user_names if f"{name}_stamp" in user_names}
            if len(user_names) > 2 * len(embedding_names):
                annotated_ids.add(label_id)
    result = box_mask.copy()
    result[box_mask] = [label_id in annotated_ids for label_id in boxes.attrs["id"][box_mask]]
    return result


def _require_replaceable(
    selection: SampleSelection,
    field: str,
    stored_boxes: Boxes,
    replaced_image_mask: BoolArray,
    has_user_attributes: BoolArray,
    overwrite: bool,
) -> None:
    if has_user_attributes.any() and not read_import_info(selection.dataset, field):
        raise ConflictError(
            f"The field {field!r} was not created by an import, and the tags or attributes of "
            f"{format_count(has_user_attributes.sum(), 'box')} in it would be lost.",
            hint="Use another field.",
        )
    if replaced_image_mask.any() and not overwrite:
        raise ConflictError(
            f"The field {field!r} already has different boxes on {format_count(replaced_image_mask.sum(), 'image')} "
            f"({format_names(stored_boxes.images.name[replaced_image_mask], 3)}).",
            hint="Use another field or dataset, or pass `overwrite=True` to replace them.",
        )


def _get_equality_mask(new_boxes: Boxes, stored_boxes: Boxes) -> BoolArray:
    is_equal = np.isclose(new_boxes.confidence, stored_boxes.confidence, rtol=0, atol=0, equal_nan=True)
    for name, column in new_boxes.attrs.items():
        is_equal &= column.astype(str) == stored_boxes.attrs[name].astype(str)
    return is_equal
