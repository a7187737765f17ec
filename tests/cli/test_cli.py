import json
import subprocess
import sys

import fiftyone as fo
import numpy as np
import pytest
from helpers import edit_json, get_run_options, read_csv, read_json, run_cli
from PIL import Image

import fiftyone_dualmem as dm
from fiftyone_dualmem.cli.application import COMMANDS, RENAMED_OPTIONS, format_cli_message
from fiftyone_dualmem.filtering import filter_file


@pytest.fixture(scope="module")
def out(scenes, tmp_path_factory):
    directory = tmp_path_factory.mktemp("out")
    (directory / "list.txt").write_text("".join(f"scene-{n:03}\r\n" for n in range(1, 55)))
    before = fo.list_datasets()
    assert run_cli("run", **get_run_options(scenes, out=directory, calibration_list=directory / "list.txt")) is None
    assert fo.list_datasets() == before
    return directory


def run_apply(scenes, out, output_directory, **changes):
    options = get_run_options(
        scenes, filter=out / "filter.safetensors", out=output_directory, annotations=None, known_classes=None
    )
    return run_cli("apply", **options | changes)


def test_run_writes_every_file(out, scenes):
    rows, records = read_csv(out / "boxes.csv"), read_json(scenes / "predictions.json")["annotations"]
    assert ",".join(rows[0]) == "id,image,x,y,w,h,confidence,tag,score,suppressed"
    suppressed_ids = {int(row["id"]) for row in rows if row["suppressed"] == "true"}
    assert suppressed_ids and read_json(out / "kept.json")["annotations"] == [
        r for r in records if r["id"] not in suppressed_ids
    ]
    report = read_json(out / "report.json")
    assert sum(report["tags"].values()) == len(rows)
    background = [row for row in rows if row["tag"] == "neg" and row["image"] > "scene-055"]
    assert report["raw"]["fupi"] == len(background) / 18
    assert report["filtered"]["sg"] == np.mean([row["suppressed"] == "true" for row in background])


def test_removing_the_test_labels_changes_no_score(out, writable_scenes, tmp_path):
    edit_json(
        writable_scenes / "annotations.json",
        lambda c: c.update(annotations=[a for a in c["annotations"] if a["image_id"] < 55]),
    )
    assert run_cli("run", **get_run_options(writable_scenes, out=tmp_path, calibration_list=out / "list.txt")) is None
    rows = read_csv(tmp_path / "boxes.csv")
    assert [row["score"] for row in rows] == [row["score"] for row in read_csv(out / "boxes.csv")]
    assert {row["tag"] for row in rows if row["image"] > "scene-055"} == {""}
    assert set(read_json(tmp_path / "report.json")["filtered"].values()) == {None}


def test_apply_reproduces_decisions_from_results_list(out, writable_scenes, tmp_path):
    predictions = read_json(writable_scenes / "predictions.json")
    results = [record | {"image_id": f"scene-{record['image_id']:03}"} for record in predictions["annotations"]]
    (writable_scenes / "predictions.json").write_text(json.dumps(results))
    assert run_apply(writable_scenes, out, tmp_path) is None
    assert read_csv(tmp_path / "boxes.csv") == [row | {"tag": ""} for row in read_csv(out / "boxes.csv")]


def test_evaluate_repeats_the_report(out, scenes, tmp_path):
    assert run_cli("evaluate", **get_run_options(scenes, out=tmp_path, filter=out / "filter.safetensors")) is None
    assert read_json(tmp_path / "report.json") == read_json(out / "report.json")


def test_reencoded_calibration_images_are_recognized(out, writable_scenes, tmp_path):
    for path in (writable_scenes / "images").iterdir():
        Image.open(path).save(path, quality=70)
    assert (
        run_cli("evaluate", **get_run_options(writable_scenes, out=tmp_path, filter=out / "filter.safetensors")) is None
    )
    assert read_json(tmp_path / "report.json")["filtered"] == read_json(out / "report.json")["filtered"]


def test_a_batch_without_unknown_boxes_passes_through(out, writable_scenes, tmp_path):
    path = writable_scenes / "predictions.json"
    edit_json(path, lambda c: c.update(annotations=[a for a in c["annotations"] if a["category_id"] <= 3]))
    assert run_apply(writable_scenes, out, tmp_path) is None
    assert read_json(tmp_path / "kept.json") == read_json(path)


def test_keep_gives_the_same_decisions_without_fiftyone(out, scenes):
    program = f"""
import json, sys, numpy as np, fiftyone_dualmem as dm
boxes = [r for r in json.load(open({str(scenes / "predictions.json")!r}))["annotations"] if r["image_id"] == 1]
given = np.load({str(scenes / "vectors.npz")!r})
vectors = dict(zip(given["ids"], given["vectors"]))
keep = dm.load_filter({str(out / "filter.safetensors")!r}).keep(
    {str(scenes / "images/scene-001.jpg")!r}, [[x, y, x + w, y + h] for x, y, w, h in (r["bbox"] for r in boxes)],
    [r["score"] for r in boxes], [r["id"] in vectors for r in boxes], [vectors.get(r["id"], [0] * 16) for r in boxes])
assert not {{"fiftyone", "torch"}} & set(sys.modules)
print([r["id"] for r, kept in zip(boxes, keep) if kept])
"""
    stdout = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True).stdout
    assert json.loads(stdout) == [r["id"] for r in read_json(out / "kept.json")["annotations"] if r["image_id"] == 1]


def test_import_keeps_a_persistent_dataset(scenes):
    assert run_cli("import", **get_run_options(scenes, dataset="kept", known_classes=None, embeddings=None)) is None
    dataset = fo.load_dataset("kept")
    assert dataset.persistent and len(dataset.exists("ground_truth")) == len(dataset.exists("predictions")) == 72
    dataset.delete()


def test_a_missing_image_is_counted_and_its_boxes_are_kept(writable_scenes, tmp_path):
    (writable_scenes / "images" / "scene-002.jpg").unlink()
    assert run_cli("run", **get_run_options(writable_scenes, out=tmp_path)) is None
    rows = [row for row in read_csv(tmp_path / "boxes.csv") if row["image"] == "scene-002.jpg"]
    assert rows and {(row["score"], row["suppressed"]) for row in rows} == {("", "false")}
    assert "scene-002.jpg" in read_json(tmp_path / "report.json")["notes"][0]
    unscored = {int(row["id"]) for row in rows}
    kept, objects = (
        {box["id"] for box in read_json(tmp_path / f"{n}.json")["annotations"]} for n in ("kept", "objects")
    )
    assert unscored <= kept and unscored.isdisjoint(objects)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"predictions": "nowhere.json"}, "Cannot read nowhere.json"),
        ({"images": "nowhere"}, "directory nowhere does not exist"),
        ({"embeddings": "nowhere.npz"}, "Cannot read nowhere.npz"),
        ({"unknown_label": "novel"}, "no unknown stream"),
        ({"known_classes": "car,hause"}, "nearest is 'house'"),
        ({"alpha": 10}, "between 0 and 1"),
        ({"alpha": 0.01, "embeddings": None}, "too few to guarantee a 1% budget"),
        ({"preset": "papr"}, "nearest is 'paper'"),
    ],
)
def test_invalid_argument_prints_one_message(scenes, tmp_path, changes, message):
    assert message in run_cli("run", **get_run_options(scenes, out=tmp_path, dataset=None) | changes)
    assert not list(tmp_path.iterdir())


def test_without_novel_objects_run_fails_and_evaluate_succeeds(scenes, tmp_path):
    all_classes = ",".join(c["name"] for c in read_json(scenes / "annotations.json")["categories"])
    options = get_run_options(scenes, out=tmp_path, known_classes=all_classes, embeddings=None)
    assert "No unknown box matches a novel object" in run_cli("run", **options)
    assert run_cli("evaluate", **options) is None
    report = read_json(tmp_path / "report.json")
    assert report["tags"]["pos"] == 0 < report["tags"]["known"]
    assert report["raw"]["fupi"] > 0 and report["raw"]["u_recall"] is None


def test_truncated_or_newer_filter_file_raises(out, tmp_path, monkeypatch):
    (tmp_path / "cut").write_bytes((out / "filter.safetensors").read_bytes()[:-9])
    with pytest.raises(dm.DualMemError, match="is truncated"):
        dm.load_filter(tmp_path / "cut")
    monkeypatch.setattr(filter_file, "FORMAT_VERSION", 0)
    with pytest.raises(dm.DualMemError, match="Upgrade"):
        dm.load_filter(out / "filter.safetensors")


def test_apply_rejects_predictions_of_later_task(out, writable_scenes, tmp_path):
    edit_json(writable_scenes / "predictions.json", lambda content: content["categories"][0].update(name="kite"))
    assert "classes that the filter's detector did not predict: kite" in run_apply(writable_scenes, out, tmp_path)


def test_user_text_is_escaped_in_report_and_csv(writable_scenes, tmp_path, browser):
    label, name = "</script><img src=x onerror=alert(1)><b>kite</b>", "=1+<b>2.jpg"
    edit_json(writable_scenes / "annotations.json", lambda content: content["categories"][4].update(name=label))
    (writable_scenes / "images" / "scene-001.jpg").rename(writable_scenes / "images" / name)
    for file in ("annotations.json", "predictions.json"):
        edit_json(writable_scenes / file, lambda content: content["images"][0].update(file_name=name))
    assert run_cli("run", **get_run_options(writable_scenes, out=tmp_path)) is None
    assert read_csv(tmp_path / "boxes.csv")[0]["image"] == f"'{name}"

    page, page_events = browser.new_page(offline=True), []
    for event in ("dialog", "pageerror", "requestfailed"):
        page.on(event, lambda payload: page_events.append(payload))
    page.goto((tmp_path / "report.html").as_uri())
    assert "On 18 held-out labeled images" in page.locator("h1").inner_text()
    assert page.locator(".js-plotly-plot").count() == page.locator(".figure").count() > 10
    assert label in page.locator("[data-name=tags_by_class] .xtick").all_text_contents()
    assert page.locator("b").count() == 0 and not page_events


@pytest.mark.parametrize(
    ("message", "expected"),
    [
        ("Pass `first_id=1` or `unfinished=True`.", "Pass --first-id 1 or --unfinished."),
        ("Set the ground-truth `box_format='xyxy'`.", "Set the --gt-box-format xyxy."),
        ("Pass `rename={'a b': 'c'}` or `classes=['a', 'b']`.", "Pass --rename 'a b=c' or --classes a,b."),
        ("Pass `known_only=False` or `labelled_images=True`.", "Pass --no-known-only or --labelled."),
        ("Run `build_queue`, then `accept_in_bulk`.", "Run `dualmem queue`, then `dualmem bulk --accept`."),
        ("`hold_out=0`, top_k.json and 'top_k' stay.", "`hold_out=0`, top_k.json and 'top_k' stay."),
    ],
)
def test_references_are_formatted_as_commands_and_options(message, expected):
    assert format_cli_message(message) == expected


def test_referenced_commands_and_options_exist():
    for function_name, command in COMMANDS.items():
        assert function_name in dm.__all__
        assert run_cli(*command.split(), "--help") is None
    assert {name: format_cli_message(f"`{name}`") for name in RENAMED_OPTIONS} == RENAMED_OPTIONS
