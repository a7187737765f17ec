"""The rules that turn a reviewer's input, or a label edited in the App, into a review decision."""

from typing import NamedTuple

from fiftyone_dualmem.core.classes import normalize_class_name
from fiftyone_dualmem.core.errors import InvalidArgumentError
from fiftyone_dualmem.core.verdicts import Verdict
from fiftyone_dualmem.storage.runs import Run


class Decision(NamedTuple):
    verdict: Verdict
    class_name: str | None


def resolve_decision(run: Run, verdict: str, class_name: str | None) -> Decision:
    """Return the decision to store. `class_name` takes precedence over `verdict`.

    The class "background" rejects the box, unless it is a known class. A box of a known class is never novel.
    """
    if verdict not in list(Verdict):
        raise InvalidArgumentError(f"`verdict` must be one of {', '.join(Verdict)}; got {verdict!r}.")
    class_name = str(class_name or "").strip().removesuffix("?").strip()
    if run.prefilter.is_unknown(class_name):
        class_name = ""
    normalized_name = normalize_class_name(class_name)
    is_known_class = normalized_name in run.known_classes
    if verdict == Verdict.BACKGROUND or (normalized_name == Verdict.BACKGROUND and not is_known_class):
        return Decision(Verdict.BACKGROUND, None)
    if verdict == Verdict.NOVEL and is_known_class:
        return Decision(Verdict.KNOWN, class_name)
    return Decision(Verdict(verdict), class_name or None)


def infer_label_decision(run: Run, label: str | None) -> Decision | None:
    """Return the decision that a candidate's edited `label` implies, or None if it is empty or the unknown label."""
    if not label or run.prefilter.is_unknown(label):
        return None
    return resolve_decision(run, Verdict.NOVEL, label)
