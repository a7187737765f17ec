import fiftyone_dualmem as dm
from fiftyone_dualmem.core.progress import Progress
from fiftyone_dualmem.models.encoders import CRITICS

from . import sections
from .base import FormOperator, Result, Task
from .form import Form, RunRequirement


class Operator(FormOperator):
    title = "Compare methods"
    purpose = "Measure the paper's baselines, kernels and critics and this filter, at equal recall of novel boxes."
    icon = "leaderboard"

    def build_form(self, form: Form) -> Task:
        run = form.add_stored_run(RunRequirement.FILTER)
        samples = form.add_target("Measure on")
        description = "Optional: models to embed the labeled boxes with first (slow)"
        options = {
            "critics": form.add_autocomplete("critics", "More critics", description, list(CRITICS), [], many=True)
        }
        form.start_advanced_section()
        options |= sections.add_batch_options(form)

        def run_task(progress: Progress) -> Result:
            images = dm.snapshot(samples, key=run.key, all_boxes=True).samples  # those that the Methods panel shows
            return dm.compare_methods(images, run.pred_field, key=run.key, progress=progress, **options)

        return run_task
