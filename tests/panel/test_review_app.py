"""The Review panel, through the real server and a real browser. The review decisions are scripted."""

import os
import re
import subprocess
from pathlib import Path

import fiftyone as fo
import numpy as np
import psutil
import pytest
from app import App, expect, open_app
from fiftyone.core.odm import get_db_client
from helpers import edit_box, map_by_label_id, read_json
from pycocotools.coco import COCO
from reviewing import Reviewer

import fiftyone_dualmem as dm
from fiftyone_dualmem.core.geometry import compute_iou, to_xyxy

PRED_FIELD = "predictions"
NAME = "<b>zeppelin"
BLOOD = Path(__file__).parents[3] / "shared" / "discovery" / "blood-test"


@pytest.fixture
def queued(fitted_dataset, plugin):
    fitted_dataset.clear_sample_field("ground_truth")
    dm.build_queue(fitted_dataset, PRED_FIELD, size=110, suggest_names=False)
    return fitted_dataset


def read_decisions(dataset, *attrs):
    columns = [map_by_label_id(dataset, f"review_{attr}") for attr in ("verdict", *attrs)]
    return {box: tuple(column[box] for column in columns) for box, verdict in columns[0].items() if verdict}


def test_grid_and_panel_use_the_shared_collection_of_a_queue(browser, fitted_dataset, plugin):
    fitted_dataset.clear_sample_field("ground_truth")
    queue = dm.build_queue(fitted_dataset, PRED_FIELD, size=40, suggest_names=False)
    database = fitted_dataset._sample_collection.database
    patches_filter = {"name": {"$regex": "^patches"}}
    expected_names = set(database.list_collection_names(filter=patches_filter))
    with open_app(browser, queue) as app:
        app.expect_grid("40 patches")
        kim = Reviewer(app, "kim")
        kim.submit_page()
        kim.wait_until_saved()
        app.select_tab("Samples")
        app.expect_grid("40 patches")
    assert set(database.list_collection_names(filter=patches_filter)) == expected_names


def test_review_with_every_verdict_and_export(browser, queued, scenes, tmp_path):
    with open_app(browser, queued) as app:
        kim = Reviewer(app, "kim")
        ids = [tile["id"] for tile in kim.tiles]
        kim.press_keys("Shift+ArrowRight")
        kim.set_class_name(NAME)
        kim.set_class_name("car", "Control+Enter")
        kim.set_class_name("background")
        kim.assert_text(f"1{NAME}2")
        kim.press_keys("1", "-", "0", ".")
        kim.wait_until_saved()
        expected = [("novel", NAME)] * 2 + [("known", "car"), ("background", None), ("novel", NAME)]
        expected += [("background", None), ("known", None), ("bad box", None)]
        assert read_decisions(queued, "class") == dict(zip(ids, expected, strict=False))

        edit_box(queued, ids[8], label="yak")  # as the App's own editor does
        app.page.set_viewport_size({"width": 1366, "height": 768})
        kim.press_keys("Enter")  # the page no longer fits, and boxes that were not seen get no verdict
        kim.assert_text("Show the rest of the page")
        assert [tile["given"] for tile in kim.tiles].count("true") == 8
        kim.submit_page()
        kim.wait_until_saved()
        app.page.set_viewport_size({"width": 1920, "height": 1080})
        assert set(read_decisions(queued)) | {ids[8]} == set(ids)
        kim.press_keys("Control+z")
        kim.assert_text("Undid the verdict of 18 boxes")
        assert [tile["id"] for tile in kim.tiles] == ids
        kim.wait_until_saved()
        assert set(read_decisions(queued)) - {ids[8]} == set(ids[:8])

        kim.tile.first.get_by_role("img").dblclick()
        full_image = kim.panel.get_by_label("The whole image")
        kim.assert_text("scene-")
        kim.press_keys("Shift+ArrowRight", "Enter", "Space")
        frame = full_image.bounding_box()
        middle = np.array([frame["x"] + frame["width"] / 2, frame["y"] + frame["height"] / 2])
        app.page.keyboard.down("Shift")
        app.page.mouse.move(*middle)
        app.page.mouse.down()
        app.page.mouse.move(*middle + 60, steps=2)
        app.page.mouse.up()
        app.page.keyboard.up("Shift")
        kim.press_keys("1", "Escape")
        kim.wait_until_saved()
        drawn = {box: verdict for box, verdict in read_decisions(queued, "class").items() if box not in ids}
        bounding_boxes = map_by_label_id(queued, "bounding_box")
        redrawn, missed = sorted(
            (bounding_boxes[box] for box in drawn), key=lambda box: abs(box[0] - bounding_boxes[ids[0]][0])
        )
        assert set(drawn.values()) == {("novel", NAME)} and read_decisions(queued)[ids[0]] == ("bad box",)
        assert redrawn[2] == pytest.approx(bounding_boxes[ids[0]][2] * 1.05) and missed[:2] == pytest.approx(
            [0.5, 0.5], abs=0.01
        )

        edit_box(queued, ids[0], bounding_box=redrawn)
        kim.press_keys(",")
        kim.assert_text("Unreviewed boxes most similar to that box")
        assert kim.tiles and not {tile["id"] for tile in kim.tiles} & set(read_decisions(queued))
        kim.panel.get_by_role("button", name=re.compile("background")).first.click()
        kim.assert_text("Reviewed as background: 1 to 2 of 2")
        kim.press_keys("1")
        kim.wait_until_saved()

        dm.finish_images(queued, PRED_FIELD, force=True)
        kim.panel.get_by_role("button", name="Promote").click()
        kim.assert_text("Promoted 2 classes")
        kim.panel.get_by_role("button", name="Export").click()
        app.type_path("Directory", tmp_path)
        app.form.get_by_text("Export unfinished images").click()
        app.execute("Exported")

    coco = COCO(tmp_path / "training-set" / "labels.json")
    source_classes = [category["name"] for category in read_json(scenes / "annotations.json")["categories"]]
    assert [category["name"] for category in coco.cats.values()] == [*source_classes, NAME, "yak"]
    assert len(coco.getAnnIds(catIds=coco.getCatIds([NAME]))) == 5


@pytest.mark.slow
def test_concurrent_reviews_survive_database_and_server_restarts(browser, queued, request):
    with open_app(browser, queued) as app:
        kim = Reviewer(app, "kim")
        page = browser.new_page(viewport={"width": 1366, "height": 768})
        page.route(re.compile(r"^https?://(?!127\.0\.0\.1[:/])"), lambda route: route.abort())
        page.goto(app.page.url)
        page.get_by_text("Dismiss", exact=True).click()
        bo = Reviewer(App(page, app.session), "bo")
        kim_ids, bo_ids = ([tile["id"] for tile in reviewer.tiles] for reviewer in (kim, bo))
        assert not set(kim_ids) & set(bo_ids)
        kim.press_keys("-", "-")
        bo.press_keys("0", "0")
        bo.wait_until_saved()
        kim.press_keys("Control+z")
        kim.wait_until_saved()
        expected = {kim_ids[0]: ("background", "kim"), bo_ids[0]: ("known", "bo"), bo_ids[1]: ("known", "bo")}
        assert read_decisions(queued, "by") == expected
        page.close()

        admin = get_db_client().admin
        command = admin.command("getCmdLineOpts")["argv"]
        database = psutil.Process(admin.command("serverStatus")["pid"])
        kim.press_keys("Control+y")
        kim.wait_until_saved()
        database.kill()
        kim.press_keys("-")
        database.wait()
        expect(kim.panel.locator("[data-cy=dualmem-saved]")).not_to_have_text("All saved")
        request.config.add_cleanup(subprocess.Popen(command, stdout=subprocess.DEVNULL).kill)
        kim.wait_until_saved()
        expected |= {kim_ids[1]: ("background", "kim"), kim_ids[2]: ("background", "kim")}
        assert read_decisions(queued, "by") == expected

        # A killed MongoDB forgets its latest counts until they are validated, and the App would show "No samples yet".
        queued._sample_collection.database.validate_collection(queued._sample_collection)
        port = app.session.server_port
        app.page.route("**/operators/execute/generator", lambda route: route.abort())
        kim.press_keys("-")
        kim.assert_text("Not saved yet")
        fo.close_app()  # the App then leaves the page, and the panel with it
        app.page.goto("about:blank")
        app.page.unroute("**/operators/execute/generator")
        fo.launch_app(queued, remote=True, address="127.0.0.1", port=port)
        app.page.goto(f"http://127.0.0.1:{port}")
        app.open_panel("review")
        expect(kim.tile.first).to_be_visible()
        kim.wait_until_saved()
        assert read_decisions(queued, "by") == expected | {kim_ids[3]: ("background", "kim")}


@pytest.mark.slow
@pytest.mark.skipif(not BLOOD.is_dir(), reason="the blood images are not beside the checkout")
def test_300_boxes_of_a_discovery_take_under_100_keys(browser, plugin, empty_dataset, monkeypatch):
    if cache := os.environ.get("DUALMEM_SLOW_TESTS_CACHE"):
        monkeypatch.setenv("DUALMEM_CACHE_DIR", cache)
    dataset = empty_dataset
    dm.import_files(dataset, BLOOD / "images", BLOOD / "known.json", BLOOD / "labels.json", pred_field="known")
    dm.import_annotations(dataset, BLOOD / "hidden.json", "hidden")
    dm.discover(dataset, PRED_FIELD, "known", "ground_truth", cache=True)
    dm.build_queue(dataset, PRED_FIELD, size=100)

    def get_true_class(tile):
        objects = [detection for detection in dataset[tile["image"]].hidden.detections if detection.label != "RBC"]
        overlap = compute_iou(
            to_xyxy(np.reshape([item.bounding_box for item in objects], (-1, 4))), to_xyxy(np.array(tile["box"]))
        )
        return objects[overlap.argmax()].label if (overlap >= 0.5).any() else "background"

    expected, naming_key_count = {}, 0
    with open_app(browser, dataset) as app:
        kim = Reviewer(app, "kim")
        while len(expected) < 300:
            true_classes = [get_true_class(tile) for tile in kim.tiles]
            for index, tile in enumerate(kim.tiles):
                if (tile["caption"] == "background") != (true_classes[index] == "background"):
                    kim.toggle_tile(index)
            before = kim.presses
            for index, tile in enumerate(kim.tiles):
                if tile["caption"] != true_classes[index]:
                    cursor = [item["selected"] for item in kim.tiles].index("true")
                    kim.press_keys(*["ArrowRight"] * (index - cursor), *["ArrowLeft"] * (cursor - index))
                    kim.set_class_name(true_classes[index])
            naming_key_count += kim.presses - before
            expected |= {tile["id"]: name for tile, name in zip(kim.tiles, true_classes, strict=True)}
            kim.submit_page()
        kim.wait_until_saved()
    print(
        f"{len(expected)} boxes took {kim.presses - naming_key_count} keys, "
        f"and {naming_key_count} more to reach misnamed boxes"
    )
    assert {box: name or verdict for box, (verdict, name) in read_decisions(dataset, "class").items()} == expected
    assert kim.presses - naming_key_count < 100
