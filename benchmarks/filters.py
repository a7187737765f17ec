"""Compare the default filter with the paper's, fitted on the calibration images and evaluated on the other images.

Parts: `methods` (the main table), `labels` (calibration set size), `budget` (the recall guarantee through the full
fit) and `drift`. Embeddings are cached, so only the first run is slow.
"""

import time
from dataclasses import replace
from pathlib import Path

import labelled_stream
import numpy as np
from PIL import ImageFilter
from tabulate import tabulate

from fiftyone_dualmem.core.budget import Budget
from fiftyone_dualmem.core.errors import DualMemError
from fiftyone_dualmem.core.matching import tag_by_iou
from fiftyone_dualmem.evaluation.metrics.baselines import evaluate_methods
from fiftyone_dualmem.evaluation.reports.methods import MethodComparison, format_cells
from fiftyone_dualmem.filtering.api.context import RunContext
from fiftyone_dualmem.filtering.api.embedding import choose_critic, ensure_embeddings
from fiftyone_dualmem.filtering.api.fit import find_known_object_boxes
from fiftyone_dualmem.filtering.drift import DriftReference
from fiftyone_dualmem.filtering.presets import LABEL_FREE, PRESETS
from fiftyone_dualmem.io.image_statistics import compute_pixel_statistics
from fiftyone_dualmem.io.pixels import load_image
from fiftyone_dualmem.models.embedding import embed_boxes
from fiftyone_dualmem.models.encoders import CRITICS
from fiftyone_dualmem.models.execution import ExecutionOptions

EMPIRICAL_BUDGET = Budget(0.1, None)
MethodRecipe = tuple[str, str]  # (preset, the preset whose critic it uses)


class BenchmarkData:
    """The embedded boxes of the labeled images, split into calibration and test boxes."""

    def __init__(self, context: RunContext, args) -> None:
        self.context = context
        critics = {
            "default": CRITICS["dinov2"],
            "paper": choose_critic(context, None, args.paper_vectors, "paper")[1],
        }
        box_mask = context.predictions.passes_prefilter & context.complete[context.boxes.image_index]
        execution = ExecutionOptions(cache=True)
        embedded_masks = [ensure_embeddings(context, critic, box_mask, execution) for critic in critics.values()]
        self.rows = np.flatnonzero(np.all(embedded_masks, axis=0))
        self.features = {name: context.compute_features(critic, self.rows) for name, critic in critics.items()}
        self.tags = context.tags.tag[self.rows]
        self.group_ids = self.features["paper"].group_ids
        self.size_class = self.features["paper"].size
        calibration_mask = labelled_stream.get_calibration_mask(context, args)
        self.calibration_keys = context.scope.keys[calibration_mask & context.complete]
        self.test_mask = ~np.isin(self.group_ids, self.calibration_keys)
        self.novel_mask = self.tags[self.test_mask] == "pos"
        self.background_mask = self.tags[self.test_mask] == "neg"

    def fit(self, preset, image_keys=None, tags=None, critic=None):
        """Return the scores of the test boxes, and the calibration."""
        image_keys = self.calibration_keys if image_keys is None else image_keys
        tags = self.tags if tags is None else tags
        features = self.features[critic or preset]
        fit_mask = np.isin(self.group_ids, image_keys)
        scorer, calibration = PRESETS[preset].fit(features[fit_mask], tags[fit_mask], image_keys, EMPIRICAL_BUDGET, 0)
        return scorer.score(features[self.test_mask]), calibration

    def compute_removed_fraction(self, scores):
        threshold = np.quantile(scores[self.novel_mask], 0.9, method="inverted_cdf")
        return np.mean(scores[self.background_mask] > threshold)

    def iterate_class_holdouts(self, draw_count=3):
        """Yield, for random halves of the novel classes, the tags without their labels and their test box mask."""
        truth = self.context.truth
        labels = self.context.get_matched_values(truth.boxes.label)[self.rows][self.test_mask]
        for seed in range(draw_count):
            classes = np.random.default_rng(seed).permutation(sorted(set(truth.boxes.label[truth.novel])))
            for held_out_classes in (classes[::2], classes[1::2]):
                partial_truth = replace(truth, boxes=truth.boxes[~np.isin(truth.boxes.label, held_out_classes)])
                tags = tag_by_iou(self.context.boxes, partial_truth).tag[self.rows]
                yield tags, self.novel_mask & np.isin(labels, held_out_classes)


def benchmark_methods(data: BenchmarkData, _args):
    known_mask = find_known_object_boxes(data.context, data.context.truth.boxes[:0])
    label_free_tags = np.where(known_mask, "known", "")[data.rows]
    recipes: dict[str, MethodRecipe] = {
        "paper": ("paper", "paper"),
        "default": ("default", "default"),
        "default, on the paper's critic": ("default", "paper"),
        "paper, on the default critic": ("paper", "default"),
    }
    fits = {name: data.fit(preset, critic=critic) for name, (preset, critic) in recipes.items()}
    fits[LABEL_FREE] = data.fit(LABEL_FREE, tags=label_free_tags, critic="default")
    method_scores = {name: scores for name, (scores, _) in fits.items()}
    method_scores["a confidence threshold"] = -data.context.boxes.confidence[data.rows][data.test_mask]
    novel_mask = data.novel_mask
    background_mask = data.background_mask
    box_mask = novel_mask | background_mask
    size_class = data.size_class[data.test_mask]
    results = evaluate_methods(
        {name: scores[box_mask] for name, scores in method_scores.items()},
        "paper",
        novel_mask[box_mask],
        size_class[box_mask],
        data.group_ids[data.test_mask][box_mask],
        0.1,
    )
    print(
        f"{len(data.calibration_keys)} calibration images; "
        f"{novel_mask.sum()} novel and {background_mask.sum()} background test boxes."
    )
    print("\nAt the threshold that loses 10% of the novel boxes:")
    table = [(name, *format_cells(result, name == "paper")) for name, result in results.items()]
    print(tabulate(table, MethodComparison.headers))

    print("\nWith half of the novel classes unlabeled, and the threshold at 10% for the others (6 halves):")
    table = []
    for name, (preset, critic) in list(recipes.items())[:3]:
        rates = []
        for tags, held_out_mask in data.iterate_class_holdouts():
            scores = data.fit(preset, tags=tags, critic=critic)[0]
            threshold = np.quantile(scores[novel_mask & ~held_out_mask], 0.9)
            rates.append((np.mean(scores[held_out_mask] > threshold), np.mean(scores[background_mask] > threshold)))
        lost, removed = np.array(rates).T
        table.append((name, f"{lost.mean():.1%} ({lost.min():.1%} to {lost.max():.1%})", f"{removed.mean():.1%}"))
    print(tabulate(table, ("Method", "Their boxes lost", "Background removed")))

    print("\nAt the calibrated thresholds, with alpha 0.1:")
    table = []
    for name, (scores, calibration) in fits.items():
        preset = recipes[name][0] if name in recipes else name
        is_suppressed = scores > calibration.compute_thresholds(PRESETS[preset].make_budget(0.1, 0.9))[size_class]
        lost_by_size = [is_suppressed[novel_mask & (size_class == index)].mean() for index in range(3)]
        table.append((name, is_suppressed[background_mask].mean(), is_suppressed[novel_mask].mean(), *lost_by_size))
    print(tabulate(table, ("Method", "Background removed", "Novel lost", "small", "medium", "large"), floatfmt=".1%"))


def benchmark_label_counts(data: BenchmarkData, _args):
    table = []
    for image_count in (25, 50, 100, 200, 400, len(data.calibration_keys)):
        subsets = [
            np.random.default_rng(seed).permutation(data.calibration_keys)[:image_count]
            for seed in range(3 if image_count < len(data.calibration_keys) else 1)
        ]
        removed = [
            np.mean([data.compute_removed_fraction(data.fit(preset, subset)[0]) for subset in subsets])
            for preset in ("default", "paper")
        ]
        table.append((image_count, *removed))
    print("Background removed at a loss of 10%, as the mean of three random subsets of the labeled images:")
    print(tabulate(table, ("Labeled images", "default", "paper"), floatfmt=(".0f", ".1%", ".1%")))


def benchmark_budget(data: BenchmarkData, args):
    """Treat the sample as the population: draw each calibration set from it, and evaluate on all its other images."""
    features = data.features["default"]
    all_keys = np.unique(data.group_ids)
    table = []
    for image_count in (50, 100, 200, 400):
        losses = []
        start = time.monotonic()
        for seed in range(args.draws):
            image_keys = np.random.default_rng([image_count, seed]).permutation(all_keys)[:image_count]
            fit_mask = np.isin(data.group_ids, image_keys)
            try:
                scorer, calibration = PRESETS["default"].fit(
                    features[fit_mask], data.tags[fit_mask], image_keys, Budget(), seed
                )
                thresholds = calibration.compute_thresholds(Budget())
            except DualMemError:
                continue
            test_features = features[~fit_mask & (data.tags == "pos")]
            losses.append(np.mean(scorer.score(test_features) > thresholds[test_features.size]))
        violation_count = int(np.sum(np.array(losses) > 0.1))
        seconds = time.monotonic() - start
        table.append((image_count, len(losses), args.draws - len(losses), violation_count, np.mean(losses), seconds))
    print(tabulate(table, ("Images", "Filters", "Too few labels", "Over 10%", "Mean loss", "Seconds"), floatfmt=".3f"))


def load_blurred_image(path):
    return load_image(path).filter(ImageFilter.GaussianBlur(2))


def benchmark_drift(data: BenchmarkData, args):
    context = data.context
    features = data.features["default"]
    rng = np.random.default_rng(0)
    reference = DriftReference.from_features(
        features[~data.test_mask], context.compute_pixel_statistics(data.rows[~data.test_mask])
    )
    paths = dict(zip(context.scope.keys, context.scope.images.path, strict=True))
    critic = CRITICS["dinov2"]

    rows = data.rows[np.isin(data.group_ids, np.unique(data.group_ids[data.test_mask])[:100])]
    chunks = embed_boxes(critic, context.boxes[rows], open_image=load_blurred_image)
    embedded_indices, embeddings = map(np.concatenate, zip(*chunks, strict=True))
    blurred_features = context.predictions.context.compute_features(
        rows[embedded_indices], embeddings, critic.appearance_feature_count, context.scope.keys
    )
    sources = {
        "the same source": (features[data.test_mask], load_image),
        "blurred by 2 px": (blurred_features, load_blurred_image),
    }
    if args.other_predictions:
        other_context = labelled_stream.load_context(args, args.other_predictions)
        other = other_context.compute_features(critic, np.flatnonzero(other_context.embeddings.has_embeddings(critic)))
        sources["another detector"] = other[~np.isin(other.group_ids, data.calibration_keys)], load_image
    table = []
    for name, (source, open_image) in sources.items():
        image_keys = np.unique(source.group_ids)
        statistics = np.array([compute_pixel_statistics(open_image(paths[key])) for key in image_keys])
        warning_counts = []
        for batch_size in (1, 10, 30, 100):
            batches = [rng.permutation(len(image_keys))[:batch_size] for _ in range(100)]
            drifts = [
                reference.measure_drift(source[np.isin(source.group_ids, image_keys[batch])], statistics[batch])
                for batch in batches
            ]
            warning_counts.append(sum(drift.found for drift in drifts))
        table.append((name, *warning_counts))
    print("Warnings in 100 random batches of test images:")
    print(tabulate(table, ("Boxes from", "1 image", "10", "30", "100")))


PARTS = {
    "methods": benchmark_methods,
    "labels": benchmark_label_counts,
    "budget": benchmark_budget,
    "drift": benchmark_drift,
}


def main():
    parser = labelled_stream.make_parser(__doc__)
    parser.add_argument("--paper-vectors", type=Path, help="precomputed embeddings of the paper's critic")
    parser.add_argument("--other-predictions", type=Path, help="another detector's predictions, for the drift check")
    parser.add_argument("--draws", type=int, default=50, help="the number of calibration sets of each size")
    parser.add_argument("parts", nargs="*", default=["methods"])
    args = parser.parse_args()
    data = BenchmarkData(labelled_stream.load_context(args), args)
    for part in args.parts:
        PARTS[part](data, args)
        print(flush=True)


if __name__ == "__main__":
    main()
