"""From discovery to a training set with a scripted reviewer: class completion, bulk accept, box quality and the check.

The datasets are those of discovery.py. The reviewer takes queues of 50, tries a bulk accept after each, and completes
the classes once a queue's precision is under a third. --out keeps each dataset's export.
"""

import argparse
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import fiftyone as fo
import numpy as np
from scripted import Reviewer, load_coco, load_directory

import fiftyone_dualmem as dm
from fiftyone_dualmem.core.arrays import indices_to_mask
from fiftyone_dualmem.core.boxes import Boxes
from fiftyone_dualmem.core.geometry import compute_iou
from fiftyone_dualmem.core.verdicts import get_verdict_mask
from fiftyone_dualmem.filtering.api.context import RunContext, read_run_context
from fiftyone_dualmem.review.api.state import get_finished_mask
from fiftyone_dualmem.storage.runs import find_run
from fiftyone_dualmem.training_data.acceptance_sampling import AcceptancePlan
from fiftyone_dualmem.training_data.api.bulk import read_lot
from fiftyone_dualmem.training_data.api.check import sample_check
from fiftyone_dualmem.training_data.api.labels import read_promoted_labels, select_class_labels
from fiftyone_dualmem.training_data.estimators import estimate_missing_rate

FIELD = "found"
DRAWS = 200


def read_context(dataset) -> RunContext:
    return read_run_context(dataset, find_run(dataset, "dualmem"), proposals=True)


def read_new_labels(dataset, classes) -> Boxes:
    labels = select_class_labels(read_promoted_labels(read_context(dataset), "next_task")[0], classes)
    return labels[labels.attrs["origin"] != "ground_truth"]


def simulate_bulk(reviewer: Reviewer, lot: Boxes, plan):
    """Simulate other acceptance samples of the same lot."""
    match = reviewer.match_objects(lot.image_index, lot.xyxy / lot.scale)
    is_wrong = (match < 0) | (reviewer.hidden.label[match] != lot.label)
    rng = np.random.default_rng(0)
    error_counts = np.array([rng.permutation(is_wrong)[: plan["size"]].sum() for _ in range(DRAWS)])
    passes = error_counts <= plan["allowed"]
    exceeds_budget = passes & (is_wrong.sum() - error_counts > AcceptancePlan.error * (len(lot) - plan["size"]))
    print(
        f"  a lot of {len(lot)}, {is_wrong.mean():.1%} wrong: of {DRAWS} samples of {plan['size']}, "
        f"{passes.sum()} pass, and {exceeds_budget.sum()} exceed the budget"
    )


def review_dataset(dataset, reviewer: Reviewer):
    """Review the dataset, and print the fraction of objects labeled by number of decisions."""
    matches = []
    progress = []

    def record_progress():
        reviewed = read_context(dataset).predictions.reviewed
        accepted = reviewed[get_verdict_mask(reviewed.attrs["verdict"], "is_novel")]
        is_missing = reviewer.find_missing(replace(accepted, label=accepted.attrs["class"]), set(reviewer.hidden.label))
        progress.append((len(matches), 1 - is_missing.mean()))

    while len(matches) < reviewer.decision_budget and (not matches or np.mean(np.array(matches[-50:]) >= 0) > 1 / 3):
        matches += list(reviewer.review_queue(dm.build_queue(dataset, FIELD, size=50), FIELD))
        record_progress()
        if len(matches) == 50:
            with suppress(dm.DualMemError):
                dm.build_bulk_sample(dataset, FIELD, sure=0.6)  # a low-precision lot, which the sample must reject
                simulate_bulk(reviewer, *read_lot(read_context(dataset)))
        try:
            sample = dm.build_bulk_sample(dataset, FIELD)
        except dm.DualMemError:
            continue
        simulate_bulk(reviewer, *read_lot(read_context(dataset)))
        matches += list(reviewer.review_queue(sample, FIELD))
        print(" ", dm.accept_in_bulk(dataset, FIELD, reviewer="script").summary)
        record_progress()
    before = len(matches)
    while len(queue := dm.complete_classes(dataset, FIELD, size=100, reviewer="script")):
        matches += list(reviewer.review_queue(queue, FIELD))
    record_progress()
    decision_counts, recalls = np.array(progress).T
    early_recall = np.interp(len(reviewer.hidden), decision_counts, recalls)
    print(f"  {early_recall:.1%} labeled at one decision per object;", end=" ")
    print(f"{recalls[-1]:.1%} after {before} + {len(matches) - before}")


def simulate_checks(dataset, reviewer: Reviewer, classes):
    """Simulate the product's sampling and estimators, with the missing labels taken from ground truth."""
    context = read_context(dataset)
    finished_mask = get_finished_mask(context)
    labels = read_new_labels(dataset, classes)
    labels = labels[finished_mask[labels.image_index]]
    missing_mask = reviewer.find_missing(labels, classes) & finished_mask[reviewer.hidden.image_index]
    missing_objects = select_class_labels(reviewer.hidden[missing_mask], classes)
    missing_counts = np.zeros((len(finished_mask), len(classes)), dtype=int)
    np.add.at(missing_counts, (missing_objects.image_index, missing_objects.attrs["class_index"]), 1)
    results = []
    for seed in range(DRAWS):
        check, _, sampled_images = sample_check(
            context, labels, finished_mask, classes, 60, 20, np.random.default_rng(seed)
        )
        label_counts = np.bincount(labels.attrs["class_index"], minlength=len(classes)) + missing_counts[
            sampled_images
        ].sum(axis=0)
        remaining_counts = missing_counts[~indices_to_mask(len(finished_mask), sampled_images)].sum(axis=0)
        class_estimates, overall = estimate_missing_rate(
            label_counts,
            0 * label_counts,
            missing_counts[sampled_images],
            np.array([probability for _, probability in check.inclusion_probabilities]),
        )
        truth = remaining_counts.sum() / (remaining_counts + label_counts).sum()
        pairs = zip(class_estimates, remaining_counts / (remaining_counts + label_counts).clip(1), strict=True)
        covered = [estimate.low <= true_rate <= estimate.high for estimate, true_rate in pairs if estimate is not None]
        results.append(
            (truth, overall, overall.low <= truth <= overall.high, abs(overall - truth) <= 0.1, np.mean(covered))
        )
    truth, estimate, covers, within_tolerance, by_class = np.mean(results, axis=0)
    print(
        f"  {finished_mask.sum()} finished images miss {truth:.1%}, estimated as {estimate:.1%}; of {DRAWS} checks "
        f"{covers:.0%} cover that, {within_tolerance:.0%} are within 10 points, "
        f"and {by_class:.0%} of the classes' intervals cover"
    )


def report_box_quality(dataset, reviewer: Reviewer, classes, stage):
    labels = read_new_labels(dataset, classes)
    match = reviewer.match_objects(labels.image_index, labels.xyxy / labels.scale)
    ious = compute_iou(labels.xyxy, reviewer.hidden.xyxy[match]) * (match >= 0)
    print(f"  {stage}: {(ious >= 0.75).mean():.1%} of {len(labels)} boxes reach IoU 0.75,", end=" ")
    print(f"{(match >= 0).mean():.1%} IoU 0.5")


def benchmark_dataset(name, dataset, known, args):
    print(name, flush=True)
    reviewer = Reviewer(dataset, known)
    dm.discover(dataset, FIELD, "known", "ground_truth", cache=True)
    review_dataset(dataset, reviewer)
    classes = list(dm.promote(dataset, FIELD).new_classes)
    simulate_checks(dataset, reviewer, classes)
    report_box_quality(dataset, reviewer, classes, "as accepted")
    if args.tighten:
        dm.tighten_boxes(dataset, FIELD)
        dm.promote(dataset, FIELD)
        report_box_quality(dataset, reviewer, classes, "tightened")

    check = dm.build_check(dataset)
    reviewer.review_queue(check.boxes, FIELD)
    is_shown = reviewer.scope.contains_ids(check.images.values("id"))[reviewer.hidden.image_index]
    reviewer.draw_boxes(reviewer.find_missing(read_new_labels(dataset, classes), classes) & is_shown, FIELD)
    dm.confirm_check(dataset, reviewer="script")
    print(" ", dm.promote(dataset, FIELD).quality.summary, flush=True)
    if args.out:
        print(dm.export_training_set(dataset, "next_task", args.out / name, format="yolo", unfinished=True))
    dataset.delete()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sets", type=Path, nargs="*")
    parser.add_argument("--coco", type=Path)
    parser.add_argument("--coco-images", type=int, help="how many of its test images")
    parser.add_argument("--tighten", action="store_true")
    parser.add_argument("--out", type=Path)
    args = parser.parse_args()
    fo.config.show_progress_bars = False
    for directory in args.sets:
        benchmark_dataset(directory.name, *load_directory(directory), args)
    if args.coco:
        benchmark_dataset("coco", *load_coco(args.coco, "test.txt", args.coco_images), args)
