"""The public `Filter`: serving, saving and describing a fitted filter, without a database."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from fiftyone_dualmem.core.arrays import BoolArray, FloatArray, IntArray
from fiftyone_dualmem.core.boxes import SIZE_CLASSES
from fiftyone_dualmem.core.errors import InvalidArgumentError, format_count, format_percent, require_extra
from fiftyone_dualmem.core.tabular import TabularResult
from fiftyone_dualmem.filtering.base import BaseFilter
from fiftyone_dualmem.filtering.drift import Drift
from fiftyone_dualmem.filtering.inference import InferenceSession
from fiftyone_dualmem.filtering.presets import LABEL_FREE, get_preset
from fiftyone_dualmem.filtering.requests import ImageInput
from fiftyone_dualmem.filtering.schema import deserialize_filter, serialize_filter
from fiftyone_dualmem.filtering.threshold import count_scenes
from fiftyone_dualmem.io import files
from fiftyone_dualmem.models.onnx_runtime import OnnxImageEncoder

_FILTER_FILE = "filter.safetensors"  # in an exported directory
_CRITIC_FILE = "critic.onnx"
_DEFAULT_CONFIDENCE = 0.9


@dataclass(frozen=True, eq=False, repr=False)
class Filter(BaseFilter, TabularResult):
    """A fitted filter, which scores new boxes without a database. `fit_filter` and `load_filter` return one.

    Example:
        ```python
        fitted: dm.Filter = dm.load_filter("filter.safetensors")
        print(fitted.promise)
        ```
    """

    @property
    def alpha(self) -> float:
        """The budget: the largest fraction of the novel boxes that may be suppressed."""
        return self.budget.alpha

    @property
    def thresholds_by_size(self) -> dict[str, float | None]:
        """Size class -> threshold. None if the pre-filter exhausts the budget, so that no score is suppressed."""
        return {
            size: None if threshold == np.inf else float(threshold)
            for size, threshold in zip(SIZE_CLASSES, self.thresholds, strict=True)
        }

    @property
    def object_promise(self) -> str:
        """The recall guarantee for the boxes that `objects` returns, as a sentence."""
        if self.object_selector is None:
            return (
                "The objects are the kept boxes after non-maximum suppression. Fit the filter again on labeled images "
                "for calibrated probabilities and a recall guarantee."
            )
        if self.min_object_probability is None:
            return (
                "Selecting one box for each object cannot be guaranteed to lose at most "
                f"{format_percent(self.alpha)} of the objects."
            )
        return self.budget.guarantee.replace("novel boxes", "novel objects")

    @property
    def withheld_loss(self) -> float | None:
        """The estimated fraction of suppressed boxes, for classes that are absent from the calibration labels."""
        if self.leave_classes_out is None:
            return None
        prefilter_loss = self.calibration.prefilter_loss
        if prefilter_loss >= 1:
            return prefilter_loss
        remaining_alpha = (self.alpha - prefilter_loss) / (1 - prefilter_loss)
        return prefilter_loss + (1 - prefilter_loss) * self.leave_classes_out.estimate_loss(remaining_alpha)

    @property
    def promise(self) -> str:
        """The recall guarantee for the boxes that `keep` keeps, as a sentence."""
        calibration = self.calibration
        if not self.prefilter.description:
            return self.budget.guarantee
        prefilter = f"The pre-filter ({self.prefilter.description})"
        if not calibration.includes_prefilter_loss:
            return f"{prefilter} loses an unmeasured fraction of the novel boxes, so there is no recall guarantee."
        loss = f"{calibration.prefilter_loss:.1%}"
        if not calibration.is_budget_exhausted(self.budget):
            return f"{self.budget.guarantee} {prefilter} loses about {loss}, which counts toward that budget."
        bound = ""
        if confidence := self.budget.confidence:
            upper_bound = calibration.compute_prefilter_bound(confidence)
            bound = f" (at most {upper_bound:.1%}, with {format_percent(confidence)} confidence)"
        return (
            f"{prefilter} alone loses about {loss} of the novel boxes{bound}. That exhausts the budget of "
            f"{format_percent(self.alpha)}, so the filter suppresses no other box. Raise `top_k`, lower "
            "`min_confidence`, or raise `alpha`."
        )

    def with_alpha(self, alpha: float, confidence: float | None = None) -> "Filter":
        """Return the filter with another budget. Only the thresholds are recomputed.

        Args:
            alpha: the largest fraction of novel boxes that may be suppressed.
            confidence: the confidence level of the recall guarantee. By default the filter's, else 0.9.

        Example:
            ```python
            conservative = fitted.with_alpha(0.05)
            ```
        """
        if confidence is None:
            confidence = self.budget.confidence or _DEFAULT_CONFIDENCE
        updated = replace(self, budget=get_preset(self.preset).make_budget(alpha, confidence))
        updated.thresholds  # noqa: B018  (raises now if the calibration set is too small for this budget)
        return updated

    def score(
        self,
        image: ImageInput,
        boxes_xyxy: ArrayLike,
        scores: ArrayLike,
        is_unknown: ArrayLike,
        vectors: ArrayLike | None = None,
        queries: ArrayLike | None = None,
        *,
        box_format: str | None = None,
    ) -> FloatArray:
        """Return each box's score, higher for background. NaN for a known, pre-filtered or empty box.

        Args:
            image: as in `keep`.
            boxes_xyxy: (n, 4) all of the image's boxes, known ones too.
            scores: (n,) the detector's confidences.
            is_unknown: (n,) whether the detector labeled each box unknown.
            vectors: as in `keep`.
            queries: as in `keep`.
            box_format: as in `keep`.

        Example:
            ```python
            background_scores = fitted.score("a.jpg", boxes, scores, is_unknown)
            ```
        """
        request = self._session.parse_request(image, boxes_xyxy, scores, is_unknown, vectors, queries, box_format)
        return self._session.score_requests([request])[0]

    def keep(
        self,
        image: ImageInput,
        boxes_xyxy: ArrayLike,
        scores: ArrayLike,
        is_unknown: ArrayLike,
        vectors: ArrayLike | None = None,
        queries: ArrayLike | None = None,
        *,
        box_format: str | None = None,
    ) -> BoolArray:
        """Return which of one image's boxes to keep. Known boxes, and boxes that cannot be scored, are kept.

        Args:
            image: a path, a file's bytes, a Pillow image or an RGB array.
            boxes_xyxy: (n, 4) all of the image's boxes, known ones too, on the upright image.
            scores: (n,) the detector's confidences.
            is_unknown: (n,) whether the detector labeled each box unknown.
            vectors: (n, d) embeddings, for a filter fitted on precomputed embeddings. Rows of known boxes are ignored.
            queries: (n, q) the detector's query embeddings, for a filter fitted with them. Likewise.
            box_format: "xyxy", "xywh", "cxcywh" or "yxyx", in pixels, or with a final "n" for normalized coordinates.
                By default "xyxy", and boxes that fit another format better raise an error.

        Example:
            ```python
            kept_boxes = boxes[fitted.keep("a.jpg", boxes, scores, is_unknown)]
            ```
        """
        request = self._session.parse_request(image, boxes_xyxy, scores, is_unknown, vectors, queries, box_format)
        return self._session.get_keep_mask(request.detections, self._session.score_requests([request])[0])

    def objects(
        self,
        image: ImageInput,
        boxes_xyxy: ArrayLike,
        scores: ArrayLike,
        is_unknown: ArrayLike,
        vectors: ArrayLike | None = None,
        queries: ArrayLike | None = None,
        *,
        box_format: str | None = None,
    ) -> tuple[IntArray, FloatArray]:
        """Return the index of one unknown box for each novel object, and its probability, in descending order.

        `object_promise` states the recall guarantee, relative to the objects that have a detection.

        Args:
            image: as in `keep`.
            boxes_xyxy: (n, 4) all of the image's boxes, known ones too.
            scores: (n,) the detector's confidences.
            is_unknown: (n,) whether the detector labeled each box unknown.
            vectors: as in `keep`.
            queries: as in `keep`.
            box_format: as in `keep`.

        Example:
            ```python
            rows, probabilities = fitted.objects("a.jpg", boxes, scores, is_unknown)
            ```
        """
        request = self._session.parse_request(image, boxes_xyxy, scores, is_unknown, vectors, queries, box_format)
        return self._session.select_objects(request.detections, self._session.score_requests([request])[0])

    def score_batch(
        self,
        images: Sequence[ImageInput],
        boxes_xyxy: Sequence[ArrayLike],
        scores: Sequence[ArrayLike],
        is_unknown: Sequence[ArrayLike],
        vectors: Sequence[ArrayLike] | None = None,
        queries: Sequence[ArrayLike] | None = None,
        *,
        box_format: str | None = None,
    ) -> list[FloatArray]:
        """Run `score` on several images. Each argument and the result have one entry for each image.

        Args:
            images: a list of images.
            boxes_xyxy: each image's boxes.
            scores: each image's confidences.
            is_unknown: each image's unknown flags.
            vectors: each image's precomputed embeddings, if the filter needs them.
            queries: each image's query embeddings from the detector, if the filter needs them.
            box_format: as in `keep`, for all the images.

        Example:
            ```python
            background_scores = fitted.score_batch(["a.jpg", "b.jpg"], boxes, scores, is_unknown)
            ```
        """
        requests = self._session.parse_requests(images, boxes_xyxy, scores, is_unknown, vectors, queries, box_format)
        return self._session.score_requests(requests)

    def keep_batch(
        self,
        images: Sequence[ImageInput],
        boxes_xyxy: Sequence[ArrayLike],
        scores: Sequence[ArrayLike],
        is_unknown: Sequence[ArrayLike],
        vectors: Sequence[ArrayLike] | None = None,
        queries: Sequence[ArrayLike] | None = None,
        *,
        box_format: str | None = None,
    ) -> list[BoolArray]:
        """Run `keep` on several images. Each argument and the result have one entry for each image.

        Args:
            images: a list of images.
            boxes_xyxy: each image's boxes.
            scores: each image's confidences.
            is_unknown: each image's unknown flags.
            vectors: each image's precomputed embeddings, if the filter needs them.
            queries: each image's query embeddings from the detector, if the filter needs them.
            box_format: as in `keep`, for all the images.

        Example:
            ```python
            masks = fitted.keep_batch(["a.jpg", "b.jpg"], boxes, scores, is_unknown)
            ```
        """
        requests = self._session.parse_requests(images, boxes_xyxy, scores, is_unknown, vectors, queries, box_format)
        scored = zip(requests, self._session.score_requests(requests), strict=True)
        return [self._session.get_keep_mask(request.detections, score) for request, score in scored]

    def objects_batch(
        self,
        images: Sequence[ImageInput],
        boxes_xyxy: Sequence[ArrayLike],
        scores: Sequence[ArrayLike],
        is_unknown: Sequence[ArrayLike],
        vectors: Sequence[ArrayLike] | None = None,
        queries: Sequence[ArrayLike] | None = None,
        *,
        box_format: str | None = None,
    ) -> list[tuple[IntArray, FloatArray]]:
        """Run `objects` on several images. Each argument and the result have one entry for each image.

        Args:
            images: a list of images.
            boxes_xyxy: each image's boxes.
            scores: each image's confidences.
            is_unknown: each image's unknown flags.
            vectors: each image's precomputed embeddings, if the filter needs them.
            queries: each image's query embeddings from the detector, if the filter needs them.
            box_format: as in `keep`, for all the images.

        Example:
            ```python
            pairs = fitted.objects_batch(["a.jpg", "b.jpg"], boxes, scores, is_unknown)
            ```
        """
        requests = self._session.parse_requests(images, boxes_xyxy, scores, is_unknown, vectors, queries, box_format)
        scored = zip(requests, self._session.score_requests(requests), strict=True)
        return [self._session.select_objects(request.detections, score) for request, score in scored]

    def drift(self) -> Drift | None:
        """Return the distribution shift between the last 200 scored images and the calibration images.

        The result has the attributes `found` and `warning`. It is None until a box has been scored.

        Example:
            ```python
            drift = fitted.drift()
            if drift and drift.found:
                print(drift.warning)
            ```
        """
        return self._session.drift_window.measure_drift(self.drift_reference)

    @cached_property
    def _session(self) -> InferenceSession:
        return InferenceSession(self)

    def export(self, folder: files.PathLike) -> None:
        """Write the filter with its critic as ONNX, which `load_filter` serves without torch.

        Args:
            folder: a new or empty directory.

        Example:
            ```python
            fitted.export("served")
            ```
        """
        with files.write_directory_atomically(folder) as staging_directory:
            self.save(staging_directory / _FILTER_FILE)
            if not self.critic.is_precomputed:
                require_extra("Exporting a critic", "onnx", "torch", "onnx", "onnxruntime", "onnxscript")
                from fiftyone_dualmem.models.onnx_export import export_critic

                export_critic(self.critic, staging_directory / _CRITIC_FILE)

    def save(self, path: files.PathLike) -> None:
        """Write the filter to one file, with embeddings, boxes and file names of the calibration images, but no pixels.

        Args:
            path: the file to write.

        Example:
            ```python
            fitted.save("filter.safetensors")
            ```
        """
        files.write_file(path, self.to_bytes())

    def to_bytes(self) -> bytes:
        return serialize_filter(self)

    @classmethod
    def from_bytes(cls, data: bytes, source: str) -> "Filter":
        """Parse the content of a filter file. `source` names the file in error messages."""
        return deserialize_filter(cls, data, source)

    def describe(self) -> dict[str, Any]:
        """Return the filter's settings, thresholds and guarantees as JSON-serializable values.

        Example:
            ```python
            print(fitted.describe()["calibration_images"])
            ```
        """
        return {
            "preset": self.preset,
            "critic": self.critic.to_dict(),
            **self.budget.to_dict(),
            "promise": self.promise,
            "thresholds": self.thresholds_by_size,
            "object_promise": self.object_promise,
            "least_chance": self.min_object_probability,
            "cut_loss": self.calibration.prefilter_loss if self.calibration.includes_prefilter_loss else None,
            "withheld_class_loss": self.withheld_loss,
            "calibration_images": len(self.examples.images),
            "calibration_scenes": count_scenes(self.calibration_scenes.key)[0],
            "known_classes": self.known_classes,
            **self.prefilter.to_dict(),
        }

    @property
    def summary(self) -> str:
        if self.preset == LABEL_FREE:
            return (
                "The filter was fitted without labels for novel objects, so it has no recall guarantee. To calibrate "
                "it for a budget, review a random sample with `build_audit`."
            )
        if (loss := self.withheld_loss) is None or self.calibration.is_budget_exhausted(self.budget):
            return self.promise
        return (
            f"{self.promise} A class that is absent from the calibration labels loses about {loss:.0%} of its boxes "
            "(leave-classes-out estimate)."
        )

    def rows(self) -> list[tuple[str, ...]]:
        thresholds = ", ".join(f"{name} {value:.3f}" for name, value in zip(SIZE_CLASSES, self.thresholds, strict=True))
        scene_count, unit = count_scenes(self.calibration_scenes.key)
        scene_suffix = f", in {format_count(scene_count, unit)}" if unit == "scene" else ""
        return [
            ("Preset", self.preset),
            ("Critic", f"{self.critic.name} ({self.critic.model})"),
            ("Calibration images", f"{len(self.examples.images):,}{scene_suffix}"),
            ("Thresholds", thresholds),
            ("Threshold samples", format_count(len(self.calibration.scores), "box")),
        ]


def load_filter(path: files.PathLike, *, threads: int | None = None) -> Filter:
    """Load a saved filter. It needs no database, and an exported directory needs no torch.

    The critic's model is loaded when the first box is scored.

    Args:
        path: a filter file, or a directory that `Filter.export` wrote.
        threads: the thread count of an exported critic. By default, one for each core.

    Example:
        ```python
        fitted = dm.load_filter("cleaned/filter.safetensors")
        ```
    """
    directory = files.to_absolute_path(path)
    if not directory.is_dir():
        if threads is not None:
            raise InvalidArgumentError(f"`threads` applies only to an exported directory; {path} is not a directory.")
        return Filter.from_bytes(files.read_bytes(path), str(path))
    fitted_filter = load_filter(directory / _FILTER_FILE)
    if fitted_filter.critic.is_precomputed:
        return fitted_filter
    return replace(
        fitted_filter, onnx_encoder=OnnxImageEncoder(directory / _CRITIC_FILE, fitted_filter.critic, threads)
    )


def to_filter(source: Filter | files.PathLike | None) -> Filter | None:
    """Return `source`, or the filter that it is the path of."""
    return source if source is None or isinstance(source, Filter) else load_filter(source)
