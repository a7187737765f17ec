"""A stored set of images, whose members are still recognized after their id, path or content changes."""

from base64 import b64decode, b64encode
from dataclasses import dataclass

import numpy as np

from fiftyone_dualmem.core.arrays import BoolArray, IntArray
from fiftyone_dualmem.core.hashing import hash_values
from fiftyone_dualmem.storage.selection import SampleSelection


@dataclass(frozen=True)
class ImageSet:
    """The hashes of each image's sample id, path and content. An image is a member if any of its three hashes is."""

    text: str = ""  # the sorted hashes, base64-encoded

    def to_dict(self) -> dict[str, str]:
        """Return the stored form. Its key is independent of the field name."""
        return {"text": self.text}

    @classmethod
    def from_dict(cls, stored: dict[str, str]) -> "ImageSet":
        return cls(text=stored["text"])

    @property
    def _hashes(self) -> IntArray:
        return np.frombuffer(b64decode(self.text), dtype="<i8")

    def get_mask(self, selection: SampleSelection) -> BoolArray:
        """Return which of the selected images are members."""
        if not self.text:
            return np.zeros(len(selection.images), dtype=bool)
        return np.asarray(np.isin(_compute_image_hashes(selection), self._hashes).any(axis=1))

    def contains_keys(self, image_keys: IntArray) -> BoolArray:
        """Return which of `image_keys` are those of a recorded image."""
        return np.isin(image_keys, self._hashes)

    def with_selection(self, selection: SampleSelection, image_mask: BoolArray) -> "ImageSet":
        """Return the set with the selected images' membership replaced by `image_mask`. Other members remain."""
        hashes = _compute_image_hashes(selection)
        other_hashes = np.setdiff1d(self._hashes, hashes)
        return _encode_hashes(np.append(other_hashes, hashes[image_mask]))


def _compute_image_hashes(selection: SampleSelection) -> IntArray:
    """Return (images, 3) hashes. A missing file's key covers only its name, so its path hash replaces that key."""
    id_hashes = np.array([hash_values(str(sample_id)) for sample_id in selection.images.id], dtype=np.int64)
    path_hashes = np.array([hash_values(path) for path in selection.images.path], dtype=np.int64)
    return np.column_stack([id_hashes, path_hashes, np.where(selection.keys >= 0, selection.keys, path_hashes)])


def _encode_hashes(hashes: IntArray) -> ImageSet:
    return ImageSet(b64encode(np.unique(hashes).astype("<i8").tobytes()).decode())
