"""Comparison with an independent implementation on real data. Skipped without the COCO sample."""

import fiftyone as fo
import numpy as np
import pytest
from helpers import get_values, read_csv, read_json, run_cli

import fiftyone_dualmem as dm


@pytest.mark.slow
def test_paper_preset_matches_reference_metrics(sample, tmp_path):
    files = {"annotations": sample / "instances.json", "predictions": sample / "predictions.json"}
    fit_options = {
        "calibration_list": sample / "calibration.txt",
        "embeddings": sample / "siglip-224.npz",
        "preset": "paper",
    }
    assert (
        run_cli("run", images=sample / "images", known_classes="m-owodb/t1", out=tmp_path, **files, **fit_options)
        is None
    )
    tags = [{"id": row["id"], "tag": row["tag"]} for row in read_csv(tmp_path / "boxes.csv")]
    assert tags == read_csv(sample / "expected-tags.csv")
    report = read_json(tmp_path / "report.json")
    # The reference has one more image, a near-duplicate of a calibration image.
    assert (report["raw"]["fupi"], report["raw"]["u_recall"]) == pytest.approx((8.205, 0.422), rel=0.002)
    assert len(set(report["filter"]["thresholds"].values())) == 1 and report["filter"]["withheld_class_loss"] > 0.4
    assert 0.42 <= report["filtered"]["sg"] <= 0.56 and 0.087 <= report["filtered"]["nmh"] <= 0.130
    probes = [probe[name] for probe in report["probes"].values() for name in ("auroc", "ovl")]
    assert probes == pytest.approx([0.529, 0.85, 0.88, 0.39], abs=0.006)


@pytest.mark.slow
def test_siglip_embeddings_match_reference(sample, empty_dataset):
    empty_dataset.add_samples(fo.Sample(str(path)) for path in sorted((sample / "images").iterdir())[:2])
    dm.import_predictions(empty_dataset, sample / "predictions.json", "predictions")
    dm.compute_embeddings(empty_dataset, "predictions", critic="siglip")
    archive = np.load(sample / "siglip-224.npz")
    reference = dict(zip(archive["ids"].tolist(), archive["vectors"].astype(float), strict=True))
    embeddings = zip(get_values(empty_dataset, "source_id"), get_values(empty_dataset, "siglip_224"), strict=True)
    cosines = [
        embedding @ reference[source_id] / np.linalg.norm(reference[source_id])
        for source_id, embedding in embeddings
        if embedding is not None
    ]
    assert len(cosines) == 32 and min(cosines) > 0.99
