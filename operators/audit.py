import fiftyone_dualmem as dm
from fiftyone_dualmem.core.defaults import AUDIT_SIZE

from . import sections
from .base import FormOperator, Task
from .form import Form


class Operator(FormOperator):
    title = "Audit"
    purpose = "Without labels: review a random sample of the unknown boxes, then calibrate a filter on the decisions."
    icon = "casino"

    def build_form(self, form: Form) -> Task:
        run = form.add_new_run()
        steps = {"draw": "Draw boxes for the Review panel", "calibrate": "Calibrate on the review decisions"}
        if form.add_choice("step", "Step", "", steps, "draw") == "calibrate":
            alpha = sections.add_alpha(form, run)
            return lambda progress: dm.calibrate_from_audit(
                form.dataset, run.pred_field, alpha=alpha, key=run.key, progress=progress
            )
        size = form.add_number("size", "Boxes", "", AUDIT_SIZE, 1, None)

        def draw_sample(_: object) -> str:
            queue = dm.build_audit(form.dataset, run.pred_field, size=size, key=run.key)
            return f"The queue now holds {len(queue):,} random boxes. Review each in the Review panel."

        return draw_sample
