"""Track the weights that produced an embedding. Embeddings from different revisions of a model are not comparable."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from fiftyone_dualmem.core.arrays import IntArray
from fiftyone_dualmem.core.errors import StaleResultError
from fiftyone_dualmem.core.hashing import hash_rows, hash_values
from fiftyone_dualmem.io.cache import Cache
from fiftyone_dualmem.models.encoders import Critic


def load_current_revision(critic: Critic, on_cpu: bool) -> str:
    """Load the model and return its revision. `on_cpu` avoids allocating GPU memory."""
    import torch

    from fiftyone_dualmem.models.encoders.loading import choose_device, load_encoder

    device, dtype = ("cpu", torch.float32) if on_cpu else choose_device()
    return load_encoder(critic, device, dtype).revision


def has_revision_changed(first: str | None, second: str | None) -> bool:
    """Return whether two revisions differ. None, as stored by release 0.1.0, matches any revision."""
    return None not in (first, second) and first != second


def require_fitted_weights(critic: Critic, revision: str | None) -> None:
    """Raise if `revision` differs from the one that the filter's critic was fitted with."""
    if has_revision_changed(critic.revision, revision):
        raise StaleResultError(
            f"The filter was fitted with other weights of {critic.model} (revision {critic.revision}; the loaded "
            f"revision is {revision}).",
            hint="Use the weights that it was fitted with, or fit it again.",
        )


@dataclass(frozen=True)
class CachedRevisions:
    """Separates the cached embeddings of a critic by revision."""

    cache: Cache
    critic: Critic

    def get_last_revision(self) -> str | None:
        """Return the revision that was last loaded on this machine, or None if the model's directory has changed."""
        return self._read_revision(self._last_key)

    def record_revision(self, revision: str) -> None:
        self._write_revision(self._last_key, revision)
        if self._read_revision(self._first_key) is None:
            self._write_revision(self._first_key, revision)

    def compute_cache_keys(self, fingerprints: IntArray, revision: str | None) -> IntArray:
        """Return the cache keys. The first revision uses the plain fingerprints, to inherit entries without one."""
        if revision == self._read_revision(self._first_key):
            return fingerprints
        return hash_rows(hash_values(revision), fingerprints)

    @property
    def _first_key(self) -> int:
        return hash_values("first revision", self.critic.model)

    @property
    def _last_key(self) -> int:
        directory = self.critic.model.partition("local-dir:")[2]
        entries = sorted(Path(directory).glob("*")) if directory else []
        states = [(path.name, path.stat().st_size, path.stat().st_mtime_ns) for path in entries if path.is_file()]
        return hash_values("last revision", self.critic.model, states)

    def _read_revision(self, key: int) -> str | None:
        (value,) = self.cache.get_values(np.array([key]))
        return value.decode() if value else None

    def _write_revision(self, key: int, revision: str) -> None:
        self.cache.put_values(np.array([key]), [revision.encode()])
