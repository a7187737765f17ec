"""Pretrain or train a UN-DETR, or fit an IPS head, into a directory that `open_detector` reads."""

import shutil
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy
import torch

from fiftyone_dualmem.core.arrays import BoolArray, to_object_array
from fiftyone_dualmem.core.boxes import Boxes, Images
from fiftyone_dualmem.core.classes import is_in_classes, normalize_class_name, parse_class_list, resolve_known_classes
from fiftyone_dualmem.core.errors import (
    ConflictError,
    InsufficientDataError,
    InvalidArgumentError,
    InvalidFileError,
    format_count,
    format_suggestion,
)
from fiftyone_dualmem.core.geometry import compute_area
from fiftyone_dualmem.core.hashing import hash_values, sample_by_hash
from fiftyone_dualmem.core.progress import ProgressCallback
from fiftyone_dualmem.core.tabular import TabularResult
from fiftyone_dualmem.core.undetr import PostprocessConfig
from fiftyone_dualmem.detection import backends, frozen_head, loading
from fiftyone_dualmem.detection.config import HEAD_FILE, DetectorConfig, read_detector_config
from fiftyone_dualmem.detection.detector import (
    PRETRAINED_POSTPROCESSING,
    Detector,
    get_default_top_k,
    make_default_config,
    resolve_model,
)
from fiftyone_dualmem.detection.undetr.priors import compute_object_priors
from fiftyone_dualmem.detection.undetr.training_loop import TrainingJob
from fiftyone_dualmem.detection.validation import METRIC_LABELS, Validation
from fiftyone_dualmem.detectors.recipe import TrainingConfig
from fiftyone_dualmem.io import files
from fiftyone_dualmem.io.images import compute_image_keys
from fiftyone_dualmem.models.encoders.loading import choose_device

_VALIDATION_FRACTION = 0.1
_MAX_VALIDATION_IMAGES = 500
_ARCHITECTURE_KEYS = ("backbone", "stages", "levels", "width", "heads", "points", "encoder_layers", "decoder_layers")


@dataclass(frozen=True, repr=False)
class TrainingResult(TabularResult):
    path: Path
    config: DetectorConfig

    @property
    def summary(self) -> str:
        if not self.config.classes:
            description = "The pretrained UN-DETR"
        elif self.config.frozen:
            description = f"An IPS head for {self.config.frozen}"
        else:
            description = "The trained UN-DETR"
        return f"{description} is in {self.path}."

    def rows(self) -> list[tuple[Any, ...]]:
        metrics = self.config.validation
        config = self.config
        rows = [("Validated on", format_count(metrics["images"], "held-out image"))] if metrics else []
        rows += [
            (label, f"{100 * metrics[name]:.1f}")
            for name, label in METRIC_LABELS.items()
            if metrics.get(name) is not None
        ]
        if config.classes and not config.frozen and not config.training["pretraining"]:
            rows.append(("Note", "It was not pretrained, as in row 8 of the paper's Table 3."))
        return rows


@dataclass(frozen=True)
class DetectorTrainer:
    output_directory: Path
    config: TrainingConfig
    on_progress: ProgressCallback
    devices: int | None = None

    def pretrain_network(self, images: Images) -> TrainingResult:
        config = DetectorConfig(
            (),
            PostprocessConfig(),
            training=self.config.to_dict(),
            job_id=hash_values(self.config.hash_key, compute_image_keys(images)),
        )
        if result := self._find_finished_result(config):
            return result
        return self._run_training(config, compute_object_priors(images, self.config, self.on_progress), None, None)

    def train_network(
        self, truth: Boxes, known: str | Sequence[str], categories: Mapping[str, str], start: files.PathLike | None
    ) -> TrainingResult:
        """Train a UN-DETR. `categories` maps class ids to names, and `start` is a pretrained network's directory."""
        classes = _resolve_class_names(known, [*categories.values(), *set(truth.label)])
        start = Path(start).expanduser() if start and self.config.pretraining else None
        training_config = replace(self.config, pretraining=bool(start))
        pretraining_id = self._read_pretraining_id(start) if start else None
        boxes, validation_mask, data_fingerprint = self._split_labels(truth, classes)
        postprocessing = PostprocessConfig(min_known=0.3, nms=training_config.nms)
        config = DetectorConfig(
            classes,
            postprocessing,
            categories,
            training=training_config.to_dict(),
            job_id=hash_values(data_fingerprint, training_config.hash_key, pretraining_id),
        )
        return self._find_finished_result(config) or self._run_training(
            config, boxes, start, truth.select_images(validation_mask)
        )

    def fit_head(self, truth: Boxes, known: str | Sequence[str] | None, model: files.PathLike) -> TrainingResult:
        base = make_default_config(resolve_model(model))
        if read_detector_config(Path(base.frozen or "")) or not base.classes:
            raise InvalidArgumentError(f"{model} already produces an unknown stream.", hint="Pass it to `detect`.")
        classes = base.classes
        if known is not None:
            for name in parse_class_list(known):
                if not is_in_classes(to_object_array([name]), base.classes):
                    raise InvalidArgumentError(
                        f"{model} has no class {name!r}.", hint=format_suggestion(name, base.classes)
                    )
            classes = _resolve_class_names(known, base.classes)
        with loading.wrap_model_loading(str(model)):
            backend = backends.load_detr(resolve_model(model), base.revision, classes, None)
        boxes, validation_mask, data_fingerprint = self._split_labels(truth, classes)
        config = replace(base, classes=classes, postprocessing=PRETRAINED_POSTPROCESSING)
        detector = Detector(resolve_model(model), config, None)
        settings = (self.config.matchings, self.config.giou_weight)
        config = replace(config, job_id=hash_values(data_fingerprint, detector.model_fingerprint, settings))
        if result := self._find_finished_result(config):
            return result
        head = frozen_head.fit_head(
            *frozen_head.collect_supervised_queries(backend, detector.fingerprint, boxes, self.config, self.on_progress)
        )
        files.write_file(self.output_directory / HEAD_FILE, safetensors.numpy.save(head))
        return self._finalize_detector(config, truth.select_images(validation_mask))

    def _read_pretraining_id(self, start: Path) -> int:
        config = read_detector_config(start)
        if config is None or config.frozen:
            raise InvalidFileError(
                f"{start} contains no pretrained UN-DETR.", hint="Create one with `dualmem undetr pretrain`."
            )
        expected = self.config.to_dict()
        if mismatched := [
            name for name in _ARCHITECTURE_KEYS if not np.array_equal(config.training[name], expected[name])
        ]:
            raise InvalidArgumentError(
                f"{start} was pretrained with another {mismatched[0]}.", hint="Use the same `config` for both stages."
            )
        return config.job_id

    def _split_labels(self, truth: Boxes, classes: Sequence[str]) -> tuple[Boxes, BoolArray, int]:
        """Return the training boxes, the validation image mask and a fingerprint. Other classes affect none of them."""
        class_indices = {normalize_class_name(name): n for n, name in enumerate(classes)}
        has_pixels = compute_area(truth.xyxy.clip(0, truth.scale)) > 0
        boxes = truth[is_in_classes(truth.label, classes) & ~truth.get_flag("iscrowd") & has_pixels]
        if not len(boxes):
            raise InsufficientDataError("No image has a labeled object of a known class, so there is no training data.")
        label_indices = np.array([class_indices[normalize_class_name(label)] for label in boxes.label])
        # Rounding gives the same coordinates from a file and from a dataset.
        boxes = replace(boxes, xyxy=boxes.xyxy.round(3), attrs={"class": label_indices})
        validation_mask = boxes.count_per_image() > 0
        keys = compute_image_keys(truth.images)
        validation_mask[validation_mask] = sample_by_hash(
            keys[validation_mask],
            min(_VALIDATION_FRACTION, _MAX_VALIDATION_IMAGES / validation_mask.sum()),
            0,
            "validation",
        )
        return (
            boxes[~validation_mask[boxes.image_index]],
            validation_mask,
            hash_values(classes, keys[boxes.image_index], boxes.xyxy, boxes.attrs["class"]),
        )

    def _find_finished_result(self, config: DetectorConfig) -> TrainingResult | None:
        files.make_directory(self.output_directory)
        stored = read_detector_config(self.output_directory)
        if stored and stored.revision not in (None, config.revision):
            raise ConflictError(
                f"{self.output_directory} contains a head for other weights of {stored.frozen}.",
                hint="Choose another directory for `out`.",
            )
        if stored and stored.job_id == config.job_id:
            return TrainingResult(self.output_directory, stored)
        if stored or (
            (self.output_directory / "config.json").exists() and not self._get_checkpoint_directory(config).exists()
        ):
            raise ConflictError(
                f"{self.output_directory} contains a model trained with other data or settings.",
                hint="Choose another directory for `out`.",
            )
        return None

    def _get_checkpoint_directory(self, config: DetectorConfig) -> Path:
        return self.output_directory / f"checkpoints-{config.job_id:016x}"

    def _run_training(
        self, config: DetectorConfig, boxes: Boxes, start: Path | None, validation_truth: Boxes | None
    ) -> TrainingResult:
        devices = self.devices or (torch.cuda.device_count() if choose_device()[0] == "cuda" else 1)
        training_job = TrainingJob(
            boxes, len(config.classes) or 1, self.config, start, self._get_checkpoint_directory(config), devices
        )
        with files.translate_write_errors(self.output_directory):
            training_job.run_training(self.output_directory, self.on_progress)
        result = self._finalize_detector(config, validation_truth)
        shutil.rmtree(training_job.checkpoints, ignore_errors=True)
        return result

    def _finalize_detector(self, config: DetectorConfig, validation_truth: Boxes | None) -> TrainingResult:
        if validation_truth is not None and len(validation_truth.images):
            config = self._validate_detector(config, validation_truth)
        config.save_config(self.output_directory)
        return TrainingResult(self.output_directory, config)

    def _validate_detector(self, config: DetectorConfig, truth: Boxes) -> DetectorConfig:
        """Return the config with validation metrics and, for a complete UN-DETR, thresholds tuned on those images."""
        detector = Detector(str(self.output_directory.absolute()), config, get_default_top_k(config))
        validation = Validation.from_detector(detector, truth, self.on_progress)
        if not validation.queries:
            return config
        if not config.frozen:
            min_known = validation.find_min_known(detector)
            config = replace(config, postprocessing=replace(config.postprocessing, min_known=min_known))
            min_ips = validation.find_min_ips(replace(detector, config=config))
            config = replace(config, postprocessing=replace(config.postprocessing, min_ips=min_ips))
        metrics = validation.compute_metrics(replace(detector, config=config))
        return replace(config, validation={"images": len(validation.queries), **metrics})


def _resolve_class_names(known: str | Sequence[str], present: Sequence[str]) -> tuple[str, ...]:
    """Return the known classes in their order, spelled as in `present`."""
    resolve_known_classes(known, present)
    spelling = {normalize_class_name(name): name for name in sorted(present, reverse=True)}
    return tuple(dict.fromkeys(spelling.get(normalize_class_name(name), name) for name in parse_class_list(known)))
