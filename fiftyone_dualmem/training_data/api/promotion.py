"""Promotion: accepted classes become the labels and known classes of the next task."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import fiftyone as fo
import numpy as np

from fiftyone_dualmem.core.boxes import Boxes
from fiftyone_dualmem.core.classes import (
    assign_class_ids,
    find_class_indices,
    merge_class_lists,
    normalize_class_name,
    parse_class_list,
    respell_labels,
)
from fiftyone_dualmem.core.defaults import DEFAULT_KEY, LABEL_FIELD
from fiftyone_dualmem.core.errors import (
    ConflictError,
    InsufficientDataError,
    InvalidArgumentError,
    format_count,
    format_suggestion,
)
from fiftyone_dualmem.core.tabular import TabularResult
from fiftyone_dualmem.core.verdicts import get_verdict_mask
from fiftyone_dualmem.filtering.api.class_names import (
    list_classes,
    list_dataset_classes,
    list_known_classes,
    read_class_ids,
    read_class_renames,
)
from fiftyone_dualmem.filtering.api.context import RunContext, read_run_context
from fiftyone_dualmem.review.api.state import get_finished_mask, select_confirmed_objects
from fiftyone_dualmem.review.similar_names import find_similar_names
from fiftyone_dualmem.storage import attributes
from fiftyone_dualmem.storage.commit import Changes, ImageColumns, commit_changes
from fiftyone_dualmem.storage.commit.checksums import WriteChecksums, read_checksums
from fiftyone_dualmem.storage.commit.merge import Merge, MergeKind, plan_merge
from fiftyone_dualmem.storage.fields import require_field_name
from fiftyone_dualmem.storage.label_content import attach_source_documents
from fiftyone_dualmem.storage.lock import with_dataset_lock
from fiftyone_dualmem.storage.promoted import Promotion, list_promoted_fields, read_promotion
from fiftyone_dualmem.storage.runs import open_run
from fiftyone_dualmem.storage.selection import SampleCollection, get_root_dataset
from fiftyone_dualmem.training_data.api.coverage import count_sources, find_sources
from fiftyone_dualmem.training_data.api.labels import (
    collect_training_labels,
    has_v1_verdicts,
    read_promoted_labels,
    select_classified_boxes,
)
from fiftyone_dualmem.training_data.api.pseudo_labels import find_reliable_confidence, select_unreviewed_detections
from fiftyone_dualmem.training_data.api.quality import Quality, QualityMixin, describe_next_check_step, estimate_quality

_UNREACHABLE_CONFIDENCE = 1e30  # replaces infinity, which cannot be serialized for the App


@dataclass(frozen=True, repr=False)
class PromotionResult(QualityMixin, TabularResult):
    label_field: str
    known_classes: list[str]  # the previous classes in their order, then the new ones
    new_classes: dict[str, int]  # with the number of accepted boxes
    notes: list[str]
    quality: Quality | None  # of the finished images
    class_ids: dict[str, int]  # of every class in the user's class list, and of the new classes
    coverage: dict[str, dict[str, int]]  # class -> "labels", "detector", "review" or "none" -> number of images

    headers = ("Class", "Id", "Accepted boxes", "Images covered by", "Objects missing", "Boxes wrong")

    @property
    def summary(self) -> str:
        promoted_summary = f"Promoted {format_count(len(self.new_classes), 'class')} to the field {self.label_field!r}."
        known_summary = f"The next task knows {format_count(len(self.known_classes), 'class')}."
        quality_summaries = [self.quality.summary] if self.quality else []
        return " ".join([promoted_summary, known_summary, *quality_summaries, *self.notes])

    def rows(self) -> list[tuple[object, ...]]:
        """Return a row for each promoted class, the new ones first."""
        return [
            (
                name,
                str(self.class_ids[name]),
                f"{self.new_classes[name]:,}" if name in self.new_classes else "known",
                ", ".join(f"{source} {image_count:,}" for source, image_count in self.coverage[name].items()),
                *self.format_class_rates(name),
            )
            for name in dict.fromkeys([*self.new_classes, *self.coverage])
        ]


@with_dataset_lock
def promote(
    samples: SampleCollection,
    pred_field: str,
    *,
    label_field: str = LABEL_FIELD,
    classes: str | Sequence[str] | None = None,
    rename: Mapping[str, str] | None = None,
    known_confidence: float | None = None,
    key: str = DEFAULT_KEY,
) -> PromotionResult:
    """Copy the ground truth and the accepted boxes to `label_field`, each with its `origin`.

    A repeated call updates the copies, but keeps manual additions, edits and deletions in the field, and the index of
    every class. On a view, only its images are updated. The result has `missing` and `wrong` if they can be estimated.

    Args:
        samples: a dataset or a view.
        pred_field: the field of predicted boxes.
        label_field: the field to write.
        classes: the accepted classes to promote. By default, all.
        rename: merges classes, as in {"racket": "tennis racket"}. It is stored. Map a name to itself to keep it.
        known_confidence: the lowest confidence at which a known-class detection becomes a pseudo-label, where no labels
            cover its class. It is stored. By default, the lowest with 95% precision on the labeled images.
        key: the run's name.

    Example:
        ```python
        task2 = dm.promote(dataset, "predictions")
        print(task2.known_classes)
        ```
    """
    dataset = get_root_dataset(samples)
    previous = _read_previous_promotion(dataset, label_field, pred_field, key)
    run = previous.run if previous else open_run(samples, pred_field, key)
    context = read_run_context(samples, run, proposals=True)
    full_context = context if context.scope.is_full_dataset else read_run_context(dataset, run, proposals=True)
    if label_field == context.run.gt_field:
        raise ConflictError(
            f"{label_field!r} is the run's ground truth, which is never changed.", hint="Choose another `label_field`."
        )
    stored, has_stored_labels = read_promoted_labels(context, label_field)
    drawn = stored[~stored.get_flag("origin")]

    previous_classes = list_known_classes(full_context)
    renames = _resolve_renames(full_context, rename or {})
    added_classes = _resolve_new_classes(
        context, renames, previous_classes, classes, _list_manual_labels(context, label_field, stored)
    )
    all_classes, inactive_classes, class_ids = _assign_classes(
        full_context, previous, previous_classes, added_classes, renames, not context.scope.is_full_dataset
    )
    is_auto_threshold = known_confidence is None and (previous is None or previous.is_gated)
    if known_confidence is None:
        known_confidence = (
            previous.known_confidence if previous and not is_auto_threshold else find_reliable_confidence(full_context)
        )
    promotion = Promotion(
        context.run,
        all_classes,
        min(float(known_confidence), _UNREACHABLE_CONFIDENCE),
        renames,
        inactive_classes,
        is_auto_threshold,
        class_ids,
    )
    boxes, is_covered = collect_training_labels(context, promotion, drawn)
    is_covered |= drawn.count_per_image() > 0

    were_edited = has_v1_verdicts(context, label_field)
    boxes = attach_source_documents(dataset, context.run.gt_field, boxes)
    merge = plan_merge(
        context.scope,
        label_field,
        boxes,
        is_covered | has_stored_labels,
        MergeKind.COPIES,
        True,
        were_edited=were_edited,
    )
    is_emptied = has_stored_labels & ~is_covered & (merge.removed.count_per_image() == merge.stored_counts)
    is_written = (is_covered | has_stored_labels) & ~is_emptied
    has_added_boxes = (boxes.count_per_image(boxes.attrs["origin"] != "ground_truth") + drawn.count_per_image()) > 0
    partial = {"partial": (~context.truth.complete | has_added_boxes)[is_written]}
    changes = Changes(
        merges=[replace(merge, emptied=is_emptied, changed=merge.changed | is_emptied)],
        field_info={label_field: promotion.info},
        classes={label_field: all_classes},
        image_columns=[ImageColumns(label_field, context.scope.images.id[is_written], partial, attributes.PARTIAL)],
        requires_persistence=True,
    )
    commit_changes(dataset, changes)

    accepted = Counter(boxes.label[np.isin(boxes.attrs["origin"], ["review", "model"])])
    counts = {name: accepted[name] for name in respell_labels(added_classes, all_classes)}
    is_finished = get_finished_mask(full_context) & full_context.scope.contains_ids(context.scope.images.id)
    promoted_boxes, has_field = read_promoted_labels(full_context, label_field)
    quality = estimate_quality(full_context, label_field, promotion, promoted_boxes, is_finished)
    sources = find_sources(full_context, promotion.trained_classes, promoted_boxes, promotion.known_confidence)
    coverage = count_sources(
        sources[has_field & full_context.scope.contains_ids(context.scope.images.id)], promotion.trained_classes
    )
    notes = _format_notes(context, promotion, added_classes, merge)
    if quality is None or quality.is_lower_bound:
        notes.append(describe_next_check_step(full_context, label_field, promotion))
    return PromotionResult(label_field, all_classes, counts, notes, quality, class_ids, coverage)


def _resolve_renames(context: RunContext, renames: Mapping[str, str]) -> dict[str, str]:
    accepted = set(map(normalize_class_name, select_classified_boxes(context, {}).label))
    for name, target in renames.items():
        if normalize_class_name(name) not in accepted:
            raise InvalidArgumentError(
                f"`rename` has the class {name!r}, but no box was accepted as {name!r}.",
                hint=format_suggestion(normalize_class_name(name), accepted),
            )
        if not target.strip():
            raise InvalidArgumentError(f"`rename` maps {name!r} to an empty name.")
    return {
        **read_class_renames(context),
        **{normalize_class_name(name): target.strip() for name, target in renames.items()},
    }


def _read_previous_promotion(dataset: fo.Dataset, field: str, pred_field: str, key: str) -> Promotion | None:
    require_field_name(dataset, field)
    if not dataset.has_sample_field(field):
        return None
    if field in list_promoted_fields(dataset):
        previous = read_promotion(dataset, field)
        if (previous.run.key, previous.run.pred_field) == (key, pred_field):
            return previous
        open_run(dataset, pred_field, key)  # raises a more specific error for a mistyped key
    raise ConflictError(f"The dataset already has a field {field!r}.", hint="Choose another `label_field`.")


def _list_manual_labels(context: RunContext, field: str, stored: Boxes) -> list[str]:
    """Return the labels of the boxes that were drawn into `field`, and of the accepted boxes that were edited there."""
    if not len(stored):
        return []
    written, stored_checksums = read_checksums(context.scope, field)
    is_edited = stored_checksums.astype(bool)[stored.image_index] & ~np.isin(
        WriteChecksums.from_boxes(stored).label_keys, written.label_keys
    )
    is_manual = ~stored.get_flag("origin") | (is_edited & np.isin(stored.attrs["origin"], ["review", "model"]))
    return sorted(set(stored.label[is_manual]) - {""})


def _resolve_new_classes(
    context: RunContext,
    renames: dict[str, str],
    previous_classes: list[str],
    requested_classes: str | Sequence[str] | None,
    manual_labels: list[str],
) -> list[str]:
    """Return the classes to promote, in the ground truth's spelling, or else in the reviewers'."""
    classified = select_classified_boxes(context, renames)
    spellings = {normalize_class_name(name): name for name in [*manual_labels, *sorted(classified.label)]}
    classes = merge_class_lists([list_classes(context), previous_classes, spellings.values()])
    novel = respell_labels(
        [*classified.label[get_verdict_mask(classified.attrs["verdict"], "is_novel")], *manual_labels], classes
    )
    accepted = sorted(
        set(novel) - set(respell_labels(previous_classes, classes)), key=lambda name: (normalize_class_name(name), name)
    )
    selected_classes = (
        accepted
        if requested_classes is None
        else list(dict.fromkeys(respell_labels(parse_class_list(requested_classes), classes)))
    )
    if missing_classes := [name for name in selected_classes if name not in accepted]:
        hint = format_suggestion(normalize_class_name(missing_classes[0]), map(normalize_class_name, accepted))
        raise InvalidArgumentError(
            f"{missing_classes[0]!r} in `classes` is not a new class with an accepted box.", hint=hint
        )
    if not selected_classes:
        raise InsufficientDataError(
            "There is no new class to promote.", hint="Accept some queued boxes with a class name first."
        )
    return selected_classes


def _assign_classes(
    context: RunContext,
    previous: Promotion | None,
    previous_classes: list[str],
    added_classes: list[str],
    renames: dict[str, str],
    keep_all: bool,
) -> tuple[list[str], tuple[str, ...], dict[str, int]]:
    """Return the `classes`, `vacant` and `class_ids` of a promotion. Previous classes keep their index and id."""
    primary_ids, secondary_ids = read_class_ids(context)
    trained = [*previous_classes, *added_classes]
    if previous is None:
        discovery = context.run.discovery
        # Without a `known_classes` argument, the next task has the user's whole class list, in its order.
        dataset_classes = (
            sorted(primary_ids, key=primary_ids.__getitem__) if discovery and not discovery.known_are_listed else []
        )
        classes = merge_class_lists([dataset_classes, trained])
        class_ids = assign_class_ids(classes, primary_ids, secondary_ids if primary_ids else {})
    else:
        trained += previous.trained_classes if keep_all else []
        trained = list(
            dict.fromkeys(
                respell_labels(trained, merge_class_lists([previous.class_ids, previous_classes, added_classes]))
            )
        )
        classes = list(previous.classes)
        fixed_ids = dict(previous.class_ids)
        for index, name in enumerate(classes):
            new_name = respell_labels([renames.get(normalize_class_name(name), name)], trained)[0]
            if name not in trained and find_class_indices([new_name], classes)[0] < 0:
                classes[index] = new_name
                if new_name not in fixed_ids:
                    fixed_ids[new_name] = fixed_ids.pop(name)
        classes += [name for name in trained if name not in classes]
        class_ids = assign_class_ids(classes, fixed_ids, secondary_ids | primary_ids)
    return classes, tuple(name for name in classes if name not in trained), class_ids


def _format_notes(context: RunContext, promotion: Promotion, added_classes: list[str], merge: Merge) -> list[str]:
    confirmed_objects = select_confirmed_objects(context.predictions.reviewed)
    pseudo_label_count = int((merge.boxes.attrs["origin"] == "detector").sum())
    unchecked = select_unreviewed_detections(context)
    is_copied = context.labels.labeled | (confirmed_objects.count_per_image() > 0)
    is_uncertain = (unchecked.confidence < promotion.known_confidence) & is_copied[unchecked.image_index]
    templates = (
        (
            pseudo_label_count,
            "known box",
            "Used {} from the detector as pseudo-labels, where no labels cover their class.",
        ),
        (is_uncertain.sum(), "known box", "Left out {} of low confidence; `complete_classes` queues them."),
        (
            (~confirmed_objects.get_flag("class") & ~confirmed_objects.get_flag("lacks_box")).sum(),
            "reviewed object",
            "Left out {} without a class.",
        ),
        (confirmed_objects.get_flag("lacks_box").sum(), "object", "Left out {} with a bad box."),
        (merge.edits_kept, "box", "Kept the manual edits or deletions of {} in the field."),
    )
    notes = [
        template.format(format_count(int(box_count), noun)) for box_count, noun, template in templates if box_count
    ]
    dataset_classes = list_dataset_classes(context)
    for name in added_classes:
        others = [other for other in [*dataset_classes, *promotion.trained_classes] if other != name]
        if normalize_class_name(name) not in {*promotion.renames, *map(normalize_class_name, dataset_classes)} and (
            similar_names := find_similar_names(name, others)
        ):
            notes.append(
                f"Is {name!r} the same as {similar_names[0]!r}? "
                f"If so, pass `rename={{{name!r}: {similar_names[0]!r}}}`."
            )
    return notes
