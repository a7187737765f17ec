import fiftyone_dualmem as dm
from fiftyone_dualmem.core.defaults import LABEL_FIELD
from fiftyone_dualmem.core.progress import Progress
from fiftyone_dualmem.review.similar_names import parse_renames

from .base import FormOperator, Result, Task
from .form import Form, RunRequirement


class Operator(FormOperator):
    title = "Promote accepted classes"
    purpose = "Copy the ground truth and the accepted boxes to a new field, with the next task's known classes."
    icon = "upgrade"

    def build_form(self, form: Form) -> Task:
        run = form.add_stored_run(RunRequirement.ANYTHING)
        field = form.add_text("label_field", "Label field", "A new field, or one that was promoted before", LABEL_FIELD)
        classes = form.add_autocomplete("classes", "Classes", "By default, every accepted class", [], None, many=True)
        description = "The minimum confidence of known boxes that become pseudo-labels on images without ground truth. "
        description += "If empty, the lowest with at most 5% errors"
        known_confidence = form.add_number(
            "known_confidence", "Confidence of known boxes", description, None, 0.0, None
        )
        rename = form.add_text("rename", "Classes to rename", "Comma-separated pairs, such as racket=tennis racket")
        tighten = form.add_switch(
            "tighten", "Tighten the boxes", "SAM 2 outlines each object. Seconds per image on a CPU"
        )

        def run_task(progress: Progress) -> Result:
            if tighten:
                dm.tighten_boxes(form.dataset, run.pred_field, key=run.key, progress=progress)
            return dm.promote(
                form.dataset,
                run.pred_field,
                label_field=field,
                classes=classes or None,
                rename=parse_renames(rename or ""),
                known_confidence=known_confidence,
                key=run.key,
            )

        return run_task
