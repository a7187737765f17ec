from pathlib import Path

import fiftyone_dualmem as dm
from fiftyone_dualmem.core.errors import ConflictError
from fiftyone_dualmem.core.progress import Progress

from .base import FormOperator, Task
from .form import Form, RunRequirement


class Operator(FormOperator):
    title = "Save filter"
    purpose = "Write the filter to a file, for other datasets, the command line or a serving process."
    icon = "save"

    def build_form(self, form: Form) -> Task:
        run = form.add_stored_run(RunRequirement.FILTER)
        directory = form.add_path("folder", "Directory", "", is_directory=True, required=True)
        path = Path(directory or "", form.add_text("name", "File name", "", "filter.safetensors")).expanduser()
        if directory and path.exists() and not form.add_switch("overwrite", f"Replace {path.name}"):
            raise ConflictError(f"{path} exists.", hint="Choose another name, or replace it.")

        def run_task(_: Progress) -> str:
            dm.get_filter(form.dataset, run.key).save(path)
            return f"Saved the filter to {path}."

        return run_task
