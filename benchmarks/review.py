"""Time the Review panel in Chromium, on a dataset with a queue, such as the one that `scale.py --keep` leaves.

Each latency is measured from the key event to the next painted frame. The decisions are undone afterwards.
"""

import argparse
import shutil
import sys
from pathlib import Path

import fiftyone as fo
import numpy as np
from playwright.sync_api import sync_playwright

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from app import open_app
from reviewing import Reviewer

TIMED_KEY = """key => new Promise(done => {
    const board = document.querySelector(".dm-board");
    const tiles = () => Array.from(board.querySelectorAll(".dm-tile"));
    const state = () => tiles().map(tile => tile.dataset.id + tile.dataset.given).join();
    const before = state();
    const start = performance.now();
    board.dispatchEvent(new KeyboardEvent("keydown", {key, bubbles: true}));
    const poll = () => state() && state() !== before
        ? setTimeout(() => done(performance.now() - start))
        : requestAnimationFrame(poll);
    requestAnimationFrame(poll);
})"""

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("dataset")
    parser.add_argument("--seconds", type=float, default=12, help="spent on each page")
    args = parser.parse_args()
    key_latencies, page_latencies = [], []
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        with open_app(browser, fo.load_dataset(args.dataset)) as app:
            reviewer = Reviewer(app, "script")
            for _ in range(4):
                for key in "acegi":
                    app.page.wait_for_timeout(200 * args.seconds)
                    key_latencies.append(app.page.evaluate(TIMED_KEY, key))
                while reviewer.has_unseen:
                    reviewer.press_keys("Enter")
                page_latencies.append(app.page.evaluate(TIMED_KEY, "Enter"))
            reviewer.press_keys(*["Control+z"] * (len(key_latencies) + len(page_latencies)))
            reviewer.wait_until_saved()
    for label, times in (("a key", key_latencies), ("the next page", page_latencies)):
        print(f"{label}: median {np.median(times):.0f} ms, longest {max(times):.0f} ms")
