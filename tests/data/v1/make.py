"""Made the archives here, with release 0.1.0 (commit 5c37f48) installed. The verdicts are this script's."""

import json
import shutil
import tempfile
from pathlib import Path

import fiftyone as fo
import numpy as np
import torch
import transformers
from PIL import Image

import fiftyone_dualmem as dm
from fiftyone_dualmem.demo import KNOWN_CLASSES, generate

assert dm.__version__ == "0.1.0"
here, work = Path(__file__).parent, Path(tempfile.mkdtemp())
scenes = generate(work, 36)
for path in scenes.images.iterdir():
    Image.open(path).resize((96, 72)).save(path, quality=60)
dataset = fo.Dataset("version-1")
dm.import_images(dataset, scenes.images)
dm.import_annotations(dataset, scenes.annotations)
dm.import_predictions(dataset, scenes.predictions)

dm.tag_unknowns(dataset, "predictions", known_classes=KNOWN_CLASSES)
ids, tags = dataset.values(["predictions.detections.source_id", "predictions.detections.dualmem_tag"], unwind=True)
vectors = np.random.default_rng(0).normal(size=(len(ids), 8))
vectors[:, 0] += np.where(np.array(tags) == "pos", 1.6, -1.6)
np.savez(work / "vectors.npz", ids=ids, vectors=vectors)
dataset[30:].clear_sample_field("ground_truth")
options = {"calibration": dataset[:22], "known_only": dataset[22:24], "embeddings": work / "vectors.npz"}
report = dm.run(dataset, "predictions", known_classes=KNOWN_CLASSES, alpha=0.25, **options)

queue = dm.build_queue(dataset, "predictions", size=8, suggest_names=False).values("id")
review = dm.Review(dataset, "predictions", reviewer="script")
review.judge(queue[:4], "novel", "kite")
review.judge(queue[4:6], "background")
dm.finish_images(dm.images_to_finish(dataset, "predictions"), "predictions", force=True, reviewer="script")
dm.promote(dataset, "predictions")
training_set = dm.export_training_set(dataset, "next_task", work / "set", labelled_images=True)
dataset.export(str(work / "dataset"), fo.types.FiftyOneDataset)
shutil.make_archive(str(here / "dataset"), "zip", work / "dataset")

torch.manual_seed(0)
backbone = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[8] * 4, depths=[1] * 4, out_features=["stage4"])
sizes = {"d_model": 16, "encoder_ffn_dim": 16, "decoder_ffn_dim": 16, "encoder_layers": 1, "decoder_layers": 1}
config = transformers.DetrConfig(
    backbone_config=backbone, id2label=dict(enumerate(KNOWN_CLASSES)), num_queries=10, init_std=0.3, **sizes
)
transformers.DetrForObjectDetection(config).save_pretrained(work / "detector" / "frozen")
transformers.DetrImageProcessor(size={"shortest_edge": 72, "longest_edge": 96}).save_pretrained(
    work / "detector/frozen"
)
dm.train_detector(dataset, "ground_truth", work / "detector" / "head", frozen=work / "detector" / "frozen")
detected = dm.detect(dataset[:2], work / "detector" / "head", "found").boxes
card = work / "detector" / "head" / "detector.json"
card.write_text(card.read_text().replace(str(work / "detector"), "FOLDER"))
shutil.make_archive(str(here / "detector"), "zip", work / "detector")

expected = {
    "report": {name: report.to_dict()[name] for name in ("tags", "raw", "filtered", "images")},
    "training_boxes": training_set.boxes,
    "detected": np.column_stack([detected.xyxy, detected.confidence]).tolist(),
}
(here / "expected.json").write_text(json.dumps(expected) + "\n")
