import fiftyone_dualmem as dm

from . import sections
from .base import FormOperator, Task
from .form import Form


class Operator(FormOperator):
    title = "Compute embeddings"
    purpose = "Embed each unknown box. Results are saved incrementally, and embedded boxes are skipped."
    icon = "scatter_plot"

    def build_form(self, form: Form) -> Task:
        samples = form.add_target("Embed")
        run = form.add_new_run()
        options = {
            "unknown_label": sections.add_unknown_label(form, run)[0],
            **sections.add_embedding_options(form, run),
        }
        form.start_advanced_section()
        options |= sections.add_execution_options(form)
        return lambda progress: dm.compute_embeddings(
            samples, run.pred_field, key=run.key, cache=True, progress=progress, **options
        )
