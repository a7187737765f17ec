"""Run tasks in this process or on a Ray cluster."""

import logging
import os
import pickle
import socket
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path
from types import ModuleType
from typing import Any, TypeVar

import numpy as np

from fiftyone_dualmem.core.arrays import IntArray, group_indices_by_key
from fiftyone_dualmem.core.errors import DualMemError, InvalidFileError, ResourceError, require_extra
from fiftyone_dualmem.core.threads import map_parallel

LOCAL = "local"
_Task = TypeVar("_Task")
_Result = TypeVar("_Result")
_IMAGES_PER_TASK = 16  # small, so that retrying a lost task takes seconds


@dataclass(frozen=True)
class Cluster:
    """`address` is a Ray cluster's address, "local" to start a cluster on this machine, or None for this process."""

    address: str | None = None

    def __post_init__(self) -> None:
        if self.address:
            require_extra("Running on Ray", "ray", "ray")

    def partition_rows(self, image_index: IntArray) -> list[IntArray]:
        """Partition the rows into tasks, keeping each image's rows together."""
        if not self.address:
            return [np.arange(len(image_index))]
        image_rank = np.unique(image_index, return_inverse=True)[1]
        return [rows for _, rows in group_indices_by_key(image_rank // _IMAGES_PER_TASK)]

    def map_tasks(
        self,
        work: Callable[[_Task], Iterable[_Result]],
        tasks: Iterable[_Task],
        *,
        gpu: bool,
        max_concurrency: int | None = None,
    ) -> Iterator[_Result]:
        """Yield all results of `work` on `tasks`, in any order. Ray retries the tasks of a failed worker.

        With `gpu`, each worker gets a GPU if the cluster has any. At most `max_concurrency` tasks are in memory.
        """
        if not self.address:
            # A model already uses all cores.
            task_results = map(work, tasks) if gpu else map_parallel(lambda task: list(work(task)), tasks)
            yield from chain.from_iterable(task_results)
            return
        tasks = iter(tasks)
        while task_batch := [{"task": pickle.dumps(task)} for task in islice(tasks, max_concurrency)]:
            ray = _connect_ray(self.address)
            resources = ray.cluster_resources()
            gpu_count = int(resources.get("GPU", 0)) if gpu else 0
            initial_size = min(gpu_count or int(resources.get("CPU", 1)), len(task_batch))
            outputs = ray.data.from_items(task_batch, override_num_blocks=len(task_batch)).map(
                _Worker,
                fn_constructor_args=([ray.put(work)],),
                # Ray scales up an actor pool only while each actor has a queued task.
                compute=ray.data.ActorPoolStrategy(
                    min_size=1, max_size=len(task_batch), initial_size=initial_size, max_tasks_in_flight_per_actor=2
                ),
                num_cpus=1,
                num_gpus=min(gpu_count, 1),
            )
            try:
                for output in outputs.iter_rows():
                    results = pickle.loads(output["results"])
                    if isinstance(results, DualMemError):
                        raise results
                    yield from results
            except ray.exceptions.RayError as error:
                cause = str(error).strip().splitlines()[-1]
                raise ResourceError(
                    f"Ray failed at {self.address}: {cause}", hint="Run the step again to resume."
                ) from error


class _Worker:
    def __init__(self, work: list[Any]) -> None:
        import ray

        self.work = ray.get(work[0])

    def __call__(self, row: dict[str, bytes]) -> dict[str, bytes]:
        try:
            return {"results": pickle.dumps(list(self.work(pickle.loads(row["task"]))))}
        except DualMemError as error:
            return {"results": pickle.dumps(error)}


def _connect_ray(address: str) -> ModuleType:
    """Initialize Ray and return its module. An existing connection is reused."""
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    if address == LOCAL:  # despite its name, this makes Ray listen only on loopback on every platform
        os.environ.setdefault("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")
    import ray
    import ray.data

    if not ray.is_initialized():
        try:
            if address not in (LOCAL, "auto"):  # fail fast, since Ray retries for many minutes
                host, _, port = address.rpartition(":")
                socket.create_connection((host.strip("[]"), int(port)), timeout=10).close()
            options = {"include_dashboard": False} if address == LOCAL else {}
            ray.init(address, log_to_driver=False, logging_level=logging.ERROR, **options)
        except (OSError, OverflowError, ValueError, RuntimeError) as error:
            raise ResourceError(
                f"Cannot connect to a Ray cluster at {address!r} ({error}).",
                hint="Set `ray` to local, auto, or the head node's HOST:PORT, and run on one of the cluster's nodes.",
            ) from None
    context = ray.data.DataContext.get_current()
    context.enable_progress_bars = context.print_on_execution_start = False
    logging.getLogger("ray.data").setLevel(logging.ERROR)
    return ray


def require_files(paths: Iterable[str]) -> None:
    """Raise if a path is missing on this worker, so that the image is not silently skipped as unreadable."""
    if missing := next((path for path in paths if not Path(path).exists()), None):
        raise InvalidFileError(
            f"{socket.gethostname()} has no file {missing}.", hint="Each machine needs the images at the same paths."
        )
