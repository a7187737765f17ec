"""The filter file's container: a tree of tagged records as a JSON header, with numeric arrays as safetensors.

Nothing is pickled. `schema.py` defines the tags and keys.
"""

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
import safetensors.numpy
from safetensors import SafetensorError

from fiftyone_dualmem.core.arrays import Array, to_object_array
from fiftyone_dualmem.core.errors import InvalidFileError, UnsupportedVersionError

FORMAT_VERSION = 2
_METADATA_KEY = "fiftyone-dualmem"

Decoded = TypeVar("Decoded")


@dataclass(frozen=True)
class Record:
    """A node of the tree. A value is a record, an array, a tuple of values, a JSON mapping or a JSON scalar."""

    tag: str
    values: dict[str, Any]

    def __getitem__(self, key: str) -> Any:
        return self.values[key]


def serialize_filter(root: Record) -> bytes:
    tensors: dict[str, Array] = {}

    def pack_value(value: object, path: str) -> object:
        if isinstance(value, Record):
            return {value.tag: {key: pack_value(item, f"{path}.{key}") for key, item in value.values.items()}}
        if isinstance(value, np.ndarray) and value.dtype != object:
            tensors[path] = np.ascontiguousarray(value)
            return {"tensor": path}
        if isinstance(value, np.ndarray):
            return {"texts": value.tolist()}
        if isinstance(value, tuple):
            return [pack_value(item, f"{path}.{index}") for index, item in enumerate(value)]
        return {"mapping": dict(value)} if isinstance(value, Mapping) else value

    header = json.dumps({"format_version": FORMAT_VERSION, "filter": pack_value(root, "filter")})
    return safetensors.numpy.save(tensors, {_METADATA_KEY: header})


def deserialize_filter(
    data: bytes,
    source: str,
    upgrade: Callable[[int, str, dict[str, Any]], dict[str, Any]],
    decode: Callable[[Record], Decoded],
) -> Decoded:
    """Parse `data`, and return `decode` of its root record.

    Args:
        data: the file's content.
        source: the file's name in error messages.
        upgrade: maps the file's format version, and a record's tag and values, to the values in the current version.
        decode: builds the result. A missing key or a value of the wrong type is reported as a damaged file.
    """

    def unpack_value(value: Any) -> Any:
        if not isinstance(value, dict):
            return tuple(map(unpack_value, value)) if isinstance(value, list) else value
        ((tag, content),) = value.items()
        readers: dict[str, Any] = {"tensor": tensors.__getitem__, "texts": to_object_array, "mapping": dict}
        if tag in readers:
            return readers[tag](content)
        values = {key: unpack_value(item) for key, item in content.items()}
        return Record(tag, upgrade(header["format_version"], tag, values))

    try:
        tensors = safetensors.numpy.load(data)
        metadata_size = int.from_bytes(data[:8], "little")
        metadata = json.loads(data[8 : 8 + metadata_size])["__metadata__"]
        header = json.loads(metadata[_METADATA_KEY])
        if header["format_version"] <= FORMAT_VERSION:
            return decode(unpack_value(header["filter"]))
    except (SafetensorError, AttributeError, KeyError, RecursionError, TypeError, ValueError):
        raise InvalidFileError(
            f"{source} is not a filter file, or is truncated.", hint="Save the filter again."
        ) from None
    raise UnsupportedVersionError(
        f"{source} has format version {header['format_version']}; this release reads up to {FORMAT_VERSION}.",
        hint="Upgrade fiftyone-dualmem.",
    )
