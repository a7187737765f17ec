"""Prefetch model inputs in threads, and batch inputs of equal shape."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeVar

from fiftyone_dualmem.core.errors import ResourceError
from fiftyone_dualmem.core.threads import map_threaded

Key = TypeVar("Key")


def prefetch_inputs(
    function: Callable[..., Any], jobs: Iterable[Sequence[Any]], device: str, workers: int | None
) -> Iterator[Any]:
    """Apply `function` as `starmap` does, in threads: by default 1 for a CPU and 8 for a GPU."""
    if workers is None:
        workers = 1 if device == "cpu" else 8
    return map_threaded(lambda job: function(*job), jobs, max(workers, 1))


def run_batched(
    forward: Callable[[list[Any]], Iterable[Any]], inputs: Iterable[tuple[Key, Any]], batch_size: int
) -> Iterator[tuple[Key, Any]]:
    """Yield each key with its input's output, in any order. Running out of memory halves all later batches.

    Nothing is padded, so an output does not depend on the rest of its batch.
    """
    import torch

    from fiftyone_dualmem.models.kernels import enable_fast_kernels

    pending: dict[tuple[int, ...], list[tuple[Key, Any]]] = {}

    def flush_pending(shape: tuple[int, ...]) -> Iterator[tuple[Key, Any]]:
        nonlocal batch_size
        remaining = pending.pop(shape)
        while remaining:
            keys, batch = zip(*remaining[:batch_size], strict=True)
            try:
                with torch.inference_mode(), enable_fast_kernels():
                    outputs = list(forward(list(batch)))
            except RuntimeError as error:  # CUDA raises a subclass, and MPS a plain RuntimeError
                if "out of memory" not in str(error):
                    raise
                if len(batch) == 1:
                    raise ResourceError(
                        "One image does not fit the GPU's memory.", hint="Free the GPU, or set DUALMEM_DEVICE=cpu."
                    ) from None
                batch_size = len(batch) // 2
                continue
            del remaining[: len(batch)]
            yield from zip(keys, outputs, strict=True)

    for key, value in inputs:
        shape = tuple(value.shape)
        pending.setdefault(shape, []).append((key, value))
        if len(pending[shape]) >= batch_size:
            yield from flush_pending(shape)
        elif sum(map(len, pending.values())) > 4 * batch_size:
            yield from flush_pending(next(iter(pending)))
    while pending:
        yield from flush_pending(next(iter(pending)))
