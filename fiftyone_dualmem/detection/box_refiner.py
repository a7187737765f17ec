"""Refine boxes with SAM 2: segment the object in a box, and move the box toward the mask's bounding box."""

from functools import lru_cache
from typing import Any

import numpy as np
from PIL import Image

from fiftyone_dualmem.core.arrays import BoolArray, FloatArray
from fiftyone_dualmem.core.geometry import compute_iou
from fiftyone_dualmem.core.matching import MATCH_IOU

SAM = "facebook/sam2.1-hiera-tiny"
_MARGIN = 0.015  # fraction of the mask's extent added on each side, since annotators leave a small margin
_MASK_WEIGHT = 0.7  # weight of the mask's box in the interpolation with the original box
_PROMPT_BATCH_SIZE = 32


@lru_cache(maxsize=1)
def _load_sam() -> tuple[Any, Any, str]:
    import transformers

    from fiftyone_dualmem.detection import loading
    from fiftyone_dualmem.models.encoders.loading import choose_device

    device = choose_device()[0]
    with loading.wrap_model_loading(SAM):
        processor = transformers.Sam2Processor.from_pretrained(SAM)
        return processor, loading.load_weights(transformers.Sam2Model, SAM).eval().to(device), device


def refine_boxes(image: Image.Image, xyxy: FloatArray) -> FloatArray:
    """Return the refined boxes, (n, 4) pixels. A box is unchanged if its IoU with the mask's box is at most 0.5."""
    import torch

    processor, network, device = _load_sam()
    prepared = processor(image, input_boxes=[xyxy.tolist()], return_tensors="pt").to(device)
    mask_boxes: list[list[float]] = []
    with torch.inference_mode():
        features = network.get_image_embeddings(prepared["pixel_values"])
        for prompts in prepared["input_boxes"].split(_PROMPT_BATCH_SIZE, dim=1):
            masks = network(image_embeddings=features, input_boxes=prompts, multimask_output=False).pred_masks[0]
            masks = torch.nn.functional.interpolate(masks, scale_factor=4, mode="bilinear")[:, 0] > 0
            mask_boxes += map(_compute_mask_box, masks.cpu().numpy())
    refined = np.array(mask_boxes) * np.tile(image.size, 2)
    margin = _MARGIN * (refined[:, 2:] - refined[:, :2])
    refined = (refined + np.hstack([-margin, margin])).clip(0, np.tile(image.size, 2))
    is_same_object = compute_iou(refined, xyxy) > MATCH_IOU
    return np.where(is_same_object[:, None], _MASK_WEIGHT * refined + (1 - _MASK_WEIGHT) * xyxy, xyxy)


def _compute_mask_box(mask: BoolArray) -> list[float]:
    """Return the mask's bounding box in normalized xyxy coordinates."""
    columns = np.flatnonzero(mask.any(axis=0))
    rows = np.flatnonzero(mask.any(axis=1))
    if not len(rows):
        return [0, 0, 0, 0]
    height, width = mask.shape
    return [columns[0] / width, rows[0] / height, (columns[-1] + 1) / width, (rows[-1] + 1) / height]
