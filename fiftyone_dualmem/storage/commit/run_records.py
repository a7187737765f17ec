"""Saving, renaming and deleting a run, with its filter, attributes, index and saved views."""

from base64 import b64encode
from collections.abc import Iterable
from dataclasses import replace

import fiftyone as fo
from bson import json_util
from fiftyone.core.odm import get_db_conn
from gridfs import GridFS

from fiftyone_dualmem.models.encoders import Critic
from fiftyone_dualmem.storage import attributes, guards, promoted, review_log, runs
from fiftyone_dualmem.storage.commit.saved_views import delete_views, save_discovery_view, save_views
from fiftyone_dualmem.storage.runs import Run, StoredFilter
from fiftyone_dualmem.storage.updates import copy_attrs, drop_attrs


def save_run(dataset: fo.Dataset, run: Run, new_filter: StoredFilter | None) -> None:
    """Store the run's settings, and `new_filter` if `filter_id` changed. A new budget only updates the settings."""
    config = runs.read_stored_config(dataset, run.key)
    if config is None:
        config = _build_config(dataset, replace(run, filter_id=None, budget=None))
        dataset.register_run(run.key, config)
    is_outdated = config.format_version < runs.FORMAT_VERSION or config.settings["pred_field"] != run.pred_field
    if is_outdated:
        delete_views(dataset, run)
    if config.settings["filter_id"] != run.filter_id:
        assert new_filter, "A changed `filter_id` requires `new_filter`."
        _save_filter(dataset, run, new_filter)
    elif is_outdated or json_util.dumps(config.settings) != json_util.dumps(run.settings):
        dataset.update_run_config(run.key, _build_config(dataset, run))
    _create_views_and_index(dataset, run)


def _build_config(dataset: fo.Dataset, run: Run) -> fo.RunConfig:
    return dataset.init_run(method=runs.METHOD, format_version=runs.FORMAT_VERSION, settings=run.settings)


def _save_filter(dataset: fo.Dataset, run: Run, new_filter: StoredFilter) -> None:
    """Replace the filter atomically. FiftyOne deletes the old results first, so a crash would lose both versions."""
    database = get_db_conn()
    results = dataset.init_run_results(run.key, filter=b64encode(new_filter.to_bytes()).decode())
    results_id = GridFS(database).put(json_util.dumps(results.serialize()).encode(), content_type="application/json")
    change = {"results": results_id, "config.settings": run.settings, "config.format_version": runs.FORMAT_VERSION}
    previous_record = database.runs.find_one_and_update({"_id": dataset._doc.runs[run.key].id}, {"$set": change})
    GridFS(database).delete(previous_record.get("results"))
    dataset._doc.reload("runs")


def _create_views_and_index(dataset: fo.Dataset, run: Run) -> None:
    """Create the run's missing saved views, and the index for its queue."""
    owned = _select_owned_attributes(
        dataset, run.pred_field, attributes.get_run_attributes(run.key, ("suppressed", "rank")), declared_only=True
    )
    if run.get_attribute_name("suppressed") in owned:
        save_views(dataset, run)
    if run.discovery and run.get_attribute_name("rank") in owned:
        save_discovery_view(dataset, run)
    if run.get_attribute_name("rank") in owned and not _has_index(dataset, run):
        dataset._sample_collection.create_index(_get_rank_path(run), sparse=True)


def _get_rank_path(run: Run) -> str:
    return f"{run.pred_field}.detections.{run.get_attribute_name('rank')}"


def _has_index(dataset: fo.Dataset, run: Run) -> bool:
    return f"{_get_rank_path(run)}_1" in dataset._sample_collection.index_information()


def _select_owned_attributes(
    dataset: fo.Dataset, field: str, declarations: attributes.Attributes, declared_only: bool = False
) -> attributes.Attributes:
    """Return those of `declarations` that the plugin owns. A user's attribute may have the same name."""
    parent = f"{field}.detections"
    return {
        name: attribute
        for name, attribute in declarations.items()
        if not declared_only or dataset.has_sample_field(f"{parent}.{name}")
        if attributes.is_plugin_attribute(dataset, parent, name, attribute)
    }


def _list_stored_names(declarations: attributes.Attributes) -> list[str]:
    return [member for name, attribute in declarations.items() for member in (name, *attribute.hidden)]


def rename_run(dataset: fo.Dataset, run: Run, new_key: str) -> None:
    runs.require_unused_key(dataset, new_key)
    parent = f"{run.pred_field}.detections"
    renamed = replace(run, key=new_key)
    owned = _select_owned_attributes(dataset, run.pred_field, attributes.get_run_attributes(run.key))
    new_names = {name: new_key + name.removeprefix(run.key) for name in _list_stored_names(owned)}
    new_declarations = {
        name: attribute
        for name, attribute in attributes.get_run_attributes(new_key).items()
        if name in new_names.values()
    }
    infos = promoted.rename_run_in_infos(dataset, run.key, new_key)
    guards.require_editable(dataset, [*infos, *(f"{parent}.{name}" for name in owned)])
    guards.require_writable(dataset, parent, attributes.get_run_attributes(new_key))

    review_log.synchronize_logs(dataset, run.pred_field)
    attributes.declare_attributes(dataset, parent, new_declarations)
    if new_names:
        copy_attrs(dataset, run.pred_field, new_names)
    for field, info in infos.items():
        declared = dataset.get_field(field)
        declared.info = {**declared.info, **info}
        declared.save()
    dataset.rename_run(run.key, new_key)
    _delete_run_data(dataset, run, owned)
    _create_views_and_index(dataset, renamed)


def delete_run(dataset: fo.Dataset, run: Run, critics: Iterable[Critic]) -> None:
    """Delete the run, its attributes and the embeddings of `critics`."""
    declarations = attributes.get_run_attributes(run.key)
    for critic in critics:
        declarations |= attributes.get_embedding_attributes(critic.name, critic.model)
    owned = _select_owned_attributes(dataset, run.pred_field, declarations)
    guards.require_editable(dataset, (f"{run.pred_field}.detections.{name}" for name in owned))
    review_log.synchronize_logs(dataset, run.pred_field)
    _delete_run_data(dataset, run, owned)
    dataset.delete_run(run.key)


def _delete_run_data(dataset: fo.Dataset, run: Run, owned: attributes.Attributes) -> None:
    delete_views(dataset, run)
    if run.get_attribute_name("rank") in owned and _has_index(dataset, run):
        dataset._sample_collection.drop_index(f"{_get_rank_path(run)}_1")
    drop_attrs(dataset, run.pred_field, _list_stored_names(owned))
    review_log.synchronize_logs(dataset, run.pred_field, scan=True)  # the snapshots lose the attributes too
