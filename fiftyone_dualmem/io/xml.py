"""XML files, read without expanding entities."""

import re
from pathlib import Path
from xml.etree.ElementTree import Element, TreeBuilder
from xml.parsers import expat

import numpy as np

from fiftyone_dualmem.core.errors import InvalidFileError
from fiftyone_dualmem.io import files

_ENCODING_DECLARATION = re.compile(rb"<\?xml[^>]*encoding=[\"']([\w.-]+)")


def parse_file(file: Path) -> Element:
    def reject_entity(*_: object) -> None:
        raise ValueError("it declares XML entities, which are never expanded. Remove its DOCTYPE")

    builder = TreeBuilder()
    parser = expat.ParserCreate()
    data = files.read_bytes(file).lstrip()
    parser.StartElementHandler = builder.start
    parser.EndElementHandler = builder.end
    parser.CharacterDataHandler = builder.data
    parser.EntityDeclHandler = reject_entity
    declaration = _ENCODING_DECLARATION.match(
        data
    )  # the only multi-byte encodings that expat supports are UTF-8 and UTF-16
    try:
        parser.Parse(data.decode(declaration[1].decode()) if declaration else data, True)
    except (UnicodeError, LookupError):
        raise InvalidFileError(f"{file} is not in the encoding that it declares.", hint="Save it as UTF-8.") from None
    except (expat.ExpatError, ValueError) as error:
        raise InvalidFileError(f"Cannot read {file} as XML: {error}.") from None
    return builder.close()


def parse_number(text: str | None) -> float:
    """Return the finite number in `text`, or NaN."""
    try:
        value = float(text or "nan")
    except ValueError:
        return np.nan
    return value if np.isfinite(value) else np.nan
