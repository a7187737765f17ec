"""Simulation tests of acceptance sampling and of the quality estimators."""

import numpy as np
import pytest

from fiftyone_dualmem.review.similar_names import is_similar_name, merge_vocabularies
from fiftyone_dualmem.training_data.acceptance_sampling import AcceptancePlan
from fiftyone_dualmem.training_data.estimators import (
    estimate_error_rate,
    estimate_missing_rate,
    estimate_rate_from_labels,
    sample_proportional_to_size,
)


@pytest.mark.parametrize("lot_size", [70, 150, 500, 3000])
def test_acceptance_plan_bounds_consumer_risk(lot_size):
    plan, rng = AcceptancePlan(), np.random.default_rng(lot_size)
    acceptance_number = plan.compute_acceptance_number(lot_size)
    size = plan.compute_sample_size(lot_size, acceptance_number)
    rates = []
    for wrong in range(1, lot_size // 8):
        sample_errors = rng.hypergeometric(wrong, lot_size - wrong, size, 20_000)
        rates.append(((sample_errors <= acceptance_number) & (wrong - sample_errors > 0.05 * (lot_size - size))).mean())
    assert 0.07 < max(rates) <= 0.107


def test_min_score_bounds_error_rate_and_accepts_high_scores():
    rng, violation_count, accepted_fractions = np.random.default_rng(0), 0, []
    for _ in range(300):
        scores = rng.random(1500)
        min_score = AcceptancePlan().find_min_score(scores, rng.random(1500) > 0.3 * (1 - scores) ** 2)
        violation_count += min_score < 1 and 0.1 * (1 - min_score) ** 2 > 0.05
        accepted_fractions.append(max(1 - min_score, 0))
    assert violation_count <= 36 and np.median(accepted_fractions) > 0.55
    assert AcceptancePlan().find_min_score(np.ones(44), np.ones(44, bool)) == np.inf


def test_sampling_matches_inclusion_probabilities():
    rng, sizes = np.random.default_rng(0), np.array([1, 1, 2, 3, 5, 8, 60.0])
    draws = [sample_proportional_to_size(sizes, 3, rng) for _ in range(4000)]
    expected_probabilities = dict(
        pair for rows, probabilities in draws for pair in zip(rows, probabilities, strict=True)
    )
    assert np.bincount(np.concatenate([rows for rows, _ in draws])) / 4000 == pytest.approx(
        [expected_probabilities[row] for row in range(7)], abs=0.025
    )


@pytest.mark.parametrize("missing_rate", [0.03, 0.2, 0.6])
def test_missing_rate_interval_coverage(missing_rate):
    rng, covered = np.random.default_rng(1), []
    for _ in range(200):
        objects = rng.poisson(rng.gamma(1, 1, (150, 1)) * [3, 1, 0.2])
        missing_counts = rng.binomial(objects, missing_rate * np.array([0.8, 1.4, 1]))
        rows, probabilities = sample_proportional_to_size(1 + (objects - missing_counts).sum(axis=1) / 2, 20, rng)
        unsampled_counts = missing_counts.sum(axis=0) - missing_counts[rows].sum(axis=0)
        class_estimates, overall = estimate_missing_rate(
            objects.sum(axis=0) - unsampled_counts, 0 * unsampled_counts, missing_counts[rows], probabilities
        )
        truths = [*unsampled_counts / objects.sum(axis=0), unsampled_counts.sum() / objects.sum()]
        covered.append(
            [
                estimate.low <= truth <= estimate.high
                for estimate, truth in zip([*class_estimates, overall], truths, strict=True)
            ]
        )
    assert np.mean(covered, axis=0).min() >= 0.88


def test_no_sample_gives_a_zero_width_interval():
    rng = np.random.default_rng(0)
    for _ in range(100):
        label_counts = rng.choice([1, 11, 5000], 2)
        probabilities = np.full(5, rng.choice([0.2, 1]))
        missing_counts = rng.poisson(rng.choice([0, 1]), (5, 2))
        class_estimates, overall = estimate_missing_rate(
            label_counts, rng.choice([0, 50], 2), missing_counts, probabilities
        )
        checked = int(rng.integers(1, 12))
        wrong = estimate_error_rate(int(rng.integers(checked + 1)), checked, int(rng.choice([0, 9])), 5000)
        for estimate in (*class_estimates, overall, wrong):
            assert estimate.low < estimate.high and "(0% to 0%)" not in str(estimate)
    assert str(estimate_error_rate(0, 11, 0, 11)) == "0% (0% to 29%)"


@pytest.mark.parametrize("probability", [0.5, 1])
def test_class_without_evidence_has_no_estimate(probability):
    class_estimates, _ = estimate_missing_rate(
        np.array([30, 1, 0]), np.zeros(3), np.zeros((5, 3), int), np.full(5, probability)
    )
    assert class_estimates == [0, 0, None]
    assert estimate_error_rate(0, 0, 4, 4) is None
    assert (
        estimate_rate_from_labels(np.array([[1, 0], [0, 0]]), np.array([[3, 0], [2, 0]]), np.array([4, 4]))[0][1]
        is None
    )


def test_similar_name_detection():
    assert all(
        is_similar_name(*pair)
        for pair in [("racket", "Tennis_racket"), ("sharks", "shark"), ("jelly-fish", "jellyfish")]
    )
    assert not any(
        is_similar_name(*pair) for pair in [("cat", "car"), ("sofa", "couch"), ("type 1", "type 2"), ("bat", "boat")]
    )
    assert merge_vocabularies(["tennis racket"], ["racket", "ball", "tennis rackets"]) == ["tennis racket", "ball"]
