"""The schema of the plugin's attributes, and the checks that distinguish them from user attributes of the same name.

The descriptions are a stored format: they identify the plugin's attributes in existing datasets. Do not edit them.
"""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Final

import fiftyone as fo

_MADE_BY = {"made_by": "fiftyone-dualmem"}


@dataclass(frozen=True)
class Attribute:
    """The declaration of one attribute.

    Attributes:
        companion_attributes: written with it. If all occur on one sample, the plugin owns it, even if undeclared.
        hidden: written and deleted with it, but not declared in the schema.
        conventional: whether other tools use the name with the same meaning, so that it never conflicts.
    """

    field_type: type[fo.Field]
    description: str
    companion_attributes: tuple[str, ...] = ()
    hidden: tuple[str, ...] = ()
    conventional: bool = False


Attributes = Mapping[str, Attribute]

LOG: Final = "review_log"
SNAPSHOTS = "dualmem_reviewed_boxes"
SENT: Final = "review_sent"
SUPERSEDED: Final = "import_superseded"
REVIEW = {
    "review_verdict": Attribute(fo.StringField, "A reviewer's verdict: novel, known or background", (LOG,), (LOG,)),
    "review_class": Attribute(fo.StringField, "The class that the reviewer gave", (LOG,)),
    "review_by": Attribute(fo.StringField, "Who gave the verdict", (LOG,)),
    "review_at": Attribute(fo.DateTimeField, "When the verdict was given", (LOG,)),
    "review_model": Attribute(fo.BooleanField, "Model-labelled: accepted in bulk, and seen by nobody", (LOG,)),
}
HANDED_OFF = {SENT: Attribute(fo.BooleanField, "Whether the box was handed off", (SENT,))}
PROPOSAL: Final = "dualmem_proposal"
PROPOSED = {PROPOSAL: Attribute(fo.BooleanField, "Whether a discovery proposed the box", (PROPOSAL,))}
AS_PROPOSED = "dualmem_proposed_at"
REFINED_BOX = "dualmem_tight_box"
REFINED = {
    REFINED_BOX: Attribute(fo.ListField, "The box's corners in shares, then those of its tighter twin", (REFINED_BOX,))
}
IMPORTED = {
    name: Attribute(field_type, description, conventional=True)
    for name, field_type, description in (
        ("source_id", fo.IntField, "The box's id in the file that it came from"),
        ("iscrowd", fo.IntField, "1 for a region with a crowd of objects"),
        ("difficult", fo.IntField, "1 for an object that VOC's evaluation ignores"),
        ("times_listed", fo.IntField, "How often the image list names this box's image"),
        ("origin", fo.StringField, "Where the label is from: ground_truth, review or detector"),
        ("objectness", fo.FloatField, "The detector's own belief that the box holds an object"),
        (SUPERSEDED, fo.BooleanField, "From an earlier import. It stays for the work on it, and enters no measure"),
    )
}
FINISHED = {
    "finished_by": Attribute(fo.StringField, "Who finished the review of this image", ("finished_at",)),
    "finished_at": Attribute(fo.DateTimeField, "When the review of this image was finished", ("finished_by",)),
}
COMPLETED = {
    "completed_for": Attribute(fo.StringField, "The classes that this image was searched for", ("completed_for",))
}
CONFIRMED = {
    "confirmed_at": Attribute(fo.DateTimeField, "When someone saw the whole image lack no label", ("confirmed_at",))
}
PARTIAL = {
    "partial": Attribute(
        fo.BooleanField,
        "The labels are not complete ground truth, so they cannot say what is background",
        ("partial",),
    )
}
COCO_ID = {"coco_id": Attribute(fo.IntField, "The image's id in COCO files", conventional=True)}

_MATCH_COLUMNS = ("tag", "match_iou")
_FILTER_COLUMNS = ("score", "suppressed", "stamp")
_RANK_COLUMNS = ("rank", "group", "group_order")
_RUN_ATTRIBUTES = {
    "tag": Attribute(
        fo.StringField, "pos: novel object; known: known object; neg: background; amb: unclear", _MATCH_COLUMNS
    ),
    "match_id": Attribute(fo.StringField, "The id of the labelled object that the box matches", _MATCH_COLUMNS),
    "match_label": Attribute(fo.StringField, "The class of the labelled object that the box matches", _MATCH_COLUMNS),
    "match_iou": Attribute(fo.FloatField, "Intersection over union with the nearest labelled object", _MATCH_COLUMNS),
    "score": Attribute(fo.FloatField, "Higher is more like background", _FILTER_COLUMNS, ("stamp",)),
    "suppressed": Attribute(fo.BooleanField, "Whether the filter removes the box", _FILTER_COLUMNS),
    "object": Attribute(
        fo.FloatField, "On the one box of each likely novel object: its chance of being one", _FILTER_COLUMNS
    ),
    "rank": Attribute(fo.IntField, "The box's place in the labeling queue, from 1", _RANK_COLUMNS),
    "group": Attribute(
        fo.StringField,
        "Its candidate class. A title that ends in ? is a model's suggestion",
        _RANK_COLUMNS,
        ("group_order",),
    ),
    "chance": Attribute(
        fo.FloatField, "The chance that the queued box is well placed on a novel object", _RANK_COLUMNS
    ),
    "purpose": Attribute(fo.StringField, "Why the box is queued: audit, complete, bulk or check", _RANK_COLUMNS),
}
QUEUE_COLUMNS = (*_RANK_COLUMNS, "chance", "purpose")
RUN_COLUMNS = (*_RUN_ATTRIBUTES, "group_order", "stamp")
"""A run's box attributes, each stored as `<key>_<name>`. `stamp` is the fingerprint of the score's inputs."""


def get_run_attributes(key: str, columns: Collection[str] = RUN_COLUMNS) -> dict[str, Attribute]:
    """Return the declarations of those of `columns` that are in the schema, by stored name."""

    def add_prefix(names: tuple[str, ...]) -> tuple[str, ...]:
        return tuple(f"{key}_{name}" for name in names)

    return {
        f"{key}_{name}": Attribute(
            attribute.field_type,
            attribute.description,
            add_prefix(attribute.companion_attributes),
            add_prefix(attribute.hidden),
        )
        for name, attribute in _RUN_ATTRIBUTES.items()
        if name in columns
    }


def get_embedding_attributes(name: str, model: str) -> dict[str, Attribute]:
    fingerprint_names = (f"{name}_stamp",)
    return {name: Attribute(fo.VectorField, f"Embedding from {model}", fingerprint_names, fingerprint_names)}


def join_path(parent: str, name: str) -> str:
    """Return the path of an attribute. `parent` is `<field>.detections`, a field, or "" for the sample."""
    return f"{parent}.{name}" if parent else name


def is_declared_by_plugin(dataset: fo.Dataset, path: str, attribute: Attribute) -> bool:
    if (declared := dataset.get_field(path)) is None:
        return False
    return declared.description == attribute.description or _MADE_BY.items() <= (declared.info or {}).items()


def is_plugin_attribute(dataset: fo.Dataset, parent: str, name: str, attribute: Attribute) -> bool:
    """Return whether the plugin wrote the attribute. Samples copied to another dataset lose their declarations."""
    if is_declared_by_plugin(dataset, join_path(parent, name), attribute):
        return True
    query = {join_path(parent, member): {"$exists": True} for member in (name, *attribute.companion_attributes)}
    return bool(attribute.companion_attributes) and dataset._sample_collection.find_one(query, []) is not None


def find_conflicting_attributes(dataset: fo.Dataset, parent: str, attributes: Attributes) -> list[str]:
    """Return the names that are in use and not owned by the plugin. A name that the plugin declared needs no scan."""
    undeclared = {
        name: attribute
        for name, attribute in attributes.items()
        if not attribute.conventional and not is_declared_by_plugin(dataset, join_path(parent, name), attribute)
    }

    def is_used(names: list[str]) -> bool:
        paths = [join_path(parent, name) for name in names]
        if any(map(dataset.has_sample_field, paths)):
            return True
        query = {"$or": [{path: {"$exists": True}} for path in paths]}
        return bool(paths) and dataset._sample_collection.find_one(query, []) is not None

    if not is_used([member for name, attribute in undeclared.items() for member in (name, *attribute.hidden)]):
        return []
    foreign_names = [
        (name, *attribute.hidden)
        for name, attribute in undeclared.items()
        if not is_plugin_attribute(dataset, parent, name, attribute)
    ]
    return [name for names in foreign_names for name in names if is_used([name])]


def declare_attributes(dataset: fo.Dataset, parent: str, attributes: Attributes) -> None:
    """Add the attributes to the dataset's schema, so that the App can filter on them."""
    for name, attribute in attributes.items():
        if not dataset.has_sample_field(join_path(parent, name)):
            dataset.add_sample_field(
                join_path(parent, name), attribute.field_type, description=attribute.description, info=dict(_MADE_BY)
            )
