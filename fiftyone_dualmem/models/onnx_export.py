"""Export a critic to ONNX. The graph is traced from the torch code, so both produce the same embeddings."""

import json
import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fiftyone_dualmem.core.errors import InvalidArgumentError
from fiftyone_dualmem.models.encoders import Critic, crops, patches
from fiftyone_dualmem.models.encoders.loading import ImageEncoder, load_encoder
from fiftyone_dualmem.models.encoders.revisions import require_fitted_weights
from fiftyone_dualmem.models.onnx_runtime import FORMAT_VERSION, METADATA_KEY, OnnxImageEncoder

_TOLERANCE = 1e-3  # absolute, on embedding components, which are stored as float16
_DYNAMIC = torch.export.Dim.DYNAMIC


class _CropModule(torch.nn.Module):
    """uint8 (n, height, width, 3) -> (n, d)."""

    def __init__(self, encoder: ImageEncoder) -> None:
        super().__init__()
        self.encoder = encoder
        self.network = encoder.network

    def forward(self, pixels: Tensor) -> Tensor:
        return self.network(self.encoder.normalize_batch(pixels))


class _PatchModule(torch.nn.Module):
    """uint8 (height, width, 3), and boxes (n, 4) in patch units -> (n, d + len(APPEARANCE_FEATURE_NAMES))."""

    def __init__(self, encoder: ImageEncoder) -> None:
        super().__init__()
        self.encoder = encoder
        self.network = encoder.network

    def forward(self, pixels: Tensor, xyxy: Tensor) -> Tensor:
        tokens = patches.compute_normalized_tokens(self.network, self.encoder.normalize_batch(pixels[None]))[0]
        grid = [side // self.encoder.patch_size for side in pixels.shape[:2]]
        return patches.pool_box_tokens(*patches.split_tokens(self.network, tokens), grid, xyxy)


def export_critic(critic: Critic, path: Path) -> None:
    """Write the critic to `path` in float32. Raise if the exported model's embeddings differ from torch's."""
    encoder = load_encoder(critic, "cpu", torch.float32)
    require_fitted_weights(critic, encoder.revision)
    has_patches = critic.method == "patches"
    with _translate_export_errors(critic):
        program = _export_patch_model(encoder) if has_patches else _export_crop_model(encoder)
    metadata = {
        "format_version": FORMAT_VERSION,
        "model": critic.model,
        "method": critic.method,
        "revision": encoder.revision,
        "size": encoder.size,
        "patch_size": encoder.patch_size if has_patches else None,
    }
    program.model.metadata_props[METADATA_KEY] = json.dumps(metadata)
    for node in program.model.graph:
        node.metadata_props.clear()  # holds stack traces with local paths
    program.save(path)
    with _translate_export_errors(critic):
        _require_same_embeddings(critic, encoder, OnnxImageEncoder(path, critic))


def _export_crop_model(encoder: ImageEncoder) -> torch.onnx.ONNXProgram:
    pixels = torch.zeros((2, *encoder.size[::-1], 3), dtype=torch.uint8)
    return _export_module(_CropModule(encoder), (pixels,), {"pixels": {0: _DYNAMIC}})


def _export_patch_model(encoder: ImageEncoder) -> torch.onnx.ONNXProgram:
    pixels = torch.zeros((5 * encoder.patch_size, 6 * encoder.patch_size, 3), dtype=torch.uint8)
    xyxy = torch.ones((9, 4))
    return _export_module(
        _PatchModule(encoder), (pixels, xyxy), {"pixels": {0: _DYNAMIC, 1: _DYNAMIC}, "xyxy": {0: _DYNAMIC}}
    )


def _export_module(module: torch.nn.Module, example: tuple[Tensor, ...], dynamic_shapes: dict[str, Any]) -> Any:
    return torch.onnx.export(
        module.eval(), example, dynamo=True, dynamic_shapes=dynamic_shapes, output_names=["vectors"], verbose=False
    )


def _require_same_embeddings(critic: Critic, encoder: ImageEncoder, exported: OnnxImageEncoder) -> None:
    """Compare the ONNX model with torch on input shapes that differ from the traced ones."""
    rng = np.random.default_rng(0)
    rows = np.arange(3)
    item: Any
    if critic.method == "patches":
        pixels = rng.integers(256, size=(1, 11 * encoder.patch_size, 8 * encoder.patch_size, 3), dtype=np.uint8)
        item = (pixels, np.array([[[0, 0, 3, 4], [2.5, 3.2, 7.1, 9], [4, 4, 4.3, 4.5]]]))
        [(_, expected)] = patches.encode_views(encoder, [(rows, item)], None)
    else:
        item = list(rng.integers(256, size=(len(rows), *encoder.size[::-1], 3), dtype=np.uint8))
        [(_, expected)] = crops.encode_crops(encoder, [(rows, item)], None)
    [(_, actual)] = exported.encode_inputs([(rows, item)])
    if not np.allclose(actual, expected, atol=_TOLERANCE):
        raise ValueError("its embeddings would differ from torch's")


@contextmanager
def _translate_export_errors(critic: Critic) -> Iterator[None]:
    """Suppress the exporter's warnings, and convert its exceptions to a one-line error."""
    logger = logging.getLogger("torch.onnx")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    except Exception as error:  # tracing, conversion and the runtime share no exception type
        cause = str(error).strip().partition("\n")[0].rstrip(".")
        raise InvalidArgumentError(
            f"Cannot export {critic.model} as ONNX: {cause}.",
            hint="Serve the filter file with torch, or fit with another `critic`.",
        ) from error
    finally:
        logger.setLevel(level)
