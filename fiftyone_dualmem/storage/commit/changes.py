"""The description of everything that a step writes, which is complete before the first write."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from fiftyone_dualmem.core.arrays import Array, BoolArray
from fiftyone_dualmem.core.boxes import Boxes, Images
from fiftyone_dualmem.storage.attributes import PROPOSED, REVIEW, Attributes
from fiftyone_dualmem.storage.commit.merge import Merge
from fiftyone_dualmem.storage.commit.queue_update import QueueUpdate
from fiftyone_dualmem.storage.embeddings import EmbeddingStore
from fiftyone_dualmem.storage.review import LogUpdate
from fiftyone_dualmem.storage.runs import Run, StoredFilter


@dataclass(frozen=True, eq=False)
class BoxColumns:
    """New values for attributes of some boxes."""

    field: str
    boxes: Boxes
    values: Mapping[str, Array]
    attributes: Attributes
    first_time: BoolArray | None = None  # the boxes that gain these attributes, for the size check


@dataclass(frozen=True, eq=False)
class ImageColumns:
    """New values for image-level attributes of the field `parent`, or for sample fields if `parent` is empty."""

    parent: str
    ids: Array
    values: Mapping[str, Array]
    attributes: Attributes


@dataclass(frozen=True, eq=False)
class ImageTag:
    """A sample tag, with the ids of the samples to add it to and to remove it from."""

    name: str
    tagged_ids: Array
    untagged_ids: Array


@dataclass(frozen=True, eq=False)
class LogEntries:
    field: str
    entries: Sequence[LogUpdate]

    @property
    def attributes(self) -> Attributes:
        return {**REVIEW, **PROPOSED} if any(update.is_new for update in self.entries) else REVIEW


@dataclass(eq=False)
class Changes:
    """One commit. In the other members, the path of an image in `images` serves as its sample id."""

    images: Images | None = None  # to add
    merges: list[Merge] = field(default_factory=list)
    field_info: dict[str, dict[str, Any]] = field(default_factory=dict)  # by field
    classes: dict[str, list[str]] = field(default_factory=dict)  # by field
    box_columns: list[BoxColumns] = field(default_factory=list)
    image_columns: list[ImageColumns] = field(default_factory=list)
    image_tag: ImageTag | None = None
    log: LogEntries | None = None
    queue: QueueUpdate | None = None
    embedding_stores: list[EmbeddingStore] = field(default_factory=list)  # with staged embeddings
    run: Run | None = None
    filter: StoredFilter | None = None  # the run's new filter
    requires_persistence: bool = False  # whether the dataset has or will have manual work, and must be persistent
