"""Validate the arguments for labels, known classes and the pre-filter, and apply them to a run."""

from dataclasses import replace
from pathlib import PurePath

from fiftyone_dualmem.core.arrays import BoolArray
from fiftyone_dualmem.core.classes import parse_class_list, parse_split_name, resolve_known_classes
from fiftyone_dualmem.core.errors import (
    InvalidArgumentError,
)
from fiftyone_dualmem.core.prefilter import Prefilter
from fiftyone_dualmem.filtering.api.options import UNSET, ImageSelection, RunSettingsUpdate
from fiftyone_dualmem.io.ingest.matching import select_images
from fiftyone_dualmem.storage.fields import read_class_names
from fiftyone_dualmem.storage.runs import Run
from fiftyone_dualmem.storage.scenes import require_scene_field
from fiftyone_dualmem.storage.selection import (
    SampleSelection,
    get_root_dataset,
    is_collection,
    list_sample_ids,
    require_field,
)


def apply_settings(selection: SampleSelection, run: Run, update: RunSettingsUpdate) -> Run:
    prefilter_settings = {
        "unknown_label": update.unknown_label or UNSET,
        "top_k": update.top_k,
        "min_confidence": update.min_confidence,
    }
    overrides = {key: value for key, value in prefilter_settings.items() if value is not UNSET}
    prefilter = Prefilter.from_dict(run.prefilter.to_dict() | overrides)
    run = replace(run, prefilter=prefilter)

    if update.gt_field is not UNSET:
        if update.gt_field is not None:
            require_field(selection.dataset, update.gt_field)
        if update.gt_field == run.pred_field:
            raise InvalidArgumentError(f"`pred_field` and `gt_field` cannot both be {run.pred_field!r}.")
        run = replace(run, gt_field=update.gt_field)
    if update.known_classes is not UNSET:
        known_classes = resolve_known_classes(update.known_classes, _read_present_classes(selection, run))
        run = replace(
            run,
            known_classes=known_classes,
            split=parse_split_name(update.known_classes),
            known_order=parse_class_list(update.known_classes),
        )
    if update.scene_field is not UNSET:
        if update.scene_field is not None:
            require_scene_field(selection, update.scene_field)
        run = replace(run, scene_field=update.scene_field)
    if update.known_only is not None:
        run = replace(
            run,
            known_only=run.known_only.with_selection(
                selection, resolve_image_selection(selection, update.known_only, "known_only")
            ),
        )
    if update.empty is not None:
        run = replace(
            run, empty=run.empty.with_selection(selection, resolve_image_selection(selection, update.empty, "empty"))
        )
    return run


def _read_present_classes(selection: SampleSelection, run: Run) -> set[str]:
    """Return every label and category of the run's prediction and ground-truth fields."""
    names = read_class_names(selection.dataset, run.pred_field)
    if run.gt_field:
        names |= read_class_names(selection.dataset, run.gt_field)
    return names


def resolve_image_selection(selection: SampleSelection, images: ImageSelection, name: str) -> BoolArray:
    """Return the mask of the selected images. `name` names the argument in error messages."""
    if isinstance(images, str | PurePath | bool):
        raise InvalidArgumentError(f"{name} must be a view or a list of file names; got {str(images)!r}.")
    if not is_collection(images):
        return select_images(list(map(str, images)), selection.images, name)[0]
    if get_root_dataset(images) is not selection.dataset:
        raise InvalidArgumentError(
            f"{name} is a view of the dataset {get_root_dataset(images).name!r}, not of {selection.dataset.name!r}."
        )
    if not (ids := list_sample_ids(images)):
        raise InvalidArgumentError(
            f"{name} is a view without images.", hint="Check the view's tags. To select no image, pass an empty list."
        )
    return selection.contains_ids(ids)
