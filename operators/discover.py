import fiftyone_dualmem as dm
from fiftyone_dualmem.core.defaults import DEFAULT_KEY, PRED_FIELD
from fiftyone_dualmem.detection import require_transformers

from .base import FormOperator, Task
from .form import Form


class Operator(FormOperator):
    title = "Discover"
    purpose = "Propose the objects that your detector and your labels miss. Then build the queue."
    icon = "travel_explore"

    def build_form(self, form: Form) -> Task:
        require_transformers()
        samples = form.add_target("Discover on", all_boxes=True)
        runs = form.overview.runs
        previous_run = next((run for run in runs.values() if run.discovery), None)
        fields = [
            name for name in form.overview.detection_fields if not previous_run or name != previous_run.pred_field
        ]
        known_field = gt_field = None
        if fields:
            known_field = form.add_choice("known_field", "Known boxes", "Optional: your detector's boxes", fields, None)
            gt_field = form.add_choice("gt_field", "Labels", "Optional: labels of the known classes", fields, None)
        names = form.add_text(
            "names", "Names", "Optional: comma-separated expected classes. They rank first; nothing is removed"
        )
        default_field = "discovered" if PRED_FIELD in fields else PRED_FIELD
        field = form.add_text(
            "pred_field", "Output field", "", previous_run.pred_field if previous_run else default_field
        )
        form.start_advanced_section()
        known_classes = form.add_text(
            "known_classes", "Known classes", "Comma-separated. If empty, every class in the two fields"
        )
        scene_field = form.add_text(
            "scene_field", "Scene field", "Optional: a field that names each image's clip or camera"
        )
        default_key = form.overview.find_unused_key(DEFAULT_KEY, "discovery")
        key = form.add_text("key", "Run key", "", previous_run.key if previous_run else default_key)
        ray = form.add_text("ray", "Ray cluster", "Optional: its address, or local to start one")
        return lambda progress: dm.discover(
            samples,
            field,
            known_field,
            gt_field,
            known_classes or None,
            names or None,
            scene_field=scene_field or None,
            key=key,
            ray=ray,
            cache=True,
            progress=progress,
        )
