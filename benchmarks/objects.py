"""Evaluate one box per object on the test images: lost objects, false positives and probability calibration.

--paper-embeddings adds the paper's filter. --draws simulates the budget on random calibration sets.
"""

from pathlib import Path

import fiftyone as fo
import labelled_stream
import numpy as np
from torch import tensor
from torchvision.ops import batched_nms

import fiftyone_dualmem as dm
from fiftyone_dualmem.core.arrays import indices_to_mask
from fiftyone_dualmem.core.boxes import Boxes
from fiftyone_dualmem.evaluation.metrics.objects import is_first_match, measure_objects
from fiftyone_dualmem.filtering.api.context import RunContext

PRED_FIELD = "predictions"


def fit_and_apply(dataset, calibration_ids, **options) -> Boxes:
    dm.fit_filter(dataset.select(list(map(str, calibration_ids))), PRED_FIELD, **options)
    return dm.apply_filter(dataset, PRED_FIELD, embeddings=options.get("embeddings")).marks


def print_metrics(label, context: RunContext, test_mask, selected_mask, scores):
    test_mask = test_mask & (context.boxes.count_per_image() > 0)
    rows = test_mask[context.boxes.image_index] & context.predictions.unknown
    match = np.where(context.tags.tag == "pos", context.tags.match, -1)[rows]
    metrics = measure_objects(match, selected_mask[rows], scores[rows], test_mask.sum())
    on_known = (context.tags.tag[rows & selected_mask] == "known").mean()
    details = f"{metrics.needless:.2f} false positives, AP {metrics.ap:.3f}, {on_known:.1%} on known objects"
    print(f"{label}: lost {metrics.lost:.1%} of {metrics.objects}, {details}")
    return rows, match


def compare_filters(context: RunContext, is_calibration, args):
    ids = context.scope.images.id[is_calibration]
    filter_results = fit_and_apply(context.dataset, ids)
    probabilities = filter_results.attrs["object"]
    print_metrics(
        "kept.json", context, ~is_calibration, ~filter_results.get_flag("suppressed"), filter_results.confidence
    )
    rows, match = print_metrics("objects.json", context, ~is_calibration, probabilities > 0, probabilities)
    is_true = is_first_match(match, probabilities[rows] > 0, probabilities[rows])
    bin_index = np.where(probabilities[rows] > 0, np.minimum(probabilities[rows] * 5, 4).astype(int), -1)
    for index in np.unique(bin_index[bin_index >= 0]):
        bin_mask = bin_index == index
        print(
            f"  {bin_mask.sum()} boxes at a probability of {probabilities[rows][bin_mask].mean():.1%}: "
            f"{is_true[bin_mask].mean():.1%} true"
        )
    if args.paper_embeddings:
        filter_results = fit_and_apply(context.dataset.clone(), ids, preset="paper", embeddings=args.paper_embeddings)
        kept_mask = context.predictions.unknown & ~filter_results.get_flag("suppressed")
        score = -np.nan_to_num(filter_results.attrs["score"])
        print_metrics("paper", context, ~is_calibration, kept_mask, score)
        best = batched_nms(
            tensor(filter_results.xyxy[kept_mask]),
            tensor(score[kept_mask]),
            tensor(filter_results.image_index[kept_mask]),
            0.5,
        ).numpy()
        print_metrics(
            "paper, with NMS",
            context,
            ~is_calibration,
            indices_to_mask(len(kept_mask), np.flatnonzero(kept_mask)[best]),
            score,
        )


def compute_object_loss(context: RunContext, filter_results: Boxes, box_mask):
    box_mask = box_mask & (context.tags.tag == "pos")
    match = context.tags.match
    return 1 - len(set(match[box_mask & (filter_results.attrs["object"] > 0)])) / len(set(match[box_mask]))


def benchmark_unlabeled_classes(context: RunContext, is_calibration):
    labels = context.truth.boxes.label
    classes = np.random.default_rng(0).permutation(sorted(set(labels[context.truth.novel]))).tolist()
    for unlabeled_classes in (classes[::2], classes[1::2]):
        dataset = context.dataset.clone()
        dataset.filter_labels(
            "ground_truth", ~fo.ViewField("label").is_in(unlabeled_classes), only_matches=False
        ).save()
        filter_results = fit_and_apply(dataset, context.scope.images.id[is_calibration])
        unlabeled_mask = (
            np.isin(context.get_matched_values(labels), unlabeled_classes) & ~is_calibration[context.boxes.image_index]
        )
        loss = compute_object_loss(context, filter_results, unlabeled_mask)
        print(f"half of the classes unlabeled: those lose {loss:.1%}", flush=True)
        dataset.delete()


def benchmark_budget(context: RunContext, draws, size=200):
    rng = np.random.default_rng(0)
    losses = []
    for _ in range(draws):
        calibration_mask = indices_to_mask(len(context.scope.images), rng.permutation(len(context.scope.images))[:size])
        filter_results = fit_and_apply(context.dataset, context.scope.images.id[calibration_mask])
        losses.append(compute_object_loss(context, filter_results, ~calibration_mask[context.boxes.image_index]))
    violation_count = np.sum(np.array(losses) > 0.1)
    print(f"{draws} sets of {size} images: {violation_count} exceeded the budget; mean loss {np.mean(losses):.1%}")


if __name__ == "__main__":
    parser = labelled_stream.make_parser(__doc__)
    parser.add_argument("--paper-embeddings", type=Path)
    parser.add_argument("--draws", type=int, default=0)
    arguments = parser.parse_args()
    run_context = labelled_stream.load_context(arguments)
    is_listed = labelled_stream.get_calibration_mask(run_context, arguments)
    compare_filters(run_context, is_listed, arguments)
    benchmark_unlabeled_classes(run_context, is_listed)
    if arguments.draws:
        benchmark_budget(run_context, arguments.draws)
