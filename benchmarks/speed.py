"""Boxes per second, compared with FiftyOne's `compute_patch_embeddings` and the paper's model in float32.

All jobs use the same boxes and threads, and store their results. Models are warmed up. The default filter is timed from
pixels to decisions, on held-out images.
"""

import argparse
import os
import time
from pathlib import Path

import fiftyone as fo
import numpy as np
import open_clip
import torch
from fiftyone.utils.torch import TorchImageModel, TorchImageModelConfig
from tabulate import tabulate

import fiftyone_dualmem as dm
from fiftyone_dualmem.models.encoders.loading import choose_device


class PaperModel(TorchImageModel):
    """SigLIP ViT-B/16 in float32, as FiftyOne's own embedding model."""

    has_embeddings = True

    def __init__(self):
        model, _, preprocess = open_clip.create_model_and_transforms("ViT-B-16-SigLIP", pretrained="webli")
        config = {"model": model.visual, "transforms": preprocess, "ragged_batches": False, "raw_inputs": False}
        super().__init__(TorchImageModelConfig(config))

    def embed_all(self, crops):
        batch = torch.stack([self.transforms(crop) for crop in crops]) if self.preprocess else torch.as_tensor(crops)
        with torch.inference_mode():
            return self._model(batch.to(self.device)).cpu().numpy()


def make_subset(dataset, count, min_box_count):
    """Clone the last `count` images, and pad each to `min_box_count` unknown boxes with jittered copies."""
    dataset, rng = dataset[-count:].clone(), np.random.default_rng(0)
    for sample in dataset.iter_samples(autosave=True):
        unknown_boxes = [box for box in sample.predictions.detections if box.label == "unknown"]
        for box in [
            unknown_boxes[index % len(unknown_boxes)].copy() for index in range(len(unknown_boxes), min_box_count)
        ]:
            box.bounding_box = (np.array(box.bounding_box) * rng.uniform(0.9, 1, 4)).tolist()
            sample.predictions.detections.append(box)
    view = dataset.filter_labels("predictions", fo.ViewField("label") == "unknown")
    view.clone_sample_field("predictions", "unknown")  # so that the peer embeds nothing else
    return dataset


def measure_throughput(job, dataset):
    job(dataset[:1].clone())
    clone, start = dataset.clone(), time.perf_counter()
    job(clone)
    return dataset.count("unknown.detections") / (time.perf_counter() - start)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("images", "predictions", "filter"):
        parser.add_argument(name)
    args, dataset, model = parser.parse_args(), fo.Dataset(), PaperModel()
    dm.import_images(dataset, args.images, progress=False)
    dm.import_predictions(dataset, args.predictions, "predictions")
    fitted_filter, quiet = dm.load_filter(args.filter), {"progress": False}
    calibration_names = set(fitted_filter.examples.images.name)
    dataset = dataset.select_by(
        "filepath", [path for path in dataset.values("filepath") if Path(path).name not in calibration_names]
    )

    def run_peer(clone):
        options = {"batch_size": 16, "num_workers": 0, "skip_failures": False, **quiet}
        clone.compute_patch_embeddings(model, "unknown", embeddings_field="peer", **options)

    def run_paper(clone):
        dm.compute_embeddings(clone, "predictions", critic="siglip", **quiet)

    def run_default(clone):
        dm.apply_filter(clone, "predictions", filter=fitted_filter, **quiet)

    small_subset, typical_subset, dense_subset = (
        make_subset(dataset, 8, 0),
        make_subset(dataset, 60, 0),
        make_subset(dataset, 30, 100),
    )
    jobs = {
        "The paper's embedding": (run_paper, small_subset),
        "Default": (run_default, typical_subset),
        "Default, 100 boxes": (run_default, dense_subset),
    }
    rows = [("compute_patch_embeddings", "float32", peer_throughput := measure_throughput(run_peer, small_subset), 1)]
    for use_float32 in ("0", "1"):
        os.environ["DUALMEM_FLOAT32"] = use_float32
        for name, job in jobs.items():
            rows.append(
                (name, choose_device()[1], throughput := measure_throughput(*job), throughput / peer_throughput)
            )
    print(tabulate(rows, (f"{torch.get_num_threads()} threads", "Numbers", "Boxes/s", "Ratio"), floatfmt=".1f"))


if __name__ == "__main__":
    main()
