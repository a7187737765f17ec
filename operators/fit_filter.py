import fiftyone_dualmem as dm
from fiftyone_dualmem.core.defaults import HOLD_OUT
from fiftyone_dualmem.filtering.presets import LABEL_FREE

from . import sections
from .base import FormOperator, Task
from .form import Form, RunRequirement


class Operator(FormOperator):
    title = "Fit filter"
    purpose = "Build the memories and set the threshold, on images with complete labels. Computes missing embeddings."
    icon = "tune"

    def build_form(self, form: Form) -> Task:
        preset = sections.add_preset(form, form.get_default_run())
        run = form.add_new_run() if preset == LABEL_FREE else form.add_stored_run(RunRequirement.TAGS)
        samples = form.add_target("Fit on")
        # A view is a user-selected calibration set: the rest of the dataset is already held out.
        default_hold_out = 0.0 if samples.view()._all_stages else HOLD_OUT
        description = "The fraction of these labeled images to exclude from the fit, for evaluation"
        options = {
            "alpha": sections.add_alpha(form, run),
            "hold_out": form.add_number("hold_out", "Hold out", description, default_hold_out, 0.0, 0.9),
        }
        form.start_advanced_section()
        options |= {"preset": preset} | sections.add_method_options(form, run) | sections.add_execution_options(form)
        return lambda progress: dm.fit_filter(samples, run.pred_field, key=run.key, progress=progress, **options)
