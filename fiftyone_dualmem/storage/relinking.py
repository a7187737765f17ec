"""Matching samples whose files are missing to the files that they were moved or renamed to."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import fiftyone as fo
import numpy as np
from bson import ObjectId

from fiftyone_dualmem.core.errors import InvalidFileError, format_count
from fiftyone_dualmem.io.images import compute_content_hash, compute_image_key, read_header
from fiftyone_dualmem.storage.runs import read_runs

CONTENT_HASH = "dualmem_sha256"
"""The attribute of a sample's `metadata` that holds the SHA-256 of its file at import."""


@dataclass(frozen=True)
class _SampleFile:
    sample_id: ObjectId
    path: str
    metadata: dict[str, Any]


def find_moved_files(dataset: fo.Dataset, new_paths: Sequence[str]) -> dict[ObjectId, str]:
    """Return sample id -> new path, for each sample whose content is at one of `new_paths` and not at its own path."""
    if not new_paths:
        return {}
    documents = dataset._sample_collection.find({}, ["filepath", "metadata"]).sort("_id")
    files = [_SampleFile(entry["_id"], entry["filepath"], entry.get("metadata") or {}) for entry in documents]
    moved_paths = _match_by_content_hash([file for file in files if CONTENT_HASH in file.metadata], new_paths)
    matched_paths = set(moved_paths.values())
    remaining_paths = [path for path in new_paths if path not in matched_paths]
    missing_files = [file for file in files if CONTENT_HASH not in file.metadata and _get_file_size(file.path) is None]
    return moved_paths | _match_by_image_key(dataset, missing_files, remaining_paths)


def _match_by_content_hash(files: list[_SampleFile], new_paths: Sequence[str]) -> dict[ObjectId, str]:
    """A sample's own path may be missing, or hold another image, as when a camera restarts its numbering."""
    file_sizes = {file.metadata.get("size_bytes") for file in files}
    hashes_by_path = {path: compute_content_hash(path) for path in new_paths if _get_file_size(path) in file_sizes}
    new_hashes = set(hashes_by_path.values())
    candidates = [file for file in files if file.metadata[CONTENT_HASH] in new_hashes]
    moved_files = [file for file in candidates if compute_content_hash(file.path) != file.metadata[CONTENT_HASH]]
    return _match_paths_by_suffix(moved_files, lambda file: file.metadata[CONTENT_HASH], hashes_by_path)


def _match_by_image_key(
    dataset: fo.Dataset, missing_files: list[_SampleFile], new_paths: list[str]
) -> dict[ObjectId, str]:
    """Match samples that have no content hash by file name and metadata, and verify each match by its `image_key`.

    A discovery run records the keys of its images. Without that record the content cannot be verified, and both
    relinking and adding the file could be wrong, so this raises.
    """
    missing_names = {Path(file.path).name for file in missing_files}
    names = {path: name for path in new_paths if (name := Path(path).name) in missing_names}
    paired_paths = _match_paths_by_suffix(missing_files, lambda file: Path(file.path).name, names)
    candidates = [file for file in missing_files if _has_same_metadata(file, paired_paths.get(file.sample_id))]
    if not candidates:
        return {}
    keys = np.array([compute_image_key(paired_paths[file.sample_id]) for file in candidates], dtype=np.int64)
    is_verified = np.zeros(len(candidates), dtype=bool)
    for run in read_runs(dataset):
        is_verified |= run.known_only.contains_keys(keys)
    # A recorded key may be that of another sample with the same file name, whose file still exists.
    same_name_paths = (path for path in dataset.values("filepath") if Path(path).name in missing_names)
    is_verified &= ~np.isin(keys, [compute_image_key(path) for path in same_name_paths])
    if not is_verified.all():
        example = candidates[is_verified.argmin()]
        unverified_count = format_count((~is_verified).sum(), "sample")
        raise InvalidFileError(
            f"{example.path} is missing, and {paired_paths[example.sample_id]} may be the same image. The dataset "
            f"{dataset.name!r} has no content hash to verify that ({unverified_count} in all).",
            hint="If the images were moved, update their paths with dataset.set_values('filepath', new_paths). "
            "If they are other images, restore the missing files or delete their samples.",
        )
    return {file.sample_id: paired_paths[file.sample_id] for file in candidates}


def _match_paths_by_suffix(
    missing_files: list[_SampleFile], get_group: Callable[[_SampleFile], Hashable], path_groups: Mapping[str, Hashable]
) -> dict[ObjectId, str]:
    """Pair samples and paths of the same group one to one, those with the longest common path suffix first."""
    unpaired_parts = {path: Path(path).parts[::-1] for path in path_groups}
    sample_parts = [Path(file.path).parts[::-1] for file in missing_files]
    paired_paths: dict[ObjectId, str] = {}
    for suffix_length in range(max(map(len, unpaired_parts.values()), default=0), -1, -1):
        paths_by_suffix = defaultdict(list)
        for path, parts in reversed(unpaired_parts.items()):
            paths_by_suffix[path_groups[path], parts[:suffix_length]].append(path)
        for file, parts in zip(missing_files, sample_parts, strict=True):
            paths = paths_by_suffix.get((get_group(file), parts[:suffix_length]))
            if paths and file.sample_id not in paired_paths:
                paired_paths[file.sample_id] = paths.pop()
                del unpaired_parts[paired_paths[file.sample_id]]
    return paired_paths


def _has_same_metadata(file: _SampleFile, path: str | None) -> bool:
    if path is None or file.metadata.get("size_bytes") not in (None, _get_file_size(path)):
        return False
    dimensions = {file.metadata.get("width"), file.metadata.get("height")}
    return None in dimensions or dimensions == set(read_header(path)[:2])


def _get_file_size(path: str) -> int | None:
    try:
        return Path(path).stat().st_size
    except OSError:
        return None
