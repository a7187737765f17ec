"""Formats the functions and parameters that a message references as the App's forms and inputs."""

from fiftyone_dualmem.core.hints import Reference, format_references

FORM_TITLES = {
    "accept_in_bulk": "Accept in bulk",
    "apply_filter": "Apply filter",
    "build_audit": "Audit",
    "build_bulk_sample": "Accept in bulk",
    "build_check": "Check training set",
    "build_queue": "Build queue",
    "calibrate_from_audit": "Audit",
    "compare_methods": "Compare methods",
    "complete_classes": "Complete classes",
    "compute_embeddings": "Compute embeddings",
    "confirm_check": "Check training set",
    "delete_run": "Manage runs",
    "detect": "Detect",
    "discover": "Discover",
    "evaluate_filter": "Evaluate filter",
    "export_training_set": "Export training set",
    "fetch_queue": "Take back labels",
    "finish_images": "Finish images",
    "fit_filter": "Fit filter",
    "hand_off": "Hand off queue",
    "import_annotations": "Import predictions",
    "import_files": "Import predictions",
    "import_images": "Import predictions",
    "import_predictions": "Import predictions",
    "load_filter": "Load filter",
    "promote": "Promote accepted classes",
    "recalibrate_filter": "Recalibrate filter",
    "rename_run": "Manage runs",
    "reopen_images": "Finish images",
    "run": "Run everything",
    "send_queue": "Hand off queue",
    "tag_unknowns": "Tag unknowns",
    "take_back": "Take back labels",
}
"""Public function -> title of the form that calls it."""

INPUT_LABELS = {
    "accept_suggestions": "Accept unedited suggestions",
    "alpha": "Budget (alpha)",
    "batch_size": "Batch size",
    "box_format": "Box format",
    "classes": "Classes",
    "confidence": "Confidence",
    "critic": "Critic",
    "crowds": "Crowds",
    "detector_features": "Detector features",
    "embeddings": "Precomputed embeddings",
    "first_id": "Id of the first class",
    "force": "Include images with unreviewed boxes",
    "frame": "Frame",
    "format": "Format",
    "gt_box_format": "Box format of the annotations",
    "gt_classes": "Classes of the annotations",
    "gt_field": "Ground truth",
    "gt_format": "Format of the annotations",
    "gt_frame": "Frame",
    "gt_match_by": "Match images by",
    "hold_out": "Hold out",
    "image_list": "Image list",
    "key": "Run key",
    "known_classes": "Known classes",
    "known_confidence": "Confidence of known boxes",
    "known_field": "Known boxes",
    "known_only": "Known-only images",
    "label_field": "Label field",
    "labelled": "Include labeled images",
    "labelled_images": "Include labeled images",
    "like": "Example box",
    "match_by": "Match images by",
    "min_confidence": "Minimum confidence",
    "overwrite": "Replace existing boxes",
    "preset": "Preset",
    "rename": "Classes to rename",
    "scene_field": "Scene field",
    "second_look": "Second look",
    "size": "Size",
    "text": "Phrase",
    "top_k": "Top k",
    "unfinished": "Export unfinished images",
    "unknown_id": "Id of the unknown class",
    "unknown_label": "Unknown label",
    "validation": "Validation fraction",
}
"""Parameter -> label of its input, or a prefix of that label."""


def format_app_message(message: str) -> str:
    """Return `message` with its references formatted for the App. One that has no form or input is unchanged."""
    return format_references(message, _format_reference)


def _format_reference(reference: Reference) -> str | None:
    if reference.value is None and reference.name in FORM_TITLES:
        return f"'DualMem: {FORM_TITLES[reference.name]}'"
    if (label := INPUT_LABELS.get(reference.name)) is None:
        return None
    if reference.value is None:
        return f"'{label}'"
    value = {"True": "checked", "False": "unchecked", "None": "empty"}.get(reference.value, reference.value_text)
    return f"'{label}' ({value})"
