"""Serializes boxes and images for the Review panel."""

from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache
from pathlib import Path
from typing import Any

import fiftyone as fo
import numpy as np
from PIL import Image

from fiftyone_dualmem.core.arrays import to_object_array
from fiftyone_dualmem.core.boxes import Boxes, Images
from fiftyone_dualmem.core.errors import InvalidArgumentError, InvalidFileError
from fiftyone_dualmem.core.geometry import to_xywh, to_xyxy
from fiftyone_dualmem.core.verdicts import Verdict, get_verdict_mask
from fiftyone_dualmem.evaluation.reports.thumbnails import render_crop, to_data_uri
from fiftyone_dualmem.filtering.api.context import read_run_context
from fiftyone_dualmem.io.images import IMAGE_READ_ERRORS
from fiftyone_dualmem.io.pixels import load_image
from fiftyone_dualmem.review.grouping import AUDIT, UNSORTED, get_suggested_class
from fiftyone_dualmem.storage import promoted
from fiftyone_dualmem.storage.boxes import read_boxes
from fiftyone_dualmem.storage.review import Box, to_object_ids
from fiftyone_dualmem.storage.runs import Run
from fiftyone_dualmem.training_data.api.pseudo_labels import select_unreviewed_detections

Json = dict[str, Any]
LIKELY_BACKGROUND = "likely background"
_CROP_SIDE = 224
_IMAGE_SIDE = 2000
_CROP_CONTEXT = 1.6  # crop side / box side
_CROP_THREADS = 4
_ACCEPT_PROBABILITY = 0.5  # at or above it, a tile's default decision is to accept


def build_tiles(run: Run, boxes: list[Box]) -> list[Json]:
    """Return a tile per box, by group, likely background last. Each has a default decision and its opposite."""
    with ThreadPoolExecutor(_CROP_THREADS) as pool:
        crop_uris = pool.map(lambda box: _render_crop_uri(box["filepath"], *box["bounding_box"]), boxes)
        tiles = [_build_tile(run, box) | {"picture": crop_uri} for box, crop_uri in zip(boxes, crop_uris, strict=True)]
    titles = list(dict.fromkeys(tile["group"] for tile in tiles))
    return sorted(tiles, key=lambda tile: (tile["group"] == LIKELY_BACKGROUND, titles.index(tile["group"])))


def _build_tile(run: Run, box: Box) -> Json:
    title = box.get(run.get_attribute_name("group")) or UNSORTED
    probability = box.get(run.get_attribute_name("chance"))
    name = box.get("review_class") or get_suggested_class(title)
    decision = (
        {"verdict": box["review_verdict"], "name": box.get("review_class")} if box.get("review_verdict") else None
    )
    accepted = {"verdict": Verdict.NOVEL.value, "name": name}
    rejected = {"verdict": Verdict.BACKGROUND.value, "name": None}
    is_likely = title != AUDIT and (probability is None or probability >= _ACCEPT_PROBABILITY)
    if decision:
        title = decision["name"] or decision["verdict"]
        is_likely = Verdict(decision["verdict"]).is_on_object
    return {
        "id": str(box["_id"]),
        "sample_id": str(box["sample_id"]),
        "bounding_box": box["bounding_box"],
        "group": title if is_likely or decision or title == AUDIT else LIKELY_BACKGROUND,
        "chance": probability,
        "name": name,
        "likely": accepted if is_likely else rejected,
        "opposite": rejected if is_likely else accepted,
        "given": decision,
    }


@lru_cache(1024)
def _render_crop_uri(path: str, *bounding_box: float) -> str:
    """Return the box's crop as a data URI, or a gray pixel if the image is unreadable."""
    image = Images(to_object_array([path]), to_object_array([path]), np.ones((1, 2)))
    box = Boxes(image, np.zeros(1, dtype=int), to_xyxy(np.array([bounding_box])), to_object_array([""]), np.ones(1))
    crop = render_crop(box, 0, side=_CROP_SIDE, context=_CROP_CONTEXT)
    return to_data_uri(crop or Image.new("RGB", (1, 1), "gray"))


def describe_image(dataset: fo.Dataset, run: Run, sample_id: str) -> Json:
    """Return an image's pixels, with its ground truth, the detector's known boxes and the accepted boxes."""
    context = read_run_context(dataset, run, only=to_object_ids([sample_id]), proposals=True)
    if not len(context.scope.images):
        raise InvalidArgumentError(f"The image {sample_id} is no longer in the dataset.")
    path = context.scope.images.path[0]
    try:
        pixels = load_image(path)
    except IMAGE_READ_ERRORS as error:
        raise InvalidFileError(f"Cannot read {path}: {error}") from None
    pixels.thumbnail((_IMAGE_SIDE, _IMAGE_SIDE))
    reviewed = context.predictions.reviewed
    accepted = reviewed[get_verdict_mask(reviewed.attrs["verdict"], "is_exportable")]
    layers = [
        ("label", context.truth.boxes, context.truth.boxes.label),
        ("detection", detected := select_unreviewed_detections(context), detected.label),
        ("accepted", accepted, accepted.attrs["class"]),
    ]
    for field in promoted.list_promoted_fields(dataset):
        stored, _ = read_boxes(context.scope, field, {"origin": "origin"})
        manual_boxes = stored[~stored.get_flag("origin")]
        layers.append(("accepted", manual_boxes, manual_boxes.label))
    overlays = [
        {"id": str(label_id), "kind": kind, "name": name, "bounding_box": bounding_box}
        for kind, boxes, names in layers
        for label_id, name, bounding_box in zip(
            boxes.attrs["id"], names, to_xywh(boxes.xyxy / boxes.scale).tolist(), strict=True
        )
    ]
    size = {"width": pixels.width, "height": pixels.height}
    return {"sample_id": sample_id, "file": Path(path).name, "picture": to_data_uri(pixels), **size, "boxes": overlays}
