"""Export of the queue as files for annotation tools.

Every exported label ends in "?". A label that is imported with that suffix is unedited, and is not a review decision.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from fiftyone_dualmem.annotation.contact_sheets import ContactSheets
from fiftyone_dualmem.core.arrays import Array, StringArray, to_object_array
from fiftyone_dualmem.core.boxes import Boxes
from fiftyone_dualmem.core.defaults import DEFAULT_KEY
from fiftyone_dualmem.core.errors import InvalidArgumentError, MissingPrerequisiteError, format_count
from fiftyone_dualmem.core.geometry import to_xywh
from fiftyone_dualmem.core.tabular import TabularResult
from fiftyone_dualmem.core.verdicts import Verdict
from fiftyone_dualmem.filtering.api.class_names import list_known_classes
from fiftyone_dualmem.filtering.api.context import RunContext, read_run_context
from fiftyone_dualmem.io import files, table
from fiftyone_dualmem.io.export import labeled, numbering
from fiftyone_dualmem.io.export.writers import get_writer
from fiftyone_dualmem.io.export.writers.base import LabeledDataset
from fiftyone_dualmem.review.api.search import read_queue
from fiftyone_dualmem.review.grouping import UNSORTED, get_suggested_class
from fiftyone_dualmem.storage import attributes
from fiftyone_dualmem.storage.boxes import PIXEL_DECIMALS
from fiftyone_dualmem.storage.commit import BoxColumns, Changes, commit_on_success
from fiftyone_dualmem.storage.runs import open_run
from fiftyone_dualmem.storage.selection import SampleCollection

FORMATS = ("coco", "yolo", "csv")


@dataclass(frozen=True, repr=False)
class HandOffResult(TabularResult):
    boxes: int
    destination: str
    name: str | None = None  # of the annotation run and its field, if the destination is a server
    project: str | None = None  # its title on that server

    @property
    def summary(self) -> str:
        server_details = f" as {self.name!r}, in the project {self.project!r}" if self.name else ""
        return (
            f"Handed off {format_count(self.boxes, 'box')} to {self.destination}{server_details}. "
            "Replace each label that ends in ? with a class, 'known' or 'background'."
        )


def _select_pending_boxes(context: RunContext) -> Boxes:
    """Return the visible queued boxes that are pending review, in rank order, labeled with their group titles."""
    boxes = context.boxes
    boxes = boxes[context.predictions.visible & boxes.get_flag("rank") & ~boxes.get_flag("verdict")]
    if not len(boxes):
        raise MissingPrerequisiteError(
            f"The view has no queued box of {context.run.pred_field!r} that is pending review.",
            hint="Run `build_queue`, or widen the view.",
        )
    boxes = boxes[np.argsort(boxes.attrs["rank"])]
    return replace(boxes, label=to_object_array(title or UNSORTED for title in boxes.attrs["group"]))


def collect_outgoing_boxes(context: RunContext, classes: Sequence[str]) -> tuple[Boxes, list[str]]:
    """Return the boxes to export, and the labels that the annotator can choose."""
    boxes = _select_pending_boxes(context)
    titles = [" ".join(title.removesuffix("?").split()) for title in boxes.label]
    names = {get_suggested_class(title) for title in titles} | set(context.predictions.reviewed.attrs["class"])
    suggested_labels = to_object_array(f"{title}?" for title in titles)
    verdicts = [verdict.value for verdict in Verdict]
    offered_labels = [
        *classes,
        *sorted(filter(None, names)),
        *list_known_classes(context),
        *verdicts,
        *sorted(suggested_labels),
    ]
    return replace(boxes, label=suggested_labels), list(dict.fromkeys(offered_labels))


def mark_as_sent(context: RunContext, boxes: Boxes) -> Changes:
    """Return the changes that mark `boxes` as exported. Only those accept imported decisions, even in a later queue."""
    sent = {attributes.SENT: np.ones(len(boxes), dtype=bool)}
    return Changes(
        box_columns=[BoxColumns(context.run.pred_field, boxes, sent, attributes.HANDED_OFF)], requires_persistence=True
    )


def _build_table_columns(boxes: Boxes, ids: Array, images: StringArray, label_column: str) -> dict[str, list[object]]:
    coordinates = dict(zip("xywh", to_xywh(boxes.xyxy).round(PIXEL_DECIMALS).T, strict=True))
    columns = {
        "rank": boxes.attrs["rank"],
        "id": ids,
        "image": images[boxes.image_index],
        **coordinates,
        label_column: boxes.label,
    }
    return {name: column.tolist() for name, column in columns.items()}


def export_queue(
    samples: SampleCollection, pred_field: str, folder: files.PathLike, *, key: str = DEFAULT_KEY
) -> ContactSheets:
    """Write the queue's pending boxes as `queue.csv`, and as `queue.html` with a contact sheet for each group.

    Args:
        samples: a dataset or a view.
        pred_field: the field of predicted boxes.
        folder: the output directory.
        key: the run's name.

    Example:
        ```python
        dm.export_queue(dataset, "predictions", "queue/")
        ```
    """
    output_directory = Path(folder).expanduser()
    boxes = _select_pending_boxes(read_queue(samples, pred_field, key))
    source_ids = boxes.attrs["source_id"]
    ids = np.where(np.equal(source_ids, np.array(None)), boxes.attrs["id"].astype(str), source_ids)
    sheets = ContactSheets(boxes)
    table.write_table(output_directory / "queue.csv", _build_table_columns(boxes, ids, boxes.images.name, "group"))
    files.write_file(output_directory / "queue.html", sheets.html())
    return sheets


def hand_off(
    samples: SampleCollection,
    pred_field: str,
    path: files.PathLike,
    *,
    format: str = "coco",
    classes: Sequence[str] = (),
    key: str = DEFAULT_KEY,
) -> HandOffResult:
    """Write the queue's pending boxes, with copies of their images, to a new directory.

    Args:
        samples: a dataset or a view.
        pred_field: the field of predicted boxes.
        path: a new directory.
        format: coco, yolo or csv.
        classes: labels to offer in addition to the suggested, known and reviewed classes.
        key: the run's name.

    Example:
        ```python
        dm.hand_off(dataset, "predictions", "to-label", format="yolo")
        ```
    """
    if format not in FORMATS:
        raise InvalidArgumentError(f"`format` must be one of {', '.join(FORMATS)}; got {format!r}.")
    context = read_run_context(samples, open_run(samples, pred_field, key), proposals=True)
    boxes, offered_labels = collect_outgoing_boxes(context, classes)
    boxes = labeled.clip_to_images(boxes, boxes.count_per_image() > 0)
    stems = to_object_array(f"dm-{sample_id}" for sample_id in boxes.images.id)
    with (
        commit_on_success(context.dataset, mark_as_sent(context, boxes)),
        labeled.create_dataset_directory(path, offered_labels) as output_directory,
    ):
        if format != "csv":
            writer = get_writer(format)
            # CVAT reads the COCO category 0 as no label.
            first_id = 1 if writer.supports_arbitrary_class_ids else 0
            class_ids = {name: class_id for class_id, name in enumerate(offered_labels, first_id)}
            # CVAT imports YOLO only from images/SUBSET/. A second subset would import each image twice.
            splits = {"train": np.ones(len(stems), dtype=bool)} if format == "yolo" else {}
            writer.write(output_directory, LabeledDataset(boxes, stems, class_ids, splits))
        else:
            # The prefix prevents a spreadsheet from parsing an id as a number.
            ids = to_object_array(f"box-{label_id}" for label_id in boxes.attrs["id"])
            names = labeled.copy_images(output_directory / "images", boxes.images, stems)
            table.write_table(output_directory / "labels.csv", _build_table_columns(boxes, ids, names, "label"))
            files.write_file(output_directory / "queue.html", ContactSheets(boxes).html())
        numbering.write_record(output_directory, offered_labels)
    return HandOffResult(len(boxes), str(path))
