import fiftyone_dualmem as dm
from fiftyone_dualmem.core.errors import MissingPrerequisiteError
from fiftyone_dualmem.core.progress import Progress

from .base import FormOperator, Result, Task
from .evaluate_filter import add_protocol_input
from .form import Form


class Operator(FormOperator):
    title = "Compare runs"
    purpose = "Compare detectors, tasks or filters in one table, on held-out labeled images."
    icon = "table_chart"

    def build_form(self, form: Form) -> Task:
        if not (tagged_keys := [run.key for run in dm.list_runs(form.dataset).runs if run.gt_field]):
            raise MissingPrerequisiteError(
                "There is no run to compare yet.", hint="Run `tag_unknowns` for each detector."
            )
        keys = form.add_autocomplete("keys", "Runs", "", tagged_keys, tagged_keys, many=True)
        samples = form.add_target("Compare on", all_boxes=True)
        protocol = add_protocol_input(form)
        probes = form.add_switch("probes", "Also probe each signal")
        directory = form.add_path("out", "Directory", "Optional: where to write comparison.csv", is_directory=True)

        def run_task(progress: Progress) -> Result:
            comparison = dm.compare(samples, keys, protocol=protocol, probes=probes, progress=progress)
            if directory:
                comparison.to_csv(f"{directory}/comparison.csv")
            return comparison

        return run_task
