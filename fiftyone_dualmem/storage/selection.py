"""Resolution of a dataset or view to images of the root dataset, and to the boxes that the view includes."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any, TypeAlias, TypeGuard

import fiftyone as fo
import numpy as np
from bson import ObjectId
from fiftyone.core.stages import ViewStage

from fiftyone_dualmem.core.arrays import Array, BoolArray, IntArray, to_object_array
from fiftyone_dualmem.core.boxes import Boxes, Images
from fiftyone_dualmem.core.errors import ConflictError, InvalidArgumentError, format_count, format_suggestion
from fiftyone_dualmem.core.hashing import hash_values
from fiftyone_dualmem.io.images import compute_image_keys, read_header

SampleCollection: TypeAlias = fo.Dataset | fo.DatasetView
"""A FiftyOne dataset or view."""


MAX_QUERY_IDS = 100_000  # 2 MB; a MongoDB command is limited to 16 MB
_EVALUATED_ATTRIBUTES = ("label", "bounding_box", "confidence", "iscrowd", "difficult")


def is_collection(value: object) -> TypeGuard[SampleCollection]:
    return isinstance(value, fo.Dataset | fo.DatasetView)


def get_root_dataset(samples: SampleCollection) -> fo.Dataset:
    """Return the dataset of a collection. Raise unless it is an image dataset."""
    if not is_collection(samples):
        raise InvalidArgumentError(f"Expected a FiftyOne dataset or view, found {type(samples).__name__}.")
    dataset = samples._root_dataset
    if dataset.media_type not in (None, "image"):
        raise InvalidArgumentError(
            f"The dataset {dataset.name!r} is a {dataset.media_type} dataset, and only image datasets are supported.",
            hint="Clone its frames or one image slice into a separate dataset.",
        )
    return dataset


def list_detection_fields(samples: SampleCollection) -> list[str]:
    return list(samples._root_dataset.get_field_schema(embedded_doc_type=fo.Detections))


def require_field(samples: SampleCollection, field: str) -> None:
    if field not in (fields := list_detection_fields(samples)):
        _reject_other_field_type(get_root_dataset(samples), field)
        raise InvalidArgumentError(
            f"The dataset {get_root_dataset(samples).name!r} has no Detections field {field!r}.",
            hint=format_suggestion(field, fields) or "Import the boxes first.",
        )


def _reject_other_field_type(dataset: fo.Dataset, field: str) -> None:
    """Raise if `field` exists, with a type other than Detections, and name that type."""
    declared_field = dataset.get_field_schema().get(field)
    field_type = getattr(declared_field, "document_type", type(declared_field))
    if declared_field is None or issubclass(field_type, fo.Detections):
        return
    hint = ""
    if field_type is fo.Polylines:
        output_field = f"{field}_boxes"
        hint = (
            f"Convert it with `dataset.set_values({output_field!r}, [labels and labels.to_detections(mask_size=(256, "
            f"256)) for labels in dataset.values({field!r})])`, and pass {output_field!r}."
        )
    raise InvalidArgumentError(f"{field!r} is a {field_type.__name__} field, and a Detections field is required.", hint)


def require_unedited(samples: SampleCollection, field: str) -> None:
    """Raise if a view stage edits the boxes of `field`. Results are stored, so they must be valid for the dataset."""
    for stage in samples.view()._all_stages:
        if not isinstance(stage, fo.MapLabels | fo.MapValues | fo.SetField):
            continue
        root_field, _, subpath = stage.field.partition(".")
        attribute_name = subpath.removeprefix("detections").strip(".").partition(".")[0]
        if root_field == field and attribute_name in ("", *_EVALUATED_ATTRIBUTES):
            raise InvalidArgumentError(
                f"This view changes the boxes of {field!r} ({type(stage).__name__}), but steps read the stored boxes.",
                hint="Use view.clone(), or save the change into a copy of the field.",
            )


def list_sample_ids(samples: SampleCollection) -> list[ObjectId]:
    """Return the ids of a collection's images; for a patches view, the ids of its source images."""
    return list(dict.fromkeys(samples.values("_sample_id" if samples._is_patches else "_id")))


def build_image_stage(samples: SampleCollection, ids: Iterable[ObjectId | str]) -> ViewStage:
    """Return the view stage that restricts `samples` to the images in `ids`."""
    return fo.SelectBy("sample_id", list(map(str, ids))) if samples._is_patches else fo.Select(list(map(str, ids)))


def can_hide_boxes(samples: SampleCollection) -> bool:
    """Return whether the stages of a view can exclude some of its images' boxes."""
    if samples._is_generated:
        return True
    filtered = {path.partition(".")[0] for path in samples.view()._get_filtered_fields() or ()}
    return bool(filtered & {*list_detection_fields(samples)})


def describe_hidden_boxes(visible_mask: BoolArray, field: str) -> list[str]:
    """Return the note for a result whose view excludes some of its images' boxes, or an empty list."""
    if visible_mask.all():
        return []
    return [
        f"The view hides {format_count((~visible_mask).sum(), 'box')} of {field!r} on these images, and hidden boxes "
        "are excluded. Use the dataset to include them."
    ]


def get_content_version(samples: SampleCollection) -> tuple[object, ...]:
    """Return a value that changes whenever the collection's content may have. It costs one index lookup."""
    dataset = samples._root_dataset
    latest = dataset._sample_collection.find_one({}, ["last_modified_at"], sort=[("last_modified_at", -1)]) or {}
    stages = hash_values(samples.view()._serialize(include_uuids=False))
    return dataset._doc.id, stages, latest.get("last_modified_at"), dataset.last_deletion_at


def find_images_by_name(dataset: fo.Dataset, names: Iterable[str]) -> list[dict[str, Any]]:
    """Return the `_id` and `filepath` of the samples with these file names."""
    pattern = rf"(^|[/\\])({'|'.join(map(re.escape, names))})$"
    return list(dataset._sample_collection.find({"filepath": {"$regex": pattern}}, ["filepath"]))


@lru_cache(maxsize=2**18)
def _read_upright_size(path: str, width: float, height: float, size_bytes: int | None) -> tuple[float, float]:
    """Return the size after EXIF rotation. FiftyOne applies it only to plain JPEG, not to MPO, PNG or WebP."""
    return (height, width) if read_header(path)[:2] == (height, width) else (width, height)


@dataclass(frozen=True, eq=False)
class SampleSelection:
    """The images of a collection, in dataset order. All properties are read lazily and cached."""

    samples: SampleCollection
    only: Sequence[str | ObjectId] | None = None  # sample ids that select a subset of the collection
    moved_paths: Mapping[ObjectId, str] | None = None  # sample id -> a `filepath` that is not committed yet

    @cached_property
    def dataset(self) -> fo.Dataset:
        return get_root_dataset(self.samples)

    @property
    def is_full_dataset(self) -> bool:
        return self.samples is self.dataset or not self.samples._all_stages

    @cached_property
    def query(self) -> dict[str, Any]:
        """A MongoDB query that matches the images. Above `MAX_QUERY_IDS` images, it may match others too."""
        if self._ids is None:
            return {}
        if len(self._ids) > MAX_QUERY_IDS:
            return {"_id": {"$gte": min(self._ids), "$lte": max(self._ids)}}
        return {"_id": {"$in": list(self._ids)}}

    @cached_property
    def _ids(self) -> set[ObjectId] | None:
        if self.only is not None:
            return set(map(ObjectId, self.only))
        return None if self.is_full_dataset else set(list_sample_ids(self.samples))

    @cached_property
    def _documents(self) -> list[dict[str, Any]]:
        projection = ["filepath", "coco_id", "coco_id_text"]
        projection += [f"metadata.{name}" for name in ("width", "height", "num_channels", "size_bytes")]
        cursor = self.dataset._sample_collection.find(self.query, projection).sort("_id")
        documents = [document for document in cursor if self._ids is None or document["_id"] in self._ids]
        if self.moved_paths:
            for document in documents:
                document["filepath"] = self.moved_paths.get(document["_id"], document["filepath"])
        return documents

    @cached_property
    def images(self) -> Images:
        """The images, with their size from the metadata, or else from the file header."""

        def get_image_size(document: dict[str, Any]) -> tuple[float, float]:
            metadata = document.get("metadata") or {}
            if not (metadata.get("width") and metadata.get("height")):
                return read_header(document["filepath"])[:2]
            if metadata.get("num_channels"):  # the metadata was computed by FiftyOne
                return _read_upright_size(
                    document["filepath"], metadata["width"], metadata["height"], metadata.get("size_bytes")
                )
            return metadata["width"], metadata["height"]

        ids = to_object_array(document["_id"] for document in self._documents)
        paths = to_object_array(document["filepath"] for document in self._documents)
        return Images(
            ids, paths, np.array([get_image_size(document) for document in self._documents], float).reshape(-1, 2)
        )

    @cached_property
    def keys(self) -> IntArray:
        return compute_image_keys(self.images)

    @property
    def coco_ids(self) -> Array:
        """Each image's COCO id: an integer, a string or None."""
        numbers = (document.get("coco_id") for document in self._documents)
        texts = (document.get("coco_id_text") for document in self._documents)
        return to_object_array(text if number is None else number for number, text in zip(numbers, texts, strict=True))

    def contains_ids(self, ids: Iterable[ObjectId | str]) -> BoolArray:
        """Return, per image, whether its sample id is in `ids`."""
        id_set = set(map(str, ids))
        return np.array([str(sample_id) in id_set for sample_id in self.images.id], dtype=bool)

    def get_view_mask(self, view: SampleCollection, boxes: Boxes, field: str) -> BoolArray:
        """Return which of this selection's `boxes` the narrower `view` includes."""
        view_selection = SampleSelection(view, self.only)
        visible_mask = view_selection.get_visible_mask(boxes, field)
        return (
            visible_mask
            if view_selection.is_full_dataset
            else visible_mask & self.contains_ids(list_sample_ids(view))[boxes.image_index]
        )

    def get_visible_mask(self, boxes: Boxes, field: str) -> BoolArray:
        """Return which of `boxes` the view includes. A view without `field` includes all boxes of its images."""
        view = self.samples
        require_unedited(view, field)
        if self.is_full_dataset or not view.has_sample_field(field):
            return np.ones(len(boxes), dtype=bool)
        if self.only is not None:
            view = view.add_stage(build_image_stage(view, self.only))
        visible_ids = set(view.values(view._get_label_field_path(field, "_id")[1], unwind=True))
        return np.array([label_id in visible_ids for label_id in boxes.attrs["id"]], dtype=bool)


class GuardedView(fo.DatasetView):
    """A view whose label filters are only for display. Saving a plain view would delete the hidden boxes."""

    def save(self, fields: str | Iterable[str] | None = None) -> None:
        raise ConflictError(
            "Saving this view would delete the boxes that it hides, with their review decisions.",
            hint="Review decisions are stored immediately and need no save. To keep the view, use "
            "dataset.save_view(name, view).",
        )
