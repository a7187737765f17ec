"""A detector as a FiftyOne model, for `apply_model`."""

from types import SimpleNamespace
from typing import Any

import fiftyone as fo
import numpy as np
from fiftyone.core.models import Model, SamplesMixin

from fiftyone_dualmem.core.arrays import to_object_array
from fiftyone_dualmem.core.box_features import normalize_valid_embeddings
from fiftyone_dualmem.core.boxes import Boxes, Images
from fiftyone_dualmem.core.errors import InvalidArgumentError
from fiftyone_dualmem.core.geometry import to_xywh, to_xyxy
from fiftyone_dualmem.core.hashing import add_checksum
from fiftyone_dualmem.detection.api.detect import make_pipeline
from fiftyone_dualmem.detection.detector import OWL_MODEL, predict_queries
from fiftyone_dualmem.detection.inference import UNKNOWN, DetectionPipeline
from fiftyone_dualmem.filtering.model import Filter
from fiftyone_dualmem.io.files import PathLike
from fiftyone_dualmem.io.images import compute_image_key
from fiftyone_dualmem.io.pixels import load_image
from fiftyone_dualmem.models.encoders import DETECTOR_QUERY_CRITIC
from fiftyone_dualmem.models.execution import ExecutionOptions
from fiftyone_dualmem.storage.embeddings import compute_expected_fingerprints


def detector_model(
    model: PathLike = OWL_MODEL,
    *,
    known_field: str | None = None,
    known_confidence: float = DetectionPipeline.known_confidence,
    top_k: int | None = None,
    filter: Filter | PathLike | None = None,
) -> Model:
    """Return a model for `samples.apply_model`. `detect` gives the same boxes, and is faster.

    Args:
        model: a trained detector's directory, or a model's name, as in `detect`.
        known_field: another detector's boxes.
        known_confidence: the minimum confidence at which a known box excludes a proposal.
        top_k: the maximum number of unknown boxes on each image.
        filter: a filter or its file. The boxes that it suppresses are omitted.

    Example:
        ```python
        dataset.apply_model(dm.detector_model("head/"), "predictions")
        ```
    """
    pipeline = make_pipeline(model, top_k, filter, known_confidence, ExecutionOptions())
    pipeline.detector.backend  # noqa: B018  (`apply_model` would turn a failure to load into a warning for each image)
    if known_field is None:
        pipeline.validate_inputs(None)
    return _DetectorModel(pipeline, known_field)


class _DetectorModel(SamplesMixin, Model):
    media_type = "image"
    ragged_batches = True
    transforms = None
    preprocess = False

    def __init__(self, pipeline: DetectionPipeline, known_field: str | None) -> None:
        super().__init__()
        self.pipeline = pipeline
        self.known_field = known_field
        self.config = SimpleNamespace()

    @property
    def needs_fields(self) -> dict[str, str]:
        return {"known": self.known_field} if self.known_field else {}

    @needs_fields.setter
    def needs_fields(self, _fields: object) -> None:
        """`apply_model` sets this from its own arguments, which do not name the known boxes."""

    def predict(self, arg: Any, sample: fo.Sample | None = None) -> fo.Detections:
        source = arg if sample is None else sample.filepath
        pixels = load_image(source)
        images = Images(np.zeros(1), to_object_array([""]), np.array([pixels.size], float))
        known = None
        if self.known_field:
            if sample is None:
                raise InvalidArgumentError(
                    f"This model reads the known boxes from the field {self.known_field!r} of a sample.",
                    hint="Pass it as `sample`.",
                )
            known = _to_known_boxes(images, getattr(sample[self.known_field], "detections", []))
            self.pipeline.validate_inputs(known)
        [(_, queries)] = predict_queries(self.pipeline.detector.backend, [pixels])
        boxes = self.pipeline.collect_boxes(
            images, {0: self.pipeline.postprocess_queries(source, pixels.size, queries, known)}, known
        )
        detections = [
            fo.Detection(label=label, bounding_box=box, confidence=None if np.isnan(confidence) else confidence)
            for label, box, confidence in zip(
                boxes.label, (to_xywh(boxes.xyxy) / boxes.scale).tolist(), boxes.confidence.tolist(), strict=True
            )
        ]
        valid_mask, embeddings = normalize_valid_embeddings(boxes.attrs["query"])
        keys = np.array([0 if sample is None else compute_image_key(source)])
        fingerprints = add_checksum(
            compute_expected_fingerprints(DETECTOR_QUERY_CRITIC, keys, boxes[valid_mask]), embeddings
        ).tolist()
        for row, embedding, fingerprint in zip(np.flatnonzero(valid_mask), embeddings, fingerprints, strict=True):
            detections[row].objectness = float(boxes.attrs["objectness"][row])
            detections[row][DETECTOR_QUERY_CRITIC.name] = embedding
            detections[row][f"{DETECTOR_QUERY_CRITIC.name}_stamp"] = fingerprint
        return fo.Detections(detections=detections)


def _to_known_boxes(images: Images, detections: list[fo.Detection]) -> Boxes:
    known = [detection for detection in detections if detection.label != UNKNOWN]
    xyxy = to_xyxy(np.reshape([detection.bounding_box for detection in known], (-1, 4))) * np.tile(images.size[0], 2)
    labels = to_object_array(detection.label for detection in known)
    confidence = np.array([detection.confidence for detection in known], float)
    return Boxes(images, np.zeros(len(known), int), xyxy, labels, confidence, {"source_id": np.full(len(known), None)})
