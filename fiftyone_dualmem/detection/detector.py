"""Map images to known and unknown boxes, each with its instance presence score (IPS) and query embedding."""

import re
import threading
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import safetensors.numpy
from numpy.typing import ArrayLike

from fiftyone_dualmem.core.arrays import Array, FloatArray
from fiftyone_dualmem.core.box_formats import to_corners
from fiftyone_dualmem.core.errors import InvalidArgumentError, InvalidFileError, MissingPrerequisiteError
from fiftyone_dualmem.core.geometry import compute_area, compute_iou
from fiftyone_dualmem.core.hashing import hash_values
from fiftyone_dualmem.core.matching import MATCH_IOU
from fiftyone_dualmem.core.undetr import PostprocessConfig
from fiftyone_dualmem.detection import require_transformers
from fiftyone_dualmem.detection.config import CONFIG_FILE, HEAD_FILE, DetectorConfig, read_detector_config
from fiftyone_dualmem.detection.revisions import require_same_weights, resolve_revision
from fiftyone_dualmem.io.files import PathLike
from fiftyone_dualmem.io.images import IMAGE_READ_ERRORS
from fiftyone_dualmem.io.pixels import load_image

if TYPE_CHECKING:
    from torch import Tensor

    from fiftyone_dualmem.detection.backends import DetectorBackend, Queries

OWL_MODEL = "google/owlvit-base-patch32"
PRETRAINED_POSTPROCESSING = PostprocessConfig(min_ips=0.0, max_overlap=0.5, min_known=0.5, nms="unknown")
"""For networks that were not trained with an IPS. Their scores have no natural threshold, so `top_k` applies."""
TOP_K = 16
_CACHE_VERSION = 2

DetectionColumns = dict[str, Array]
"""One image's `xyxy`, `class` (-1 for unknown), `confidence`, `objectness` and `query`."""


class _BackendCache:
    """Thread-safe cache of the last loaded backend. Unlike `lru_cache`, it evicts before loading, to free the GPU."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._backends: dict[int, DetectorBackend] = {}

    def get_backend(self, fingerprint: int, load: Callable[[], "DetectorBackend"]) -> "DetectorBackend":
        with self._lock:
            if fingerprint not in self._backends:
                self._backends.clear()
                self._backends[fingerprint] = load()
            return self._backends[fingerprint]


_BACKEND_CACHE = _BackendCache()


@dataclass(frozen=True)
class Detector:
    """Created by `open_detector`. It holds no weights, so it can be pickled to a worker, which loads them."""

    model: str  # a directory, or a name on the hub
    config: DetectorConfig
    top_k: int | None

    @property
    def fingerprint(self) -> int:
        """A hash of everything that determines the detections."""
        processor_files = Path(self.config.frozen or self.model).glob("*processor_config.json")
        return hash_values(
            _CACHE_VERSION, self.model_fingerprint, self.config.revision, sorted(map(Path.read_bytes, processor_files))
        )

    @property
    def model_fingerprint(self) -> int:
        """Hash of the model and its settings. It must stay stable, because an IPS head's `job_id` includes it.

        The revision of the weights is not hashed: the config stores it.
        """
        config = self.config
        directories = {directory for directory in (self.model, config.frozen) if directory}
        paths = [path for directory in directories for path in Path(directory).glob("*.safetensors")]
        weights = sorted((path.stat().st_size, path.stat().st_mtime_ns) for path in paths)
        return hash_values(
            config.classes, config.postprocessing.hash_key, config.frozen, None, config.job_id, self.top_k, weights
        )

    @property
    def backend(self) -> "DetectorBackend":
        return _BACKEND_CACHE.get_backend(replace(self, top_k=None).fingerprint, self._load_backend)

    def _load_backend(self) -> "DetectorBackend":
        from fiftyone_dualmem.detection import backends, loading

        config = self.config
        directory = Path(self.model)
        with loading.wrap_model_loading(self.model):
            if config.frozen is None:
                return backends.load_undetr(
                    directory, config.classes, config.training["short_sides"][-1], config.training["long_side"]
                )
            if not config.classes:
                return backends.load_owl(self.model, config.revision)
            head = None if config.frozen == self.model else safetensors.numpy.load_file(directory / HEAD_FILE)
            return backends.load_detr(config.frozen, config.revision, config.classes, head)

    def select_detections(
        self, queries: "Queries", size: ArrayLike, known: FloatArray | None = None
    ) -> DetectionColumns:
        """Post-process one image's queries. With `known` boxes, drop matching queries and label the rest unknown."""
        xyxy = to_corners(queries.boxes.astype(float), "cxcywh").clip(0, 1) * np.tile(size, 2)
        candidate_mask = compute_area(xyxy) >= 1
        probability = queries.probability
        if known is not None:
            candidate_mask &= (compute_iou(xyxy[:, None], known) < MATCH_IOU).all(axis=1)
            probability = probability[:, :0]
        postprocessing = (
            self.config.postprocessing if self.top_k is None else replace(self.config.postprocessing, min_ips=0.0)
        )
        kept, label, score = postprocessing.select_queries(
            probability[candidate_mask], xyxy[candidate_mask], queries.ips[candidate_mask]
        )
        max_count = (label >= 0).sum() + (self.top_k or len(kept))
        order = np.lexsort((-score, label < 0))[:max_count]
        rows = np.flatnonzero(candidate_mask)[kept[order]]
        return {
            "xyxy": xyxy[rows].round(2),
            "class": label[order],
            "confidence": score[order].astype(float).round(6),
            "objectness": queries.ips[rows].astype(float).round(6),
            "query": queries.embeddings[rows].astype(np.float16),
        }


def predict_queries(
    backend: "DetectorBackend", images: Iterable[Any], batch_size: int | None = None, num_workers: int | None = None
) -> Iterator[tuple[int, "Queries"]]:
    """Yield the index of each readable image with its queries, in any order."""
    from fiftyone_dualmem.models.encoders.loading import choose_device
    from fiftyone_dualmem.models.prefetch import prefetch_inputs, run_batched

    def preprocess_image(index: int, image: Any) -> "tuple[int, Tensor] | None":
        try:
            pixels = load_image(image)
        except IMAGE_READ_ERRORS:
            return None
        return index, backend.preprocess(pixels)

    device = choose_device()[0]
    prepared = filter(None, prefetch_inputs(preprocess_image, enumerate(images), device, num_workers))
    return run_batched(backend.forward, prepared, batch_size or (1 if device == "cpu" else 16))


def open_detector(model: PathLike, top_k: int | None = None) -> Detector:
    """Open a trained detector's directory, or OWL-ViT or a DETR-family model by hub name or directory."""
    require_transformers()
    if top_k is not None and top_k < 1:
        raise InvalidArgumentError(f"`top_k` must be at least 1; got {top_k}.")
    name = resolve_model(model)
    if (config := read_detector_config(Path(name))) is None:
        if any(Path(name).glob("checkpoints-*")):
            raise MissingPrerequisiteError(f"The training in {model} has not finished.", hint="Run it again to resume.")
        config = make_default_config(name)
    else:
        require_same_weights(config, name)
    return Detector(name, config, top_k or get_default_top_k(config))


def get_default_top_k(config: DetectorConfig) -> int | None:
    """Return None for a trained UN-DETR, which has an IPS threshold, and `TOP_K` for any other model."""
    return None if config.classes and config.postprocessing.min_ips else TOP_K


def resolve_model(model: PathLike) -> str:
    """Return a directory's absolute path, or a hub name unchanged."""
    path = Path(model).expanduser()
    if path.name in (CONFIG_FILE, HEAD_FILE, "model.safetensors") and path.is_file():
        path = path.parent
    if not path.is_dir() and not re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", str(model)):
        raise InvalidArgumentError(
            f"The model {model} is neither a directory nor a name on the hub, such as {OWL_MODEL}."
        )
    return str(path.absolute()) if path.is_dir() else str(model)


def make_default_config(name: str) -> DetectorConfig:
    """Return the config of a third-party model without a trained IPS head."""
    from transformers import MODEL_FOR_OBJECT_DETECTION_MAPPING, AutoConfig

    from fiftyone_dualmem.detection.loading import wrap_model_loading

    if Path(name).is_dir() and not Path(name, "config.json").exists():
        raise InvalidFileError(
            f"{name} contains no model.",
            hint="Pass the output directory of `dualmem undetr train`, or a saved detector.",
        )
    with wrap_model_loading(name):
        revision = resolve_revision(name)
        config = AutoConfig.from_pretrained(name, revision=revision)
    if type(config) not in MODEL_FOR_OBJECT_DETECTION_MAPPING and config.model_type != "owlvit":
        raise InvalidArgumentError(
            f"{name} is a {config.model_type} model, and neither a DETR-family detector nor OWL-ViT."
        )
    names = {}
    if config.model_type != "owlvit":
        names = {str(n): label for n, label in config.id2label.items() if label != "N/A"}
    return DetectorConfig(tuple(names.values()), PRETRAINED_POSTPROCESSING, names, name, revision)
