"""Pretraining targets as in DETReg: Selective Search boxes, each with a frozen encoder's embedding."""

import os

import numpy as np
import safetensors.numpy

from fiftyone_dualmem.core.arrays import FloatArray, IntArray, to_object_array
from fiftyone_dualmem.core.boxes import Boxes, Images
from fiftyone_dualmem.core.errors import InsufficientDataError, format_names
from fiftyone_dualmem.core.hashing import hash_rows, hash_values
from fiftyone_dualmem.core.progress import ProgressCallback
from fiftyone_dualmem.detection.undetr.selective_search import run_selective_search
from fiftyone_dualmem.detectors.recipe import TrainingConfig
from fiftyone_dualmem.io.cache import Cache
from fiftyone_dualmem.io.images import IMAGE_READ_ERRORS, compute_image_keys
from fiftyone_dualmem.io.pixels import load_image
from fiftyone_dualmem.models.embedding import embed_boxes
from fiftyone_dualmem.models.encoders import get_critic
from fiftyone_dualmem.models.prefetch import prefetch_inputs

_IMAGE_CHUNK_SIZE = 32


def compute_object_priors(images: Images, config: TrainingConfig, on_progress: ProgressCallback) -> Boxes:
    """Return boxes with the columns `class` and `vectors`. They are cached, so an interrupted job resumes."""
    critic = get_critic(config.encoder)
    cache = Cache()
    cache_keys = hash_rows(hash_values("priors", critic.hash_key, config.regions), compute_image_keys(images))
    serialized = cache.get_values(cache_keys)  # per image, rows of normalized xyxy followed by an embedding
    missing = np.flatnonzero([value is None for value in serialized])

    def propose_regions(row: int) -> FloatArray:
        try:
            return run_selective_search(load_image(images.path[row]), config.regions)
        except IMAGE_READ_ERRORS:
            return np.empty((0, 4))

    for start in range(0, len(missing), _IMAGE_CHUNK_SIZE):
        rows = missing[start : start + _IMAGE_CHUNK_SIZE]
        boxes = _build_boxes(images, rows, list(prefetch_inputs(propose_regions, zip(rows), "cpu", os.cpu_count())))
        for members, embeddings in embed_boxes(critic, boxes):
            image_boxes = boxes[members]
            table = np.hstack(
                [
                    image_boxes.xyxy / image_boxes.scale,
                    embeddings[:, : embeddings.shape[1] - critic.appearance_feature_count],
                ]
            )
            value = safetensors.numpy.save({"table": table.astype(np.float16)})
            serialized[image_boxes.image_index[0]] = value
            cache.put_values(cache_keys[image_boxes.image_index[:1]], [value])
        on_progress("Finding and embedding regions", start + len(rows), len(missing))
    rows = np.flatnonzero([value is not None for value in serialized])
    if not len(rows):
        raise InsufficientDataError(
            f"No region was found in any image ({format_names(images.path, 2)}). Are they blank, or unreadable?"
        )
    tables = [safetensors.numpy.load(value)["table"] for value in serialized if value]
    corners = [table[:, :4] * np.tile(size, 2) for table, size in zip(tables, images.size[rows], strict=True)]
    boxes = _build_boxes(images, rows, corners)
    embeddings = np.concatenate([table[:, 4:] for table in tables])
    # Unit embeddings are scaled to components of about 1, which sets the weight of the distillation loss.
    return boxes.with_attrs(
        vectors=embeddings * embeddings.shape[1] ** 0.5, **{"class": np.zeros(len(boxes), np.int64)}
    )


def _build_boxes(images: Images, rows: IntArray, corners: list[FloatArray]) -> Boxes:
    image = np.repeat(rows, [len(image_corners) for image_corners in corners])
    return Boxes(images, image, np.concatenate(corners), to_object_array([""] * len(image)), np.ones(len(image)))
