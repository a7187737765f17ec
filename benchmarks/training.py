"""Train on an export: a small detector, compared with one trained on ground truth, and two third-party trainers.

EXPORT is a YOLO dataset that training_set.py made from TUNE. The small detector is a head on a frozen ResNet-18 that
predicts centers and sizes. It is evaluated on TEST. With --trainers, Ultralytics and a DETR each train for a few steps
on an export; Ultralytics must then be installed.
"""

import argparse
import json
import tempfile
from pathlib import Path

import fiftyone as fo
import numpy as np
import timm
import torch
import yaml
from PIL import Image
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
from scripted import Reviewer, load_directory
from torch.nn import functional

import fiftyone_dualmem as dm

SIZE = 384, 288
STRIDE = 8


def read_export(directory):
    """Return the classes, and each image's path with its (n, 5) rows of class and normalized cx, cy, w, h."""
    names = yaml.safe_load((directory / "data.yaml").read_text())["names"]
    images = sorted(directory.glob("images/*/*"))
    labels = (directory / "labels" / path.parent.name / f"{path.stem}.txt" for path in images)
    return list(names.values()), [(path, np.loadtxt(rows, ndmin=2)) for path, rows in zip(images, labels, strict=True)]


def read_ground_truth(directory, classes):
    truth = COCO(directory / "hidden.json")
    examples = []
    for image in truth.imgs.values():
        rows = []
        for box in truth.imgToAnns[image["id"]]:
            x, y, width, height = np.array(box["bbox"]) / np.tile([image["width"], image["height"]], 2)
            rows.append(
                [classes.index(truth.cats[box["category_id"]]["name"]), x + width / 2, y + height / 2, width, height]
            )
        examples.append((directory / "images" / image["file_name"], np.reshape(rows, (-1, 5))))
    return examples


@torch.no_grad()
def extract_features(backbone, paths):
    pixels = np.array([Image.open(path).convert("RGB").resize(SIZE) for path in paths], dtype=np.float32)
    batches = torch.from_numpy((pixels - 115) / 58).permute(0, 3, 1, 2).split(16)
    pairs = map(backbone, batches)
    return torch.cat([torch.cat([fine, functional.interpolate(coarse, scale_factor=2)], 1) for fine, coarse in pairs])


def build_targets(examples, classes):
    columns, rows = np.array(SIZE) // STRIDE
    y, x = np.mgrid[:rows, :columns] + 0.5
    heatmaps = np.zeros((len(examples), classes, rows, columns), dtype=np.float32)
    box_targets = np.zeros((len(examples), 4, rows, columns), dtype=np.float32)
    for index, (_, labels) in enumerate(examples):
        for class_index, *box in labels:
            cx, cy, width, height = np.maximum(np.array(box) * [columns, rows, columns, rows], 0.1)
            gaussian = np.exp(-((x - cx) ** 2 / width**2 + (y - cy) ** 2 / height**2) * 24)
            gaussian /= max(gaussian.max(), 1e-9)
            cell_mask = gaussian > np.maximum(heatmaps[index].max(axis=0), 0.3)
            box_targets[index][:, cell_mask] = np.stack(
                np.broadcast_arrays(cx - x, cy - y, np.log(width), np.log(height))
            )[:, cell_mask]
            heatmaps[index, int(class_index)] = np.maximum(heatmaps[index, int(class_index)], gaussian)
    return torch.from_numpy(heatmaps), torch.from_numpy(box_targets)


def train_head(feature_maps, examples, classes, seed, steps=500):
    torch.manual_seed(seed)
    layers = torch.nn.Conv2d(feature_maps.shape[1], 48, 1), torch.nn.ReLU(), torch.nn.Conv2d(48, 48, 3, padding=1)
    head = torch.nn.Sequential(
        torch.nn.BatchNorm2d(feature_maps.shape[1]),
        *layers,
        torch.nn.ReLU(),
        torch.nn.Conv2d(48, classes + 4, 3, padding=1),
    )
    heat, shape = build_targets(examples, classes)
    optimizer = torch.optim.AdamW(head.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 3e-3, total_steps=steps)
    for _ in range(steps):
        batch = torch.randint(len(feature_maps), (4,))
        logits, boxes = head(feature_maps[batch]).split([classes, 4], dim=1)
        weight = heat[batch].amax(dim=1, keepdim=True)
        weight = weight * (weight > 0.3)
        loss = functional.binary_cross_entropy_with_logits(logits - 3, heat[batch], reduction="sum")
        loss += ((boxes - shape[batch]).abs() * weight * torch.tensor([0.3, 0.3, 2, 2])[:, None, None]).sum()
        optimizer.zero_grad()
        (loss / weight.sum().clamp(min=1)).backward()
        optimizer.step()
        schedule.step()
    return head.eval()


@torch.no_grad()
def predict(head, feature_maps, truth, classes):
    """Return COCO results, with the category ids of `truth`."""
    ids = {category["name"]: key for key, category in truth.cats.items()}
    results = []
    for image, image_features in zip(truth.imgs.values(), feature_maps, strict=True):
        logits, boxes = head(image_features[None])[0].split([len(classes), 4])
        probabilities = (logits - 3).sigmoid()
        scale = np.array([image["width"], image["height"]]) * STRIDE / SIZE
        for class_index, y, x in (
            ((probabilities == functional.max_pool2d(probabilities, 5, 1, 2)) & (probabilities > 0.03))
            .nonzero()
            .tolist()
        ):
            extent = boxes[2:, y, x].exp().numpy() * scale
            corner = (boxes[:2, y, x].numpy() + np.array([x, y]) + 0.5) * scale - extent / 2
            record = {
                "image_id": image["id"],
                "category_id": ids[classes[class_index]],
                "bbox": np.r_[corner, extent].tolist(),
            }
            results.append({**record, "score": float(probabilities[class_index, y, x])})
    return results


def compute_ap50(truth, results, names):
    evaluation = COCOeval(truth, truth.loadRes(results), "bbox")
    evaluation.params.catIds = truth.getCatIds(names)
    evaluation.params.iouThrs = np.array([0.5])
    evaluation.evaluate()
    evaluation.accumulate()
    return evaluation.eval["precision"][0, :, :, 0, -1].mean()


def benchmark_small_detector(args):
    classes, exported = read_export(args.export)
    backbone = timm.create_model("resnet18.a1_in1k", pretrained=True, features_only=True, out_indices=(2, 3)).eval()
    truth = COCO(args.test / "hidden.json")
    known = {category["name"] for category in json.loads((args.tune / "labels.json").read_text())["categories"]}
    test_features = extract_features(
        backbone, [args.test / "images" / image["file_name"] for image in truth.imgs.values()]
    )
    for description, examples in (("the true labels", read_ground_truth(args.tune, classes)), ("the export", exported)):
        feature_maps = extract_features(backbone, [path for path, _ in examples])
        results = [
            predict(train_head(feature_maps, examples, len(classes), seed), test_features, truth, classes)
            for seed in range(2)
        ]
        scores = [
            compute_ap50(truth, seed_results, [name for name in classes if name not in known])
            for seed_results in results
        ]
        print(f"RESULT trained on {description}: AP50 of the new classes {np.round(scores, 3)}", flush=True)


def run_external_trainers(args, work_directory):
    """Train both models, and run a second discovery with the trained detector's boxes as the known boxes."""
    import transformers
    from ultralytics import YOLO

    model = YOLO("yolo11n.yaml")
    options = {"imgsz": 128, "epochs": 1, "workers": 0, "plots": False, "amp": False, "project": work_directory}
    model.train(data=args.export.resolve() / "data.yaml", **options)
    classes = (args.export / "classes.txt").read_text().splitlines()
    assert list(model.names.values()) == classes
    model.predict(
        args.tune / "images",
        imgsz=128,
        conf=1e-4,
        max_det=5,
        save_txt=True,
        save_conf=True,
        project=work_directory,
        name="found",
        verbose=False,
    )

    dataset, known = load_directory(args.tune)
    dm.import_predictions(
        dataset, work_directory / "found" / "labels", "trained", classes=str(args.export / "data.yaml")
    )
    dm.discover(dataset, "second", "trained", "ground_truth", known_classes=classes, cache=True)
    Reviewer(dataset, known).review_queue(dm.build_queue(dataset, "second", size=20), "second")
    dm.Review(dataset, "second").draw(dataset.first().id, [0.1, 0.1, 0.2, 0.2], "a smear")
    second = dm.promote(dataset, "second").known_classes
    print("RESULT Ultralytics learned", classes, "and a second round has", second)

    export_directory = dm.export_training_set(dataset, "next_task", work_directory / "coco", unfinished=True).path
    dataset.delete()
    labels = COCO(export_directory / "train.json")
    names = dict(enumerate(category["name"] for category in labels.cats.values()))
    name = "facebook/detr-resnet-50"
    detr = transformers.DetrForObjectDetection.from_pretrained(name, id2label=names, ignore_mismatched_sizes=True)
    processor = transformers.AutoImageProcessor.from_pretrained(name, size={"shortest_edge": 192, "longest_edge": 256})
    label_indices = {category_id: index for index, category_id in enumerate(labels.cats)}
    for annotation in labels.anns.values():
        annotation["category_id"] = label_indices[annotation["category_id"]]
    optimizer = torch.optim.AdamW(detr.train().parameters(), 1e-5)
    for key, image in list(labels.imgs.items())[:4]:
        annotations = {"image_id": key, "annotations": labels.imgToAnns[key]}
        loss = detr(
            **processor(
                Image.open(export_directory / "data" / image["file_name"]), annotations=annotations, return_tensors="pt"
            )
        ).loss
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    print("RESULT a DETR took four steps, with the names", detr.config.id2label, "and the loss", loss.item())


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    for directory in ("export", "tune", "test"):
        parser.add_argument(directory, type=Path)
    parser.add_argument("--trainers", action="store_true")
    arguments = parser.parse_args()
    fo.config.show_progress_bars = False
    if arguments.trainers:
        with tempfile.TemporaryDirectory() as temporary:
            run_external_trainers(arguments, Path(temporary))
    else:
        benchmark_small_detector(arguments)
