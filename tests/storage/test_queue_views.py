"""Queue and selection views share one collection, and an edit through a replaced queue reaches the dataset."""

import fiftyone as fo
import numpy as np
import pytest
from bson import ObjectId
from fiftyone import ViewField as F
from fiftyone.core.odm import get_db_conn
from helpers import KNOWN, edit_box, map_by_label_id

import fiftyone_dualmem as dm
from fiftyone_dualmem.core.boxes import Boxes
from fiftyone_dualmem.evaluation.reports.selections import BoxQuery
from fiftyone_dualmem.filtering.api.context import read_run_context
from fiftyone_dualmem.review.api.queue import replace_queue
from fiftyone_dualmem.storage import patches, views
from fiftyone_dualmem.storage.runs import open_run

P = "predictions"
QUEUE_SIZE = 40


def build_proposal_queue(dataset, offset):
    """Queue `QUEUE_SIZE` new proposals, as `build_queue` does after `discover`, without loading a model."""
    context = read_run_context(dataset, open_run(dataset, P, "dualmem"), proposals=True)
    xyxy = np.tile([offset, 1.0, offset + 7.0, 9.0], (QUEUE_SIZE, 1))
    labels = np.full(QUEUE_SIZE, "kite", dtype=object)
    boxes = Boxes(context.boxes.images, np.arange(QUEUE_SIZE)[::-1], xyxy, labels, np.ones(QUEUE_SIZE))
    return replace_queue(context, boxes, labels, "")


def rebuild_as_app(view):
    return fo.DatasetView._build(view._root_dataset, view._serialize())


def get_collection_names():
    return set(get_db_conn().list_collection_names())


def save_each_patch(view, autosave):
    for patch in view.iter_samples(autosave=autosave):
        patch[P].tags.append("seen")
        if not autosave:
            patch.save()


def tag_in_app(view):
    rebuild_as_app(view).tag_labels("seen")
    dm.ReviewDesk(view._root_dataset, "kim", "tab").status()


EDITS = {
    "tag_labels": lambda view: view.tag_labels("seen"),
    "set_values": lambda view: view.set_values(f"{P}.tags", [["seen"]] * len(view)),
    "set_label_values": lambda view: view.set_label_values(f"{P}.tags", {i: ["seen"] for i in view.values("id")}),
    "set_field": lambda view: view.set_field(f"{P}.tags", ["seen"]).save(),
    "patch.save": lambda view: save_each_patch(view, autosave=False),
    "autosave": lambda view: save_each_patch(view, autosave=True),
    "App": tag_in_app,
}


@pytest.mark.parametrize("edit", EDITS)
def test_edit_through_replaced_queue_reaches_exactly_its_boxes(fitted_dataset, edit):
    replaced = build_proposal_queue(fitted_dataset, 1)
    replaced_ids = replaced.values("id")
    dm.Review(fitted_dataset, P).judge(replaced_ids[:5], "novel", "kite")
    current_ids = build_proposal_queue(fitted_dataset, 20).values("id")
    edit_box(fitted_dataset, replaced_ids[0], note="edited later")
    assert replaced.values("id") == replaced_ids

    EDITS[edit](replaced[:30])

    tags = map_by_label_id(fitted_dataset, "tags")
    assert {label_id for label_id in tags if tags[label_id] == ["seen"]} == set(replaced_ids[:30])
    assert not tags.keys() & set(replaced_ids[30:])
    assert map_by_label_id(fitted_dataset, "note")[replaced_ids[0]] == "edited later"
    assert [map_by_label_id(fitted_dataset, "review_class")[label_id] for label_id in replaced_ids[:5]] == ["kite"] * 5
    assert [str(box["_id"]) for box in dm.Review(fitted_dataset, P).list_queued_boxes()] == current_ids
    build_proposal_queue(fitted_dataset, 40)
    assert map_by_label_id(fitted_dataset, "tags").keys() >= set(replaced_ids[:30])


def test_save_and_keep_on_queue_leave_other_queues_unchanged(fitted_dataset):
    replaced = build_proposal_queue(fitted_dataset, 1)
    replaced[:5].tag_labels("seen")
    current = build_proposal_queue(fitted_dataset, 20)
    expected = map_by_label_id(fitted_dataset, "dualmem_rank")
    replaced.save()
    replaced.reload()
    assert map_by_label_id(fitted_dataset, "dualmem_rank") == expected

    del expected[current.last().id]
    current.match(F(f"{P}.dualmem_rank") < QUEUE_SIZE).keep()
    assert map_by_label_id(fitted_dataset, "dualmem_rank") == expected
    assert (len(replaced), len(current)) == (QUEUE_SIZE, QUEUE_SIZE - 1)


def test_edit_of_box_on_deleted_image_raises_and_saves_other_boxes(fitted_dataset):
    queue = build_proposal_queue(fitted_dataset, 1)
    deleted = queue.first()
    fitted_dataset.delete_samples(deleted.sample_id)
    with pytest.raises(dm.DualMemError, match=deleted.id):
        queue.tag_labels("seen")
    assert fitted_dataset.count_label_tags() == {"seen": QUEUE_SIZE - 1}


def test_expired_queue_raises_and_row_count_is_bounded(fitted_dataset, monkeypatch):
    monkeypatch.setattr(patches, "MAX_RETAINED_ROWS", QUEUE_SIZE + 5)
    oldest, previous, current = (build_proposal_queue(fitted_dataset, offset) for offset in (1, 20, 40))
    assert len(previous) == len(current) == QUEUE_SIZE
    assert len(current._dataset) == 2 * QUEUE_SIZE
    with pytest.raises(dm.DualMemError, match="has expired"):
        oldest.tag_labels("seen")


def test_repeated_views_create_no_collection(in_review):
    def create_views(index):
        queue = dm.build_queue(in_review, P, size=5 + index, suggest_names=False)
        snapshot = dm.snapshot(in_review[index:])
        return [
            queue,
            dm.search_queue(in_review, P, like=queue.first().id, size=3),
            snapshot.select_boxes(BoxQuery(tag=("pos", "neg")[index % 2]))[0],
            snapshot.select_box(ObjectId(queue.last().id)),
            dm.build_audit(in_review, P, size=5 + index),
        ]

    first_views = create_views(0)
    expected_ids = [view.values("id") for view in first_views]
    expected_names = get_collection_names()
    for index in range(1, 4):
        for view in create_views(index):
            assert rebuild_as_app(view).values("id") == view.values("id")
    assert get_collection_names() == expected_names
    assert [view.values("id") for view in first_views] == expected_ids


def test_collection_of_deleted_dataset_is_deleted_with_next_queue(fitted_dataset):
    clone = fitted_dataset.clone()
    collection_name = build_proposal_queue(clone, 1)._dataset._sample_collection_name
    clone.delete()
    build_proposal_queue(fitted_dataset, 1)
    assert collection_name not in get_collection_names()


@pytest.mark.parametrize("config", [{}, {"other_fields": True}, {"other_fields": "note", "keep_label_lists": True}])
def test_users_patches_view_is_updated_without_replacing_its_collection(dataset, config):
    def get_collection_uuid():
        (collection,) = get_db_conn().list_collections(filter={"name": view._dataset._sample_collection_name})
        return collection["info"]["uuid"]

    def read_rows(view):
        return [patch.to_dict() for patch in view.sort_by("id")]

    dataset.set_values("note", ["before"] * len(dataset))
    source = dataset[:4].filter_labels(P, F("label") == "unknown")
    view = source.to_patches(P, **config)
    expected_uuid = get_collection_uuid()
    edit_box(dataset, view.last().id, label="car")
    dataset.set_values("note", ["after"] * len(dataset))
    dataset.delete_samples(dataset.first().id)
    dm.tag_unknowns(view, P, known_classes=KNOWN)

    assert get_collection_uuid() == expected_uuid
    assert read_rows(view) == read_rows(source.to_patches(P, **config))
    assert not views.renew_patches(view)
