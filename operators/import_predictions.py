import fiftyone_dualmem as dm
from fiftyone_dualmem.core.box_formats import BOX_FORMATS
from fiftyone_dualmem.core.classes import CLASS_ORDERS
from fiftyone_dualmem.core.crowds import CROWD_MODES
from fiftyone_dualmem.core.errors import InvalidArgumentError
from fiftyone_dualmem.io.ingest.alignment import ImportOptions
from fiftyone_dualmem.io.ingest.ground_truth import TRUTH_FORMATS
from fiftyone_dualmem.io.ingest.matching import MATCHES
from fiftyone_dualmem.io.ingest.orientation import FRAMES
from fiftyone_dualmem.io.ingest.readers import FORMATS

from .base import FormOperator, Task
from .form import Form


class Operator(FormOperator):
    title = "Import predictions"
    purpose = "Add a detector's boxes to this dataset, with images and labels if it lacks them."
    icon = "upload_file"

    def build_form(self, form: Form) -> Task:
        is_empty = form.overview.is_empty
        samples = form.dataset if is_empty else form.add_target("Import onto")
        description = "The directory of images" if is_empty else "Optional: a directory of images to add to the dataset"
        images = form.add_path("images", "Images", description, is_directory=True, required=is_empty)
        predictions = _add_file_or_directory(
            form, "predictions", "The detector's boxes: COCO, VOC, YOLO, CSV or a recording"
        )
        annotations = _add_file_or_directory(form, "annotations", "Optional: ground truth for some of the images")
        form.start_advanced_section()
        import_options = ImportOptions(
            form.add_choice("format", "Format of the predictions", "By default, detected", FORMATS, None),
            form.add_autocomplete(
                "classes", "Classes", "The names of the ids: an order, a,b,c or a file", list(CLASS_ORDERS), None
            ),
            form.add_number("first_id", "Id of the first class", "", None, 0, None),
            form.add_text("unknown_id", "Id of the unknown class", "A number, or none"),
            form.add_choice("box_format", "Box format", "The suffix n means normalized coordinates", BOX_FORMATS, None),
            form.add_choice(
                "frame", "Frame", "The boxes' coordinate frame, if EXIF or the listed size differs", FRAMES, None
            ),
            form.add_path("detector_features", "Detector features", "Optional: an .npz file with ids and vectors"),
            match_by=form.add_choice("match_by", "Match images by", "What a numeric image name means", MATCHES, None),
        )
        image_list = form.add_path(
            "image_list", "Image list", "Optional: the images to take from a directory of VOC XML"
        )
        gt_options = ImportOptions(
            form.add_choice("gt_format", "Format of the annotations", "By default, detected", TRUTH_FORMATS, None),
            form.add_text("gt_classes", "Classes of the annotations", "The names of their ids: a,b,c or a file"),
            box_format=form.add_choice("gt_box_format", "Box format of the annotations", "", BOX_FORMATS, None),
            frame=import_options.frame,
            image_list=image_list,
            match_by=import_options.match_by,
            crowds=form.add_choice("crowds", "Crowds", "What the labels with iscrowd are", CROWD_MODES, None),
        )
        options = {
            "options": import_options,
            "gt_options": gt_options,
            "pred_field": form.add_text("pred_field", "Field for the predictions", "", "predictions"),
            "gt_field": form.add_text("gt_field", "Field for the annotations", "", "ground_truth"),
            "keep_empty": form.add_switch("keep_empty", "Treat images annotated with no box as having no object"),
            "overwrite": form.add_switch("overwrite", "Replace existing boxes in these fields"),
        }
        if not (predictions or annotations):
            raise InvalidArgumentError("Neither predictions nor annotations are selected.", hint="Choose one, or both.")
        return lambda progress: dm.import_files(samples, images, predictions, annotations, progress=progress, **options)


def _add_file_or_directory(form: Form, name: str, description: str) -> str | None:
    """Add a checkbox and a path input: FiftyOne's file explorer selects either files or directories."""
    is_directory = form.add_switch(f"{name}_in_folder", f"The {name} are a directory of files")
    return form.add_path(name, name.capitalize(), description, is_directory=is_directory)
