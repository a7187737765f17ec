"""Generate a second unknown stream with another detector and other known classes: OWL-ViT, with s-owodb/t1 known.

Known boxes score over 0.15 for a known class's prompt. Unknown boxes are the top-scoring ones for "an object". NMS is
applied to both. Needs `transformers`.
"""

import argparse
import json
from pathlib import Path

import torch
from PIL import Image
from torchvision.ops import box_convert, nms
from transformers import OwlViTForObjectDetection, OwlViTProcessor

from fiftyone_dualmem.core.classes import SPLITS, normalize_class_name

MODEL = "google/owlvit-base-patch32"
KNOWN_CLASSES = [normalize_class_name(name) for name in SPLITS["s-owodb/t1"]]


def load_detector():
    processor, model = OwlViTProcessor.from_pretrained(MODEL), OwlViTForObjectDetection.from_pretrained(MODEL).eval()
    prompts = [["an object", *(f"a photo of a {name}" for name in KNOWN_CLASSES)]]

    def detect(path):
        with torch.inference_mode():
            outputs = model(**processor(text=prompts, images=Image.open(path).convert("RGB"), return_tensors="pt"))
        return outputs.logits[0], outputs.pred_boxes[0]

    return detect


def build_coco_predictions(paths, detect, max_unknowns=10):
    images, records = [], []
    for image_id, path in enumerate(paths, 1):
        width, height = Image.open(path).size
        images.append({"id": image_id, "file_name": path.name, "width": width, "height": height})
        logits, boxes = detect(path)
        xyxy = box_convert(boxes, "cxcywh", "xyxy").clamp(0, 1) * torch.tensor([width, height] * 2)
        objectness, (known_scores, label) = logits[:, 0].sigmoid(), logits[:, 1:].sigmoid().max(dim=1)
        detections = [
            (index, int(label[index]), known_scores[index])
            for index in nms(xyxy, known_scores, 0.5)
            if known_scores[index] > 0.15
        ]
        detections += [
            (index, len(KNOWN_CLASSES), objectness[index])
            for index in nms(xyxy, objectness, 0.7)
            if known_scores[index] <= 0.15
        ][:max_unknowns]
        for index, category, score in detections:
            box = [round(value, 2) for value in box_convert(xyxy[index], "xyxy", "xywh").tolist()]
            record = {"image_id": image_id, "category_id": category, "bbox": box, "score": float(score)}
            records.append({"id": len(records) + 1, **record})
    categories = [{"id": index, "name": name} for index, name in enumerate([*KNOWN_CLASSES, "unknown"])]
    return {"images": images, "categories": categories, "annotations": records}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("images", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("--count", type=int, default=400, help="the number of images to use")
    args = parser.parse_args()
    args.out.write_text(
        json.dumps(build_coco_predictions(sorted(args.images.iterdir())[: args.count], load_detector()))
    )
