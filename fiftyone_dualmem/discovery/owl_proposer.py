"""Class-agnostic proposals: OWL-ViT's boxes, each with OWL-ViT's embedding, the critic's embedding and features."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import fields
from functools import lru_cache
from itertools import product
from typing import TYPE_CHECKING, Any

import numpy as np
from PIL import Image

from fiftyone_dualmem.core.arrays import FloatArray, IntArray, normalize_rows
from fiftyone_dualmem.core.box_formats import to_corners
from fiftyone_dualmem.core.boxes import Images
from fiftyone_dualmem.core.features import APPEARANCE_FEATURE_NAMES, APPEARANCE_FEATURE_SCALE
from fiftyone_dualmem.core.geometry import apply_nms, compute_area
from fiftyone_dualmem.core.hashing import hash_values
from fiftyone_dualmem.detection.detector import OWL_MODEL
from fiftyone_dualmem.discovery.proposals import (
    PROPOSAL_FEATURE_NAMES,
    Proposals,
    compute_overlap_features,
    compute_shape_features,
)
from fiftyone_dualmem.io.cache import Cache
from fiftyone_dualmem.io.images import IMAGE_READ_ERRORS
from fiftyone_dualmem.io.pixels import load_image
from fiftyone_dualmem.models.cluster import require_files
from fiftyone_dualmem.models.encoders import CRITICS
from fiftyone_dualmem.models.encoders.text import load_default_vocabulary

if TYPE_CHECKING:
    import torch

CRITIC = CRITICS["dinov2"]
CONFIG_HASH = hash_values(OWL_MODEL, CRITIC.fingerprint, PROPOSAL_FEATURE_NAMES, 1)
"""Identifies everything that determines an image's proposals. Increment the number on any other change to them."""
_IMAGE_PROPOSAL_COUNT = 250
_TILE_PROPOSAL_COUNT = 80
_NMS_IOU = 0.75
_MAX_TILE_SIZE = 1400  # pixels. An image with a longer side is also processed in tiles
_MAX_TILES_PER_SIDE = 4
_TILE_OVERLAP = 0.1


@lru_cache(maxsize=1)
def _load_model() -> tuple[Any, Any, str]:
    import transformers

    from fiftyone_dualmem.detection import loading
    from fiftyone_dualmem.models.encoders.loading import choose_device

    device = choose_device()[0]
    with loading.wrap_model_loading(OWL_MODEL):
        processor = transformers.OwlViTProcessor.from_pretrained(OWL_MODEL)
        network = loading.load_weights(transformers.OwlViTForObjectDetection, OWL_MODEL).eval().to(device)
    loading.enable_mixed_precision(network.owlvit.vision_model)
    return processor, network, device


def embed_phrases(phrases: Sequence[str]) -> FloatArray:
    """Return L2-normalized text embeddings. They are cached, so the model loads only for a new phrase."""
    cache = Cache()
    cache_keys = np.array([hash_values(OWL_MODEL, phrase) for phrase in phrases])
    missing = np.setdiff1d(np.arange(len(phrases)), cache.get_embeddings(cache_keys)[0])
    if len(missing):
        import torch

        processor, network, device = _load_model()
        tokens = processor(text=[phrases[index] for index in missing], truncation=True, return_tensors="pt").to(device)
        with torch.inference_mode():
            embeddings = network.owlvit.text_projection(network.owlvit.text_model(**tokens).pooler_output)
        cache.put_embeddings(cache_keys[missing], normalize_rows(embeddings.cpu().numpy()))
    return normalize_rows(cache.get_embeddings(cache_keys)[1])


@lru_cache(maxsize=1)
def _embed_prompts() -> FloatArray:
    return embed_phrases(["a photo of an object", "background", *load_default_vocabulary()])


def propose_boxes(worker_count: int | None, images: Images) -> Iterator[tuple[Any, Proposals]]:
    """Yield each readable image's id with its proposals. It can run as a task on any machine of a cluster."""
    from fiftyone_dualmem.models.prefetch import prefetch_inputs

    require_files(images.path)
    processor, _, device = _load_model()

    def prepare_views(key: Any, path: str) -> tuple[Any, list[Any]] | None:
        try:
            image = load_image(path)
        except IMAGE_READ_ERRORS:
            return None
        views = []
        for window in _iterate_windows(image.size):
            part = image.crop(tuple(np.round(window * np.tile(image.size, 2)).tolist()))
            views.append((window, image.size, part, processor.image_processor(part, return_tensors="pt").pixel_values))
        return key, views

    for key, views in filter(
        None, prefetch_inputs(prepare_views, zip(images.id, images.path, strict=True), device, worker_count)
    ):
        parts = [_propose_in_view(*view) for view in views]
        columns = (np.concatenate([getattr(part, column.name) for part in parts]) for column in fields(Proposals))
        yield key, Proposals(*columns)


def _iterate_windows(size: tuple[int, int]) -> Iterator[FloatArray]:
    """Yield the normalized corners of the full image, and then of its tiles if it is large."""
    yield np.array([0.0, 0, 1, 1])
    columns, rows = (min(math.ceil(side / _MAX_TILE_SIZE), _MAX_TILES_PER_SIDE) for side in size)
    if columns * rows > 1:
        for cell in product(range(columns), range(rows)):
            corners = np.concatenate([np.subtract(cell, _TILE_OVERLAP), np.add(cell, 1 + _TILE_OVERLAP)])
            yield (corners / [columns, rows, columns, rows]).clip(0, 1)


def _run_model(pixels: "torch.Tensor") -> tuple[FloatArray, FloatArray, FloatArray, FloatArray]:
    """Return OWL-ViT's normalized boxes, and their L2-normalized embeddings, logit shifts and logit scales."""
    import torch

    from fiftyone_dualmem.models.kernels import enable_fast_kernels

    _, network, device = _load_model()
    head = network.class_head
    with torch.inference_mode(), enable_fast_kernels():
        grid = network.image_embedder(pixel_values=pixels.to(device))[0]
        tokens = grid.flatten(1, 2)
        parts = network.box_predictor(tokens, grid), head.dense0(tokens), head.logit_shift(tokens)
        scale = head.elu(head.logit_scale(tokens)) + 1
    boxes, embeddings, shift, scale = (part[0].float().cpu().numpy() for part in (*parts, scale))
    return to_corners(boxes, "cxcywh").clip(0, 1), normalize_rows(embeddings), shift[:, 0], scale[:, 0]


def _propose_in_view(window: FloatArray, size: tuple[int, int], view: Image.Image, pixels: "torch.Tensor") -> Proposals:
    xyxy, proposal_embeddings, shift, logit_scale = _run_model(pixels)
    logits = (proposal_embeddings @ _embed_prompts().T + shift[:, None]) * logit_scale[:, None]
    noun_logit = logits[:, 2:].max(axis=1)  # the maximum over many nouns has a far higher recall than "an object" alone
    score = np.logaddexp(logits[:, 0], noun_logit)
    is_full_image = compute_area(window) == 1
    is_inner_edge = np.abs(window - [0, 0, 1, 1]) > 0
    is_truncated = ((np.abs(xyxy - [0, 0, 1, 1]) < 0.01) & is_inner_edge).any(axis=1)
    valid_mask = (compute_area(xyxy) > 1e-5) & (is_full_image | (~is_truncated & (compute_area(xyxy) < 0.1)))
    rows = _suppress_non_maxima(xyxy, np.flatnonzero(valid_mask)[np.argsort(-score[valid_mask])])[
        : _IMAGE_PROPOSAL_COUNT if is_full_image else _TILE_PROPOSAL_COUNT
    ]

    normalized_boxes = np.tile(window[:2], 2) + xyxy[rows] * np.tile(window[2:] - window[:2], 2)
    visual_embeddings, appearance_features = np.split(
        _encode_with_critic(view, xyxy[rows]), [-len(APPEARANCE_FEATURE_NAMES)], axis=1
    )
    token_features = {
        "score": score,
        "noun": noun_logit,
        "anything": logits[:, 0],
        "background": logits[:, 1],
        "shift": shift,
        "sharpness": logit_scale,
        "score_in_image": score - score.max(),
        "odd": 1 - proposal_embeddings @ normalize_rows(proposal_embeddings.mean(axis=0)),
    }
    features = {name: values[rows] for name, values in token_features.items()} | {
        "rank": np.log1p(np.arange(len(rows)))
    }
    features |= compute_overlap_features(xyxy, score, rows) | compute_shape_features(normalized_boxes, size)
    features |= dict(zip(APPEARANCE_FEATURE_NAMES, appearance_features.T / APPEARANCE_FEATURE_SCALE, strict=True))
    feature_matrix = np.column_stack([features[name] for name in PROPOSAL_FEATURE_NAMES]).astype(np.float32)
    return Proposals(
        normalized_boxes.clip(0, 1),
        proposal_embeddings[rows].astype(np.float16),
        visual_embeddings.astype(np.float16),
        feature_matrix,
    )


def _suppress_non_maxima(xyxy: FloatArray, order: IntArray) -> IntArray:
    """Return the rows of `order`, which is sorted by descending score, that no earlier row suppresses."""
    return order[apply_nms(xyxy[order], -np.arange(len(order), dtype=np.float64), _NMS_IOU)]


def _encode_with_critic(view: Image.Image, normalized_boxes: FloatArray) -> FloatArray:
    from fiftyone_dualmem.models.encoders import patches, preprocessing
    from fiftyone_dualmem.models.encoders.loading import choose_device, load_encoder

    encoder = load_encoder(CRITIC, *choose_device())
    prepared = preprocessing.make_full_view(
        view, normalized_boxes * np.tile(view.size, 2), encoder.patch_size, CRITIC.patches
    )
    [(_, embeddings)] = patches.encode_views(encoder, [(np.arange(len(normalized_boxes)), prepared)], 1)
    return embeddings
