"""Storage of a dataset's proposals, in FiftyOne's execution store, which the App never loads.

Entries are keyed by image content, so all runs share them and a changed image has none. They are deleted with the
dataset, and all of them can be recomputed. This module stores bytes: `discovery.proposals` defines their format.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import fiftyone as fo
import numpy as np
from fiftyone.core.odm import get_db_conn
from fiftyone.operators.store import ExecutionStore
from pymongo.collection import Collection

from fiftyone_dualmem.core.arrays import BoolArray, IntArray, iterate_chunks

_STORE_NAME = "fiftyone-dualmem-pool-v1"


@dataclass(frozen=True)
class ProposalStore:
    """`config_hash` identifies the proposal model, and `quantizer_hash` the quantizer that packed an entry."""

    dataset: fo.Dataset
    config_hash: int

    @property
    def _collection(self) -> Collection[dict[str, Any]]:
        """The underlying collection. `ExecutionStore` reads one entry for each call, which is too slow."""
        return get_db_conn().execution_store

    def _build_query(self, key: object) -> dict[str, object]:
        return {"store_name": _STORE_NAME, "dataset_id": self.dataset._doc.id, "key": key}

    def read_quantizer(self) -> bytes | None:
        entry = self._collection.find_one(self._build_query(f"basis {self.config_hash}"))
        return None if entry is None else entry["value"]

    def write_quantizer(self, serialized_quantizer: bytes) -> None:
        """Replace the quantizer, and delete the proposals that the previous one packed."""
        store = ExecutionStore.create(_STORE_NAME, self.dataset._doc.id)
        store.clear()
        store.set(f"basis {self.config_hash}", serialized_quantizer)

    def write_proposals(self, quantizer_hash: int, image_key: int, packed: bytes) -> None:
        values = {"value": packed, "policy": "persist", "expires_at": None}
        update = {"$set": values, "$currentDate": {"created_at": True, "updated_at": True}}
        self._collection.update_one(self._build_query(f"{quantizer_hash} {image_key}"), update, upsert=True)

    def _find_entries(
        self, quantizer_hash: int, image_keys: IntArray, fields: list[str]
    ) -> Iterator[tuple[int, dict[str, Any]]]:
        prefix = f"{quantizer_hash} "
        for batch in iterate_chunks(image_keys):  # a MongoDB command is limited to 16 MB
            entry_keys = [f"{prefix}{image_key}" for image_key in batch.tolist()]
            for entry in self._collection.find(self._build_query({"$in": entry_keys}), fields):
                yield int(entry["key"].removeprefix(prefix)), entry

    def has_proposals(self, quantizer_hash: int, image_keys: IntArray) -> BoolArray:
        """Return which of the images have stored proposals."""
        return np.isin(image_keys, [key for key, _ in self._find_entries(quantizer_hash, image_keys, ["key"])])

    def read_proposals(self, quantizer_hash: int, image_keys: IntArray) -> list[bytes]:
        """Return the packed proposals of each image, which are empty where none are stored."""
        entries = self._find_entries(quantizer_hash, image_keys, ["key", "value"])
        values = {image_key: entry["value"] for image_key, entry in entries}
        return [values.get(image_key, b"") for image_key in image_keys.tolist()]
