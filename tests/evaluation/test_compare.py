"""Open-world metrics and run comparison, through the SDK, the command line and FiftyOne's evaluation."""

import fiftyone as fo
import fiftyone.operators as foo
import pytest
from fiftyone import ViewField as F
from fiftyone.operators.executor import ExecutionContext
from helpers import KNOWN, get_values, read_csv, read_json, run_cli

import fiftyone_dualmem as dm
from fiftyone_dualmem.evaluation.metrics.protocols import PROTOCOLS
from fiftyone_dualmem.plugin import NAME

METRIC = f"{NAME}/open_world_metric"


def test_report_matches_evaluate_open_world(fitted_dataset, tmp_path):
    report = dm.evaluate_filter(fitted_dataset, "predictions")
    result = dm.evaluate_open_world(fitted_dataset[54:], "predictions")
    assert report.open_world == result and result.images == 18
    assert (result.raw["u_recall"], result.filtered["u_recall"]) == (
        report.raw["u_recall"],
        report.filtered["u_recall"],
    )
    tags = get_values(fitted_dataset[54:], "dualmem_tag")
    assert result.raw["box_precision"] == tags.count("pos") / sum(map(tags.count, ("pos", "neg", "known")))
    assert (
        result.filtered["box_precision"] > result.raw["box_precision"] and result.filtered["udp"] <= result.raw["udp"]
    )
    report.save(tmp_path)
    assert read_json(tmp_path / "report.json")["open_world"]["filtered"] == result.filtered
    for page in ((tmp_path / "report.html").read_text(), repr(result)):
        assert "Wilderness impact" in page and "no published reference code" in page
    with pytest.raises(dm.DualMemError, match="calibration set"):
        dm.evaluate_open_world(fitted_dataset[:54], "predictions")


def test_filtered_metrics_equal_raw_metrics_of_kept_boxes(fitted_dataset):
    kept = fitted_dataset[54:].filter_labels("predictions", F("dualmem_suppressed") != True, only_matches=False)  # noqa: E712
    clone = kept.clone()
    dm.tag_unknowns(clone, "predictions", known_classes=KNOWN, key="plain")
    for protocol in PROTOCOLS:
        result = dm.evaluate_open_world(fitted_dataset, "predictions", protocol=protocol)
        kept_result = dm.evaluate_open_world(clone, "predictions", protocol=protocol, key="plain")
        assert result.filtered == kept_result.raw and result.raw["known_map"] == kept_result.raw["known_map"] > 0
        assert set(kept_result.filtered.values()) == {None}
    clone.delete()


def test_protocols_count_unlabeled_known_only_and_repeated_images(dataset):
    with pytest.raises(dm.DualMemError, match="tag_unknowns"):
        dm.evaluate_open_world(dataset, "predictions")
    dataset[:2].clear_sample_field("ground_truth")
    dm.tag_unknowns(dataset, "predictions", known_classes=KNOWN, known_only=dataset[:12])
    default, prob = (dm.evaluate_open_world(dataset, "predictions", protocol=name) for name in ("default", "prob"))
    assert (default.images, default.open_images, prob.images, prob.open_images) == (70, 60, 70, 70)
    dataset.set_field("ground_truth.detections.times_listed", 2, _allow_missing=True).save()
    assert dm.evaluate_open_world(dataset, "predictions") == default
    repeated_metrics = dm.evaluate_open_world(dataset, "predictions", protocol="prob").raw
    assert (repeated_metrics["u_recall"], repeated_metrics["a_ose"]) == (
        prob.raw["u_recall"] / 2,
        prob.raw["a_ose"] * 2,
    )


@pytest.mark.usefixtures("plugin")
def test_fiftyone_evaluation_stores_custom_metrics(fitted_dataset):
    fitted_dataset.evaluate_detections("predictions", eval_key="eval", custom_metrics={METRIC: {"protocol": "prob"}})
    stored = fitted_dataset.load_evaluation_results("eval", cache=False)
    result = dm.evaluate_open_world(fitted_dataset, "predictions", protocol="prob")
    expected = result.raw | {f"{name}_filtered": value for name, value in result.filtered.items()}
    assert {name: stored.metrics()[name] for name in expected} == expected
    assert stored.custom_metrics[f"{METRIC}/wi"]["lower_is_better"]
    assert "protocol" in foo.get_operator(METRIC).resolve_input(ExecutionContext({"params": {}})).type.properties
    with pytest.raises(dm.DualMemError, match="Set `key` to one of: dualmem"):
        foo.get_operator(METRIC).compute(fitted_dataset, stored, key="other")
    fitted_dataset.delete_evaluation("eval")


@pytest.mark.usefixtures("plugin")
def test_compare_uses_images_held_out_in_all_runs(fitted_dataset, scenes, tmp_path):
    dataset = fitted_dataset
    options = {"known_classes": KNOWN, "embeddings": scenes / "vectors.npz"}
    dm.run(dataset, "predictions", calibration=dataset[4:58], alpha=0.2, key="loose", **options)
    dataset.clone_sample_field("predictions", "second")
    dataset[70:].clear_sample_field("second")
    dm.tag_unknowns(dataset, "second", known_classes=KNOWN, known_only=dataset[58:59], top_k=3, key="top")
    result = dm.compare(dataset, probes=True)
    frame = result.to_dataframe().set_index(["run", "stream"])
    assert (result.images, len(frame)) == (12, 5) and "loose (filtered)" in repr(result)
    assert frame.loc[("dualmem", "raw"), "auroc_given_vectors"] > 0.8
    for key, field, stream in [
        ("dualmem", "predictions", "filtered"),
        ("loose", "predictions", "filtered"),
        ("top", "second", "raw"),
    ]:
        single_report = dm.evaluate_filter(dataset[59:70], field, key=key)
        expected = getattr(single_report.open_world, stream) | getattr(single_report, stream)
        expected["known_map"] = dm.evaluate_open_world(dataset[58:70], field, key=key).raw["known_map"]
        assert frame.loc[(key, stream), list(expected)].to_dict() == expected

    assert run_cli("compare", dataset=dataset.name, out=tmp_path / "cli.csv") is None
    foo.get_operator(f"{NAME}/compare_runs")(dataset, out=str(tmp_path))
    rows = read_csv(tmp_path / "cli.csv")
    assert rows == read_csv(tmp_path / "comparison.csv")
    assert [float(row["u_recall"]) for row in rows] == frame["u_recall"].tolist()
    with pytest.raises(dm.DualMemError, match="same calibration images"):
        dm.compare(dataset[:58], ["dualmem", "loose"])


def test_compare_reports_invalid_arguments(dataset):
    assert "no dataset named" in run_cli("compare", dataset="nowhere") and not fo.dataset_exists("nowhere")
    assert "no run to compare" in run_cli("compare", dataset=dataset.name)
    assert "no DualMem run named 'x'" in run_cli("compare", dataset=dataset.name, key="x")
    assert "no protocol named" in run_cli("compare", dataset=dataset.name, protocol="voc")
