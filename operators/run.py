import fiftyone_dualmem as dm

from . import sections
from .base import FormOperator, Task
from .form import Form


class Operator(FormOperator):
    title = "Run everything"
    purpose = "Tag the unknown boxes, fit a filter, apply it, and evaluate it on held-out images."
    icon = "auto_fix_high"

    def build_form(self, form: Form) -> Task:
        samples = form.add_target("Clean")
        run = form.add_new_run()
        options = {**sections.add_ground_truth(form, run), "alpha": sections.add_alpha(form, run)}
        form.start_advanced_section()
        description = "The sample tag of the images to fit on. If empty, a seeded three quarters of the labeled ones"
        options["calibration"] = sections.add_sample_tag(form, "calibration_tag", "Calibration images", description)
        options["preset"] = sections.add_preset(form, run)
        options |= (
            sections.add_method_options(form, run)
            | sections.add_coverage(form, run)
            | sections.add_execution_options(form)
        )
        return lambda progress: dm.run(samples, run.pred_field, key=run.key, cache=True, progress=progress, **options)
