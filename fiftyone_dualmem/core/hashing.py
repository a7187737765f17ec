"""Fingerprints that detect stale results. Changing a hash invalidates stored results."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, is_dataclass
from enum import Enum
from hashlib import blake2b
from typing import cast

import numpy as np

from fiftyone_dualmem.core.arrays import Array, BoolArray, FloatArray, IntArray
from fiftyone_dualmem.core.boxes import Boxes

_CHECKSUM_BITS = 20


@dataclass(frozen=True, repr=False)
class HashKey:
    """The literal tag and keys that `hash_values` hashes, so that renaming a class or a field does not change ids."""

    tag: str
    values: Mapping[str, object]

    def __repr__(self) -> str:
        return f"{self.tag}({', '.join(f'{key}={value!r}' for key, value in self.values.items())})"


def _require_stable_repr(value: object) -> None:
    """Reject the types whose `repr` contains the Python names of a class or its members."""
    if isinstance(value, HashKey):
        _require_stable_repr(list(value.values.values()))
    elif type(value) in (tuple, list):
        for item in cast(Iterable[object], value):
            _require_stable_repr(item)
    elif is_dataclass(value) or isinstance(value, Enum | tuple):
        raise TypeError(f"The repr of {type(value)} contains Python names. Pass a HashKey or plain values.")


def hash_values(*parts: object) -> int:
    """Return a 63-bit hash of numeric arrays, bytes, `HashKey`s, and plain values by their `repr`."""
    state = blake2b(digest_size=8)
    for part in parts:
        if not isinstance(part, str | bytes | np.ndarray):
            _require_stable_repr(part)
        data = part.tobytes() if isinstance(part, np.ndarray) else part
        state.update(data if isinstance(data, bytes) else repr(data).encode())
        state.update(b"\0")
    return int.from_bytes(state.digest(), "little") >> 1


def hash_rows(salt: int, *columns: Array) -> IntArray:
    """Return a 63-bit hash of each row of the columns (SplitMix64). Floats are rounded to 0.001."""
    state = np.full(len(columns[0]), salt, dtype=np.uint64)
    for column in columns:
        integers = np.nan_to_num(column * 1000).round() if column.dtype.kind == "f" else column
        state = state + integers.astype(np.int64).view(np.uint64) + np.uint64(0x9E3779B97F4A7C15)
        state = (state ^ (state >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
        state = (state ^ (state >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
        state ^= state >> np.uint64(31)
    return (state >> np.uint64(1)).astype(np.int64)


def hash_image_boxes(boxes: Boxes, *columns: Array) -> IntArray:
    """Return, for each image, an order-independent hash of its boxes' coordinates, confidences and `columns`."""
    sums = np.zeros(len(boxes.images), dtype=np.int64)
    np.add.at(sums, boxes.image_index, hash_rows(0, *boxes.xyxy.T, boxes.confidence * 1000, *columns))
    return sums


def add_checksum(fingerprints: IntArray, embeddings: FloatArray) -> IntArray:
    """Put a checksum of each embedding in its fingerprint's lowest bits, so that replacing it invalidates its score."""
    checksums = np.array([hash_values(embedding) for embedding in embeddings], dtype=np.int64) % (1 << _CHECKSUM_BITS)
    return (fingerprints >> _CHECKSUM_BITS << _CHECKSUM_BITS) | checksums


def match_fingerprints(checksummed: IntArray, fingerprints: IntArray) -> BoolArray:
    """Return where `checksummed` equals `fingerprints`, ignoring the checksum bits."""
    return (checksummed >> _CHECKSUM_BITS) == (fingerprints >> _CHECKSUM_BITS)


def sample_by_hash(keys: IntArray, fraction: float, seed: int, purpose: str) -> BoolArray:
    """Return the mask of a random `fraction` of the keys, independent of their order. `purpose` salts the draw."""
    draws = hash_rows(hash_values(int(seed), purpose), keys)
    return np.isin(draws, np.sort(draws)[: round(fraction * len(keys))])
