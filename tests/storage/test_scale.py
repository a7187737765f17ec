"""The code paths for large inputs, tested with lowered limits."""

import numpy as np
import pytest
from helpers import KNOWN, get_values

import fiftyone_dualmem as dm
from fiftyone_dualmem.evaluation.reports.selections import BoxQuery
from fiftyone_dualmem.filtering import presets
from fiftyone_dualmem.io.npz import MappedArray, open_archive
from fiftyone_dualmem.storage import sample, views


def test_bounded_memory_keeps_calibration_and_evaluation_disjoint(dataset, scenes, monkeypatch):
    monkeypatch.setattr(presets.Preset, "max_fitted", {"pos": 60, "neg": 70})
    report = dm.run(
        dataset, "predictions", known_classes=KNOWN, embeddings=scenes / "vectors.npz", calibration=dataset[:54]
    )
    fitted_filter = report.filter
    memory = fitted_filter.scorer.memory
    assert len(memory.neg.group_ids) == 70 and 60 <= len(memory.pos.group_ids) <= 63 and report.images == 18
    names = dict(zip(fitted_filter.examples.images.id, fitted_filter.examples.images.name, strict=True))
    for key in set(
        fitted_filter.calibration.scene_keys
    ):  # calibration scores must equal the scores stored on the boxes
        image = dataset.one({"filepath": str(scenes / "images" / names[key])})
        stored_scores = [
            box.dualmem_score
            for box in image.predictions.detections
            if box.get_attribute_value("dualmem_tag", "") == "pos"
        ]
        assert fitted_filter.calibration.scores[fitted_filter.calibration.scene_keys == key] == pytest.approx(
            stored_scores, abs=1e-4
        )


@pytest.mark.parametrize("image_slice", [slice(None), slice(10, None)])
def test_panels_and_probes_use_same_sample(fitted_dataset, monkeypatch, image_slice):
    monkeypatch.setattr(sample, "MAX_BOXES", 240)
    view = fitted_dataset.view()[image_slice]
    diagnosis = dm.diagnose(view, "predictions")
    snapshot = dm.snapshot(view)
    assert (
        "seeded sample" in diagnosis.summary and f"sample of {snapshot.decomposition.images} images" in snapshot.caveat
    )
    assert 240 <= len(snapshot.inputs.boxes) < 250 and not snapshot.stale_tags and not snapshot.stale_marks
    assert snapshot.get_diagnosis().to_dict() == diagnosis.to_dict()
    assert dm.compare_methods(view, "predictions").to_dict() == snapshot.get_method_comparison().to_dict()
    patches, total = snapshot.select_boxes(BoxQuery(tag="neg"))
    assert len(patches) == total == snapshot.decomposition.counts["neg"] < get_values(view, "dualmem_tag").count("neg")
    assert len(views.get_source_view(patches)) == len(view)


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
@pytest.mark.parametrize("order", "CF")
def test_mapped_npz_rows_match_numpy(tmp_path, save, order):
    rng = np.random.default_rng(0)
    save(tmp_path / "a.npz", vectors=(embeddings := rng.random((3000, 5)).astype(">f4", order=order)))
    with open_archive(tmp_path / "a.npz", ["vectors"]) as file:
        rows = MappedArray(file, "vectors")
    assert np.array_equal(rows[indices := rng.integers(0, 3000, 5000)], embeddings[indices])
