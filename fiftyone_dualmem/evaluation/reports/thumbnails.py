"""Thumbnails as data URIs: box crops with context, and full images before and after the filter."""

import io
from base64 import b64encode
from dataclasses import dataclass

import numpy as np
from PIL import Image, ImageDraw

from fiftyone_dualmem.core.arrays import BoolArray, FloatArray
from fiftyone_dualmem.core.boxes import Boxes
from fiftyone_dualmem.core.matching import TAGS
from fiftyone_dualmem.evaluation.reports.figures.style import ACCENT, COLORS
from fiftyone_dualmem.io.images import IMAGE_READ_ERRORS
from fiftyone_dualmem.io.pixels import load_image

_GALLERY_SIZE = 24
_COMPARISON_COUNT = 4
_COMPARISON_SIDE = 560  # pixels
_MIN_CROP_SIDE = 32  # pixels


@dataclass(frozen=True)
class Thumbnail:
    uri: str
    caption: str
    file: str


def to_data_uri(image: Image.Image) -> str:
    buffer = io.BytesIO()
    image.save(buffer, "JPEG", quality=82)
    return f"data:image/jpeg;base64,{b64encode(buffer.getvalue()).decode()}"


def _load_scaled_image(boxes: Boxes, image: int) -> tuple[Image.Image, FloatArray] | None:
    """Return an image and the (4,) scale from box coordinates to its pixels, or None if it is unreadable."""
    try:
        pixels = load_image(boxes.images.path[image])
    except IMAGE_READ_ERRORS:
        return None
    return pixels, np.tile(pixels.size / boxes.images.size[image], 2)


def render_crop(
    boxes: Boxes, row: int, color: str = ACCENT, side: int = 144, context: float = 1.3
) -> Image.Image | None:
    """Return a square crop of `context` times the box's longer side, with the box outlined. None if unreadable."""
    if (loaded := _load_scaled_image(boxes, boxes.image_index[row])) is None:
        return None
    pixels, scale = loaded
    box = (boxes.xyxy[row] * scale).clip(0, np.tile(pixels.size, 2))
    crop_side = max(context * float((box[2:] - box[:2]).max()), _MIN_CROP_SIDE)
    corner = ((box[:2] + box[2:] - crop_side) / 2).round()
    x, y = corner.astype(int).tolist()
    crop = pixels.crop((x, y, x + round(crop_side), y + round(crop_side))).resize((side, side), reducing_gap=2)
    outline = (box - np.tile(corner, 2)) * side / round(crop_side)
    ImageDraw.Draw(crop).rectangle(np.maximum(outline, np.tile(outline[:2], 2)).tolist(), outline=color, width=2)
    return crop


def _get_tags(boxes: Boxes) -> list[str]:
    return list(boxes.attrs["tag"]) if "match" in boxes.attrs else [""] * len(boxes)


def _render_gallery(boxes: Boxes) -> list[Thumbnail]:
    """Render a seeded random sample, so that the gallery is representative."""
    boxes = boxes[np.random.default_rng(0).permutation(len(boxes))[:_GALLERY_SIZE]]
    thumbnails = []
    for row, tag in enumerate(_get_tags(boxes)):
        if crop := render_crop(boxes, row, COLORS.get(tag, ACCENT)):
            label = boxes.attrs["match_label"][row] if tag in ("pos", "known") else TAGS.get(tag, "not labeled")
            score = boxes.attrs["score"][row]
            caption = label if np.isnan(score) else f"{label}, {score:.2f}"
            thumbnails.append(Thumbnail(to_data_uri(crop), caption, boxes.images.name[boxes.image_index[row]]))
    return thumbnails


def build_galleries(boxes: Boxes, filtered: bool) -> dict[str, tuple[int, list[Thumbnail]]]:
    """Return each gallery's box count and thumbnails, by title. The boxes need the attribute `removed`."""
    tags = np.array(_get_tags(boxes))
    masks: dict[str, BoolArray]
    if not filtered:
        masks = {f"Tagged {description}": tags == tag for tag, description in TAGS.items()}
    else:
        removed = boxes.get_flag("removed")
        masks = {"Boxes kept": ~removed, "Boxes removed": removed, "Novel objects lost": removed & (tags == "pos")}
        object_like = boxes.attrs["score"] < 0
        masks["Background that looks like an object: are labels missing?"] = (tags == "neg") & object_like
    return {
        title: (int(box_mask.sum()), _render_gallery(boxes[box_mask]))
        for title, box_mask in masks.items()
        if box_mask.any()
    }


def render_comparisons(boxes: Boxes) -> list[tuple[Thumbnail, Thumbnail]]:
    """Render a seeded sample of images twice: with all their unknown boxes, and with the kept boxes."""
    pairs = []
    for image in np.random.default_rng(0).permutation(np.unique(boxes.image_index))[:_COMPARISON_COUNT]:
        if loaded := _load_scaled_image(boxes, image):
            image_boxes = boxes[boxes.image_index == image]
            kept = image_boxes[~image_boxes.get_flag("removed")]
            pairs.append(
                (_render_overlay(*loaded, image_boxes, "Before", image), _render_overlay(*loaded, kept, "After", image))
            )
    return pairs


def _render_overlay(pixels: Image.Image, scale: FloatArray, boxes: Boxes, stage: str, image: int) -> Thumbnail:
    zoom = _COMPARISON_SIDE / max(pixels.size)
    canvas = pixels.resize((max(round(pixels.width * zoom), 1), max(round(pixels.height * zoom), 1)), reducing_gap=2)
    for box, tag in zip(boxes.xyxy * scale * zoom, _get_tags(boxes), strict=True):
        corners = np.maximum(box, np.tile(box[:2], 2)).tolist()
        ImageDraw.Draw(canvas).rectangle(corners, outline=COLORS.get(tag, ACCENT), width=3)
    return Thumbnail(to_data_uri(canvas), f"{stage}: {len(boxes)} unknown", boxes.images.name[image])
