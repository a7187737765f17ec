"""Reading of NumPy .npz files. Pickled arrays are rejected."""

import math
import shutil
import tempfile
import weakref
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from numpy.lib import format as npy
from numpy.lib.npyio import NpzFile

from fiftyone_dualmem.core.arrays import Array, IntArray
from fiftyone_dualmem.core.errors import InvalidFileError, format_names
from fiftyone_dualmem.io.files import PathLike

MAX_UNPACKED_BYTES = 16 * 1024**3
_ROWS_PER_MAPPING = 2048  # mapped pages count as resident memory until the mapping is closed


@contextmanager
def open_archive(path: PathLike, required: Sequence[str]) -> Iterator[NpzFile]:
    try:
        with Path(path).expanduser().open("rb") as stream, NpzFile(stream, allow_pickle=False) as file:
            if not set(required) <= set(file.files):
                array_names = format_names(file.files) or "none"
                raise ValueError(f"expected the arrays {format_names(required, 9)}; found {array_names}")
            if file.zip and sum(entry.file_size for entry in file.zip.infolist()) > MAX_UNPACKED_BYTES:
                raise ValueError("it unpacks to more than the limit of 16 GiB")
            yield file
    except (
        OSError,
        ValueError,
        EOFError,
        KeyError,
        MemoryError,
        RuntimeError,
        zipfile.BadZipFile,
        zlib.error,
    ) as error:
        raise InvalidFileError(f"Cannot read {path} as .npz: {getattr(error, 'strerror', None) or error}.") from None


def read_arrays(path: PathLike, required: Sequence[str]) -> dict[str, Array]:
    with open_archive(path, required) as file:
        return {name: np.asarray(file[name]) for name in file.files}


class MappedArray:
    """An array of an .npz file, extracted to an anonymous temporary file. Only the requested rows are loaded."""

    def __init__(self, file: NpzFile, name: str) -> None:
        assert file.zip is not None
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        with file.zip.open(f"{name}.npy") as member:
            read_header = npy.read_array_header_1_0 if npy.read_magic(member) == (1, 0) else npy.read_array_header_2_0
            self.shape, self._is_fortran, self.dtype = read_header(member)
            shutil.copyfileobj(member, self._file, 2**22)
        self._file.flush()
        if self._file.tell() < math.prod(self.shape) * self.dtype.itemsize:
            raise ValueError(f"{name!r} is truncated")

    def __getitem__(self, rows: IntArray) -> Array:
        values = np.empty((len(rows), *self.shape[1:]), self.dtype)
        for start in range(0, len(rows), _ROWS_PER_MAPPING):
            mapped = np.memmap(self._file, self.dtype, "r", shape=self.shape, order="F" if self._is_fortran else "C")
            values[start : start + _ROWS_PER_MAPPING] = mapped[rows[start : start + _ROWS_PER_MAPPING]]
        return values
