"""Inference on images and raw detector outputs: validation, embedding, scoring and selection."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import ArrayLike
from PIL import Image

from fiftyone_dualmem.core.arrays import BoolArray, FloatArray, IntArray
from fiftyone_dualmem.core.box_features import ImageDetections
from fiftyone_dualmem.core.errors import DualMemError, InvalidArgumentError, InvalidFileError
from fiftyone_dualmem.filtering.base import BaseFilter
from fiftyone_dualmem.filtering.drift import DriftWindow
from fiftyone_dualmem.filtering.requests import (
    ImageInput,
    Request,
    concatenate_images,
    parse_boxes,
    parse_embeddings,
    split_by_image,
)
from fiftyone_dualmem.io.image_statistics import compute_pixel_statistics
from fiftyone_dualmem.io.images import IMAGE_READ_ERRORS, compute_image_key
from fiftyone_dualmem.io.pixels import get_image_loader
from fiftyone_dualmem.models.embedding import embed_boxes
from fiftyone_dualmem.models.encoders import VERSION


@dataclass(frozen=True, eq=False)
class InferenceSession:
    """Serves one filter, and records the recent images for drift detection."""

    filter: BaseFilter
    drift_window: DriftWindow = field(default_factory=DriftWindow)

    def _load_image(self, image: ImageInput) -> Image.Image:
        critic = self.filter.critic
        try:
            return get_image_loader(VERSION if critic.is_precomputed else critic.version)(image)
        except IMAGE_READ_ERRORS as error:
            raise InvalidFileError(f"Cannot read the image: {error}") from None

    def get_keep_mask(self, detections: ImageDetections, scores: FloatArray) -> BoolArray:
        return detections.known | (detections.stream & ~self.filter.get_suppressed_mask(detections.boxes, scores))

    def select_objects(self, detections: ImageDetections, scores: FloatArray) -> tuple[IntArray, FloatArray]:
        """Return the rows of the selected boxes and their probabilities, in descending order of probability."""
        probabilities = self.filter.predict_object_probabilities(detections, scores)
        rows = np.flatnonzero(self.filter.get_object_mask(probabilities, scores))
        rows = rows[np.argsort(-probabilities[rows], kind="stable")]
        return rows, probabilities[rows]

    def parse_request(
        self,
        image: ImageInput,
        boxes_xyxy: ArrayLike,
        scores: ArrayLike,
        is_unknown: ArrayLike,
        embeddings: ArrayLike | None,
        queries: ArrayLike | None,
        box_format: str | None,
    ) -> Request:
        """Validate the arguments of `Filter.keep`, and decode the image."""
        is_precomputed = self.filter.critic.is_precomputed
        pixels = self._load_image(image)
        boxes = parse_boxes(
            pixels.size, boxes_xyxy, scores, is_unknown, box_format, self.filter.prefilter.unknown_label
        )
        if is_precomputed and embeddings is None:
            raise InvalidArgumentError(
                "The filter was fitted on precomputed embeddings.", hint="Pass them as `vectors`."
            )
        if embeddings is not None and not is_precomputed:
            raise InvalidArgumentError(
                f"The filter computes its own embeddings with {self.filter.critic.model}.", hint="Omit `vectors`."
            )
        if self.filter.query_dimensions and queries is None:
            raise InvalidArgumentError(
                "The filter was fitted with the detector's query embeddings.", hint="Pass them as `queries`."
            )
        detections = ImageDetections.from_boxes(boxes, self.filter.prefilter)
        empty = np.zeros((len(boxes), 0), dtype=np.float16)
        if not detections.stream.any():
            return Request(image, pixels, detections, empty, empty)
        return Request(
            image,
            pixels,
            detections,
            embeddings=parse_embeddings(embeddings, len(boxes)) if is_precomputed else empty,
            queries=parse_embeddings(queries, len(boxes)) if self.filter.query_dimensions else empty,
        )

    def parse_requests(
        self,
        images: Sequence[ImageInput],
        boxes_xyxy: Sequence[ArrayLike],
        scores: Sequence[ArrayLike],
        is_unknown: Sequence[ArrayLike],
        embeddings: Sequence[ArrayLike] | None,
        queries: Sequence[ArrayLike] | None,
        box_format: str | None,
    ) -> list[Request]:
        """Validate the arguments of `Filter.keep_batch`, and decode the images."""
        columns = {
            "boxes_xyxy": boxes_xyxy,
            "scores": scores,
            "is_unknown": is_unknown,
            "vectors": embeddings,
            "queries": queries,
        }
        requests = []
        for index, arguments in enumerate(split_by_image(images, columns)):
            try:
                requests.append(
                    self.parse_request(
                        image=arguments["image"],
                        boxes_xyxy=arguments["boxes_xyxy"],
                        scores=arguments["scores"],
                        is_unknown=arguments["is_unknown"],
                        embeddings=arguments["vectors"],
                        queries=arguments["queries"],
                        box_format=box_format,
                    )
                )
            except DualMemError as error:
                raise type(error)(f"At index {index} of the batch: {error.cause}", error.hint.text) from None
        return requests

    def score_requests(self, requests: Sequence[Request]) -> list[FloatArray]:
        """Return each request's scores, with NaN for the boxes that are not scored."""
        if self.filter.critic.is_precomputed:
            embeddings = [request.embeddings for request in requests]
        else:
            embeddings = self._embed_requests(requests)
        return list(map(self._score_request, requests, embeddings))

    def _score_request(self, request: Request, embeddings: FloatArray) -> FloatArray:
        detections = request.detections
        scores = np.full(len(detections.boxes), np.nan)
        has_embeddings = np.isfinite(np.hstack([embeddings, request.queries])).all(axis=1)
        rows = np.flatnonzero(detections.stream & has_embeddings)
        if len(rows):
            group_ids = self._get_group_ids(request.image)
            feature_count = self.filter.critic.appearance_feature_count
            features = detections.compute_features(
                rows, embeddings[rows], feature_count, group_ids, request.queries[rows]
            )
            scores[rows] = self.filter.score_features(features)
            self.drift_window.add_image(features, compute_pixel_statistics(request.pixels))
        return scores

    def _get_group_ids(self, image: ImageInput) -> IntArray:
        """Return the image's group id, shape (1,). It is 0 for an image that is not a path."""
        if not isinstance(image, str | os.PathLike):
            return np.zeros(1, np.int64)
        return self.filter.get_group_ids(
            self.filter.resolve_image_keys(np.array([image], dtype=object), np.array([compute_image_key(image)]))
        )

    def _embed_requests(self, requests: Sequence[Request]) -> list[FloatArray]:
        """Return each request's (n, d) embeddings, with NaN rows for skipped boxes. Batches span the images."""
        if not requests:
            return []
        boxes = concatenate_images([request.detections.boxes for request in requests])
        rows = np.flatnonzero(np.concatenate([request.detections.stream for request in requests]))
        width = self.filter.dimensions + self.filter.critic.appearance_feature_count
        embeddings = np.full((len(boxes), width), np.nan, dtype=np.float16)

        def open_image(request_index: str) -> Image.Image:
            return requests[int(request_index)].pixels

        for batch_rows, batch_embeddings in embed_boxes(
            self.filter.critic, boxes[rows], open_image=open_image, exported=self.filter.onnx_encoder
        ):
            embeddings[rows[batch_rows]] = batch_embeddings
        return [embeddings[boxes.image_index == index] for index in range(len(requests))]
