"""Upload of the queue to CVAT or Label Studio through FiftyOne's annotation API, and download of the labels.

FiftyOne falls back to a public host if a call has no URL, so every call here passes the user's URL.
"""

import re
import uuid
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from itertools import count

import fiftyone as fo
import numpy as np

from fiftyone_dualmem.annotation import cvat, label_studio
from fiftyone_dualmem.annotation.handoff import HandOffResult, collect_outgoing_boxes, mark_as_sent
from fiftyone_dualmem.annotation.take_back import (
    ImportedAnnotations,
    TakeBackResult,
    read_boxes_with_sent_flag,
    record_annotations,
)
from fiftyone_dualmem.core.arrays import to_object_array
from fiftyone_dualmem.core.box_formats import enclose_rotated_boxes
from fiftyone_dualmem.core.classes import parse_class_list
from fiftyone_dualmem.core.defaults import DEFAULT_KEY
from fiftyone_dualmem.core.errors import (
    DualMemError,
    InvalidArgumentError,
    MissingPrerequisiteError,
    ResourceError,
    format_suggestion,
)
from fiftyone_dualmem.filtering.api.context import read_run_context
from fiftyone_dualmem.storage.boxes import read_boxes
from fiftyone_dualmem.storage.commit import Changes, commit_changes, commit_on_success
from fiftyone_dualmem.storage.commit.merge import MergeKind, plan_merge
from fiftyone_dualmem.storage.runs import open_run
from fiftyone_dualmem.storage.selection import SampleCollection, get_root_dataset

BACKENDS = {"labelstudio": ("api_key",), "cvat": ("username", "password")}
"""Each tool, and the credentials that FiftyOne would otherwise ask for on the terminal."""
_MAX_TITLE_LENGTH = 50  # Label Studio's limit
_MAX_CVAT_LABEL_LENGTH = 64  # CVAT truncates longer labels, and FiftyOne then omits their boxes


def _require_server(backend: str, url: str) -> None:
    if backend not in BACKENDS:
        raise InvalidArgumentError(f"`backend` must be {' or '.join(BACKENDS)}; got {backend!r}.")
    if not re.match(r"https?://[^/\s]", url or ""):
        raise InvalidArgumentError(f"`url` must be the server's URL, such as http://localhost:8080; got {url!r}.")
    if missing := [name for name in BACKENDS[backend] if not fo.annotation_config.backends.get(backend, {}).get(name)]:
        raise MissingPrerequisiteError(
            f"FiftyOne's annotation config has no {missing[0]} for {backend}.",
            hint=f"Set FIFTYONE_{backend.upper()}_{missing[0].upper()} before FiftyOne starts.",
        )


@contextmanager
def _translate_client_errors(backend: str, url: str) -> Iterator[None]:
    try:
        yield
    except DualMemError:
        raise
    except Exception as error:  # each client has its own exception types
        hint = "It needs label-studio-sdk<2 and a legacy token." if backend == "labelstudio" else ""
        raise ResourceError(f"The request to {url} failed: {error}.", hint=hint) from error


def _create_project_title(dataset: fo.Dataset, name: str) -> str:
    """Return a unique title. FiftyOne would reuse a CVAT project of the same title, and drop the labels it lacks."""
    return f"{dataset.slug}-{name}-{uuid.uuid4().hex[:8]}"[-_MAX_TITLE_LENGTH:]


def _require_labels(backend: str, labels: Sequence[str]) -> None:
    longest = max(labels, key=len)
    if backend == "cvat" and len(longest) > _MAX_CVAT_LABEL_LENGTH:
        raise InvalidArgumentError(
            f"CVAT labels have at most {_MAX_CVAT_LABEL_LENGTH} characters; got {longest!r}.", hint="Shorten the name."
        )


def list_sent_queues(samples: SampleCollection) -> list[str]:
    """Return the names of the queues that were sent to servers. Like review decisions, they belong to no run."""
    return [name for name in get_root_dataset(samples).list_annotation_runs() if re.fullmatch(r"\w+_sent_\d+", name)]


def send_queue(
    samples: SampleCollection,
    pred_field: str,
    *,
    backend: str,
    url: str,
    classes: Sequence[str] = (),
    key: str = DEFAULT_KEY,
) -> HandOffResult:
    """Upload the queue's pending boxes and their images to a new project. The tool edits copies in a new field.

    Args:
        samples: a dataset or a view.
        pred_field: the field of predicted boxes.
        backend: labelstudio, or cvat, which is untested. Credentials come from FiftyOne's annotation config.
        url: the server.
        classes: as in `hand_off`.
        key: the run's name.

    Example:
        ```python
        sent = dm.send_queue(dataset, "predictions", backend="labelstudio", url="http://localhost:8080")
        ```
    """
    _require_server(backend, url)
    context = read_run_context(samples, open_run(samples, pred_field, key), proposals=True)
    dataset = context.dataset
    boxes, offered_labels = collect_outgoing_boxes(context, classes)
    _require_labels(backend, offered_labels)
    existing_names = {*dataset.get_field_schema(), *dataset.list_annotation_runs()}
    numbered_names = (f"{key}_sent_{number}" for number in count(1))
    name = next(name for name in numbered_names if name not in existing_names)
    project = _create_project_title(dataset, name)
    source_ids = to_object_array(map(str, boxes.attrs["id"]))
    copies = replace(boxes, xyxy=boxes.xyxy.clip(0, boxes.scale), attrs={"source_id": source_ids})
    merge = plan_merge(context.scope, name, copies, boxes.count_per_image() > 0, MergeKind.COPIES, overwrite=False)
    with commit_on_success(dataset, mark_as_sent(context, boxes)), _translate_client_errors(backend, url):
        # FiftyOne uploads from a field, so the field is written first and deleted on failure.
        commit_changes(dataset, Changes(merges=[merge]))
        try:
            upload = label_studio.upload_samples if backend == "labelstudio" else cvat.upload_queue
            upload(dataset.exists(name), name, offered_labels, url.rstrip("/"), project)
        except BaseException:
            if dataset.has_annotation_run(name):
                dataset.delete_annotation_run(name)
            dataset.delete_sample_field(name)
            raise
    return HandOffResult(len(boxes), url, name, project)


def fetch_queue(
    samples: SampleCollection,
    pred_field: str,
    name: str,
    *,
    accept_suggestions: bool = False,
    classes: Sequence[str] = (),
    reviewer: str | None = None,
    key: str = DEFAULT_KEY,
) -> TakeBackResult:
    """Record the labels from a labeling server as review decisions, as `take_back` does from files.

    Args:
        samples: a dataset or a view.
        pred_field: the field of predicted boxes.
        name: the `name` of what `send_queue` returned. The field of that name gets the tool's boxes as drawn.
        accept_suggestions: treat an unedited suggested class as a review decision.
        classes: as in `take_back`.
        reviewer: who is recorded as the reviewer.
        key: the run's name.

    Example:
        ```python
        dm.fetch_queue(dataset, "predictions", sent.name, reviewer="kim")
        ```
    """
    dataset = get_root_dataset(samples)
    sent_names = list_sent_queues(dataset)
    if name not in sent_names:
        raise InvalidArgumentError(f"No queue was sent as {name!r}.", hint=format_suggestion(name, sent_names))
    context = read_run_context(dataset, open_run(dataset, pred_field, key))
    config = dataset.get_annotation_info(name).config
    _require_server(config.method, config.url)
    with _translate_client_errors(config.method, config.url):
        results = dataset.load_annotation_results(name)  # cached, so `load_annotations` uses this modified object
        results.config.url = config.url
        is_label_studio = config.method == "labelstudio"
        results.use_api(label_studio.Client(config.url) if is_label_studio else cvat.CvatClient(results.config))
        schema = results.config.label_schema[name]
        schema["attributes"] = {"rotation": {"type": "text"}}  # FiftyOne merges only listed attributes into sent boxes
        dataset.load_annotations(name, unexpected="ignore", progress=False, url=config.url)
    fetched_boxes, _ = read_boxes(context.scope, name, {"rotation": "rotation"})
    degrees = np.nan_to_num(fetched_boxes.attrs["rotation"].astype(float))
    # Label Studio rotates a box about its top left corner, and CVAT about its center.
    xyxy = enclose_rotated_boxes(
        fetched_boxes.xyxy, degrees, pivot=fetched_boxes.xyxy[:, :2] if is_label_studio else None
    )
    boxes = read_boxes_with_sent_flag(context)
    imported = ImportedAnnotations.from_labels(name, fetched_boxes.label, xyxy, fetched_boxes.image_index, boxes)
    return record_annotations(
        context, boxes, imported, accept_suggestions, reviewer, [*parse_class_list(classes), *schema["classes"]]
    )
