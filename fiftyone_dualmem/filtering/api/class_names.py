"""The names of a run's classes, in the user's order and spelling."""

from collections import ChainMap
from collections.abc import Iterable

import fiftyone as fo

from fiftyone_dualmem.core.arrays import StringArray, to_object_array
from fiftyone_dualmem.core.classes import (
    SPLITS,
    enumerate_classes,
    is_in_classes,
    is_number,
    merge_class_lists,
    normalize_class_name,
    respell_labels,
)
from fiftyone_dualmem.core.verdicts import get_verdict_mask
from fiftyone_dualmem.filtering.api.context import RunContext
from fiftyone_dualmem.storage import fields, promoted
from fiftyone_dualmem.storage.runs import Run


def _get_source_fields(run: Run) -> list[str]:
    """Return the fields of the labels and of the detector, in this order."""
    return list(filter(None, (run.gt_field, run.discovery.known_field if run.discovery else run.pred_field)))


def _read_field_class_ids(dataset: fo.Dataset, field: str, is_label_field: bool) -> dict[str, int]:
    """Return class name -> id, from the field's promotion, its imported files, or FiftyOne's class lists."""
    if field in promoted.list_promoted_fields(dataset):
        return promoted.read_promotion(dataset, field).class_ids
    names = fields.read_categories(dataset, field) or enumerate_classes(dataset.classes.get(field, []), 0)
    if not names and is_label_field:
        names = fields.read_dataset_categories(dataset, field)
    # Of two ids with one name, the larger is used: Roboflow's COCO files repeat a class as the supercategory 0.
    return {names[key]: int(key) for key in sorted(filter(is_number, names), key=int) if names[key]}


def _read_declared_ids(context: RunContext) -> list[dict[str, int]]:
    """Return class name -> id for the labels, a `known_classes` file and the detector, where they have ids."""
    run = context.run
    label_ids = _read_field_class_ids(context.dataset, run.gt_field, True) if run.gt_field else {}
    # `discover` stores the ids of a `known_classes` file in the info of the run's own field.
    other_fields = filter(None, (run.pred_field, run.discovery.known_field if run.discovery else None))
    other_ids = [_read_field_class_ids(context.dataset, field, False) for field in other_fields]
    sources = [
        {name: class_id for name, class_id in ids.items() if not run.prefilter.is_unknown(name)} for ids in other_ids
    ]
    return list(filter(None, [label_ids, *sources]))


def list_classes(context: RunContext) -> list[str]:
    """Return every class of the labels and of the detector, each in id order. The labels' come first."""
    run = context.run
    dataset = context.dataset
    # A reviewer, not the detector, named the boxes that are accepted as novel.
    detections = context.boxes[~get_verdict_mask(context.boxes.attrs["verdict"], "is_novel")]
    class_lists: list[Iterable[str]] = []
    for field in _get_source_fields(run):
        is_label_field = field == run.gt_field
        class_ids = _read_field_class_ids(dataset, field, is_label_field)
        field_lists = [
            sorted(class_ids, key=class_ids.__getitem__),
            dataset.classes.get(field, []),
            list(fields.read_categories(dataset, field).values()),
            sorted(set(context.truth.boxes.label if is_label_field else detections.label)),
        ]
        class_lists += field_lists
    names = merge_class_lists([*class_lists, dataset.default_classes, run.known_order])
    return [name for name in names if not run.prefilter.is_unknown(name)]


def read_class_ids(context: RunContext) -> tuple[dict[str, int], dict[str, int]]:
    """Return the ids of the primary class list, and those that the other lists give, spelled as in `list_classes`.

    The primary list is the first of `_read_declared_ids` that has a known class.
    """
    classes = list_classes(context)
    sources = [
        dict(zip(respell_labels(class_ids, classes), class_ids.values(), strict=True))
        for class_ids in _read_declared_ids(context)
    ]
    sources.sort(key=lambda class_ids: not is_in_classes(to_object_array(class_ids), context.run.known_classes).any())
    primary, *others = sources or [{}]
    return primary, dict(ChainMap(*others))


def list_known_classes(context: RunContext) -> list[str]:
    """Return the run's known classes, or else the detector's labels, in the ground truth's spelling if it has them."""
    run = context.run
    if not run.known_classes and not run.discovery:
        return sorted(set(context.boxes.label[context.predictions.context.known]) - {""})
    classes = merge_class_lists([list_classes(context), run.known_classes])
    order = respell_labels([*(SPLITS[run.split] if run.split else run.known_order), *classes], classes)
    return [name for name in dict.fromkeys(order) if normalize_class_name(name) in run.known_classes]


def read_class_renames(context: RunContext) -> dict[str, str]:
    """Return normalized old name -> new name, from all promotions of the run's field."""
    dataset = context.dataset
    promotions = (promoted.read_promotion(dataset, field) for field in promoted.list_promoted_fields(dataset))
    run_promotions = (promotion for promotion in promotions if promotion.run.pred_field == context.run.pred_field)
    return {old: new for promotion in run_promotions for old, new in promotion.renames.items()}


def get_reviewed_classes(context: RunContext) -> StringArray:
    """Return each reviewed box's class, or "", after renames. Spellings of one class become the first that occurs."""
    renames = read_class_renames(context)
    first_spellings: dict[str, str] = {}
    names = (
        renames.get(normalize_class_name(name or ""), name or "")
        for name in context.predictions.reviewed.attrs["class"]
    )
    return to_object_array(first_spellings.setdefault(normalize_class_name(name), name) for name in names)


def list_dataset_classes(context: RunContext) -> list[str]:
    """Return the class names that were passed to `discover`, followed by the dataset's classes that are not known."""
    expected = context.run.discovery.names if context.run.discovery else ()
    novel_classes = [
        name for name in list_classes(context) if normalize_class_name(name) not in context.run.known_classes
    ]
    return list(dict.fromkeys([*expected, *novel_classes]))
