"""Detects misspelled labels, which would otherwise become new classes."""

from collections import Counter
from collections.abc import Collection, Iterable
from difflib import get_close_matches
from itertools import takewhile

from fiftyone_dualmem.core.classes import normalize_class_name

_KEYWORD_SIMILARITY = 0.8  # matches "knwon" and "bakcgruond", but not "crown" or "shovel"
_MAX_KEYWORD_LENGTH_DIFFERENCE = 2
_MIN_WORD_LENGTH = 5  # shorter words often differ by one letter on purpose: "bolt" and "belt"


def find_typos(
    labels: Iterable[str], keywords: Collection[str], classes: Iterable[str], dictionary: Iterable[str]
) -> dict[str, str]:
    """Return each misspelled label with its likely correction.

    A label is misspelled if it is similar to one of the `keywords`, or one edit from one of the `classes` or from a
    more frequent label. Labels that are themselves in `keywords`, `classes` or `dictionary` are correct.
    """
    label_counts = Counter(labels)
    spellings = {normalize_class_name(name): name for name in classes}
    valid_names = {*keywords, *spellings, *map(normalize_class_name, dictionary)}
    typos = {}
    # Valid and frequent labels come first, so that they are the corrections of the others.
    for label in sorted(
        label_counts, key=lambda label: (normalize_class_name(label) not in valid_names, -label_counts[label])
    ):
        name = normalize_class_name(label)
        correction = None
        if name not in valid_names:
            corrections = (spelling for other, spelling in spellings.items() if _is_misspelling(name, other))
            correction = _find_similar_keyword(name, keywords) or next(corrections, None)
        if correction:
            typos[label] = correction
        else:
            spellings.setdefault(name, label)
    return typos


def _find_similar_keyword(name: str, keywords: Iterable[str]) -> str | None:
    candidates = [keyword for keyword in keywords if abs(len(keyword) - len(name)) <= _MAX_KEYWORD_LENGTH_DIFFERENCE]
    return next(iter(get_close_matches(name, candidates, n=1, cutoff=_KEYWORD_SIMILARITY)), None)


def _is_misspelling(name: str, other: str) -> bool:
    """Return whether a transposition, or one insertion, deletion or substitution in a long word, gives `other`.

    Digits and letters of scripts without case, such as Chinese, distinguish classes and are never typos.
    """
    prefix = _find_common_prefix(name, other)
    name_rest = name.removeprefix(prefix)
    other_rest = other.removeprefix(prefix)
    suffix = _find_common_prefix(name_rest[::-1], other_rest[::-1])[::-1]
    removed = name_rest.removesuffix(suffix)
    inserted = other_rest.removesuffix(suffix)
    edit_length = max(len(removed), len(inserted))
    word_length = len(prefix.rpartition(" ")[2]) + edit_length + len(suffix.partition(" ")[0])
    is_transposition = edit_length == 2 and removed == inserted[::-1] and word_length > edit_length
    is_single_letter_edit = edit_length == 1 and word_length >= _MIN_WORD_LENGTH
    is_text_edit = all(character.islower() or character in " -." for character in removed + inserted)
    return is_text_edit and (is_transposition or is_single_letter_edit)


def _find_common_prefix(first: str, second: str) -> str:
    equal_pairs = takewhile(lambda pair: pair[0] == pair[1], zip(first, second, strict=False))
    return first[: len(list(equal_pairs))]
