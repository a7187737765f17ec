import fiftyone_dualmem as dm
from fiftyone_dualmem.core.progress import Progress

from .base import FormOperator, Task
from .form import Form, RunRequirement

_STEPS = {"draw": "Draw a sample for the Review panel", "accept": "Accept the rest, if the sample passed"}


class Operator(FormOperator):
    title = "Accept in bulk"
    purpose = "Review a random sample of the most probable boxes, and accept the rest with at most 5% errors."
    icon = "fact_check"

    def build_form(self, form: Form) -> Task:
        run = form.add_stored_run(RunRequirement.ANYTHING)
        if form.add_choice("step", "Step", "", _STEPS, "draw") == "accept":
            reviewer = form.add_text("reviewer", "Reviewer", "Can undo this action. Default: the server's user")
            return lambda _: dm.accept_in_bulk(form.dataset, run.pred_field, reviewer=reviewer, key=run.key)
        known = form.add_switch("known", "The detector's known boxes", "On images without labels")

        def draw_sample(progress: Progress) -> str:
            sample = dm.build_bulk_sample(form.dataset, run.pred_field, known=known, key=run.key, progress=progress)
            return f"The queue now holds {len(sample):,} random boxes. Review each in the Review panel."

        return draw_sample
