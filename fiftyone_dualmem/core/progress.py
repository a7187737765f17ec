"""Types for reporting progress."""

from collections.abc import Callable
from typing import Any, Protocol

Progress = bool | Callable[[Any], None] | None
"""As in FiftyOne: True, False, None for its default, or a callback that receives the progress bar."""


class ProgressCallback(Protocol):
    def __call__(self, stage: str, completed: int, total: int, unit: str = "images") -> None:
        """Report that `completed` of `total` units of `stage` are complete."""
