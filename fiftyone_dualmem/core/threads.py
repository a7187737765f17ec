"""Thread pools, for code that releases the GIL: NumPy, Pillow and database calls."""

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cache
from typing import TYPE_CHECKING, TypeVar

if TYPE_CHECKING:
    from threadpoolctl import ThreadpoolController

Item = TypeVar("Item")
Result = TypeVar("Result")
_MAX_THREADS = 8  # bounds the memory, since each thread holds one item


def map_threaded(function: Callable[[Item], Result], items: Iterable[Item], workers: int) -> Iterator[Result]:
    """Map `function` over `items` in order, with at most `2 * workers` results pending."""
    pool = ThreadPoolExecutor(workers)
    pending: deque[Future[Result]] = deque()
    try:
        for item in items:
            pending.append(pool.submit(function, item))
            if len(pending) > 2 * workers:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)


def map_parallel(function: Callable[[Item], Result], items: Iterable[Item]) -> Iterator[Result]:
    """Map with one thread for each core that BLAS would use. BLAS itself parallelizes only matrix products."""
    blas, thread_count = _get_blas_controller()
    with blas.limit(limits=1):
        yield from map_threaded(function, items, thread_count)


@cache
def _get_blas_controller() -> tuple["ThreadpoolController", int]:
    """Return the controller of the BLAS libraries, and their thread count."""
    import scipy.linalg  # noqa: F401  (loads SciPy's BLAS; lazy, since the server has neither dependency)
    from threadpoolctl import ThreadpoolController

    blas = ThreadpoolController().select(user_api="blas")
    threads = max((library["num_threads"] for library in blas.info()), default=os.cpu_count() or 1)
    return blas, min(threads, _MAX_THREADS)
