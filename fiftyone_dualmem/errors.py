"""The exceptions that the public functions raise."""

from fiftyone_dualmem.core.errors import (
    ConflictError,
    DualMemError,
    InsufficientDataError,
    InvalidArgumentError,
    InvalidFileError,
    MissingPrerequisiteError,
    ResourceError,
    StaleResultError,
    UnsupportedVersionError,
)

__all__ = [
    "ConflictError",
    "DualMemError",
    "InsufficientDataError",
    "InvalidArgumentError",
    "InvalidFileError",
    "MissingPrerequisiteError",
    "ResourceError",
    "StaleResultError",
    "UnsupportedVersionError",
]
