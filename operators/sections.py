"""Groups of inputs that several forms share. Most return keyword arguments for a public function."""

from typing import TYPE_CHECKING, Any

import fiftyone as fo

from fiftyone_dualmem.core.classes import SPLITS, infer_split, normalize_class_name
from fiftyone_dualmem.core.errors import MissingPrerequisiteError
from fiftyone_dualmem.filtering.api.options import FitOptions
from fiftyone_dualmem.filtering.presets import LABEL_FREE, PRESETS
from fiftyone_dualmem.models.encoders import CRITICS

from .form import Form

if TYPE_CHECKING:
    from fiftyone_dualmem.storage.runs import Run

_COCO_CLASS_COUNT = 80


def add_unknown_label(form: Form, run: "Run") -> tuple[str, set[str], list[str]]:
    """Return the unknown label, the normalized names that are not known classes, and the other predicted labels."""
    labels = sorted(form.overview.sample_labels(run.pred_field))
    candidates = [
        label for label in labels if normalize_class_name(label) == normalize_class_name(run.prefilter.unknown_label)
    ]
    candidates += [label for label in labels if label.lower().startswith("unk") or label.isdecimal()][::-1]
    description = "The detector's label for unknown objects"
    default = next(iter(candidates), run.prefilter.unknown_label)
    unknown_label = form.add_autocomplete("unknown_label", "Unknown label", description, labels, default)
    unknown_names = {normalize_class_name(default), normalize_class_name(unknown_label)}
    return unknown_label, unknown_names, [label for label in labels if normalize_class_name(label) not in unknown_names]


def _infer_known_split(form: Form, run: "Run", unknown: set[str], predicted: list[str]) -> str | None:
    """Return the split that the predictions declare or nearly cover. All 80 COCO names may be the annotations'."""
    declared = {*map(normalize_class_name, [*form.overview.get_categories(run.pred_field).values(), *predicted])}
    declared -= unknown
    exact_splits = (
        name
        for name, classes in SPLITS.items()
        if len(classes) < _COCO_CLASS_COUNT and declared == {*map(normalize_class_name, classes)}
    )
    return next(exact_splits, infer_split(predicted))


def add_ground_truth(form: Form, run: "Run") -> dict[str, Any]:
    if not (fields := [field for field in form.list_fields() if field != run.pred_field]):
        raise MissingPrerequisiteError(
            "The dataset has no ground truth.",
            hint="Add annotations with `import_annotations`, or run `fit_filter` with `preset='label-free'`.",
        )
    candidates = [f for f in fields if f == run.gt_field] + [f for f in fields if "truth" in f or f.startswith("gt")]
    gt_field = form.add_choice(
        "gt_field", "Ground truth", "Labels for some of the images", fields, [*candidates, *fields][0]
    )
    unknown, not_known, predicted = add_unknown_label(form, run)

    known = form.ctx.params.get("known_classes")
    if not known or not isinstance(known, str):
        default = run.split if run.known_classes else _infer_known_split(form, run, not_known, predicted)
        options = {"list": "A list of classes", **{name: f"{name} ({len(c)} classes)" for name, c in SPLITS.items()}}
        description = "What the detector was trained on. Every other labeled class is novel"
        known = form.add_choice(
            "split", "Known classes", description, options, default if default and not known else "list"
        )
    if known == "list":
        declared = form.overview.get_categories(gt_field).values()
        choices = sorted({*predicted, *declared, *form.overview.sample_labels(gt_field)})
        description = "" if run.known_classes else "Inferred from the predicted labels of the first images"
        known = form.add_autocomplete(
            "known_classes", "Classes", description, choices, list(run.known_classes) or predicted, True
        )
    return {"gt_field": gt_field, "unknown_label": unknown, "known_classes": known}


def add_sample_tag(form: Form, name: str, label: str, description: str) -> fo.DatasetView | None:
    """Add a sample tag input. Return the images with that tag, or None if the input is empty."""
    tag = form.add_autocomplete(name, label, description, form.overview.sampled_tags, None)
    return form.dataset.match_tags(tag) if tag else None


def add_coverage(form: Form, run: "Run") -> dict[str, Any]:
    description = "The sample tag of images on which only known classes were labelled"
    options = {"known_only": add_sample_tag(form, "known_only_tag", "Known-only images", description)}
    description = "The sample tag of unlabeled images that contain no object"
    options["empty"] = add_sample_tag(form, "empty_tag", "Empty images", description)
    if run.known_only.text and form.add_switch("no_known_only", "None of these images is known-only any more"):
        options["known_only"] = []
    description = (
        "The field that names each image's clip or camera, or folder. If empty, visual similarity defines scenes"
    )
    scene_field = form.add_autocomplete("scene_field", "Scene field", description, ["folder"], run.scene_field)
    options["scene_field"] = None if form.is_cleared("scene_field") else scene_field or None
    return options | _add_prefilter(form, run)


def _add_prefilter(form: Form, run: "Run") -> dict[str, Any]:
    """Add the pre-filter's inputs, with the run's values. Clearing one, or the checkbox, removes the limit."""
    if run.prefilter.description and form.add_switch("no_cut", "Remove the run's top k and minimum confidence"):
        return {"top_k": None, "min_confidence": None}
    description = "Pre-filter: keep each image's k most confident unknown boxes"
    limits = {"top_k": form.add_number("top_k", "Top k", description, run.prefilter.top_k, 1, None)}
    description = "Pre-filter: drop the unknown boxes below this confidence"
    limits["min_confidence"] = form.add_number(
        "min_confidence", "Minimum confidence", description, run.prefilter.min_confidence, 0.0, None
    )
    return {name: None if form.is_cleared(name) else value for name, value in limits.items()}


def add_alpha(form: Form, run: "Run") -> float:
    description = "The maximum fraction of novel boxes to suppress: 0.1 is 10%"
    return form.add_number(
        "alpha", "Budget (alpha)", description, run.budget.alpha if run.budget else FitOptions.alpha, 0.001, 0.999
    )


def add_embeddings_file(form: Form) -> str | None:
    return form.add_path(
        "embeddings", "Precomputed embeddings", "Optional: an .npz file with ids and vectors, instead of a critic"
    )


def add_embedding_options(form: Form, run: "Run") -> dict[str, Any]:
    choices = sorted({*CRITICS, *(critic.name for critic in run.critics if critic.is_precomputed)})
    default_critic = run.selected_critic.name if run.selected_critic else PRESETS["default"].critic
    critic = form.add_autocomplete(
        "critic", "Critic", f"The model that embeds the boxes. If empty: {default_critic}", choices, None
    )
    return {"critic": critic, "embeddings": add_embeddings_file(form)}


def add_preset(form: Form, run: "Run | None") -> str:
    """Add the preset input, which defaults to the preset of the run's filter."""
    presets = {"default": "Default: with a recall guarantee", "paper": "Paper: DualMem as published, with no guarantee"}
    presets[LABEL_FREE] = "Label-free: needs no labels of novel objects, and has no guarantee"
    return form.add_choice(
        "preset", "Preset", "", presets, (run and form.overview.get_preset(run)) or FitOptions.preset
    )


def add_method_options(form: Form, run: "Run") -> dict[str, Any]:
    default_confidence = (run.budget and run.budget.confidence) or FitOptions.confidence
    return {
        "confidence": form.add_number(
            "confidence", "Confidence", "The confidence level of the recall guarantee", default_confidence, 0.5, 0.999
        ),
        "seed": form.add_number("seed", "Seed", "Seeds the split of the images", FitOptions.seed, 0, None),
        **add_embedding_options(form, run),
    }


def add_batch_options(form: Form) -> dict[str, Any]:
    return {
        "batch_size": form.add_number("batch_size", "Batch size", "If empty, one that suits the device", None, 1, None),
        "num_workers": form.add_number("num_workers", "Workers", "Threads that read images", None, 0, None),
    }


def add_execution_options(form: Form) -> dict[str, Any]:
    return add_batch_options(form) | {
        "ray": form.add_text("ray", "Ray cluster", "Optional: its address, or local to start one")
    }
