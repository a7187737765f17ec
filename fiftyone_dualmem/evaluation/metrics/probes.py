"""Separability of novel boxes from background by one signal (section 3.2 of the paper)."""

from dataclasses import dataclass

import numpy as np
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import GroupKFold

from fiftyone_dualmem.core.arrays import BoolArray, FloatArray, IntArray, normalize_rows

FOLDS = 5
BINS = 50


@dataclass(frozen=True, eq=False)
class Probe:
    scores: FloatArray  # per box; higher indicates a novel object. NaN where the signal is missing
    is_novel: BoolArray
    fold_aurocs: FloatArray

    @property
    def auroc(self) -> float:
        return float(self.fold_aurocs.mean())

    @property
    def spread(self) -> float:
        return float(self.fold_aurocs.std())

    def compute_histograms(self) -> tuple[FloatArray, FloatArray, FloatArray]:
        """Return the common bin edges, and the fractions of the novel and of the background boxes in each bin."""
        is_scored = np.isfinite(self.scores)
        edges = np.histogram_bin_edges(self.scores[is_scored], BINS)
        novel = np.histogram(self.scores[is_scored & self.is_novel], edges)[0]
        background = np.histogram(self.scores[is_scored & ~self.is_novel], edges)[0]
        return edges, novel / novel.sum(), background / background.sum()

    @property
    def ovl(self) -> float:
        """The overlap coefficient: the area of the intersection of the two histograms."""
        _, novel, background = self.compute_histograms()
        return float(np.minimum(novel, background).sum())


def fit_probe(signal: FloatArray, is_novel: BoolArray, image_index: IntArray) -> Probe | None:
    """Cross-validate AUROC, grouped by image, of a scalar signal (n,) or a logistic regression on embeddings (n, d).

    Return None if fewer than `FOLDS` images have novel boxes, or background boxes, with a finite signal.
    """
    rows = np.flatnonzero(np.isfinite(signal).all(axis=tuple(range(1, signal.ndim))))
    features = signal[rows] if signal.ndim == 1 else normalize_rows(signal[rows])
    targets = is_novel[rows]
    if min(len(np.unique(image_index[rows][class_mask])) for class_mask in (targets, ~targets)) < FOLDS:
        return None
    scores = np.full(len(signal), np.nan)
    aurocs = []
    for train, test in GroupKFold(FOLDS).split(features, targets, image_index[rows]):
        if len(set(targets[train])) < 2:
            continue
        test_scores = (
            features[test]
            if features.ndim == 1
            else LogisticRegression().fit(features[train], targets[train]).decision_function(features[test])
        )
        scores[rows[test]] = test_scores
        if len(set(targets[test])) == 2:
            aurocs.append(roc_auc_score(targets[test], test_scores))
    return Probe(scores, is_novel, np.array(aurocs)) if aurocs else None
