"""Array type aliases and NumPy helpers."""

import gc
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

Array = NDArray[Any]
FloatArray = NDArray[np.floating[Any]]
IntArray = NDArray[np.integer[Any]]
BoolArray = NDArray[np.bool_]
StringArray = NDArray[Any]
RowSelector = BoolArray | IntArray | slice | list[int]
_CHUNK_SIZE = 4096


@contextmanager
def pause_garbage_collection() -> Iterator[None]:
    """Disable Python's cyclic garbage collector, which dominates the time to allocate millions of objects."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def to_object_array(values: Iterable[object]) -> Array:
    """Return a one-dimensional object array. Nested sequences stay single elements."""
    return np.fromiter(values, dtype=object)


def to_array(value: Any, dtype: DTypeLike = np.float64) -> Array:
    """Convert a list, an array, or a torch tensor of any device and dtype to a NumPy array."""
    if hasattr(value, "detach"):
        value = value.detach().cpu()
        value = (value.double() if value.is_floating_point() else value).numpy()
    return np.asarray(value, dtype=dtype)


def indices_to_mask(size: int, rows: IntArray | list[int]) -> BoolArray:
    """Return a mask of length `size` that is True at `rows`. The index -1 is ignored."""
    return np.isin(np.arange(size), rows)


def normalize_rows(vectors: FloatArray) -> FloatArray:
    """Return the L2-normalized rows as float32. (n, d) -> (n, d)."""
    vectors = np.asarray(vectors, dtype=np.float32)
    return vectors / np.maximum(np.linalg.norm(vectors, axis=-1, keepdims=True), np.float32(1e-12))


def group_indices_by_key(keys: IntArray) -> Iterator[tuple[int, IntArray]]:
    """Yield each distinct key, in ascending order, with the indices at which it occurs."""
    order = np.argsort(keys, kind="stable")
    distinct, starts = np.unique(keys[order], return_index=True)
    return zip(distinct.tolist(), np.split(order, starts[1:]), strict=False)


def iterate_chunks(rows: IntArray) -> Iterator[IntArray]:
    """Yield `rows` in chunks of at most `_CHUNK_SIZE`, which bounds the memory for their embeddings."""
    return (rows[start : start + _CHUNK_SIZE] for start in range(0, len(rows), _CHUNK_SIZE))


def rank_within_groups(keys: IntArray, values: FloatArray) -> IntArray:
    """Return each value's descending rank among those with the same key, from 0. Stable; NaN ranks last."""
    order = np.lexsort((-values, keys))
    ranks = np.empty(len(keys), dtype=np.int64)
    ranks[order] = np.arange(len(keys)) - np.searchsorted(keys[order], keys[order])
    return ranks
