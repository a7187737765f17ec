"""Clustering of the queued boxes into candidate classes."""

import numpy as np
from scipy.special import softmax
from sklearn.cluster import AgglomerativeClustering

from fiftyone_dualmem.core.arrays import (
    BoolArray,
    FloatArray,
    IntArray,
    StringArray,
    group_indices_by_key,
    normalize_rows,
    to_object_array,
)

UNSORTED = "unsorted"
AUDIT = "audit"
DATASET_CLASS_LOGIT_BONUS = 2  # for a class name from the dataset or the user
_LOGIT_SCALE = 100  # of the cosine similarity to a class name; close to SigLIP's own
_MAX_CLUSTER_DISTANCE = 0.5  # cosine distance, with average linkage


def get_suggested_class(title: str) -> str | None:
    """Return the class name in a group's title, or None."""
    return None if title in (UNSORTED, AUDIT) or title.startswith("#") else title.removesuffix("?")


def predict_name_probabilities(
    crop_embeddings: FloatArray, name_embeddings: FloatArray, is_dataset_class: BoolArray
) -> FloatArray:
    """Return zero-shot class probabilities from image and text embeddings. (n, d), (v, d) -> (n, v)."""
    return softmax(
        _LOGIT_SCALE * normalize_rows(crop_embeddings) @ normalize_rows(name_embeddings).T
        + DATASET_CLASS_LOGIT_BONUS * is_dataset_class,
        axis=1,
    )


def assign_groups(
    embeddings: FloatArray,
    probabilities: FloatArray,
    name_probabilities: FloatArray | None,
    vocabulary: StringArray,
    nearest_classes: StringArray,
) -> tuple[StringArray, IntArray]:
    """Return each box's group title, and the index of its group in review order.

    `name_probabilities` is from `predict_name_probabilities`. `nearest_classes` is the accepted class that each box
    is similar to, or "". Clusters with the same suggested class are merged. A suggested title ends in "?", and
    other groups are numbered. Groups are ordered by the expected number of accepted objects per review action.
    """
    parts = (
        [normalize_rows(embeddings)]
        if name_probabilities is None
        else [normalize_rows(embeddings), np.sqrt(name_probabilities)]
    )
    features = normalize_rows(np.hstack(parts))
    cluster_indices = np.zeros(len(features), dtype=np.int64)
    if len(features) > 1:
        clustering = AgglomerativeClustering(
            None, metric="cosine", linkage="average", distance_threshold=_MAX_CLUSTER_DISTANCE
        )
        cluster_indices = clustering.fit_predict(features)
    box_titles = np.full(len(features), UNSORTED, dtype=object)
    for group_index, rows in group_indices_by_key(cluster_indices):
        if name_probabilities is not None:
            box_titles[rows] = f"{vocabulary[name_probabilities[rows].sum(axis=0).argmax()]}?"
        elif len(rows) > 1:
            box_titles[rows] = f"#{group_index + 1}"
    box_titles[nearest_classes != ""] = nearest_classes[nearest_classes != ""] + "?"

    titles, group_indices = np.unique(box_titles, return_inverse=True)
    objects_per_action = np.zeros(len(titles))
    for group_index, rows in group_indices_by_key(group_indices):
        similarity = (features[rows] @ features[rows].T).sum() - len(rows)
        mean_similarity = max(similarity, 0) / max(len(rows) * (len(rows) - 1), 1)
        expected_correct_count = probabilities[rows].sum() * np.sqrt(mean_similarity)
        objects_per_action[group_index] = (
            -1 if titles[group_index] == UNSORTED else expected_correct_count / (len(rows) - expected_correct_count + 1)
        )
    group_order = np.argsort(np.argsort(-objects_per_action, kind="stable"))[group_indices]
    renumbered_titles = (
        f"#{index + 1}" if name.startswith("#") else name for name, index in zip(box_titles, group_order, strict=True)
    )
    return to_object_array(renumbered_titles), group_order
