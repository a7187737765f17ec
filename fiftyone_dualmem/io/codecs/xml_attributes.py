"""A label's attributes as XML elements, in VOC and CVAT files."""

import re
from collections.abc import Iterable, Mapping
from functools import lru_cache
from typing import Any
from xml.etree.ElementTree import Element, SubElement

_ELEMENT_NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_.-]*")
_ILLEGAL_CHARACTER = re.compile("[^\t\n\r\x20-\ud7ff\ue000-\ufffd\U00010000-\U0010ffff]")
_MAX_DEPTH = 8


@lru_cache(maxsize=1024)
def parse_value(text: str | None) -> str | int | float:
    """Return a number only if it is written back as the same text, so "007" and "1.50" stay text."""
    text = (text or "").strip()
    for number_type in (int, float):
        try:
            if str(number := number_type(text)) == text and abs(number) < 2**63:
                return number
        except ValueError:
            continue
    return text


def parse_elements(elements: Iterable[Element], depth: int = 0) -> dict[str, Any]:
    """Return the values by tag. An element with children gives a dict, and a repeated tag gives a list."""
    values: dict[str, Any] = {}
    for element in elements:
        has_children = len(element) and depth < _MAX_DEPTH
        value = parse_elements(element, depth + 1) if has_children else parse_value(element.text)
        if element.tag not in values:
            values[element.tag] = value
        elif isinstance(values[element.tag], list):
            values[element.tag].append(value)
        else:
            values[element.tag] = [values[element.tag], value]
    return values


def is_element_value(name: str, value: Any) -> bool:
    """Return whether `append_element` can write `value` under the tag `name`."""
    if not _ELEMENT_NAME.fullmatch(name):
        return False
    if isinstance(value, Mapping):
        return all(is_element_value(*item) for item in value.items())
    if isinstance(value, list):
        return all(not isinstance(item, list) and is_element_value(name, item) for item in value)
    return value is not None and is_xml_text(str(value))


def is_xml_text(text: str) -> bool:
    return not _ILLEGAL_CHARACTER.search(text)


def append_element(parent: Element, name: str, value: Any) -> None:
    """Append `value` to `parent` under the tag `name`. This is the inverse of `parse_elements` for one entry."""
    for item in value if isinstance(value, list) else [value]:
        element = SubElement(parent, name)
        if isinstance(item, Mapping):
            for child_name, child_value in item.items():
                append_element(element, child_name, child_value)
        else:
            element.text = str(item)
