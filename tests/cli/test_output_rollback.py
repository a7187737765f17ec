"""A command replaces all of its output files or none."""

from pathlib import Path

import pytest

from fiftyone_dualmem.cli.outputs import DECISIONS, FILTER, REPORT, Outputs
from fiftyone_dualmem.core.errors import DualMemError

FILE_NAMES = (FILTER, *DECISIONS, *REPORT)


def write_outputs(outputs, text):
    with outputs.stage_files() as staging_directory:
        for name in FILE_NAMES:
            (staging_directory / name).write_text(text)


def read_directory(directory):
    return {path.name: path.read_text() for path in directory.iterdir()}


@pytest.mark.parametrize("failing_name", FILE_NAMES)
@pytest.mark.parametrize("failing_rename_index", [0, 1])
def test_failed_rename_restores_previous_outputs(tmp_path, monkeypatch, failing_name, failing_rename_index):
    write_outputs(Outputs.from_directory(tmp_path, FILE_NAMES, []), "previous")
    (tmp_path / "results.json").write_text("previous")
    expected = read_directory(tmp_path)
    outputs = Outputs(tmp_path, FILE_NAMES, [tmp_path / "results.json"])
    original_replace = Path.replace
    renamed_names = []

    def replace_or_raise(source, destination):
        renamed_names.append(source.name)
        if source.name == failing_name and renamed_names.count(failing_name) == failing_rename_index + 1:
            raise PermissionError(13, "The file is used by another process")
        return original_replace(source, destination)

    monkeypatch.setattr(Path, "replace", replace_or_raise)
    with pytest.raises(DualMemError, match=f"{failing_name}: The file is used by another process"):
        write_outputs(outputs, "new")
    assert read_directory(tmp_path) == expected
    write_outputs(outputs, "new")
    assert read_directory(tmp_path) == dict.fromkeys(FILE_NAMES, "new")


def test_directory_with_output_file_name_is_not_replaced(tmp_path):
    (tmp_path / FILTER).mkdir()
    with pytest.raises(DualMemError, match=FILTER):
        Outputs.from_directory(tmp_path, FILE_NAMES, [])
