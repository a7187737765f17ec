from contextlib import suppress

import fiftyone_dualmem as dm
from fiftyone_dualmem.core.errors import InsufficientDataError
from fiftyone_dualmem.core.progress import Progress
from fiftyone_dualmem.evaluation.metrics.protocols import PROTOCOLS

from .base import FormOperator, Result, Task
from .form import Form, RunRequirement


def add_protocol_input(form: Form) -> str:
    options = {name: f"{name}: {protocol.description}" for name, protocol in PROTOCOLS.items()}
    return form.add_choice("protocol", "Protocol", "How the open-world metrics are computed", options, "default")


class Operator(FormOperator):
    title = "Evaluate filter"
    purpose = "Evaluate the filter on held-out labeled images, probe each signal, and compare the baselines."
    icon = "fact_check"

    def build_form(self, form: Form) -> Task:
        run = form.add_stored_run(RunRequirement.TAGS)
        samples = form.add_target("Evaluate", all_boxes=True)
        protocol = add_protocol_input(form)
        directory = form.add_path(
            "out", "Report directory", "Optional: where to write report.html and report.json", is_directory=True
        )

        def run_task(progress: Progress) -> Result:
            report = dm.evaluate_filter(samples, run.pred_field, protocol=protocol, key=run.key, progress=progress)
            report.diagnosis = dm.diagnose(samples, run.pred_field, key=run.key, progress=progress)
            if run.budget:
                with suppress(InsufficientDataError):  # as in `run_evaluation`, the report then has no comparison
                    report.methods = dm.compare_methods(samples, run.pred_field, key=run.key, progress=progress)
            if directory:
                report.save(directory)
            return report

        return run_task
