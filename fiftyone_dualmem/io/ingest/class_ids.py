"""Resolution of a file's class ids to names. Candidate mappings are scored, and only a clear best one is accepted."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from difflib import SequenceMatcher

from fiftyone_dualmem.core.classes import (
    CLASS_ORDERS,
    COCO_IDS,
    SPLITS,
    ClassNamesById,
    enumerate_classes,
    is_number,
    normalize_class_name,
)
from fiftyone_dualmem.core.errors import InvalidFileError, format_count, format_names

ClassMatchCounts = Counter[tuple[str, str]]
"""The number of boxes that match a ground-truth object, by class id and normalized ground-truth class name."""

_OPEN_WORLD_UNKNOWN_IDS = {"80": 0, "81": 1}  # open-world detectors' unknown id -> the id of their first class
_DEFAULT_ORDERS = {"undetr": "voc", "unsniffer": "uod"}
_MIN_MATCH_COUNT = 5
_MIN_BUILT_IN_AGREEMENT = 0.8  # fraction of the matched boxes that must confirm a built-in order
_MIN_UNKNOWN_FRACTION = 0.25  # of all boxes, for 80 or 81 to be a plausible unknown id
_MIN_MISSPELLING_SIMILARITY = 0.8  # difflib ratio
_IDS_AFTER_SPLIT = {str(len(classes) + first_id) for classes in SPLITS.values() for first_id in (0, 1)}
_BUILT_IN_MAPPINGS = {
    f"`classes={name!r}` with `first_id={first_id}`": enumerate_classes(CLASS_ORDERS[name], first_id)
    for name in ("voc", "m-owodb", "s-owodb", "uod", "coco")
    for first_id in (0, 1)
} | {"`classes='coco'`": COCO_IDS}


def shift_class_ids(names: Mapping[str, str], first_id: int | None) -> ClassNamesById:
    """Return `names` with all numeric ids shifted equally, so that the lowest is `first_id`. Gaps are preserved."""
    class_ids = [int(key) for key in names if is_number(key)]
    if first_id is None or not class_ids or min(class_ids) == first_id:
        return dict(names)
    offset = first_id - min(class_ids)
    return {str(int(key) + offset) if is_number(key) else key: name for key, name in names.items()}


@dataclass(frozen=True)
class ClassIdResolver:
    """The evidence about the class ids of one predictions file.

    Candidate id-to-name mappings are keyed by their origin, a description that appears in messages.
    """

    source_name: str
    format: str
    id_counts: Counter[str]  # number of boxes by class id
    file_mapping: Mapping[str, str]
    user_classes: Mapping[str, str] | Sequence[str] | None = None
    first_id: int | None = None
    unknown_id: str | None = None  # "none" if the detector has no unknown class
    unknown_label: str = "unknown"
    previous_mappings: Mapping[str, Mapping[str, str]] = field(default_factory=dict)  # from other files, by origin
    known_classes: Sequence[str] = ()  # possibly in the detector's order
    match_counts: ClassMatchCounts = field(default_factory=Counter)

    def resolve_names(self) -> tuple[ClassNamesById, str | None]:
        """Return the id-to-name mapping, which may be partial, and a note on its origin unless that is the file."""
        resolver = self._apply_first_id()
        origin, names = resolver._choose_mapping(resolver._list_candidates())
        resolver._check_order(origin, names)
        resolver._check_spelling(names)
        return names, resolver._describe_mapping(origin, names)

    def _apply_first_id(self) -> "ClassIdResolver":
        """Shift each mapping that is not part of the predictions file. YOLO's own names are in a separate file."""
        return replace(
            self,
            file_mapping=shift_class_ids(self.file_mapping, self.first_id)
            if self.format == "yolo"
            else self.file_mapping,
            user_classes=shift_class_ids(self.user_classes, self.first_id)
            if isinstance(self.user_classes, Mapping)
            else self.user_classes,
            previous_mappings={
                origin: shift_class_ids(names, self.first_id) for origin, names in self.previous_mappings.items()
            },
        )

    def _choose_mapping(self, candidates: dict[str, ClassNamesById]) -> tuple[str, ClassNamesById]:
        """Return the origin and the mapping that the ground truth clearly supports best, or raise."""
        if known_candidates := {
            origin: names for origin, names in candidates.items() if self._has_only_known_classes(names)
        }:
            candidates = known_candidates
        origins_by_names = {}
        for origin, names in candidates.items():
            resolved_names = tuple(normalize_class_name(names.get(key, key)) for key in self.id_counts)
            origins_by_names[resolved_names] = origin
        agreement = {origin: self._count_agreements(candidates[origin]) for origin in origins_by_names.values()}
        best, *others = sorted(agreement, key=lambda origin: -agreement[origin])
        if others:
            second = others[0]
            if agreement[best] < max(_MIN_MATCH_COUNT, 2 * agreement[second]):
                self._raise_ambiguous_ids((best, candidates[best]), (second, candidates[second]))
        return best, candidates[best]

    def _describe_mapping(self, origin: str, names: ClassNamesById) -> str | None:
        label = self.unknown_label
        unknown_ids = [
            key for key in self.id_counts if names.get(key) == label and self.file_mapping.get(key, key) != label
        ]
        unnamed_ids = [key for key in self._numeric_ids if key not in names]
        externally_named_ids = [key for key in self._numeric_ids if key in names and key not in self.file_mapping]
        notes = []
        if any(key not in unknown_ids for key in externally_named_ids):
            notes.append(f"named by {origin}")
        notes += [f"{key} is {label!r}" for key in unknown_ids]
        if unnamed_ids:
            notes.append(f"no name for {format_names(unnamed_ids)}: pass the names as `classes`")
        if (
            len(self.id_counts) == 1
            and self._numeric_ids
            and not (unknown_ids or self.file_mapping or self.user_classes or self.unknown_id)
        ):
            key = self._numeric_ids[0]
            notes.append(f"every box is {names.get(key, key)!r}: if they are unknown, pass `unknown_id={key}`")
        return "; ".join(notes) or None

    @property
    def _numeric_ids(self) -> list[str]:
        return sorted(filter(is_number, self.id_counts), key=int)

    def _list_candidates(self) -> dict[str, ClassNamesById]:
        """Return the candidate mappings, by origin."""
        unknown_names = self._get_declared_unknown()
        if isinstance(self.user_classes, Mapping):
            return {"your classes": self._with_unknown({**self.file_mapping, **self.user_classes, **unknown_names})}
        if self.user_classes is not None:
            return self._list_user_order_candidates(self.user_classes, unknown_names)
        declared_names = {**self.file_mapping, **unknown_names}
        if self._is_complete(declared_names):
            return {"the file": declared_names}
        return (
            self._infer_candidates(declared_names)
            or self._find_confirmed_mapping(declared_names)
            or self._build_partial_mapping(declared_names)
        )

    def _get_declared_unknown(self) -> ClassNamesById:
        """Return the ids that the user, the format or the file declares as unknown."""
        if self.unknown_id not in (None, "none"):
            return {str(self.unknown_id): self.unknown_label}
        if self.format in _DEFAULT_ORDERS and self.unknown_id is None:
            return {"81": self.unknown_label}
        return {
            key: name
            for key, name in self.file_mapping.items()
            if normalize_class_name(name) == normalize_class_name(self.unknown_label)
        }

    def _is_complete(self, names: ClassNamesById) -> bool:
        return all(key in names for key in self._numeric_ids)

    def _filter_complete(
        self, candidates: Mapping[str, ClassNamesById], fixed_names: ClassNamesById
    ) -> dict[str, ClassNamesById]:
        """Return the candidates, overridden by `fixed_names`, that have a name for every id in use."""
        completed = {origin: self._with_unknown({**names, **fixed_names}) for origin, names in candidates.items()}
        return {origin: names for origin, names in completed.items() if self._is_complete(names)}

    def _list_user_order_candidates(
        self, order: Sequence[str], unknown_names: ClassNamesById
    ) -> dict[str, ClassNamesById]:
        candidates = self._expand_order("your classes", order)
        if order == CLASS_ORDERS["coco"] and self.first_id is None and self.format == "coco":
            candidates |= self._expand_mapping("COCO's own ids", COCO_IDS)
        if complete_candidates := self._filter_complete(candidates, unknown_names):
            return complete_candidates
        first_mapping = next(iter(candidates.values()))
        unnamed_ids = format_names(
            key for key in self._numeric_ids if key not in first_mapping and key not in unknown_names
        )
        raise InvalidFileError(
            f"{self.source_name}: the {format_count(len(order), 'class')} in `classes` leave the ids "
            f"{unnamed_ids} without a name.",
            hint="List all classes, or pass `first_id` or `unknown_id`.",
        )

    def _infer_candidates(self, declared_names: ClassNamesById) -> dict[str, ClassNamesById]:
        """Return the candidates from the format's default order, the known classes and other files."""
        candidates = {}
        if self.format in _DEFAULT_ORDERS:
            order = _DEFAULT_ORDERS[self.format]
            first_id = 1 if self.first_id is None else self.first_id
            candidates[f"the order {order!r}, from {first_id}"] = enumerate_classes(CLASS_ORDERS[order], first_id)
        if not self._filter_complete(candidates, declared_names) or self.match_counts:
            if self.known_classes:
                candidates |= self._expand_order("the order of the known classes", self.known_classes)
            for origin, names in self.previous_mappings.items():
                if self.format == "coco" or str(self.first_id or 0) in names or self.unknown_label in names.values():
                    candidates |= self._expand_mapping(origin, {**names, **declared_names})
        complete_candidates = self._filter_complete(candidates, declared_names)
        if self.format in _DEFAULT_ORDERS and not any(
            self._count_agreements(names) >= _MIN_MATCH_COUNT for names in complete_candidates.values()
        ):
            return dict(list(complete_candidates.items())[:1])
        return complete_candidates

    def _find_confirmed_mapping(self, declared_names: ClassNamesById) -> dict[str, ClassNamesById]:
        """Return the built-in or previous mapping, if any, that nearly all boxes on labeled objects confirm."""
        fixed_names = self._with_unknown(declared_names, allow_next_id=False)
        last_id = self._numeric_ids[-1]
        if last_id in _IDS_AFTER_SPLIT and last_id not in fixed_names and self.unknown_id is None:
            # The id after a split's last class is unknown if its boxes match other objects than any order predicts.
            agreement = max(
                self._count_agreements({last_id: names.get(last_id, "")}) for names in _BUILT_IN_MAPPINGS.values()
            )
            match_count = sum(count for (key, _), count in self.match_counts.items() if key == last_id)
            if match_count >= max(_MIN_MATCH_COUNT, 2 * agreement + 1):
                fixed_names = {**fixed_names, last_id: self.unknown_label}
        built_in = {
            origin: names
            for origin, names in _BUILT_IN_MAPPINGS.items()
            if names == shift_class_ids(names, self.first_id)
        }
        candidates = {
            origin: {**names, **fixed_names} for origin, names in {**self.previous_mappings, **built_in}.items()
        }
        if not candidates:
            return {}
        origin = max(candidates, key=lambda origin: self._count_agreements(candidates[origin]))
        names = self._with_unknown(candidates[origin])
        evaluated_count = sum(
            count
            for (key, _), count in self.match_counts.items()
            if key in candidates[origin] and key not in fixed_names
        )
        agreement = self._count_agreements(names)
        if agreement < max(4 * _MIN_MATCH_COUNT, _MIN_BUILT_IN_AGREEMENT * evaluated_count):
            return {}
        tied_mappings = [other for other in candidates.values() if self._count_agreements(other) == agreement]
        for tied_mapping in tied_mappings:
            if any(
                normalize_class_name(tied_mapping[key]) != normalize_class_name(names.get(key, ""))
                for key in self._numeric_ids
                if key in tied_mapping
            ):
                return {}
        return {f"{origin}, which the ground truth confirms": names}

    def _build_partial_mapping(self, declared_names: ClassNamesById) -> dict[str, ClassNamesById]:
        """Return the file's names, with the first previous mapping unless the ids appear to be numbered otherwise."""
        origin, previous_mapping = next(iter(self.previous_mappings.items()), ("the file", {}))
        starts_lower = "0" in self.id_counts and "0" not in previous_mapping
        may_mean_unknown = any(
            key in self.id_counts and key in previous_mapping and key not in declared_names
            for key in _OPEN_WORLD_UNKNOWN_IDS
        )
        names = declared_names
        if self.format == "coco" and not starts_lower and not may_mean_unknown:
            names = {**previous_mapping, **declared_names}
        return {origin: self._with_unknown(names, allow_next_id=False)}

    def _expand_order(self, origin: str, order: Sequence[str]) -> dict[str, ClassNamesById]:
        implied_first_ids = [
            first_id for key, first_id in _OPEN_WORLD_UNKNOWN_IDS.items() if key in self.id_counts and len(order) < 80
        ]
        if self.first_id is not None:
            first_ids = [self.first_id]
        elif "0" in self.id_counts or self.format == "recorded":
            first_ids = [0]
        elif self.format in _DEFAULT_ORDERS or order == CLASS_ORDERS["uod"]:
            first_ids = [1]
        elif len(implied_first_ids) == 1:
            first_ids = implied_first_ids
        elif self.unknown_label in order and str(len(order)) in self.id_counts:
            first_ids = [1]
        elif self.format == "coco" or str(len(order)) in self.id_counts or str(len(order) + 1) in self.id_counts:
            first_ids = [0, 1]
        else:
            first_ids = [0]
        return {f"{origin}, from {first_id}": enumerate_classes(order, first_id) for first_id in first_ids}

    def _expand_mapping(self, origin: str, names: ClassNamesById) -> dict[str, ClassNamesById]:
        """Return `names` and its variants: 80 and 81 are COCO's toaster and sink, and also open-world unknown ids."""
        candidates = {origin: names}
        if self.unknown_id is None and not any(names.get(key) == self.unknown_label for key in self.id_counts):
            voc = set(map(normalize_class_name, CLASS_ORDERS["voc"]))
            for key in _OPEN_WORLD_UNKNOWN_IDS:
                if key not in self.id_counts or key not in names:
                    continue
                variant = {**names, key: self.unknown_label}
                only_voc = all(
                    normalize_class_name(names.get(class_id, "")) in voc
                    for class_id in self.id_counts
                    if class_id != key
                )
                is_frequent = self.id_counts[key] >= _MIN_UNKNOWN_FRACTION * self.id_counts.total()
                if only_voc or self._has_only_known_classes(variant) or is_frequent:
                    candidates[f"{origin}, except for {key}"] = variant
        return candidates

    def _with_unknown(self, names: ClassNamesById, allow_next_id: bool = True) -> ClassNamesById:
        """Map the highest id to unknown if it is 80 or 81, or with `allow_next_id` the only id past the named ones."""
        unnamed_ids = [key for key in self._numeric_ids if key not in names]
        if self.unknown_id or not unnamed_ids or any(names.get(key) == self.unknown_label for key in self.id_counts):
            return names
        last_id = unnamed_ids[-1]
        highest_named = max((int(key) for key in names if is_number(key)), default=0)
        is_next = allow_next_id and len(unnamed_ids) == 1 and int(last_id) > highest_named
        is_open_world_id = (
            last_id in _OPEN_WORLD_UNKNOWN_IDS
            and last_id == self._numeric_ids[-1]
            and "78" not in unnamed_ids
            and "79" not in unnamed_ids
        )
        return {**names, last_id: self.unknown_label} if is_next or is_open_world_id else names

    def _has_only_known_classes(self, names: ClassNamesById) -> bool:
        allowed = {normalize_class_name(name) for name in (*self.known_classes, self.unknown_label)}
        return bool(self.known_classes) and all(
            normalize_class_name(names.get(key, key)) in allowed for key in self.id_counts
        )

    def _count_agreements(self, names: ClassNamesById) -> int:
        return sum(
            count
            for (key, truth_name), count in self.match_counts.items()
            if normalize_class_name(names.get(key, key)) == truth_name
        )

    def _raise_ambiguous_ids(self, best: tuple[str, ClassNamesById], second: tuple[str, ClassNamesById]) -> None:
        best_origin, best_names = best
        second_origin, second_names = second
        key = next(
            key
            for key, _ in self.id_counts.most_common()
            if normalize_class_name(best_names.get(key, "")) != normalize_class_name(second_names.get(key, ""))
        )
        hint = "Pass the names as `classes`, and the id of the first class as `first_id`."
        if self.unknown_label in (best_names.get(key), second_names.get(key)):
            hint = (
                f"Pass `unknown_id={key}`, or `unknown_id='none'` if no id means unknown; or pass the names as "
                "`classes`, and the id of the first class as `first_id`."
            )
        raise InvalidFileError(
            f"{self.source_name}: the class id {key} could be {best_names.get(key)!r} (by {best_origin}) or "
            f"{second_names.get(key)!r} (by {second_origin}).",
            hint=hint,
        )

    def _check_spelling(self, names: ClassNamesById) -> None:
        """Raise if a user's class name is absent from the ground truth, and its boxes match a similar name."""
        truth_names = {truth_name for _, truth_name in self.match_counts}
        named = set(map(normalize_class_name, names.values()))
        for (key, truth_name), count in self.match_counts.items():
            name = normalize_class_name(names.get(key, key))
            if key in self.file_mapping or name in truth_names or truth_name in named or self.user_classes is None:
                continue
            is_majority = 2 * count > sum(
                other_count for (other, _), other_count in self.match_counts.items() if other == key
            )
            is_similar = SequenceMatcher(None, name, truth_name).ratio() >= _MIN_MISSPELLING_SIMILARITY
            if is_majority and is_similar and self.first_id is None:
                raise InvalidFileError(
                    f"{self.source_name}: the boxes of the class {names.get(key, key)!r} match objects "
                    f"labeled {truth_name!r}.",
                    hint="Use the labels' spelling. If it is a different class, confirm that by passing `first_id`.",
                )

    def _check_order(self, origin: str, names: ClassNamesById) -> None:
        """Raise if the ground truth contradicts `names` and supports another numbering."""
        order = {key: name for key, name in names.items() if is_number(key)}
        votes: ClassNamesById = {}
        others = {
            "ids that are one higher": {str(int(key) + 1): name for key, name in order.items()},
            "ids that are one lower": {str(int(key) - 1): name for key, name in order.items()},
            **_BUILT_IN_MAPPINGS,
        }
        for (key, truth_name), _ in self.match_counts.most_common():
            is_free = key not in votes and truth_name not in votes.values() and names.get(key) != self.unknown_label
            if is_free and key in order and truth_name in map(normalize_class_name, order.values()):
                votes[key] = truth_name
        others["the same classes in another order"] = votes
        unknown_ids = {key for key, name in names.items() if name == self.unknown_label}
        scores = {
            other: self._count_agreements({key: name for key, name in mapping.items() if key not in unknown_ids})
            for other, mapping in others.items()
        }
        evaluated_count = sum(
            count for (key, _), count in self.match_counts.items() if key in order and key not in unknown_ids
        )
        best = max(scores, key=scores.__getitem__)
        agreement = self._count_agreements(names)
        is_confirmed = self.first_id is not None and (self.user_classes is not None or bool(self.file_mapping))
        if (
            evaluated_count
            and not is_confirmed
            and scores[best] >= max(2 * _MIN_MATCH_COUNT, 3 * agreement, evaluated_count / 3)
        ):
            raise InvalidFileError(
                f"{self.source_name}: the class order looks wrong. With {origin}, {agreement:,} of the "
                f"{evaluated_count:,} known boxes on "
                f"labeled objects have their object's class; with {best}, {scores[best]:,} do.",
                hint="Pass the detector's class order as `classes`, and the id of its first class as `first_id`.",
            )
