"""Records an open-world detector's predictions during its own evaluation, for `dualmem import`.

This file is standalone, and needs only Python 3.6, NumPy and torch. It writes one file for each image, atomically,
so any number of processes may record into one directory, and an image that is seen twice is recorded once.
"""

import os
import uuid
from typing import Any, Dict, List, Optional, Sequence

import numpy as np

FORMAT_VERSION = 1
SUFFIX = ".dualmem.npz"


def record_detr(
    directory: str, evaluator: Any, model: Any, postprocessors: Any, classes: Optional[Sequence[str]] = None
) -> Any:
    """Record the input of the `OWEvaluator` of PROB, OW-DETR or Hyp-OW, with objectness and query embeddings.

    `classes` names the label indices, the unknown one last. By default they are the evaluator's.
    """
    names, update, postprocess = _get_class_names(evaluator, classes), evaluator.update, postprocessors["bbox"]
    latest: Dict[str, Any] = {}

    def capture_queries(_module: Any, _inputs: Any, outputs: Any) -> None:
        latest["queries"] = outputs[0][-1]  # of the last decoder layer

    def capture_outputs(_module: Any, inputs: Any, results: Any) -> None:
        latest["outputs"], latest["sizes"], latest["results"] = inputs[0], inputs[1], results

    # Evaluation may run after every epoch on the same model, so remove the previous hooks.
    for hook in getattr(postprocess, "_dualmem_hooks", ()):
        hook.remove()
    postprocess._dualmem_hooks = (
        getattr(model, "module", model).transformer.register_forward_hook(capture_queries),
        postprocess.register_forward_hook(capture_outputs),
    )

    def record_and_update(predictions: Dict[int, Any]) -> Any:
        outputs = latest["outputs"]
        unknown_label = outputs["pred_logits"].shape[-1] - 1
        for image_id, result in predictions.items():
            row = next(n for n, other in enumerate(latest["results"]) if other is result)
            valid_mask = (
                _to_array(result["labels"]) <= unknown_label
            )  # Hyp-OW marks its last box with a label beyond the unknown
            columns = {name: _to_array(result[name])[valid_mask] for name in ("boxes", "scores", "labels")}
            height, width = _to_array(latest["sizes"][row])
            query = _match_queries(
                columns["boxes"] / [width, height, width, height], _to_array(outputs["pred_boxes"][row])
            )
            columns["query"] = _to_array(latest["queries"][row])[query].astype(np.float16)
            if "pred_obj" in outputs:  # PROB's is a distance
                columns["objectness"] = np.exp(-postprocess.temperature * _to_array(outputs["pred_obj"][row])[query])
            elif "pred_nc_logits" in outputs:
                columns["objectness"] = _to_array(outputs["pred_nc_logits"][row].sigmoid())[query, 0]
            _save_record(directory, _to_stem(image_id), (width, height), names, unknown_label, columns)
        return update(predictions)

    evaluator.update = record_and_update
    return evaluator


def record_detectron2(directory: str, evaluator: Any, classes: Optional[Sequence[str]] = None) -> Any:
    """Record the boxes that the `PascalVOCDetectionEvaluator` of ORE, RandBox or OrthogonalDet scores.

    These are the boxes after its thresholds and relabeling. `classes` is as in `record_detr`.
    """
    names, process = _get_class_names(evaluator, classes), evaluator.process

    def process_and_record(inputs: List[Dict[str, Any]], outputs: List[Any]) -> None:
        for image, output in zip(inputs, outputs):
            previous_counts = {label: len(lines) for label, lines in evaluator._predictions.items()}
            process([image], [output])
            rows = [
                [label, *line.split()[-5:]]
                for label, lines in evaluator._predictions.items()
                for line in lines[previous_counts.get(label, 0) :]
            ]
            table = np.array(rows, dtype=np.float64).reshape(-1, 6)
            columns = {"labels": table[:, 0], "scores": table[:, 1], "boxes": table[:, 2:] - [1, 1, 0, 0]}
            stem = os.path.splitext(os.path.basename(image["file_name"]))[0]
            _save_record(
                directory, stem, (image["width"], image["height"]), names, len(names) - 1 if names else 80, columns
            )

    evaluator.process = process_and_record
    return evaluator


def _get_class_names(evaluator: Any, classes: Optional[Sequence[str]]) -> List[str]:
    return list(classes if classes is not None else getattr(evaluator, "_class_names", ()))


def _to_array(tensor: Any) -> Any:
    return tensor.detach().cpu().double().numpy()


def _to_stem(image_id: int) -> str:
    """Return the file stem. The data loaders' image id is 2021, followed by the stem without its underscore."""
    digits = str(image_id)[4:]
    return digits if len(digits) in (6, 12) else digits[:4] + "_" + digits[4:]


def _match_queries(xyxy: Any, cxcywh: Any) -> Any:
    """Return the query index of each box. Post-processing discards it, but only rescales the boxes."""
    corners = np.hstack([cxcywh[:, :2] - cxcywh[:, 2:] / 2, cxcywh[:, :2] + cxcywh[:, 2:] / 2])
    return np.abs(xyxy[:, None] - corners).sum(axis=2).argmin(axis=1)


def _save_record(
    directory: str, stem: str, size: Any, names: List[str], unknown_label: int, columns: Dict[str, Any]
) -> None:
    os.makedirs(str(directory), exist_ok=True)
    temporary_path = os.path.join(str(directory), "." + uuid.uuid4().hex)
    with open(temporary_path, "wb") as file:
        np.savez(file, version=FORMAT_VERSION, size=size, classes="\n".join(names), unknown=unknown_label, **columns)
    os.replace(temporary_path, os.path.join(str(directory), stem + SUFFIX))
