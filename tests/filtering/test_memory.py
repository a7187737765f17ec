import numpy as np
import pytest
from helpers import make_boxes, make_features
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from sklearn.metrics.pairwise import cosine_similarity

from fiftyone_dualmem.core.budget import Budget
from fiftyone_dualmem.evaluation.metrics.probes import fit_probe
from fiftyone_dualmem.evaluation.metrics.stream import EvaluationSet
from fiftyone_dualmem.filtering.memory import DualMemory
from fiftyone_dualmem.filtering.presets import PRESETS


@given(st.integers(0, 10**6), st.integers(12, 150))
def test_score_matches_paper_equation_excluding_same_image(seed, box_count):
    rng = np.random.default_rng(seed)
    embeddings, group_ids, positive_mask = (
        rng.normal(size=(box_count, 8)).astype(np.float16),
        np.arange(box_count) // 4,
        np.arange(box_count) % 2 == 0,
    )
    cosines = cosine_similarity(embeddings.astype(float))

    def compute_density(row, memory_mask):
        return np.log(np.mean(np.exp(np.sort(cosines[row, memory_mask & (group_ids != group_ids[row])])[-25:] / 0.05)))

    features = make_features(embeddings, group_ids)
    expected = [compute_density(row, ~positive_mask) - compute_density(row, positive_mask) for row in range(box_count)]
    assert DualMemory.fit(features, positive_mask, ~positive_mask).score(features) == pytest.approx(expected, abs=1e-4)


def test_paper_preset_holds_out_quarter_for_threshold():
    group_ids, tags = np.arange(400) // 2, np.array(["pos", "neg"] * 200)
    positive_mask, negative_mask, threshold_mask = PRESETS["paper"].split_calibration_rows(
        group_ids, tags, np.arange(200), Budget(0.1, None), seed=0
    )
    assert (positive_mask.sum(), negative_mask.sum(), threshold_mask.sum()) == (150, 200, 50)
    assert not set(group_ids[threshold_mask]) & set(group_ids[positive_mask])


def test_probe_matches_analytic_auroc_and_overlap():
    rng, is_novel = np.random.default_rng(0), np.arange(20000) % 2 == 0
    probe = fit_probe(rng.normal(size=20000) + is_novel, is_novel, np.arange(20000) // 10)
    assert probe.auroc == pytest.approx(stats.norm.cdf(2**-0.5), abs=0.01)
    assert probe.ovl == pytest.approx(2 * stats.norm.cdf(-0.5), abs=0.02)


def test_probe_folds_do_not_leak_images():
    rng, image_index = np.random.default_rng(0), np.arange(2000) // 20
    assert fit_probe(rng.normal(size=(100, 200))[image_index], image_index % 2 == 0, image_index).auroc < 0.65


def test_metrics_match_manual_calculation():
    tags, match = ["pos", "pos", "pos", "neg", "neg", "neg", "neg", "amb"], [0, 0, 1, -1, -1, -1, -1, 2]
    boxes = make_boxes([[0, 0, 1, 1]] * 8, image=[0, 0, 1, 0, 0, 1, 1, 1], images=4, tag=tags, match=match)
    evaluation_set = EvaluationSet(boxes, np.array([True, True, True, False]), np.array([1, 2, 1, 9]), np.arange(4))
    metrics = evaluation_set.compute_metrics(np.array([1, 0, 1, 1, 1, 1, 0, 1], dtype=bool))
    assert {name: estimate.value for name, estimate in metrics.items()} == {
        "fupi": 1 / 3,
        "sg": 3 / 4,
        "nmh": 2 / 3,
        "objects_lost": 1 / 2,
        "u_recall": 1 / 4,
    }
