"""detector.json, which describes a detector directory and its post-processing. It is written after the weights."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from fiftyone_dualmem.core.errors import InvalidFileError, UnsupportedVersionError
from fiftyone_dualmem.core.undetr import PostprocessConfig
from fiftyone_dualmem.io import files

CONFIG_FILE = "detector.json"
HEAD_FILE = "head.safetensors"
FORMAT_VERSION = 1


@dataclass(frozen=True)
class DetectorConfig:
    classes: tuple[str, ...]
    postprocessing: PostprocessConfig
    categories: Mapping[str, str] = field(default_factory=dict)  # class id -> name, from the annotations
    frozen: str | None = None  # the base model of an IPS head; None for a complete UN-DETR
    revision: str | None = None  # the base model's hub commit, or the hash of its local weights
    training: Mapping[str, Any] = field(default_factory=dict)
    job_id: int = 0  # fingerprint of the training data and settings
    validation: Mapping[str, Any] = field(default_factory=dict)

    def save_config(self, directory: Path) -> None:
        stored = {
            "format_version": FORMAT_VERSION,
            "classes": self.classes,
            "rule": self.postprocessing.to_dict(),
            "categories": dict(self.categories),
            "frozen": self.frozen,
            "revision": self.revision,
            "recipe": dict(self.training),
            "job": self.job_id,
            "validation": dict(self.validation),
        }
        files.write_file(directory / CONFIG_FILE, json.dumps(stored, indent=1))


def read_detector_config(directory: Path) -> DetectorConfig | None:
    path = directory / CONFIG_FILE
    if not path.is_file():
        return None
    stored = files.read_json(path)
    try:
        if stored["format_version"] <= FORMAT_VERSION:
            return DetectorConfig(
                classes=tuple(stored["classes"]),
                postprocessing=PostprocessConfig.from_dict(stored["rule"]),
                categories=stored["categories"],
                frozen=stored["frozen"],
                revision=stored["revision"],
                training=stored["recipe"],
                job_id=stored["job"],
                validation=stored["validation"],
            )
    except (AttributeError, KeyError, TypeError) as error:
        raise InvalidFileError(
            f"{path} is damaged ({error!r}).", hint="Copy the directory again, or train again."
        ) from None
    raise UnsupportedVersionError(f"{path} was written by a newer release.", hint="Upgrade fiftyone-dualmem.")
