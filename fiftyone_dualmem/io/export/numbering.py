"""Resolution of the class ids in YOLO label files that return from a labeling tool.

YOLO text has only class ids. A tool may write its own name list in another order, and renumber only the files that it
saves. So a hand-off includes a manifest of the exported class names and the hashes of the exported label files.
"""

import hashlib
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from fiftyone_dualmem.core.arrays import StringArray, to_object_array
from fiftyone_dualmem.core.classes import ClassNamesById, enumerate_classes
from fiftyone_dualmem.core.errors import InvalidFileError, UnsupportedVersionError
from fiftyone_dualmem.io import files
from fiftyone_dualmem.io.codecs import class_file, yolo

_MANIFEST_NAME = ".hand-off.json"
FORMAT_VERSION = 1


@dataclass(frozen=True)
class _Manifest:
    names: ClassNamesById
    hashes: Mapping[str, str]  # by label file name

    def is_unchanged(self, file: Path) -> bool:
        return self.hashes.get(file.name) == _hash_label_file(file)

    def is_only_renamed_in(self, names: ClassNamesById) -> bool:
        """Return whether `names` keeps the exported ids, and renames only suggested classes (ending in "?")."""
        replaced = [name for key, name in self.names.items() if names.get(key) != name]
        return all(name.endswith("?") and name not in names.values() for name in replaced)


def write_record(directory: Path, classes: Sequence[str]) -> None:
    hashes = {file.name: _hash_label_file(file) for file in files.find_files(directory / "labels", ".txt")}
    record = {"format_version": FORMAT_VERSION, "classes": list(classes), "labels": hashes}
    files.write_file(directory / _MANIFEST_NAME, json.dumps(record))


def read_offered_labels(path: Path) -> list[str]:
    """Return the class names of the hand-off that contains `path`. A tool's own export has no manifest, so none."""
    return list(_read_manifest(_find_root(files.to_absolute_path(path)) / _MANIFEST_NAME).names.values())


def read_names(path: Path, label_files: Sequence[Path], ids: Sequence[str]) -> StringArray:
    """Return each box's class name, given its label file and its class id. `path` contains the label files."""
    root = _find_root(files.to_absolute_path(path))
    manifest = _read_manifest(root / _MANIFEST_NAME)
    unique_files = set(label_files)
    unchanged_files = {file for file in unique_files if manifest.is_unchanged(file)}
    name_lists = _read_name_files(root, unique_files)
    edited = {file: names for file, names in name_lists.items() if names != manifest.names}
    renamed = {file: names for file, names in edited.items() if manifest.is_only_renamed_in(names)}
    box_names = []
    for file, class_id in zip(label_files, ids, strict=True):
        applicable_lists = renamed if file in unchanged_files else edited
        box_names.append(_resolve_name(class_id, applicable_lists or {root / "classes.txt": manifest.names}, file))
    return to_object_array(box_names)


def _resolve_name(class_id: str, name_lists: Mapping[Path, ClassNamesById], label_file: Path) -> str:
    names_by_file = {file: names[class_id] for file, names in name_lists.items() if class_id in names}
    if not names_by_file:
        raise InvalidFileError(
            f"{label_file}: the class id {class_id} has no name.", hint=f"Add it to {next(iter(name_lists))}."
        )
    if len(set(names_by_file.values())) > 1:
        alternatives = " and ".join(f"{name!r} in {file}" for file, name in names_by_file.items())
        raise InvalidFileError(
            f"{label_file}: the class id {class_id} is {alternatives}.",
            hint="Keep only the class list that your labeling tool used.",
        )
    return next(iter(names_by_file.values()))


def _find_root(path: Path) -> Path:
    """Return the nearest directory at or above `path` with a manifest, or else with a class name file."""
    directories = [directory for directory in (path, *path.parents[:3]) if directory.is_dir()]
    for marker_names in ((_MANIFEST_NAME,), yolo.NAME_FILES):
        for directory in directories:
            if any((directory / name).is_file() for name in marker_names):
                return directory
    return directories[0]


def _read_name_files(root: Path, label_files: set[Path]) -> dict[Path, ClassNamesById]:
    """Read the class name files in the label files' directories and their ancestors, up to `root`."""
    ancestors = {ancestor for file in label_files for ancestor in files.to_absolute_path(file).parents}
    directories = [directory for directory in sorted(ancestors) if directory.is_relative_to(root)]
    candidates = [directory / name for directory in directories for name in yolo.NAME_FILES]
    candidates += filter(None, map(yolo.find_name_file, directories))  # also finds a YAML file of any name
    return {file: class_file.index_by_id(class_file.read_classes(file)) for file in candidates if file.is_file()}


def _read_manifest(path: Path) -> _Manifest:
    if not path.is_file():
        return _Manifest({}, {})
    record = files.read_json(path)
    try:
        if record["format_version"] <= FORMAT_VERSION:
            return _Manifest(enumerate_classes(tuple(record["classes"]), 0), dict(record["labels"]))
    except (KeyError, TypeError, ValueError) as error:
        raise InvalidFileError(f"{path} is damaged ({error!r}).", hint="Restore it, or delete it.") from None
    raise UnsupportedVersionError(f"{path} was written by a newer release.", hint="Upgrade fiftyone-dualmem.")


def _hash_label_file(file: Path) -> str:
    """Return the SHA-256 of a file's tokens, ignoring whitespace, because Windows and Git change line endings."""
    return hashlib.sha256(" ".join(files.read_text(file).split()).encode()).hexdigest()
