"""The operators, through FiftyOne's loading, validation and execution."""

import asyncio
import json
import os
import subprocess
import sys
from pathlib import Path
from runpy import run_path
from types import SimpleNamespace

import fiftyone as fo
import fiftyone.operators as foo
import pytest
from fiftyone.operators.delegated import DelegatedOperationService
from fiftyone.operators.executor import ExecutionContext
from helpers import KNOWN, get_values, read_json

import fiftyone_dualmem as dm
from fiftyone_dualmem.core.classes import SPLITS
from fiftyone_dualmem.plugin import NAME, check_plugin

pytestmark = pytest.mark.usefixtures("plugin")
OPERATORS = Path(__file__).parents[2] / "operators"
messages = SimpleNamespace(**run_path(str(OPERATORS / "messages.py")))


def get_operator(name):
    return foo.get_operator(f"{NAME}/{name}")


def get_form_inputs(name, dataset, **params):
    return (
        get_operator(name)
        .resolve_input(ExecutionContext({"dataset_name": dataset.name, "params": params}))
        .type.properties
    )


def test_operators_match_sdk_report(empty_dataset, scenes, tmp_path):
    dataset, paths = empty_dataset, {n: str(scenes / f"{n}.json") for n in ("predictions", "annotations")}
    assert "72 images" in get_operator("import_predictions")(dataset, images=str(scenes / "images"), **paths)["summary"]
    get_operator("tag_unknowns")(dataset)
    get_operator("compute_embeddings")(dataset, embeddings=str(scenes / "vectors.npz"))
    get_operator("fit_filter")(dataset)
    get_operator("apply_filter")(dataset)
    result = get_operator("evaluate_filter")(dataset, out=str(tmp_path))
    expected = dm.run(
        dataset, "predictions", known_classes=KNOWN, embeddings=scenes / "vectors.npz", key="sdk"
    ).to_dict()
    for name in ("tags", "raw", "filtered", "probes", "sweep", "comparison"):
        assert result[name] == expected[name]
        assert json.loads(json.dumps(expected[name])) == read_json(tmp_path / "report.json")[name]


def test_form_infers_defaults_and_reports_prerequisites(dataset):
    inputs = get_form_inputs("run", dataset)
    defaults = [inputs[name].default for name in ("pred_field", "gt_field", "unknown_label", "known_classes")]
    assert defaults == ["predictions", "ground_truth", "unknown", KNOWN]
    assert "Tag unknowns" in get_form_inputs("fit_filter", dataset)["missing"].error_message
    assert "Fit filter" in get_form_inputs("apply_filter", dataset)["missing"].error_message


@pytest.mark.parametrize("target", ["selection", "patches"])
def test_an_operator_works_on_its_target_alone(dataset, target):
    context = {"view": dataset[:1].to_patches("predictions")}
    if target == "selection":
        context = {"dataset": dataset, "selected": [dataset.first().id], "view_target": "SELECTED_SAMPLES"}
    foo.execute_operator(f"{NAME}/tag_unknowns", context, params={"known_classes": KNOWN})
    assert any(get_values(dataset[:1], "dualmem_tag")) and not any(get_values(dataset[1:], "dualmem_tag"))


def test_a_delegated_job_runs_in_a_worker(dataset, scenes):
    get_operator("run")(dataset, embeddings=str(scenes / "vectors.npz"), delegate=True)
    assert not dataset.list_runs()
    service = DelegatedOperationService()
    service.execute_queued_operations(dataset_name=dataset.name)
    (job,) = service.list_operations(dataset_name=dataset.name)
    assert job.run_state == "completed" and "the filter removed" in job.result.result["summary"]


@pytest.mark.slow
def test_task_longer_than_operator_timeout_succeeds(dataset):
    program = f"""
import time, fiftyone as fo, fiftyone.operators as foo, fiftyone_dualmem as dm
dm.tag_unknowns = lambda *args, **options: time.sleep(1.5) or "finished"
print(foo.get_operator("{NAME}/tag_unknowns")(fo.load_dataset({dataset.name!r}))["summary"])
"""
    environment = {**os.environ, "FIFTYONE_OPERATOR_TIMEOUT": "1"}
    process = subprocess.run(
        [sys.executable, "-c", program], env=environment, capture_output=True, text=True, check=False
    )
    assert process.stdout.strip() == "finished", process.stderr


def test_a_call_in_a_notebooks_event_loop_raises_its_error(dataset):
    async def run_cell():
        get_operator("tag_unknowns")(dataset, known_classes="cra,house")

    with pytest.raises(Exception, match="nearest is 'car'"):
        asyncio.run(run_cell())


def test_a_saved_filter_cleans_a_dataset_without_labels(fitted_dataset, scenes, tmp_path):
    get_operator("save_filter")(fitted_dataset, folder=str(tmp_path))
    other = fo.Dataset()
    get_operator("import_predictions")(
        other, images=str(scenes / "images"), predictions=str(scenes / "predictions.json")
    )
    get_operator("load_filter")(
        other, filter=str(tmp_path / "filter.safetensors"), embeddings=str(scenes / "vectors.npz")
    )
    assert get_values(other, "dualmem_suppressed") == get_values(fitted_dataset, "dualmem_suppressed")
    assert other.list_saved_views() == ["dualmem: kept", "dualmem: suppressed", "dualmem: objects"]


def test_saved_views_match_filter_results(fitted_dataset):
    results = list(
        zip(get_values(fitted_dataset, "dualmem_suppressed"), get_values(fitted_dataset, "dualmem_tag"), strict=True)
    )
    counts = [
        fitted_dataset.load_saved_view(n).count("predictions.detections") for n in fitted_dataset.list_saved_views()
    ]
    suppressed_tags = [tag for suppressed, tag in results if suppressed]
    missing = fitted_dataset.load_saved_view("dualmem: labels missing")
    assert (
        set(get_values(missing, "dualmem_tag")) <= {"neg"} and max(get_values(missing, "dualmem_score"), default=-1) < 0
    )
    objects = sum(map(bool, get_values(fitted_dataset, "dualmem_object")))
    assert counts[:4] == [
        len(results) - len(suppressed_tags),
        len(suppressed_tags),
        objects,
        suppressed_tags.count("pos"),
    ]


def test_deleting_a_run_removes_only_what_it_made(dataset, scenes):
    def read_content():
        return [s.to_dict() | {"last_modified_at": 0} for s in dataset], list(dataset.get_field_schema(flat=True))

    dataset.save_view("dualmem: kept", dataset[:1])
    before = read_content()
    report = dm.run(dataset, "predictions", known_classes=KNOWN, embeddings=scenes / "vectors.npz")
    scores = get_values(dataset, "dualmem_score")
    get_operator("manage_runs")(dataset, action="rename", new_key="renamed")
    assert get_values(dataset, "renamed_score") == scores and dataset.list_workspaces() == ["renamed"]
    assert dm.evaluate_filter(dataset, "predictions", key="renamed").filtered == report.filtered
    assert get_operator("manage_runs")(dataset, action="delete", vectors=True)["rows"] == []
    assert dataset.distinct("tags") == ["dualmem-held-out"]  # which keeps those images out of later training sets
    dataset.untag_samples("dualmem-held-out")
    assert read_content() == before
    assert (dataset.list_saved_views(), dataset.list_workspaces()) == (["dualmem: kept"], [])


def test_brain_uses_stored_embeddings(fitted_dataset):
    get_operator("index_embeddings")(fitted_dataset)
    unknown = fitted_dataset.to_patches("predictions").match(fo.ViewField("predictions.label") == "unknown")
    assert fitted_dataset.load_brain_results("dualmem_layout").points.shape == (len(unknown), 2)
    query = unknown.first().id
    assert unknown.sort_by_similarity(query, k=3, brain_key="dualmem_similarity").first().id == query


def test_doctor_reports_plugin_load_errors(monkeypatch, tmp_path):
    assert "operators and panels" in check_plugin()
    monkeypatch.setattr(dm, "__version__", "9")
    with pytest.raises(dm.DualMemError, match=r"fails to load.*installed fiftyone-dualmem is 9"):
        check_plugin()
    monkeypatch.setattr(fo.config, "plugins_dir", str(tmp_path))
    with pytest.raises(dm.DualMemError, match="install-plugin"):
        check_plugin()


def test_view_with_hidden_boxes_is_not_default_target(fitted_dataset, tmp_path):
    unknown = fitted_dataset.filter_labels("predictions", fo.ViewField("label") == "unknown")
    views = {"DATASET": unknown, "DATASET_VIEW": unknown.to_patches("predictions"), "CURRENT_VIEW": fitted_dataset[:9]}
    for name in ("export_kept", "compare_runs", "evaluate_filter"):
        for target, view in views.items():
            context = ExecutionContext({"dataset_name": fitted_dataset.name, "view": view._serialize(), "params": {}})
            assert get_operator(name).resolve_input(context).type.properties["view_target"].default == target
        assert "The view hides" in str(get_operator(name)(unknown, folder=str(tmp_path)))


def test_a_form_guesses_the_split_that_the_predictions_declare(dataset, tmp_path):
    for name in (*SPLITS["m-owodb/t1"], "unknown"):
        (tmp_path / f"{name}.txt").write_text("scene-001 0.5 1 1 9 9" * (name in ("car", "unknown")))
    dm.import_predictions(dataset, tmp_path, "few")
    assert get_form_inputs("tag_unknowns", dataset, pred_field="few")["split"].default == "m-owodb/t1"


def test_a_form_reopens_on_the_runs_preset(dataset, scenes):
    dm.run(dataset, "predictions", known_classes=KNOWN, embeddings=scenes / "vectors.npz", preset="paper")
    assert (
        get_form_inputs("fit_filter", dataset)["preset"].default
        == get_form_inputs("run", dataset, more=True)["preset"].default
        == "paper"
    )
    assert get_form_inputs("run", dataset, more=True, key="other")["preset"].default == "default"


def test_editing_the_unknown_label_makes_it_no_known_class(dataset):
    assert get_form_inputs("run", dataset, unknown_label="unkno")["known_classes"].default == KNOWN
    assert get_form_inputs("run", dataset, unknown_label="car")["known_classes"].default == KNOWN[1:]


def test_default_run_key_is_valid(dataset):
    dm.tag_unknowns(dataset, "predictions", known_classes=KNOWN)
    for field in ("ow-detr", "ow_detr", "long" * 20):
        dataset.clone_sample_field("predictions", field)
        dataset.delete_sample_fields([f"{field}.detections.dualmem_{name}" for name in ("tag", "match_id")])
        get_operator("tag_unknowns")(dataset, pred_field=field)
    assert {"dualmem_ow_detr", "dualmem_ow_detr_2"} < set(dataset.list_runs())


@pytest.mark.parametrize(
    ("message", "expected"),
    [
        ("Pass `labelled=True` for those.", "Pass 'Include labeled images' (checked) for those."),
        ("Pass `match_by='stem'` or `top_k=5`.", "Pass 'Match images by' (stem) or 'Top k' (5)."),
        ("Set the ground-truth `classes`.", "Set the 'Classes of the annotations'."),
        ("Pass `rename={'a': 'b'}`.", "Pass 'Classes to rename' (a=b)."),
        ("Run `evaluate_filter`.", "Run 'DualMem: Evaluate filter'."),
        ("`cache=True`, top_k.json and 'top_k' stay.", "`cache=True`, top_k.json and 'top_k' stay."),
    ],
)
def test_references_are_formatted_as_forms_and_inputs(message, expected):
    assert messages.format_app_message(message) == expected


def test_referenced_forms_and_inputs_exist():
    source = "".join(path.read_text() for path in OPERATORS.glob("*.py") if path.name != "messages.py")
    assert set(messages.FORM_TITLES) <= set(dm.__all__)
    assert [title for title in messages.FORM_TITLES.values() if f'title = "{title}"' not in source] == []
    assert [label for label in messages.INPUT_LABELS.values() if f'"{label}' not in source] == []
