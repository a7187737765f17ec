"""Against a real server with its default limits. The labels are scripted."""

import os
import socket
import subprocess
import time
from functools import partial

import fiftyone as fo
import pytest
import requests
from helpers import get_values
from isolation import find_free_port
from PIL import Image

import fiftyone_dualmem as dm

TOKEN = "0" * 40
LABEL_VERDICTS = [("kite", "novel"), ("background", "background"), ("=1+1", "novel"), ("car", "known"), (None, None)]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """Yield the URL of a local server, with telemetry and update checks disabled."""
    if not (executable := os.environ.get("DUALMEM_LABEL_STUDIO")):
        pytest.skip("DUALMEM_LABEL_STUDIO does not name a label-studio executable")
    home = tmp_path_factory.mktemp("label-studio")
    port = find_free_port()
    offline_settings = {
        "COLLECT_ANALYTICS": "0",
        "LATEST_VERSION_CHECK": "0",
        "SENTRY_DSN": "",
        "FRONTEND_SENTRY_DSN": "",
    }
    env = {"PATH": os.environ["PATH"], "HOME": str(home), "FEATURE_FLAGS_OFFLINE": "1", **offline_settings}
    user = f"--username script@example.com --password script-only --user-token {TOKEN} --enable-legacy-api-token"
    command = [executable, *f"start --no-browser --internal-host 127.0.0.1 --port {port} {user}".split()]
    with (
        pytest.MonkeyPatch.context() as patch,
        (home / "server.log").open("w") as log,
        subprocess.Popen(command, env=env, stdout=log, stderr=log) as process,
    ):
        patch.setitem(fo.annotation_config.backends["labelstudio"], "api_key", TOKEN)
        patch.setitem(fo.annotation_config.backends["labelstudio"], "url", "never-used")
        try:
            for _ in range(300):
                assert process.poll() is None, (home / "server.log").read_text()
                with socket.socket() as probe:
                    if probe.connect_ex(("127.0.0.1", port)) == 0:
                        break
                time.sleep(1)
            yield f"http://127.0.0.1:{port}"
        finally:
            process.kill()


def request_api(server, method, path, **options):
    response = requests.request(
        method, server + path, headers={"Authorization": f"Token {TOKEN}"}, timeout=60, **options
    )
    response.raise_for_status()
    return response


def add_queued_images(dataset, directory, size):
    """Images of one stem, each with a unique width and one queued box. The server rejects TIFF files."""
    samples = []
    for n in range(size):
        path = directory / str(n) / ("image.tif" if n % 50 == 7 else "image.png")
        path.parent.mkdir()
        Image.new("RGB", (100 + n, 60)).save(path)
        box = fo.Detection(label="unknown", bounding_box=[0.2, 0.1, 0.3, 0.5], dualmem_rank=n + 1, dualmem_group="yak?")
        known = fo.Detection(label="car", bounding_box=[0, 0.8, 0.1, 0.1])
        samples.append(fo.Sample(path, predictions=fo.Detections(detections=[box, known])))
    dataset.add_samples(samples)


def test_250_images_round_trip_with_matching_labels(server, empty_dataset, tmp_path):
    api = partial(request_api, server)
    add_queued_images(empty_dataset, tmp_path, 250)
    sent = dm.send_queue(empty_dataset, "predictions", backend="labelstudio", url=server, classes=["kite", "=1+1"])
    assert dm.fetch_queue(empty_dataset, "predictions", sent.name).verdicts == 0
    (project,) = [entry for entry in api("GET", "/api/projects").json()["results"] if entry["title"] == sent.project]
    tasks = api("GET", "/api/tasks", params={"project": project["id"], "fields": "all", "page_size": 999}).json()
    assert len(tasks["tasks"]) == 250
    for task in tasks["tasks"]:
        (region,) = task["predictions"][0]["result"]
        n = Image.open(api("GET", task["data"]["image"], stream=True).raw).width - 100
        if label := LABEL_VERDICTS[n % 5][0]:
            region["value"] |= {"rectanglelabels": [label], "x": region["value"]["x"] + 1}
            api("POST", f"/api/tasks/{task['id']}/annotations/", json={"result": [region]})
        if n < 5:  # and then someone skips it
            api("POST", f"/api/tasks/{task['id']}/annotations/", json={"result": [], "was_cancelled": True})
    empty_dataset.clear_cache()  # as in a later process
    assert dm.fetch_queue(empty_dataset, "predictions", sent.name, reviewer="script").verdicts == 200
    assert get_values(empty_dataset, "review_verdict")[::2] == [verdict for _, verdict in LABEL_VERDICTS] * 50
    assert get_values(empty_dataset, "review_class")[::2] == ["kite", None, "=1+1", "car", None] * 50


def test_partial_upload_deletes_its_project(server, empty_dataset, tmp_path):
    add_queued_images(empty_dataset, tmp_path, 3)
    empty_dataset.compute_metadata()
    (tmp_path / "2" / "image.png").unlink()
    before = request_api(server, "GET", "/api/projects").json()["count"]
    with pytest.raises(dm.DualMemError, match="Cannot copy"):
        dm.send_queue(empty_dataset, "predictions", backend="labelstudio", url=server)
    assert request_api(server, "GET", "/api/projects").json()["count"] == before
    assert not empty_dataset.has_sample_field("dualmem_sent_1")


def test_fetch_reads_queue_sent_by_fiftyone_client(server, empty_dataset, tmp_path, monkeypatch):
    """As release 0.1.0 sent them."""

    def upload_samples(samples, name, classes, url, project):
        samples.annotate(name, backend="labelstudio", url=url, label_field=name, classes=classes, attributes=False)

    monkeypatch.setattr("fiftyone_dualmem.annotation.label_studio.upload_samples", upload_samples)
    add_queued_images(empty_dataset, tmp_path, 3)
    name = dm.send_queue(empty_dataset, "predictions", backend="labelstudio", url=server).name
    empty_dataset.clear_cache()
    assert dm.fetch_queue(empty_dataset, "predictions", name, accept_suggestions=True).verdicts == 3


def test_label_stream_shows_boxes_and_rotation_is_applied(server, empty_dataset, tmp_path):
    add_queued_images(empty_dataset, tmp_path, 1)
    sent = dm.send_queue(empty_dataset, "predictions", backend="labelstudio", url=server)
    projects = request_api(server, "GET", "/api/projects").json()["results"]
    (project,) = [project for project in projects if project["title"] == sent.project]
    task = request_api(server, "GET", f"/api/projects/{project['id']}/next").json()
    (region,) = task["predictions"][0]["result"]
    assert region["value"]["rectanglelabels"] == ["yak?"]
    # The sent box is 30 x 30 pixels at (20, 6). A rotation by 90 degrees about (50, 6) covers the same pixels.
    region["value"] |= {"rectanglelabels": ["yak"], "x": 50, "rotation": 90}
    request_api(server, "POST", f"/api/tasks/{task['id']}/annotations/", json={"result": [region]})
    dm.fetch_queue(empty_dataset, "predictions", sent.name)
    assert get_values(empty_dataset, "review_verdict") == ["novel", None]
