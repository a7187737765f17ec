"""A SQLite cache of model outputs by fingerprint, which persists across interrupted jobs and temporary datasets.

The file has a size limit. When a write exceeds it, the least recently used entries are evicted.
"""

import math
import os
import sqlite3
import time
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from platformdirs import user_cache_path

from fiftyone_dualmem.core.arrays import FloatArray, IntArray
from fiftyone_dualmem.core.errors import InvalidArgumentError, ResourceError

DEFAULT_MAX_GIGABYTES = 10
_EVICTION_TARGET = 0.9  # fraction of the limit that remains, so that evictions are infrequent
_MAX_PINNED_BYTES = 64  # entries up to this size are never evicted: they record the model revision of the others
_ACCESS_RESOLUTION_SECONDS = 3600  # repeated reads within this interval do not write to the file
_VACUUM_THRESHOLD = 1.25  # file size, as a multiple of the limit, above which the file is compacted


def get_default_path() -> Path:
    return Path(os.environ.get("DUALMEM_CACHE_DIR") or user_cache_path("fiftyone-dualmem")) / "vectors-v1.sqlite"


def get_max_bytes() -> int:
    """Return the size limit that `DUALMEM_CACHE_GB` sets."""
    text = os.environ.get("DUALMEM_CACHE_GB") or str(DEFAULT_MAX_GIGABYTES)
    with suppress(ValueError):
        if 0 < float(text) < math.inf:
            return int(float(text) * 1e9)
    raise InvalidArgumentError(f"DUALMEM_CACHE_GB must be a positive number of gigabytes; got {text!r}.")


@dataclass(frozen=True)
class Cache:
    path: Path = field(default_factory=get_default_path)
    max_bytes: int = field(default_factory=get_max_bytes)

    @contextmanager
    def _open_database(self) -> Iterator[sqlite3.Connection]:
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            with closing(sqlite3.connect(self.path, timeout=60)) as database, database:
                database.execute("CREATE TABLE IF NOT EXISTS vectors (stamp INTEGER PRIMARY KEY, vector BLOB)")
                database.execute("CREATE TABLE IF NOT EXISTS accesses (stamp INTEGER PRIMARY KEY, period INTEGER)")
                yield database
        except (OSError, sqlite3.Error) as error:
            raise ResourceError(
                f"Cannot use the cache {self.path}: {error}.",
                hint="Free disk space, delete the cache file, or set DUALMEM_CACHE_DIR.",
            ) from None

    def get_values(self, fingerprints: IntArray) -> list[bytes | None]:
        with self._open_database() as database:
            query = "SELECT vector FROM vectors WHERE stamp = ?"
            rows = (database.execute(query, (fingerprint,)).fetchone() for fingerprint in fingerprints.tolist())
            values = [row[0] if row else None for row in rows]
            _record_access(database, fingerprints[[value is not None for value in values]])
            return values

    def put_values(self, fingerprints: IntArray, values: Iterable[bytes]) -> None:
        with self._open_database() as database:
            database.executemany("REPLACE INTO vectors VALUES (?, ?)", zip(fingerprints.tolist(), values, strict=True))
            _record_access(database, fingerprints)
            if _get_used_bytes(database) > self.max_bytes:
                self._evict_entries(database)

    def _evict_entries(self, database: sqlite3.Connection) -> None:
        """Delete the least recently used entries. Those of earlier releases have no access time, and go first."""
        query = (
            "SELECT stamp, length(vector) FROM vectors LEFT JOIN accesses USING (stamp) "
            "WHERE length(vector) > ? ORDER BY period"
        )
        while (excess_bytes := _get_used_bytes(database) - _EVICTION_TARGET * self.max_bytes) > 0:
            evicted = []
            with closing(database.execute(query, (_MAX_PINNED_BYTES,))) as entries:
                for fingerprint, byte_count in entries:
                    evicted.append((fingerprint,))
                    excess_bytes -= byte_count
                    if excess_bytes <= 0:
                        break
            if not evicted:
                break
            database.executemany("DELETE FROM vectors WHERE stamp = ?", evicted)
            database.executemany("DELETE FROM accesses WHERE stamp = ?", evicted)
        database.commit()
        # SQLite reuses free pages, so the file is rewritten only if it is far above the limit.
        if self.path.stat().st_size > _VACUUM_THRESHOLD * self.max_bytes:
            database.execute("VACUUM")

    def get_embeddings(self, fingerprints: IntArray) -> tuple[IntArray, FloatArray]:
        """Return the indices of the cached `fingerprints`, and their embeddings. (n,) -> (k,), (k, d)."""
        values = self.get_values(fingerprints)
        embeddings = [np.frombuffer(value, dtype="<f2") for value in values if value is not None]
        return np.flatnonzero([value is not None for value in values]), np.array(embeddings)

    def put_embeddings(self, fingerprints: IntArray, embeddings: FloatArray) -> None:
        self.put_values(fingerprints, map(bytes, embeddings.astype("<f2")))


def _record_access(database: sqlite3.Connection, fingerprints: IntArray) -> None:
    period = int(time.time() // _ACCESS_RESOLUTION_SECONDS)
    statement = "INSERT INTO accesses VALUES (?, ?) ON CONFLICT (stamp) "
    statement += "DO UPDATE SET period = excluded.period WHERE period != excluded.period"
    database.executemany(statement, ((fingerprint, period) for fingerprint in fingerprints.tolist()))


def _get_used_bytes(database: sqlite3.Connection) -> int:
    page_count, free_page_count, page_size = (
        database.execute(f"PRAGMA {name}").fetchone()[0] for name in ("page_count", "freelist_count", "page_size")
    )
    return int((page_count - free_page_count) * page_size)
