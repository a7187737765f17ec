"""Run a long scripted review against a mongod under `ulimit -n 256`, and print its resource use as JSON.

Usage: python tests/long_review.py PAGE_COUNT CALL_COUNT
"""

import json
import sys

import numpy as np
import psutil
from isolation import start_isolated_fiftyone

FIELD = "found"
IMAGE_COUNT = 6
MAX_OPEN_FILES = 256  # the default on macOS


def measure_resources():
    from fiftyone.core.odm import get_db_conn

    database = get_db_conn()
    status = database.command("serverStatus")
    return {
        "collections": len(database.list_collection_names()),
        "open_cursors": status["metrics"]["cursor"]["open"]["total"],
        "database_open_files": psutil.Process(status["pid"]).num_fds(),
        "client_open_files": psutil.Process().num_fds(),
        "client_megabytes": psutil.Process().memory_info().rss // 10**6,
    }


def run_review(directory, page_count, call_count):
    import fiftyone as fo

    import fiftyone_dualmem as dm
    from fiftyone_dualmem.demo import generate
    from fiftyone_dualmem.panel import service as service

    service.QUEUE_SIZE = 10  # a short queue is faster, and uses the same collections
    generate(directory, images=IMAGE_COUNT, seed=3)
    dataset = fo.Dataset.from_images_dir(str(directory / "images"))
    dm.discover(dataset, FIELD)
    first_queue = dm.build_queue(dataset, FIELD, size=10, suggest_names=False)
    first_ids = first_queue.values("id")
    dm.Review(dataset, FIELD).judge(first_ids[:2], "novel", "kite")
    rng = np.random.default_rng(0)

    def review_page(index):
        """Make the calls that the Review panel makes for one page."""
        panel = dm.ReviewDesk(dataset, "script", "tab")
        panel.learn()
        tiles = panel.page(1)["tiles"]
        assert tiles
        verdict = {"verdict": "novel", "name": "kite"} if rng.random() < 0.01 else {"verdict": "background"}
        panel.save(f"page {index}", [tile | verdict for tile in tiles])
        panel.status()

    held_views = []

    def call_queue_functions(index):
        queue = dm.build_queue(dataset, FIELD, size=10 + index % 5, suggest_names=False)
        held_views.append(queue)
        held_views.append(dm.search_queue(dataset, FIELD, like=queue.first().id, size=3))
        held_views.append(dm.complete_classes(dataset, FIELD, size=10))

    measurements = []
    for function, count in ((review_page, page_count), (call_queue_functions, call_count)):
        for index in range(count):
            function(index)
            if index in (0, count - 1) or index % 100 == 0:
                measurements.append({"function": function.__name__, "index": index, **measure_resources()})
                print(measurements[-1], file=sys.stderr, flush=True)
    first_queue.tag_labels("first")
    assert set(dataset.select_labels(tags="first").values(f"{FIELD}.detections.id", unwind=True)) == set(first_ids)
    return measurements


if __name__ == "__main__":
    with start_isolated_fiftyone(MAX_OPEN_FILES) as home:
        print(json.dumps(run_review(home / "scenes", *map(int, sys.argv[1:]))))
