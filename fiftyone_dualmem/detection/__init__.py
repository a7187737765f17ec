"""Detectors that produce an unknown stream, UN-DETR training, and the recorder for third-party detectors."""

from fiftyone_dualmem.core.errors import require_extra


def require_transformers() -> None:
    require_extra("Running or training a detector", "detect", "transformers", "accelerate")
