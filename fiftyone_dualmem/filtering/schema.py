"""The schema of the filter file: the literal tag and keys under which each part of a filter is stored.

Tags and keys are independent of Python names. To change one, raise `filter_file.FORMAT_VERSION` and add a migration.
"""

from collections.abc import Callable
from typing import TypeVar

from fiftyone_dualmem.core.box_features import Scorer
from fiftyone_dualmem.core.boxes import Boxes, Images
from fiftyone_dualmem.core.budget import Budget
from fiftyone_dualmem.core.prefilter import Prefilter
from fiftyone_dualmem.core.scenes import Scenes
from fiftyone_dualmem.filtering import filter_file
from fiftyone_dualmem.filtering.base import BaseFilter
from fiftyone_dualmem.filtering.drift import DriftReference
from fiftyone_dualmem.filtering.filter_file import Record
from fiftyone_dualmem.filtering.knn_ensemble import FoldModel, KnnEnsembleScorer
from fiftyone_dualmem.filtering.leave_classes_out import LeaveClassesOutEstimate
from fiftyone_dualmem.filtering.memory import DualMemory, Memory
from fiftyone_dualmem.filtering.object_selector import LocalizationQualityModel, ObjectSelector
from fiftyone_dualmem.filtering.objectness import ObjectnessHead
from fiftyone_dualmem.filtering.ranking import KernelRidgeModel
from fiftyone_dualmem.filtering.threshold import Calibration
from fiftyone_dualmem.models.encoders import Critic
from fiftyone_dualmem.storage.migrations import upgrade_filter_record

FilterType = TypeVar("FilterType", bound=BaseFilter)


def serialize_filter(fitted_filter: BaseFilter) -> bytes:
    values = {
        "id": fitted_filter.id,
        "preset": fitted_filter.preset,
        "critic": Record("Critic", fitted_filter.critic.to_dict()),
        "dimensions": fitted_filter.dimensions,
        "query_dimensions": fitted_filter.query_dimensions,
        "cut": Record("Cut", fitted_filter.prefilter.to_dict()),
        "known_classes": fitted_filter.known_classes,
        "detector_labels": fitted_filter.detector_labels,
        "categories": fitted_filter.categories,
        "examples": _encode_boxes(fitted_filter.examples),
        "looks": fitted_filter.perceptual_hashes,
        "scorer": _encode_scorer(fitted_filter.scorer),
        "calibration": _encode_calibration(fitted_filter.calibration),
        "budget": Record("Budget", fitted_filter.budget.to_dict()),
        "reference": _encode_reference(fitted_filter.drift_reference),
        "withheld": _encode_leave_classes_out(fitted_filter.leave_classes_out)
        if fitted_filter.leave_classes_out
        else None,
        "scenes": _encode_scenes(fitted_filter.scenes) if fitted_filter.scenes else None,
        "finder": _encode_object_selector(fitted_filter.object_selector) if fitted_filter.object_selector else None,
    }
    return filter_file.serialize_filter(Record("Filter", values))


def deserialize_filter(filter_class: type[FilterType], data: bytes, source: str) -> FilterType:
    """Build a `filter_class` from the content of a filter file. `source` names the file in error messages."""

    def decode_filter(record: Record) -> FilterType:
        return filter_class(
            id=record["id"],
            preset=record["preset"],
            critic=Critic.from_dict(record["critic"].values),
            dimensions=record["dimensions"],
            query_dimensions=record["query_dimensions"],
            prefilter=Prefilter.from_dict(record["cut"].values),
            known_classes=record["known_classes"],
            detector_labels=record["detector_labels"],
            categories=record["categories"],
            examples=_decode_boxes(record["examples"]),
            perceptual_hashes=record["looks"],
            scorer=_decode_scorer(record["scorer"]),
            calibration=_decode_calibration(record["calibration"]),
            budget=Budget.from_dict(record["budget"].values),
            drift_reference=_decode_reference(record["reference"]),
            leave_classes_out=_decode_leave_classes_out(record["withheld"]) if record["withheld"] else None,
            scenes=_decode_scenes(record["scenes"]) if record["scenes"] else None,
            object_selector=_decode_object_selector(record["finder"]) if record["finder"] else None,
        )

    return filter_file.deserialize_filter(data, source, upgrade_filter_record, decode_filter)


def _encode_scorer(scorer: Scorer) -> Record:
    if isinstance(scorer, DualMemory):
        return _encode_dual_memory(scorer)
    if isinstance(scorer, KnnEnsembleScorer):
        return _encode_knn_ensemble(scorer)
    raise TypeError(f"The filter file has no schema for a scorer of {type(scorer)}.")


def _decode_scorer(record: Record) -> Scorer:
    decoders: dict[str, Callable[[Record], Scorer]] = {
        "DualMemory": _decode_dual_memory,
        "Lookalikes": _decode_knn_ensemble,
    }
    return decoders[record.tag](record)


def _encode_images(images: Images) -> Record:
    return Record("Images", {"id": images.id, "path": images.path, "size": images.size})


def _decode_images(record: Record) -> Images:
    return Images(id=record["id"], path=record["path"], size=record["size"])


def _encode_boxes(boxes: Boxes) -> Record:
    values = {
        "images": _encode_images(boxes.images),
        "image": boxes.image_index,
        "xyxy": boxes.xyxy,
        "label": boxes.label,
        "confidence": boxes.confidence,
        "attrs": boxes.attrs,
    }
    return Record("Boxes", values)


def _decode_boxes(record: Record) -> Boxes:
    return Boxes(
        images=_decode_images(record["images"]),
        image_index=record["image"],
        xyxy=record["xyxy"],
        label=record["label"],
        confidence=record["confidence"],
        attrs=record["attrs"],
    )


def _encode_calibration(calibration: Calibration) -> Record:
    values = {
        "scores": calibration.scores,
        "image": calibration.scene_keys,
        "size": calibration.size,
        "labelled": calibration.labeled_scene_count,
        "unit": calibration.unit,
        "counts_cut": calibration.includes_prefilter_loss,
        "of_stream": calibration.is_label_free,
    }
    return Record("Calibration", values)


def _decode_calibration(record: Record) -> Calibration:
    return Calibration(
        scores=record["scores"],
        scene_keys=record["image"],
        size=record["size"],
        labeled_scene_count=record["labelled"],
        unit=record["unit"],
        includes_prefilter_loss=record["counts_cut"],
        is_label_free=record["of_stream"],
    )


def _encode_reference(reference: DriftReference) -> Record:
    values = {
        "grid": reference.grid,
        "mean": reference.mean,
        "variance": reference.variance,
        "image_variance": reference.image_variance,
        "images": reference.images,
        "pixels": reference.pixels,
    }
    return Record("Reference", values)


def _decode_reference(record: Record) -> DriftReference:
    return DriftReference(
        grid=record["grid"],
        mean=record["mean"],
        variance=record["variance"],
        image_variance=record["image_variance"],
        images=record["images"],
        pixels=record["pixels"],
    )


def _encode_leave_classes_out(estimate: LeaveClassesOutEstimate) -> Record:
    return Record("Withheld", {"places": estimate.quantiles})


def _decode_leave_classes_out(record: Record) -> LeaveClassesOutEstimate:
    return LeaveClassesOutEstimate(quantiles=record["places"])


def _encode_scenes(scenes: Scenes) -> Record:
    return Record("Scenes", {"key": scenes.key, "patterns": scenes.signatures})


def _decode_scenes(record: Record) -> Scenes:
    return Scenes(key=record["key"], signatures=record["patterns"])


def _encode_memory(memory: Memory) -> Record:
    return Record("Memory", {"vectors": memory.embeddings, "owner": memory.group_ids, "row": memory.row})


def _decode_memory(record: Record) -> Memory:
    return Memory(embeddings=record["vectors"], group_ids=record["owner"], row=record["row"])


def _encode_dual_memory(memory: DualMemory) -> Record:
    values = {
        "pos": _encode_memory(memory.pos),
        "neg": _encode_memory(memory.neg),
        "k": memory.k,
        "temperature": memory.temperature,
    }
    return Record("DualMemory", values)


def _decode_dual_memory(record: Record) -> DualMemory:
    return DualMemory(
        pos=_decode_memory(record["pos"]),
        neg=_decode_memory(record["neg"]),
        k=record["k"],
        temperature=record["temperature"],
    )


def _encode_head(head: ObjectnessHead) -> Record:
    values = {
        "grid": head.grid,
        "landmarks": head.landmarks,
        "weights": head.weights,
        "bias": head.bias,
        "suspicious": head.noisy_negative_threshold,
    }
    return Record("Head", values)


def _decode_head(record: Record) -> ObjectnessHead:
    return ObjectnessHead(
        grid=record["grid"],
        landmarks=record["landmarks"],
        weights=record["weights"],
        bias=record["bias"],
        noisy_negative_threshold=record["suspicious"],
    )


def _encode_fold_model(member: FoldModel) -> Record:
    values = {
        "head": _encode_head(member.head),
        "votes": member.example_logits,
        "trust": member.likelihood_ratio_weight,
        "offsets": member.offsets,
    }
    return Record("Member", values)


def _decode_fold_model(record: Record) -> FoldModel:
    return FoldModel(
        head=_decode_head(record["head"]),
        example_logits=record["votes"],
        likelihood_ratio_weight=record["trust"],
        offsets=record["offsets"],
    )


def _encode_knn_ensemble(ensemble: KnnEnsembleScorer) -> Record:
    values = {
        "memory": _encode_dual_memory(ensemble.memory),
        "members": tuple(map(_encode_fold_model, ensemble.members)),
        "images": ensemble.training_group_ids,
        "seed": ensemble.seed,
        "axes": ensemble.axes,
    }
    return Record("Lookalikes", values)


def _decode_knn_ensemble(record: Record) -> KnnEnsembleScorer:
    return KnnEnsembleScorer(
        memory=_decode_dual_memory(record["memory"]),
        members=tuple(map(_decode_fold_model, record["members"])),
        training_group_ids=record["images"],
        seed=record["seed"],
        axes=record["axes"],
    )


def _encode_regression(regression: KernelRidgeModel) -> Record:
    values = {
        "centres": regression.centers,
        "weights": regression.weights,
        "gamma": regression.gamma,
        "mean": regression.mean,
    }
    return Record("Regression", values)


def _decode_regression(record: Record) -> KernelRidgeModel:
    return KernelRidgeModel(
        centers=record["centres"], weights=record["weights"], gamma=record["gamma"], mean=record["mean"]
    )


def _encode_localization_model(model: LocalizationQualityModel) -> Record:
    return Record("Placement", {"grid": model.grid, "regression": _encode_regression(model.regression)})


def _decode_localization_model(record: Record) -> LocalizationQualityModel:
    return LocalizationQualityModel(grid=record["grid"], regression=_decode_regression(record["regression"]))


def _encode_object_selector(selector: ObjectSelector) -> Record:
    values = {
        "hopeless": selector.max_candidate_score,
        "placement": _encode_localization_model(selector.localization_model),
        "knots": selector.calibration_curve,
        "calibration": _encode_calibration(selector.calibration),
    }
    return Record("ObjectFinder", values)


def _decode_object_selector(record: Record) -> ObjectSelector:
    return ObjectSelector(
        max_candidate_score=record["hopeless"],
        localization_model=_decode_localization_model(record["placement"]),
        calibration_curve=record["knots"],
        calibration=_decode_calibration(record["calibration"]),
    )
