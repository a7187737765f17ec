"""Option groups of the filter's functions. Operator forms and CLI commands take their defaults from them."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from enum import Enum
from typing import TYPE_CHECKING, TypeAlias, Union

from fiftyone_dualmem.core.errors import (
    InvalidArgumentError,
)
from fiftyone_dualmem.io.files import PathLike

if TYPE_CHECKING:  # the CLI imports this module, and must start without FiftyOne
    from fiftyone_dualmem.storage.selection import SampleCollection

ImageSelection: TypeAlias = Union["SampleCollection", Iterable[PathLike]]
"""A set of images: a view, or a list of paths, file names or stems."""


class Unset(Enum):
    KEEP = "the run's"

    def __repr__(self) -> str:
        return "<the run's>"


UNSET = Unset.KEEP
"""The default value of a parameter that leaves the run's setting unchanged."""


@dataclass(frozen=True)
class RunSettingsUpdate:
    """Changes to a run's labels, known classes and pre-filter. An omitted setting is unchanged."""

    gt_field: str | Unset | None = UNSET
    known_classes: str | Sequence[str] | Unset = UNSET
    unknown_label: str | Unset | None = UNSET
    known_only: ImageSelection | None = None
    empty: ImageSelection | None = None
    top_k: int | Unset | None = UNSET
    min_confidence: float | Unset | None = UNSET
    scene_field: str | Unset | None = UNSET


@dataclass(frozen=True)
class FitOptions:
    alpha: float = 0.1
    confidence: float = 0.9
    preset: str = "default"
    critic: str | None = None
    embeddings: PathLike | None = None
    seed: int = 0
    hold_out: float = 0.0
    calibration: ImageSelection | None = None  # replaces the random split of `hold_out`

    def __post_init__(self) -> None:
        if not 0 <= self.hold_out < 1:
            raise InvalidArgumentError(f"`hold_out` must be at least 0 and below 1; got {self.hold_out}.")
        if self.seed < 0:
            raise InvalidArgumentError(f"`seed` must be at least 0; got {self.seed}.")
