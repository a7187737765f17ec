"""UN-DETR's input pipeline: resizing, and random flips and crops in training."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from PIL import Image
from timm.data import IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD
from torchvision.ops import box_convert
from torchvision.transforms.v2 import functional

from fiftyone_dualmem.core.arrays import FloatArray, IntArray, group_indices_by_key
from fiftyone_dualmem.core.boxes import Boxes
from fiftyone_dualmem.core.errors import InvalidFileError
from fiftyone_dualmem.core.geometry import compute_ioa
from fiftyone_dualmem.detection.undetr.loss import Target
from fiftyone_dualmem.detectors.recipe import TrainingConfig
from fiftyone_dualmem.io.images import IMAGE_READ_ERRORS
from fiftyone_dualmem.io.pixels import load_image

_MIN_SIDE = 96  # so that the encoder has more tokens than there are queries to select


def resize_image(
    image: Image.Image, short_side: int, long_side: int, window: Sequence[float] | None = None
) -> torch.Tensor:
    """Return a window of the image as the network's normalized input, (3, height, width)."""
    factor = min(short_side / min(image.size), long_side / max(image.size))
    width = max(round(image.width * factor), _MIN_SIDE)
    height = max(round(image.height * factor), _MIN_SIDE)
    pixels = image.resize((width, height), Image.Resampling.BILINEAR, window)  # type: ignore[arg-type]
    return functional.normalize(functional.pil_to_tensor(pixels) / 255, IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD)


def make_target(boxes: Boxes, xyxyn: FloatArray) -> Target:
    """Return the target of boxes with the column `class`, and in pretraining `vectors`, at normalized `xyxyn`."""
    target = {"class_labels": torch.tensor(boxes.attrs["class"])}
    target["boxes"] = box_convert(torch.tensor(xyxyn.clip(0, 1), dtype=torch.float32), "xyxy", "cxcywh")
    if "vectors" in boxes.attrs:
        target["vectors"] = torch.tensor(boxes.attrs["vectors"], dtype=torch.float32)
    return target


@dataclass(frozen=True)
class TrainingDataset:
    """The images that have a box. Each example is a function of its index, so a resumed run is reproducible."""

    boxes: Boxes
    config: TrainingConfig
    length: int  # number of examples in all epochs

    @cached_property
    def rows_by_image(self) -> list[tuple[int, IntArray]]:
        return list(group_indices_by_key(self.boxes.image_index))

    @cached_property
    def order(self) -> IntArray:
        rng = np.random.default_rng(self.config.seed)
        size = len(self.rows_by_image)
        return np.concatenate([rng.permutation(size) for _ in range(self.length // size + 1)])

    def __len__(self) -> int:
        return self.length

    def __getitem__(self, index: int) -> tuple[torch.Tensor, Target]:
        rng = np.random.default_rng([self.config.seed, index])
        row, rows = self.rows_by_image[self.order[index]]
        boxes = self.boxes[rows]
        path = self.boxes.images.path[row]
        try:
            image = load_image(path)
        except IMAGE_READ_ERRORS as error:
            raise InvalidFileError(f"Cannot read {path}: {error}.", hint="Fix the file, and run again.") from None
        extent = rng.uniform(0.6, 1) if rng.random() < 0.5 else 1.0
        corner = rng.uniform(0, 1 - extent, 2)
        short_side = int(rng.choice(self.config.short_sides))
        window = np.concatenate([corner, corner + extent]) * np.tile(image.size, 2)
        pixels = resize_image(image, short_side, self.config.long_side, window.tolist())
        xyxyn = (boxes.xyxy / boxes.scale - np.tile(corner, 2)) / extent
        if rng.random() < 0.5:
            pixels = pixels.flip(-1)
            left, top, right, bottom = xyxyn.T
            xyxyn = np.stack([1 - right, top, 1 - left, bottom], axis=1)
        visible_mask = compute_ioa(xyxyn, np.array([0.0, 0, 1, 1])) > 0.25
        return pixels, make_target(boxes[visible_mask], xyxyn[visible_mask])


def collate_examples(examples: Sequence[tuple[torch.Tensor, Target]]) -> dict[str, Any]:
    """Pad the images to the largest height and width, and return the batch."""
    shape = np.max([pixels.shape[1:] for pixels, _ in examples], axis=0).tolist()
    batch = torch.zeros(len(examples), 3, *shape)
    mask = torch.zeros(len(examples), *shape, dtype=torch.bool)
    for index, (pixels, _) in enumerate(examples):
        _, height, width = pixels.shape
        batch[index, :, :height, :width] = pixels
        mask[index, :height, :width] = True
    return {"pixel_values": batch, "pixel_mask": mask, "targets": [target for _, target in examples]}
