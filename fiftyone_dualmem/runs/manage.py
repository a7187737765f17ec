"""List, rename and delete runs."""

from dataclasses import dataclass

from fiftyone_dualmem.core.defaults import DEFAULT_KEY
from fiftyone_dualmem.core.errors import format_count, format_percent
from fiftyone_dualmem.core.tabular import TabularResult
from fiftyone_dualmem.filtering.api.context import make_missing_filter_error, read_filter, require_matching_filter
from fiftyone_dualmem.filtering.model import Filter
from fiftyone_dualmem.models.encoders import ZERO_SHOT_CRITIC
from fiftyone_dualmem.storage.commit import run_records
from fiftyone_dualmem.storage.lock import with_dataset_lock
from fiftyone_dualmem.storage.runs import Run, find_run, read_runs
from fiftyone_dualmem.storage.selection import SampleCollection, get_root_dataset


@dataclass(frozen=True, repr=False)
class RunList(TabularResult):
    runs: list[Run]
    headers = ("Key", "Predictions", "Ground truth", "Known classes", "Embeddings", "Budget")

    @property
    def summary(self) -> str:
        return f"The dataset has {format_count(len(self.runs), 'DualMem run')}."

    def rows(self) -> list[tuple[str, ...]]:
        return [
            (
                run.key,
                run.pred_field,
                run.gt_field or "-",
                run.split or str(len(run.known_classes)),
                ", ".join(critic.name for critic in run.critics) or "-",
                format_percent(run.budget.alpha) if run.budget else "discovery" if run.discovery else "no filter",
            )
            for run in self.runs
        ]


def list_runs(samples: SampleCollection) -> RunList:
    """Return the dataset's runs, with their fields, embeddings and budgets.

    Args:
        samples: a dataset or a view.

    Example:
        ```python
        print(dm.list_runs(dataset))
        ```
    """
    return RunList(read_runs(samples))


def get_filter(samples: SampleCollection, key: str = DEFAULT_KEY) -> Filter:
    """Return a run's stored filter.

    Args:
        samples: a dataset or a view.
        key: the run's name.

    Example:
        ```python
        dm.get_filter(dataset).save("filter.safetensors")
        ```
    """
    run = find_run(samples, key)
    if (fitted_filter := read_filter(get_root_dataset(samples), run)) is None:
        raise make_missing_filter_error(run)
    return require_matching_filter(fitted_filter, run)


@with_dataset_lock
def rename_run(samples: SampleCollection, key: str, new_key: str) -> None:
    """Rename a run, with its attributes, saved views and workspace, and update the fields promoted from it.

    Args:
        samples: a dataset or a view.
        key: the run's name.
        new_key: its new name.

    Example:
        ```python
        dm.rename_run(dataset, "dualmem", "prob")
        ```
    """
    run_records.rename_run(get_root_dataset(samples), find_run(samples, key), new_key)


@with_dataset_lock
def delete_run(samples: SampleCollection, key: str, *, vectors: bool = False) -> None:
    """Delete a run, with its filter, attributes, saved views and workspace. No box is deleted.

    Args:
        samples: a dataset or a view.
        key: the run's name.
        vectors: also delete its embeddings, unless another run uses them. They are slow to recompute.

    Example:
        ```python
        dm.delete_run(dataset, "trial")
        ```
    """
    run = find_run(samples, key)
    sibling_runs = [
        sibling for sibling in read_runs(samples) if sibling.key != key and sibling.pred_field == run.pred_field
    ]
    shared_critics = {critic for sibling in sibling_runs for critic in sibling.critics}
    unused_critics = set(run.critics) - shared_critics
    if not sibling_runs:
        unused_critics.add(ZERO_SHOT_CRITIC)
    run_records.delete_run(get_root_dataset(samples), run, unused_critics if vectors else ())
