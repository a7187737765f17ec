"""Capture the docs' screenshots, on the demo's generated images. The plugin must be installed."""

import io
import shutil
import sys
import tempfile
from pathlib import Path

import fiftyone as fo
import numpy as np
from PIL import Image
from playwright.sync_api import sync_playwright

import fiftyone_dualmem as dm
from fiftyone_dualmem.core.geometry import compute_iou, to_xyxy
from fiftyone_dualmem.demo import KNOWN_CLASSES, generate

DOCS = Path(__file__).parent
sys.path.insert(0, str(DOCS.parent / "tests"))
from app import open_app  # noqa: E402
from reviewing import Reviewer  # noqa: E402


def save_screenshot(app, name):
    app.page.mouse.move(0, 0)
    app.page.wait_for_timeout(2500)
    app.page.screenshot(path=(path := DOCS / "images" / f"{name}.png"))
    Image.open(path).convert("RGB").resize((1440, 810), Image.Resampling.LANCZOS).save(
        path.with_suffix(".webp"), quality=85
    )
    path.unlink()


def main():
    (DOCS / "images").mkdir(exist_ok=True)
    demo_paths, dataset = generate(tempfile.mkdtemp()), fo.Dataset("generated-scenes")
    dm.import_images(dataset, demo_paths.images)
    dm.import_annotations(dataset, demo_paths.annotations)
    dm.import_predictions(dataset, demo_paths.predictions)
    dm.run(dataset, "predictions", known_classes=KNOWN_CLASSES)
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        with open_app(browser, dataset, spaces=dataset.load_workspace("dualmem")) as app:
            app.select_tab("Unknown stream")
            app.click_bar("tags", 0)
            app.expect_grid("patches")
            save_screenshot(app, "stream")
            app.select_tab("Budget")
            save_screenshot(app, "budget")
            app.select_tab("Why this box")
            app.select_first_patch()
            save_screenshot(app, "why")
            app.page.get_by_title("Light mode").click()
            app.select_tab("Separability")
            save_screenshot(app, "separability")

        record_review(browser, dataset)


def record_review(browser, dataset):
    """Capture the Review panel in each theme, and an animation of a scripted review."""
    dataset = dataset.exclude_fields("predictions").clone("yard")
    dataset.clone_sample_field("ground_truth", "hidden")
    dataset.filter_labels("ground_truth", fo.ViewField("label").is_in(KNOWN_CLASSES), only_matches=False).save(
        "ground_truth"
    )
    names = sorted(set(dataset.distinct("hidden.detections.label")) - set(KNOWN_CLASSES))
    dm.discover(dataset, "found", gt_field="ground_truth", names=names, key="found", cache=True)
    dm.build_queue(dataset, "found", size=104, key="found")

    def get_true_label(tile):
        objects = dataset[tile["image"]].hidden.detections
        ious = compute_iou(
            to_xyxy(np.array([detection.bounding_box for detection in objects])), to_xyxy(np.array(tile["box"]))
        )
        return objects[ious.argmax()].label if ious.max() >= 0.5 else "background"

    frames = []
    spaces = fo.Space(children=[fo.Panel(type="Samples"), review := fo.Panel(type="dualmem_review")])
    spaces.active_child = review.component_id
    with open_app(browser, dataset, spaces=spaces) as app:
        app.page.wait_for_selector("[data-cy=dualmem-review]")
        app.page.set_viewport_size({"width": 1366, "height": 768})
        reviewer = Reviewer(app, "script")

        def record_frame():
            app.page.wait_for_timeout(300)
            frames.append(Image.open(io.BytesIO(app.page.screenshot())).convert("RGB"))
            return frames[-1]

        for page in range(3):
            if page:
                reviewer.submit_page()
            record_frame()
            for index, tile in enumerate(reviewer.tiles):
                if (true_label := get_true_label(tile)) != tile["caption"]:
                    reviewer.tile.nth(index).get_by_role("img").click()
                    reviewer.press_keys("-") if true_label == "background" else reviewer.set_class_name(true_label)
                    if index % 3 == 0:
                        record_frame()
            reviewer.wait_until_saved()
        reviewer.assert_text("left")
        reviewer.tile.first.get_by_role("img").click()
        record_frame().save(DOCS / "images" / "review.webp", quality=85)
        app.page.get_by_title("Light mode").click()
        reviewer.tile.first.get_by_role("img").dblclick()
        reviewer.assert_text("scene-")
        reviewer.press_keys("Shift+ArrowRight", "Shift+ArrowRight", "Shift+ArrowDown")
        record_frame().save(DOCS / "images" / "whole-image.webp", quality=85)
    first, *rest = (image.resize((1024, 576), Image.Resampling.LANCZOS) for image in frames[:-1])
    first.save(DOCS / "images" / "reviewing.webp", save_all=True, append_images=rest, duration=900, loop=0, quality=70)
    dataset.delete()


if __name__ == "__main__":
    main()
