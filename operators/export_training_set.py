from pathlib import Path

import fiftyone_dualmem as dm
from fiftyone_dualmem.core.defaults import VALIDATION_FRACTION
from fiftyone_dualmem.io.export.writers import WRITERS

from .base import FormOperator, Task
from .form import Form


class Operator(FormOperator):
    title = "Export training set"
    purpose = "Write the finished images and their promoted labels, to train the next task."
    icon = "download"

    def build_form(self, form: Form) -> Task:
        fields = form.list_promoted_fields()
        samples = form.add_target("Export", all_boxes=True)
        field = form.add_choice("label_field", "Label field", "", fields, fields[-1])
        format = form.add_choice(
            "format", "Format", "", {name: writer.title for name, writer in WRITERS.items()}, "coco"
        )
        directory = form.add_path("folder", "Directory", "", is_directory=True, required=True)
        path = Path(directory or "", form.add_text("name", "Name", "The name of a new subdirectory", "training-set"))
        include_labeled = form.add_switch(
            "labelled_images", "Include labeled images", "Their ground truth must cover the new classes"
        )
        unfinished = form.add_switch(
            "unfinished", "Export unfinished images", "Also unchecked ones. Missing labels train as background"
        )
        validation = form.add_number(
            "validation", "Validation fraction", "Of the untagged scenes", VALIDATION_FRACTION, 0.0, 0.9
        )
        seed = form.add_number("seed", "Seed", "The seed of the split", 0, 0, None)
        description = "The field that names each image's clip or camera, or folder. If empty, the run's"
        scene_field = form.add_autocomplete("scene_field", "Scene field", description, ["folder"], None) or None
        return lambda _: dm.export_training_set(
            samples,
            field,
            path,
            format=format,
            labelled_images=include_labeled,
            unfinished=unfinished,
            validation=validation,
            seed=seed,
            scene_field=scene_field,
        )
