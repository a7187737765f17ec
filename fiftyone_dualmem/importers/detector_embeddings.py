"""Import of the detector's own embeddings, such as its decoder queries, together with its boxes."""

import fiftyone as fo
import numpy as np

from fiftyone_dualmem.core.arrays import FloatArray, IntArray
from fiftyone_dualmem.io.npz import MappedArray
from fiftyone_dualmem.models.encoders import DETECTOR_QUERY_CRITIC
from fiftyone_dualmem.storage import attributes, guards
from fiftyone_dualmem.storage.boxes import read_boxes
from fiftyone_dualmem.storage.commit import Changes, commit_changes
from fiftyone_dualmem.storage.commit.merge import Merge
from fiftyone_dualmem.storage.embeddings import EmbeddingStore
from fiftyone_dualmem.storage.selection import SampleSelection


def require_writable_detector_embeddings(dataset: fo.Dataset, field: str) -> None:
    """Validate the embedding attributes before the boxes are written, because they follow in a second commit."""
    guards.require_writable(
        dataset,
        f"{field}.detections",
        attributes.get_embedding_attributes(DETECTOR_QUERY_CRITIC.name, DETECTOR_QUERY_CRITIC.model),
    )


def store_detector_embeddings(
    selection: SampleSelection, merge: Merge, embeddings: FloatArray | MappedArray, embedding_indices: IntArray
) -> int:
    """Store `embeddings[embedding_indices[i]]` on box i of a committed merge, and return the number of such boxes.

    An index of -1, or a row of NaN, means that the box has no embedding.
    """
    boxes, _ = read_boxes(selection, merge.field)
    index_by_label_id = dict(zip(merge.ids, embedding_indices.tolist(), strict=True))
    source_indices = np.array([index_by_label_id.get(label_id, -1) for label_id in boxes.attrs["id"]], dtype=np.int64)
    store = EmbeddingStore(selection, merge.field, boxes)
    store.stage_embeddings(DETECTOR_QUERY_CRITIC, embeddings, source_indices, is_size_checked=True)
    commit_changes(selection.dataset, Changes(embedding_stores=[store]))
    return int((store.has_embeddings(DETECTOR_QUERY_CRITIC) & (source_indices >= 0)).sum())
