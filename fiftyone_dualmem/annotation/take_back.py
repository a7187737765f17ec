"""Import of a hand-off's labels as review decisions."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from fiftyone_dualmem.annotation import returned_files
from fiftyone_dualmem.annotation.typos import find_typos
from fiftyone_dualmem.core.arrays import FloatArray, IntArray, StringArray, rank_within_groups
from fiftyone_dualmem.core.boxes import Boxes
from fiftyone_dualmem.core.classes import normalize_class_name, parse_class_list
from fiftyone_dualmem.core.defaults import DEFAULT_KEY
from fiftyone_dualmem.core.errors import InvalidFileError, format_count, format_names
from fiftyone_dualmem.core.geometry import compute_area, find_best_overlap, to_xywh
from fiftyone_dualmem.core.tabular import TabularResult
from fiftyone_dualmem.core.verdicts import Verdict
from fiftyone_dualmem.filtering.api.class_names import list_dataset_classes, list_known_classes
from fiftyone_dualmem.filtering.api.context import RunContext, read_run_context
from fiftyone_dualmem.io import files
from fiftyone_dualmem.io.export import numbering
from fiftyone_dualmem.models.encoders.text import load_default_vocabulary
from fiftyone_dualmem.review.api.review import BoxId, Drawn, Review
from fiftyone_dualmem.review.grouping import get_suggested_class
from fiftyone_dualmem.storage import review
from fiftyone_dualmem.storage.attributes import LOG, SENT
from fiftyone_dualmem.storage.boxes import read_boxes
from fiftyone_dualmem.storage.decisions import Decision
from fiftyone_dualmem.storage.review_log import get_active_entries
from fiftyone_dualmem.storage.runs import Run, open_run
from fiftyone_dualmem.storage.selection import SampleCollection, get_root_dataset

_UNMOVED_IOU = 0.9
_REDRAWN_IOU = 0.25  # below it, a box is new


@dataclass(frozen=True, repr=False)
class TakeBackResult(TabularResult):
    verdicts: int
    outcomes: Counter[str]

    headers = ("Imported boxes", "Number")

    @property
    def summary(self) -> str:
        return f"Recorded {format_count(self.verdicts, 'verdict')} from {format_count(self.outcomes.total(), 'box')}."

    def rows(self) -> list[tuple[object, ...]]:
        return [(outcome, f"{boxes:,}") for outcome, boxes in self.outcomes.most_common()]


@dataclass(frozen=True, eq=False)
class ImportedAnnotations:
    """The boxes that were read from an annotation tool."""

    source: str  # the file, or the name on a server
    labels: StringArray
    box_index: IntArray  # the row of the matching exported box, or -1
    overlap: FloatArray  # IoU with that box
    xyxy: FloatArray
    image_index: IntArray  # or -1

    @classmethod
    def from_labels(
        cls,
        source: str,
        labels: StringArray,
        xyxy: FloatArray,
        image_index: IntArray,
        boxes: Boxes,
        tolerance: FloatArray | float = 0,
    ) -> "ImportedAnnotations":
        """Match each box to the exported box with the highest IoU, because tools renumber ids.

        A box whose coordinates differ by at most `tolerance` pixels is unmoved, whatever its IoU.
        """
        rows = np.flatnonzero(boxes.get_flag(SENT))[::-1]  # a check's copy comes before its original
        sent = boxes[rows]
        sent_xyxy = sent.xyxy.clip(0, sent.scale)
        overlap, best_indices = find_best_overlap(xyxy, image_index, sent_xyxy, sent.image_index)
        offsets = np.abs(xyxy - np.vstack([sent_xyxy, np.full(4, np.inf)])[best_indices])
        is_rounded = (offsets <= tolerance).all(axis=1) & (overlap > 0)
        overlap = np.where(is_rounded, np.maximum(overlap, _UNMOVED_IOU), overlap)
        matched_rows = np.where(overlap >= _REDRAWN_IOU, np.append(rows, -1)[best_indices], -1)
        return cls(
            source,
            labels,
            np.where(rank_within_groups(matched_rows, overlap) == 0, matched_rows, -1),
            overlap,
            xyxy,
            image_index,
        )


def take_back(
    samples: SampleCollection,
    pred_field: str,
    path: files.PathLike,
    *,
    accept_suggestions: bool = False,
    classes: Sequence[str] = (),
    reviewer: str | None = None,
    key: str = DEFAULT_KEY,
) -> TakeBackResult:
    """Record the labels of a hand-off as review decisions, in one action that `Review.undo` reverts.

    New and redrawn boxes are added to the field.
    A label that was already imported is skipped, so a later correction is kept.

    Args:
        samples: a dataset or a view.
        pred_field: the field of predicted boxes.
        path: the hand-off's directory, or a tool's export in any format that `import_annotations` reads.
        accept_suggestions: treat an unedited suggested class as a review decision.
        classes: new class names to accept although they resemble a typo of another label.
        reviewer: who is recorded as the reviewer.
        key: the run's name.

    Example:
        ```python
        dm.take_back(dataset, "predictions", "to-label", reviewer="kim")
        ```
    """
    context = read_run_context(get_root_dataset(samples), open_run(samples, pred_field, key))
    labels_path = returned_files.find_labels(Path(path).expanduser())
    source = returned_files.read_labels(labels_path)
    boxes = read_boxes_with_sent_flag(context)
    source_name = str(labels_path.resolve())
    labels = source.boxes.label
    index_by_id = {f"box-{label_id}": index for index, label_id in enumerate(boxes.attrs["id"])}
    indices = np.array([index_by_id.get(name, -1) for name in source.boxes.attrs["source_id"]], dtype=np.int64)
    if (indices >= 0).any():  # the hand-off's own table
        row_count = len(indices)
        no_images = np.full(row_count, -1)
        imported = ImportedAnnotations(
            source_name, labels, indices, np.ones(row_count), np.zeros((row_count, 4)), no_images
        )
    else:
        image_indices = returned_files.match_images(source, boxes.images)
        xyxy, tolerance = returned_files.scale_boxes(source, boxes.images.size[image_indices])
        imported = ImportedAnnotations.from_labels(source_name, labels, xyxy, image_indices, boxes, tolerance)
    valid_labels = [*parse_class_list(classes), *numbering.read_offered_labels(labels_path)]
    return record_annotations(context, boxes, imported, accept_suggestions, reviewer, valid_labels)


def read_boxes_with_sent_flag(context: RunContext) -> Boxes:
    """Return all boxes of the field with the attribute `SENT`, including those that an import has superseded."""
    return read_boxes(context.scope, context.run.pred_field, {SENT: SENT})[0]


def record_annotations(
    context: RunContext,
    boxes: Boxes,
    imported: ImportedAnnotations,
    accept_suggestions: bool,
    reviewer: str | None,
    valid_labels: Sequence[str],
) -> TakeBackResult:
    """Record the verdicts. `valid_labels` were offered or confirmed by the user, and are never typos."""
    run = context.run
    matched_rows = np.where(rank_within_groups(imported.box_index, imported.overlap) == 0, imported.box_index, -1)
    if (matched_rows < 0).all() and (imported.image_index < 0).all():
        raise InvalidFileError(
            f"{imported.source}: none of the {format_count(len(matched_rows), 'box')} was handed off "
            f"from {run.pred_field!r}.",
            hint="Keep the images' file names, and a table's id column.",
        )
    _require_no_typos(context, imported, valid_labels)
    logged = review.find_logged_boxes(context.dataset, run.pred_field, [LOG])
    histories = {box["_id"]: [entry for entry in get_active_entries(box[LOG]) if "verdict" in entry] for box in logged}
    known_classes = set(map(normalize_class_name, list_known_classes(context)))
    is_moved = (matched_rows < 0) | (imported.overlap < _UNMOVED_IOU)
    scale = np.tile(boxes.images.size[imported.image_index], 2)
    xyxy = imported.xyxy.clip(0, scale)
    reviewed_rows = np.flatnonzero([bool(histories.get(label_id)) for label_id in boxes.attrs["id"]])
    overlap, best_indices = find_best_overlap(
        xyxy, imported.image_index, boxes.xyxy[reviewed_rows], boxes.image_index[reviewed_rows]
    )
    is_reimported = is_moved & (overlap >= _UNMOVED_IOU)  # added by an earlier import
    matched_rows = np.where(is_reimported, np.append(reviewed_rows, -1)[best_indices], matched_rows)
    is_new = is_moved & ~is_reimported & (imported.image_index >= 0) & (compute_area(xyxy) > 0)

    verdicts: dict[BoxId, Decision] = {}
    drawn = []
    outcomes = Counter[str]()
    for index, (label, row) in enumerate(zip(map(str.strip, imported.labels), matched_rows, strict=True)):
        label_id = boxes.attrs["id"][row]
        history = histories.get(label_id, []) if row >= 0 else []
        name = get_suggested_class(label.removesuffix("?"))
        is_unedited = label.endswith("?") and not is_new[index] and (not accept_suggestions or history)
        decision = _parse_decision(name or Verdict.NOVEL.value, known_classes, run)
        if is_new[index] and decision.verdict.is_on_object:
            sample_id = boxes.images.id[imported.image_index[index]]
            bounding_box = to_xywh(xyxy[index] / scale[index]).tolist()
            drawn.append(Drawn(sample_id, bounding_box, decision.class_name, decision.verdict))
            if row >= 0:
                verdicts[label_id] = Decision(Verdict.BAD_BOX, decision.class_name)
            outcomes["Redrawn, in place of a bad box" if row >= 0 else "New"] += 1
        elif row < 0:
            outcomes["Left out: repeated, empty, or on an image that was not handed off"] += 1
        elif not name or is_unedited:
            outcomes["No verdict: the label is untouched"] += 1
        elif reason := _get_skip_reason(decision, history, imported.source):
            outcomes[reason] += 1
        else:
            verdicts[label_id] = decision
            outcomes[decision.verdict.capitalize() + (", in place of another verdict" if history else "")] += 1
    session = Review(context.dataset, run.pred_field, reviewer=reviewer, key=run.key)
    return TakeBackResult(session.record(verdicts, imported.source, drawn=drawn), outcomes)


def _require_no_typos(context: RunContext, imported: ImportedAnnotations, valid_labels: Sequence[str]) -> None:
    labels = [label.strip() for label in imported.labels[(imported.box_index >= 0) | (imported.image_index >= 0)]]
    suggestions = [label for label in [*labels, *valid_labels] if label.endswith("?")]
    classes = [
        *valid_labels,
        *list_known_classes(context),
        *list_dataset_classes(context),
        *context.predictions.reviewed.attrs["class"],
        *(get_suggested_class(label.removesuffix("?")) for label in suggestions),
    ]
    typos = find_typos(
        labels=[label for label in labels if label and not label.endswith("?")],
        keywords=[*(verdict.value for verdict in Verdict), "unknown"],
        classes=[name for name in classes if name and not name.endswith("?")],
        dictionary=load_default_vocabulary(),
    )
    if typos:
        corrections = format_names((f"{label!r} for {correction!r}" for label, correction in typos.items()), 20)
        raise InvalidFileError(
            f"{imported.source} has likely typos: {corrections}. No verdict was recorded.",
            hint=f"Correct the labels, or confirm new classes with `classes={[next(iter(typos))]!r}`.",
        )


def _parse_decision(label: str, known_classes: set[str], run: Run) -> Decision:
    """Return the decision for a label that is either a verdict or a class name."""
    normalized_label = normalize_class_name(label)
    if normalized_label in list(Verdict):
        return Decision(Verdict(normalized_label), None)
    if run.prefilter.is_unknown(label):
        return Decision(Verdict.NOVEL, None)
    return Decision(Verdict.KNOWN if normalized_label in known_classes else Verdict.NOVEL, label)


def _get_skip_reason(decision: Decision, history: list[review.Entry], source: str) -> str | None:
    """Skip a decision that equals the last one from `source`, or any logged one if `source` is new."""
    logged = [(entry["verdict"], entry["class"]) for entry in history]
    if logged[-1:] == [decision]:
        return "Recorded before"
    from_source = [pair for pair, entry in zip(logged, history, strict=True) if entry.get("from") == source]
    if decision in (from_source[-1:] or logged):
        return "Recorded before, and corrected since: the correction is kept"
    return None
