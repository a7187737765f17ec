"""References to public functions and parameters in messages, which each interface formats in its own syntax.

A message writes them as code spans in Python's form: `build_queue`, `first_id` or `frame='listed'`.
An import has two sets of options. "ground-truth `box_format`" refers to the annotations', and is named `gt_box_format`.
"""

import ast
import re
from collections.abc import Callable
from dataclasses import dataclass

_GROUND_TRUTH_PREFIX = "ground-truth "
_REFERENCE_PATTERN = re.compile(rf"(?P<prefix>{_GROUND_TRUTH_PREFIX})?`(?P<name>[a-z]\w*)(?:=(?P<value>[^`]+))?`")


@dataclass(frozen=True)
class Reference:
    """A public function, or a parameter with an optional value."""

    name: str
    value: str | None = None  # a Python literal

    @property
    def value_text(self) -> str:
        """The value as a form or the command line takes it: a string unquoted, a list as a,b and a dict as a=b."""
        try:
            value = ast.literal_eval(self.value or "''")
        except (ValueError, SyntaxError):  # a placeholder, as in `top_k=N`
            return self.value or ""
        if isinstance(value, dict):
            return ",".join(f"{key}={item}" for key, item in value.items())
        return ",".join(map(str, value)) if isinstance(value, list | tuple) else str(value)


ReferenceFormatter = Callable[[Reference], str | None]
"""Returns an interface's text for a reference, or None if the interface has no equivalent."""


@dataclass(frozen=True)
class Hint:
    """How to fix an error."""

    text: str

    @property
    def references(self) -> list[Reference]:
        return [_parse_reference(match) for match in _REFERENCE_PATTERN.finditer(self.text)]


def format_reference(name: str, value: object = None, is_ground_truth: bool = False) -> str:
    """Return the code span of the parameter `name`, with `value` unless it is None."""
    code_span = f"`{name}`" if value is None else f"`{name}={value!r}`"
    return _GROUND_TRUTH_PREFIX + code_span if is_ground_truth else code_span


def format_references(message: str, formatter: ReferenceFormatter) -> str:
    """Return `message` with each reference replaced by the text that `formatter` gives for it."""
    return _REFERENCE_PATTERN.sub(lambda match: formatter(_parse_reference(match)) or match[0], message)


def _parse_reference(match: re.Match[str]) -> Reference:
    return Reference(f"gt_{match['name']}" if match["prefix"] else match["name"], match["value"])
