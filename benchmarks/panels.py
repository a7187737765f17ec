"""Time until each panel shows its first figure in Chromium, and until the Budget panel responds to its slider.

Takes the name of a dataset with a finished run. The plugin must be installed.
"""

import argparse
import shutil
import statistics
import sys
import time
from pathlib import Path

import fiftyone as fo
from playwright.sync_api import sync_playwright

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from app import open_app

FIRST_FIGURES = {"stream": "tags", "separability": "separability", "budget": "trade_off"}


def measure_latency(page, action, condition):
    start = time.perf_counter()
    action()
    page.wait_for_function(condition, polling=10)
    return time.perf_counter() - start


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("dataset")
    dataset = fo.load_dataset(parser.parse_args().dataset)
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        with open_app(browser, dataset) as app:
            page = app.page
            app.open_panel("why")  # the first panel of any kind makes FiftyOne lay out and load its grid anew
            page.wait_for_timeout(10_000)
            for name, figure in FIRST_FIGURES.items():
                page.locator("[data-cy=new-panel-btn]").last.click()
                option = page.locator(f"[data-cy=new-panel-option-dualmem_{name}]")
                option.hover()
                is_rendered = f"document.querySelector('[data-cy=dualmem-{figure}] .point')"
                print(f"{name}: {measure_latency(page, option.click, is_rendered):.2f} s")
                page.wait_for_timeout(3000)
            rail = page.locator(".MuiSlider-root").last.bounding_box()
            label_latencies = []
            panel_latencies = []
            for percent in (15, 20, 25, 30, 35):
                page.mouse.move(rail["x"] + rail["width"] * (percent - 0.5) / 49.5, rail["y"] + rail["height"] / 2)
                effect = f"document.querySelector('.MuiSlider-markLabelActive')?.textContent.startsWith('{percent}%')"
                label_latencies.append(measure_latency(page, page.mouse.down, effect))
                page.wait_for_timeout(1500)
                redrawn = f"document.body.textContent.includes('budget of {percent}%')"
                panel_latencies.append(measure_latency(page, page.mouse.up, redrawn))
                page.wait_for_timeout(1500)
            for label, times in (("the slider's label", label_latencies), ("the rest of the panel", panel_latencies)):
                print(f"{label}: {statistics.median(times):.2f} s (median of {len(times)}, at most {max(times):.2f})")


if __name__ == "__main__":
    main()
