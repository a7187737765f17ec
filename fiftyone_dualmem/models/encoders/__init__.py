"""Critics: frozen encoders that embed boxes. Torch is imported only when a model is loaded."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from fiftyone_dualmem.core.arrays import BoolArray
from fiftyone_dualmem.core.boxes import Boxes
from fiftyone_dualmem.core.errors import InvalidArgumentError
from fiftyone_dualmem.core.features import APPEARANCE_FEATURE_NAMES
from fiftyone_dualmem.core.geometry import compute_area
from fiftyone_dualmem.core.hashing import HashKey, hash_values

PRECOMPUTED = "given"
VERSION = 2
"""Version 2 scales high-bit-depth images by their range, and uses zoom crops for small boxes on large images."""
_ZOOM_PATCH_PIXELS = (
    33  # patch side in image pixels above which zoom crops apply; by default, images over 0.8 megapixels
)
_ZOOM_BOX_PATCHES = 6  # a box with a side of fewer patches gets a zoom crop


@dataclass(frozen=True)
class Critic:
    """Everything that determines a box's embedding. Runs with equal critics share their embeddings."""

    name: str  # the attribute that stores the embeddings
    model: str  # "open_clip:ARCHITECTURE/WEIGHTS", "timm:NAME", or `PRECOMPUTED` for user-supplied embeddings
    method: str = "crops"  # or "patches": one forward pass over the whole image
    version: int = 1  # a stored filter keeps the version that it was fitted with
    revision: str | None = field(default=None, compare=False, repr=False)  # required checksum of the weights
    patches: int = field(default=768, repr=False)  # "patches" resizes an image to about this many, keeping its aspect

    def to_dict(self) -> dict[str, Any]:
        """Return the stored form. Its keys are independent of the field names."""
        return {
            "name": self.name,
            "model": self.model,
            "method": self.method,
            "version": self.version,
            "revision": self.revision,
            "patches": self.patches,
        }

    @classmethod
    def from_dict(cls, stored: Mapping[str, Any]) -> "Critic":
        return cls(
            name=stored["name"],
            model=stored["model"],
            method=stored["method"],
            version=stored["version"],
            revision=stored["revision"],
            patches=stored["patches"],
        )

    @property
    def hash_key(self) -> HashKey:
        """The stable key for `hash_values`."""
        return HashKey(
            "Critic", {"name": self.name, "model": self.model, "method": self.method, "version": self.version}
        )

    @property
    def appearance_feature_count(self) -> int:
        """The number of class-agnostic features at the end of each embedding."""
        return len(APPEARANCE_FEATURE_NAMES) if self.method == "patches" else 0

    @property
    def fingerprint(self) -> int:
        """Excludes the version, since the versions give the same embedding for most boxes."""
        return hash_values(self.name, self.model, self.method)

    @property
    def latest_version(self) -> "Critic":
        return self if self.is_precomputed else replace(self, version=VERSION, revision=None)

    def needs_zoom_crop(self, boxes: Boxes) -> BoolArray:
        """Return the mask of the boxes that are too small for the full-image pass, and get a zoom crop."""
        patch_side = np.sqrt(boxes.images.size.prod(axis=1) / self.patches)[boxes.image_index]
        is_small = compute_area(boxes.xyxy) < (_ZOOM_BOX_PATCHES * patch_side) ** 2
        return is_small & (patch_side > _ZOOM_PATCH_PIXELS) & (self.method == "patches" and self.version > 1)

    @property
    def is_precomputed(self) -> bool:
        return self.model == PRECOMPUTED


CRITICS = {
    "dinov2": Critic("dinov2_patches", "timm:vit_small_patch14_dinov2.lvd142m", "patches", VERSION),
    "dinov2-fast": Critic("dinov2_384", "timm:vit_small_patch14_dinov2.lvd142m", "patches", VERSION, patches=384),
    "siglip": Critic("siglip_224", "open_clip:ViT-B-16-SigLIP/webli", version=VERSION),
    "dinov2-crops": Critic("dinov2_224", "timm:vit_base_patch14_dinov2.lvd142m", version=VERSION),
    "clip": Critic("clip_224", "open_clip:ViT-B-32-quickgelu/openai", version=VERSION),
}
ZERO_SHOT_CRITIC = CRITICS["siglip"]
"""Embeds queued boxes for zero-shot class name suggestions."""
DETECTOR_QUERY_CRITIC = Critic("detector_query", PRECOMPUTED, PRECOMPUTED)
"""The detector's query embeddings, which are imported with its boxes."""


def _to_attribute_name(text: str) -> str:
    return re.sub(r"[^a-z0-9]+", "_", text.lower()).strip("_")


def make_precomputed_critic(name: str) -> Critic:
    return Critic(
        f"{PRECOMPUTED}_{_to_attribute_name(name).removeprefix(PRECOMPUTED + '_') or 'vectors'}",
        PRECOMPUTED,
        PRECOMPUTED,
    )


def get_critic(name: str) -> Critic:
    """Return the critic for a key of `CRITICS` or a model specification."""
    if name in CRITICS:
        return CRITICS[name]
    if name.startswith(("open_clip:", "timm:", "patches:timm:")):
        attribute = f"model_{_to_attribute_name(name)[-40:].strip('_')}_{hash_values(name) % 16**4:04x}"
        method = "patches" if name.startswith("patches:") else "crops"
        return Critic(attribute, name.removeprefix("patches:"), method, VERSION)
    raise InvalidArgumentError(
        f"There is no critic named {name!r}.",
        hint=f"Choose {', '.join(CRITICS)}, 'open_clip:ARCHITECTURE/WEIGHTS', 'timm:NAME' or 'patches:timm:NAME'. "
        "To load from a directory, replace the name with 'local-dir:DIRECTORY'.",
    )
