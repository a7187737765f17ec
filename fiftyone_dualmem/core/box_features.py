"""The input features of a scorer, and the `Scorer` protocol."""

from dataclasses import dataclass, fields
from typing import Protocol

import numpy as np

from fiftyone_dualmem.core.arrays import BoolArray, FloatArray, IntArray, RowSelector, normalize_rows
from fiftyone_dualmem.core.boxes import Boxes
from fiftyone_dualmem.core.features import APPEARANCE_FEATURE_SCALE, compute_geometry_features
from fiftyone_dualmem.core.prefilter import Prefilter


@dataclass(frozen=True, eq=False)
class BoxFeatures:
    embeddings: FloatArray  # (n, d) from the critic
    group_ids: IntArray  # (n,) scene keys; a model that was fitted on a box's scene must not score it
    features: FloatArray  # (n, c) `GEOMETRY_FEATURE_NAMES`, then `APPEARANCE_FEATURE_NAMES` if the critic has them
    size: IntArray  # (n,) index in `SIZE_CLASSES`
    query: FloatArray  # (n, q) the detector's query embeddings; q may be 0

    def __len__(self) -> int:
        return len(self.group_ids)

    def __getitem__(self, rows: RowSelector) -> "BoxFeatures":
        return BoxFeatures(*(getattr(self, column.name)[rows] for column in fields(self)))


@dataclass(frozen=True, eq=False)
class ImageDetections:
    """All detections of some images, with masks of the unknown boxes that pass the pre-filter and the known boxes."""

    boxes: Boxes
    stream: BoolArray
    known: BoolArray

    @classmethod
    def from_boxes(cls, boxes: Boxes, prefilter: Prefilter) -> "ImageDetections":
        return cls(boxes, prefilter.get_passing_mask(boxes), ~prefilter.get_unknown_mask(boxes))

    def compute_features(
        self,
        rows: IntArray,
        embeddings: FloatArray,
        appearance_feature_count: int,
        scene_keys: IntArray,
        query: FloatArray | None = None,
    ) -> BoxFeatures:
        """Return the features of `rows`.

        `embeddings` is (len(rows), d + appearance_feature_count), and `scene_keys` has one value for each image.
        """
        dimensions = embeddings.shape[1] - appearance_feature_count
        image_has_rows = self.boxes.count_per_image(rows) > 0
        context_rows = np.flatnonzero(image_has_rows[self.boxes.image_index])
        geometry_features = compute_geometry_features(
            self.boxes[context_rows],
            np.searchsorted(context_rows, rows),
            self.stream[context_rows],
            self.known[context_rows],
        )
        features = np.hstack(
            [geometry_features, embeddings[:, dimensions:].astype(np.float32) / APPEARANCE_FEATURE_SCALE]
        )
        boxes = self.boxes[rows]
        if query is None:
            query = embeddings[:, :0]
        return BoxFeatures(embeddings[:, :dimensions], scene_keys[boxes.image_index], features, boxes.size_class, query)


class Scorer(Protocol):
    def score(self, features: BoxFeatures) -> FloatArray:
        """Return a score for each box. Higher means more likely background."""

    def find_neighbors(self, features: BoxFeatures) -> dict[str, tuple[FloatArray, IntArray]]:
        """Return, for `pos` and `neg`, the cosine similarities and indices of the nearest exemplars. Each is (n, k)."""


def normalize_valid_embeddings(embeddings: FloatArray) -> tuple[BoolArray, FloatArray]:
    """Return the mask of finite, nonzero embeddings, and those embeddings L2-normalized as float16."""
    embeddings = np.asarray(embeddings, dtype=np.float32)  # NumPy is slow in float16
    valid_mask = np.asarray(np.isfinite(embeddings).all(axis=1) & embeddings.any(axis=1))
    return valid_mask, normalize_rows(embeddings[valid_mask]).astype(np.float16)
