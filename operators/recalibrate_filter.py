import fiftyone_dualmem as dm

from . import sections
from .base import FormOperator, Task
from .form import Form, RunRequirement


class Operator(FormOperator):
    title = "Recalibrate filter"
    purpose = "Check the budget on newly labeled images, and set the thresholds on them. They leave the evaluation."
    icon = "published_with_changes"

    def build_form(self, form: Form) -> Task:
        run = form.add_stored_run(RunRequirement.FILTER)
        samples = form.add_target("Calibrate on")
        options = {"check_only": form.add_switch("check_only", "Only check the budget, and change nothing")}
        form.start_advanced_section()
        options |= sections.add_batch_options(form)
        return lambda progress: dm.recalibrate_filter(
            samples, run.pred_field, key=run.key, progress=progress, **options
        )
