"""Interpretation of YOLO lines: a box, a polygon or a box with keypoints, then an optional confidence and track id."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from fiftyone_dualmem.core.arrays import Array, BoolArray, FloatArray, IntArray, group_indices_by_key
from fiftyone_dualmem.core.box_formats import compute_enclosing_box, to_corners
from fiftyone_dualmem.core.label_content import LabelContent

_SAVE_CONF_HINT = "Ultralytics writes the confidence only with save_conf=True"
_MIN_AGREEMENT = 0.9  # fraction of the lines or keypoints that must support an interpretation
_KEYPOINT_TOLERANCE = 0.6  # maximum offset of a keypoint from its box's center, as a fraction of the box's size


@dataclass(frozen=True, eq=False)
class Shapes:
    xyxy: FloatArray  # normalized coordinates
    confidence: FloatArray
    errors: dict[int, str]  # by line index
    notes: list[str]
    contents: Array  # per ground-truth line: its polygon or keypoints and its track id, or None


def read_shapes(
    lines: Sequence[Sequence[float]], scored: bool, keypoint_shape: tuple[int, int] | None, has_tracks: bool
) -> Shapes:
    """Interpret `lines`, the values after each class id. `keypoint_shape` is the YAML file's `kpt_shape`.

    `has_tracks` is true if the text shows track ids that the parsed values do not reveal.
    """
    keypoint_value_count = keypoint_shape[0] * keypoint_shape[1] if keypoint_shape else None
    widths = np.fromiter(map(len, lines), np.int64, len(lines))
    shapes = Shapes(np.zeros((len(lines), 4)), np.full(len(lines), np.nan), {}, [], np.full(len(lines), None))
    tables = [
        (rows, np.array([lines[row] for row in rows.tolist()], float)) for _, rows in group_indices_by_key(widths)
    ]
    has_tracks |= any(table.shape[1] > 4 and _is_track_id_column(table[:, -1]) for _, table in tables)
    for rows, table in tables:
        # Poses all have the same number of values, and polygons rarely do.
        is_uniform = len(rows) >= _MIN_AGREEMENT * (widths > 4 + scored).sum()
        is_tracked = np.zeros(len(rows), dtype=bool)
        if table.shape[1] > 4 and (has_tracks or table.shape[1] == 4 + scored + 1):
            is_tracked = _get_track_id_mask(table, scored, keypoint_value_count)
        for part_rows, values in ((rows[is_tracked], table[is_tracked, :-1]), (rows[~is_tracked], table[~is_tracked])):
            if len(part_rows):
                error = _fill_shapes(shapes, part_rows, values, scored, keypoint_shape, is_uniform)
                if error and values.shape[1] < table.shape[1]:
                    error = f"its last value is a track id, and no confidence precedes it. {_SAVE_CONF_HINT}"
                shapes.errors.update(dict.fromkeys(part_rows.tolist(), error) if error else {})
        if not scored:
            for row, track_id in zip(rows[is_tracked].tolist(), table[is_tracked, -1].tolist(), strict=True):
                content = shapes.contents[row] or LabelContent()
                shapes.contents[row] = replace(content, attributes={"index": int(track_id)})
    return shapes


def _is_track_id_column(values: FloatArray) -> bool:
    return bool((values % 1 == 0).all() and values.max() > 1)


def _get_track_id_mask(table: FloatArray, scored: bool, keypoint_value_count: int | None) -> BoolArray:
    """Return a mask of the rows that end in a track id. In ground truth, it must be a surplus value."""
    width = table.shape[1]
    is_integer = np.asarray(table[:, -1] % 1 == 0)
    if scored:
        return is_integer & (table[:, -1] >= 1) & (is_integer.all() or width == 6)
    if keypoint_value_count:
        return is_integer & (width in (5, 5 + keypoint_value_count))
    return is_integer & (width % 2 == 1 and not _has_visibility(table))


def _fill_shapes(
    shapes: Shapes,
    rows: IntArray,
    values: FloatArray,
    scored: bool,
    keypoint_shape: tuple[int, int] | None,
    is_uniform: bool,
) -> str | None:
    """Store the rows of `values`, which have equal length, in `shapes`. Return the error if they are invalid."""

    def set_keypoints(dimension_count: int) -> None:
        if not scored:
            keypoint_table = values[:, 4:].reshape(len(values), -1, dimension_count)
            shapes.contents[rows] = [LabelContent(keypoints=points) for points in keypoint_table]

    keypoint_value_count = keypoint_shape[0] * keypoint_shape[1] if keypoint_shape else None
    if scored:
        if values.shape[1] == 4 or (is_uniform and _is_pose(values, 3) and not _is_pose(values[:, :-1], 2)):
            return f"it has no confidence. {_SAVE_CONF_HINT}. If these are labels, import them as the annotations"
        if values.shape[1] > 4:
            shapes.confidence[rows] = values[:, -1]
            values = values[:, :-1]
    width = values.shape[1]
    if width == 5 and not scored:
        return "it ends in a confidence, like a prediction. Check whether the labels and the predictions are swapped"
    if width == 4 or width == 4 + (keypoint_value_count or 0):
        shapes.xyxy[rows] = to_corners(values[:, :4], "cxcywh")
        if keypoint_shape and width > 4:
            set_keypoints(keypoint_shape[1])
    elif not keypoint_value_count and _is_pose_table(values, scored, is_uniform):
        shapes.xyxy[rows] = to_corners(values[:, :4], "cxcywh")
        set_keypoints(3 if _has_visibility(values) else 2)
        shapes.notes.append("The lines are read as boxes with keypoints")
    elif not keypoint_value_count and width >= 6 and width % 2 == 0:
        polygons = values.reshape(len(values), -1, 2)
        shapes.xyxy[rows] = compute_enclosing_box(polygons)
        if not scored:
            shapes.contents[rows] = [LabelContent(polygons=(polygon,)) for polygon in polygons]
        shapes.notes.append(
            "Polygons are read as their enclosing boxes" if scored else "The lines are read as polygons"
        )
    else:
        hint = f". {_SAVE_CONF_HINT}" if scored and width > 4 else ""
        return f"that is not a box, polygon or pose{hint}"
    return None


def _is_pose_table(values: FloatArray, scored: bool, is_uniform: bool) -> bool:
    """Return whether the rows are unambiguously poses. Without `kpt_shape`, Ultralytics reads them as polygons."""
    cannot_be_polygons = values.shape[1] % 2 == 1 or (values[:, 6::3] == 2).any()
    if _has_visibility(values) and (cannot_be_polygons or (is_uniform and _is_pose(values, 3))):
        return True
    if not is_uniform:
        return False
    if scored and _is_pose(values, 3):
        return values.shape[1] % 2 == 1 or values.shape[1] > 10
    return values.shape[1] >= 10 and _is_pose(values, 2) and not _is_second_pair_vertex(values)


def _has_visibility(values: FloatArray) -> bool:
    return values.shape[1] > 4 and values.shape[1] % 3 == 1 and bool(np.isin(values[:, 6::3], (0, 1, 2)).all())


def _is_pose(values: FloatArray, dimension_count: int) -> bool:
    """Return whether nearly all keypoints, of `dimension_count` values each, are in the box in columns 0 to 3."""
    if values.shape[1] <= 4 or (values.shape[1] - 4) % dimension_count:
        return False
    points = values[:, 4:].reshape(len(values), -1, dimension_count)[..., :2]
    is_inside = (np.abs(points - values[:, None, :2]) <= _KEYPOINT_TOLERANCE * values[:, None, 2:4]).all(axis=2)
    return bool((is_inside | (points == 0).all(axis=2)).mean() >= _MIN_AGREEMENT)


def _is_second_pair_vertex(values: FloatArray) -> bool:
    """Return whether the second pair of values is near the other points, as a polygon's second vertex is."""
    points = np.delete(values, [2, 3], axis=1).reshape(len(values), -1, 2)
    is_labeled = (points != 0).any(axis=2, keepdims=True)
    enclosing_boxes = compute_enclosing_box(np.where(is_labeled, points, points[:, :1]))
    margin = (enclosing_boxes[:, 2:] - enclosing_boxes[:, :2]).max(axis=1, keepdims=True) / 2
    is_near = (values[:, 2:4] >= enclosing_boxes[:, :2] - margin) & (values[:, 2:4] <= enclosing_boxes[:, 2:] + margin)
    return bool(is_near.all(axis=1).mean() >= _MIN_AGREEMENT)
