import fiftyone_dualmem as dm
from fiftyone_dualmem.core.errors import format_count
from fiftyone_dualmem.core.progress import Progress

from .base import Task
from .build_queue import ViewOperator
from .form import Form, RunRequirement


class Operator(ViewOperator):
    title = "Search queue"
    purpose = "Show the queue's boxes that best fit a phrase, or most resemble a box."
    icon = "search"
    risk = "low"

    def build_form(self, form: Form) -> Task:
        ctx = form.ctx
        run = form.add_stored_run(RunRequirement.QUEUE)
        selected = [label["label_id"] for label in ctx.selected_labels]
        if ctx.view._is_patches:
            selected += ctx.selected
        text = form.add_text("text", "Phrase", "As in: a red kite")
        description = "The id of a box: by default, the selected one"
        like = None if text else form.add_text("like", "Example box", description, next(iter(selected), None))
        size = form.add_number("size", "Size", "How many boxes to show", 50, 1, None)

        def run_task(progress: Progress) -> str:
            ctx.result_view = dm.search_queue(
                form.dataset, run.pred_field, text=text, like=like, size=size, key=run.key, progress=progress
            )
            return f"Found {format_count(len(ctx.result_view), 'box')}, best first."

        return run_task
