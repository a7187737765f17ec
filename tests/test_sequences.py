"""A seeded state machine: random functions, operators, views, edits and invalid arguments, with invariant checks.

Set DUALMEM_SEQUENCES to the number of seeds (default: 2).
"""

import json
import os
import random
from collections import Counter
from contextlib import suppress
from pathlib import Path

import fiftyone.operators as foo
import pytest
from fiftyone import ViewField as F
from helpers import (
    KNOWN,
    edit_box,
    get_values,
    load_scenes,
    map_by_label_id,
    snapshot_dataset,
)

import fiftyone_dualmem as dm
from fiftyone_dualmem.core.boxes import SIZE_CLASSES
from fiftyone_dualmem.filtering.api.context import read_filter
from fiftyone_dualmem.plugin import NAME
from fiftyone_dualmem.storage import review
from fiftyone_dualmem.storage.attributes import REVIEW

PRED_FIELD = "predictions"
FIELDS = (PRED_FIELD, "ground_truth", "next_task")
SEQUENCE_COUNT = int(os.environ.get("DUALMEM_SEQUENCES", 2))

STEP_COUNT = 45


class StateMachine:
    """Runs random steps, and tracks the expected manual edits to compare with the dataset."""

    def __init__(self, dataset, directory, seed):
        self.dataset, self.directory, self.random = dataset, directory, random.Random(seed)
        self.key, self.field = "dualmem", PRED_FIELD
        self.manual_edits = {}  # (field, label id) -> manually set attributes
        self.deleted_source_ids = set()  # source ids of labels
        self.image_directory = directory / "images"
        self.labeled_ids = dataset[:54].values("id")
        self.removed_box_ids = set()  # ids of the reviewed boxes that a view's save() deleted
        self.path_count = 0
        self.filter_id, self.scores_by_id = None, {}

    def choose_value(self, *choices):
        return self.random.choice(choices)

    def choose_with_invalid(self, invalid, valid):
        return invalid if self.random.random() < 0.12 else valid

    def choose_view(self):
        dataset, start = self.dataset, self.random.randrange(12)
        return self.choose_value(
            lambda: dataset,
            lambda: dataset,
            lambda: dataset[start : start + 48],
            lambda: dataset.filter_labels(self.field, F("confidence") > 0.3),
            lambda: dataset[:50].to_patches(self.field),
            lambda: self.choose_with_invalid(dataset.map_labels(self.field, {"car": "house"}), dataset[30:]),
        )()

    def call_function(self, function, *args, **options):
        return function(
            self.choose_view(), self.field, *args, key=self.choose_with_invalid("mistyped", self.key), **options
        )

    def make_output_path(self, suffix=""):
        self.path_count += 1
        return self.directory / f"out-{self.path_count}{suffix}"

    def choose_alpha(self):
        return self.choose_with_invalid(0.001, self.choose_value(0.2, 0.3, 0.4))

    def choose_embeddings(self):
        return self.directory / self.choose_with_invalid(
            self.choose_value("nowhere.npz", "annotations.json"), "vectors.npz"
        )

    def choose_settings(self):
        known = self.choose_with_invalid(["cra"], self.choose_value(KNOWN, KNOWN, [*KNOWN, "kite"]))
        return {"known_classes": known, "key": self.key} | self.choose_value({}, {}, {"top_k": 5}, {"top_k": None})

    def choose_box_id(self, field):
        return self.random.choice(get_values(self.dataset, "id", field))

    def sample_unknown_ids(self, n):
        labels = map_by_label_id(self.dataset[44:], "label", self.field)
        return self.random.sample([key for key, label in labels.items() if label == "unknown"], n)

    def run_run_step(self):
        dm.run(
            self.choose_view(),
            self.field,
            alpha=self.choose_alpha(),
            embeddings=self.choose_embeddings(),
            **self.choose_settings(),
        )

    def run_tag_step(self):
        known_only = self.choose_value(None, None, self.dataset[:3], self.dataset.match_tags("nope"))
        dm.tag_unknowns(self.choose_view(), self.field, known_only=known_only, **self.choose_settings())

    def run_fit_step(self):
        self.call_function(
            dm.fit_filter,
            alpha=self.choose_alpha(),
            critic=self.choose_with_invalid("nope", None),
            seed=self.choose_value(0, 1),
        )

    def run_apply_step(self):
        self.call_function(
            dm.apply_filter, alpha=self.choose_alpha(), embeddings=self.choose_value(None, self.choose_embeddings())
        )

    def run_measure_step(self):
        self.call_function(
            self.choose_value(dm.evaluate_filter, dm.evaluate_open_world, dm.recalibrate_filter, dm.diagnose)
        )

    def run_operator_step(self):
        name, params = self.choose_value(
            ("apply_filter", {"alpha": self.choose_alpha()}),
            ("fit_filter", {"alpha": self.choose_alpha()}),
            ("tag_unknowns", {"pred_field": self.field, "known_only_tag": self.choose_with_invalid("nope", None)}),
            ("finish_images", {"action": self.choose_value("finish", "reopen", "list")}),
            ("promote", {}),
            ("audit", {"pred_field": self.field, "step": self.choose_value("draw", "calibrate")}),
        )
        try:
            foo.get_operator(f"{NAME}/{name}")(self.choose_view(), key=self.key, **params)
        except foo.executor.ExecutionError as error:
            assert "DualMemError" in str(error) or "Validation" in str(error), error
            raise dm.DualMemError(str(error)) from None

    def run_queue_step(self):
        self.call_function(dm.build_queue, size=self.choose_with_invalid(0, 9), suggest_names=False)

    def run_judge_step(self):
        ids, verdict = (
            self.sample_unknown_ids(4),
            self.choose_with_invalid("maybe", self.choose_value("novel", "novel", "background")),
        )
        name = self.choose_value("ox", "yak") if verdict == "novel" else None
        dm.Review(self.dataset, self.field, key=self.key).judge(ids, verdict, name)
        for key in ids:
            self.manual_edits.setdefault((PRED_FIELD, key), {}).update(review_verdict=verdict, review_class=name)

    def run_hand_off_and_take_back_untouched_step(self):
        self.call_function(dm.hand_off, path := self.make_output_path(), format=self.choose_with_invalid("pdf", "csv"))
        assert dm.take_back(self.dataset, self.field, path, key=self.key).verdicts == 0

    def run_promote_step(self):
        self.call_function(dm.promote, classes=self.choose_with_invalid("nope", None))

    def run_export_step(self):
        if self.random.random() < 0.5:
            self.call_function(
                dm.export_kept,
                self.choose_with_invalid(self.directory / "predictions.json", self.make_output_path(".json")),
            )
        else:
            dm.export_training_set(self.choose_view(), "next_task", self.make_output_path(), unfinished=True)

    def run_import_step(self):
        overwrite, name = (
            self.choose_value(True, False),
            self.choose_value("predictions.json", "one.csv", "annotations.json"),
        )
        if name == "annotations.json":
            dm.import_annotations(self.dataset.select(self.labeled_ids), self.directory / name, overwrite=overwrite)
        else:
            dm.import_predictions(
                self.dataset, self.directory / name, self.choose_with_invalid("a.b", self.field), overwrite=overwrite
            )

    def run_rename_run_step(self):
        dm.rename_run(
            self.dataset,
            self.key,
            key := self.choose_with_invalid("no good", self.choose_value("dualmem", "QA", "检测")),
        )
        self.key = key

    def run_rename_field_step(self):
        name = "prob" if self.field == PRED_FIELD else PRED_FIELD
        self.dataset.rename_sample_field(self.field, name)
        self.field = name

    def run_edit_step(self):
        field = self.choose_value(*(name for name in FIELDS if self.resolve_field(name)))
        key = self.choose_box_id(self.resolve_field(field))
        change = self.choose_value(
            {"note": "mine"}, {"tags": ["odd"]}, {"bounding_box": [0.1, 0.2, 0.3, self.random.random() / 2]}
        )
        edit_box(self.dataset, key, self.resolve_field(field), **change)
        self.manual_edits.setdefault((field, key), {}).update(change)

    def run_delete_label_step(self):
        key = self.choose_box_id("ground_truth")
        self.deleted_source_ids.add(map_by_label_id(self.dataset, "source_id", "ground_truth")[key])
        self.dataset.delete_labels(ids=[key], fields="ground_truth")
        self.manual_edits.pop(("ground_truth", key), None)

    def run_save_view_step(self):
        """Save the views that the plugin returned or stored. Some raise instead."""
        returned_view = dm.images_to_finish(self.dataset, self.field, save=True, key=self.key)
        reviewed_ids = {key for (_, key), attrs in self.manual_edits.items() if "review_verdict" in attrs}
        box_ids = set(get_values(self.dataset, "id", self.field))
        assert reviewed_ids <= box_ids
        with pytest.raises(dm.DualMemError):
            returned_view.save()
        for name in self.random.sample(names := self.dataset.list_saved_views(), len(names)):
            with suppress(ValueError):
                self.dataset.load_saved_view(name).save()
        self.removed_box_ids = box_ids - set(get_values(self.dataset, "id", self.field))
        assert self.removed_box_ids <= reviewed_ids

    def run_save_queue_step(self):
        queue = dm.build_queue(self.dataset, self.field, size=9, suggest_names=False, key=self.key)
        box_id = queue.first().id
        dm.Review(self.dataset, self.field, key=self.key).judge(box_id, "background")
        self.manual_edits.setdefault((PRED_FIELD, box_id), {}).update(review_verdict="background", review_class=None)
        queue.save()

    def run_delete_sample_step(self):
        sample = self.dataset.select(self.random.choice(self.dataset[40:].values("id")))
        box_ids = {
            key
            for field in FIELDS
            if self.resolve_field(field)
            for key in get_values(sample, "id", self.resolve_field(field))
        }
        log = sample.values(f"{self.field}.review_log")[0] or []
        box_ids |= {json.loads(entry)["box"] for entry in log}
        self.deleted_source_ids |= set(get_values(sample, "source_id", "ground_truth"))
        self.manual_edits = {
            (field, key): attrs for (field, key), attrs in self.manual_edits.items() if key not in box_ids
        }
        self.removed_box_ids -= box_ids
        self.dataset.delete_samples(sample)

    def run_move_images_step(self):
        """Move the image directory. First remove the files of deleted samples, which an import would add again."""
        sample_ids = self.dataset.values("id")
        for path in set(self.image_directory.iterdir()) - set(map(Path, self.dataset.values("filepath"))):
            path.unlink()
        self.image_directory = self.image_directory.rename(self.make_output_path())
        assert dm.import_images(self.dataset, self.image_directory) == 0
        assert self.dataset.values("id") == sample_ids
        assert {Path(path).parent for path in self.dataset.values("filepath")} == {self.image_directory}

    def resolve_field(self, field):
        """Return the field's current name, or None if it does not exist."""
        name = self.field if field == PRED_FIELD else field
        return name if self.dataset.has_sample_field(name) else None

    def check_manual_edits(self, snapshot, labels):
        boxes = {
            (field, str(box["_id"])): box
            for sample in snapshot["samples"]
            for field in FIELDS
            for box in (sample.get(self.resolve_field(field)) or {}).get("detections", [])
        }
        self.removed_box_ids = {key for key in self.removed_box_ids if (PRED_FIELD, key) not in boxes}
        for box in review.find_logged_boxes(self.dataset, self.field, ["note", "tags", "bounding_box", *REVIEW]):
            if str(box["_id"]) in self.removed_box_ids:
                boxes[PRED_FIELD, str(box["_id"])] = box
        for box_key, attrs in self.manual_edits.items():
            assert {name: boxes[box_key].get(name) for name in attrs} == attrs
        assert set(get_values(self.dataset, "source_id", "ground_truth")) == labels - self.deleted_source_ids

    def check_filter_results(self, snapshot):
        """Assert that each flag matches its score and threshold, and that no score is from a previous filter."""
        (run,) = dm.list_runs(self.dataset).runs
        fitted_filter = read_filter(self.dataset, run)
        names = (run.get_attribute_name("score"), run.get_attribute_name("suppressed"), "bounding_box")
        scores_by_id = {}
        for sample in snapshot["samples"]:
            for box in sample[self.field]["detections"]:
                score, is_suppressed, (_, _, width, height) = map(box.get, names)
                if score is not None and "bounding_box" not in self.manual_edits.get((PRED_FIELD, str(box["_id"])), {}):
                    size = sum(round(width * 512 * height * 384, 4) >= high for _, high in SIZE_CLASSES.values())
                    assert is_suppressed == (score > fitted_filter.thresholds[size])
                    scores_by_id[box["_id"]] = score
        if fitted_filter.id != self.filter_id:
            assert not scores_by_id.items() & self.scores_by_id.items()
        self.filter_id, self.scores_by_id = fitted_filter.id, scores_by_id


@pytest.mark.parametrize("seed", [0, *(pytest.param(n, marks=pytest.mark.slow) for n in range(1, SEQUENCE_COUNT))])
def test_random_steps_preserve_edits_and_filter_consistency(empty_dataset, writable_scenes, plugin, seed):
    dataset = load_scenes(empty_dataset, writable_scenes)
    dm.run(
        dataset,
        PRED_FIELD,
        known_classes=KNOWN,
        calibration=dataset[:40],
        alpha=0.2,
        embeddings=writable_scenes / "vectors.npz",
    )
    dataset[54:].clear_sample_field("ground_truth")
    (writable_scenes / "one.csv").write_text("image,x,y,w,h,confidence\nscene-060.jpg,1,2,30,40,0.5\n")
    inputs = {path: path.read_bytes() for path in writable_scenes.glob("*.*")}
    labels, machine = (
        set(get_values(dataset, "source_id", "ground_truth")),
        StateMachine(dataset, writable_scenes, seed),
    )
    steps = [name for name in dir(StateMachine) if name.endswith("_step")]
    weighted_steps = [*steps, *["run_judge_step", "run_edit_step", "run_save_view_step"] * 3]
    extra_steps = machine.random.choices(weighted_steps, k=STEP_COUNT - len(steps))
    outcomes, before = Counter(), snapshot_dataset(dataset)
    for name in machine.random.sample([*steps, *extra_steps], STEP_COUNT):
        print(name)
        try:
            getattr(machine, name)()
            outcome = "succeeded"
        except dm.DualMemError:
            outcome = "raised"
        snapshot = snapshot_dataset(dataset)
        assert outcome == "succeeded" or snapshot == before
        machine.check_manual_edits(snapshot, labels)
        if outcome == "succeeded" and name in (
            "run_judge_step",
            "run_apply_step",
            "run_queue_step",
            "run_promote_step",
        ):
            assert not machine.removed_box_ids
        machine.check_filter_results(snapshot)
        outcomes[outcome] += 1
        before = snapshot
    assert outcomes["succeeded"] > 15 and outcomes["raised"] > 2
    assert {path: path.read_bytes() for path in inputs} == inputs
