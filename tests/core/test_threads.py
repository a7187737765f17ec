import itertools
import time

import pytest
from threadpoolctl import threadpool_info

from fiftyone_dualmem.core.threads import map_parallel, map_threaded


def get_blas_thread_counts(_=None):
    return [library["num_threads"] for library in threadpool_info() if library["user_api"] == "blas"]


def test_map_threaded_keeps_order_and_bounds_prefetch():
    items = itertools.count()
    results = map_threaded(lambda n: time.sleep(0.02 * (n % 2 == 0)) or n, items, 2)
    assert list(itertools.islice(results, 5)) == [0, 1, 2, 3, 4]
    assert next(items) <= 10


def test_map_parallel_propagates_errors_and_restores_blas_threads():
    assert list(map_parallel(get_blas_thread_counts, [0])) == [[1] * len(get_blas_thread_counts())]
    before = get_blas_thread_counts()
    with pytest.raises(ZeroDivisionError):
        list(map_parallel(lambda n: 1 / n, [1, 0, 1]))
    assert get_blas_thread_counts() == before
