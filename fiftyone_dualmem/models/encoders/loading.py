"""Load frozen image encoders, and choose the device and the dtype."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from fiftyone_dualmem.core.arrays import Array
from fiftyone_dualmem.core.errors import DualMemError, ResourceError
from fiftyone_dualmem.models.encoders import Critic


def _detect_device() -> str:
    if torch.cuda.is_available():
        return "cuda"
    return "mps" if torch.backends.mps.is_available() else "cpu"


def choose_device() -> tuple[str, torch.dtype]:
    """Return the device and the dtype. DUALMEM_DEVICE and DUALMEM_FLOAT32=1 override the defaults."""
    device = os.environ.get("DUALMEM_DEVICE") or _detect_device()
    if os.environ.get("DUALMEM_FLOAT32") == "1":
        return device, torch.float32
    if device != "cpu":
        return device, torch.float16
    return device, torch.bfloat16 if has_native_bfloat16(device) else torch.float32


def has_native_bfloat16(device: str) -> bool:
    """Return whether the CPU or CUDA device supports bfloat16 natively. Emulation, as on a T4 or V100, is slow."""
    if device == "cpu":
        return bool(torch.cpu._is_avx512_bf16_supported())
    return bool(torch.cuda.is_bf16_supported(including_emulation=False))


@dataclass(frozen=True)
class ImageEncoder:
    network: Any  # a timm or OpenCLIP module
    size: tuple[int, int]  # input width, height
    mean: tuple[float, ...]
    std: tuple[float, ...]
    device: str
    dtype: torch.dtype
    revision: str

    @property
    def patch_size(self) -> int:
        """The patch side of a vision transformer, in pixels."""
        return int(self.network.patch_embed.patch_size[0])

    def to_input_tensor(self, pixels: Array) -> Tensor:
        """Convert uint8 (n, height, width, 3) to the network's input."""
        return self.normalize_batch(torch.from_numpy(np.require(pixels, requirements="W")).to(self.device))

    def normalize_batch(self, batch: Tensor) -> Tensor:
        """Normalize a uint8 (n, height, width, 3) tensor on the device to (n, 3, height, width)."""
        mean = 255 * torch.tensor(self.mean, device=self.device)
        std = 255 * torch.tensor(self.std, device=self.device)
        return ((batch - mean) / std).permute(0, 3, 1, 2).to(self.dtype)


@contextmanager
def translate_model_errors(name: str) -> Iterator[None]:
    try:
        yield
    except DualMemError:
        raise
    except Exception as error:  # hub, network and file system errors share no base class
        cause = str(error).strip().partition("\n")[0].rstrip(".")
        raise ResourceError(
            f"Cannot load the model {name}: {cause}.",
            hint="The first use downloads the model, which needs network access. Or pass a local directory.",
        ) from error


@lru_cache(maxsize=2)
def load_encoder(critic: Critic, device: str, dtype: torch.dtype) -> ImageEncoder:
    """Load a model's image encoder from its hub or a local directory."""
    library, _, name = critic.model.partition(":")
    with translate_model_errors(critic.model):
        network, config = _load_timm(name, critic.method == "patches") if library == "timm" else _load_open_clip(name)
    size = config["size"]
    height, width = (size, size) if isinstance(size, int) else size
    revision = _compute_checksum(network)
    network = network.eval().to(device, dtype)
    return ImageEncoder(network, (width, height), config["mean"], config["std"], device, dtype, revision)


def _compute_checksum(network: nn.Module) -> str:
    """Return an order-independent sum of the weights' bits.

    Names and hub commits are unsuitable: a library may rename or split tensors, and a commit may change only text.
    """
    bits = (weights.detach().float().cpu().numpy().view(np.uint32) for weights in network.parameters())
    return f"{sum(int(part.sum(dtype=np.uint64)) for part in bits):x}"


def _load_open_clip(name: str) -> tuple[nn.Module, dict[str, Any]]:
    import open_clip

    if name.startswith(("hf-hub:", "local-dir:")):
        architecture = name
        weights = ""
    else:
        architecture, _, weights = name.partition("/")
    network = open_clip.create_model(architecture, pretrained=weights or None, require_pretrained=True).visual
    return network, network.preprocess_cfg


def _load_timm(name: str, dynamic_size: bool) -> tuple[nn.Module, dict[str, Any]]:
    import timm

    is_vit = dynamic_size or name.startswith("vit_")
    options = {"dynamic_img_size": True} if is_vit else {}
    network = timm.create_model(name, pretrained=True, num_classes=0, **options)
    config = network.pretrained_cfg
    return network, {**config, "size": 224 if is_vit else config["input_size"][1:]}
