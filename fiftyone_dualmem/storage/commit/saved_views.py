"""A run's saved views and workspace."""

from collections.abc import Iterable
from itertools import count

import fiftyone as fo
from fiftyone import ViewField as F
from fiftyone.core.utils import to_slug

from fiftyone_dualmem.core.verdicts import Verdict
from fiftyone_dualmem.storage.attributes import SUPERSEDED
from fiftyone_dualmem.storage.runs import Run

PANELS = ("dualmem_stream", "dualmem_separability", "dualmem_budget", "dualmem_why")
_GUARD_FIELD = "created_at"


def _get_description_suffix(run: Run) -> str:
    """Return the suffix of the run's view and workspace descriptions, which distinguishes them from a user's."""
    return f"(DualMem run {run.key})"


def _prevent_save(view: fo.DatasetView) -> fo.DatasetView:
    """Return `view` with a no-op edit of a read-only field, for which FiftyOne's `save()` raises a `ValueError`.

    Saving would delete the hidden boxes, and the review log restores only the reviewed ones.
    """
    return view.set_field(_GUARD_FIELD, F(_GUARD_FIELD))


def save_views(dataset: fo.Dataset, run: Run) -> None:
    """Save the run's missing views and workspace. They filter on the run's attributes, so they follow a new budget.

    The descriptions are a stored format: they identify the views in existing datasets.
    """
    is_suppressed = F(run.get_attribute_name("suppressed")) == True  # noqa: E712
    is_novel = F("review_verdict") == Verdict.NOVEL.value
    is_kept = (~is_suppressed | is_novel) & (F(SUPERSEDED) != True)  # noqa: E712
    views = {
        "kept": (is_kept, "Known boxes, and the unknown boxes that the filter keeps"),
        "suppressed": (is_suppressed, "The unknown boxes that the filter removes"),
    }
    if dataset.has_sample_field(f"{run.pred_field}.detections.{run.get_attribute_name('object')}"):
        views["objects"] = (F(run.get_attribute_name("object")) > 0, "One box for each likely novel object")
    if dataset.has_sample_field(f"{run.pred_field}.detections.{run.get_attribute_name('tag')}"):
        views["novel objects lost"] = (
            is_suppressed & (F(run.get_attribute_name("tag")) == "pos"),
            "Suppressed boxes on novel objects",
        )
        is_likely_unlabeled = (
            (F(run.get_attribute_name("tag")) == "neg")
            & (F(run.get_attribute_name("score")) < 0)
            & F(run.get_attribute_name("score")).exists()
        )
        views["labels missing"] = (
            is_likely_unlabeled,
            "Background by the labels, but more like an object by its score",
        )
    saved_descriptions = {
        view.description for view in dataset._doc.get_saved_views() if _GUARD_FIELD in "".join(view.view_stages)
    }
    for title, (condition, summary) in views.items():
        if f"{summary} {_get_description_suffix(run)}" not in saved_descriptions:
            view = dataset.filter_labels(run.pred_field, condition, only_matches=title != "kept")
            save_view(dataset, run, title, summary, _prevent_save(view))

    description = f"The grid beside the panels {_get_description_suffix(run)}"
    spaces = dataset._doc.get_workspaces()
    if description not in {space.description for space in spaces}:
        panels = _build_tab_space([fo.Panel(type=name, state={"state": {"run": run.key}}) for name in PANELS])
        grid = _build_tab_space([fo.Panel(type="Samples", pinned=True)])
        layout = fo.Space(children=[grid, panels], orientation="horizontal", sizes=[0.35, 0.65])
        dataset.save_workspace(
            _find_unused_name(run.key, (space.slug for space in spaces)), layout, description=description
        )


def save_discovery_view(dataset: fo.Dataset, run: Run) -> None:
    summary = "Known boxes, accepted boxes and the queue"
    if f"{summary} {_get_description_suffix(run)}" not in {view.description for view in dataset._doc.get_saved_views()}:
        rejected_verdicts = [verdict.value for verdict in Verdict if not verdict.is_exportable]
        filtered_view = dataset.filter_labels(
            run.pred_field, ~F("review_verdict").is_in(rejected_verdicts), only_matches=False
        )
        save_view(dataset, run, "without background", summary, filtered_view)


def save_view(dataset: fo.Dataset, run: Run, title: str, summary: str, view: fo.DatasetView) -> str:
    """Save `view`, replacing the run's previous view with the same `summary`, and return its name."""
    description = f"{summary} {_get_description_suffix(run)}"
    for previous_view in dataset._doc.get_saved_views():
        if previous_view.description == description:
            dataset.delete_saved_view(previous_view.name)
    name = _find_unused_name(f"{run.key}: {title}", (view.slug for view in dataset._doc.get_saved_views()))
    dataset.save_view(name, view, description=description)
    return name


def _find_unused_name(name: str, slugs: Iterable[str]) -> str:
    """Return `name`, numbered if its slug is used or empty. A slug has only lowercase Latin letters and digits."""
    used_slugs = set(slugs)
    if any(character.isascii() and character.isalnum() for character in name) and to_slug(name) not in used_slugs:
        return name
    candidates = (f"{name} ({number})" for number in count(2))
    return next(candidate for candidate in candidates if to_slug(candidate) not in used_slugs)


def _build_tab_space(panels: list[fo.Panel]) -> fo.Space:
    # Without an active child, the App renders nothing.
    return fo.Space(children=panels, active_child=panels[0].component_id)


def delete_views(dataset: fo.Dataset, run: Run) -> None:
    for view in dataset._doc.get_saved_views():
        if (view.description or "").endswith(_get_description_suffix(run)):
            dataset.delete_saved_view(view.name)
    for space in dataset._doc.get_workspaces():
        if (space.description or "").endswith(_get_description_suffix(run)):
            dataset.delete_workspace(space.name)
