import fiftyone_dualmem as dm
from fiftyone_dualmem.core.errors import ConflictError

from . import sections
from .base import FormOperator, Task
from .form import Form


class Operator(FormOperator):
    title = "Load filter"
    purpose = "Store a saved filter in the run, and apply it. It needs no labels."
    icon = "file_open"

    def build_form(self, form: Form) -> Task:
        samples = form.add_target("Filter")
        run = form.add_new_run()
        options = {"filter": form.add_path("filter", "Filter", "A filter.safetensors file", required=True)}
        if run.budget and not form.add_switch("overwrite", f"Replace the filter that the run {run.key!r} has"):
            raise ConflictError(f"The run {run.key!r} has a filter.", hint="Choose another run key, or replace it.")
        form.start_advanced_section()
        options |= {"embeddings": sections.add_embeddings_file(form), **sections.add_batch_options(form)}
        return lambda progress: dm.apply_filter(
            samples, run.pred_field, key=run.key, cache=True, progress=progress, **options
        )
