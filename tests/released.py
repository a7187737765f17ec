"""Loads the fixtures in data/v2, which commit bc373b8 stored."""

import shutil
from pathlib import Path

import bson
import fiftyone as fo
from fiftyone.core.odm import get_db_conn
from helpers import read_json

V2 = Path(__file__).parent / "data" / "v2"
V2_EXPECTED = read_json(V2 / "expected.json")


def unpack_v2_archive(name, directory):
    """Extracts `name`.zip into `directory`, and resolves the placeholder DIRECTORY in its JSON files."""
    shutil.unpack_archive(V2 / f"{name}.zip", directory)
    for path in directory.rglob("*.json"):
        path.write_text(path.read_text().replace("DIRECTORY", directory.as_posix()))
    return directory


def load_v2_dataset(name, directory):
    """Imports the dataset "filtering" or "discovery", with the entries of its execution store."""
    unpack_v2_archive(name, directory)
    dataset = fo.Dataset.from_dir(str(directory), fo.types.FiftyOneDataset)
    for entry in bson.decode_all((directory / "execution_store.bson").read_bytes()):
        if entry["expires_at"]:  # MongoDB's TTL index would delete an entry whose date has passed
            entry["expires_at"] = None
        get_db_conn().execution_store.insert_one(entry | {"dataset_id": dataset._doc.id})
    return dataset
