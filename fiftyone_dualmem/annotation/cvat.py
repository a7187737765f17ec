"""FiftyOne's CVAT client, with timeouts and certificate verification."""

import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import fiftyone as fo
from fiftyone.utils.cvat import CVATAnnotationAPI, CVATBackendConfig

from fiftyone_dualmem.core.errors import ResourceError

TIMEOUT_SECONDS = 300.0  # for each response, and for the creation of each task's jobs
_TASK_SIZE = 50  # images. FiftyOne sends a task in one request, and the server rejects large ones


class CvatClient(CVATAnnotationAPI):
    """FiftyOne's client has no request timeout, and polls forever for the jobs of a task whose upload failed."""

    def __init__(self, config: CVATBackendConfig) -> None:
        self.created_project_ids: list[int] = []
        self._first_poll_times: dict[int, float] = {}
        settings = {name: getattr(config, name) for name in ("username", "email", "password", "headers")}
        super().__init__(config.name, config.url, organization=config.organization, **settings)

    def create_project(self, *args: Any, **kwargs: Any) -> int:
        self.created_project_ids.append(super().create_project(*args, **kwargs))
        return self.created_project_ids[-1]

    def _make_request(self, request_method: Callable[..., Any], url: str, **kwargs: Any) -> Any:
        def send_request(url: str, **options: Any) -> Any:
            """FiftyOne passes `verify=False`, which would send the password to a server with any certificate."""
            return request_method(url, **options | {"verify": True, "timeout": TIMEOUT_SECONDS})

        return super()._make_request(send_request, url, **kwargs)

    def _get_job_ids(self, task_id: int) -> list[int]:
        job_ids = super()._get_job_ids(task_id)
        first_poll_time = self._first_poll_times.setdefault(task_id, time.monotonic())
        if not job_ids and time.monotonic() - first_poll_time > TIMEOUT_SECONDS:
            raise ResourceError(
                f"{self.base_url} created no job for task {task_id} within {TIMEOUT_SECONDS:g} s.",
                hint="The Requests page in CVAT shows why the upload failed.",
            )
        return job_ids


def upload_queue(samples: fo.DatasetView, field: str, classes: Sequence[str], url: str, project_name: str) -> None:
    """Store the same run as `samples.annotate`, which accepts no client. A failed upload deletes its project."""
    schema = {field: {"type": "detections", "classes": list(classes), "attributes": {}, "existing_field": True}}
    settings = {name: value for name, value in fo.annotation_config.backends["cvat"].items() if name != "config_cls"}
    settings.update(url=url, project_name=project_name, project_id=None, task_size=_TASK_SIZE)
    backend = CVATBackendConfig("cvat", schema, **settings).build()
    client = CvatClient(backend.config)
    backend.use_api(client)
    backend.register_run(samples, field, overwrite=False)
    try:
        backend.save_run_results(samples, field, backend.upload_annotations(samples, field))
    except BaseException:
        for project_id in client.created_project_ids:
            with suppress(Exception):  # the server may be unreachable, and the first error is the cause
                client.delete(client.project_url(project_id))
        raise
