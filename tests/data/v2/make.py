"""Generates the fixtures in this directory. Requires commit bc373b8 on PYTHONPATH. Review decisions are scripted."""

import json
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import bson
import fiftyone as fo
import numpy as np
import torch
import transformers
from fiftyone.core.odm import get_db_conn
from PIL import Image

import fiftyone_dualmem as dm
from fiftyone_dualmem.demo import KNOWN_CLASSES, generate, generate_closed_set
from fiftyone_dualmem.demo.reviewer import ScriptedReviewer

OUTPUT_DIRECTORY = Path(__file__).parent
WORK_DIRECTORY = Path(tempfile.mkdtemp())
FILES_DIRECTORY = WORK_DIRECTORY / "files"
SOURCE_DIRECTORY = Path(dm.__file__).parents[1]


def resize_images(directory, size):
    for path in directory.iterdir():
        Image.open(path).resize(size).save(path, quality=70)


def write_archive(name, directory):
    """Zips `directory`, with the placeholder DIRECTORY in place of absolute paths in its JSON files."""
    for path in directory.rglob("*.json"):
        path.write_text(path.read_text().replace(str(directory), "DIRECTORY").replace(str(WORK_DIRECTORY), "DIRECTORY"))
    shutil.make_archive(str(OUTPUT_DIRECTORY / name), "zip", directory)


def archive_dataset(name, dataset):
    """A FiftyOneDataset export omits the execution store, so its entries are written to execution_store.bson."""
    directory = WORK_DIRECTORY / f"{name}-export"
    dataset.reload()
    dataset.export(str(directory), fo.types.FiftyOneDataset)
    entries = get_db_conn().execution_store.find({"dataset_id": dataset._doc.id}, {"_id": 0, "dataset_id": 0})
    (directory / "execution_store.bson").write_bytes(b"".join(map(bson.encode, entries)))
    write_archive(name, directory)


def get_box_values(samples, field, attributes):
    paths = [f"{field}.detections.{attribute}" for attribute in ("id", *attributes)]
    columns = [[value for row in column for value in row or []] for column in samples.values(paths)]
    return {box_id: row for box_id, *row in zip(*columns, strict=True)}


def make_filtering_fixtures():
    scenes = generate(WORK_DIRECTORY / "street", 40)
    resize_images(scenes.images, (192, 144))
    dataset = fo.Dataset()
    dm.import_files(dataset, scenes.images, scenes.predictions, scenes.annotations)
    dataset[36:].clear_sample_field("ground_truth")
    report = dm.run(
        dataset, "predictions", known_classes=KNOWN_CLASSES, alpha=0.25, calibration=dataset[:28],
        known_only=dataset[28:30], top_k=6, min_confidence=0.05, cache=True,
    )  # fmt: skip
    report.save(FILES_DIRECTORY / "report")
    (FILES_DIRECTORY / "report" / "report.html").unlink()

    paths = ["predictions.detections.source_id", "predictions.detections.dualmem_tag"]
    source_ids, tags = dataset.values(paths, unwind=True)
    embeddings = np.random.default_rng(0).normal(size=(len(source_ids), 8))
    embeddings[:, 0] += np.where(np.array(tags) == "pos", 1.6, -1.6)
    np.savez(FILES_DIRECTORY / "vectors.npz", ids=source_ids, vectors=embeddings)
    presets = {
        "paper": {"preset": "paper", "embeddings": FILES_DIRECTORY / "vectors.npz"},
        "unlabeled": {"preset": "label-free"},
    }
    for key, options in presets.items():
        dm.tag_unknowns(dataset, "predictions", known_classes=KNOWN_CLASSES, key=key)
        dm.fit_filter(dataset[:28], "predictions", alpha=0.25, key=key, **options)
        dm.apply_filter(dataset, "predictions", key=key)
    queue_ids = dm.build_queue(dataset, "predictions", size=8, suggest_names=False).values("id")
    review = dm.Review(dataset, "predictions", reviewer="script")
    review.judge(queue_ids[:3], "novel", "kite")
    review.judge(queue_ids[3:5], "background")
    archive_dataset("filtering", dataset)

    sample = dataset.last()
    detections = sample.predictions.detections
    boxes = np.array([detection.bounding_box for detection in detections]) * [192, 144, 192, 144]
    request = {
        "boxes_xyxy": np.hstack([boxes[:, :2], boxes[:, :2] + boxes[:, 2:]]).tolist(),
        "scores": [detection.confidence for detection in detections],
        "is_unknown": [detection.label == "unknown" for detection in detections],
    }
    request_embeddings = embeddings[-len(detections) :]
    filters = {}
    for key in ("dualmem", "paper", "unlabeled"):
        fitted = dm.get_filter(dataset, key=key)
        fitted.save(FILES_DIRECTORY / f"{key}.safetensors")
        options = request | ({"vectors": request_embeddings} if key == "paper" else {})
        indices, probabilities = fitted.objects(sample.filepath, **options)
        filters[key] = {
            "id": fitted.id,
            "version": fitted.version,
            "description": fitted.describe(),
            "scores": np.nan_to_num(fitted.score(sample.filepath, **options)).tolist(),
            "object_indices": indices.tolist(),
            "object_probabilities": probabilities.tolist(),
            "run_settings": dataset.get_run_info(key).config.settings,
        }
    return dataset, {
        "request": request,
        "request_embeddings": request_embeddings.tolist(),
        "filters": filters,
        "saved_views": {name: len(dataset.load_saved_view(name)) for name in dataset.list_saved_views()},
        "next_queue_ids": dm.build_queue(dataset, "predictions", size=8, suggest_names=False).values("id"),
    }


def make_discovery_fixtures():
    directory = WORK_DIRECTORY / "yard"
    generate_closed_set(directory, images=14)
    resize_images(directory / "images", (512, 384))
    dataset = fo.Dataset()
    dm.import_images(dataset, directory / "images")
    dm.import_annotations(dataset, directory / "labels.json", "ground_truth")
    dm.import_predictions(dataset, directory / "detections.json", "detector")
    dataset[8:].clear_sample_field("ground_truth")
    dm.discover(dataset, "found", known_field="detector", gt_field="ground_truth", names=["kite"], cache=True)
    reviewer = ScriptedReviewer(dataset, "found", directory / "answers.json")
    reviewer.review(dm.build_queue(dataset, "found", size=20))
    while len(queue := dm.complete_classes(dataset[:8], "found")):
        reviewer.review(queue)
    dm.confirm_images(dataset[:8], "found", reviewer="script")

    queue = dm.build_queue(dataset[8:], "found", size=8)
    queue_ids, queue_boxes = queue.values(["id", "found.bounding_box"])
    review = dm.Review(dataset, "found", reviewer="kim")
    review.judge(queue_ids[0], "bad box", "kite")
    review.judge(queue_ids[1], "known", "car")
    review.judge(queue_ids[2], "known")
    redrawn_id = review.redraw(queue_ids[3], (np.array(queue_boxes[3]) * [1, 1, 0.8, 0.8]).tolist(), "kite")
    review.judge(queue_ids[4], "background")
    review.judge(queue_ids[4], "novel", "balloon")
    review.undo()
    review.judge(queue_ids[5], "novel", "kite")
    review.undo()
    review.move(queue_ids[6], "lantern?")
    drawn_id = review.draw(dataset.last().id, [0.02, 0.02, 0.1, 0.1], "kite")
    names = ["bad_box", "known_with_class", "known_without_class", "replaced", "reverted", "undone", "moved"]
    box_ids = dict(zip(names, queue_ids, strict=False)) | {"redrawn": redrawn_id, "drawn": drawn_id}

    dm.promote(dataset, "found")
    check = dm.build_check(dataset, "next_task", boxes=12, images=5)
    reviewer.review(check.boxes)
    reviewer.draw_missing(check.images)
    dm.confirm_check(dataset, "next_task", reviewer="script")
    promoted = dm.promote(dataset, "found")
    training_set = dm.export_training_set(dataset, "next_task", WORK_DIRECTORY / "set", format="yolo", unfinished=True)
    dm.export_training_set(dataset[:8], "next_task", WORK_DIRECTORY / "checked", format="yolo", unfinished=True)
    shutil.copy(WORK_DIRECTORY / "checked" / "quality.json", FILES_DIRECTORY)

    handed_off_ids = dm.build_queue(dataset, "found", size=3).values("id")
    dm.hand_off(dataset, "found", FILES_DIRECTORY / "hand-off", format="yolo")
    bulk_sample = dm.build_bulk_sample(dataset, "found", known=True, sure=0.6, error=0.4, confidence=0.8)
    archive_dataset("discovery", dataset)

    expected = {
        "run_settings": dataset.get_run_info("dualmem").config.settings,
        "box_ids": box_ids,
        "decisions": {
            box_id: row
            for box_id, row in get_box_values(
                dataset, "found", ["review_verdict", "review_class", "bounding_box"]
            ).items()
            if row[0]
        },
        "finished_image_ids": dataset.exists("found.finished_at").values("id"),
        "promoted_labels": get_box_values(dataset, "next_task", ["label", "origin", "bounding_box"]),
        "known_classes": promoted.known_classes,
        "new_classes": promoted.new_classes,
        "training_box_count": training_set.boxes,
        "training_splits": {
            split.name: sorted(path.name for path in split.iterdir())
            for split in (WORK_DIRECTORY / "set/images").iterdir()
        },
        "saved_views": {name: len(dataset.load_saved_view(name)) for name in dataset.list_saved_views()},
        "handed_off_ids": handed_off_ids,
        "bulk_sample_ids": bulk_sample.values("id"),
    }
    reviewer.review(bulk_sample)
    expected["bulk_accepted_count"] = dm.accept_in_bulk(dataset, "found", reviewer="script").accepted
    return expected


def make_detector_fixtures(dataset):
    directory = FILES_DIRECTORY / "detector"
    torch.manual_seed(0)
    backbone = transformers.ResNetConfig(
        embedding_size=8, hidden_sizes=[8] * 4, depths=[1] * 4, out_features=["stage4"]
    )
    sizes = {"d_model": 16, "encoder_ffn_dim": 16, "decoder_ffn_dim": 16, "encoder_layers": 1, "decoder_layers": 1}
    config = transformers.DetrConfig(
        backbone_config=backbone, id2label=dict(enumerate(KNOWN_CLASSES)), num_queries=10, init_std=0.3, **sizes
    )
    transformers.DetrForObjectDetection(config).save_pretrained(directory / "frozen")
    transformers.DetrImageProcessor(size={"shortest_edge": 72, "longest_edge": 96}).save_pretrained(
        directory / "frozen"
    )
    dm.train_detector(dataset, "ground_truth", directory / "head", frozen=directory / "frozen")
    boxes = dm.detect(dataset[:2], directory / "head", "detected").boxes
    return np.column_stack([boxes.xyxy, boxes.confidence]).tolist()


def make_recording_fixture():
    """Runs the recorder on the tests' stub of PROB, and returns the labels, scores and boxes that its evaluator got."""
    shutil.copy(SOURCE_DIRECTORY / "fiftyone_dualmem/detectors/recorder.py", WORK_DIRECTORY / "dualmem_recorder.py")
    stub = shutil.copy(SOURCE_DIRECTORY / "tests/stand_ins.py", WORK_DIRECTORY)
    output = subprocess.check_output([sys.executable, stub, "prob", FILES_DIRECTORY / "recording", "000001"])
    return json.loads(output)["000001"]


filtering_dataset, filtering_results = make_filtering_fixtures()
results = {
    "filtering": filtering_results,
    "discovery": make_discovery_fixtures(),
    "detected": make_detector_fixtures(filtering_dataset),
    "recorded": make_recording_fixture(),
}
write_archive("files", FILES_DIRECTORY)
(OUTPUT_DIRECTORY / "expected.json").write_text(json.dumps(results) + "\n")
