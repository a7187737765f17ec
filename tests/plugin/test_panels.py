"""Panel events, through FiftyOne's operator executor."""

import json

import fiftyone as fo
import fiftyone.operators as foo
import pytest
from bson import json_util
from helpers import KNOWN, get_values

import fiftyone_dualmem as dm
from fiftyone_dualmem.plugin import NAME

pytestmark = pytest.mark.usefixtures("plugin")


def send_event(panel, samples, method="on_load", state=None, context=None, **params):
    """Send a panel event. Return the parameters of each App operator that it triggers, by name."""
    params = {"panel_id": "p", "__method__": method, "panel_state": state or {}, **params}
    result = foo.execute_operator(f"{NAME}/dualmem_{panel}", {"view": samples.view(), **(context or {})}, params=params)
    return {call["operator_uri"].rpartition("/")[2]: call["params"] for call in result.executor.to_json()["requests"]}


def render_panel(*args, **options):
    return send_event(*args, **options)["show_panel_output"]["output"]["type"]["properties"]


def get_plots(properties):
    return {name: plot["view"]["data"] for name, plot in properties["plots"]["type"]["properties"].items()}


def get_summary(properties):
    return properties["headline"]["type"]["properties"]["summary"]["view"]["label"]


def get_slider_name(properties):
    return next(name for name in properties if name.startswith("percent"))


def click_plot(panel, samples, query):
    return get_view_after_event(panel, samples, "select_boxes", id=query)


def get_view_after_event(panel, samples, method, **params):
    stages = send_event(panel, samples, method, **params).get("set_view", {}).get("view")
    return stages and fo.DatasetView._build(samples._root_dataset, json_util.loads(json.dumps(stages)))


def test_panels_draw_the_sdks_figures(fitted_dataset):
    report = dm.evaluate_filter(fitted_dataset, "predictions")
    report.diagnosis = dm.diagnose(fitted_dataset, "predictions")
    drawn = {}
    for panel, tab in [("stream", None), ("separability", None), *(("budget", n) for n in report.plot_budget())]:
        drawn |= get_plots(render_panel(panel, fitted_dataset, state={"figure": tab}))
    assert drawn == {name: figure["data"] for name, figure in report.figures().items()}


@pytest.mark.parametrize(
    ("panel", "plot"),
    [("stream", n) for n in ("tags", "tags_by_confidence", "tags_by_size", "tags_by_class")] + [("budget", "scores")],
)
def test_a_click_shows_as_many_boxes_as_the_bar_counts(fitted_dataset, panel, plot):
    for trace in get_plots(render_panel(panel, fitted_dataset, state={"figure": plot}))[plot][:2]:
        query, height = max(zip(trace["ids"], trace["y"], strict=True), key=lambda bar: bar[1])
        view = click_plot(panel, fitted_dataset, query)
        assert view.count_values("predictions.dualmem_tag") == {json.loads(query)["tag"]: height}


def test_probe_bin_click_selects_its_fraction(fitted_dataset):
    dm.diagnose(fitted_dataset, "predictions")
    trace = get_plots(render_panel("separability", fitted_dataset))["histogram_given_vectors"][1]
    query, fraction = max(zip(trace["ids"], trace["y"], strict=True), key=lambda bar: bar[1])
    assert len(click_plot("separability", fitted_dataset, query)) == round(
        fraction * get_values(fitted_dataset, "dualmem_tag").count("neg")
    )


def test_panel_follows_view_but_not_figure_selection(fitted_dataset):
    subset = fitted_dataset[:10]
    (bars,) = get_plots(render_panel("stream", subset))["tags"]
    assert bars["y"][0] == get_values(subset, "dualmem_tag").count("pos")
    assert get_plots(render_panel("stream", click_plot("stream", subset, bars["ids"][0])))["tags"] == [bars]


def test_the_slider_changes_nothing_until_its_alpha_is_applied(fitted_dataset):
    before = get_values(fitted_dataset, "dualmem_suppressed")
    name = get_slider_name(render_panel("budget", fitted_dataset))
    properties = render_panel("budget", fitted_dataset, "refresh_panel", {name: 30})
    assert get_values(fitted_dataset, "dualmem_suppressed") == before
    assert "notify" in send_event("budget", fitted_dataset, "apply_budget", **properties["apply"]["view"]["params"])
    assert "notify" not in send_event("budget", fitted_dataset, "apply_budget", alpha=0.3)
    assert get_values(fitted_dataset, "dualmem_suppressed").count(True) > before.count(True)

    report = dm.evaluate_filter(fitted_dataset, "predictions")
    removed = report.compute_metrics(report.filter)["sg"]
    counts = f"({removed.count:,} of {removed.total:,})"
    marks = properties[name]["view"]["componentsProps"]["slider"]["marks"]
    assert get_summary(properties).startswith("Preview") and counts in get_summary(properties)
    assert counts in next(mark["label"] for mark in marks if mark["value"] == 30)
    after = render_panel("budget", fitted_dataset, "refresh_panel", {name: 5})
    assert get_summary(after) == report.summary
    assert (
        "too few"
        in render_panel("budget", fitted_dataset, "refresh_panel", {get_slider_name(after): 1})["problem"]["view"][
            "label"
        ]
    )


def test_error_or_empty_selection_shows_notification(fitted_dataset):
    assert "too few" in send_event("budget", fitted_dataset, "apply_budget", alpha=0.01)["notify"]["message"]
    result = send_event("stream", fitted_dataset, "select_boxes", id=json.dumps({"label": "no such class"}))
    assert "no such boxes" in result["notify"]["message"] and "set_view" not in result


@pytest.mark.parametrize("step", ["python", "operator"])
def test_patches_view_is_refreshed_after_step(fitted_dataset, step):
    patches = fitted_dataset.load_saved_view("dualmem: suppressed").to_patches("predictions")
    if step == "python":
        dm.change_budget(fitted_dataset, 0.3)
        assert "reload_dataset" in send_event("stream", patches)
    else:
        params = {"alpha": 0.3, "view_target": "DATASET"}
        foo.execute_operator(f"{NAME}/apply_filter", {"view": patches}, params=params)
    assert len(patches) == get_values(fitted_dataset, "dualmem_suppressed").count(True)


def test_hidden_boxes_add_caveat_and_keep_filter_metrics(fitted_dataset):
    expected = get_summary(render_panel("budget", fitted_dataset))
    kept, suppressed = (fitted_dataset.load_saved_view(f"dualmem: {name}") for name in ("kept", "suppressed"))
    for view in (kept, suppressed, suppressed.to_patches("predictions")):
        properties = render_panel("budget", view)
        assert get_summary(properties) == expected and "hides boxes" in properties["caveat"]["view"]["description"]
        assert "exclude them" in render_panel("stream", view)["caveat"]["view"]["description"]
    subset = fitted_dataset[:60]
    narrowed = subset.filter_labels("predictions", fo.ViewField("confidence") > 0.5)
    assert get_summary(render_panel("budget", narrowed)) == get_summary(render_panel("budget", subset)) != expected
    selected = click_plot("budget", narrowed, json.dumps({"tag": "neg"}))
    assert len(selected) == get_values(subset, "dualmem_tag").count("neg")
    assert get_view_after_event("budget", selected, "clear_selection") == narrowed


def test_explanation_resets_selection_on_next_image(fitted_dataset):
    first, second = fitted_dataset[:2]
    labels = [{"label_id": first.ground_truth.detections[0].id, "sample_id": first.id, "field": "ground_truth"}]
    state = {"box": first.predictions.detections[-1].id}
    properties = render_panel(
        "why", fitted_dataset, state=state, context={"selected_labels": labels, "current_sample": first.id}
    )
    assert "Select an unknown box" in properties["problem"]["view"]["label"]
    properties = render_panel(
        "why", fitted_dataset, state=state, context={"selected_labels": labels, "current_sample": second.id}
    )
    assert list(properties) == ["hint"]


def test_panel_prompts_for_missing_step(dataset):
    def get_prompted_operator(panel):
        return render_panel(panel, dataset)["missing_button"]["view"]["params"]["operator"]

    assert get_prompted_operator("stream") == "run"
    dm.tag_unknowns(dataset, "predictions", known_classes=KNOWN)
    assert get_prompted_operator("budget") == get_prompted_operator("why") == "fit_filter"
    dataset[:1].set_values("ground_truth", [fo.Detections()])
    assert get_prompted_operator("stream") == "tag_unknowns"


def test_explanation_shows_neighbors_from_other_images(fitted_dataset):
    patches = fitted_dataset[:1].to_patches("predictions").match(fo.ViewField("predictions.dualmem_tag") == "pos")
    box = patches.first()
    properties = render_panel("why", patches, "on_change_selected", context={"selected": [box.id]})
    assert f"{box.predictions.dualmem_score:.2f}" in get_summary(properties)
    for side in ("pos", "neg"):
        crops = [cell["type"]["properties"]["crop"] for cell in properties[side]["type"]["properties"].values()]
        assert len(crops) == 6 and all(crop["default"].startswith("data:image/jpeg") for crop in crops)
        others = fitted_dataset[1:54].to_patches("predictions").select([c["view"]["params"]["box"] for c in crops])
        assert others.count_values("predictions.dualmem_tag") == {side: 6}


def test_the_methods_panel_shows_the_sdks_comparison_and_each_methods_losses(fitted_dataset):
    compared = dm.compare_methods(fitted_dataset, "predictions")
    (bars,) = get_plots(render_panel("methods", fitted_dataset))["methods"]
    assert [bars] == compared.figures()["methods"]["data"]
    novel = get_values(fitted_dataset[54:], "dualmem_tag").count("pos")
    assert click_plot("methods", fitted_dataset, bars["ids"][0]).count_values("predictions.dualmem_tag") == {
        "pos": novel // 10
    }
    assert "hindsight" in render_panel("methods", fitted_dataset)["as_applied"]["view"]["description"]
    assert (
        render_panel("methods", fitted_dataset[:60])["pending_button"]["view"]["params"]["operator"]
        == "compare_methods"
    )
