from collections.abc import Iterator
from typing import Any

from fiftyone.operators import ExecutionContext

import fiftyone_dualmem as dm
from fiftyone_dualmem.core.defaults import MAX_QUEUE_SIZE, QUEUE_SIZE
from fiftyone_dualmem.core.progress import Progress

from . import sections
from .base import FormOperator, Result, Task
from .form import Form, RunRequirement


class ViewOperator(FormOperator):
    """An operator whose task may set `ctx.result_view`, which the App then shows."""

    def _execute_with_progress(self, ctx: ExecutionContext, task: Task) -> Iterator[Any]:
        yield from super()._execute_with_progress(ctx, task)
        if hasattr(ctx, "result_view"):
            yield ctx.ops.set_view(ctx.result_view)


class Operator(ViewOperator):
    title = "Build queue"
    purpose = "Rank and group the boxes that no label explains, for the Review panel. It learns from the decisions."
    icon = "playlist_add_check"

    def build_form(self, form: Form) -> Task:
        run = form.add_stored_run(RunRequirement.QUEUE)
        samples = form.add_target("Queue", all_boxes=True)
        size = form.add_number("size", "Size", "How many boxes to queue", QUEUE_SIZE, 1, MAX_QUEUE_SIZE)
        unnamed = form.add_switch(
            "unnamed", "Suggest no names", "Faster: the queued boxes are not embedded with SigLIP"
        )
        form.start_advanced_section()
        options = {
            "vocabulary": form.add_text(
                "vocabulary", "Vocabulary", "Comma-separated names to suggest. Default: common nouns"
            ),
            "labelled": form.add_switch("labelled", "Include labeled images", "To find labels that are missing"),
            "second_look": form.add_switch("second_look", "Second look", "Queue the most object-like suppressed boxes"),
            "size": size,
            "suggest_names": not unnamed,
            **sections.add_batch_options(form),
        }

        def run_task(progress: Progress) -> Result:
            form.ctx.result_view = dm.build_queue(
                samples, run.pred_field, key=run.key, cache=True, progress=progress, **options
            )
            return dm.Review(samples, run.pred_field, key=run.key)

        return run_task
