import fiftyone_dualmem as dm

from .base import FormOperator, Task
from .form import Form, RunRequirement


class Operator(FormOperator):
    title = "Take back labels"
    purpose = "Record the labels of a hand-off as review decisions."
    icon = "move_to_inbox"

    def build_form(self, form: Form) -> Task:
        run = form.add_stored_run(RunRequirement.ANYTHING)
        sent_queues = form.overview.sent_queues
        sources = {"folder": "A directory", "file": "A label file"} | {
            name: f"The server: {name}" for name in sent_queues
        }
        source = form.add_choice("source", "From", "", sources, "folder")
        location = (
            source
            if source in sent_queues
            else form.add_path("path", "Labels", "", is_directory=source == "folder", required=True)
        )
        description = "Otherwise a label that still ends in ? is ignored"
        accept_suggestions = form.add_switch("accept_suggestions", "Accept unedited suggestions", description)
        description = "New class names to accept although they resemble a typo"
        classes = form.add_autocomplete("classes", "Confirmed classes", description, [], None, many=True) or ()
        reviewer = form.add_text("reviewer", "Reviewer", "The annotator's name")
        import_labels = dm.fetch_queue if source in sent_queues else dm.take_back
        return lambda _: import_labels(
            form.dataset,
            run.pred_field,
            location,
            accept_suggestions=accept_suggestions,
            classes=classes,
            reviewer=reviewer,
            key=run.key,
        )
