"""The preconditions of every write: the field is editable, the plugin owns the attributes, and the documents fit."""

from collections.abc import Iterable

import fiftyone as fo
import numpy as np
from bson import ObjectId

from fiftyone_dualmem.core.arrays import IntArray, iterate_chunks
from fiftyone_dualmem.core.boxes import Boxes
from fiftyone_dualmem.core.errors import ConflictError, ResourceError, format_count
from fiftyone_dualmem.storage import attributes

MAX_BOXES = 10_000  # per field and image
_MAX_DOCUMENT_BYTES = 15_500_000  # MongoDB rejects a document above 16 MB, which would interrupt a commit
_BOX_BYTES = 300
_RUN_BYTES = 400  # a run's attributes on one box
_EMBEDDING_OVERHEAD_BYTES = 250  # an embedding's header and fingerprint


def require_editable(dataset: fo.Dataset, paths: Iterable[str]) -> None:
    """Raise if one of `paths`, or a field that contains it, is read-only."""
    for path in paths:
        parts = path.split(".")
        for length in range(1, len(parts) + 1):
            ancestor = ".".join(parts[:length])
            declared = dataset.get_field(ancestor)
            if declared is not None and declared.read_only:
                raise ConflictError(
                    f"The field {ancestor!r} is read-only, and this step writes to it.",
                    hint="Set its read_only to False, or use a copy of the field.",
                )


def require_writable(dataset: fo.Dataset, parent: str, declarations: attributes.Attributes) -> None:
    """Raise if one of the attributes is read-only, or exists and is not owned by the plugin."""
    require_editable(dataset, (attributes.join_path(parent, name) for name in declarations))
    if conflicts := attributes.find_conflicting_attributes(dataset, parent, declarations):
        raise ConflictError(
            f"{parent.removesuffix('.detections')!r} already has an attribute {conflicts[0]!r}, which this step would "
            "overwrite.",
            hint="Rename that attribute. If its name starts with the run key, you can also choose another `key`.",
        )


def check_document_size(
    dataset: fo.Dataset,
    field: str,
    boxes: Boxes,
    dimensions: int,
    are_new: bool = False,
    content_bytes: IntArray | int = 0,
) -> None:
    """Raise if a sample cannot store a run's attributes and an embedding of `dimensions` values on each of `boxes`.

    With `are_new`, `boxes` replace the field's. `content_bytes` is the size, per image, of their masks and attributes.
    """
    box_counts = boxes.count_per_image()
    if are_new and box_counts.max(initial=0) > MAX_BOXES:
        raise ResourceError(
            f"{boxes.images.path[box_counts.argmax()]} has {format_count(box_counts.max(), 'box')} for {field!r}, "
            f"and the limit is {MAX_BOXES:,}.",
            hint="Keep only the most confident boxes, or split the image into tiles.",
        )
    bytes_per_box = _RUN_BYTES
    size_expression: dict[str, object] = {"$bsonSize": "$$ROOT"}
    if dimensions:
        bytes_per_box += _EMBEDDING_OVERHEAD_BYTES + 2 * dimensions
    if are_new:
        bytes_per_box += _BOX_BYTES
        size_expression = {"$subtract": [size_expression, {"$ifNull": [{"$bsonSize": f"${field}"}, 0]}]}
    required_bytes = box_counts * bytes_per_box + content_bytes
    for chunk in iterate_chunks(np.flatnonzero(box_counts)):
        index_by_id = {
            sample_id: image_index
            for sample_id, image_index in zip(boxes.images.id[chunk], chunk, strict=True)
            if isinstance(sample_id, ObjectId)
        }
        for document in dataset._sample_collection.find({"_id": {"$in": list(index_by_id)}}, {"size": size_expression}):
            required_bytes[index_by_id[document["_id"]]] += document["size"]
    if required_bytes.max(initial=0) > _MAX_DOCUMENT_BYTES:
        image_index = required_bytes.argmax()
        raise ResourceError(
            f"{boxes.images.path[image_index]} needs {required_bytes[image_index] / 1e6:.0f} MB for its "
            f"{format_count(box_counts[image_index], 'box')} in {field!r}, and FiftyOne's limit is 16 MB per sample.",
            hint="Lower `top_k`, or delete unused embeddings with `delete_run` and `vectors=True`.",
        )
