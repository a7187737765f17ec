"""A job never overwrites its inputs, and never mixes its files with another job's."""

import json
import shutil

import fiftyone as fo
import pytest
from helpers import (
    assert_raises_without_changes,
    edit_json,
    get_run_options,
    get_values,
    read_json,
    run_cli,
    snapshot_dataset,
)

import fiftyone_dualmem as dm

PRED_FIELD = "predictions"


def read_directory(directory):
    return {path.relative_to(directory): path.read_bytes() for path in directory.rglob("*") if path.is_file()}


@pytest.fixture(scope="module")
def first_out(scenes, tmp_path_factory):
    directory = tmp_path_factory.mktemp("first")
    assert run_cli("run", "--export", "coco", **get_run_options(scenes, out=directory, export="voc")) is None
    return directory


@pytest.fixture
def out(first_out, tmp_path):
    return shutil.copytree(first_out, tmp_path / "out")


def get_apply_options(scenes, out, /, **changes):
    return (
        get_run_options(scenes, filter=out / "filter.safetensors", out=out, annotations=None, known_classes=None)
        | changes
    )


def test_conflicting_output_directory_is_rejected(scenes, out):
    before = read_directory(out)
    assert "is an input" in run_cli("apply", **get_apply_options(scenes, out, predictions=out / "kept.json"))
    assert "is an input" in run_cli("run", **get_run_options(scenes, out=out, predictions=out / "voc", export="voc"))
    assert "report.json" in run_cli("apply", **get_apply_options(scenes, out))
    assert "boxes.csv" in run_cli("evaluate", **get_run_options(scenes, out=out))
    assert "is an input" in run_cli(
        "evaluate", "--recalibrate", **get_run_options(scenes, out=out, filter=out / "filter.safetensors")
    )
    assert read_directory(out) == before


@pytest.mark.slow
def test_repeated_command_replaces_only_its_previous_files(scenes, out):
    (out / "notes.txt").write_text("mine")
    assert run_cli("run", **get_run_options(scenes, out=out, alpha=0.3)) is None
    names = ["boxes.csv", "filter.safetensors", "kept.json", "notes.txt", "objects.json", "report.html", "report.json"]
    assert sorted(path.name for path in out.iterdir()) == names
    (out / "results.json").write_text('[{"mine": 1}]')
    assert "results.json" in run_cli("run", **get_run_options(scenes, out=out, export="coco"))
    assert run_cli("run", **get_run_options(scenes, out=out)) is None and read_json(out / "results.json") == [
        {"mine": 1}
    ]


def test_an_export_never_replaces_a_file_that_was_imported(fitted_dataset, scenes):
    for name in ("predictions.json", "annotations.json"):
        with assert_raises_without_changes(fitted_dataset, "is an input"):
            dm.export_kept(fitted_dataset, PRED_FIELD, scenes / name)


def test_apply_keeps_stored_filter_and_exports_only_new_images(fitted_dataset, writable_scenes, out, tmp_path):
    filter_id, suppressed = dm.get_filter(fitted_dataset).version, get_values(fitted_dataset, "dualmem_suppressed")
    options = get_apply_options(writable_scenes, out, out=tmp_path / "new", dataset=fitted_dataset.name, export="coco")
    for path in sorted((writable_scenes / "images").iterdir())[10:]:  # the new images have the old ones' names
        path.unlink()
    edit_json(
        options["predictions"], lambda c: c.update(annotations=[a for a in c["annotations"] if a["image_id"] < 11])
    )
    for _ in range(2):
        assert run_cli("apply", **options) is None
    assert len(fitted_dataset) == 82 and fitted_dataset.list_runs() == ["dualmem", "dualmem_2"]
    assert (
        dm.get_filter(fitted_dataset).version == filter_id
        and get_values(fitted_dataset[:72], "dualmem_suppressed") == suppressed
    )
    assert len(read_json(tmp_path / "new/results.json")) == len(read_json(tmp_path / "new/kept.json")["annotations"])


def test_failed_command_changes_and_creates_no_dataset(fitted_dataset, writable_scenes, tmp_path):
    before, names = snapshot_dataset(fitted_dataset), fo.list_datasets()
    for name in (fitted_dataset.name, "never-made"):  # the scenes' copies are new images
        assert "too few" in run_cli(
            "run", **get_run_options(writable_scenes, out=tmp_path / "out", dataset=name, alpha=0.01)
        )
    assert snapshot_dataset(fitted_dataset) == before and fo.list_datasets() == names


def test_export_includes_only_predicted_images(fitted_dataset, scenes, tmp_path):
    dm.get_filter(fitted_dataset).save(tmp_path / "filter.safetensors")
    records = [r for r in read_json(scenes / "predictions.json")["annotations"] if r["image_id"] > 70]
    (tmp_path / "new.json").write_text(json.dumps(records))
    options = get_apply_options(
        scenes, tmp_path, out=tmp_path / "new", predictions=tmp_path / "new.json", export="coco"
    )
    assert run_cli("apply", **options, dataset=fitted_dataset.name) is None
    assert {record["image_id"] for record in read_json(tmp_path / "new/results.json")} == {71, 72}
