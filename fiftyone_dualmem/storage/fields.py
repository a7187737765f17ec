"""The contents of a dataset's Detections fields, and the metadata of the files that were imported into them."""

from collections.abc import Mapping
from typing import Any

import fiftyone as fo
from fiftyone.core.odm.utils import validate_field_name

from fiftyone_dualmem.core.errors import InvalidArgumentError
from fiftyone_dualmem.storage.selection import list_detection_fields

IMPORT_INFO = "dualmem"
_SAMPLE_SIZE = 500  # images that the constant-time queries read


def read_import_info(dataset: fo.Dataset, field: str) -> dict[str, Any]:
    """Return the import metadata of `field`, which is empty if nothing was imported into it."""
    declared = dataset.get_field(field)
    if declared is None:
        return {}
    return (declared.info or {}).get(IMPORT_INFO) or {}


def update_import_info(
    dataset: fo.Dataset, field: str, names: Mapping[str, str], last_positional_id: int | None, sources: list[str]
) -> dict[str, Any]:
    """Return the field info that adds a file's class ids, for later files, and its paths, which exports protect."""
    previous_info = read_import_info(dataset, field)
    all_names = {**read_categories(dataset, field), **names}
    if last_positional_id:
        last_positional_id = max(last_positional_id, previous_info.get("places") or 0)
    info = {
        "categories": [list(pair) for pair in all_names.items()],
        "places": last_positional_id,
        "sources": list(dict.fromkeys([*previous_info.get("sources", []), *sources])),
    }
    return {IMPORT_INFO: info}


def list_source_files(dataset: fo.Dataset) -> list[str]:
    """Return the files and directories that were imported into the dataset's fields."""
    return [
        path for field in list_detection_fields(dataset) for path in read_import_info(dataset, field).get("sources", [])
    ]


def read_last_positional_id(dataset: fo.Dataset, field: str) -> int | None:
    """Return the last source id of `field` if the latest imported file had no ids of its own, else None."""
    return read_import_info(dataset, field).get("places")


def read_categories(dataset: fo.Dataset, field: str) -> dict[str, str]:
    """Return class id -> name, from the files that were imported into `field`."""
    return dict(read_import_info(dataset, field).get("categories", []))


def read_dataset_categories(dataset: fo.Dataset, field: str) -> dict[str, str]:
    """Return class id -> name as FiftyOne's own importers store it, if it has every label of `field`."""
    coco_categories = dataset.info.get("categories")
    classes = dataset.default_classes or dataset.info.get("classes")
    if isinstance(coco_categories, list) and all(isinstance(entry, dict) for entry in coco_categories):
        names = {str(entry.get("id")): str(entry.get("name")) for entry in coco_categories}
    else:
        names = {str(index): str(name) for index, name in enumerate(classes if isinstance(classes, list) else [])}
    return names if names and set(dataset.distinct(f"{field}.detections.label")) <= set(names.values()) else {}


def read_class_names(dataset: fo.Dataset, field: str) -> set[str]:
    """Return every label in `field`, and every class that is declared for it."""
    declared = [*dataset.classes.get(field, []), *dataset.default_classes, *read_categories(dataset, field).values()]
    return {*declared, *dataset.distinct(f"{field}.detections.label")}


def sample_labels(dataset: fo.Dataset, field: str) -> set[str]:
    """Return the labels on the first `_SAMPLE_SIZE` images with boxes, as a constant-time estimate of all labels."""
    path = f"{field}.detections"
    stages = [
        {"$match": {f"{path}.0": {"$exists": True}}},
        {"$limit": _SAMPLE_SIZE},
        {"$project": {"all": f"${path}.label"}},
    ]
    return {label for document in dataset._sample_collection.aggregate(stages) for label in document["all"] if label}


def has_sampled_attribute(dataset: fo.Dataset, field: str, attribute_name: str) -> bool:
    """Return whether an attribute is declared, or set on the first images. FiftyOne's `apply_model` declares none."""
    path = f"{field}.detections.{attribute_name}"
    stages = [{"$limit": _SAMPLE_SIZE}, {"$match": {path: {"$exists": True}}}, {"$limit": 1}, {"$project": {"_id": 1}}]
    return dataset.has_sample_field(path) or any(dataset._sample_collection.aggregate(stages))


def sample_tags(dataset: fo.Dataset) -> list[str]:
    """Return the sample tags of the first and the last `_SAMPLE_SIZE` images, for suggestions."""
    cursors = (
        dataset._sample_collection.find({}, ["tags"]).sort("_id", order).limit(_SAMPLE_SIZE) for order in (1, -1)
    )
    return sorted({tag for cursor in cursors for document in cursor for tag in document.get("tags") or []})


def require_field_name(dataset: fo.Dataset, field: str) -> None:
    """Raise if `field` cannot be the name of a Detections field of `dataset`."""
    try:
        validate_field_name(field)
    except ValueError as error:
        raise InvalidArgumentError(f"Cannot name a field {field!r}: {error}") from None
    if "." in field or "\0" in field:
        raise InvalidArgumentError(
            f"Cannot name a field {field!r}: FiftyOne reads a dot as a path separator.", hint="Use an underscore."
        )
    if field in list_detection_fields(dataset):
        return
    if dataset.has_sample_field(field):
        raise InvalidArgumentError(
            f"The dataset's field {field!r} is not a Detections field.", hint="Choose another name."
        )
    if hasattr(fo.Sample, field) or hasattr(dataset._sample_doc_cls, field):
        raise InvalidArgumentError(
            f"Cannot name a field {field!r}: it is an attribute of FiftyOne's samples.", hint="Choose another name."
        )
