"""The default box embedding: one forward pass over the whole image, whose patch tokens are pooled for each box.

An embedding is the mean token of the box's center, followed by the class-agnostic `APPEARANCE_FEATURE_NAMES`. These
compare the center (the inner half of each side), the box, the ring around it, and the ring's four sides.

On a large image, a small box would cover less than one patch, so it is embedded from a zoom crop around it.
"""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize

from fiftyone_dualmem.core.arrays import Array, FloatArray, IntArray
from fiftyone_dualmem.core.features import APPEARANCE_FEATURE_NAMES, APPEARANCE_FEATURE_SCALE
from fiftyone_dualmem.models.encoders.loading import ImageEncoder
from fiftyone_dualmem.models.encoders.preprocessing import Views
from fiftyone_dualmem.models.prefetch import run_batched

_BOX_CHUNK_SIZE = 512


def encode_views(
    encoder: ImageEncoder, prepared: Iterable[tuple[IntArray, Views]], batch_size: int | None
) -> Iterator[tuple[IntArray, FloatArray]]:
    """Yield the rows of each input with their embeddings."""
    network = encoder.network

    def forward(batch: list[Array]) -> tuple[Tensor, ...]:
        return compute_normalized_tokens(network, encoder.to_input_tensor(np.concatenate(batch))).split(len(batch[0]))

    def pool_view(tokens: Tensor, grid: list[int], xyxy: FloatArray) -> Tensor:
        patches, class_token = split_tokens(network, tokens)
        boxes = torch.tensor(xyxy, dtype=torch.float32, device=encoder.device).split(_BOX_CHUNK_SIZE)
        return torch.cat([pool_box_tokens(patches, class_token, grid, part) for part in boxes])

    inputs = (((rows, xyxy, pixels.shape[1:3]), pixels) for rows, (pixels, xyxy) in prepared)
    for (rows, xyxy, shape), views in run_batched(
        forward, inputs, batch_size or (1 if encoder.device == "cpu" else 32)
    ):
        grid = [side // encoder.patch_size for side in shape]
        embeddings = [pool_view(tokens, grid, boxes) for tokens, boxes in zip(views, xyxy, strict=True)]
        yield rows, torch.cat(embeddings).cpu().numpy()


def compute_normalized_tokens(network: Any, images: Tensor) -> Tensor:
    """Return the L2-normalized output tokens. (v, 3, height, width) -> (v, tokens, d)."""
    return normalize(network.forward_features(images).float(), dim=-1)


def split_tokens(network: Any, tokens: Tensor) -> tuple[Tensor, Tensor]:
    """Return one view's patch tokens, and its class token (the mean patch token if the network has none)."""
    patches = tokens[network.num_prefix_tokens :]
    class_token = tokens[0] if network.num_prefix_tokens else normalize(patches.mean(0), dim=0)
    return patches, class_token


def _compute_coverage(xyxy: Tensor, grid: list[int]) -> Tensor:
    """Return the fraction of each patch that each box covers. (n, 4) -> (n, rows * columns)."""
    rows, columns = grid
    x = _compute_axis_coverage(xyxy[:, 0], xyxy[:, 2], columns)
    y = _compute_axis_coverage(xyxy[:, 1], xyxy[:, 3], rows)
    return (y[:, :, None] * x[:, None]).flatten(1)


def _compute_axis_coverage(low: Tensor, high: Tensor, cell_count: int) -> Tensor:
    """Return the fraction of each unit cell of an axis that each interval covers. (n,) -> (n, cells)."""
    edge = torch.arange(cell_count, device=low.device)
    return (torch.minimum(high[:, None], edge + 1) - torch.maximum(low[:, None], edge)).clamp(0, 1)


def pool_box_tokens(patches: Tensor, class_token: Tensor, grid: list[int], xyxy: Tensor) -> Tensor:
    """Pool unit patch tokens (p, d) and the class token (d,) for boxes (n, 4) into (n, d + appearance features)."""
    middle = (xyxy[:, :2] + xyxy[:, 2:]) / 2
    extent = (xyxy[:, 2:] - xyxy[:, :2]).clamp(min=0.05)
    margin = (extent / 4).clamp(min=1)
    inner = torch.cat([middle - extent / 2, middle + extent / 2], dim=1)
    outer = inner + torch.cat([-margin, margin], dim=1)
    box = _compute_coverage(inner, grid)
    center_area = _compute_coverage((inner + middle.repeat(1, 2)) / 2, grid)
    ring_area = (_compute_coverage(outer, grid) - box).clamp(min=0)
    areas = [center_area, box, ring_area]
    for edge in range(4):
        strip = inner.clone()
        strip[:, edge] = outer[:, edge]
        strip[:, (edge + 2) % 4] = inner[:, edge]
        areas.append(_compute_coverage(strip, grid))
    stacked = torch.stack(areas)
    exists = stacked.sum(-1) > 1e-3  # a box at the image's edge has no side there
    weights = stacked / stacked.sum(-1, keepdim=True).clamp(min=1e-6) * exists[..., None]
    means = weights @ patches
    regions = normalize(means, dim=-1)
    center, box_token, ring = regions[:3]
    in_center, in_box, in_ring = weights[:3]

    def compute_dot(a: Tensor, b: Tensor) -> Tensor:
        return (a * b).sum(-1)

    def compute_inside_fraction(mask: Tensor) -> Tensor:
        """Return the fraction of a soft mask over the image that is inside the box."""
        return compute_dot(mask, box) / mask.sum(-1).clamp(min=1e-6)

    sides = compute_dot(regions[3:], center)
    similarity = center @ patches.T  # the "loose" and "tight" masks select patches that are similar to the center
    relative = similarity / compute_dot(in_center, similarity)[:, None].clamp(min=1e-3)
    loose = ((relative - 0.6) * 15).sigmoid()
    tight = ((relative - 0.8) * 15).sigmoid()
    # The "distinct" mask thresholds the projection on the direction from the ring's mean token to the box's.
    projection = normalize(means[1] - means[2], dim=-1) @ patches.T
    high = compute_dot(in_box, projection)[:, None]
    low = compute_dot(in_ring, projection)[:, None]
    distinct = (((projection - low) / (high - low).clamp(min=1e-3) - 0.6) * 8).sigmoid()
    features = {
        "centre_box": compute_dot(center, box_token),
        "centre_ring": compute_dot(center, ring),
        "box_ring": compute_dot(box_token, ring),
        "least_side": torch.where(exists[3:], sides, 1).amin(0),
        "most_side": sides.amax(0),
        "coherence": means[1].norm(dim=-1),
        "contrast": (high - low)[:, 0],
        "centre_average": center @ normalize(patches.mean(0), dim=0),
        "centre_summary": center @ class_token,
        "box_summary": box_token @ class_token,
        "ring_summary": ring @ class_token,
        "loose_own": compute_inside_fraction(loose),
        "tight_own": compute_inside_fraction(tight),
        "tight_fill": compute_dot(in_box, tight),
        "tight_leak": compute_dot(in_ring, tight),
        "distinct_own": compute_inside_fraction(distinct),
        "distinct_leak": compute_dot(in_ring, distinct),
        "distinct_side": compute_dot(weights[3:], distinct).amax(0),
    }
    return torch.cat(
        [center, torch.stack([features[name] for name in APPEARANCE_FEATURE_NAMES], dim=1) * APPEARANCE_FEATURE_SCALE],
        dim=1,
    )
