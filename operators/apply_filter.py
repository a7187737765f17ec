from typing import Any

import fiftyone_dualmem as dm

from . import sections
from .base import FormOperator, Task
from .form import Form, RunRequirement


class Operator(FormOperator):
    title = "Apply filter"
    purpose = "Score each unknown box, and mark the background as suppressed. Nothing is deleted."
    icon = "filter_alt"

    def build_form(self, form: Form) -> Task:
        run = form.add_stored_run(RunRequirement.FILTER)
        samples = form.add_target("Filter")
        options: dict[str, Any] = {"alpha": sections.add_alpha(form, run)}
        form.start_advanced_section()
        options |= {"embeddings": sections.add_embeddings_file(form), **sections.add_execution_options(form)}
        return lambda progress: dm.apply_filter(
            samples, run.pred_field, key=run.key, cache=True, progress=progress, **options
        )
