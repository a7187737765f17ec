"""FiftyOne's CVAT client against a local mock of CVAT's REST API. No real server is involved."""

import json
import shutil
import ssl
import subprocess
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

import fiftyone as fo
import pytest
from helpers import get_values
from PIL import Image

import fiftyone_dualmem as dm
from fiftyone_dualmem.annotation import cvat


class MockCvatHandler(BaseHTTPRequestHandler):
    def handle_request(self):
        server = self.server
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        route = (self.command, urlsplit(self.path).path.removeprefix("/api/"))
        server.routes.append(route)
        if route == server.blocked_route:
            server.stop_event.wait()
            return
        if route == ("POST", "projects"):
            server.labels = [
                {**label, "id": index, "attributes": [{**attribute, "id": 1} for attribute in label["attributes"]]}
                for index, label in enumerate(json.loads(body)["labels"])
            ]
        if route == ("PUT", "tasks/1/annotations"):
            server.shapes = [{**shape, "id": index} for index, shape in enumerate(json.loads(body)["shapes"], 1)]
        frames = {"frames": [{"width": 200, "height": 100}], "size": 1, "start_frame": 0, "stop_frame": 0}
        results = {"labels": server.labels, "jobs": server.jobs}.get(route[1], [])
        response = {"id": 1, "name": "queue", "version": "2.40.0", "labels": {"url": f"{server.url}/api/labels"}}
        response |= {"results": results, "next": None, "shapes": server.shapes, "tags": [], "tracks": [], **frames}
        self.send_response(200)
        self.end_headers()
        self.wfile.write(json.dumps(response).encode())

    do_GET = do_POST = do_PUT = do_DELETE = handle_request

    def log_message(self, *_):
        pass


@pytest.fixture
def server(monkeypatch):
    for setting in ("username", "password"):
        monkeypatch.setitem(fo.annotation_config.backends["cvat"], setting, "script")
    with ThreadingHTTPServer(("127.0.0.1", 0), MockCvatHandler) as server:
        server.url = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setitem(fo.annotation_config.backends["cvat"], "url", server.url)
        vars(server).update(routes=[], labels=[], shapes=[], jobs=[{"id": 1}], blocked_route=None)
        server.stop_event = threading.Event()
        threading.Thread(target=server.serve_forever).start()
        yield server
        server.stop_event.set()
        server.shutdown()


@pytest.fixture
def dataset(empty_dataset, tmp_path):
    Image.new("RGB", (200, 100)).save(tmp_path / "image.png")
    box = fo.Detection(label="unknown", bounding_box=[0.4, 0.4, 0.2, 0.2], dualmem_rank=1, dualmem_group="yak?")
    empty_dataset.add_sample(fo.Sample(tmp_path / "image.png", predictions=fo.Detections(detections=[box])))
    return empty_dataset


def test_rotated_box_returns_as_its_envelope(server, dataset):
    sent = dm.send_queue(dataset, "predictions", backend="cvat", url=server.url)
    assert dm.fetch_queue(dataset, "predictions", sent.name).verdicts == 0
    (label_id,) = (label["id"] for label in server.labels if label["name"] == "yak")
    server.shapes[0].update(label_id=label_id, rotation=90.0)
    dataset.clear_cache()
    dm.fetch_queue(dataset, "predictions", sent.name)
    assert get_values(dataset, "review_verdict") == ["bad box", "novel"]
    assert dataset.first().predictions.detections[1].bounding_box == pytest.approx([0.45, 0.3, 0.1, 0.4])


@pytest.mark.parametrize(
    ("server_state", "message"),
    [({"jobs": []}, "created no job for task 1"), ({"blocked_route": ("POST", "tasks/1/data")}, "timed out")],
)
def test_failed_upload_times_out_and_deletes_its_project(server, dataset, monkeypatch, server_state, message):
    monkeypatch.setattr(cvat, "TIMEOUT_SECONDS", 2.0)
    vars(server).update(server_state)
    with pytest.raises(dm.DualMemError, match=message):
        dm.send_queue(dataset, "predictions", backend="cvat", url=server.url)
    assert server.routes[-1] == ("DELETE", "projects/1")
    assert not dataset.has_sample_field("dualmem_sent_1") and not dataset.list_annotation_runs()


def test_each_queue_creates_a_separate_project(server, dataset, monkeypatch):
    monkeypatch.setitem(fo.annotation_config.backends["cvat"], "project_id", 7)
    first, second = (dm.send_queue(dataset, "predictions", backend="cvat", url=server.url) for _ in range(2))
    assert first.project != second.project
    assert server.routes.count(("POST", "projects")) == 2
    assert dataset.get_annotation_info(second.name).config.task_size == 50
    with pytest.raises(dm.DualMemError, match="at most 64 characters"):
        dm.send_queue(dataset, "predictions", backend="cvat", url=server.url, classes=["y" * 65])


@pytest.mark.skipif(not shutil.which("openssl"), reason="needs openssl to create a certificate")
def test_credentials_are_sent_only_with_a_trusted_certificate(server, dataset, tmp_path, monkeypatch):
    certificate_path = tmp_path / "certificate.pem"
    key_path = tmp_path / "key.pem"
    options = [
        "req",
        "-x509",
        "-newkey",
        "rsa:2048",
        "-nodes",
        "-subj",
        "/CN=test",
        "-addext",
        "subjectAltName=IP:127.0.0.1",
    ]
    subprocess.run(["openssl", *options, "-out", certificate_path, "-keyout", key_path], check=True)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(certificate_path, key_path)
    server.socket = context.wrap_socket(server.socket, server_side=True)
    server.url = server.url.replace("http:", "https:")
    with pytest.raises(dm.DualMemError, match="certificate verify failed"):
        dm.send_queue(dataset, "predictions", backend="cvat", url=server.url)
    assert server.routes == []
    monkeypatch.setenv("REQUESTS_CA_BUNDLE", str(certificate_path))
    assert dm.send_queue(dataset, "predictions", backend="cvat", url=server.url).boxes == 1
