"""The data that a step reads for a run: predictions, labels, embeddings and the filter. Only caches are written."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache

import fiftyone as fo
import numpy as np
from bson import ObjectId

from fiftyone_dualmem.core.arrays import Array, BoolArray, FloatArray, IntArray, indices_to_mask
from fiftyone_dualmem.core.box_features import BoxFeatures
from fiftyone_dualmem.core.boxes import Boxes
from fiftyone_dualmem.core.errors import (
    MissingPrerequisiteError,
    StaleResultError,
)
from fiftyone_dualmem.core.hashing import hash_values
from fiftyone_dualmem.core.matching import GroundTruth, MatchResults
from fiftyone_dualmem.filtering.model import Filter
from fiftyone_dualmem.io.image_statistics import compute_file_statistics
from fiftyone_dualmem.models.encoders import DETECTOR_QUERY_CRITIC, Critic
from fiftyone_dualmem.storage import cache, runs
from fiftyone_dualmem.storage.embeddings import EmbeddingStore
from fiftyone_dualmem.storage.fields import has_sampled_attribute
from fiftyone_dualmem.storage.labels import Labels
from fiftyone_dualmem.storage.predictions import Predictions, read_predictions
from fiftyone_dualmem.storage.runs import Run
from fiftyone_dualmem.storage.sample import sample_image_ids
from fiftyone_dualmem.storage.scenes import compute_scene_keys
from fiftyone_dualmem.storage.selection import SampleCollection, SampleSelection

_MIN_CACHED_IMAGE_COUNT = 2000  # fewer images are decoded again within seconds
_PIXEL_STATISTICS_IMAGE_COUNT = 100


@dataclass(frozen=True, eq=False)
class RunContext:
    run: Run  # with the settings that the step will store
    predictions: Predictions
    embeddings: EmbeddingStore
    labels: Labels
    new_filter: Filter | None = None  # replaces the stored filter

    @property
    def scope(self) -> SampleSelection:
        return self.predictions.scope

    @property
    def dataset(self) -> fo.Dataset:
        return self.scope.dataset

    @property
    def boxes(self) -> Boxes:
        return self.predictions.boxes

    @property
    def truth(self) -> GroundTruth:
        return self.labels.truth

    def with_visible_mask(self, visible_mask: BoolArray | bool) -> "RunContext":
        return replace(self, predictions=self.predictions.with_visible_mask(visible_mask))

    def with_run(self, run: Run) -> "RunContext":
        """Return a copy with `run`, which must have the same pre-filter and tag settings."""
        return replace(self, run=run)

    def with_filter(self, fitted_filter: Filter) -> "RunContext":
        return replace(self, run=self.run.with_filter(fitted_filter), new_filter=fitted_filter)

    @cached_property
    def filter(self) -> Filter | None:
        """The run's filter. Raises `StaleResultError` if it was fitted with other settings."""
        fitted_filter = self.new_filter or read_filter(self.dataset, self.run)
        return fitted_filter and require_matching_filter(fitted_filter, self.run)

    def require_filter(self) -> Filter:
        if self.filter is None:
            raise make_missing_filter_error(self.run)
        return self.filter

    def require_truth(self) -> None:
        if self.run.gt_field is None:
            raise MissingPrerequisiteError(
                f"The run {self.run.key!r} has no ground truth yet.", hint="Run `tag_unknowns` first."
            )

    def require_unknowns(self) -> None:
        self.predictions.require_unknowns(self.run)

    @cached_property
    def tags(self) -> MatchResults:
        """The ground-truth matches of the visible unknown boxes."""
        tags = self.labels.tags
        unknown_mask = self.predictions.unknown
        return MatchResults(np.where(unknown_mask, tags.tag, ""), np.where(unknown_mask, tags.match, -1), tags.iou)

    def get_matched_values(self, column: Array) -> Array:
        """Return the value of a ground-truth column for each box's matched object, or None if it is unmatched."""
        return np.append(column.astype(object), [None])[self.tags.match]

    @property
    def complete(self) -> BoolArray:
        """Image mask: the image has predictions and exhaustive labels."""
        return self.truth.complete & self.predictions.predicted

    @cached_property
    def critics(self) -> tuple[Critic, ...]:
        """The run's critics, and the detector's query embeddings if they were imported."""
        if has_sampled_attribute(self.dataset, self.run.pred_field, DETECTOR_QUERY_CRITIC.name):
            return self.run.with_critic(DETECTOR_QUERY_CRITIC).critics
        return self.run.critics

    def get_calibration_keys(self, search_mask: BoolArray) -> IntArray:
        """Return each image's key as the filter stored it. Renamed copies are found only within `search_mask`."""
        fitted_filter = self.require_filter()
        selection = self.scope
        if search_mask.sum() < _MIN_CACHED_IMAGE_COUNT:
            return fitted_filter.resolve_image_keys(selection.images.path, selection.keys, search_mask)
        cache_key = f"calibration_keys_{hash_values(selection.keys, search_mask, fitted_filter.examples.images.id)}"
        if (cached := cache.read_arrays(self.dataset, cache_key)) is None:
            cached = {"keys": fitted_filter.resolve_image_keys(selection.images.path, selection.keys, search_mask)}
            cache.write_arrays(self.dataset, cache_key, cached)
        return cached["keys"]

    def get_owner_keys(self, box_indices: IntArray) -> IntArray:
        """Return each image's group id, by which the scorer recognizes its training scenes, for `box_indices`."""
        search_mask = indices_to_mask(len(self.scope.images), self.boxes.image_index[box_indices])
        return self.require_filter().get_group_ids(self.get_calibration_keys(search_mask))

    def find_scenes(self, image_mask: BoolArray) -> IntArray:
        """Return each image's scene key, consistent with the filter's. Only the images in `image_mask` are decoded."""
        if self.filter is None:
            return compute_scene_keys(self.scope, self.run.scene_field, image_mask)
        indices = self.filter.find_calibration_indices(self.get_calibration_keys(image_mask))
        calibration_scenes = self.filter.calibration_scenes
        new_keys = compute_scene_keys(self.scope, self.run.scene_field, image_mask & (indices < 0), calibration_scenes)
        return np.where(indices < 0, new_keys, calibration_scenes.key[indices])

    @cached_property
    def scenes(self) -> IntArray:
        """Each image's scene key, from `find_scenes` on the labeled images."""
        return self.find_scenes(self.labels.labeled)

    @property
    def held_out(self) -> BoolArray:
        """Image mask: neither the image nor, if it is labeled, another image of its scene calibrated the filter."""
        if self.filter is None:
            return np.ones(len(self.scope.images), dtype=bool)
        return ~np.isin(self.scenes, self.filter.calibration_scenes.key)

    def compute_features(
        self, critic: Critic, rows: IntArray, keys: IntArray | None = None, query: bool = False
    ) -> BoxFeatures:
        """Return the features of `rows`. `keys` overrides the images' group ids; `query` adds query embeddings."""
        queries = self.embeddings.read_embeddings(DETECTOR_QUERY_CRITIC, rows) if query else None
        keys = self.scope.keys if keys is None else keys
        embeddings = self.embeddings.read_embeddings(critic, rows)
        return self.predictions.context.compute_features(
            rows, embeddings, critic.appearance_feature_count, keys, queries
        )

    def compute_pixel_statistics(self, rows: IntArray) -> FloatArray:
        """Return the pixel statistics of a deterministic sample of the images of `rows`, without unreadable ones."""
        keys = self.scope.keys
        indices = np.unique(self.boxes.image_index[rows])
        indices = indices[np.argsort(keys[indices], kind="stable")[:_PIXEL_STATISTICS_IMAGE_COUNT]]
        paths = self.scope.images.path
        statistics = np.array([compute_file_statistics(paths[index], int(keys[index])) for index in indices]).reshape(
            -1, 4
        )
        return statistics[~np.isnan(statistics[:, 0])]

    def get_sampled_mask(self) -> BoolArray:
        """Return the mask of the images in the sample that probes and panels use."""
        ids = sample_image_ids(self.scope, self.run.pred_field, self.run.gt_field)
        return np.ones(len(self.scope.images), dtype=bool) if ids is None else self.scope.contains_ids(ids)


def read_run_context(
    samples: SampleCollection | SampleSelection,
    run: Run,
    only: Sequence[str | ObjectId] | None = None,
    proposals: bool = False,
) -> RunContext:
    """Read a run's data. `only` restricts it to these sample ids. For `proposals`, see `read_predictions`."""
    selection = samples if isinstance(samples, SampleSelection) else SampleSelection(samples, only)
    predictions, embeddings = read_predictions(selection, run, proposals)
    return RunContext(run, predictions, embeddings, Labels(selection, run, predictions.context.boxes))


def read_filter(dataset: fo.Dataset, run: Run) -> Filter | None:
    """Return the run's stored filter at the run's budget, or None if it has none."""
    if run.filter_id is None or run.budget is None:
        return None
    return replace(_load_stored_filter(dataset.name, run.key, run.filter_id), budget=run.budget)


@lru_cache(maxsize=2)
def _load_stored_filter(dataset_name: str, key: str, _filter_id: int) -> Filter:
    """Parse a run's filter. `_filter_id` is only part of the cache key."""
    data = runs.read_filter_bytes(fo.load_dataset(dataset_name), key)
    return Filter.from_bytes(data, f"The filter of the run {key!r}")


def require_matching_filter(fitted_filter: Filter, run: Run) -> Filter:
    """Return `fitted_filter`, or raise if its pre-filter or known classes differ from the run's."""
    if fitted_filter.prefilter != run.prefilter:
        difference = "another `unknown_label`, `top_k` or `min_confidence`"
    elif fitted_filter.known_classes != run.known_classes:
        difference = "other known classes"
    else:
        return fitted_filter
    raise StaleResultError(
        f"The filter of the run {run.key!r} was fitted for {difference}.", hint="Run `fit_filter` again."
    )


def make_missing_filter_error(run: Run) -> MissingPrerequisiteError:
    return MissingPrerequisiteError(
        f"The run {run.key!r} has no filter yet.", hint="Run `fit_filter` first, or pass `filter` to `apply_filter`."
    )
