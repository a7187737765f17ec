"""The base class of the form operators: form defaults, progress streaming, delegation, and calls from Python."""

import asyncio
import logging
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress
from functools import partial
from typing import Any

import fiftyone as fo
import fiftyone.operators as foo
from fiftyone.operators import ExecutionContext, types

import fiftyone_dualmem as dm
from fiftyone_dualmem.core.errors import (
    DualMemError,
)
from fiftyone_dualmem.core.progress import Progress
from fiftyone_dualmem.core.tabular import TabularResult
from fiftyone_dualmem.storage.selection import SampleCollection

from .form import Form, add_message, add_table
from .messages import format_app_message

Result = TabularResult | str
Task = Callable[[Progress], Result]
"""The call that a completed form describes. It takes a progress callback."""

_POLL_SECONDS = 0.5
_DELEGATED_PROGRESS_SECONDS = 2
_MIN_PROGRESS_TOTAL = 3  # a stage with fewer iterations shows an indeterminate progress bar


class FormOperator(foo.Operator):
    title: str
    purpose: str
    icon: str
    risk = "medium"

    def build_form(self, form: Form) -> Task:
        """Add the inputs and return the task. Runs on every edit of the form, so it must not scan the dataset."""
        raise NotImplementedError

    @property
    def config(self) -> foo.OperatorConfig:
        return foo.OperatorConfig(
            name=type(self).__module__.rpartition(".")[2],
            label=f"DualMem: {self.title}",
            description=self.purpose,
            icon=self.icon,
            dynamic=True,
            execute_as_generator=True,
            allow_delegated_execution=True,
            risk_level=self.risk,
            view_target=False,
        )

    def resolve_input(self, ctx: ExecutionContext) -> types.Property:
        form = Form(ctx)
        form.inputs.view("purpose", types.Header(description=self.purpose))
        try:
            self.build_form(form)
        except DualMemError as error:
            message = format_app_message(str(error))
            add_message(form.inputs, "missing", types.Warning, message, invalid=True, error_message=message)
        return types.Property(form.inputs, view=types.View(label=self.config.label))

    async def execute(self, ctx: ExecutionContext) -> Any:
        task = partial(_run_and_refresh_patches, ctx, self.build_form(Form(ctx)))
        if "operator_uri" in ctx.request_params and not ctx.delegated:  # only the App sends that
            return self._execute_with_progress(ctx, task)
        # FiftyOne's timeout would report a failure while the task continued in its thread. It only fires at an
        # `await`, so a call from Python runs the task synchronously.
        report = _throttle_progress(lambda state: ctx.set_progress(**state)) if ctx.delegated else None
        return _serialize_result(task(report))

    def _execute_with_progress(self, ctx: ExecutionContext, task: Task) -> Iterator[Any]:
        """Stream progress, to which no timeout applies. The task continues if the browser disconnects."""
        lock_owner = dm.overview(ctx.dataset).lock_owner
        state: dict[str, Any] = {"label": f"Waiting for {lock_owner}" if lock_owner else "Reading the boxes"}
        pool = ThreadPoolExecutor(1)
        future = pool.submit(task, lambda bar: state.update(_format_progress(bar)))
        pool.shutdown(wait=False)
        while not future.done():
            yield ctx.ops.set_progress(**state)
            wait([future], timeout=_POLL_SECONDS)
        outputs = types.Object()
        results = {}
        if (error := future.exception()) is None:
            results = _serialize_result(future.result())
            outputs = _build_outputs(results)
        else:
            if not isinstance(error, DualMemError):
                logging.getLogger(__name__).error("%s failed", self.uri, exc_info=error)
            add_message(outputs, "error", types.Error, str(error) or repr(error))
        yield ctx.ops.reload_dataset()
        output_property = types.Property(outputs, view=types.View(label=self.config.label))
        yield ctx.ops.show_output(output_property.to_json(), results)

    def resolve_output(self, ctx: ExecutionContext) -> types.Property | None:
        """Return the output of a delegated operation. In the App, `_execute_with_progress` shows the result."""
        return (
            types.Property(_build_outputs(ctx.results)) if ctx.delegated and "summary" in (ctx.results or {}) else None
        )

    def __call__(self, samples: SampleCollection, *, delegate: bool = False, **params: Any) -> Any:
        """Run the operator on a dataset or view. `params` are named after the form's inputs."""

        def execute_operator() -> Any:
            return foo.execute_operator(self.uri, {"view": samples.view()}, params=params, request_delegation=delegate)

        try:
            asyncio.get_running_loop()
        except RuntimeError:
            return execute_operator().result
        with ThreadPoolExecutor(1) as pool:  # in a notebook's loop, FiftyOne would return a task and hide errors
            return pool.submit(execute_operator).result().result


def _run_and_refresh_patches(ctx: ExecutionContext, task: Task, progress: Progress) -> Result:
    """Run `task`, then regenerate the grid's patches view, which is a copy of boxes that the task may have changed."""
    result = task(progress)
    ctx._view = None  # a step on patches replaces their collection, so the view must be rebuilt
    with suppress(ValueError):  # the task may have deleted a field that the view uses
        dm.overview(ctx.view).renew_patches()
    return result


def _format_progress(bar: fo.ProgressBar) -> dict[str, Any]:
    label = getattr(bar, "stage", "Working")
    if not bar.total or bar.total < _MIN_PROGRESS_TOTAL:
        return {"label": label, "progress": None}
    remaining_minutes = (bar.time_remaining or 0) / 60
    label += f": {bar.iteration:,} of {bar.total:,}"
    if remaining_minutes >= 1:
        label += f", about {remaining_minutes:.0f} min left"
    return {"label": label, "progress": bar.progress}


def _throttle_progress(report: Callable[[dict[str, Any]], None]) -> Progress:
    return fo.report_progress(lambda bar: report(_format_progress(bar)), dt=_DELEGATED_PROGRESS_SECONDS)


def _serialize_result(result: Result) -> dict[str, Any]:
    if isinstance(result, str):
        return {"summary": result, "headers": [], "rows": []}
    data: dict[str, Any] = getattr(result, "to_dict", dict)()
    rows = [list(row) for row in result.rows()]
    return {**data, "summary": result.summary, "headers": list(result.headers), "rows": rows}


def _build_outputs(results: dict[str, Any]) -> types.Object:
    outputs = types.Object()
    add_message(outputs, "done", types.Success, results["summary"])
    for n, note in enumerate(results.get("notes", [])):
        add_message(outputs, f"note_{n}", types.Warning, note)
    add_table(outputs, "table", results["headers"], results["rows"])
    return outputs
