"""The values of a review decision, and what each means for training and export."""

from enum import Enum
from typing import Literal

import numpy as np

from fiftyone_dualmem.core.arrays import BoolArray, StringArray

VerdictPredicate = Literal["is_on_object", "is_exportable", "is_novel", "trains_ranker"]


class Verdict(str, Enum):
    """A stored verdict. A member states every predicate, so a new one cannot become a negative example by default.

    Attributes:
        is_on_object: the box is on a real object, whether or not it fits.
        is_exportable: the box fits its object, and can become a label.
        is_novel: the box is a correct detection of a novel object.
        trains_ranker: the box is a training example: positive if `is_novel`, else negative.
    """

    is_on_object: bool
    is_exportable: bool
    is_novel: bool
    trains_ranker: bool

    def __new__(cls, value: str, *predicates: bool) -> "Verdict":
        member = str.__new__(cls, value)
        member._value_ = value
        member.is_on_object, member.is_exportable, member.is_novel, member.trains_ranker = predicates
        return member

    def __str__(self) -> str:
        return self._value_

    # value, is_on_object, is_exportable, is_novel, trains_ranker
    NOVEL = "novel", True, True, True, True
    KNOWN = "known", True, True, False, True
    BACKGROUND = "background", False, False, False, True
    BAD_BOX = "bad box", True, False, False, False


def list_verdicts(predicate: VerdictPredicate) -> list[str]:
    """Return the stored values of the verdicts for which `predicate` holds."""
    return [verdict.value for verdict in Verdict if getattr(verdict, predicate)]


def get_verdict_mask(verdicts: StringArray, predicate: VerdictPredicate) -> BoolArray:
    """Return which stored verdicts satisfy `predicate`. None, for an unreviewed box, satisfies none. (n,) -> (n,)."""
    return np.isin(verdicts, np.array(list_verdicts(predicate), dtype=object))
