"""Class names: benchmark splits, name normalization and class ids."""

import os
import re
import unicodedata
from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from fiftyone_dualmem.core.arrays import BoolArray, IntArray, StringArray, to_object_array
from fiftyone_dualmem.core.errors import InvalidArgumentError, format_suggestion

_VOC_SPELLING = {
    "aeroplane": "airplane",
    "diningtable": "dining table",
    "motorbike": "motorcycle",
    "pottedplant": "potted plant",
    "sofa": "couch",
    "tvmonitor": "tv",
}
_STREET = "traffic light,fire hydrant,stop sign,parking meter,bench"
_CARRIED_AND_KITCHEN = "backpack,umbrella,handbag,tie,suitcase,microwave,oven,toaster,sink,refrigerator"
_SPORT_AND_FOOD = (
    "frisbee,skis,snowboard,sports ball,kite,baseball bat,baseball glove,skateboard,surfboard,tennis racket,"
    "banana,apple,sandwich,orange,broccoli,carrot,hot dog,pizza,donut,cake"
)
_INDOOR = (
    "laptop,mouse,remote,keyboard,cell phone,book,clock,vase,scissors,teddy bear,hair drier,toothbrush,"
    "wine glass,cup,fork,knife,spoon,bowl"
)
_TASKS = {
    "m-owodb": (
        "aeroplane,bicycle,bird,boat,bottle,bus,car,cat,chair,cow,diningtable,dog,horse,motorbike,person,"
        "pottedplant,sheep,sofa,train,tvmonitor",
        f"truck,{_STREET},elephant,bear,zebra,giraffe,{_CARRIED_AND_KITCHEN}",
        _SPORT_AND_FOOD,
        f"bed,toilet,{_INDOOR}",
    ),
    "s-owodb": (
        "aeroplane,bicycle,bird,boat,bus,car,cat,cow,dog,horse,motorbike,sheep,train,elephant,bear,zebra,"
        "giraffe,truck,person",
        f"{_STREET},chair,diningtable,pottedplant,{_CARRIED_AND_KITCHEN},bed,toilet,sofa",
        _SPORT_AND_FOOD,
        f"{_INDOOR},tvmonitor,bottle",
    ),
}
SPLITS = {
    f"{benchmark}/t{task}": tuple(",".join(tasks[:task]).split(","))
    for benchmark, tasks in _TASKS.items()
    for task in range(1, 5)
}
"""The known classes of each task, in the order of the detectors' label indices."""

_COCO = (
    f"person,bicycle,car,motorcycle,airplane,bus,train,truck,boat,{_STREET},bird,cat,dog,horse,sheep,cow,elephant,"
    "bear,zebra,giraffe,backpack,umbrella,handbag,tie,suitcase,frisbee,skis,snowboard,sports ball,kite,baseball bat,"
    "baseball glove,skateboard,surfboard,tennis racket,bottle,wine glass,cup,fork,knife,spoon,bowl,banana,apple,"
    "sandwich,orange,broccoli,carrot,hot dog,pizza,donut,cake,chair,couch,potted plant,bed,dining table,toilet,tv,"
    "laptop,mouse,remote,keyboard,cell phone,microwave,oven,toaster,sink,refrigerator,book,clock,vase,scissors,"
    "teddy bear,hair drier,toothbrush"
)
_UOD = (
    "person,bird,cat,cow,dog,horse,sheep,airplane,bicycle,boat,bus,car,motorcycle,train,bottle,chair,dining table,"
    "potted plant,couch,tv"
)
CLASS_ORDERS = {
    **SPLITS,
    **{benchmark: SPLITS[f"{benchmark}/t4"] for benchmark in _TASKS},
    "voc": SPLITS["m-owodb/t1"],
    "uod": tuple(_UOD.split(",")),
    "coco": tuple(_COCO.split(",")),
}
"""The orders in which detectors number their classes."""
_COCO_CATEGORY_IDS = (n for n in range(1, 91) if n not in (12, 26, 29, 30, 45, 66, 68, 69, 71, 83))
COCO_IDS = dict(zip(map(str, _COCO_CATEGORY_IDS), CLASS_ORDERS["coco"], strict=True))

CLASS_FILE_SUFFIXES = (".txt", ".names", ".labels", ".json", ".yaml", ".yml")
"""The suffixes of files that list classes."""
_VOC_STEM = re.compile(r"\d{6}|20\d\d_\d{6}")


ClassNamesById = dict[str, str]
"""Class id -> name."""


def is_number(text: str) -> bool:
    return text.isdecimal() and len(text) < 19


def enumerate_classes(order: Sequence[str], first: int) -> ClassNamesById:
    return {str(n): name for n, name in enumerate(order, first)}


def normalize_class_name(name: str) -> str:
    """Return the canonical name, ignoring case, separators and the differences between VOC and COCO names."""
    normalized_name = " ".join(unicodedata.normalize("NFKC", name).replace("_", " ").casefold().split())
    return _VOC_SPELLING.get(normalized_name, normalized_name)


def is_in_classes(labels: StringArray, classes: Iterable[str]) -> BoolArray:
    """Return the mask of the labels that match one of `classes` after normalization."""
    normalized_classes = {normalize_class_name(name) for name in classes}
    is_member = {label: normalize_class_name(label) in normalized_classes for label in set(labels)}
    return np.fromiter(map(is_member.__getitem__, labels), dtype=bool, count=len(labels))


def find_class_indices(labels: Iterable[str], classes: Sequence[str]) -> IntArray:
    """Return each label's index in `classes`, or -1.

    An exact match takes precedence over a canonical one, so `K` and `k` are distinct if `classes` lists both.
    """
    labels = list(labels)
    exact = {name: index for index, name in enumerate(classes)}
    normalized = {normalize_class_name(name): index for name, index in reversed(exact.items())}
    indices = {label: exact.get(label, normalized.get(normalize_class_name(label), -1)) for label in set(labels)}
    return np.fromiter(map(indices.__getitem__, labels), dtype=np.int64, count=len(labels))


def respell_labels(labels: Iterable[str], classes: Sequence[str]) -> StringArray:
    """Return the labels as `classes` spells them. A label that matches no class is unchanged."""
    labels = to_object_array(labels)
    indices = find_class_indices(labels, classes)
    return np.where(indices >= 0, to_object_array([*classes, ""])[indices], labels)


def merge_class_lists(class_lists: Iterable[Iterable[str]]) -> list[str]:
    """Concatenate class lists. Names within one list are distinct classes; across lists, the first spelling wins."""
    merged: list[str] = []
    for class_names in class_lists:
        names = list(dict.fromkeys(filter(None, class_names)))
        matches = respell_labels(names, merged)
        claimed = set(merged) & set(names)
        for name, match, index in zip(names, matches, find_class_indices(names, merged), strict=True):
            if index < 0 or (match != name and match in claimed):
                merged.append(name)
            claimed.add(match)
    return merged


def assign_class_ids(
    classes: Iterable[str], fixed_ids: Mapping[str, int], preferred_ids: Mapping[str, int]
) -> dict[str, int]:
    """Extend `fixed_ids` to `classes`, sorted by id.

    A class gets its id in `preferred_ids` if that is free and not below every fixed id, and else the next id after
    the largest.
    """
    class_ids = dict(fixed_ids)
    lowest_id = min(class_ids.values(), default=0)
    unassigned = [name for name in classes if name not in class_ids]
    for name in unassigned:
        if preferred_ids.get(name, -1) >= lowest_id and preferred_ids[name] not in class_ids.values():
            class_ids[name] = preferred_ids[name]
    for name in unassigned:
        class_ids.setdefault(name, max(class_ids.values(), default=-1) + 1)
    return dict(sorted(class_ids.items(), key=lambda item: item[1]))


def parse_split_name(classes: str | Sequence[str]) -> str | None:
    """Return the name of a benchmark split, or None if `classes` is a list of classes."""
    if not isinstance(classes, str) or not re.fullmatch(r"[^,]*owod[^,]*", classes, re.IGNORECASE):
        return None
    name = classes.strip().lower()
    if name not in SPLITS:
        raise InvalidArgumentError(f"There is no split named {classes!r}.", hint=format_suggestion(name, SPLITS))
    return name


def parse_class_list(classes: str | Sequence[str]) -> tuple[str, ...]:
    """Return the classes of a split name, a comma-separated string or a sequence, in order."""
    if isinstance(classes, os.PathLike) or (isinstance(classes, str) and classes.lower().endswith(CLASS_FILE_SUFFIXES)):
        raise InvalidArgumentError(
            f"Expected class names; got the file name {classes}.", hint="List the classes themselves."
        )
    if split := parse_split_name(classes):
        return SPLITS[split]
    names = classes.split(",") if isinstance(classes, str) else classes
    return tuple(str(name).strip() for name in names if str(name).strip())


def resolve_known_classes(classes: str | Sequence[str], present: Iterable[str]) -> tuple[str, ...]:
    """Return the sorted, normalized known classes. Raise if one matches no name in `present`."""
    listed = parse_class_list(classes)
    spellings = {normalize_class_name(name): name for name in present}
    if not listed:
        raise InvalidArgumentError(
            "`known_classes` is empty.", hint="List the classes, or name a split such as 'm-owodb/t1'."
        )
    absent = [name for name in listed if normalize_class_name(name) not in spellings]
    # A small dataset need not hold every class of a benchmark.
    if absent and (not parse_split_name(classes) or len(absent) == len(listed)):
        raise InvalidArgumentError(
            f"The known class {absent[0]!r} matches no label or category.",
            hint=format_suggestion(absent[0], spellings.values()),
        )
    return tuple(sorted({normalize_class_name(name) for name in listed}))


def infer_split(labels: Iterable[str]) -> str | None:
    """Return the first split whose known classes contain all the labels and are at least 90% covered by them."""
    names = {normalize_class_name(label) for label in labels}
    for split, classes in SPLITS.items():
        if names <= set(map(normalize_class_name, classes)) and len(names) >= 0.9 * len(classes):
            return split
    return None


def find_voc_images(stems: StringArray, truth_image: np.ndarray, truth_label: StringArray) -> BoolArray:
    """Return the mask of M-OWODB's VOC images, on which only VOC's 20 classes are labeled.

    They are recognized by file stem. If one of them has a non-VOC label, no image is treated as VOC.
    """
    has_voc_stem = np.array([bool(_VOC_STEM.fullmatch(stem)) for stem in stems], dtype=bool)
    return has_voc_stem & is_in_classes(truth_label[has_voc_stem[truth_image]], SPLITS["m-owodb/t1"]).all()
