"""Fit an IPS head on the cached queries of a frozen detector, which processes each image once."""

import numpy as np
import safetensors.numpy
import torch

from fiftyone_dualmem.core.arrays import FloatArray, group_indices_by_key
from fiftyone_dualmem.core.boxes import Boxes
from fiftyone_dualmem.core.errors import InvalidFileError
from fiftyone_dualmem.core.hashing import hash_values
from fiftyone_dualmem.core.progress import ProgressCallback
from fiftyone_dualmem.detection.backends import DetectorBackend, Queries
from fiftyone_dualmem.detection.detector import predict_queries
from fiftyone_dualmem.detection.undetr.dataset import make_target
from fiftyone_dualmem.detection.undetr.loss import compute_ips_targets, match_queries
from fiftyone_dualmem.detectors.recipe import TrainingConfig
from fiftyone_dualmem.io import unreadable
from fiftyone_dualmem.io.cache import Cache
from fiftyone_dualmem.io.images import compute_image_key

_STEPS = 300
_WEIGHT_DECAY = 1e-2
_LEARNING_RATE = 0.02


def compute_query_targets(queries: Queries, boxes: Boxes, config: TrainingConfig) -> dict[str, FloatArray]:
    """Return the embeddings of one image's matched queries, and their IPS targets."""
    logits = torch.tensor(queries.probability).logit(1e-6)
    cxcywh = torch.tensor(queries.boxes)
    target = make_target(boxes, boxes.xyxy / boxes.scale)
    matches = match_queries(logits, cxcywh, target, config.matchings)
    rows, ips = compute_ips_targets(logits, cxcywh, target, matches, config.giou_weight)
    return {"vectors": queries.embeddings[rows.numpy()], "ips": ips.numpy()}


def collect_supervised_queries(
    backend: DetectorBackend, salt: int, boxes: Boxes, config: TrainingConfig, on_progress: ProgressCallback
) -> tuple[FloatArray, FloatArray]:
    """Return the matched queries' embeddings and IPS targets for all images.

    Results are cached under the backend's fingerprint `salt`, so an interrupted job resumes.
    """
    cache = Cache()
    parts = [boxes[rows] for _, rows in group_indices_by_key(boxes.image_index)]
    paths = [part.images.path[part.image_index[0]] for part in parts]
    settings = (salt, config.matchings, config.giou_weight)
    cache_keys = np.array(
        [
            hash_values(settings, compute_image_key(path), image_boxes.xyxy, image_boxes.attrs["class"])
            for path, image_boxes in zip(paths, parts, strict=True)
        ]
    )
    serialized = cache.get_values(cache_keys)
    missing = [index for index, value in enumerate(serialized) if value is None]
    for done, (missing_index, queries) in enumerate(predict_queries(backend, (paths[index] for index in missing)), 1):
        index = missing[missing_index]
        value = safetensors.numpy.save(compute_query_targets(queries, parts[index], config))
        serialized[index] = value
        cache.put_values(cache_keys[[index]], [value])
        on_progress("Running the frozen detector", done, len(missing))
    loaded = [safetensors.numpy.load(value) for value in serialized if value]
    if not loaded:
        raise InvalidFileError(f"None of the labeled images can be read ({unreadable.describe_images(paths)}).")
    return np.concatenate([arrays["vectors"] for arrays in loaded]), np.concatenate(
        [arrays["ips"] for arrays in loaded]
    )


def fit_head(embeddings: FloatArray, ips: FloatArray) -> dict[str, FloatArray]:
    """Return the `weight` and `bias` that minimize |sigmoid(weight . embedding + bias) - ips|, with weight decay."""
    mean = embeddings.mean(axis=0)
    std = embeddings.std(axis=0).mean() + 1e-6
    inputs = torch.tensor((embeddings - mean) / std)
    target = torch.tensor(ips)
    weight = torch.zeros(inputs.shape[1], requires_grad=True)
    bias = torch.zeros(1, requires_grad=True)
    optimizer = torch.optim.Adam([weight, bias], _LEARNING_RATE)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, _STEPS)
    for _ in range(_STEPS):
        optimizer.zero_grad()
        error = ((inputs @ weight + bias).sigmoid() - target).abs().mean()
        loss = error + _WEIGHT_DECAY * weight.square().sum()
        loss.backward()
        optimizer.step()
        schedule.step()

    unscaled = weight.detach().numpy() / std
    return {"weight": unscaled, "bias": bias.detach().numpy() - mean @ unscaled}
