"""A per-dataset cache of arrays that are expensive to compute, shared by the SDK, the App and its workers."""

import re
from base64 import b64decode, b64encode

import fiftyone as fo
import safetensors.numpy
from fiftyone.core.odm import get_db_conn
from fiftyone.operators.store import ExecutionStore

from fiftyone_dualmem.core.arrays import Array

_STORE_NAME = "fiftyone-dualmem-cache-v1"
_TTL_SECONDS = 30 * 24 * 3600
MAX_ENTRIES_PER_KIND = 64


def _open_store(dataset: fo.Dataset) -> ExecutionStore:
    return ExecutionStore.create(_STORE_NAME, dataset._doc.id)


def read_arrays(dataset: fo.Dataset, name: str) -> dict[str, Array] | None:
    text = _open_store(dataset).get(name)
    return None if text is None else safetensors.numpy.load(b64decode(text))


def write_arrays(dataset: fo.Dataset, name: str, arrays: dict[str, Array]) -> None:
    """Store `arrays`, and evict the oldest entries with the same prefix beyond `MAX_ENTRIES_PER_KIND`.

    `name` is `<prefix>_<hash>`, where the hash covers all inputs of the arrays.
    """
    _open_store(dataset).set(name, _encode_arrays(arrays), ttl=_TTL_SECONDS)
    entries = get_db_conn().execution_store
    prefix = name.rpartition("_")[0]
    query = {"store_name": _STORE_NAME, "dataset_id": dataset._doc.id, "key": {"$regex": f"^{re.escape(prefix)}_"}}
    excess = entries.find(query, ["_id"]).sort("_id", -1).skip(MAX_ENTRIES_PER_KIND)
    entries.delete_many({"_id": {"$in": [entry["_id"] for entry in excess]}})


def write_persistent(dataset: fo.Dataset, name: str, arrays: dict[str, Array]) -> None:
    """Store `arrays` that cannot be recomputed. They stay until `name` is written again or the dataset is deleted."""
    _open_store(dataset).delete(name)  # an update would keep the expiry time of an existing entry
    _open_store(dataset).set(name, _encode_arrays(arrays))


def _encode_arrays(arrays: dict[str, Array]) -> str:
    return b64encode(safetensors.numpy.save(arrays)).decode()
