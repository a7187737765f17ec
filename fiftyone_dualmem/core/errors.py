"""The exceptions that users see, and the formatting that their messages share."""

from collections.abc import Iterable
from difflib import get_close_matches
from importlib.util import find_spec

from fiftyone_dualmem.core.hints import Hint


class DualMemError(ValueError):
    """Base class of the errors that a user can fix. `str(error)` is the cause, followed by the hint.

    Args:
        cause: what is wrong, with its location, parameter and value.
        hint: how to fix it. The attribute `hint` holds the text, and the functions and parameters that it names.

    Example:
        ```python
        try:
            dm.load_filter("missing.safetensors")
        except dm.DualMemError as error:
            print(error)
        ```
    """

    def __init__(self, cause: str, hint: str = "") -> None:
        super().__init__(cause, hint)  # both, so that a worker process can pickle the error
        self.cause = cause
        self.hint = Hint(hint.strip())

    def __str__(self) -> str:
        return f"{self.cause} {self.hint.text}" if self.hint.text else self.cause


class InvalidArgumentError(DualMemError):
    """An argument has an invalid value, or names a field, run, class or box that does not exist."""


class InvalidFileError(DualMemError):
    """An input file is missing, malformed or ambiguous."""


class InsufficientDataError(DualMemError):
    """There are too few images, labels or review decisions for the requested result."""


class MissingPrerequisiteError(DualMemError):
    """An earlier step has not run, or an optional dependency is not installed."""


class StaleResultError(DualMemError):
    """A stored result no longer matches its inputs."""


class ConflictError(DualMemError):
    """The operation would overwrite a field, an attribute, a file or a lock that it does not own."""


class UnsupportedVersionError(DualMemError):
    """A newer release wrote the stored data."""


class ResourceError(DualMemError):
    """The disk, the database, a model hub, a labeling server or a cluster failed."""


def require_extra(feature: str, extra: str, *modules: str) -> None:
    """Raise if one of `modules`, which the optional dependency group `extra` installs, is missing."""
    if missing := [name for name in modules if not find_spec(name)]:
        raise MissingPrerequisiteError(
            f"{feature} needs {' and '.join(missing)}.", hint=f'In a clone, run: pip install ".[{extra}]"'
        )


def format_suggestion(word: str, choices: Iterable[str]) -> str:
    """Return a sentence, with a leading space, that names the closest match to `word`; "" if `choices` is empty."""
    nearest = get_close_matches(word, list(choices), n=1, cutoff=0)
    return f" The nearest is {nearest[0]!r}." if nearest else ""


def format_names(names: Iterable[object], max_count: int = 5) -> str:
    """Return the first `max_count` names, and the number of the remaining ones."""
    texts = [str(name) for name in names]
    shown = ", ".join(texts[:max_count])
    if len(texts) > max_count:
        return f"{shown} and {len(texts) - max_count:,} more"
    return shown


def format_fraction(part: int, total: int, digits: int = 0) -> str:
    """`25% (300 of 1,200)`."""
    return f"{part / total:.{digits}%} ({part:,} of {total:,})"


def format_count(number: int, noun: str) -> str:
    """`1 box`, `1,200 boxes`."""
    if number == 1:
        return f"{number:,} {noun}"
    ending = "es" if noun.endswith(("x", "s")) else "s"
    return f"{number:,} {noun}{ending}"


def format_percent(fraction: float) -> str:
    return f"{100 * fraction:.4g}%"
