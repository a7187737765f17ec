"""Simulations that count violations of the recall guarantee, where the true loss is known exactly."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from fiftyone_dualmem import DualMemError
from fiftyone_dualmem.core.budget import Budget
from fiftyone_dualmem.core.proportions import compute_design_effect, compute_interval
from fiftyone_dualmem.filtering.threshold import Calibration


def make_calibration(scores, image_index, labeled_count, size=0):
    return Calibration(scores, image_index, np.broadcast_to(size, len(image_index)), labeled_count)


def make_correlated_calibration(rng, image_count, correlation):
    """Return a calibration with standard normal scores. A third of the images have no novel box, and some have many."""
    image_index = np.repeat(np.arange(image_count), np.minimum(rng.negative_binomial(0.8, 0.22, image_count), 16))
    scores = correlation**0.5 * rng.normal(size=image_count)[image_index] + (1 - correlation) ** 0.5 * rng.normal(
        size=len(image_index)
    )
    return make_calibration(scores, image_index, image_count)


@pytest.mark.parametrize("correlation", [0.0, 0.4, 0.8])
@pytest.mark.parametrize("image_count", [60, 200, 800])
def test_violation_rate_is_bounded_and_threshold_is_tight(image_count, correlation):
    rng, losses = np.random.default_rng(image_count), []
    while len(losses) < 1000:
        try:
            losses.append(
                stats.norm.sf(
                    make_correlated_calibration(rng, image_count, correlation).compute_thresholds(Budget())[0]
                )
            )
        except DualMemError:
            assert image_count < 100
    assert np.sum(np.array(losses) > 0.1) <= 122
    assert image_count < 800 or np.mean(losses) > 0.06


def test_paper_threshold_equals_quantile():
    calibration = make_correlated_calibration(np.random.default_rng(0), 77, 0.3)
    for alpha in (0.05, 0.1, 0.33):
        expected = np.quantile(calibration.scores, 1 - alpha, method="inverted_cdf")
        assert calibration.compute_thresholds(Budget(alpha, None))[0] == expected


@pytest.mark.parametrize("box_count", [22, 37, 38, 500])
def test_independent_boxes_use_exact_binomial_order_statistic(box_count):
    expected_loss_count = max(k for k in range(box_count) if stats.binom.cdf(k, box_count, 0.1) <= 0.1)
    calibration = make_calibration(np.arange(box_count, dtype=float), np.arange(box_count), box_count)
    assert box_count - 1 - calibration.compute_thresholds(Budget())[0] == expected_loss_count


def test_insufficient_labels_raise_with_required_count():
    calibration = make_calibration(np.arange(21.0), np.arange(21), 42)
    with pytest.raises(DualMemError, match=r"21 novel boxes in 21 images.*about 3 more images.*`alpha` to 0.11"):
        calibration.compute_thresholds(Budget())[0]
    assert calibration.compute_thresholds(Budget(0.11))[0] == 20


def test_clustered_boxes_raise_insufficient_data():
    with pytest.raises(DualMemError, match="900 novel boxes in 3 images"):
        make_calibration(np.random.default_rng(0).normal(size=900), np.arange(900) % 3, 3).compute_thresholds(Budget())[
            0
        ]


@given(st.integers(0, 10**6))
def test_threshold_is_monotonic_in_alpha(seed):
    calibration = make_correlated_calibration(np.random.default_rng(seed), 300, 0.5)
    assert (
        np.diff([calibration.compute_thresholds(Budget(alpha))[0] for alpha in np.linspace(0.05, 0.6, 12)]) <= 0
    ).all()


@pytest.mark.parametrize(("image_count", "is_merged"), [(800, False), (60, True)])
def test_size_class_loss_is_bounded_and_small_classes_merge(image_count, is_merged):
    rng = np.random.default_rng(0)
    base_calibration = make_correlated_calibration(rng, image_count, 0.3)
    size = np.where(base_calibration.scene_keys % 12 == 0, 0, 1 + base_calibration.scene_keys % 2)
    calibration = make_calibration(
        base_calibration.scores + np.array([1.5, 0, -1])[size], base_calibration.scene_keys, image_count, size
    )
    thresholds = calibration.compute_thresholds(Budget())
    suppressed_mask = calibration.scores > thresholds[size]
    assert (
        suppressed_mask.sum()
        <= (
            calibration.scores
            > make_calibration(calibration.scores, base_calibration.scene_keys, image_count).compute_thresholds(
                Budget()
            )[0]
        ).sum()
    )
    assert (thresholds[0] == thresholds[1]) == is_merged
    assert is_merged or (suppressed_mask[size == 0].mean() <= 0.17 and suppressed_mask.mean() > 0.07)
    assert len(set(calibration.compute_thresholds(Budget(0.1, None)))) == 1


def test_design_effect_discounts_duplicate_boxes():
    hits = np.arange(200) % 5 == 0
    assert compute_design_effect(4 * hits, np.full(200, 4)) == pytest.approx(4, rel=0.01)
    exact = stats.binomtest(40, 200).proportion_ci()
    assert compute_interval(4 * hits, np.full(200, 4)) == pytest.approx((exact.low, exact.high), abs=0.001)
