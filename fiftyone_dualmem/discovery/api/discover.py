"""`discover`: computes the proposal pool of a dataset, from images and an optional closed-set detector."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from fiftyone_dualmem.core.arrays import to_object_array
from fiftyone_dualmem.core.boxes import Boxes
from fiftyone_dualmem.core.classes import (
    CLASS_FILE_SUFFIXES,
    ClassNamesById,
    normalize_class_name,
    parse_class_list,
    parse_split_name,
    resolve_known_classes,
)
from fiftyone_dualmem.core.defaults import DEFAULT_KEY, PRED_FIELD
from fiftyone_dualmem.core.errors import ConflictError, InvalidArgumentError, format_count, format_names
from fiftyone_dualmem.core.progress import Progress
from fiftyone_dualmem.core.tabular import TabularResult
from fiftyone_dualmem.discovery.api.proposals import ensure_proposals
from fiftyone_dualmem.discovery.owl_proposer import embed_phrases
from fiftyone_dualmem.filtering.api.class_names import list_known_classes
from fiftyone_dualmem.filtering.api.context import read_run_context
from fiftyone_dualmem.io.codecs import class_file
from fiftyone_dualmem.io.files import PathLike
from fiftyone_dualmem.models.encoders.text import load_default_vocabulary
from fiftyone_dualmem.models.execution import ExecutionOptions
from fiftyone_dualmem.storage import attributes, fields, guards
from fiftyone_dualmem.storage.boxes import read_boxes
from fiftyone_dualmem.storage.commit import Changes, commit_changes, validate_changes
from fiftyone_dualmem.storage.commit.merge import Merge, MergeKind, plan_merge
from fiftyone_dualmem.storage.lock import with_dataset_lock
from fiftyone_dualmem.storage.progress import create_progress_bar
from fiftyone_dualmem.storage.runs import DiscoverySettings, Run, read_or_create_run, read_runs
from fiftyone_dualmem.storage.scenes import require_scene_field
from fiftyone_dualmem.storage.selection import SampleCollection, SampleSelection, list_detection_fields, require_field

_FALLBACK_UNKNOWN_LABEL = "unknown (proposal)"


@dataclass(frozen=True, repr=False)
class DiscoveryResult(TabularResult):
    images: int  # that have proposals
    new_images: int
    known_classes: list[str]
    unreadable: list[str]

    @property
    def summary(self) -> str:
        known = f"The known classes are {format_names(self.known_classes)}." if self.known_classes else ""
        done = f"Proposals are ready on {format_count(self.images, 'image')}, {self.new_images:,} of them new."
        failed = f"These cannot be read: {format_names(self.unreadable)}." if self.unreadable else ""
        return " ".join(filter(None, [done, known or "No class is known.", failed, "Next, build the queue."]))


@with_dataset_lock
def discover(
    samples: SampleCollection,
    pred_field: str = PRED_FIELD,
    known_field: str | None = None,
    gt_field: str | None = None,
    known_classes: PathLike | Sequence[str] | None = None,
    names: str | Sequence[str] | None = None,
    *,
    scene_field: str | None = None,
    key: str = DEFAULT_KEY,
    num_workers: int | None = None,
    ray: str | None = None,
    cache: bool = False,
    progress: Progress = None,
) -> DiscoveryResult:
    """Propose hundreds of boxes on each image, from which `build_queue` selects. It needs only images.

    After an interruption or with new images, it computes only what is missing. Omitted arguments keep their values.

    Args:
        samples: a dataset or a view.
        pred_field: a new field, for the known boxes, the queue and the review decisions. It holds no other proposals.
        known_field: your detector's boxes.
        gt_field: your labels. They count as labels of the known classes only.
        known_classes: a list, or a file such as data.yaml. By default, every class with a box in those two fields.
            Labels of any other class serve as examples.
        names: the classes that you expect, such as ["shark", "starfish"]. They rank higher, and exclude no others.
        scene_field: a sample field whose value names each image's scene, such as its clip or camera. A training set
            keeps each scene in one split.
        key: the run's name.
        num_workers: how many threads read images.
        ray: a Ray cluster's address, or "local".
        cache: also keep embeddings in your cache directory.
        progress: whether to show progress, or a callback.

    Example:
        ```python
        dm.discover(dataset, "found", known_field="yolo", names=["shark", "starfish"])
        ```
    """
    execution = ExecutionOptions(None, num_workers, ray, cache, progress)
    selection = SampleSelection(samples)
    if not len(selection.images):
        raise InvalidArgumentError("`samples` has no images.", hint="Widen the view, or add some with `import_images`.")
    field_info = {}
    if isinstance(known_classes, os.PathLike) or str(known_classes).lower().endswith(CLASS_FILE_SUFFIXES):
        class_path = Path(str(known_classes)).expanduser()
        names_by_id = class_file.index_by_id(class_file.read_classes(class_path))
        known_classes = _sort_names_by_id(names_by_id)
        field_info[pred_field] = fields.update_import_info(selection.dataset, pred_field, names_by_id, None, [])
    run = _resolve_run(selection, pred_field, key, known_field, gt_field, known_classes, names, bool(field_info))
    if scene_field is not None:
        require_scene_field(selection, scene_field)
        run = replace(run, scene_field=scene_field)
    assert run.discovery
    validate_changes(selection.dataset, Changes(merges=[_plan_known_box_merge(selection, run)]))

    dataset_selection = selection if selection.is_full_dataset else SampleSelection(selection.dataset)
    requested_mask = dataset_selection.contains_ids(selection.images.id)
    ready_mask, new_image_count = ensure_proposals(dataset_selection, requested_mask, execution)
    with create_progress_bar("Embedding class names", 1, progress, "lists") as bar:
        embed_phrases([*run.discovery.names, *load_default_vocabulary()])  # so that no queue waits for a model
        bar.update()
    commit_changes(
        selection.dataset, Changes(merges=[_plan_known_box_merge(selection, run)], run=run, field_info=field_info)
    )
    known = list_known_classes(read_run_context(selection, run))
    return DiscoveryResult(
        int(ready_mask.sum()), new_image_count, known, list(dataset_selection.images.name[requested_mask & ~ready_mask])
    )


def _sort_names_by_id(names_by_id: ClassNamesById) -> list[str]:
    return [names_by_id[class_id] for class_id in sorted(names_by_id, key=lambda text: (len(text), text))]


def _resolve_run(
    selection: SampleSelection,
    pred_field: str,
    key: str,
    known_field: str | None,
    gt_field: str | None,
    known_classes: str | Sequence[str] | None,
    names: str | Sequence[str] | None,
    is_class_file: bool,
) -> Run:
    dataset = selection.dataset
    fields.require_field_name(dataset, pred_field)
    is_discovery_field = any(run.discovery and run.pred_field == pred_field for run in read_runs(dataset))
    is_discovery_field |= dataset.has_sample_field(f"{pred_field}.detections.{attributes.PROPOSAL}")
    has_boxes = pred_field in list_detection_fields(dataset) and fields.read_class_names(dataset, pred_field)
    if pred_field in (known_field, gt_field) or (has_boxes and not is_discovery_field):
        raise ConflictError(
            f"The field {pred_field!r} holds other boxes, which `discover` does not change.",
            hint=f"Use a new `pred_field`. If those boxes are your detector's, pass `known_field={pred_field!r}`.",
        )
    run = read_or_create_run(dataset, pred_field, key)
    guards.require_writable(dataset, f"{pred_field}.detections", attributes.get_run_attributes(key))
    previous_settings = run.discovery or DiscoverySettings()
    known_field = known_field or previous_settings.known_field
    gt_field = gt_field or run.gt_field
    present_classes: set[str] = set()
    for field in filter(None, (known_field, gt_field)):
        require_field(dataset, field)
    user_classes = [
        *(fields.read_class_names(dataset, gt_field) if gt_field else ()),
        *parse_class_list(known_classes or ()),
    ]
    if not run.discovery and any(map(run.prefilter.is_unknown, filter(None, user_classes))):
        # The user has a class named "unknown", so queued proposals need another label.
        run = replace(run, prefilter=replace(run.prefilter, unknown_label=_FALLBACK_UNKNOWN_LABEL))
    for field in filter(None, (known_field, gt_field)):
        present_classes |= {
            name for name in dataset.distinct(f"{field}.detections.label") if not run.prefilter.is_unknown(name)
        }

    is_listed = previous_settings.known_are_listed or known_classes is not None
    if not is_listed:
        run = replace(run, known_classes=tuple(sorted(set(map(normalize_class_name, present_classes)))), known_order=())
    elif known_classes is not None:
        listed_classes = parse_class_list(known_classes)
        for field in filter(None, (known_field, gt_field)):
            present_classes |= fields.read_class_names(dataset, field)
        # A class file has no typos to catch, and may list classes that have no box yet.
        known = (
            resolve_known_classes(known_classes, listed_classes if is_class_file else present_classes or listed_classes)
            if listed_classes
            else ()
        )
        run = replace(run, known_classes=known, split=parse_split_name(known_classes), known_order=listed_classes)
    expected_names = previous_settings.names if names is None else tuple(dict.fromkeys(parse_class_list(names)))
    known_only = run.known_only.with_selection(selection, np.ones(len(selection.images), dtype=bool))
    return replace(
        run,
        gt_field=gt_field,
        known_only=known_only,
        discovery=DiscoverySettings(known_field, expected_names, is_listed),
    )


def _plan_known_box_merge(selection: SampleSelection, run: Run) -> Merge:
    """Plan to copy the detector's known boxes into the run's field. Queued and drawn boxes are not changed."""
    assert run.discovery
    all_images_mask = np.ones(len(selection.images), dtype=bool)
    if field := run.discovery.known_field:
        known, _ = read_boxes(selection, field, {attributes.SUPERSEDED: attributes.SUPERSEDED})
        known = known[
            ~known.get_flag(attributes.SUPERSEDED)
            & ~run.prefilter.get_unknown_mask(known)
            & selection.get_visible_mask(known, field)
        ]
        known = replace(known, attrs={"source_id": to_object_array(map(str, known.attrs["id"]))})
    else:
        empty = to_object_array([])
        known = Boxes(selection.images, np.zeros(0, int), np.zeros((0, 4)), empty, np.zeros(0), {"source_id": empty})
    return plan_merge(
        selection, run.pred_field, known, all_images_mask, MergeKind.PREDICTIONS, overwrite=True, fill_rest=True
    )
