"""Proposals: their label-free features, their prior logits, and the quantization that keeps them in memory."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import safetensors.numpy
from sklearn.decomposition import PCA

from fiftyone_dualmem.core.arrays import Array, FloatArray, IntArray, normalize_rows
from fiftyone_dualmem.core.boxes import Boxes
from fiftyone_dualmem.core.features import APPEARANCE_FEATURE_NAMES
from fiftyone_dualmem.core.geometry import compute_area, compute_ioa, compute_iou, find_best_overlap

PROPOSAL_FEATURE_NAMES = (
    *("score", "noun", "anything", "background", "shift", "sharpness", "rank", "score_in_image", "odd"),
    *("votes", "agreement", "support", "stronger_overlap", "in_stronger", "holds_stronger", "parts", "wholes"),
    *("size", "fill", "aspect", "thin", "edges"),
    *APPEARANCE_FEATURE_NAMES,
)
"""These strings are hashed into `owl_proposer.CONFIG_HASH`: changing one invalidates all stored proposals."""
KNOWN_OVERLAP_FEATURE_NAMES = ("on_known", "in_known", "holds_known")
"""The overlaps with known objects. They change with the labels, so they are not stored."""
_PRIOR_WEIGHTS = {
    "score": 0.2,
    "score_in_image": 0.4,
    "rank": -0.3,
    "anything": 0.25,
    "background": -0.2,
    "sharpness": 0.3,
    "odd": 0.1,
    "support": 0.85,
    "wholes": -0.4,
    "fill": -0.25,
    "thin": -0.2,
    "centre_ring": -0.2,
    "contrast": 0.15,
    "centre_average": -0.15,
    "centre_summary": 0.25,
    "box_summary": 0.25,
    "tight_leak": -0.3,
    "distinct_leak": -0.25,
    "on_known": -0.3,
    "in_known": -0.35,
}
"""Logit for each standard deviation: the rounded mean of logistic regressions on three domains."""
_PRIOR_BIAS = -4.0
_COMPONENT_COUNT = 112  # principal components of each model's embeddings
_EMBEDDING_SCALE = np.float32(127)  # quantization steps for a length of 1
_FEATURE_SCALE = np.float32(30)  # quantization steps for one standard deviation
_COORDINATE_SCALE = 65535
_MIN_EMBEDDING_IOU = 0.2  # from which a proposal's embeddings represent another proposer's box
# Field names, with their keys in stored data.
_PROPOSALS_STORAGE_KEYS = {
    "normalized_boxes": "shares",
    "proposal_embeddings": "meaning",
    "visual_embeddings": "look",
    "features": "cues",
}
_QUANTIZER_STORAGE_KEYS = {
    "proposal_mean": "meaning_mean",
    "proposal_components": "meaning_axes",
    "visual_mean": "look_mean",
    "visual_components": "look_axes",
    "feature_mean": "cue_mean",
    "feature_std": "cue_spread",
    "image_count": "images",
}
PACKED_DTYPE = np.dtype(
    [("corners", "<u2", 4), ("vectors", "i1", 2 * _COMPONENT_COUNT), ("cues", "i1", len(PROPOSAL_FEATURE_NAMES))]
)


@dataclass(frozen=True, eq=False)
class Proposals:
    """One image's proposals, before quantization."""

    normalized_boxes: FloatArray  # (n, 4) xyxy
    proposal_embeddings: FloatArray  # (n, 512) OWL-ViT's, comparable with text embeddings
    visual_embeddings: FloatArray  # (n, 384) DINOv2's
    features: FloatArray  # (n, len(PROPOSAL_FEATURE_NAMES))

    def serialize(self) -> bytes:
        return _serialize_fields(self, _PROPOSALS_STORAGE_KEYS)

    @classmethod
    def deserialize(cls, serialized: bytes) -> "Proposals":
        return cls(**_deserialize_fields(serialized, _PROPOSALS_STORAGE_KEYS))


@dataclass(frozen=True, eq=False)
class PackedProposals:
    """Quantized proposals on many images."""

    packed: Array  # (n,) of PACKED_DTYPE
    image_index: IntArray
    confidences: FloatArray  # the proposer's probability that the box fits a novel object, or NaN

    @classmethod
    def from_buffers(cls, buffers: Sequence[bytes]) -> "PackedProposals":
        """Join the stored bytes of consecutive images."""
        image_index = np.repeat(np.arange(len(buffers)), [len(buffer) // PACKED_DTYPE.itemsize for buffer in buffers])
        confidences = np.full(len(image_index), np.nan, dtype=np.float32)
        return cls(np.frombuffer(b"".join(buffers), dtype=PACKED_DTYPE), image_index, confidences)

    @classmethod
    def concatenate(cls, parts: Sequence["PackedProposals"]) -> "PackedProposals":
        if not any(len(part.packed) for part in parts[1:]):
            return parts[0]  # without a copy
        return cls(
            np.concatenate([part.packed for part in parts]),
            np.concatenate([part.image_index for part in parts]),
            np.concatenate([part.confidences for part in parts]),
        )

    def embed_boxes(self, boxes: Boxes) -> "PackedProposals":
        """Give each box the embeddings and features of the proposal that overlaps it most, or the dataset's mean."""
        normalized_boxes = (boxes.xyxy / boxes.scale).clip(0, 1)
        rows = np.flatnonzero(np.isin(self.image_index, boxes.image_index))
        overlap, nearest_indices = find_best_overlap(
            normalized_boxes, boxes.image_index, unpack_boxes(self.packed[rows]), self.image_index[rows]
        )
        packed = np.zeros(len(boxes), dtype=PACKED_DTYPE)
        match_mask = overlap >= _MIN_EMBEDDING_IOU
        packed[match_mask] = self.packed[rows[nearest_indices[match_mask]]]
        packed["corners"] = (normalized_boxes * _COORDINATE_SCALE).round()
        return PackedProposals(packed, boxes.image_index, boxes.confidence.astype(np.float32))


def _serialize_fields(instance: object, storage_keys: dict[str, str]) -> bytes:
    arrays = {key: np.ascontiguousarray(getattr(instance, field)) for field, key in storage_keys.items()}
    return safetensors.numpy.save(arrays)


def _deserialize_fields(serialized: bytes, storage_keys: dict[str, str]) -> dict[str, Array]:
    arrays = safetensors.numpy.load(serialized)
    return {field: arrays[key] for field, key in storage_keys.items()}


def compute_overlap_features(xyxy: FloatArray, score: FloatArray, rows: IntArray) -> dict[str, FloatArray]:
    """Return how the boxes in `rows` overlap all boxes of a view. A real object has many nearly equal boxes."""
    selected_xyxy = xyxy[rows, None]
    overlap = compute_iou(selected_xyxy, xyxy)
    contained_fractions = compute_ioa(selected_xyxy, xyxy)
    containing_fractions = compute_ioa(xyxy[None], selected_xyxy)
    is_stronger = score > score[rows, None]
    weight = np.exp(score - score[rows, None])
    return {
        "votes": np.log((overlap > 0.7).sum(axis=1)),
        "agreement": np.log((overlap**2).sum(axis=1)),
        "support": np.log(((overlap > 0.5) * weight).sum(axis=1)),
        "stronger_overlap": (overlap * is_stronger).max(axis=1),
        "in_stronger": (contained_fractions * is_stronger).max(axis=1),
        "holds_stronger": (containing_fractions * is_stronger).max(axis=1),
        "parts": np.log1p(((containing_fractions > 0.8) * (overlap < 0.5) * weight).sum(axis=1)),
        "wholes": np.log1p(((contained_fractions > 0.8) * (overlap < 0.5) * weight).sum(axis=1)),
    }


def compute_shape_features(normalized_boxes: FloatArray, size: tuple[int, int]) -> dict[str, FloatArray]:
    extent = (normalized_boxes[:, 2:] - normalized_boxes[:, :2]).clip(1e-4) * size
    aspect = np.log(extent[:, 0] / extent[:, 1])
    margins = np.hstack([normalized_boxes[:, :2], 1 - normalized_boxes[:, 2:]])
    return {
        "size": np.log(compute_area(normalized_boxes).clip(1e-8)),
        "fill": compute_area(normalized_boxes),
        "aspect": aspect,
        "thin": np.abs(aspect),
        "edges": (margins < 0.01).sum(axis=1),
    }


def compute_prior_logits(features: FloatArray) -> FloatArray:
    """Return the logit that a box fits an unknown object, from its standardized proposal and overlap features."""
    weights = np.array(
        [_PRIOR_WEIGHTS.get(name, 0) for name in (*PROPOSAL_FEATURE_NAMES, *KNOWN_OVERLAP_FEATURE_NAMES)],
        dtype=np.float32,
    )
    return features @ weights + _PRIOR_BIAS


@dataclass(frozen=True, eq=False)
class ProposalQuantizer:
    """PCA and 8-bit quantization, fitted on a dataset. A proposal then takes `PACKED_DTYPE.itemsize` bytes."""

    proposal_mean: FloatArray
    proposal_components: FloatArray
    visual_mean: FloatArray
    visual_components: FloatArray
    feature_mean: FloatArray
    feature_std: FloatArray
    image_count: IntArray  # (1,) the number of images that it was fitted on

    def serialize(self) -> bytes:
        return _serialize_fields(self, _QUANTIZER_STORAGE_KEYS)

    @classmethod
    def deserialize(cls, serialized: bytes) -> "ProposalQuantizer":
        return cls(**_deserialize_fields(serialized, _QUANTIZER_STORAGE_KEYS))

    @classmethod
    def fit(cls, proposals: list[Proposals]) -> "ProposalQuantizer":
        def fit_pca(embeddings: list[FloatArray]) -> tuple[FloatArray, FloatArray]:
            matrix = np.concatenate(embeddings, dtype=np.float32)
            pca = PCA(min(_COMPONENT_COUNT, len(matrix)), svd_solver="covariance_eigh").fit(matrix)
            return pca.mean_, np.pad(pca.components_, ((0, _COMPONENT_COUNT - len(pca.components_)), (0, 0)))

        features = np.concatenate([image_proposals.features for image_proposals in proposals], dtype=np.float32)
        proposal_projection = fit_pca([image_proposals.proposal_embeddings for image_proposals in proposals])
        visual_projection = fit_pca([image_proposals.visual_embeddings for image_proposals in proposals])
        return cls(
            *proposal_projection,
            *visual_projection,
            features.mean(axis=0),
            features.std(axis=0).clip(1e-3),
            np.array([len(proposals)]),
        )

    def pack_proposals(self, proposals: Proposals) -> Array:
        proposal_projection = (proposals.proposal_embeddings - self.proposal_mean) @ self.proposal_components.T
        visual_projection = (proposals.visual_embeddings - self.visual_mean) @ self.visual_components.T
        packed = np.empty(len(proposals.normalized_boxes), dtype=PACKED_DTYPE)
        packed["corners"] = (proposals.normalized_boxes * _COORDINATE_SCALE).round()
        packed["vectors"] = (
            (np.hstack([proposal_projection, visual_projection]) * _EMBEDDING_SCALE).round().clip(-127, 127)
        )
        packed["cues"] = (
            ((proposals.features - self.feature_mean) / self.feature_std * _FEATURE_SCALE).round().clip(-127, 127)
        )
        return packed

    def compute_name_logits(self, packed: Array, name_embeddings: FloatArray) -> FloatArray:
        """Return OWL-ViT's logits (n, names) for the text embeddings of some names."""
        projected_logits = (
            packed["vectors"][:, :_COMPONENT_COUNT] / _EMBEDDING_SCALE @ (self.proposal_components @ name_embeddings.T)
        )
        columns = [PROPOSAL_FEATURE_NAMES.index("shift"), PROPOSAL_FEATURE_NAMES.index("sharpness")]
        shift, logit_scale = (
            unpack_features(packed)[:, columns] * self.feature_std[columns] + self.feature_mean[columns]
        ).T
        return (projected_logits + self.proposal_mean @ name_embeddings.T + shift[:, None]) * logit_scale[:, None]


def unpack_boxes(packed: Array) -> FloatArray:
    return packed["corners"] / _COORDINATE_SCALE


def unpack_features(packed: Array) -> FloatArray:
    """Return the standardized features."""
    return packed["cues"] / _FEATURE_SCALE


def unpack_embeddings(packed: Array) -> FloatArray:
    """Return the weighted concatenation of both models' embeddings, L2-normalized."""
    embeddings = packed["vectors"].astype(np.float32).reshape(-1, 2, _COMPONENT_COUNT)
    lengths = np.sqrt(np.einsum("nma,nma->nm", embeddings, embeddings)).clip(1e-6)
    embeddings *= (normalize_rows(np.sqrt([0.6, 0.4])) / lengths)[..., None]
    return embeddings.reshape(-1, 2 * _COMPONENT_COUNT)
