import fiftyone_dualmem as dm
from fiftyone_dualmem.core.errors import format_count

from .base import FormOperator, Task
from .form import Form, RunRequirement

_ACTIONS = {"finish": "Mark as finished", "reopen": "Reopen", "list": "Save a view of the images to finish"}


class Operator(FormOperator):
    title = "Finish images"
    purpose = "Mark images as fully reviewed, so that a training set includes them."
    icon = "done_all"

    def build_form(self, form: Form) -> Task:
        run = form.add_stored_run(RunRequirement.ANYTHING)
        samples = form.add_target("Use")
        action = form.add_choice("action", "Action", "", _ACTIONS, "finish")
        if action == "reopen":
            return lambda _: (
                f"Reopened {format_count(dm.reopen_images(samples, run.pred_field, key=run.key), 'image')}."
            )
        if action == "finish":
            force = form.add_switch("force", "Include images with unreviewed boxes", "They train as background")
            reviewer = form.add_text("reviewer", "Reviewer", "By default, the user who runs FiftyOne")
            return lambda _: dm.finish_images(samples, run.pred_field, force=force, reviewer=reviewer, key=run.key)

        def save_view(_: object) -> str:
            view = dm.images_to_finish(samples, run.pred_field, save=True, key=run.key)
            return (
                f"The saved view 'images to finish' holds {format_count(len(view), 'image')}, fewest boxes left first."
            )

        return save_view
