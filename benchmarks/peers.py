"""Each step implemented with only FiftyOne, scikit-learn and pycocotools, as fast as their public APIs allow.

The filter is the paper's, with memories of the same size as ours. The queue is ranked by a logistic regression.
"""

import contextlib
import io

import fiftyone as fo
import fiftyone.utils.coco as fouc
import numpy as np
from fiftyone import ViewField as F
from generated import CLASSES, KNOWN_CLASSES
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
from scipy.special import logsumexp
from sklearn.cluster import AgglomerativeClustering
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GroupKFold, cross_val_score
from sklearn.neighbors import NearestNeighbors
from sklearn.preprocessing import normalize

BOX_PATH = "predictions.detections"


def run_steps(dataset, directory, output_directory):
    """Run the steps, and yield each step's name when it finishes."""
    coco = {"dataset_type": fo.types.COCODetectionDataset, "label_types": "detections", "include_id": True}
    dataset.add_dir(
        data_path=directory / "images",
        labels_path=directory / "annotations.json",
        label_field={"detections": "truth", "coco_id": "coco_id"},
        **coco,
    )
    categories = dict(enumerate([*CLASSES, "unknown"], 1))
    fouc.add_coco_labels(
        dataset, "predictions", str(directory / "predictions.json"), categories, coco_id_field="coco_id"
    )
    yield "import"

    unknown = dataset.filter_labels("predictions", F("label") == "unknown")
    unknown.evaluate_detections("predictions", "truth", eval_key="tag", classwise=False)
    yield "tag"

    image_count, split = len(dataset), len(dataset) * 3 // 4
    unknown.set_values(
        f"{BOX_PATH}.vector",
        [list(rows) for rows in np.load(directory / "vectors.npz")["vectors"].reshape(image_count, 100, -1)],
        dynamic=True,
    )
    yield "store vectors"

    def read_embeddings(view):
        return normalize(np.array(view.values(f"{BOX_PATH}.vector", unwind=True), np.float32))

    def read_examples(view):
        names = dict(zip(*view.values(["truth.detections.id", "truth.detections.label"], unwind=True), strict=True))
        matches = view.values(f"{BOX_PATH}.tag_id", unwind=True)
        return (
            read_embeddings(view),
            np.array([names.get(key, KNOWN_CLASSES[0]) not in KNOWN_CLASSES for key in matches]),
            np.equal(matches, ""),
        )

    def compute_scores(embeddings):
        novel, background = (
            logsumexp((1 - memory.kneighbors(embeddings)[0] ** 2 / 2) / 0.05, axis=1) for memory in memories
        )
        return background - novel

    embeddings, novel_mask, background_mask = read_examples(unknown[:split])
    threshold_mask = np.arange(len(embeddings)) < len(embeddings) // 4
    memories = [
        NearestNeighbors(n_neighbors=25).fit(embeddings[class_mask & ~threshold_mask][:max_count])
        for class_mask, max_count in ((novel_mask, 5000), (background_mask, 10_000))
    ]
    threshold = np.quantile(compute_scores(embeddings[novel_mask & threshold_mask][:5000]), 0.9)
    yield "fit"

    scores = compute_scores(read_embeddings(unknown)).reshape(image_count, -1)
    unknown.set_values(f"{BOX_PATH}.score", scores.tolist(), dynamic=True)
    unknown.set_values(f"{BOX_PATH}.suppressed", (scores > threshold).tolist(), dynamic=True)
    yield "apply"

    kept = dataset.filter_labels("predictions", F("suppressed") != True)  # noqa: E712
    with contextlib.redirect_stdout(io.StringIO()):
        truth = COCO(directory / "annotations.json")
        truth.dataset["info"] = {}
        for view in (dataset[split:], kept[split:]):
            ids, *columns = view.values(["coco_id", f"{BOX_PATH}.bounding_box", f"{BOX_PATH}.confidence"])
            rows = [
                [image_id, *np.multiply(box, [512, 384] * 2), confidence, 1]
                for image_id, *image_columns in zip(ids, *columns, strict=True)
                for box, confidence in zip(*image_columns, strict=True)
            ]
            evaluation = COCOeval(truth, truth.loadRes(np.array(rows)), "bbox")
            evaluation.params.imgIds, evaluation.params.useCats, evaluation.params.iouThrs = ids, 0, np.array([0.5])
            evaluation.params.areaRng = evaluation.params.areaRng[:1]
            for box in truth.anns.values():
                box.update(area=1, iscrowd=0)
            evaluation.evaluate()
            evaluation.accumulate()
    yield "evaluate and report"

    embeddings, novel_mask, background_mask = read_examples(unknown[:400])
    rows = np.flatnonzero(novel_mask | background_mask)
    cross_val_score(
        LogisticRegression(), embeddings[rows], novel_mask[rows], groups=rows // 100, cv=GroupKFold(), scoring="roc_auc"
    )
    yield "diagnose"

    kept.export(
        dataset_type=coco["dataset_type"], labels_path=str(output_directory / "kept.json"), label_field="predictions"
    )
    yield "export"

    embeddings, novel_mask, _ = read_examples(unknown[:200])
    candidates = unknown.filter_labels("predictions", F("suppressed") == False)  # noqa: E712
    ids, candidate_embeddings = np.array(candidates.values(f"{BOX_PATH}.id", unwind=True)), read_embeddings(candidates)
    top_rows = np.argsort(-LogisticRegression().fit(embeddings, novel_mask).decision_function(candidate_embeddings))[
        :200
    ]
    groups = AgglomerativeClustering(None, metric="cosine", linkage="average", distance_threshold=0.5).fit_predict(
        candidate_embeddings[top_rows]
    )
    for name, values in (("rank", range(1, len(top_rows) + 1)), ("group", groups.tolist())):
        dataset.set_label_values(
            f"{BOX_PATH}.{name}", dict(zip(ids[top_rows].tolist(), values, strict=True)), dynamic=True
        )
    len(dataset.filter_labels("predictions", F("rank") > 0).to_patches("predictions"))
    yield "queue"
