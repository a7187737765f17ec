import fiftyone_dualmem as dm

from .base import FormOperator, Task
from .form import Form

_STEPS = {"draw": "Draw random boxes and images", "confirm": "Confirm that its images are fully labeled"}


class Operator(FormOperator):
    title = "Check training set"
    purpose = "Estimate the missing-label rate of the finished images, from random boxes and whole images."
    icon = "rule"

    def build_form(self, form: Form) -> Task:
        fields = form.list_promoted_fields()
        field = form.add_choice("label_field", "Label field", "", fields, fields[-1])
        if form.add_choice("step", "Step", "", _STEPS, "draw") == "confirm":
            reviewer = form.add_text("reviewer", "Reviewer", "By default, the user who runs FiftyOne")
            return lambda _: dm.confirm_check(form.dataset, field, reviewer=reviewer)
        return lambda _: dm.build_check(form.dataset, field)
