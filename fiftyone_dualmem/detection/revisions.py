"""Identify the weights of a third-party detector. An IPS head is valid only for the weights that it was fitted on."""

import hashlib
from pathlib import Path

from fiftyone_dualmem.core.errors import StaleResultError
from fiftyone_dualmem.detection.config import DetectorConfig

_WEIGHT_SUFFIXES = (".safetensors", ".bin")


def resolve_revision(model: str) -> str:
    """Return the commit of a hub model, which pins it, or the hash of a local directory's weights."""
    if Path(model).is_dir():
        return _hash_weights(Path(model))
    from transformers.utils import cached_file

    return Path(cached_file(model, "config.json")).parent.name  # the hub cache has a directory for each commit


def require_same_weights(config: DetectorConfig, head_directory: str) -> None:
    """Raise if a local base model's weights have changed. Heads from release 0.1.0 have no revision, and pass."""
    if (
        config.frozen
        and config.revision
        and Path(config.frozen).is_dir()
        and resolve_revision(config.frozen) != config.revision
    ):
        raise StaleResultError(
            f"The weights in {config.frozen} have changed since the head in {head_directory} was fitted on them.",
            hint="Restore them, or train a new head into another directory.",
        )


def _hash_weights(directory: Path) -> str:
    hasher = hashlib.sha256()
    for path in sorted(
        path for path in directory.iterdir() if path.suffix in _WEIGHT_SUFFIXES and "model" in path.stem
    ):
        with path.open("rb") as file:
            while block := file.read(2**20):
                hasher.update(block)
    return f"sha256-{hasher.hexdigest()}"
