"""Class names that may mean the same class, such as "racket" and "tennis racket"."""

from collections.abc import Iterable, Sequence
from difflib import SequenceMatcher

from fiftyone_dualmem.core.classes import normalize_class_name
from fiftyone_dualmem.core.errors import InvalidArgumentError

_MIN_SIMILARITY_RATIO = 0.88


def _split_name(name: str) -> list[str]:
    return [word.removesuffix("s") for word in normalize_class_name(name).replace("-", " ").split()]


def is_similar_name(first: str, second: str) -> bool:
    """Return whether one name is a suffix of the other, or they differ by a plural, a hyphen or a typo."""
    shorter, longer = sorted((_split_name(first), _split_name(second)), key=len)
    if not shorter or normalize_class_name(first) == normalize_class_name(second):
        return False
    if longer[-len(shorter) :] == shorter:
        return True
    letters = ["".join(filter(str.isalpha, "".join(tokens))) for tokens in (shorter, longer)]
    digits = {"".join(filter(str.isdigit, name)) for name in (first, second)}
    return len(digits) == 1 and SequenceMatcher(None, letters[0], letters[1]).ratio() >= _MIN_SIMILARITY_RATIO


def find_similar_names(name: str, names: Iterable[str]) -> list[str]:
    """Return the `names` that are similar to `name`, or none if `name` is one of them."""
    names = list(names)
    if normalize_class_name(name) in map(normalize_class_name, names):
        return []
    return [candidate for candidate in names if is_similar_name(name, candidate)]


def parse_renames(text: str) -> dict[str, str]:
    """Parse "racket=tennis racket,sofa=couch" into a mapping from old names to new names."""
    pairs = [pair.split("=") for pair in text.split(",") if pair.strip()]
    if invalid_pairs := [pair for pair in pairs if len(pair) != 2]:
        raise InvalidArgumentError(
            f"`rename` must be comma-separated old=new pairs; got {'='.join(invalid_pairs[0])!r}."
        )
    return {old.strip(): new.strip() for old, new in pairs}


def merge_vocabularies(primary_names: Sequence[str], other_names: Iterable[str]) -> list[str]:
    """Return `primary_names`, then the `other_names` that neither end in one of them nor are a suffix of one."""
    primary_tokens = {tuple(_split_name(name)) for name in primary_names}
    suffixes = {tokens[start:] for tokens in primary_tokens for start in range(len(tokens))}

    def is_distinct(name: str) -> bool:
        tokens = tuple(_split_name(name))
        return tokens not in suffixes and primary_tokens.isdisjoint(tokens[start:] for start in range(len(tokens)))

    return [*primary_names, *filter(is_distinct, other_names)]
