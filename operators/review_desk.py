"""The unlisted operator through which the Review panel calls `ReviewDesk`."""

import logging
from collections.abc import Callable, Iterator
from typing import Any

import fiftyone as fo
import fiftyone.operators as foo
import pymongo
from fiftyone.operators import ExecutionContext
from fiftyone.operators.executor import ExecutionResult
from fiftyone.operators.message import GeneratedMessage

import fiftyone_dualmem as dm
from fiftyone_dualmem.core.errors import (
    InvalidArgumentError,
)

from .messages import format_app_message

_SLOW_CALLS = ("learn", "search", "step")
_DATABASE_TIMEOUT_SECONDS = 20  # of the other calls, so that the panel can report an unreachable database


class Operator(foo.Operator):
    @property
    def config(self) -> foo.OperatorConfig:
        return foo.OperatorConfig(name="review_desk", label="DualMem: Review desk", unlisted=True, risk_level="medium")

    def execute(self, ctx: ExecutionContext) -> dict[str, Any] | Iterator[GeneratedMessage]:
        """With `stream`, a slow call returns a generator, whose iteration is exempt from FiftyOne's timeout."""
        is_streamed = ctx.params.get("stream") and ctx.params["call"] in _SLOW_CALLS
        return _iterate_result_messages(ctx) if is_streamed else _execute_call(ctx)


def _iterate_result_messages(ctx: ExecutionContext) -> Iterator[GeneratedMessage]:
    try:
        result = ExecutionResult(result=_execute_call(ctx))
    except Exception as error:  # the response has started, so FiftyOne can no longer report it
        logging.getLogger(__name__).exception("The Review panel's call %r failed", ctx.params["call"])
        result = ExecutionResult(error=repr(error), error_message=str(error))
    yield GeneratedMessage(cls=ExecutionResult, body=result)


def _execute_call(ctx: ExecutionContext) -> dict[str, Any]:
    try:
        with pymongo.timeout(None if ctx.params["call"] in _SLOW_CALLS else _DATABASE_TIMEOUT_SECONDS):
            return _dispatch_call(ctx.dataset, ctx.params)
    except dm.DualMemError as error:
        return {"problem": format_app_message(str(error))}


def _dispatch_call(dataset: fo.Dataset, params: dict[str, Any]) -> dict[str, Any]:
    call = params["call"]
    if call == "runs":
        return {"runs": list(dm.overview(dataset).runs)}
    service = dm.ReviewDesk(dataset, params["reviewer"], params["browser"], params["key"])
    handlers: dict[str, Callable[..., Any]] = {
        "status": service.status,
        "page": service.page,
        "save": service.save,
        "undo": service.undo,
        "undo_latest": service.undo_latest,
        "image": service.image,
        "confirm": service.confirm,
        "reviewed": service.reviewed,
        "similar_names": service.similar_names,
        "learn": service.learn,
        "search": service.search,
        "step": service.step,
    }
    if call not in handlers:
        raise InvalidArgumentError(f"The Review panel has no call {call!r}.", hint="Reload the page.")
    response = dict(handlers[call](**params.get("arguments", {})))
    return response | ({"said": format_app_message(response["said"])} if "said" in response else {})
