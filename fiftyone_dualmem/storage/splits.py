"""The splits in a dataset: the user's sample tags, and the record of the splits that exports assigned."""

from dataclasses import dataclass
from functools import cached_property

import fiftyone as fo
import numpy as np

from fiftyone_dualmem.core.arrays import IntArray, to_object_array
from fiftyone_dualmem.core.splits import Split
from fiftyone_dualmem.io.image_paths import parse_split
from fiftyone_dualmem.storage.attributes import Attribute
from fiftyone_dualmem.storage.commit import ImageColumns
from fiftyone_dualmem.storage.selection import SampleSelection

_FIELD = "dualmem_splits"
_ATTRIBUTES = {_FIELD: Attribute(fo.DictField, "The split that exports assigned, by their settings", (_FIELD,))}
_SPLIT_BY_PREFIX = {"tr": Split.TRAIN, "va": Split.VAL, "te": Split.TEST}


def read_user_splits(selection: SampleSelection) -> IntArray:
    """Return each image's `Split` from sample tags such as `train`, `valid` or `val2017`."""
    splits = np.zeros(len(selection.images), dtype=np.int64)
    for tag in selection.dataset.distinct("tags"):
        if name := parse_split(tag):
            is_tagged = selection.contains_ids(selection.dataset.match_tags(tag).values("id"))
            splits[is_tagged] = np.maximum(splits[is_tagged], _SPLIT_BY_PREFIX[name[:2].lower()])
    return splits


@dataclass(frozen=True, eq=False)
class SplitRecord:
    """The splits assigned under one combination of settings. Other settings have their own entry in the field."""

    selection: SampleSelection
    validation: float
    seed: int
    scene_field: str | None

    @property
    def _key(self) -> str:
        """A stored format. MongoDB reads "." in a key as a path separator."""
        key = f"validation={float(self.validation)} seed={int(self.seed)} scene_field={self.scene_field or ''}"
        return key.replace(".", ",")

    def read_splits(self) -> IntArray:
        names = (entries.get(self._key, "none") for entries in self._entries)
        return np.array([Split[name.upper()] for name in names], dtype=np.int64)

    def plan_update(self, splits: IntArray) -> ImageColumns:
        """Return the change that records `splits` for the images that have no record yet."""
        entries = self._entries
        indices = [index for index in np.flatnonzero(splits) if self._key not in entries[index]]
        updated = to_object_array({**entries[index], self._key: Split(splits[index]).name.lower()} for index in indices)
        return ImageColumns("", self.selection.images.id[indices], {_FIELD: updated}, _ATTRIBUTES)

    @cached_property
    def _entries(self) -> list[dict[str, str]]:
        documents = self.selection.dataset._sample_collection.find({_FIELD: {"$type": "object"}}, [_FIELD])
        entries_by_id = {document["_id"]: document[_FIELD] for document in documents}
        return [entries_by_id.get(sample_id, {}) for sample_id in self.selection.images.id]
