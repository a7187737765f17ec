"""The Review panel's service, through FiftyOne's operator executor. The review decisions are scripted."""

import asyncio
import json

import fiftyone.operators as foo
import pytest
from fiftyone.operators.executor import execute_or_delegate_operator
from helpers import edit_box, get_values, map_by_label_id

import fiftyone_dualmem as dm
from fiftyone_dualmem.plugin import NAME

PRED_FIELD = "predictions"
pytestmark = pytest.mark.usefixtures("plugin")


def call_service(dataset, call, reviewer="kim", **arguments):
    params = {"call": call, "reviewer": reviewer, "browser": reviewer, "key": "dualmem", "arguments": arguments}
    return foo.execute_operator(f"{NAME}/review_desk", {"dataset": dataset}, params=params).result


def test_save_is_idempotent(in_review):
    tile, other = call_service(in_review, "page", size=2)["tiles"]
    drawn = {"id": "a" * 24, "sample_id": tile["sample_id"], "bounding_box": [0, 0, 0.1, 0.1], "verdict": "novel"}
    for _ in range(2):
        call_service(
            in_review, "save", action="one", verdicts=[other | other["opposite"]], drawn=[drawn | {"name": "ant"}]
        )
    logs = map_by_label_id(in_review, "review_log")
    assert len(logs[other["id"]]) == len(logs["a" * 24]) == get_values(in_review, "id").count("a" * 24) == 1
    assert "name is empty" in call_service(in_review, "status", reviewer=" ")["problem"]


def test_learning_keeps_the_queues_view_and_options(fitted_dataset):
    view = fitted_dataset[:20]
    dm.build_queue(view, PRED_FIELD, size=5, labelled=True, second_look=True, suggest_names=False)
    call_service(fitted_dataset, "learn")
    tiles = call_service(fitted_dataset, "page", size=26)["tiles"]
    suppressed = map_by_label_id(view, "dualmem_suppressed")
    assert len(tiles) == 26 and all(suppressed[tile["id"]] for tile in tiles)


def test_rank_step_keeps_queue_options(fitted_dataset):
    dm.build_queue(fitted_dataset, PRED_FIELD, size=5, labelled=True, second_look=True, suggest_names=False)
    assert call_service(fitted_dataset, "step", name="rank") == {"said": ""}
    tiles = call_service(fitted_dataset, "page", size=26)["tiles"]
    suppressed = map_by_label_id(fitted_dataset, "dualmem_suppressed")
    assert len(tiles) == 26 and not any(suppressed[tile["id"]] for tile in tiles)


def test_an_undo_after_a_new_queue_shows_its_boxes_and_reopens_their_images(in_review):
    dm.finish_images(in_review, PRED_FIELD, force=True)
    finished = len(in_review.exists(f"{PRED_FIELD}.finished_at"))
    call_service(in_review, "learn")
    undone = call_service(in_review, "undo_latest", reviewer="script")
    images = {tile["sample_id"] for tile in undone["tiles"]}
    assert undone["count"] == len(undone["tiles"]) == 4 and not any(tile["given"] for tile in undone["tiles"])
    assert len(in_review.exists(f"{PRED_FIELD}.finished_at")) == finished - len(images)


def test_label_edit_is_decision_that_survives_new_queue(in_review):
    review = dm.Review(in_review, PRED_FIELD)
    group = next(group for group in review.groups() if len(group.ids) > 1)
    edit_box(in_review, group.ids[0], label="ant")
    assert review.accept(group.title, "bee") == len(group.ids) - 1
    assert dm.promote(in_review, PRED_FIELD).new_classes["ant"] == 1
    dm.build_queue(in_review, PRED_FIELD, size=1, suggest_names=False)
    assert dm.promote(in_review, PRED_FIELD).new_classes["ant"] == 1


def test_search_returns_only_pending_boxes(in_review):
    pending_ids = {box for group in dm.Review(in_review, PRED_FIELD).groups() for box in group.ids}
    like = min(pending_ids)
    summary = foo.get_operator(f"{NAME}/search_queue")(in_review, like=like)["summary"]
    assert (
        f"Found {len(pending_ids)} boxes" in summary
        and dm.search_queue(in_review, PRED_FIELD, like=like).first().id == like
    )


def test_audit_status_has_instruction_and_required_counts(dataset):
    dm.build_audit(dataset, PRED_FIELD, size=30)
    tile = call_service(dataset, "page", size=26)["tiles"][0]
    call_service(dataset, "save", action="one", verdicts=[tile | tile["opposite"]])
    call_service(dataset, "learn")
    status = call_service(dataset, "status")
    assert "fits a novel object" in status["instruction"] and "needs 29 more decisions" in status["instruction"]
    assert [
        reviewed["id"] for reviewed in call_service(dataset, "reviewed", title="without a name", size=9)["tiles"]
    ] == [tile["id"]]


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ({"name": "promote"}, "Promoted 2 classes"),
        ({"name": "x"}, "Unknown step 'x'"),
        ({}, "required positional argument"),
    ],
)
def test_streamed_step_runs_outside_operator_timeout(in_review, arguments, expected):
    params = {"call": "step", "reviewer": "kim", "browser": "kim", "key": "dualmem", "stream": True}
    request = {"dataset_name": in_review.name, "params": params | {"arguments": arguments}}
    execution = asyncio.run(execute_or_delegate_operator(f"{NAME}/review_desk", request))  # which has the timeout
    assert not in_review.has_sample_field("next_task")
    (message,) = execution.result
    reply = json.loads(message.to_json_line())["body"]
    assert expected in str(reply["result"] or reply["error_message"])
