"""Collections, open files, caches and queries stay bounded."""

import json
import os
import sqlite3
import subprocess
import sys
from contextlib import closing
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from bson import ObjectId
from fiftyone.core.odm import get_db_conn

import fiftyone_dualmem as dm
from fiftyone_dualmem.core.arrays import to_object_array
from fiftyone_dualmem.io import cache as file_cache
from fiftyone_dualmem.storage import cache as dataset_cache
from fiftyone_dualmem.storage import selection
from fiftyone_dualmem.storage.proposals import ProposalStore
from fiftyone_dualmem.storage.updates import set_tag

ENTRY = bytes(10_000)


@pytest.mark.skipif(os.name == "nt", reason="needs ulimit")
@pytest.mark.parametrize(
    ("page_count", "call_count"),
    # The long cases are separate, because after 1,000 pages `complete_classes` finishes every image.
    [(25, 8), pytest.param(1000, 0, marks=pytest.mark.slow), pytest.param(1, 100, marks=pytest.mark.slow)],
)
def test_long_review_uses_constant_collections_under_256_open_files(page_count, call_count):
    command = [sys.executable, Path(__file__).parents[1] / "long_review.py", str(page_count), str(call_count)]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr
    measurements = json.loads(result.stdout.splitlines()[-1])
    assert len({measurement["collections"] for measurement in measurements}) == 1
    assert {measurement["open_cursors"] for measurement in measurements} == {0}


def test_file_cache_evicts_least_recently_used_entries(tmp_path, monkeypatch):
    clock = SimpleNamespace(time=lambda: 3600 * hour)
    monkeypatch.setattr(file_cache, "time", clock)
    cache = file_cache.Cache(tmp_path / "cache.sqlite", max_bytes=500_000)
    hour = 0
    cache.put_values(np.array([-1, 0]), [b"a model revision", ENTRY])
    for hour in range(1, 200):
        cache.put_values(np.array([hour]), [ENTRY])
        assert cache.get_values(np.array([0])) == [ENTRY]
        assert cache.path.stat().st_size <= cache.max_bytes + 2 * len(ENTRY)
    assert cache.get_values(np.array([-1, 1, 100, 170, 199])) == [b"a model revision", None, None, ENTRY, ENTRY]


def test_file_cache_without_access_times_opens_and_shrinks_on_write(tmp_path):
    with closing(sqlite3.connect(path := tmp_path / "cache.sqlite")) as database, database:
        database.execute("CREATE TABLE vectors (stamp INTEGER PRIMARY KEY, vector BLOB)")
        database.executemany("INSERT INTO vectors VALUES (?, ?)", ((key, ENTRY) for key in range(200)))
    cache = file_cache.Cache(path, max_bytes=500_000)
    assert cache.get_values(np.array([7])) == [ENTRY]
    cache.put_values(np.array([200]), [ENTRY])
    assert cache.get_values(np.array([7, 200])) == [ENTRY, ENTRY]
    assert path.stat().st_size <= cache.max_bytes


@pytest.mark.parametrize("text", ["10GB", "0", "-1", "nan", "inf"])
def test_invalid_cache_limit_raises(monkeypatch, text):
    monkeypatch.setenv("DUALMEM_CACHE_GB", text)
    with pytest.raises(dm.DualMemError, match=f"DUALMEM_CACHE_GB.*{text}"):
        file_cache.Cache()


def test_dataset_cache_evicts_oldest_entries_but_not_persistent_ones(empty_dataset, monkeypatch):
    monkeypatch.setattr(dataset_cache, "MAX_ENTRIES_PER_KIND", 2)
    arrays = {"values": np.arange(3)}
    dataset_cache.write_arrays(empty_dataset, "lot_1", arrays)
    dataset_cache.write_persistent(empty_dataset, "lot_1", arrays)
    for index in range(5):
        dataset_cache.write_arrays(empty_dataset, f"probe_{index}", arrays)
    entries = get_db_conn().execution_store.find({"dataset_id": empty_dataset._doc.id})
    expires = {entry["key"]: bool(entry.get("expires_at")) for entry in entries if entry["key"] != "__store__"}
    assert expires == {"lot_1": False, "probe_3": True, "probe_4": True}


def test_pool_store_reads_more_keys_than_fit_in_one_command(empty_dataset):
    store = ProposalStore(empty_dataset, config_hash=1)
    keys = 2**62 + np.arange(400_000)
    store.write_proposals(7, int(keys[-1]), b"packed")
    assert store.read_proposals(7, keys) == [b""] * (len(keys) - 1) + [b"packed"]


def test_set_tag_accepts_more_ids_than_fit_in_one_command(dataset):
    absent_ids = [ObjectId(f"{index:024x}") for index in range(900_000)]
    set_tag(dataset, "large", to_object_array([*absent_ids, ObjectId(dataset.last().id)]), to_object_array([]))
    assert dataset.match_tags("large").values("id") == [dataset.last().id]


def test_view_above_query_limit_gives_same_evaluation(fitted_dataset, monkeypatch):
    view = fitted_dataset.select(fitted_dataset.values("id")[54::2])
    expected = dm.evaluate_filter(view, "predictions").to_dict()
    monkeypatch.setattr(selection, "MAX_QUERY_IDS", 3)
    assert "$in" not in selection.SampleSelection(view).query["_id"]
    assert dm.evaluate_filter(view, "predictions").to_dict() == expected
