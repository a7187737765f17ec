from pathlib import Path

import fiftyone_dualmem as dm

from .base import FormOperator, Task
from .form import Form, RunRequirement

_FILE_FORMATS = {"coco": "COCO", "yolo": "YOLO", "csv": "CSV"}
_SERVERS = {"labelstudio": "Label Studio", "cvat": "CVAT (untested)"}


class Operator(FormOperator):
    title = "Hand off queue"
    purpose = "Export the queue's unreviewed boxes and their images to a labeling tool."
    icon = "outbox"

    def build_form(self, form: Form) -> Task:
        run = form.add_stored_run(RunRequirement.QUEUE)
        samples = form.add_target("Hand off")
        destination = form.add_choice("to", "To", "", _FILE_FORMATS | _SERVERS, "coco")
        classes = form.add_autocomplete("classes", "More labels to offer", "", [], None, many=True) or ()
        if destination in _SERVERS:
            url = form.add_text("url", "Server URL", "The images are uploaded there", required=True)
            return lambda _: dm.send_queue(
                samples, run.pred_field, backend=destination, url=url, classes=classes, key=run.key
            )
        directory = form.add_path("folder", "Directory", "", is_directory=True, required=True)
        path = Path(directory or "", form.add_text("name", "Name", "The name of a new subdirectory", "hand-off"))
        return lambda _: dm.hand_off(samples, run.pred_field, path, format=destination, classes=classes, key=run.key)
