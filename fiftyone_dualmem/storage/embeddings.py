"""Box embeddings, stored as float16 in FiftyOne's vector encoding, each with a fingerprint of its inputs."""

import io
import zlib
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any

import fiftyone as fo
import numpy as np
from fiftyone.core.utils import deserialize_numpy_array
from numpy.typing import ArrayLike, DTypeLike

from fiftyone_dualmem.core.arrays import (
    Array,
    BoolArray,
    FloatArray,
    IntArray,
    iterate_chunks,
    pause_garbage_collection,
    to_object_array,
)
from fiftyone_dualmem.core.box_features import normalize_valid_embeddings
from fiftyone_dualmem.core.boxes import Boxes
from fiftyone_dualmem.core.errors import ConflictError, StaleResultError
from fiftyone_dualmem.core.hashing import add_checksum, hash_rows, match_fingerprints
from fiftyone_dualmem.core.threads import map_parallel, map_threaded
from fiftyone_dualmem.io.npz import MappedArray
from fiftyone_dualmem.io.pixels import can_exceed_8_bits
from fiftyone_dualmem.models.encoders import Critic
from fiftyone_dualmem.storage import attributes, guards, review_log
from fiftyone_dualmem.storage.boxes import CONNECTIONS, read_boxes, read_columns
from fiftyone_dualmem.storage.fields import has_sampled_attribute
from fiftyone_dualmem.storage.selection import SampleSelection
from fiftyone_dualmem.storage.updates import write_attrs

_REVISION = "revision"  # key in the `info` of the embedding attribute


@dataclass(frozen=True, eq=False)
class _StagedEmbeddings:
    """Precomputed embeddings that are not stored yet."""

    source: FloatArray | MappedArray
    source_indices: IntArray  # per box: its row in `source`, or -1

    def read_rows(self, rows: IntArray) -> FloatArray:
        return normalize_valid_embeddings(self.source[self.source_indices[rows]])[1]


class EmbeddingStore:
    """Reads and writes the embeddings of a set of boxes, and tracks which are missing or stale.

    A computed embedding is written immediately, because it is expensive and safe to cache. A precomputed one may still
    fail validation, so it is staged until `commit_changes`.
    """

    def __init__(
        self, selection: SampleSelection, field: str, boxes: Boxes, fingerprints: dict[Critic, IntArray] | None = None
    ) -> None:
        self._selection = selection
        self._field = field
        self._boxes = replace(boxes, attrs={"id": boxes.attrs["id"]})
        self._fingerprints = fingerprints or {}
        self._expected_fingerprints: dict[Critic, IntArray] = {}
        self._staged: dict[Critic, _StagedEmbeddings] = {}
        self.computed = 0  # number of embeddings that a model computed in this step

    def get_expected_fingerprints(self, critic: Critic) -> IntArray:
        if critic not in self._expected_fingerprints:
            self._expected_fingerprints[critic] = compute_expected_fingerprints(
                critic, self._selection.keys, self._boxes
            )
        return self._expected_fingerprints[critic]

    def get_fingerprints(self, critic: Critic) -> IntArray:
        """Return the stored fingerprint of each box's embedding, or -1."""
        if critic not in self._fingerprints:
            self._fingerprints[critic] = self._read_fingerprints(critic)
        return self._fingerprints[critic]

    def _read_fingerprints(self, critic: Critic) -> IntArray:
        ids = self._boxes.attrs["id"]
        if not has_sampled_attribute(self._selection.dataset, self._field, critic.name):
            return np.full(len(ids), -1, dtype=np.int64)
        stored_boxes, _ = read_boxes(self._selection, self._field, {"stamp": build_fingerprint_expression(critic)})
        if np.array_equal(stored_boxes.attrs["id"], ids):
            return stored_boxes.attrs["stamp"].astype(np.int64)
        fingerprint_by_id = dict(zip(stored_boxes.attrs["id"], stored_boxes.attrs["stamp"], strict=True))
        return np.array([fingerprint_by_id.get(label_id, -1) for label_id in ids], dtype=np.int64)

    def has_embeddings(self, critic: Critic) -> BoolArray:
        """Return which boxes have an embedding whose fingerprint is current."""
        return match_fingerprints(self.get_fingerprints(critic), self.get_expected_fingerprints(critic))

    def read_embeddings(self, critic: Critic, rows: IntArray) -> FloatArray:
        staged = self._staged.get(critic)
        if staged is None or not (is_staged := staged.source_indices[rows] >= 0).any():
            return self._read_stored(critic, rows)
        embeddings = np.empty((len(rows), staged.source.shape[1]), dtype=np.float16)
        embeddings[is_staged] = staged.read_rows(rows[is_staged])
        if not is_staged.all():
            embeddings[~is_staged] = self._read_stored(critic, rows[~is_staged])
        return embeddings

    def _read_stored(self, critic: Critic, rows: IntArray) -> FloatArray:
        embeddings = read_embeddings(self._selection.dataset, self._field, self._boxes[rows], critic.name)
        if np.isnan(embeddings[:, 0]).any():
            raise StaleResultError(
                f"The boxes in {self._field!r} were modified while their embeddings were being read.",
                hint="Run the step again.",
            )
        return embeddings

    def get_revision(self, critic: Critic) -> str | None:
        """Return the recorded revision of the weights that computed the field's embeddings, or None."""
        declared = self._selection.dataset.get_field(self.get_path(critic))
        return (declared.info or {}).get(_REVISION) if declared else None

    def record_revision(self, critic: Critic, revision: str) -> None:
        if self.get_revision(critic) != revision:
            self._declare_attribute(critic)
            declared = self._selection.dataset.get_field(self.get_path(critic))
            declared.info = {**(declared.info or {}), _REVISION: revision}
            declared.save()

    def get_path(self, critic: Critic) -> str:
        return f"{self._field}.detections.{critic.name}"

    def _declare_attribute(self, critic: Critic) -> None:
        declarations = attributes.get_embedding_attributes(critic.name, critic.model)
        attributes.declare_attributes(self._selection.dataset, f"{self._field}.detections", declarations)

    def require_writable(self, critic: Critic) -> None:
        declarations = attributes.get_embedding_attributes(critic.name, critic.model)
        guards.require_writable(self._selection.dataset, f"{self._field}.detections", declarations)

    def check_document_size(self, critic: Critic, box_mask: BoolArray, dimensions: int) -> None:
        """Raise if the embeddings of the boxes in `box_mask` would make a sample exceed the document size limit."""
        new_boxes = self._boxes[box_mask & (self.get_fingerprints(critic) < 0)]
        guards.check_document_size(self._selection.dataset, self._field, new_boxes, dimensions)

    def put_embeddings(self, critic: Critic, rows: IntArray, embeddings: FloatArray) -> None:
        """Write computed embeddings, (len(rows), d). Call `require_writable` and `check_document_size` first."""
        if len(rows):
            self.get_fingerprints(critic)[rows] = add_checksum(self.get_expected_fingerprints(critic)[rows], embeddings)
            self._declare_attribute(critic)
            sample_ids = self._boxes.images.id[np.unique(self._boxes.image_index[rows])]
            review_log.restore_reviewed_boxes(self._selection.dataset, self._field, list(sample_ids))
            self._write_embeddings(critic, rows, embeddings)

    def stage_embeddings(
        self, critic: Critic, source: FloatArray | MappedArray, source_indices: IntArray, is_size_checked: bool = False
    ) -> None:
        """Stage `source[source_indices[i]]` for box i. An index of -1, or a row of NaN or zeros, means no embedding."""
        if not is_size_checked:
            self.check_document_size(critic, source_indices >= 0, source.shape[1])
        fingerprints = self.get_fingerprints(critic)
        staged_indices = np.full(len(source_indices), -1)

        def read_chunk(chunk: IntArray) -> tuple[IntArray, FloatArray]:
            is_valid, embeddings = normalize_valid_embeddings(source[source_indices[chunk]])
            return chunk[is_valid], embeddings

        for rows, embeddings in map_parallel(read_chunk, iterate_chunks(np.flatnonzero(source_indices >= 0))):
            # An unchanged embedding is either current, or belongs to the box's coordinates before an edit.
            is_changed = fingerprints[rows] < 0
            is_changed[~is_changed] = (
                add_checksum(fingerprints[rows[~is_changed]], embeddings[~is_changed])
                != fingerprints[rows[~is_changed]]
            )
            rows = rows[is_changed]
            fingerprints[rows] = add_checksum(self.get_expected_fingerprints(critic)[rows], embeddings[is_changed])
            staged_indices[rows] = source_indices[rows]
        if (staged_indices >= 0).any():
            self.require_writable(critic)
            self._staged[critic] = _StagedEmbeddings(source, staged_indices)

    def flush_staged(self) -> None:
        for critic, staged in self._staged.items():
            self._declare_attribute(critic)
            chunks = iterate_chunks(np.flatnonzero(staged.source_indices >= 0))
            list(map_threaded(partial(self._write_staged, critic), chunks, CONNECTIONS))
        self._staged.clear()

    def _write_staged(self, critic: Critic, rows: IntArray) -> None:
        self._write_embeddings(critic, rows, self._staged[critic].read_rows(rows))

    def _write_embeddings(self, critic: Critic, rows: IntArray, embeddings: FloatArray) -> None:
        dataset = self._selection.dataset
        header = _build_npy_header(embeddings.shape[1])
        # FiftyOne expects zlib-compressed .npy data. Float16 barely compresses, so the level is 0.
        blobs = to_object_array(
            zlib.compress(header + embedding.tobytes(), 0) for embedding in embeddings.astype("<f2")
        )
        columns = {critic.name: blobs, f"{critic.name}_stamp": self.get_fingerprints(critic)[rows]}
        write_attrs(dataset, self._field, self._boxes[rows], columns)


def compute_expected_fingerprints(critic: Critic, image_keys: IntArray, boxes: Boxes) -> IntArray:
    """Return each box's hash of the critic, the image and the coordinates. `image_keys` has one key per image."""
    fingerprints = hash_rows(critic.fingerprint, image_keys[boxes.image_index], *boxes.xyxy.T)
    if critic.version > 1:
        can_be_high_depth = np.array([can_exceed_8_bits(path) for path in boxes.images.path], dtype=bool)
        differs_from_v1 = critic.needs_zoom_crop(boxes) | can_be_high_depth[boxes.image_index]
        fingerprints[differs_from_v1] = hash_rows(critic.version, fingerprints[differs_from_v1])
    return fingerprints


def build_fingerprint_expression(critic: Critic) -> dict[str, Any]:
    """Return the aggregation expression for a box's fingerprint, or -1 if it or the embedding is missing."""
    has_embedding = {"$eq": [{"$type": f"$$this.{critic.name}"}, "binData"]}
    return {"$cond": [has_embedding, {"$ifNull": [f"$$this.{critic.name}_stamp", -1]}, -1]}


@cache
def _build_npy_header(dimensions: int) -> bytes:
    buffer = io.BytesIO()
    np.save(buffer, np.zeros(dimensions, dtype="<f2"))
    return buffer.getvalue()[: -2 * dimensions]


def _decode_embedding(stored: bytes | ArrayLike) -> Array:
    if not isinstance(stored, bytes):
        return np.asarray(stored, dtype=np.float32).ravel()
    data = zlib.decompress(stored)
    start = 10 + int.from_bytes(data[8:10], "little")  # the .npy preamble ends with the header's length
    if data[:start] == _build_npy_header(max((len(data) - start) // 2, 1)):
        return np.frombuffer(data, dtype="<f2", offset=start)
    return deserialize_numpy_array(stored).ravel()


@pause_garbage_collection()
def read_embeddings(
    dataset: fo.Dataset, field: str, boxes: Boxes, name: str, dtype: DTypeLike = np.float16
) -> FloatArray:
    """Return the embeddings in the attribute `name`, (n, d). A box without one gets a row of NaN."""
    image_indices, box_positions = np.unique(boxes.image_index, return_inverse=True)
    row_by_key = {key: row for row, key in enumerate(zip(box_positions.tolist(), boxes.attrs["id"], strict=True))}
    embeddings: FloatArray | None = None
    for position, columns in read_columns(
        dataset, field, boxes.images.id[image_indices], {"id": "_id", "vector": name}
    ):
        for label_id, stored in zip(columns["id"], columns["vector"], strict=True):
            if stored is None or (row := row_by_key.get((position, label_id))) is None:
                continue
            embedding = _decode_embedding(stored)
            if embeddings is None:
                embeddings = np.full((len(boxes), len(embedding)), np.nan, dtype=dtype)
            if len(embedding) != embeddings.shape[1]:
                raise ConflictError(
                    f"The embeddings in {field}.{name} have {embeddings.shape[1]} and {len(embedding)} dimensions.",
                    hint="Store each model's embeddings under a different name.",
                )
            embeddings[row] = embedding
    return np.full((len(boxes), 1), np.nan, dtype=dtype) if embeddings is None else embeddings
