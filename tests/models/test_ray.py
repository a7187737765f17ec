"""On a Ray cluster of two local nodes."""

import sys
import time

import numpy as np
import pytest
from helpers import KNOWN, get_run_options, get_values, run_cli

import fiftyone_dualmem as dm
from fiftyone_dualmem.core import arrays
from fiftyone_dualmem.models import cluster

NODE = {"num_cpus": 1, "object_store_memory": 200_000_000, "node_ip_address": "127.0.0.1"}


@pytest.fixture(scope="module")
def nodes():
    import ray
    from ray.cluster_utils import Cluster

    ray_cluster = Cluster(initialize_head=True, head_node_args={"include_dashboard": False, **NODE})
    second = ray_cluster.add_node(**NODE)
    yield ray_cluster, second
    ray.shutdown()
    ray_cluster.shutdown()


@pytest.mark.slow
def test_scores_match_local_after_node_failure(nodes, dataset, monkeypatch):
    (ray_cluster, second), local_dataset = nodes, dataset.clone()
    monkeypatch.setattr(cluster, "_IMAGES_PER_TASK", 3)
    monkeypatch.setattr(arrays, "_CHUNK_SIZE", 100)
    options = {"known_classes": KNOWN, "alpha": 0.2, "critic": "timm:resnet18.a1_in1k"}

    def remove_second_node(bar):
        if bar.iteration > 60 and second in ray_cluster.worker_nodes:
            assert bar.stage.startswith("Embedding") and bar.iteration < bar.total / 2
            ray_cluster.remove_node(second, allow_graceful=False)

    dm.run(dataset, "predictions", ray=ray_cluster.address, progress=remove_second_node, **options)
    dm.run(local_dataset, "predictions", **options)
    actual, expected = (np.array(get_values(samples, "dualmem_score"), float) for samples in (dataset, local_dataset))
    assert not ray_cluster.worker_nodes and np.isfinite(expected).sum() > 400
    assert actual == pytest.approx(expected, abs=0.02, nan_ok=True)


@pytest.mark.slow
def test_detect_on_ray_matches_local(nodes, dataset, tiny_detr, tmp_path, monkeypatch):
    for field, ray in (("local", None), ("remote", nodes[0].address)):
        monkeypatch.setenv("DUALMEM_CACHE_DIR", str(tmp_path / field))
        dm.detect(dataset[:20], tiny_detr, field, known_field="ground_truth", ray=ray)
    assert np.allclose(
        get_values(dataset, "bounding_box", "local"), get_values(dataset, "bounding_box", "remote"), atol=1e-3
    )


@pytest.mark.slow
def test_discover_on_ray_matches_local(nodes, dataset, tmp_path, monkeypatch):
    queues = []
    for name, ray in (("local", None), ("remote", nodes[0].address)):
        monkeypatch.setenv("DUALMEM_CACHE_DIR", str(tmp_path / name))
        subset = dataset[:3].clone()
        dm.discover(subset, "found", ray=ray)
        queues.append(dm.build_queue(subset, "found", size=8).values("found.bounding_box"))
    assert np.allclose(*queues, atol=1e-3)


@pytest.mark.slow
def test_missing_image_on_worker_raises(nodes):
    def run_task(path):
        cluster.require_files([path])
        yield path

    with pytest.raises(dm.DualMemError, match=r"has no file nowhere.jpg. Each machine needs the images"):
        list(cluster.Cluster(nodes[0].address).map_tasks(run_task, ["nowhere.jpg"], gpu=False))


@pytest.mark.slow
def test_actor_pool_scales_with_cluster(nodes, tmp_path):
    ray_cluster = nodes[0]
    for node in list(ray_cluster.worker_nodes):
        ray_cluster.remove_node(node)
    first_node = ray_cluster.head_node.node_id

    def run_task(_):
        """Sleep until a second node has run a task."""
        import ray

        node = ray.get_runtime_context().get_node_id()
        if node != first_node:
            (tmp_path / "joined").touch()
        if not (tmp_path / "joined").exists():
            time.sleep(1)
        yield node

    node_ids = set()
    for node in cluster.Cluster(ray_cluster.address).map_tasks(run_task, range(60), gpu=False):
        if not node_ids:
            ray_cluster.add_node(**NODE)
        node_ids.add(node)
    assert len(node_ids) == 2


def test_missing_ray_extra_is_reported(scenes, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    assert 'pip install ".[ray]"' in run_cli("run", **get_run_options(scenes, out=tmp_path, ray="local"))
