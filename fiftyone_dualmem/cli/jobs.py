"""Imports a command's files into a dataset and runs its task. A validation error leaves the dataset unchanged."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import count
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar
from uuid import uuid4

import fiftyone as fo

import fiftyone_dualmem as dm
from fiftyone_dualmem.cli.application import print_result
from fiftyone_dualmem.core.arrays import to_object_array
from fiftyone_dualmem.core.boxes import Images
from fiftyone_dualmem.core.defaults import DEFAULT_KEY, GT_FIELD, PRED_FIELD
from fiftyone_dualmem.core.errors import DualMemError, InvalidArgumentError, InvalidFileError, format_names
from fiftyone_dualmem.importers.results import ImportFilesResult
from fiftyone_dualmem.io import files
from fiftyone_dualmem.io.ingest.matching import select_images
from fiftyone_dualmem.storage.database_errors import translate_database_error

if TYPE_CHECKING:
    from fiftyone_dualmem.filtering.model import Filter

_Result = TypeVar("_Result")
Importer = Callable[..., ImportFilesResult]
"""`import_files` with all arguments bound except the dataset and `dry_run`."""


@dataclass
class Job:
    dataset: fo.Dataset
    imports: ImportFilesResult
    notes: list[str] = field(default_factory=list)
    key: str = DEFAULT_KEY

    def __post_init__(self) -> None:
        self.notes += [
            f"{result.field}: {warning}: {details}."
            for result in self.imports.done
            for warning, details in result.list_warnings()
        ]
        self.notes += self.imports.image_notes
        self.samples = self.dataset  # this job's images: the dataset may also contain those of previous jobs
        if len(self.imports.image_ids) < len(self.dataset):
            self.samples = self.dataset.select(self.imports.image_ids)

    @property
    def gt_field(self) -> str | None:
        return GT_FIELD if self.dataset.has_sample_field(GT_FIELD) else None

    def select_predicted_images(self) -> None:
        """Restrict `samples` to the images that the predictions file lists."""
        paths = self.imports.done[-1].image_paths
        if 0 < len(paths) < len(self.imports.image_ids):
            self.samples = self.dataset.select_by("filepath", paths)

    def read_listed_images(self, path: Path | None) -> list[str] | None:
        """Return the image names in the list file `path`, and add a note for those that match no sample."""
        if path is None:
            return None
        if not (names := files.read_lines(path)):
            raise InvalidFileError(f"{path} lists no images.")
        paths = to_object_array(self.samples.values("filepath"))
        _, unmatched = select_images(names, Images(paths, paths, paths[:, None]), str(path))
        if unmatched:
            self.notes.append(f"{path.name} lists images that were not found: {format_names(unmatched)}.")
        return names

    def choose_run(self, fitted_filter: "Filter", alpha: float | None) -> None:
        """Set `key` to the first run that can store the loaded filter without replacing another filter."""
        stored_runs = dm.overview(self.dataset).runs
        budget = fitted_filter.budget if alpha is None else fitted_filter.with_alpha(alpha).budget
        for key in (DEFAULT_KEY if n == 1 else f"{DEFAULT_KEY}_{n}" for n in count(1)):
            run = stored_runs.get(key)
            if run is None:
                break
            is_same = run.filter_id == fitted_filter.version and (run.budget == budget or self.samples is self.dataset)
            if run.pred_field == PRED_FIELD and (run.filter_id is None or is_same):
                break
        if key != DEFAULT_KEY:
            self.notes.append(f"The dataset has another filter or budget, which is kept. This one is the run {key!r}.")
        self.key = key


@contextmanager
def run_job(name: str | None, importer: Importer, task: Callable[[Job], _Result]) -> Iterator[tuple[Job, _Result]]:
    """Import the files and run `task`, in the dataset `name`, or in a temporary dataset if `name` is None."""
    dataset_name = name or f"dualmem-{uuid4().hex}"
    with dm.lock(dataset_name):
        if fo.dataset_exists(dataset_name):
            yield _run_in_existing_dataset(fo.load_dataset(dataset_name, reload=True), importer, task)
            return
        dataset = _create_dataset(dataset_name, persistent=bool(name))
        with _delete_on_exit(dataset, always=not name):
            with _delete_on_exit(dataset, always=False, on_validation_error=bool(name)):
                job = _print_imports(Job(dataset, importer(dataset)))
                result = task(job)
            yield job, result


def import_into(name: str, importer: Importer) -> None:
    with dm.lock(name):
        is_new = not fo.dataset_exists(name)
        dataset = _create_dataset(name, persistent=True) if is_new else fo.load_dataset(name, reload=True)
        with _delete_on_exit(dataset, always=False, on_validation_error=is_new):
            _print_imports(Job(dataset, importer(dataset)))
        dataset.persistent = True


def _create_dataset(name: str, persistent: bool) -> fo.Dataset:
    try:
        return fo.Dataset(name, persistent=persistent)
    except ValueError as error:
        raise InvalidArgumentError(f"Invalid dataset name {name!r}: {error}") from None


def _run_in_existing_dataset(
    dataset: fo.Dataset, importer: Importer, task: Callable[[Job], _Result]
) -> tuple[Job, _Result]:
    """Import into an existing dataset and run `task`.

    `task` may raise a validation error after the import. So an import that changes the dataset is first tried on a
    clone, with `task`. Embeddings are cached, so none is computed twice.
    """
    imports = importer(dataset, dry_run=True)
    if imports.changes_dataset:
        clone = dataset.clone()
        with _delete_on_exit(clone, always=True):
            task(Job(clone, importer(clone)))
        imports = importer(dataset)
    job = _print_imports(Job(dataset, imports))
    result = task(job)
    dataset.persistent = True
    return job, result


def _print_imports(job: Job) -> Job:
    for imported in job.imports.done:
        print_result(imported)
    for note in job.imports.image_notes:
        print_result(note)
    return job


@contextmanager
def _delete_on_exit(dataset: fo.Dataset, always: bool, on_validation_error: bool = False) -> Iterator[None]:
    """Delete `dataset` on exit, except after a database error. FiftyOne then deletes a temporary dataset later."""
    should_delete = always
    try:
        yield
    except Exception as error:
        is_validation_error = isinstance(error, DualMemError)
        should_delete = translate_database_error(error) is None and (
            always or (on_validation_error and is_validation_error)
        )
        raise
    finally:
        if should_delete:
            dataset.delete()
