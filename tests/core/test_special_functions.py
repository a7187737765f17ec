"""Compare the SciPy-free special functions and confidence bounds with SciPy."""

import numpy as np
import pytest
import scipy.special
import scipy.stats

from fiftyone_dualmem.core import special_functions
from fiftyone_dualmem.core.proportions import compute_clopper_pearson_interval, compute_upper_bound


@pytest.mark.parametrize("n", [1, 2.5, 23, 700.3, 1e6])
def test_upper_bound_matches_clopper_pearson(n):
    for rate in (0, 0.001, 0.1, 0.5, 0.99):
        for confidence in (0.5, 0.9, 0.999):
            expected = scipy.special.betaincinv(rate * n + 1, (1 - rate) * n, confidence)
            assert compute_upper_bound(rate, n, confidence) == pytest.approx(expected, abs=1e-9)


@pytest.mark.parametrize(("successes", "trials"), [(0, 1), (0, 40), (3, 40), (40, 40)])
def test_interval_matches_exact_binomial_interval(successes, trials):
    expected = scipy.stats.binomtest(successes, trials).proportion_ci(0.95, "exact")
    assert compute_clopper_pearson_interval(successes / trials, trials) == pytest.approx(tuple(expected), abs=1e-9)


def test_interval_without_trials_is_uninformative():
    assert compute_clopper_pearson_interval(0, 0) == (0, 1)


@pytest.mark.filterwarnings("error")
def test_extreme_values_neither_overflow_nor_warn():
    x = np.array([[-1000, 0, 1000], [-np.inf, 1, 2], [-np.inf] * 3])
    assert special_functions.expit(x) == pytest.approx(scipy.special.expit(x))
    assert special_functions.logsumexp(x, axis=1) == pytest.approx(scipy.special.logsumexp(x, axis=1))
    assert special_functions.softmax(x[:2], axis=1) == pytest.approx(scipy.special.softmax(x[:2], axis=1))
