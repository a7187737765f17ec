"""FiftyOne's Label Studio client, for queues of any size."""

import tempfile
from collections.abc import Mapping, Sequence
from contextlib import suppress
from itertools import count
from pathlib import Path
from typing import Any

import fiftyone as fo
from fiftyone.utils.labelstudio import LabelStudioAnnotationAPI, LabelStudioBackendConfig

from fiftyone_dualmem.core.errors import ResourceError
from fiftyone_dualmem.io.export.labeled import copy_image

_SUPPORTED_SUFFIXES = (".jpg", ".jpeg", ".png", ".webp", ".bmp", ".gif")  # the server rejects other formats
_BATCH_SIZE = 100
_MODEL_VERSION = "fiftyone-dualmem"
Task = dict[str, Any]


class Client(LabelStudioAnnotationAPI):
    """FiftyOne's client opens all images at once, sends them in one request, and pairs them with tasks by order.

    By default the server takes 100 files and 250 MB in a request.
    """

    def __init__(self, url: str) -> None:
        super().__init__(url, fo.annotation_config.backends["labelstudio"]["api_key"])

    def _upload_tasks(self, project: Any, tasks: list[Task], predictions: Mapping[str, Any]) -> dict[int, str]:
        (regions,) = predictions.values()
        try:
            sample_ids = {self._upload_image(project, task): task["source_id"] for task in tasks}
            boxes = [
                {"task": task_id, "result": regions[sample_id], "model_version": _MODEL_VERSION}
                for task_id, sample_id in sample_ids.items()
            ]
            for start in range(0, len(boxes), _BATCH_SIZE):
                project.create_predictions(boxes[start : start + _BATCH_SIZE])
            # The label stream shows only predictions of the project's version, which must exist before it is set.
            project.set_params(model_version=_MODEL_VERSION, show_collab_predictions=True)
        except BaseException:
            with suppress(OSError):  # the server may be unreachable
                self.delete_project(project.id)
            raise
        return sample_ids

    def _upload_image(self, project: Any, task: Task) -> int:
        """Upload the task's image, and return the id of the created task."""
        with tempfile.TemporaryDirectory() as directory:
            image_path = copy_image(task["image"], Path(directory), f"dm-{task['source_id']}", _SUPPORTED_SUFFIXES)
            upload = {image_path.name: (image_path.name, image_path.read_bytes())}
        endpoint = f"/api/projects/{project.id}/import"
        response = self._client.make_request("POST", endpoint, params={"return_task_ids": "true"}, files=upload).json()
        if "task_ids" not in response:
            raise ResourceError(
                f"{self.url} imports files asynchronously, as paid editions do. These are not supported.",
                hint="Use `hand_off` to write the queue as files.",
            )
        (task_id,) = response["task_ids"]
        return int(task_id)

    @staticmethod
    def _get_matched_labeled_tasks(project: Any, task_ids: Sequence[int]) -> list[Task]:
        """Fetch page by page. The SDK's loop puts every id into the URL, and treats a failed page as the last one."""
        requested_ids = set(task_ids)
        matched_tasks: list[Task] = []
        for page in count(1):
            tasks = project.get_paginated_tasks(page=page, page_size=_BATCH_SIZE, ordering=["tasks:id"])["tasks"]
            if not tasks:
                break
            matched_tasks += [_drop_skipped_annotations(task) for task in tasks if task["id"] in requested_ids]
        return [task for task in matched_tasks if task["is_labeled"] or task.get("predictions")]


def _drop_skipped_annotations(task: Task) -> Task:
    """Skipping a task stores an empty annotation, which would hide another person's."""
    submitted = [annotation for annotation in task["annotations"] if not annotation["was_cancelled"]]
    return {**task, "annotations": submitted, "is_labeled": bool(submitted)}


def upload_samples(samples: fo.DatasetView, field: str, classes: Sequence[str], url: str, project: str) -> None:
    """Store the same run as `samples.annotate`, which accepts no client. The run is named after `field`."""
    schema = {field: {"type": "detections", "classes": list(classes), "attributes": {}, "existing_field": True}}
    backend = LabelStudioBackendConfig("labelstudio", schema, url=url, project_name=project).build()
    backend.use_api(Client(url))
    backend.register_run(samples, field, overwrite=False)
    backend.save_run_results(samples, field, backend.upload_annotations(samples, field))
