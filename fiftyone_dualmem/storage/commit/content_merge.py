"""A three-way merge of label content, attribute by attribute: the new value wins unless the stored one was edited."""

import json
import zlib
from dataclasses import dataclass
from typing import Any

import bson
import fiftyone as fo
import numpy as np
from bson import ObjectId

from fiftyone_dualmem.core.arrays import Array, BoolArray, to_object_array
from fiftyone_dualmem.core.boxes import Boxes
from fiftyone_dualmem.storage.boxes import find_images_with_attribute
from fiftyone_dualmem.storage.label_content import DOCUMENT, HASHES, Document, read_documents

StoredDocuments = dict[ObjectId, Document]
_EMPTY_VALUES: dict[str, Any] = {"tags": [], "attributes": {}}  # FiftyOne cannot load None for these


@dataclass(frozen=True, eq=False)
class ContentPatches:
    documents: Array  # per box: the attributes to set, or None
    overwrites: BoolArray  # per box: whether a stored value is replaced or removed


def read_stored_documents(dataset: fo.Dataset, field: str, new_boxes: Boxes, stored_boxes: Boxes) -> StoredDocuments:
    """Return the documents that a merge needs. Without new content, those are only the ones written earlier."""
    sample_ids = stored_boxes.images.id[np.unique(stored_boxes.image_index)]
    if DOCUMENT not in new_boxes.attrs:
        written_ids = set(find_images_with_attribute(dataset, field, HASHES))
        sample_ids = to_object_array(sample_id for sample_id in sample_ids if sample_id in written_ids)
    return read_documents(dataset, field, sample_ids)


def plan_patches(new_boxes: Boxes, label_ids: Array, stored_documents: StoredDocuments) -> ContentPatches | None:
    """Return the patches, or None if there is no content. `label_ids` has each new box's stored id, or None."""
    if DOCUMENT not in new_boxes.attrs and not stored_documents:
        return None
    patches = np.full(len(new_boxes), None)
    overwrites = np.zeros(len(new_boxes), dtype=bool)
    new_documents = new_boxes.attrs.get(DOCUMENT, patches).tolist()
    for row, (label_id, new_document) in enumerate(zip(label_ids.tolist(), new_documents, strict=True)):
        stored_document = stored_documents.get(label_id, {}) if stored_documents else {}
        if label_id is not None and (new_document or stored_document):
            patch = _plan_patch(new_document or {}, stored_document)
            patches[row] = patch or None
            overwrites[row] = bool(stored_document) and any(name in stored_document for name in patch.keys() - {HASHES})
    return ContentPatches(patches, overwrites)


def get_unedited_names(stored_document: Document) -> set[str]:
    """Return the attributes that still have the value that an import or a promotion wrote."""
    written_hashes = json.loads(stored_document.get(HASHES, "{}"))
    return {
        HASHES,
        *(name for name, value in written_hashes.items() if _hash_value(stored_document.get(name)) == value),
    }


def is_outdated(stored_document: Document, new_document: Document | None) -> bool:
    """Return whether `new_document` differs from what was last written to the box, regardless of later edits."""
    return bool(stored_document or new_document) and HASHES in _plan_patch(new_document or {}, stored_document)


def _plan_patch(new_document: Document, stored_document: Document) -> Document:
    new_hashes = {name: _hash_value(value) for name, value in new_document.items()}
    if not stored_document:
        return {**new_document, HASHES: json.dumps(new_hashes)}
    written_hashes = json.loads(stored_document.get(HASHES, "{}"))
    if new_hashes == written_hashes:
        return {}
    patch = {
        name: new_document.get(name, _EMPTY_VALUES.get(name))
        for name in new_hashes | written_hashes
        if _hash_value(stored_document.get(name)) == written_hashes.get(name) != new_hashes.get(name)
    }
    return {**patch, HASHES: json.dumps(new_hashes) if new_hashes else None}


def _hash_value(value: object) -> int | None:
    return None if value is None else zlib.crc32(bson.encode({"": value}))
