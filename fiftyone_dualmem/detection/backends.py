"""A common interface to the detector networks, which maps images to their object queries."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import transformers
from PIL import Image
from torch import Tensor

from fiftyone_dualmem.core.arrays import FloatArray
from fiftyone_dualmem.core.classes import normalize_class_name
from fiftyone_dualmem.detection.loading import enable_mixed_precision, load_weights
from fiftyone_dualmem.detection.undetr.dataset import resize_image
from fiftyone_dualmem.detection.undetr.network import UnDetr
from fiftyone_dualmem.models.encoders.loading import choose_device

_OBJECT_PROMPT = "an object"


class Queries(NamedTuple):
    """The object queries of one image."""

    probability: FloatArray  # (q, classes)
    boxes: FloatArray  # (q, 4) normalized cxcywh
    ips: FloatArray  # (q,)
    embeddings: FloatArray  # (q, d)


@dataclass(frozen=True)
class DetectorBackend:
    preprocess: Callable[[Image.Image], Tensor]
    network: Callable[[Tensor], Sequence[Tensor]]  # maps a batch to the batched fields of `Queries`

    def forward(self, batch: list[Tensor]) -> list[Queries]:
        parts = self.network(torch.stack(batch).to(choose_device()[0]))
        arrays = [part.float().cpu().numpy() for part in parts]
        return [Queries(*image_arrays) for image_arrays in zip(*arrays, strict=True)]


def load_undetr(directory: Path, classes: Sequence[str], short_side: int, long_side: int) -> DetectorBackend:
    network = load_weights(UnDetr, directory).eval().to(choose_device()[0])
    enable_mixed_precision(network.model.backbone.model)

    def run_network(pixels: Tensor) -> Sequence[Tensor]:
        last = network.compute_stages(pixels)[-1]
        return last.logits[..., : len(classes)].sigmoid(), last.boxes, last.presence.sigmoid(), last.queries

    return DetectorBackend(lambda image: resize_image(image, short_side, long_side), run_network)


def load_detr(
    name: str, revision: str | None, classes: Sequence[str], head: dict[str, FloatArray] | None
) -> DetectorBackend:
    """Load a DETR-family model, restricted to `classes`. Without a head, the IPS is the sum of their probabilities."""
    device = choose_device()[0]
    processor = transformers.AutoImageProcessor.from_pretrained(name, revision=revision)
    network = load_weights(transformers.AutoModelForObjectDetection, name, revision=revision).eval().to(device)
    if backbone := getattr(network.base_model, "backbone", None):
        enable_mixed_precision(backbone)
    class_indices = {normalize_class_name(label): int(n) for n, label in network.config.id2label.items()}
    columns = [class_indices[normalize_class_name(label)] for label in classes]

    def run_network(batch: Tensor) -> Sequence[Tensor]:
        outputs = network(pixel_values=batch[:, :-1])
        boxes = _rescale_padded_boxes(outputs.pred_boxes, batch[:, -1])
        if outputs.logits.shape[-1] > network.config.num_labels:  # a softmax, whose last class is "no object"
            probability = outputs.logits[..., [*columns, -1]].softmax(dim=-1)[..., :-1]
        else:
            probability = outputs.logits[..., columns].sigmoid()
        embeddings = outputs.last_hidden_state[:, -probability.shape[1] :]
        if head is None:
            return probability, boxes, probability.sum(dim=-1).clamp(max=1), embeddings
        weight = torch.tensor(head["weight"], device=device)
        bias = torch.tensor(head["bias"], device=device)
        return probability, boxes, (embeddings @ weight + bias).sigmoid(), embeddings

    return DetectorBackend(_make_preprocessor(processor), run_network)


def _rescale_padded_boxes(boxes: Tensor, masks: Tensor) -> Tensor:
    """Renormalize boxes (n, q, 4) from the padded input to the image at its top left. `masks` is (n, h, w)."""
    width = masks[:, 0, :].mean(dim=1)
    height = masks[:, :, 0].mean(dim=1)
    return boxes / torch.stack([width, height, width, height], dim=1)[:, None]


def load_owl(name: str, revision: str | None) -> DetectorBackend:
    """Load OWL-ViT with the class-agnostic prompt "an object"."""
    device = choose_device()[0]
    processor = transformers.OwlViTProcessor.from_pretrained(name, revision=revision)
    network = load_weights(transformers.OwlViTForObjectDetection, name, revision=revision).eval().to(device)
    enable_mixed_precision(network.owlvit.vision_model)
    prompt = processor(text=[_OBJECT_PROMPT], return_tensors="pt").to(device)

    def run_network(batch: Tensor) -> Sequence[Tensor]:
        pixels = batch[:, :-1]
        outputs = network(pixel_values=pixels, **{key: row.expand(len(pixels), -1) for key, row in prompt.items()})
        return outputs.logits[..., :0], outputs.pred_boxes, outputs.logits[..., 0].sigmoid(), outputs.class_embeds

    return DetectorBackend(_make_preprocessor(processor.image_processor), run_network)


def _make_preprocessor(processor: Any) -> Callable[[Image.Image], Tensor]:
    """Return a function that preprocesses an image, and appends a channel that is 1 on the image and 0 on padding."""

    def preprocess_image(image: Image.Image) -> Tensor:
        if max(image.size) > 5 * min(image.size):  # an extreme aspect ratio would leave too few pixels
            image = image.resize(np.maximum(np.array(image.size) * 1000 // max(image.size), 200).tolist())
        prepared = processor(image, return_tensors="pt")
        pixels = prepared["pixel_values"][0]
        mask = prepared.get("pixel_mask", torch.ones_like(pixels[:1]))
        return torch.cat([pixels, mask.to(pixels.dtype)])

    return preprocess_image
