import fiftyone_dualmem as dm

from . import sections
from .base import FormOperator, Task
from .form import Form


class Operator(FormOperator):
    title = "Tag unknowns"
    purpose = "Match each unknown box to the ground truth: a novel object, a known one, background, or ambiguous."
    icon = "sell"

    def build_form(self, form: Form) -> Task:
        samples = form.add_target("Tag")
        run = form.add_new_run()
        options = sections.add_ground_truth(form, run)
        form.start_advanced_section()
        options |= sections.add_coverage(form, run)
        return lambda _: dm.tag_unknowns(samples, run.pred_field, key=run.key, **options)
