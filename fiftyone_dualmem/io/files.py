"""File reading with errors that name the file, and atomic writing of files and directories."""

import codecs
import json
import os
import re
import shutil
import uuid
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from safetensors import SafetensorError

from fiftyone_dualmem.core.errors import ConflictError, InvalidFileError, ResourceError

PathLike = str | os.PathLike[str]
MAX_BYTES = 2 * 1024**3
_TEMPORARY_SUFFIX = ".partial"
_SYSTEM_FILES = ("lost+found", ".DS_Store", "Thumbs.db", "desktop.ini")


def to_absolute_path(path: PathLike) -> Path:
    """Return the path as FiftyOne stores it: absolute, without "..", and with symbolic links unresolved."""
    return Path(os.path.abspath(Path(path).expanduser()))  # noqa: PTH100


def read_bytes(path: PathLike) -> bytes:
    path = os.path.expanduser(path)  # noqa: PTH111 (a Path costs as much as reading a small file)
    try:
        with open(path, "rb", buffering=0) as file:  # noqa: PTH123
            if (size := os.fstat(file.fileno()).st_size) > MAX_BYTES:
                raise InvalidFileError(
                    f"{path} has {size / 1024**3:.1f} GiB, and the limit is 2 GiB.", hint="Split the file."
                )
            return file.readall()
    except OSError as error:
        raise InvalidFileError(f"Cannot read {path}: {error.strerror}.") from None


def read_start(path: PathLike) -> bytes:
    """Return the first 64 KiB of a file without a byte order mark, for format detection."""
    try:
        with Path(path).expanduser().open("rb") as file:
            return file.read(2**16).removeprefix(codecs.BOM_UTF8)
    except OSError as error:
        raise InvalidFileError(f"Cannot read {path}: {error.strerror}.") from None


def read_text(path: PathLike) -> str:
    try:
        return read_bytes(path).decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise InvalidFileError(f"{path} is not UTF-8 text (byte {error.start}).", hint="Save it as UTF-8.") from None


def read_json(path: PathLike) -> Any:
    data = read_bytes(path)
    try:
        return json.loads(data)
    except json.JSONDecodeError as error:
        raise InvalidFileError(
            f"{path}, line {error.lineno}, column {error.colno}: not valid JSON: {error.msg}."
        ) from None
    except (ValueError, RecursionError) as error:
        raise InvalidFileError(f"{path} is not valid JSON: {error}.") from None


def read_json_lines(path: PathLike) -> list[Any]:
    values = []
    for line_number, line in enumerate(re.split("\r\n|\r|\n", read_text(path)), 1):
        try:
            if line.strip():
                values.append(json.loads(line))
        except (ValueError, RecursionError) as error:
            raise InvalidFileError(
                f"{path}, line {line_number}: not valid JSON: {getattr(error, 'msg', error)}."
            ) from None
    return values


def read_lines(path: PathLike) -> list[str]:
    """Return the non-empty lines of a text file, without surrounding whitespace."""
    return [line.strip() for line in read_text(path).splitlines() if line.strip()]


def walk_files(root: Path, on_error: Callable[[OSError], None] | None = None) -> Iterator[tuple[str, list[str]]]:
    """Yield each directory in `root` with its file names, without hidden entries, following symbolic links.

    A directory is visited once, by a path without links if it has one. A link to an ancestor is a cycle, and is
    skipped. `on_error` receives the error of each directory that cannot be listed.
    """
    real_root = root.resolve()
    visited_directories = {*real_root.parents, *(parent.resolve() for parent in to_absolute_path(root).parents)} - {
        real_root
    }
    pending_roots = deque([root])
    while pending_roots:
        for parent, directory_names, file_names in os.walk(pending_roots.popleft(), onerror=on_error):
            real_parent = Path(parent).resolve()
            if real_parent in visited_directories:
                directory_names.clear()
                continue
            visited_directories.add(real_parent)
            directory_names[:] = sorted(name for name in directory_names if not name.startswith("."))
            links = filter(Path.is_symlink, (Path(parent, name) for name in directory_names))
            pending_roots.extend(link for link in links if link.resolve() not in real_parent.parents)
            yield parent, [name for name in file_names if not name.startswith(".")]


def list_relative_files(directory: Path, *suffixes: str) -> list[str]:
    """Return the sorted relative paths of the non-hidden files under `directory` that end in one of `suffixes`."""
    paths: list[str] = []
    for parent, names in walk_files(directory):
        prefix = "".join(f"{part}/" for part in Path(parent).relative_to(directory).parts)
        paths += [prefix + name for name in names if name.lower().endswith(suffixes)]
    return sorted(paths, key=lambda path: path.split("/"))


def find_files(directory: Path, *suffixes: str) -> list[Path]:
    """Return the files of `list_relative_files`, joined to `directory`."""
    return [directory / path for path in list_relative_files(directory, *suffixes)]


def make_directory(path: PathLike) -> None:
    try:
        Path(path).expanduser().mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise ResourceError(f"Cannot create the directory {path}: {error.strerror}.") from None


@contextmanager
def translate_write_errors(path: PathLike) -> Iterator[None]:
    try:
        yield
    except (OSError, SafetensorError) as error:
        cause = getattr(error, "strerror", None) or error
        raise ResourceError(f"Cannot write {path}: {cause}.", hint="Fix that, and run this again.") from None


@contextmanager
def write_file_atomically(path: PathLike) -> Iterator[Path]:
    """Yield a temporary path, which replaces `path` if the block succeeds."""
    path = Path(path).expanduser()
    temporary_path = path.with_name(_make_temporary_name(path))
    make_directory(path.parent)
    try:
        with translate_write_errors(path):
            yield temporary_path
            temporary_path.replace(path)
    finally:
        with suppress(OSError):
            temporary_path.unlink()


@contextmanager
def write_directory_atomically(path: PathLike) -> Iterator[Path]:
    """Yield a temporary directory, whose content is moved to `path` if the block succeeds.

    `path` must be new or empty. An existing directory is filled and not replaced: it may be a link, a mount point or
    a working directory, and Windows cannot replace a directory.
    """
    directory = Path(path).expanduser().resolve()
    with translate_write_errors(path):
        exists = directory.exists()
        if exists and not _is_empty(directory):
            raise ConflictError(f"{path} exists and is not empty.", hint="Choose a new directory.")
        temporary_path = (directory if exists else directory.parent) / _make_temporary_name(directory)
        temporary_path.mkdir(parents=True)
        try:
            yield temporary_path
            if exists:
                _move_entries(temporary_path, directory)
            else:
                temporary_path.rename(directory)
        finally:
            shutil.rmtree(temporary_path, ignore_errors=True)


def _make_temporary_name(path: Path) -> str:
    return f".{path.name}.{uuid.uuid4().hex[:8]}{_TEMPORARY_SUFFIX}"


def _is_empty(path: Path) -> bool:
    """Return whether a directory contains only system files and the temporary files of interrupted jobs."""
    return path.is_dir() and all(
        entry.name in _SYSTEM_FILES or entry.match(f".*{_TEMPORARY_SUFFIX}") for entry in path.iterdir()
    )


def _move_entries(source: Path, directory: Path) -> None:
    """Move all entries of `source` to `directory`, and move them back on failure."""
    moved: list[Path] = []
    try:
        for entry in sorted(source.iterdir()):
            moved.append(entry.rename(directory / entry.name))
    except BaseException:
        for entry in moved:
            entry.rename(source / entry.name)
        raise


def write_file(path: PathLike, content: bytes | str) -> None:
    with write_file_atomically(path) as temporary_path:
        temporary_path.write_bytes(content.encode() if isinstance(content, str) else content)


def require_no_input(outputs: Iterable[PathLike], inputs: Iterable[PathLike]) -> None:
    """Raise if writing one of `outputs` would replace one of `inputs`."""
    real_inputs = [Path(path).expanduser().resolve() for path in inputs]
    for output in outputs:
        real_output = Path(output).expanduser().resolve()
        if real_output.exists() and any(
            real_output == path or _can_overwrite(real_output, path) for path in real_inputs
        ):
            raise ConflictError(
                f"{output} is an input, and the result would replace it.", hint="Choose another output path."
            )


def _can_overwrite(directory: Path, file: Path) -> bool:
    """Return whether an export to `directory` may replace `file`. Only .txt files in a directory are overwritten."""
    return file.parent == directory and file.suffix.lower() == ".txt"
