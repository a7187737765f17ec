"""Embed the boxes of a stream of images, decoding each image once."""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import chain
from typing import TYPE_CHECKING, Any

import numpy as np
from PIL import Image

from fiftyone_dualmem.core.arrays import FloatArray, IntArray, group_indices_by_key
from fiftyone_dualmem.core.boxes import Boxes
from fiftyone_dualmem.core.geometry import compute_area
from fiftyone_dualmem.io.images import IMAGE_READ_ERRORS
from fiftyone_dualmem.io.pixels import get_image_loader
from fiftyone_dualmem.models.cluster import require_files
from fiftyone_dualmem.models.encoders import Critic, preprocessing
from fiftyone_dualmem.models.encoders.revisions import require_fitted_weights
from fiftyone_dualmem.models.onnx_runtime import OnnxImageEncoder
from fiftyone_dualmem.models.prefetch import prefetch_inputs

if TYPE_CHECKING:
    from fiftyone_dualmem.models.encoders.loading import ImageEncoder


def embed_boxes(
    critic: Critic,
    boxes: Boxes,
    batch_size: int | None = None,
    num_workers: int | None = None,
    open_image: Callable[[str], Image.Image] | None = None,
    exported: OnnxImageEncoder | None = None,
) -> Iterator[tuple[IntArray, FloatArray]]:
    """Yield rows of `boxes` with their float16 embeddings, in any order. Each item is from one image.

    Empty boxes and unreadable images are skipped. If `exported` is set, it is used instead of torch.
    """
    clipped_xyxy = boxes.xyxy.clip(0, boxes.scale)
    valid_rows = np.flatnonzero(compute_area(clipped_xyxy) > 0)
    if not len(valid_rows):
        return
    encoder, encode = (exported, exported.encode_inputs) if exported else _load_torch_encoder(critic, batch_size)
    require_fitted_weights(critic, encoder.revision)
    load = open_image or get_image_loader(critic.version)
    zoom_mask = critic.needs_zoom_crop(boxes)

    def preprocess_image(image: int, members: IntArray) -> list[tuple[IntArray, Any]]:
        rows = valid_rows[members]
        try:
            pixels = load(boxes.images.path[image])
        except IMAGE_READ_ERRORS:
            return []
        xyxy = clipped_xyxy[rows] * np.tile(pixels.size / boxes.images.size[image], 2)
        if critic.method != "patches":
            return [(rows, preprocessing.extract_crops(pixels, xyxy, encoder.size))]
        needs_zoom = zoom_mask[rows]
        zoom_crops = preprocessing.make_zoom_crops(pixels, xyxy[needs_zoom], encoder.patch_size)
        inputs: list[tuple[IntArray, Any]] = [(rows[needs_zoom][part], view) for part, view in zoom_crops]
        if not needs_zoom.all():
            inputs.append(
                (
                    rows[~needs_zoom],
                    preprocessing.make_full_view(pixels, xyxy[~needs_zoom], encoder.patch_size, critic.patches),
                )
            )
        return inputs

    prepared = chain.from_iterable(
        prefetch_inputs(
            preprocess_image, group_indices_by_key(boxes.image_index[valid_rows]), encoder.device, num_workers
        )
    )
    for rows, embeddings in encode(prepared):
        finite_mask = np.isfinite(embeddings).all(axis=1)
        yield rows[finite_mask], embeddings[finite_mask].astype(np.float16)


def _load_torch_encoder(
    critic: Critic, batch_size: int | None
) -> tuple["ImageEncoder", Callable[..., Iterator[tuple[IntArray, FloatArray]]]]:
    """Return the critic's torch encoder, and the function that maps preprocessed inputs to embeddings with it."""
    from fiftyone_dualmem.models.encoders import crops, patches
    from fiftyone_dualmem.models.encoders.loading import choose_device, load_encoder

    encoder = load_encoder(critic, *choose_device())
    encode: Any = patches.encode_views if critic.method == "patches" else crops.encode_crops
    return encoder, partial(encode, encoder, batch_size=batch_size)


def embed_rows(
    critic: Critic, batch_size: int | None, num_workers: int | None, boxes: Boxes
) -> Iterator[tuple[IntArray, FloatArray]]:
    """Run `embed_boxes` as a cluster task. Yield the values of the boxes' `row` column instead of their indices."""
    require_files(boxes.images.path)
    for members, embeddings in embed_boxes(critic, boxes, batch_size, num_workers):
        yield boxes.attrs["row"][members], embeddings
