"""Fakes of the detectors' evaluation loops, with the tensors that their sources document. Needs only torch.

    python fake_detectors.py prob|hyp-ow|detectron2 DIRECTORY STEM...

prints, for each image, the boxes that the detector's own evaluator scored.
"""

import json
import sys
from collections import defaultdict
from types import SimpleNamespace

import dualmem_recorder
import torch

QUERIES, WIDTH, HEIGHT = 100, 512, 384
NAMES = [f"class {n}" for n in range(80)] + ["unknown"]


class Transformer(torch.nn.Module):
    def forward(self, batch):
        return torch.randn(6, batch, QUERIES, 256), None


class Model(torch.nn.Module):
    """A query's first four values decide its box, and its fifth its objectness, so a wrong pairing shows."""

    def __init__(self, probabilistic):
        super().__init__()
        self.transformer, self.probabilistic = Transformer(), probabilistic

    def forward(self, batch):
        last = self.transformer(batch)[0][-1]
        boxes = last[..., :4].sigmoid() * torch.tensor([0.5, 0.5, 0.4, 0.4]) + torch.tensor([0.25, 0.25, 0, 0])
        outputs = {"pred_logits": last[..., 5:86] + 2 * (torch.arange(81) == 80), "pred_boxes": boxes}
        return {**outputs, "pred_obj": 256 * last[..., 4] ** 2} if self.probabilistic else outputs


class PostProcess(torch.nn.Module):
    temperature = 1.3 / 256

    def forward(self, outputs, sizes):
        outputs["pred_logits"][:, :, 20:80] = -1e11
        scores = outputs["pred_logits"].sigmoid()
        if "pred_obj" in outputs:
            scores = scores * torch.exp(-self.temperature * outputs["pred_obj"])[..., None]
        results = []
        for grid, boxes, size in zip(scores, outputs["pred_boxes"], sizes, strict=True):
            top_scores, flat_indices = grid.flatten().topk(100)
            center, extent = boxes[flat_indices // 81].split(2, dim=1)
            labels = flat_indices % 81
            if "pred_obj" not in outputs:
                labels[-1] = 81
            corners = torch.cat([center - extent / 2, center + extent / 2], dim=1) * size.flip(0).repeat(2)
            results.append({"scores": top_scores, "labels": labels, "boxes": corners})
        return results


def run_detr(kind, directory, stems):
    scored = {}

    def update_evaluator(predictions):
        for image_id, result in predictions.items():
            real = result["labels"] <= 80
            scored[image_id] = [result[name][real].tolist() for name in ("labels", "scores", "boxes")]
            result["boxes"][:, :2] += 1

    model = torch.nn.DataParallel(Model(kind == "prob"), device_ids=None)
    evaluator, postprocessors = SimpleNamespace(update=update_evaluator, _class_names=NAMES), {"bbox": PostProcess()}
    dualmem_recorder.record_detr(directory, evaluator, model, postprocessors)
    ids = [int("2021" + stem.replace("_", "")) for stem in stems]
    with torch.no_grad():
        results = postprocessors["bbox"](model.module(len(stems)), torch.tensor([[HEIGHT, WIDTH]] * len(stems)))
    evaluator.update(dict(zip(ids, results, strict=True)))
    return {stem: scored[image_id] for stem, image_id in zip(stems, ids, strict=True)}


def run_detectron2(directory, stems):
    def process_outputs(inputs, outputs):
        for image, detections in zip(inputs, outputs, strict=True):
            for label, score, (x1, y1, x2, y2) in zip(*detections, strict=True):
                if score >= 0.15:
                    line = f"{image['image_id']} {score:.3f} {x1 + 1:.1f} {y1 + 1:.1f} {x2:.1f} {y2:.1f}"
                    evaluator._predictions[label].append(line)

    evaluator = SimpleNamespace(process=process_outputs, _predictions=defaultdict(list), _class_names=NAMES)
    dualmem_recorder.record_detectron2(directory, evaluator)
    inputs = [{"image_id": n, "file_name": f"a/{s}.jpg", "width": WIDTH, "height": HEIGHT} for n, s in enumerate(stems)]
    detections = [[3, 80, 80], [0.9, 0.5, 0.1], [[10, 20, 30, 40], [0, 0, 50.5, 60], [1, 1, 2, 2]]]
    evaluator.process(inputs, [detections] * len(stems))
    return {stem: [column[:2] for column in detections] for stem in stems}


if __name__ == "__main__":
    kind, directory, *stems = sys.argv[1:]
    print(json.dumps(run_detectron2(directory, stems) if kind == "detectron2" else run_detr(kind, directory, stems)))
