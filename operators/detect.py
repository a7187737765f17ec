from typing import Any

import fiftyone_dualmem as dm
from fiftyone_dualmem.core.defaults import MIN_KNOWN_CONFIDENCE
from fiftyone_dualmem.detection import require_transformers
from fiftyone_dualmem.detection.detector import OWL_MODEL

from . import sections
from .base import FormOperator, Task
from .form import Form


class Operator(FormOperator):
    title = "Detect"
    purpose = "Find known and unknown objects, or the objects that your own detector's boxes do not explain."
    icon = "center_focus_strong"

    def build_form(self, form: Form) -> Task:
        require_transformers()
        samples = form.add_target("Detect on")
        fields = form.overview.detection_fields
        description = "The directory that `dualmem undetr train` wrote, or the name of OWL-ViT or a DETR"
        model = form.add_autocomplete("model", "Model", description, [OWL_MODEL], OWL_MODEL)
        description = "Optional: your detector's boxes. They are the known boxes, and the model proposes the rest"
        options: dict[str, Any] = {
            "known_field": form.add_choice("known_field", "Known boxes", description, fields, None) if fields else None
        }
        default_field = "open_world_predictions" if "predictions" in fields else "predictions"
        field = form.add_text("pred_field", "Output field", "", default_field)
        description = "If empty, those over UN-DETR's threshold; for any other model, 16"
        options["top_k"] = form.add_number("top_k", "Unknown boxes on each image", description, None, 1, None)
        form.start_advanced_section()
        description = "The minimum confidence at which a known box removes a proposal"
        options["known_confidence"] = form.add_number(
            "known_confidence", "Confidence of known boxes", description, MIN_KNOWN_CONFIDENCE, 0.0, 1.0
        )
        options["filter"] = form.add_path(
            "filter", "Filter", "Optional: a filter file. The boxes that it suppresses are omitted"
        )
        options["overwrite"] = form.add_switch("overwrite", "Replace existing boxes in the field")
        options |= sections.add_execution_options(form)
        return lambda progress: dm.detect(samples, model, field, progress=progress, **options)
