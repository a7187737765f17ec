from pathlib import Path

import fiftyone_dualmem as dm
from fiftyone_dualmem.core.errors import ConflictError
from fiftyone_dualmem.io.export.kept import FORMATS, require_format

from .base import FormOperator, Task
from .form import Form, RunRequirement


class Operator(FormOperator):
    title = "Export kept boxes"
    purpose = "Write the known boxes and the kept unknown ones, for a detector's own evaluator."
    icon = "download"

    def build_form(self, form: Form) -> Task:
        run = form.add_stored_run(RunRequirement.FILTER)
        samples = form.add_target("Export", all_boxes=True)
        choices = {"coco": "COCO results", "voc": "VOC lines, a file per class"}
        format = form.add_choice("format", "Format", "", choices, "coco")
        require_format(format)
        directory = form.add_path("folder", "Directory", "", is_directory=True, required=True)
        path = Path(directory or "", form.add_text("name", "Name", f"By default, {FORMATS[format]}") or FORMATS[format])
        if directory and path.expanduser().exists() and not form.add_switch("overwrite", f"Replace {path.name}"):
            raise ConflictError(f"{path} exists.", hint="Choose another name, or replace it.")
        return lambda _: dm.export_kept(samples, run.pred_field, path, format=format, key=run.key)
