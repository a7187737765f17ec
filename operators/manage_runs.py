from fiftyone.operators import types

import fiftyone_dualmem as dm
from fiftyone_dualmem.core.progress import Progress

from .base import FormOperator, Result, Task
from .form import Form, RunRequirement, add_message, add_table


class Operator(FormOperator):
    title = "Manage runs"
    purpose = "List, rename or delete runs. No box is ever deleted."
    icon = "settings"
    risk = "high"

    def build_form(self, form: Form) -> Task:
        run_table = dm.list_runs(form.dataset)
        add_table(form.inputs, "runs", run_table.headers, run_table.rows())
        run = form.add_stored_run(RunRequirement.ANYTHING)
        action = form.add_choice(
            "action", "Action", "", {"list": "List", "rename": "Rename", "delete": "Delete"}, "list"
        )
        new_key = ""
        delete_embeddings = False
        if action == "rename":
            new_key = form.add_text("new_key", f"New key for {run.key}", "", required=True)
        if action == "delete":
            message = f"This deletes the filter of {run.key!r}, its tags, scores and decisions, and its saved views."
            add_message(form.inputs, "warning", types.Warning, message)
            delete_embeddings = form.add_switch("vectors", "Also delete the embeddings that no other run uses")

        def run_task(_: Progress) -> Result:
            if action == "rename":
                dm.rename_run(form.dataset, run.key, new_key)
            elif action == "delete":
                dm.delete_run(form.dataset, run.key, vectors=delete_embeddings)
            return dm.list_runs(form.dataset)

        return run_task
