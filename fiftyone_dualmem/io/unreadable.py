"""Diagnosis of unreadable images."""

import re
from collections.abc import Sequence
from pathlib import Path

from fiftyone_dualmem.core.errors import format_names
from fiftyone_dualmem.io.images import IMAGE_READ_ERRORS
from fiftyone_dualmem.io.pixels import load_image

# FiftyOne treats a URL as a relative path, and stores s3://bucket/a.jpg as WORKING_DIRECTORY/s3:/bucket/a.jpg.
_REMOTE = re.compile(r"(?:^|[/\\])(s3|gs|gcs|az|abfss?|wasbs?|https?):[/\\]")


def find_cause(path: str) -> str | None:
    """Return why an image cannot be read, or None if it can."""
    if (remote := _REMOTE.search(path)) and not Path(path).exists():
        return (
            f"it is in cloud storage or on the web ({remote[1]}://), and only local files are read. Mount or download "
            "the images, and update each sample's filepath"
        )
    try:
        load_image(path)
    except FileNotFoundError as error:
        return f"{error.strerror}. If it was moved, import its new directory to relink the sample"
    except IMAGE_READ_ERRORS as error:
        return str(getattr(error, "strerror", None) or error).rstrip(".")
    return None


def describe_images(paths: Sequence[str]) -> str:
    """Return the first paths, and the reason why the first image is unreadable."""
    names = format_names(paths, 2)
    if len(paths) and (cause := find_cause(paths[0])):
        return f"{names}: {cause}"
    return names
