"""The methods of the paper's Tables 4 and 5, and their comparison at equal novel-box loss."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

import numpy as np
from sklearn.cluster import MiniBatchKMeans
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score

from fiftyone_dualmem.core.arrays import BoolArray, FloatArray, IntArray, normalize_rows
from fiftyone_dualmem.core.box_features import BoxFeatures
from fiftyone_dualmem.core.boxes import SIZE_CLASSES
from fiftyone_dualmem.filtering.memory import DualMemory, compute_log_density

_KERNELS = ((25, 0.05), (5, 0.05), (100, 0.05), (25, 0.01), (25, 0.2))  # (k, temperature); the paper's is first
_PROTOTYPE_COUNTS = {"pos": 16, "neg": 64}
_RESAMPLE_COUNT = 400


def format_memory_method_name(critic: str) -> str:
    return f"memories on {critic}"


def iterate_paper_methods(
    critics: Mapping[str, tuple[BoxFeatures, BoxFeatures]],
    novel_mask: BoolArray,
    background_mask: BoolArray,
    detector: str | None,
) -> Iterator[tuple[str, FloatArray]]:
    """Yield each method's name and its scores for the test boxes.

    `critics` maps each critic to its (calibration, test) features. The first critic is used for Table 4's variants.
    `detector` is the key of the detector's query embeddings, if present.
    """
    primary_critic, *other_critics = critics
    train, test = critics[primary_critic]
    memory = DualMemory.fit(train, novel_mask, background_mask, k=max(k for k, _ in _KERNELS))
    neighbors = memory.find_neighbors(test)
    for k, temperature in _KERNELS:
        name = format_memory_method_name(primary_critic)
        if (k, temperature) != _KERNELS[0]:
            name += f", k = {k}, T = {temperature}"
        novel_density = compute_log_density(neighbors["pos"][0][:, :k], temperature)
        background_density = compute_log_density(neighbors["neg"][0][:, :k], temperature)
        yield name, background_density - novel_density

    max_similarity = {}
    for tag, box_mask in (("pos", novel_mask), ("neg", background_mask)):
        kmeans = MiniBatchKMeans(min(_PROTOTYPE_COUNTS[tag], box_mask.sum()), random_state=0).fit(
            normalize_rows(train.embeddings[box_mask])
        )
        max_similarity[tag] = (normalize_rows(test.embeddings) @ normalize_rows(kmeans.cluster_centers_).T).max(axis=1)
    yield f"K-means prototypes on {primary_critic}", max_similarity["neg"] - max_similarity["pos"]

    for name in other_critics:
        other_train, other_test = critics[name]
        yield (
            format_memory_method_name(name),
            DualMemory.fit(other_train, novel_mask, background_mask).score(other_test),
        )
        fused = DualMemory.fit(_concatenate_embeddings(train, other_train), novel_mask, background_mask)
        yield (
            format_memory_method_name(f"{primary_critic} + {name}"),
            fused.score(_concatenate_embeddings(test, other_test)),
        )
    if detector and detector != primary_critic:
        paper_memory = replace(memory, k=_KERNELS[0][0])
        query_train, query_test = critics[detector]
        box_mask = novel_mask | background_mask
        train_features = np.column_stack(
            [paper_memory.score(train[box_mask]), normalize_rows(query_train.embeddings[box_mask])]
        )
        test_features = np.column_stack([paper_memory.score(test), normalize_rows(query_test.embeddings)])
        head = LogisticRegression(max_iter=500).fit(train_features, background_mask[box_mask])
        yield f"{format_memory_method_name(primary_critic)} + residual head", head.decision_function(test_features)


def _concatenate_embeddings(first: BoxFeatures, second: BoxFeatures) -> BoxFeatures:
    """Return `first` with the normalized embeddings of both critics concatenated."""
    return replace(first, embeddings=np.hstack([normalize_rows(first.embeddings), normalize_rows(second.embeddings)]))


@dataclass(frozen=True)
class MethodResult:
    """A method's metrics on the test boxes, at the threshold that suppresses exactly alpha of the novel boxes."""

    threshold: float
    removed: float  # fraction of the background boxes
    gain: tuple[float, float]  # paired 95% bootstrap interval of `removed` minus the reference method's
    lost_by_size: tuple[float, ...]  # NaN for a size class without novel boxes
    auroc: float


def evaluate_methods(
    scores: Mapping[str, FloatArray],
    reference: str,
    is_novel: BoolArray,
    size_class: IntArray,
    image_index: IntArray,
    alpha: float,
) -> dict[str, MethodResult]:
    """Evaluate each method on novel and background boxes. Each bootstrap resample of images sets its own threshold."""
    image_index = np.unique(image_index, return_inverse=True)[1]
    image_count = image_index.max() + 1
    rng = np.random.default_rng(0)
    resamples = np.vstack(
        [np.ones(image_count), rng.multinomial(image_count, np.full(image_count, 1 / image_count), _RESAMPLE_COUNT)]
    ).astype(np.float32)

    def compute_operating_points(score: FloatArray) -> tuple[FloatArray, FloatArray]:
        order = np.flatnonzero(is_novel)[np.argsort(-score[is_novel], kind="stable")]
        thresholds = np.empty(len(resamples))
        removed_fractions = np.empty(len(resamples))
        for index, image_weights in enumerate(resamples):
            lost = np.cumsum(image_weights[image_index[order]], dtype=np.float64)
            weights = image_weights[image_index[~is_novel]]
            last = min(np.searchsorted(lost, alpha * lost[-1] + 1e-9), len(order) - 1)
            thresholds[index] = score[order[last]]
            removed_fractions[index] = weights[score[~is_novel] > thresholds[index]].sum() / max(weights.sum(), 1)
        return thresholds, removed_fractions

    operating_points = {name: compute_operating_points(score) for name, score in scores.items()}
    results = {}
    for name, (thresholds, removed_fractions) in operating_points.items():
        low, high = np.quantile((removed_fractions - operating_points[reference][1])[1:], (0.025, 0.975))
        lost = [scores[name][is_novel & (size_class == index)] > thresholds[0] for index in range(len(SIZE_CLASSES))]
        by_size = tuple(float(is_lost.mean()) if len(is_lost) else np.nan for is_lost in lost)
        auroc = float(roc_auc_score(~is_novel, scores[name]))
        results[name] = MethodResult(
            float(thresholds[0]), float(removed_fractions[0]), (float(low), float(high)), by_size, auroc
        )
    return results
