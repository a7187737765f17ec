"""A cached, read-only view of a run's current results, for the panels. It never computes embeddings."""

from dataclasses import dataclass, field
from functools import cached_property, lru_cache

import numpy as np
from bson import ObjectId

from fiftyone_dualmem.core.arrays import BoolArray, FloatArray
from fiftyone_dualmem.core.boxes import Boxes
from fiftyone_dualmem.core.defaults import DEFAULT_KEY, MAX_SELECTED_BOXES
from fiftyone_dualmem.core.errors import format_count
from fiftyone_dualmem.evaluation.api.diagnosis import fit_signal_probes
from fiftyone_dualmem.evaluation.api.evaluate import build_report
from fiftyone_dualmem.evaluation.api.methods import measure_methods
from fiftyone_dualmem.evaluation.reports.diagnosis import Diagnosis
from fiftyone_dualmem.evaluation.reports.methods import MethodComparison
from fiftyone_dualmem.evaluation.reports.report import Report
from fiftyone_dualmem.evaluation.reports.selections import BoxQuery
from fiftyone_dualmem.filtering.api.changes import (
    Columns,
    compute_filter_columns,
    compute_tag_columns,
    select_changed_columns,
)
from fiftyone_dualmem.filtering.api.context import RunContext, read_run_context
from fiftyone_dualmem.filtering.api.scores import read_current_scores
from fiftyone_dualmem.filtering.api.tag import compute_decomposition
from fiftyone_dualmem.filtering.results import Decomposition
from fiftyone_dualmem.storage import views
from fiftyone_dualmem.storage.boxes import find_sample_id
from fiftyone_dualmem.storage.runs import Run, find_run
from fiftyone_dualmem.storage.sample import sample_image_ids
from fiftyone_dualmem.storage.selection import (
    SampleCollection,
    SampleSelection,
    can_hide_boxes,
    get_content_version,
    get_root_dataset,
)


def snapshot(samples: SampleCollection, *, key: str = DEFAULT_KEY, all_boxes: bool = False) -> "Snapshot":
    """Return a run's current results on a collection, without recomputing or writing anything.

    A view from `Snapshot.select_boxes` is replaced by the view from which its boxes were selected.

    Args:
        samples: a dataset or a view.
        key: the run's name.
        all_boxes: whether to ignore the view's label filters. A filter's metrics need all boxes.

    Example:
        ```python
        results = dm.snapshot(dataset.match_tags("test"))
        ```
    """
    view = views.get_source_view(samples)
    is_widened = all_boxes and can_hide_boxes(view)
    return _get_cached_snapshot(Snapshot(view, find_run(samples, key), get_content_version(view), is_widened))


@dataclass(frozen=True)
class Snapshot:
    """Lazily computed results of one run, on one version of a view's content."""

    view: SampleCollection = field(compare=False)  # as the user passed it
    run: Run
    version: tuple[object, ...]
    is_widened: bool = False

    @cached_property
    def samples(self) -> SampleCollection:
        """The collection on which the results are computed."""
        return views.drop_label_filters(self.view) if self.is_widened else views.refresh_view(self.view)

    @cached_property
    def _sampled_ids(self) -> list[ObjectId] | None:
        return sample_image_ids(SampleSelection(self.samples), self.run.pred_field, self.run.gt_field)

    @cached_property
    def inputs(self) -> RunContext:
        """The run's context. A large collection is reduced to a seeded sample of its images."""
        return read_run_context(self.samples, self.run, only=self._sampled_ids)

    @property
    def caveat(self) -> str:
        """A note on how the evaluated boxes differ from those of the user's view."""
        parts = []
        hidden_count = int((~self.inputs.predictions.visible).sum())
        if self.is_widened:
            counted = "the whole dataset" if self.inputs.scope.is_full_dataset else "its images without label filters"
            parts.append(f"The view hides boxes. These metrics count all the boxes of {counted}.")
        elif hidden_count:
            parts.append(
                f"The view hides {format_count(hidden_count, 'box')} of these images, and these metrics exclude them."
            )
        if self._sampled_ids is not None:
            images = format_count(len(self._sampled_ids), "image")
            parts.append(f"This panel shows a seeded sample of {images}. The evaluation uses all images.")
        return " ".join(parts)

    def _count_stale(self, columns: Columns) -> int:
        return len(select_changed_columns(self.inputs, columns).boxes)

    @cached_property
    def stale_tags(self) -> int:
        """The number of boxes whose stored tag differs from the tag that the current labels give."""
        self.inputs.require_unknowns()
        return self._count_stale(compute_tag_columns(self.inputs))

    @cached_property
    def _scores(self) -> FloatArray:
        return read_current_scores(self.inputs)

    @cached_property
    def stale_marks(self) -> int:
        """The number of boxes whose stored attributes `apply_filter` would change."""
        return self._count_stale(compute_filter_columns(self.inputs, self._scores))

    @cached_property
    def decomposition(self) -> Decomposition:
        return compute_decomposition(self.inputs)

    @cached_property
    def report(self) -> Report:
        return build_report(self.inputs, self._scores)

    @cached_property
    def budget_descriptions(self) -> dict[float, str]:
        """A description of the effect of each alpha on the slider."""
        return self.report.describe_budgets()

    def get_diagnosis(self, compute: bool = False) -> Diagnosis:
        """Return the diagnosis. It is not cached, because an operator may finish a pending probe at any time."""
        return fit_signal_probes(self.inputs, np.ones(len(self.inputs.scope.images), dtype=bool), False, compute)

    def get_method_comparison(self) -> MethodComparison | None:
        """Return the cached comparison on this view's images, calibrated on images from the full dataset."""
        combined, sampled_mask = self._calibration_context
        image_mask = (
            np.where(combined.held_out, combined.scope.contains_ids(self.inputs.scope.images.id), sampled_mask)
            & combined.complete
        )
        return measure_methods(combined, read_current_scores(combined), image_mask, False, compute=False)

    @cached_property
    def _calibration_context(self) -> tuple[RunContext, BoolArray]:
        """The context of this view's images plus the dataset's image sample, and the mask of that sample."""
        dataset_snapshot = snapshot(self.inputs.dataset.view(), key=self.run.key)
        if dataset_snapshot._sampled_ids is None or self.inputs.scope.is_full_dataset:
            return dataset_snapshot.inputs, np.ones(len(dataset_snapshot.inputs.scope.images), dtype=bool)
        combined = read_run_context(
            dataset_snapshot.samples, self.run, only=[*dataset_snapshot._sampled_ids, *self.inputs.scope.images.id]
        )
        return combined, combined.scope.contains_ids(dataset_snapshot._sampled_ids)

    def select_boxes(self, query: BoxQuery) -> tuple[SampleCollection, int]:
        """Return a patches view of at most `MAX_SELECTED_BOXES` matching boxes, and the number of matches."""
        boxes = self._get_scored_boxes(query)
        ids = boxes.attrs["id"][query.get_mask(boxes)]
        selects_entire_tag = query.tag is not None and len(ids) == np.count_nonzero(self.inputs.tags.tag == query.tag)
        label_ids = None if selects_entire_tag else list(ids[:MAX_SELECTED_BOXES])
        return views.build_selection_view(
            self.view, self.samples, self.run, label_ids, query.tag, self._sampled_ids
        ), len(ids)

    def _get_scored_boxes(self, query: BoxQuery) -> Boxes:
        """Return the boxes that `query` selects from, with the `score` attribute to which its range refers."""
        if query.probe is not None:
            diagnosis = self.get_diagnosis()
            return diagnosis.boxes.with_attrs(score=diagnosis.probes[query.probe].scores)
        if query.method is not None and (comparison := self.get_method_comparison()):
            return comparison.boxes.with_attrs(score=comparison.scores[query.method])
        boxes = self.report.evaluation_set.boxes if query.held_out else self.decomposition.boxes
        if query.alpha is None:
            return boxes
        fitted_filter = self.inputs.require_filter().with_alpha(query.alpha)
        margins = fitted_filter.compute_margins(boxes, boxes.attrs["score"])
        return boxes.with_attrs(score=np.where(boxes.get_flag("cut"), np.finfo(float).max, margins))

    def select_unknowns(self) -> SampleCollection:
        """Return a patches view of the run's unknown boxes on the sampled images."""
        return views.build_selection_view(self.view, self.samples, self.run, None, images=self._sampled_ids)

    def select_box(self, label_id: str) -> SampleCollection:
        """Return a patches view of one box, which may be outside this view."""
        dataset = get_root_dataset(self.view)
        sample_id = find_sample_id(dataset, self.run.pred_field, label_id)
        return views.build_selection_view(self.view, dataset, self.run, [label_id], images=[sample_id])


@lru_cache(maxsize=3)
def _get_cached_snapshot(new_snapshot: Snapshot) -> Snapshot:
    """Return the cached snapshot that equals `new_snapshot`, with its computed properties."""
    return new_snapshot
