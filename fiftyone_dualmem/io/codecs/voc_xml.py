"""VOC ground truth: one XML file per image, and an optional image list that selects a subset."""

import math
from collections import Counter
from collections.abc import Container, Sequence
from pathlib import Path
from xml.etree.ElementTree import Element

import numpy as np

from fiftyone_dualmem.core.arrays import FloatArray, to_object_array
from fiftyone_dualmem.core.box_formats import enclose_rotated_boxes
from fiftyone_dualmem.core.crowds import is_set
from fiftyone_dualmem.core.errors import InvalidFileError, format_count, format_names
from fiftyone_dualmem.core.label_content import LabelContent, build_content_column, drop_exported_origin, reset_rotation
from fiftyone_dualmem.io import files, image_paths, xml
from fiftyone_dualmem.io.codecs.xml_attributes import parse_elements, parse_value
from fiftyone_dualmem.io.images import SUFFIXES
from fiftyone_dualmem.io.source import ParsedAnnotations, collect_boxes, validate_skipped_entries, with_sizes

ROOT = "annotation"
_CORNERS = ("xmin", "ymin", "xmax", "ymax")
_ROTATED_BOX = ("cx", "cy", "w", "h", "angle")  # roLabelImg's <robndbox>; the angle is clockwise, in radians
_NON_ATTRIBUTE_TAGS = frozenset(("name", "bndbox", "robndbox", "difficult", "attributes"))


def read_boxes(path: Path, image_list: files.PathLike | None = None) -> ParsedAnnotations:
    directory = path / "Annotations" if (path / "Annotations").is_dir() else path
    xml_files = files.find_files(directory, ".xml") if path.is_dir() else [path]
    stems = {
        file: file.relative_to(directory).with_suffix("").as_posix() if path.is_dir() else file.stem
        for file in xml_files
    }
    list_counts = Counter[str]()
    notes = []
    if image_list is not None:
        list_counts = Counter(read_listed_stems(image_list, set(stems.values())))
        stems = {file: stem if stem in list_counts else file.stem for file, stem in stems.items()}
        xml_files = [file for file in xml_files if stems[file] in list_counts]
        if not xml_files:
            raise InvalidFileError(
                f"{image_list}: none of its entries ({format_names(list_counts, 3)}) has an XML file in {directory}."
            )
        if missing_stems := sorted(set(list_counts) - {stems[file] for file in xml_files}):
            notes.append(
                f"No XML file for {format_count(len(missing_stems), 'listed image')}: {format_names(missing_stems)}"
            )
        if repeated_count := sum(count > 1 for count in list_counts.values()):
            notes.append(f"The list repeats {format_count(repeated_count, 'image')}; each is imported once")

    keys = []
    sizes = []
    images = []
    labels = []
    rows = []
    errors = []
    mismatched_names = []
    contents = []
    for file in xml_files:
        root = xml.parse_file(file)
        if root.tag != ROOT:
            errors.append(f"{file} is not a VOC annotation: it starts with <{root.tag}>, not <{ROOT}>")
            continue
        if root.find("imagesize") is not None or root.find("object/polygon/pt") is not None:
            _require_voc_boxes(root, file)
        keys.append(file.relative_to(path).as_posix() if path.is_dir() else file.name)
        if _has_mismatched_filename(root, file):
            mismatched_names.append(keys[-1])
        sizes.append([xml.parse_number(root.findtext(f"size/{side}")) for side in ("width", "height")])
        is_zero_based = root.findtext("owner/name") == "Label Studio"  # VOC itself counts pixels from 1
        for object_number, element in enumerate(root.findall("object"), 1):
            try:
                corners, degrees = _read_box(element)
            except ValueError as error:
                errors.append(f"{file}, object {object_number}: {error}")
                continue
            if is_zero_based:
                corners = [corners[0] + 1, corners[1] + 1, *corners[2:]]
            images.append(keys[-1])
            labels.append(element.findtext("name", "").strip())
            contents.append(_read_content(element, degrees))
            rows.append([*corners, degrees, is_set(element.findtext("difficult")), list_counts[stems[file]] or 1])
    if mismatched_names:
        notes.append(
            f"Matched by the XML file name, although its <filename> differs: {format_names(mismatched_names, 3)}"
        )
    table = np.array(rows, float).reshape(-1, 7)
    attrs = {"difficult": table[:, 5].astype(int), "times_listed": table[:, 6].astype(int)}
    attrs |= build_content_column(contents)
    xyxy = enclose_rotated_boxes(_remove_offset(table[:, :4]), table[:, 4])
    boxes = with_sizes(
        collect_boxes(images, xyxy, to_object_array(labels), np.full(len(table), np.nan), keys, **attrs), sizes
    )
    categories = {name: name for name in labels}
    skipped = validate_skipped_entries(errors, len(boxes))
    return ParsedAnnotations(str(path), boxes, categories, format="voc", notes=tuple(notes), skipped=skipped)


def read_listed_stems(image_list: files.PathLike, relative_stems: Container[str]) -> list[str]:
    """Return an image list's entries without suffixes, and with only the directories that `relative_stems` has."""
    stems = []
    for line in files.read_lines(image_list):
        entry = line.replace("\\", "/")
        if entry.lower().endswith((*SUFFIXES, ".xml")):
            entry = entry.rpartition(".")[0]
        while "/" in entry and entry not in relative_stems:
            entry = entry.partition("/")[2]
        stems.append(entry)
    return stems


def _has_mismatched_filename(root: Element, file: Path) -> bool:
    name = image_paths.split_path(root.findtext("filename", "").strip())[1]
    return bool(name) and image_paths.split_path(file.stem)[1] not in (name, name.rpartition(".")[0])


def _require_voc_boxes(root: Element, file: Path) -> None:
    if root.find("object/bndbox") is None:
        raise InvalidFileError(
            f"{file} is in the format LabelMe XML, which is not supported.", hint="Export the labels as COCO."
        )


def _read_box(element: Element) -> tuple[list[float], float]:
    """Return an <object>'s corners, with VOC's offset, and their rotation in degrees. Raise ValueError if invalid."""
    if not element.findtext("name", "").strip():
        raise ValueError("<name> is missing")
    if element.find("robndbox") is not None:
        center_x, center_y, width, height, radians = _read_numbers(element, "robndbox", _ROTATED_BOX)
        left, top = center_x - width / 2, center_y - height / 2
        return [left + 1, top + 1, left + width, top + height], math.degrees(radians)
    corners = _read_numbers(element, "bndbox", _CORNERS)
    if element.find("attributes") is None:
        return corners, 0
    degrees = xml.parse_number(element.findtext("attributes/attribute[name='rotation']/value"))  # as CVAT writes it
    return corners, 0 if np.isnan(degrees) else degrees


def _read_numbers(element: Element, parent_tag: str, tags: Sequence[str]) -> list[float]:
    parent = element.find(parent_tag)
    texts = ["" if parent is None else parent.findtext(tag, "").strip() for tag in tags]
    numbers = list(map(xml.parse_number, texts))
    for tag, text, number in zip(tags, texts, numbers, strict=True):
        if math.isnan(number):
            raise ValueError(f"<{parent_tag}/{tag}> must be a number; got {text!r:.60}")
    return numbers


def _read_content(element: Element, degrees: float) -> LabelContent:
    """Return an <object>'s other children as attributes, and Roboflow's <polygon> (<x1>, <y1>, ...) as a polygon."""
    attributes = drop_exported_origin(
        parse_elements(child for child in element if child.tag not in _NON_ATTRIBUTE_TAGS)
    )
    polygons: tuple[FloatArray, ...] = ()
    if isinstance(vertices := attributes.get("polygon"), dict):
        tags = [f"{axis}{index}" for index in range(1, len(vertices) // 2 + 1) for axis in "xy"]
        coordinates = np.array([xml.parse_number(str(vertices.get(tag))) for tag in tags])
        if tags and np.isfinite(coordinates).all():
            polygons = (coordinates.reshape(-1, 2),)
            del attributes["polygon"]
    nested_attributes = {
        attribute.findtext("name", ""): parse_value(attribute.findtext("value"))
        for container in element.findall("attributes")
        for attribute in container
    }
    return LabelContent(polygons, None, None, attributes, reset_rotation(nested_attributes, degrees))


def _remove_offset(corners: FloatArray) -> FloatArray:
    """Subtract VOC's offset from the lower coordinate of each axis, also in an inverted box. (n, 4) -> (n, 4)."""
    is_inverted = corners[:, :2] - 1 > corners[:, 2:]
    return corners - np.hstack([~is_inverted, is_inverted])
