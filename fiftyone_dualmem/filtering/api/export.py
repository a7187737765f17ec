"""Export the boxes that a filter keeps."""

from dataclasses import dataclass
from pathlib import Path

import fiftyone as fo
import numpy as np

from fiftyone_dualmem.core.arrays import to_object_array
from fiftyone_dualmem.core.defaults import DEFAULT_KEY
from fiftyone_dualmem.core.errors import (
    InvalidFileError,
    MissingPrerequisiteError,
    format_count,
    format_names,
)
from fiftyone_dualmem.core.tabular import TabularResult
from fiftyone_dualmem.filtering.api.changes import compute_filter_columns, plan_run_changes
from fiftyone_dualmem.filtering.api.context import RunContext, read_run_context
from fiftyone_dualmem.filtering.api.scores import ensure_scores
from fiftyone_dualmem.filtering.results import ApplyResult
from fiftyone_dualmem.importers.results import ImportResult
from fiftyone_dualmem.io import files
from fiftyone_dualmem.io.export import kept
from fiftyone_dualmem.models.execution import ExecutionOptions
from fiftyone_dualmem.storage import fields
from fiftyone_dualmem.storage.commit import Changes, commit_on_success
from fiftyone_dualmem.storage.lock import with_dataset_lock
from fiftyone_dualmem.storage.runs import Run, find_run, open_run
from fiftyone_dualmem.storage.selection import (
    SampleCollection,
    SampleSelection,
    describe_hidden_boxes,
    get_root_dataset,
)


@dataclass(frozen=True, repr=False)
class ExportResult(TabularResult):
    path: Path
    boxes: int
    suppressed: int
    notes: list[str]

    @property
    def summary(self) -> str:
        message = (
            f"Exported {format_count(self.boxes, 'box')} to {self.path}, and omitted {self.suppressed:,} suppressed."
        )
        return " ".join([message, *self.notes])


@with_dataset_lock
def export_kept(
    samples: SampleCollection,
    pred_field: str,
    path: files.PathLike,
    *,
    format: str | None = None,
    key: str = DEFAULT_KEY,
) -> ExportResult:
    """Write the known boxes, and the unknown boxes that are not suppressed or that a reviewer accepted.

    Args:
        samples: a dataset or a view.
        pred_field: the field of predicted boxes.
        path: a .json file for COCO results, or a directory for VOC text files.
        format: coco or voc. By default, coco if `path` ends in .json.
        key: the run's name.

    Example:
        ```python
        dm.export_kept(dataset, "predictions", "results.json")
        ```
    """
    output_path = Path(path).expanduser()
    format = format or ("coco" if output_path.suffix.lower() == ".json" else "voc")
    kept.require_format(format)
    context = read_run_context(samples, open_run(samples, pred_field, key))
    dataset = context.dataset
    files.require_no_input([output_path], fields.list_source_files(dataset))
    if not context.filter and not dataset.has_sample_field(
        f"{pred_field}.detections.{context.run.get_attribute_name('suppressed')}"
    ):
        raise MissingPrerequisiteError(
            f"No filter of the run {key!r} has been applied to {pred_field!r}.", hint="Run `apply_filter` first."
        )
    _require_image_sizes(context)

    all_boxes = context.boxes
    changes = Changes()
    visible_mask = context.predictions.visible
    notes = describe_hidden_boxes(visible_mask, pred_field)
    if context.filter:  # a cloned view has no filter, so its stored flags are used
        scores = ensure_scores(context, ExecutionOptions())
        all_boxes = all_boxes.with_attrs(suppressed=compute_filter_columns(context, scores)["suppressed"])
        changes = plan_run_changes(context, ExecutionOptions(), scores=scores)
        if unscored_count := int((context.predictions.passes_prefilter & np.isnan(scores)).sum()):
            notes.append(f"Kept {format_count(unscored_count, 'unknown box')} that could not be scored.")
    kept_boxes = all_boxes[visible_mask & kept.is_kept(all_boxes)]
    class_ids = _read_class_ids(dataset, context.run)
    with commit_on_success(dataset, changes):
        if format == "voc":
            kept.write_voc_lines(output_path, kept_boxes, set(all_boxes.label), class_ids)
        else:
            notes += kept.write_results(output_path, kept_boxes, context.scope.coco_ids, class_ids)
    return ExportResult(output_path, len(kept_boxes), int(visible_mask.sum()) - len(kept_boxes), notes)


def export_decisions(
    samples: SampleCollection,
    imported: ImportResult,
    applied: ApplyResult,
    folder: files.PathLike,
    *,
    key: str = DEFAULT_KEY,
) -> None:
    """Write boxes.csv, kept.json and objects.json: the filter's results for one imported file, in its order and format.

    Args:
        samples: a dataset or a view.
        imported: the result of `import_predictions`.
        applied: the result of `apply_filter`, or a report's `applied`.
        folder: the output directory.
        key: the run's name.

    Example:
        ```python
        imported = dm.import_predictions(dataset, "predictions.json")
        applied = dm.apply_filter(dataset, "predictions", filter="filter.safetensors")
        dm.export_decisions(dataset, imported, applied, "cleaned")
        ```
    """
    dataset = get_root_dataset(samples)
    output_directory = Path(folder).expanduser()
    files.require_no_input(
        [output_directory / "boxes.csv", output_directory / "kept.json", output_directory / "objects.json"],
        fields.list_source_files(dataset),
    )
    selection = SampleSelection(dataset)
    coco_id_by_path = dict(zip(selection.images.path, selection.coco_ids, strict=True))
    coco_ids = to_object_array(map(coco_id_by_path.get, imported.matched.boxes.images.path))
    class_ids = _read_class_ids(dataset, find_run(dataset, key))
    kept.write_decisions(output_directory, imported.matched, imported.label_ids, applied.marks, coco_ids, class_ids)


def _read_class_ids(dataset: fo.Dataset, run: Run) -> kept.ClassIds:
    categories = [fields.read_categories(dataset, field) for field in (run.pred_field, run.gt_field or "ground_truth")]
    return kept.ClassIds(categories, run.split, run.known_classes, run.prefilter.unknown_label)


def _require_image_sizes(context: RunContext) -> None:
    unsized_mask = np.isnan(context.scope.images.size[:, 0]) & (
        context.boxes.count_per_image(context.predictions.visible) > 0
    )
    if unsized_mask.any():
        raise InvalidFileError(
            f"Boxes are exported in pixels, but the size of {format_count(unsized_mask.sum(), 'image')} is "
            f"neither stored nor readable ({format_names(context.scope.images.path[unsized_mask], 2)}).",
            hint="Restore the files, or exclude these images with a view.",
        )
