"""The settings of a run, their stored form, and the lookup of runs by key."""

import re
from base64 import b64decode
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain, count
from typing import Any, Protocol

import fiftyone as fo
from bson import ObjectId

from fiftyone_dualmem.core.budget import Budget
from fiftyone_dualmem.core.defaults import DEFAULT_KEY
from fiftyone_dualmem.core.errors import ConflictError, InvalidArgumentError, UnsupportedVersionError, format_suggestion
from fiftyone_dualmem.core.prefilter import Prefilter
from fiftyone_dualmem.models.encoders import CRITICS, DETECTOR_QUERY_CRITIC, Critic
from fiftyone_dualmem.storage import attributes, guards, migrations
from fiftyone_dualmem.storage.image_set import ImageSet
from fiftyone_dualmem.storage.selection import SampleCollection, get_root_dataset, list_detection_fields, require_field

METHOD = "fiftyone-dualmem"
FORMAT_VERSION = 2  # of the run, and of the attributes that it writes
HELD_OUT = "-held-out"  # suffix of the sample tag of the images that a run was evaluated on
_MAX_KEY_LENGTH = 64  # the key is the prefix of saved view names, which are limited to 100 characters


class StoredFilter(Protocol):
    """The part of a fitted filter that a run stores. Its bytes are opaque to this package."""

    @property
    def critic(self) -> Critic: ...

    @property
    def version(self) -> int: ...

    @property
    def budget(self) -> Budget: ...

    def to_bytes(self) -> bytes: ...


@dataclass(frozen=True)
class DiscoverySettings:
    """The settings of a run whose queue is built from discovered proposals."""

    known_field: str | None = None
    names: tuple[str, ...] = ()
    known_are_listed: bool = False  # whether the user listed the known classes, so that new labels add none

    def to_dict(self) -> dict[str, Any]:
        """Return the stored form. Its keys are independent of the field names."""
        return {"known_field": self.known_field, "names": self.names, "known_are_listed": self.known_are_listed}

    @classmethod
    def from_dict(cls, stored: Mapping[str, Any]) -> "DiscoverySettings":
        return cls(
            known_field=stored["known_field"], names=tuple(stored["names"]), known_are_listed=stored["known_are_listed"]
        )


@dataclass(frozen=True)
class QueueSettings:
    """The options of the run's latest queue, which the Review panel reuses for the next one."""

    options: str = "{}"  # the arguments of `build_queue`, as JSON
    images: ImageSet | None = None  # None for all

    def to_dict(self) -> dict[str, Any]:
        """Return the stored form. Its keys are independent of the field names."""
        return {"options": self.options, "images": self.images.to_dict() if self.images else None}

    @classmethod
    def from_dict(cls, stored: Mapping[str, Any]) -> "QueueSettings":
        return cls(options=stored["options"], images=ImageSet.from_dict(stored["images"]) if stored["images"] else None)


@dataclass(frozen=True)
class Run:
    """The settings that are stored under one run key."""

    key: str
    pred_field: str
    prefilter: Prefilter = field(default_factory=Prefilter)
    gt_field: str | None = None
    known_classes: tuple[str, ...] = ()
    split: str | None = None
    known_only: ImageSet = field(default_factory=ImageSet)
    empty: ImageSet = field(default_factory=ImageSet)
    critics: tuple[Critic, ...] = ()  # all critics with stored embeddings
    selected_critic: Critic | None = None  # the critic that the user last selected
    filter_id: int | None = None  # the `version` of its filter
    budget: Budget | None = None
    scene_field: str | None = None
    discovery: DiscoverySettings | None = None
    known_order: tuple[str, ...] = ()  # the known classes in the user's order and spelling
    queue_settings: QueueSettings = field(default_factory=QueueSettings)

    @property
    def can_queue(self) -> bool:
        return bool(self.budget or self.discovery)

    @property
    def held_out_tag(self) -> str:
        return f"{self.key}{HELD_OUT}"

    def get_attribute_name(self, name: str) -> str:
        return f"{self.key}_{name}"

    def with_critic(self, critic: Critic) -> "Run":
        """Return the run with `critic`. It replaces another version of that critic, which uses the same attribute."""
        if critic in self.critics:
            return self
        return replace(self, critics=(*(other for other in self.critics if other.name != critic.name), critic))

    def with_filter(self, new_filter: StoredFilter) -> "Run":
        return replace(self.with_critic(new_filter.critic), filter_id=new_filter.version, budget=new_filter.budget)

    @property
    def tag_settings(self) -> tuple[object, ...]:
        """The settings on which the match tags depend."""
        return self.prefilter, self.gt_field, self.known_classes, self.split, self.known_only, self.empty

    @property
    def filter_settings(self) -> tuple[object, ...]:
        """The settings on which the scores and suppression flags depend."""
        return self.filter_id, self.budget

    @property
    def settings(self) -> dict[str, Any]:
        """The stored form. Its keys are independent of the field names. A new key needs a migration."""
        return {
            "pred_field": self.pred_field,
            "cut": self.prefilter.to_dict(),
            "gt_field": self.gt_field,
            "known_classes": self.known_classes,
            "split": self.split,
            "known_only": self.known_only.to_dict(),
            "empty": self.empty.to_dict(),
            "critics": tuple(critic.to_dict() for critic in self.critics),
            "chosen": self.selected_critic.to_dict() if self.selected_critic else None,
            "filter_id": self.filter_id,
            "budget": self.budget.to_dict() if self.budget else None,
            "scene_field": self.scene_field,
            "discovery": self.discovery.to_dict() if self.discovery else None,
            "known_order": self.known_order,
            "queueing": self.queue_settings.to_dict(),
        }

    @classmethod
    def from_settings(cls, dataset: fo.Dataset, key: str, stored: dict[str, Any]) -> "Run":
        stored = migrations.upgrade_run_settings(dataset, stored)
        run = cls(
            key=key,
            pred_field=stored["pred_field"],
            prefilter=Prefilter.from_dict(stored["cut"]),
            gt_field=stored["gt_field"],
            known_classes=tuple(stored["known_classes"]),
            split=stored["split"],
            known_only=ImageSet.from_dict(stored["known_only"]),
            empty=ImageSet.from_dict(stored["empty"]),
            critics=tuple(map(Critic.from_dict, stored["critics"])),
            selected_critic=Critic.from_dict(stored["chosen"]) if stored["chosen"] else None,
            filter_id=stored["filter_id"],
            budget=Budget.from_dict(stored["budget"]) if stored["budget"] else None,
            scene_field=stored["scene_field"],
            discovery=DiscoverySettings.from_dict(stored["discovery"]) if stored["discovery"] else None,
            known_order=tuple(stored["known_order"]),
            queue_settings=QueueSettings.from_dict(stored["queueing"]),
        )
        run = replace(run, pred_field=_resolve_pred_field(dataset, run))
        return replace(run, gt_field=_resolve_gt_field(dataset, run))


def _resolve_pred_field(dataset: fo.Dataset, run: Run) -> str:
    """Return the current name of the run's prediction field. A renamed field still has the run's attributes."""

    def has_any_attribute(name: str, declarations: attributes.Attributes) -> bool:
        paths = {f"{name}.detections.{stored_name}": attribute for stored_name, attribute in declarations.items()}
        return any(attributes.is_declared_by_plugin(dataset, path, attribute) for path, attribute in paths.items())

    run_attributes = attributes.get_run_attributes(run.key)
    if has_any_attribute(run.pred_field, run_attributes):
        return run.pred_field
    fields = list_detection_fields(dataset)
    matching_fields = [name for name in fields if has_any_attribute(name, run_attributes)]
    if not matching_fields and run.pred_field not in fields and run.critics:
        embedding_attributes = attributes.get_embedding_attributes(run.critics[0].name, run.critics[0].model)
        matching_fields = [name for name in fields if has_any_attribute(name, embedding_attributes)]
    return matching_fields[0] if len(matching_fields) == 1 else run.pred_field


def _resolve_gt_field(dataset: fo.Dataset, run: Run) -> str | None:
    """Return the current name of the run's ground truth field. A renamed field still has the matched label ids."""
    if run.gt_field is None or dataset.has_sample_field(run.gt_field):
        return run.gt_field
    match_id = run.get_attribute_name("match_id")
    path = f"{run.pred_field}.detections.{match_id}"
    image = dataset._sample_collection.find_one({path: {"$type": "string"}}, [path])
    if image is None:
        return run.gt_field
    matched_ids = [ObjectId(box[match_id]) for box in image[run.pred_field]["detections"] if box.get(match_id)]
    matching_fields = [
        name
        for name in list_detection_fields(dataset)
        if dataset._sample_collection.find_one(
            {"_id": image["_id"], f"{name}.detections._id": {"$in": matched_ids}}, []
        )
    ]
    return matching_fields[0] if len(matching_fields) == 1 else run.gt_field


def list_run_keys(samples: SampleCollection) -> list[str]:
    dataset = get_root_dataset(samples)
    dataset._doc.reload("runs")  # the App, a worker and a notebook may each have changed them
    return dataset.list_runs(method=METHOD)


def read_stored_config(dataset: fo.Dataset, key: str) -> fo.RunConfig | None:
    """Return FiftyOne's config of the run `key`, or None."""
    return dataset.get_run_info(key).config if key in list_run_keys(dataset) else None


def read_run(samples: SampleCollection, key: str) -> Run | None:
    dataset = get_root_dataset(samples)
    if (config := read_stored_config(dataset, key)) is None:
        return None
    if config.format_version > FORMAT_VERSION:
        raise UnsupportedVersionError(
            f"The run {key!r} has format version {config.format_version}; this release reads {FORMAT_VERSION}.",
            hint="Upgrade fiftyone-dualmem.",
        )
    return Run.from_settings(dataset, key, config.settings)


def read_runs(samples: SampleCollection) -> list[Run]:
    return [find_run(samples, key) for key in list_run_keys(samples)]


def find_run(samples: SampleCollection, key: str) -> Run:
    if (run := read_run(samples, key)) is None:
        raise InvalidArgumentError(
            f"The dataset has no DualMem run named {key!r}.", hint=format_suggestion(str(key), list_run_keys(samples))
        )
    return run


def open_run(samples: SampleCollection, pred_field: str, key: str, may_start: bool = False) -> Run:
    """Return the run `key` for a step on `pred_field`.

    Without `may_start`, a new run is created only for the default key, on a field that has no run. Any other missing
    key is treated as a typo, and raises.
    """
    dataset = get_root_dataset(samples)
    require_field(dataset, pred_field)
    if key not in list_run_keys(dataset):
        if may_start:
            require_unused_key(dataset, key)
            guards.require_writable(dataset, f"{pred_field}.detections", attributes.get_run_attributes(key))
        elif key != DEFAULT_KEY or any(run.pred_field == pred_field for run in read_runs(dataset)):
            return find_run(dataset, key)
    return read_or_create_run(dataset, pred_field, key)


def read_or_create_run(dataset: fo.Dataset, pred_field: str, key: str) -> Run:
    """Return the stored run, or a new one that is not stored yet."""
    if (run := read_run(dataset, key)) is None:
        require_unused_key(dataset, key)
        return Run(key, pred_field)
    if run.pred_field != pred_field:
        raise ConflictError(
            f"The run {key!r} belongs to the field {run.pred_field!r}.", hint=f"Use another `key` for {pred_field!r}."
        )
    return run


def require_unused_key(dataset: fo.Dataset, key: str) -> None:
    if not isinstance(key, str) or not key.isidentifier() or key.startswith("_") or len(key) > _MAX_KEY_LENGTH:
        raise InvalidArgumentError(
            f"A run key must be a letter followed by letters, digits or underscores, with at most {_MAX_KEY_LENGTH} "
            f"characters; got {key!r}."
        )
    if dataset.has_run(key):
        raise ConflictError(f"The dataset already has a run named {key!r}.", hint="Choose another key.")
    if key in [critic.name for critic in (*CRITICS.values(), DETECTOR_QUERY_CRITIC)]:
        raise ConflictError(f"The name {key!r} is reserved for a critic's embeddings.", hint="Choose another key.")


def find_unused_key(dataset: fo.Dataset, preferred_keys: Sequence[str]) -> str:
    """Return the first unused of `preferred_keys`, or else the last with a number appended.

    Each must start with a letter. Invalid characters are replaced with underscores.
    """
    keys = [
        re.sub(r"\W", "_", preferred_key, flags=re.ASCII)[: _MAX_KEY_LENGTH - 4] for preferred_key in preferred_keys
    ]
    numbered = (f"{keys[-1]}_{number}" for number in count(2))
    return next(key for key in chain(keys, numbered) if not dataset.has_run(key))


def read_filter_bytes(dataset: fo.Dataset, key: str) -> bytes:
    """Return the serialized filter of the run `key`, which must have a `filter_id`."""
    return b64decode(dataset.load_run_results(key, cache=False, load_view=False).filter)
