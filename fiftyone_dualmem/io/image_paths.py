"""Parsing and normalization of the image paths in annotation files: directories, splits and tool-specific forms."""

import re
import unicodedata
from collections.abc import Iterator
from functools import lru_cache
from urllib.parse import unquote

from fiftyone_dualmem.io.images import SUFFIXES

LABEL_SUFFIXES = (".txt", ".xml")
_GENERIC_DIRECTORIES = {"images", "image", "imgs", "img", "jpegimages", "labels", "label", "annotations"}
"""Directory names that describe the file type, and do not distinguish images."""
_SPLIT_SYNONYMS = {"training": "train", "valid": "val", "validation": "val", "testing": "test"}
_DARKNET = re.compile(r"obj_(.+)_data")
_SPLIT = re.compile(r"(train|training|val|valid|validation|test|testing)[-_]?\d*", re.IGNORECASE)
_UPLOAD_PREFIX = re.compile(r"(?!(19|20)\d\d[01]\d[0-3]\d)[0-9a-f]{8}(-|__)")  # 8 hex digits that are not a date


def is_path(text: str) -> bool:
    """Return whether `text` is a path, as opposed to an id or a stem, which may contain dots."""
    return "/" in text or "\\" in text or text.lower().endswith((*SUFFIXES, *LABEL_SUFFIXES))


def is_absolute(path: str) -> bool:
    return path.startswith("/") or ":/" in path


def split_path(path: str) -> tuple[str, str]:
    """Return the parent and the file name, with forward slashes and in Unicode NFC (macOS uses NFD)."""
    parent, _, name = unicodedata.normalize("NFC", path).replace("\\", "/").rpartition("/")
    return parent, name


def iterate_path_variants(path: str) -> Iterator[str]:
    """Yield the path, then URL-decoded, with normalized whitespace, and without Label Studio's upload prefix."""
    _, is_local_file, local_path = path.partition("?d=")
    if not is_local_file:
        yield path
    decoded = unquote(local_path if is_local_file else path.partition("?")[0])
    yield decoded
    decoded = " ".join(decoded.split())
    yield decoded
    parent, name = split_path(decoded)
    if prefix := get_upload_prefix(name):
        yield f"{parent}/{name.removeprefix(prefix)}"


def get_upload_prefix(path: str) -> str:
    match = _UPLOAD_PREFIX.match(split_path(path)[1])
    return match[0] if match else ""


def to_upload_name(name: str) -> str:
    """Return `name` as Label Studio stores an upload: underscores for spaces, and no other punctuation."""
    return re.sub(r"[^-\w.]", "", name.strip().replace(" ", "_"))


def is_distinctive(directory: str) -> bool:
    return directory not in ("", ".", "..") and directory.casefold() not in _GENERIC_DIRECTORIES


@lru_cache(maxsize=2**16)
def list_directories(parent: str) -> tuple[str, ...]:
    """Return the directory names in `parent` that can distinguish images, innermost first."""
    return tuple(filter(is_distinctive, reversed(parent.split("/"))))


@lru_cache(maxsize=2**16)
def normalize_directories(parent: str) -> tuple[str, ...]:
    """Return `list_directories(parent)` normalized, so that "valid", "Val" and "obj_valid_data" are equal."""
    lowered = (_remove_darknet_affixes(directory.casefold()) for directory in list_directories(parent))
    return tuple(_SPLIT_SYNONYMS.get(directory, directory) for directory in lowered)


def parse_split(directory: str) -> str:
    """Return the split that a directory name denotes, in its original spelling, or ""."""
    name = _remove_darknet_affixes(directory)
    return name if _SPLIT.fullmatch(name) else ""


def find_split(parent: str) -> str:
    """Return the innermost split among the directories of `parent`, or ""."""
    return next(filter(None, map(parse_split, list_directories(parent))), "")


def is_split_conflict(a: str, b: str) -> bool:
    """Return whether two names denote different splits: "train" and "val2017", but not "val" and "val2017"."""
    return bool(parse_split(a) and parse_split(b)) and a[:2].casefold() != b[:2].casefold()


def is_same_series(a: str, b: str) -> bool:
    """Return whether two names differ only in their digits, like "cam0" and "cam1"."""
    return a != b and re.sub(r"\d+", "0", a) == re.sub(r"\d+", "0", b)


def _remove_darknet_affixes(directory: str) -> str:
    match = _DARKNET.fullmatch(directory)
    return match[1] if match else directory
