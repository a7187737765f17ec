"""The paper's box embedding: the crop without context, rounded outwards and resized to the model's input size."""

from collections.abc import Iterable, Iterator

import numpy as np

from fiftyone_dualmem.core.arrays import Array, FloatArray, IntArray, normalize_rows
from fiftyone_dualmem.models.encoders.loading import ImageEncoder
from fiftyone_dualmem.models.prefetch import run_batched


def encode_crops(
    encoder: ImageEncoder, prepared: Iterable[tuple[IntArray, list[Array]]], batch_size: int | None
) -> Iterator[tuple[IntArray, FloatArray]]:
    """Yield each image's rows with their embeddings. A batch can span several images."""

    def forward(batch: list[Array]) -> FloatArray:
        return normalize_rows(encoder.network(encoder.to_input_tensor(np.stack(batch))).float().cpu().numpy())

    crops = ((rows, crop) for rows, image_crops in prepared for crop in image_crops)
    embeddings = []
    for rows, embedding in run_batched(forward, crops, batch_size or (16 if encoder.device == "cpu" else 128)):
        embeddings.append(embedding)  # all crops have the same shape, so `run_batched` keeps their order
        if len(embeddings) == len(rows):
            yield rows, np.array(embeddings)
            embeddings.clear()
