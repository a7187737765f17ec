import fiftyone_dualmem as dm
from fiftyone_dualmem.core.defaults import MAX_QUEUE_SIZE, QUEUE_SIZE
from fiftyone_dualmem.core.progress import Progress

from .base import Result, Task
from .build_queue import ViewOperator
from .form import Form, RunRequirement


class Operator(ViewOperator):
    title = "Complete classes"
    purpose = "Queue the remaining candidates of your classes. Reviewing all of them finishes their images."
    icon = "checklist"

    def build_form(self, form: Form) -> Task:
        run = form.add_stored_run(RunRequirement.ANYTHING)
        samples = form.add_target("Search", all_boxes=True)
        classes = form.add_autocomplete("classes", "Classes", "By default, every accepted class", [], None, many=True)
        size = form.add_number("size", "Size", "About how many boxes to queue", QUEUE_SIZE, 1, MAX_QUEUE_SIZE)
        reviewer = form.add_text("reviewer", "Reviewer", "By default, the user who runs FiftyOne")

        def run_task(progress: Progress) -> Result:
            queue = dm.complete_classes(
                samples,
                run.pred_field,
                classes=classes or None,
                size=size,
                reviewer=reviewer,
                key=run.key,
                progress=progress,
            )
            if not len(queue):
                return "No candidates remain. Next, promote the classes."
            form.ctx.result_view = queue
            return dm.Review(samples, run.pred_field, key=run.key)

        return run_task
