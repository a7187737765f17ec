"""A per-dataset write lock across threads, processes and hosts.

The owner holds a lease in the database and renews it periodically. The lease of a killed process is released
immediately on its own host, and on other hosts when it expires.
"""

import logging
import os
import socket
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import wraps
from typing import Any, TypeVar, cast

import fiftyone as fo
import psutil
import pymongo
from fiftyone.core.odm import get_db_conn
from pymongo.collection import Collection
from pymongo.errors import DuplicateKeyError, PyMongoError

from fiftyone_dualmem.core.errors import ConflictError
from fiftyone_dualmem.storage.database_errors import translate_database_errors
from fiftyone_dualmem.storage.selection import SampleCollection, get_root_dataset
from fiftyone_dualmem.storage.views import renew_patches

_LEASE_SECONDS = 120
_RENEWAL_SECONDS = 10
_POLL_SECONDS = 0.2
_RELEASE_TIMEOUT_SECONDS = 5
_START_TIME_TOLERANCE_SECONDS = 5  # a larger difference means that the process id was reused
_RENEWAL = {"$currentDate": {"renewed": True}}
_Step = TypeVar("_Step", bound=Callable[..., Any])
_acquired_locks: set[tuple[str, int]] = set()  # (dataset name, thread id)


def _get_lease_collection() -> Collection[dict[str, Any]]:
    return get_db_conn()["dualmem_locks"]


def _is_dead(owner: dict[str, Any]) -> bool:
    if owner["host"] != socket.gethostname():
        return False
    try:
        process = psutil.Process(owner["pid"])
        is_reused_pid = abs(process.create_time() - owner["born"]) > _START_TIME_TOLERANCE_SECONDS
        return bool(process.status() == psutil.STATUS_ZOMBIE or is_reused_pid)
    except psutil.Error as error:
        return isinstance(error, psutil.NoSuchProcess)


def describe_lock_owner(name: str) -> str | None:
    """Return a description of the process that holds the lock on the dataset `name`, or None."""
    leases = _get_lease_collection()
    leases.delete_one({"_id": name, "$expr": {"$lt": [{"$add": ["$renewed", 1000 * _LEASE_SECONDS]}, "$$NOW"]}})
    if (lease := leases.find_one({"_id": name})) is None:
        return None
    owner = lease["owner"]
    if _is_dead(owner):
        leases.delete_one({"_id": name, "owner": owner})
        return None
    return f"another job on the dataset {name!r} (process {owner['pid']} on {owner['host']})"


@contextmanager
def lock(name: str, *, wait: bool = True) -> Iterator[None]:
    """Hold a dataset's write lock across several steps. The dataset does not have to exist yet.

    Args:
        name: the dataset's name.
        wait: whether to wait for another owner to release the lock. If False, that raises an error.

    Example:
        ```python
        with dm.lock(dataset.name):
            dm.fit_filter(dataset, "predictions")
            dm.apply_filter(dataset, "predictions")
        ```
    """
    lock_key = (name, threading.get_ident())
    if lock_key in _acquired_locks:
        yield
        return
    owner = {"host": socket.gethostname(), "pid": os.getpid(), "born": psutil.Process().create_time()}
    lease = {"_id": name, "owner": {**owner, "thread": threading.get_ident()}}
    released = threading.Event()

    def renew_lease() -> None:
        while not released.wait(_RENEWAL_SECONDS):
            with suppress(PyMongoError):
                _get_lease_collection().update_one(lease, _RENEWAL)

    with translate_database_errors():
        has_waited = _acquire_lease(lease, wait)
        _acquired_locks.add(lock_key)
        threading.Thread(target=renew_lease, daemon=True).start()
        try:
            if has_waited and fo.dataset_exists(name):
                fo.load_dataset(name, reload=True)
            yield
            if not _get_lease_collection().count_documents(lease):
                raise ConflictError(
                    f"The lock on the dataset {name!r} expired after {_LEASE_SECONDS} s without renewal.",
                    hint="Run the step again.",
                )
        finally:
            released.set()
            _acquired_locks.discard(lock_key)
            with suppress(PyMongoError), pymongo.timeout(_RELEASE_TIMEOUT_SECONDS):
                _get_lease_collection().delete_one(lease)


def _acquire_lease(lease: dict[str, Any], wait: bool) -> bool:
    """Acquire the lease, and return whether it waited for another owner, which may have changed the dataset."""
    has_waited = False
    while True:
        with suppress(DuplicateKeyError):
            _get_lease_collection().update_one(lease, _RENEWAL, upsert=True)
            return has_waited
        if owner_description := describe_lock_owner(lease["_id"]):
            if not wait:
                raise ConflictError(
                    f"The write lock is held by {owner_description}.", hint="Try again when it has finished."
                )
            if not has_waited:
                logging.getLogger(__name__).warning("Waiting for %s.", owner_description)
            has_waited = True
            time.sleep(_POLL_SECONDS)


def with_dataset_lock(step: _Step) -> _Step:
    """Decorate a step, whose first argument is a sample collection, to run under its dataset's write lock."""

    @wraps(step)
    def run_locked(samples: SampleCollection, *arguments: Any, **options: Any) -> Any:
        with lock(get_root_dataset(samples).name):
            result = step(samples, *arguments, **options)
            # A patches view is a copy. Without an update it would show old values, and `save()` would restore them.
            renew_patches(samples)
            return result

    return cast(_Step, run_locked)
