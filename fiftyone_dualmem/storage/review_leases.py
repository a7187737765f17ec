"""Expiring leases on the boxes that each browser displays, so that concurrent reviewers get different boxes."""

from collections.abc import Iterable
from datetime import datetime, timedelta, timezone
from typing import Any

import fiftyone as fo
from fiftyone.core.odm import get_db_conn
from pymongo import WriteConcern
from pymongo.collection import Collection

from fiftyone_dualmem.storage.review import Box

_LEASE_DURATION = timedelta(minutes=3)


def _get_lease_collection() -> Collection[dict[str, Any]]:
    return get_db_conn().dualmem_claims


def _get_utc_time() -> datetime:
    return datetime.now(timezone.utc)


def list_other_leases(dataset: fo.Dataset, browser_id: str) -> list[Box]:
    """Return the `sample_id` and `bounding_box` of each box that another browser has leased."""
    _get_lease_collection().delete_many({"until": {"$lt": _get_utc_time()}})
    other_leases = _get_lease_collection().find({"dataset": dataset._doc.id, "_id": {"$ne": browser_id}})
    return [box for lease in other_leases for box in lease.get("boxes", ())]


def acquire_lease(dataset: fo.Dataset, browser_id: str, boxes: Iterable[Box]) -> None:
    """Lease `boxes` to `browser_id`, replacing its previous lease."""
    leased_boxes = [{"sample_id": str(box["sample_id"]), "bounding_box": box["bounding_box"]} for box in boxes]
    lease = {"dataset": dataset._doc.id, "boxes": leased_boxes, "until": _get_utc_time() + _LEASE_DURATION}
    _get_lease_collection().update_one({"_id": browser_id}, {"$set": lease}, upsert=True)


def renew_lease(browser_id: str) -> None:
    """Extend the lease with a journaled write, which also makes all previous writes durable across a database crash."""
    journaled = _get_lease_collection().with_options(write_concern=WriteConcern(j=True))
    journaled.update_one(
        {"_id": browser_id}, {"$set": {"until": _get_utc_time() + _LEASE_DURATION}, "$inc": {"beats": 1}}, upsert=True
    )
