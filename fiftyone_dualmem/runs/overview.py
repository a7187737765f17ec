"""Dataset metadata that needs no collection scan, for the choices in operator forms and CLI commands."""

from dataclasses import dataclass

import fiftyone as fo

from fiftyone_dualmem.annotation.servers import list_sent_queues
from fiftyone_dualmem.filtering.api.context import read_filter
from fiftyone_dualmem.storage import fields, promoted, views
from fiftyone_dualmem.storage.lock import describe_lock_owner
from fiftyone_dualmem.storage.runs import Run, find_run, find_unused_key, read_or_create_run, read_runs
from fiftyone_dualmem.storage.selection import SampleCollection, can_hide_boxes, get_root_dataset, list_detection_fields


def overview(samples: SampleCollection) -> "Overview":
    """Return the fields, runs, labels and tags of a collection's dataset. Each is read on access.

    Args:
        samples: a dataset or a view.

    Example:
        ```python
        contents = dm.overview(dataset)
        ```
    """
    return Overview(samples)


@dataclass(frozen=True)
class Overview:
    samples: SampleCollection

    @property
    def dataset(self) -> fo.Dataset:
        return get_root_dataset(self.samples)

    @property
    def is_empty(self) -> bool:
        return self.dataset._sample_collection.find_one({}, []) is None

    @property
    def hides_boxes(self) -> bool:
        """Whether the collection may hide some boxes of its images."""
        return can_hide_boxes(self.samples)

    @property
    def is_panel_selection(self) -> bool:
        """Whether the collection is a view of the boxes that were selected in a panel."""
        return views.get_source_view(self.samples) is not self.samples

    def get_source_view(self) -> SampleCollection:
        """Return the view from which a panel's selection was made, or else the collection itself."""
        return views.refresh_view(views.get_source_view(self.samples))

    def renew_patches(self) -> bool:
        """Regenerate the collection if it is a stale patches view (a copy of the boxes). Return whether it was."""
        return views.renew_patches(self.samples)

    @property
    def lock_owner(self) -> str | None:
        """A description of the job that holds the dataset's write lock, or None."""
        return describe_lock_owner(self.dataset.name)

    @property
    def detection_fields(self) -> list[str]:
        return list_detection_fields(self.dataset)

    @property
    def promoted_fields(self) -> list[str]:
        return promoted.list_promoted_fields(self.dataset)

    @property
    def sent_queues(self) -> list[str]:
        return list_sent_queues(self.dataset)

    @property
    def runs(self) -> dict[str, Run]:
        return {run.key: run for run in read_runs(self.dataset)}

    def get_run(self, key: str) -> Run:
        return find_run(self.dataset, key)

    def get_or_create_run(self, pred_field: str, key: str) -> Run:
        """Return the field's run under `key`, or a new run that is not stored."""
        return read_or_create_run(self.dataset, pred_field, key)

    def get_preset(self, run: Run) -> str | None:
        """Return the preset of the run's filter, even if the filter was fitted with other settings."""
        fitted_filter = read_filter(self.dataset, run)
        return fitted_filter.preset if fitted_filter else None

    def find_unused_key(self, *preferred_keys: str) -> str:
        """Return the first unused run key among `preferred_keys`, or else the last one with a numeric suffix."""
        return find_unused_key(self.dataset, preferred_keys)

    @property
    def sampled_tags(self) -> list[str]:
        """The sample tags of the first and the last images."""
        return fields.sample_tags(self.dataset)

    def sample_labels(self, field: str) -> set[str]:
        """Return the labels of `field` on the first images."""
        return fields.sample_labels(self.dataset, field)

    def get_categories(self, field: str) -> dict[str, str]:
        """Return class id -> name, from the files that were imported into `field`."""
        return fields.read_categories(self.dataset, field)
