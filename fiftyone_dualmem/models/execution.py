"""Batching, parallelism, caching and progress options of a step."""

from dataclasses import dataclass

from fiftyone_dualmem.core.errors import InvalidArgumentError
from fiftyone_dualmem.core.progress import Progress
from fiftyone_dualmem.models.cluster import Cluster


@dataclass(frozen=True)
class ExecutionOptions:
    """Execution options of a step. None of them changes a result."""

    batch_size: int | None = None
    num_workers: int | None = None
    ray: str | None = None
    cache: bool = False  # whether embeddings are also stored in the user's cache directory
    progress: Progress = None

    def __post_init__(self) -> None:
        if self.batch_size is not None and self.batch_size < 1:
            raise InvalidArgumentError(f"`batch_size` must be at least 1; got {self.batch_size}.")
        Cluster(self.ray)  # raises if an address is set and Ray is not installed

    @property
    def cluster(self) -> Cluster:
        return Cluster(self.ray)
