"""Per-image checksums of the boxes that were last written to a field. Any difference from them is a manual edit.

Each box has two hashes: one of its label and coordinates, and one of its confidence and flags. They do not depend on
box ids, so they remain valid when a sample is copied.
"""

from base64 import b64decode, b64encode
from dataclasses import dataclass

import numpy as np

from fiftyone_dualmem.core.arrays import (
    Array,
    BoolArray,
    FloatArray,
    IntArray,
    group_indices_by_key,
    rank_within_groups,
)
from fiftyone_dualmem.core.boxes import Boxes
from fiftyone_dualmem.core.errors import UnsupportedVersionError
from fiftyone_dualmem.core.hashing import hash_rows, hash_values
from fiftyone_dualmem.storage.boxes import read_image_attribute, to_stored_boxes
from fiftyone_dualmem.storage.selection import SampleSelection

NAME = "dualmem_written"
FORMAT_VERSION = "1"
_BYTES_PER_BOX = 8  # two uint32 hashes


@dataclass(frozen=True, eq=False)
class WriteChecksums:
    image_index: IntArray
    label_hash: IntArray  # of each box's label and coordinates
    attribute_hash: IntArray  # of its confidence and flags

    @classmethod
    def from_boxes(cls, boxes: Boxes) -> "WriteChecksums":
        """Hash the stored normalized coordinates if `boxes` were read with them, else those that would be stored."""
        normalized_boxes = boxes.attrs["shares"] if "shares" in boxes.attrs else to_stored_boxes(boxes)
        hash_by_label = {label: hash_values(str(label)) for label in set(boxes.label)}
        labels = np.fromiter(map(hash_by_label.__getitem__, boxes.label), np.int64, len(boxes))
        label_hash = hash_rows(0, labels, *_to_float_bits(normalized_boxes).T)
        attribute_hash = hash_rows(
            0, _to_float_bits(boxes.confidence), boxes.get_flag("iscrowd"), boxes.get_flag("difficult")
        )
        return cls(boxes.image_index, label_hash % 2**32, attribute_hash % 2**32)

    @property
    def label_keys(self) -> IntArray:
        """Per box: a key of its image, label and coordinates. Duplicates are numbered, so that the keys are unique."""
        return _make_keys_unique(hash_rows(0, self.image_index, self.label_hash))

    @property
    def content_keys(self) -> IntArray:
        """The same as `label_keys`, but also of the confidence and flags."""
        return _make_keys_unique(hash_rows(0, self.image_index, self.label_hash, self.attribute_hash))

    def serialize_per_image(self, image_count: int) -> Array:
        """Return the stored text of each image."""
        texts = np.full(image_count, f"{FORMAT_VERSION}:", dtype=object)
        table = np.column_stack([self.label_hash, self.attribute_hash]).astype("<u4")
        for image_index, rows in group_indices_by_key(self.image_index):
            texts[image_index] += b64encode(table[rows].tobytes()).decode()
        return texts


def read_checksums(selection: SampleSelection, field: str) -> tuple[WriteChecksums, Array]:
    """Return the checksums, and each image's stored text, which is None if the image has no checksums."""
    texts = read_image_attribute(selection, field, NAME)
    parts = [text.partition(":") if text else (FORMAT_VERSION, ":", "") for text in texts]
    if unsupported := {version for version, _, _ in parts} - {FORMAT_VERSION}:
        raise UnsupportedVersionError(
            f"The checksums of {field!r} have format version {max(unsupported)}; this release reads {FORMAT_VERSION}.",
            hint="Upgrade fiftyone-dualmem.",
        )
    packed = [b64decode(content) for _, _, content in parts]
    table = np.frombuffer(b"".join(packed), dtype="<u4").reshape(-1, 2).astype(np.int64)
    image_index = np.repeat(np.arange(len(texts)), [len(data) // _BYTES_PER_BOX for data in packed])
    return WriteChecksums(image_index, table[:, 0], table[:, 1]), texts


def find_changed_images(first: WriteChecksums, second: WriteChecksums, image_count: int) -> BoolArray:
    """Return which images have a box that is in only one of the two."""
    only_in_first = first.image_index[~np.isin(first.content_keys, second.content_keys)]
    only_in_second = second.image_index[~np.isin(second.content_keys, first.content_keys)]
    return np.bincount(np.concatenate([only_in_first, only_in_second]), minlength=image_count) > 0


def _to_float_bits(values: FloatArray) -> IntArray:
    """Return the float32 bit patterns. Adding zero maps -0.0 to 0.0."""
    return (np.nan_to_num(values, nan=-1e30) + 0.0).astype(np.float32).view(np.int32)


def _make_keys_unique(keys: IntArray) -> IntArray:
    return hash_rows(0, keys, rank_within_groups(keys, np.zeros(len(keys))))
