"""The filtering workflow in the App, in a real browser, from an empty dataset."""

import fiftyone as fo
import pytest
from app import expect, open_app
from helpers import KNOWN, edit_json, get_values

import fiftyone_dualmem as dm
from fiftyone_dualmem.plugin import NAME

MARKUP = "<b>kite</b><img src=x onerror=alert(1)>"
MARKDOWN = "**a** ![x](y) <b>z a_b_c.json"


@pytest.mark.slow
def test_from_a_predictions_file_to_a_cleaned_dataset(browser, plugin, empty_dataset, writable_scenes):
    dataset, alerts = empty_dataset, []
    edit_json(writable_scenes / "annotations.json", lambda content: content["categories"][4].update(name=MARKUP))
    with open_app(browser, dataset) as app:
        page = app.page
        page.on("dialog", lambda dialog: alerts.append(dialog))
        app.open_form("Import predictions")
        for label, name in (
            ("Images", "images"),
            ("Predictions", "predictions.json"),
            ("Annotations", "annotations.json"),
        ):
            app.type_path(label, writable_scenes / name)
        app.execute("on 72 images into 'predictions'")
        app.close_result()
        for title, outcome in (
            ("Tag unknowns", "are novel objects"),
            ("Compute embeddings", "Using the precomputed embeddings"),
            ("Fit filter", "With 90% confidence"),
            ("Apply filter", "and suppressed"),
        ):
            app.open_form(title)
            if title == "Compute embeddings":
                app.type_path("Precomputed embeddings", writable_scenes / "vectors.npz")
            app.execute(outcome)
            app.close_result()
        dataset.reload()

        app.open_panel("stream")
        expect(page.locator("[data-cy=dualmem-tags_by_class] .xtick").filter(has_text=MARKUP)).to_have_count(1)
        app.click_bar("tags", 0)
        app.expect_grid(f"{get_values(dataset, 'dualmem_tag').count('pos')} patches")
        assert set(app.session.view.values("predictions.dualmem_tag")) == {"pos"}

        app.open_panel("separability")
        page.get_by_role("button", name="Probe it").click()
        expect(page.locator("[data-cy=dualmem-histogram_given_vectors] .point").first).to_be_attached()

        app.open_panel("budget")
        expect(page.get_by_text("against a budget of 10%")).to_be_visible()
        expect(page.locator("[data-cy=dualmem-trade_off] .point").first).to_be_attached()

        app.open_panel("why")
        app.select_first_patch()
        expect(page.get_by_text("Ground-truth tag: novel object")).to_be_visible()
        expect(page.locator("img[src^='data:image/jpeg']")).to_have_count(13)
    assert not alerts


@pytest.mark.slow
def test_panels_and_messages_stay_consistent(browser, plugin, fitted_dataset, scenes, tmp_path):
    """The checks share one App session, because starting it takes longer than all of them."""
    dataset = fitted_dataset
    options = {"known_classes": KNOWN, "calibration": dataset[:54], "embeddings": scenes / "vectors.npz"}
    dm.run(dataset, "predictions", key="loose", alpha=0.3, **options)
    panels = [fo.Panel(type=f"dualmem_{name}") for name in ("budget", "methods", "stream", "why")]
    grid = fo.Panel(type="Samples", pinned=True)
    halves = [fo.Space(children=tabs, active_child=tabs[0].component_id) for tabs in ([grid], panels)]
    spaces = fo.Space(children=halves, orientation="horizontal", sizes=[0.3, 0.7])
    with open_app(browser, dataset.load_saved_view("dualmem: suppressed"), (1366, 768), spaces=spaces) as app:
        check_view_does_not_change_filter_metrics(app, dataset)
        check_empty_selection_shows_notice(app, dataset)
        check_new_budget_is_applied_once(app, dataset)
        check_show_all_restores_view(app, dataset)
        check_panels_follow_selected_run(app)
        check_ground_truth_box_shows_hint(app, dataset)
        check_message_escapes_markdown(app, tmp_path)


def check_view_does_not_change_filter_metrics(app, dataset):
    app.expect_text(dm.evaluate_filter(dataset, "predictions").summary)
    app.expect_text("The view hides boxes")
    app.select_tab("Methods")
    app.click_bar("methods", 0)
    app.expect_grid(f"{get_values(dataset[54:], 'dualmem_tag').count('pos') // 10} patches")


def check_empty_selection_shows_notice(app, dataset):
    """An empty bar cannot be clicked, so this sends the request that the click would."""
    params = {"panel_id": "p", "__method__": "select_boxes", "panel_state": {}, "id": '{"label": "no such class"}'}
    request = {"operator_uri": f"{NAME}/dualmem_stream", "dataset_name": dataset.name, "params": params}
    response = app.page.request.post(f"http://127.0.0.1:{app.session.server_port}/operators/execute", data=request)
    assert response.ok and "There are no such boxes" in response.text() and "Traceback" not in response.text()


def check_new_budget_is_applied_once(app, dataset):
    app.session.view = dataset.view()
    app.select_tab("Unknown stream")
    app.expect_text("on 72 labeled images")
    app.click_bar("tags", 2)
    app.expect_grid(f"{get_values(dataset, 'dualmem_tag').count('neg'):,} patches")
    app.select_tab("Budget")
    app.move_slider((20 - 0.5) / 49.5)
    app.expect_text("20%: background removed")
    app.expect_text("Preview: with a budget of 20%, the filter would remove")
    app.page.get_by_role("button", name="Apply 20% to the dataset").dblclick()
    expect(app.page.get_by_role("button", name="20% is applied")).to_be_visible()
    expect(app.page.get_by_text("and suppressed")).to_have_count(1)
    expect(app.page.get_by_text("another job")).to_have_count(0)
    stored = dataset.filter_labels("predictions", fo.ViewField("dualmem_tag") == "neg")
    assert app.session.view.values("predictions.dualmem_suppressed") == get_values(stored, "dualmem_suppressed")


def check_show_all_restores_view(app, dataset):
    patches = dataset[60:62].filter_labels("predictions", fo.ViewField("label") == "unknown").to_patches("predictions")
    app.session.view = patches
    app.expect_grid(f"{len(patches)} patches")
    app.select_tab("Why this box")
    app.select_first_patch()
    app.page.locator("img[src^='data:image/jpeg']").nth(1).click()
    app.expect_grid("1 patch")
    app.page.get_by_role("button", name="Show all").click()
    app.expect_grid(f"{len(patches)} patches")


def check_panels_follow_selected_run(app):
    app.choose_run("loose")
    app.select_tab("Budget")
    app.expect_text("against a budget of 30%")
    expect(app.page.locator(".MuiSlider-root input").last).to_have_value("30")
    app.choose_run("dualmem")
    app.expect_text("against a budget of 20%")
    expect(app.page.locator(".MuiSlider-root input").last).to_have_value("20")


def check_ground_truth_box_shows_hint(app, dataset):
    truth = dataset[:1].to_patches("ground_truth")
    app.session.view = truth
    app.expect_grid(f"{len(truth)} patches")
    app.select_tab("Why this box")
    app.select_first_patch()
    app.expect_text("This box is in 'ground_truth'")
    app.session.clear_selected()
    app.expect_text("Select an unknown box: select a patch")


def check_message_escapes_markdown(app, tmp_path):
    (tmp_path / MARKDOWN).write_text("?")
    app.session.clear_view()
    app.open_form("Import predictions")
    app.type_path("Predictions", tmp_path / MARKDOWN)
    app.execute(MARKDOWN)


def test_report_follows_system_color_scheme(browser, fitted_dataset, tmp_path):
    dm.evaluate_filter(fitted_dataset, "predictions").save(tmp_path)
    page = browser.new_page(color_scheme="light")
    page.goto((tmp_path / "report.html").as_uri())
    title = page.locator(".gtitle").first
    expect(title).to_have_css("fill", "rgb(0, 0, 0)")
    page.emulate_media(color_scheme="dark")
    expect(title).to_have_css("fill", "rgb(255, 255, 255)")
