"""Precomputed embeddings: an .npz file with the arrays `ids` and `vectors`."""

import numpy as np

from fiftyone_dualmem.core.arrays import BoolArray, IntArray
from fiftyone_dualmem.core.boxes import Boxes
from fiftyone_dualmem.core.classes import is_number
from fiftyone_dualmem.core.errors import InvalidFileError
from fiftyone_dualmem.io.files import PathLike
from fiftyone_dualmem.io.npz import MappedArray, open_archive
from fiftyone_dualmem.io.source import format_id

_MISMATCH_HINT = (
    "The embeddings were probably computed for another predictions file. Import that file, or compute embeddings for "
    "the source ids of these boxes."
)
_MIN_KNOWN_BOX_COUNT = 5  # to test for a coincidental match
_COMPLETE_COVERAGE = 0.98


def read_embeddings(
    path: PathLike, boxes: Boxes, requested_mask: BoolArray, known_mask: BoolArray, last_positional_id: int | None
) -> tuple[MappedArray, IntArray]:
    """Return the file's embeddings, and the embedding row of each box in `requested_mask`, or -1 if it has none.

    `last_positional_id` is the highest source id if the predictions file had no ids, and else None.
    """
    with open_archive(path, ("ids", "vectors")) as file:
        ids = np.asarray(file["ids"])
        embeddings = MappedArray(file, "vectors")
    if (
        len(embeddings.shape) != 2
        or not embeddings.shape[1]
        or ids.shape != embeddings.shape[:1]
        or embeddings.dtype.kind not in "fiu"
    ):
        raise InvalidFileError(
            f"{path}: expected 'ids' of shape (n,) and numeric 'vectors' of shape (n, d); "
            f"got ids {ids.shape} and {embeddings.dtype} {embeddings.shape}."
        )
    rows_by_id = {format_id(source_id): row for row, source_id in enumerate(ids.tolist())}
    if len(rows_by_id) < len(ids):
        values, counts = np.unique(ids, return_counts=True)
        raise InvalidFileError(f"{path}: the id {values[counts.argmax()]} has more than one embedding.")
    embedding_rows = np.array(
        [rows_by_id.get(format_id(source_id), -1) for source_id in boxes.attrs["source_id"]], dtype=np.int64
    )
    matched_rows = embedding_rows[requested_mask & (embedding_rows >= 0)]
    if len(np.unique(matched_rows)) < len(matched_rows):
        raise InvalidFileError(
            f"{path}: several boxes have the source id {ids[np.bincount(matched_rows).argmax()]}, so its "
            f"embedding is ambiguous."
        )
    if last_positional_id and (
        out_of_range_ids := [key for key in rows_by_id if is_number(key) and not 0 < int(key) <= last_positional_id]
    ):
        raise InvalidFileError(
            f"{path} has the id {out_of_range_ids[0]}, but the predictions had no ids, so their boxes are numbered by "
            f"position from 1 to {last_positional_id}.",
            hint=_MISMATCH_HINT,
        )
    is_on_covered_image = (boxes.count_per_image(embedding_rows >= 0) > 0)[boxes.image_index]
    _reject_coincidental_match(
        path,
        embedding_rows[is_on_covered_image & known_mask] >= 0,
        embedding_rows[is_on_covered_image & requested_mask & ~known_mask] >= 0,
    )
    return embeddings, embedding_rows[requested_mask]


def _reject_coincidental_match(path: PathLike, is_known_matched: BoolArray, is_unknown_matched: BoolArray) -> None:
    """Raise if the ids match some known and some unknown boxes but neither group completely, as unrelated ids do."""
    if is_known_matched.sum() < _MIN_KNOWN_BOX_COUNT or not len(is_unknown_matched):
        return
    known_coverage = is_known_matched.mean()
    unknown_coverage = is_unknown_matched.mean()
    if known_coverage >= unknown_coverage / 2 and max(known_coverage, unknown_coverage) < _COMPLETE_COVERAGE:
        raise InvalidFileError(
            f"{path}: its ids match {known_coverage:.0%} of the known boxes and {unknown_coverage:.0%} of the "
            f"unknown boxes "
            "on the same images, which suggests a coincidental match.",
            hint=_MISMATCH_HINT,
        )
