"""Atomic writing of a directory."""

import os
from pathlib import Path

import pytest

from fiftyone_dualmem.core.errors import DualMemError
from fiftyone_dualmem.io import files


def write_sample_files(path):
    with files.write_directory_atomically(path) as directory:
        files.write_file(directory / "a.txt", "a")
        files.write_file(directory / "data" / "b.txt", "b")


def list_names(directory):
    return sorted(path.name for path in directory.iterdir())


def test_existing_empty_directory_is_not_replaced(tmp_path, monkeypatch):
    output_directory = tmp_path / "out"
    (output_directory / "lost+found").mkdir(parents=True)
    inode = output_directory.stat().st_ino
    monkeypatch.chdir(output_directory)
    with files.write_directory_atomically(".") as directory:
        assert directory.parent == output_directory  # so nothing moves between file systems
        files.write_file(directory / "a.txt", "a")
    assert (output_directory.stat().st_ino, list_names(output_directory)) == (inode, ["a.txt", "lost+found"])


@pytest.mark.skipif(os.name == "nt", reason="symbolic links need privileges on Windows")
@pytest.mark.parametrize("exists", [True, False])
def test_symbolic_link_is_preserved(tmp_path, exists):
    if exists:
        (tmp_path / "disk").mkdir()
    (tmp_path / "out").symlink_to(tmp_path / "disk")
    write_sample_files(tmp_path / "out")
    assert (tmp_path / "out").is_symlink()
    assert list_names(tmp_path / "disk") == ["a.txt", "data"]


def test_failure_leaves_no_files_and_non_empty_directory_raises(tmp_path, monkeypatch):
    for output_directory in (tmp_path, tmp_path / "new"):
        with pytest.raises(KeyboardInterrupt), files.write_directory_atomically(output_directory) as directory:
            files.write_file(directory / "a.txt", "a")
            raise KeyboardInterrupt
    rename = Path.rename

    def rename_or_raise(path, target):
        if path.name == "data":
            raise PermissionError(13, "Access is denied")
        return rename(path, target)

    with monkeypatch.context() as patch, pytest.raises(DualMemError, match="Access is denied"):
        patch.setattr(Path, "rename", rename_or_raise)
        write_sample_files(tmp_path)
    assert list_names(tmp_path) == []
    write_sample_files(tmp_path)
    with pytest.raises(DualMemError, match="not empty"):
        write_sample_files(tmp_path)
