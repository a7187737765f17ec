"""The labeling queue with a scripted reviewer, which uses the labels of the images outside the calibration list.

Parts: `queue` (objects found, actions, re-ranking), `withheld` (half of the novel classes unlabeled), `audit` (a
simulation without ground truth), and `scale` (100,000 kept boxes).
"""

import time
from collections import Counter

import fiftyone as fo
import labelled_stream
import numpy as np
from bson import ObjectId

import fiftyone_dualmem as dm
from fiftyone_dualmem.core.budget import Budget
from fiftyone_dualmem.core.classes import normalize_class_name
from fiftyone_dualmem.filtering.api.context import RunContext
from fiftyone_dualmem.filtering.api.scores import read_current_scores
from fiftyone_dualmem.filtering.threshold import Calibration

PRED_FIELD = "predictions"


class Experiment:
    def __init__(self, context: RunContext, args) -> None:
        self.context = context
        self.known_classes = args.known_classes
        test_mask = ~labelled_stream.get_calibration_mask(context, args)
        self.test_ids = list(map(str, context.scope.images.id[test_mask]))
        self.novel_mask = context.tags.tag == "pos"
        rows = np.flatnonzero(self.novel_mask & test_mask[context.boxes.image_index])
        label_ids = list(map(str, context.boxes.attrs["id"][rows]))
        labels = context.get_matched_values(context.truth.boxes.label)[rows]
        self.object_by_id = dict(zip(label_ids, context.tags.match[rows], strict=True))
        self.class_by_id = dict(zip(label_ids, labels, strict=True))
        self.novel_classes = sorted(set(context.truth.boxes.label[context.truth.novel]))

    def make_fitted_dataset(self, unlabeled_classes=()):
        dataset = self.context.dataset.clone()
        dataset.select(self.test_ids).clear_sample_field("ground_truth")
        is_labeled = ~fo.ViewField("label").is_in(list(unlabeled_classes))
        dataset.filter_labels("ground_truth", is_labeled, only_matches=False).save()
        dm.tag_unknowns(dataset, PRED_FIELD, known_classes=self.known_classes)
        dm.fit_filter(dataset, PRED_FIELD)
        return dataset

    def get_objects(self, label_ids):
        return {self.object_by_id[label_id] for label_id in label_ids if label_id in self.object_by_id}

    def get_classes(self, label_ids):
        return [self.class_by_id[label_id] for label_id in label_ids if label_id in self.class_by_id]

    def print_coverage(self, label_ids):
        object_count = len(set(self.object_by_id.values()))
        class_count = len(set(self.class_by_id.values()))
        print(f"The first 400 cover {len(self.get_objects(label_ids))} of {object_count} objects.")
        print(f"The first 200 cover {len(set(self.get_classes(label_ids[:200])))} of {class_count} classes.")


def build_queue_ids(dataset, size, suggest_names=False):
    return dm.build_queue(dataset, PRED_FIELD, size=size, suggest_names=suggest_names, cache=True).values("id")


def benchmark_queue(experiment: Experiment):
    dataset = experiment.make_fitted_dataset()
    queue_ids = build_queue_ids(dataset, 400, suggest_names=True)
    experiment.print_coverage(queue_ids)
    class_by_id = experiment.class_by_id
    action_count = 0
    labeled_objects = set()
    suggestions = []
    for group in dm.Review(dataset, PRED_FIELD).groups():
        majority_class, majority_count = (Counter(experiment.get_classes(group.ids)).most_common(1) or [(None, 0)])[0]
        action_count += len(group.ids) - majority_count + bool(majority_count)
        if majority_count:
            majority_ids = [label_id for label_id in group.ids if class_by_id.get(label_id) == majority_class]
            labeled_objects |= experiment.get_objects(majority_ids)
            suggestions.append((group.name, majority_class))
        if len(labeled_objects) >= 200:
            break
    mismatches = [
        (suggested, actual)
        for suggested, actual in suggestions
        if normalize_class_name(suggested or "") != normalize_class_name(actual)
    ]
    print(f"{len(labeled_objects)} objects took {action_count} actions.")
    print(f"{len(suggestions) - len(mismatches)} of {len(suggestions)} suggested names are exact. Others:", mismatches)

    verdicts = {
        label_id: ("novel", class_by_id[label_id]) if label_id in class_by_id else ("background", None)
        for label_id in queue_ids[:200]
    }
    dm.Review(dataset, PRED_FIELD).record(verdicts)
    reviewed_objects = experiment.get_objects(queue_ids[:200])
    before = len(experiment.get_objects(queue_ids[200:]) - reviewed_objects)
    after = len(experiment.get_objects(build_queue_ids(dataset, 200)) - reviewed_objects)
    print(f"After 200 decisions, the next 200 cover {after} new objects; ranks 201 to 400 covered {before}.")


def benchmark_unlabeled_classes(experiment: Experiment):
    unlabeled_classes = np.random.default_rng(0).permutation(experiment.novel_classes)[::2].tolist()
    queue_ids = build_queue_ids(experiment.make_fitted_dataset(unlabeled_classes), 400)
    experiment.print_coverage(queue_ids)
    unlabeled_ids = {label_id for label_id, name in experiment.class_by_id.items() if name in unlabeled_classes}
    queued_count = len(experiment.get_objects(set(queue_ids) & unlabeled_ids))
    print(f"Of the unlabeled classes: {queued_count} of {len(experiment.get_objects(unlabeled_ids))} objects.")


def benchmark_audit(experiment: Experiment):
    """Compute `calibrate_from_audit`'s thresholds on 1,000 random samples, and evaluate each on the full stream."""
    dataset = experiment.context.dataset.clone()
    dataset.clear_sample_field("ground_truth")
    dm.fit_filter(dataset, PRED_FIELD, preset="label-free")
    dm.apply_filter(dataset, PRED_FIELD)
    context = labelled_stream.read_context(dataset)
    scores = read_current_scores(context)
    size_class = context.boxes.size_class
    background_mask = experiment.context.tags.tag == "neg"
    rng = np.random.default_rng(0)
    for sample_size in (200, 500):
        rates = []
        for _ in range(1000):
            audited_rows = rng.choice(np.flatnonzero(context.predictions.passes_prefilter), sample_size, replace=False)
            rows = audited_rows[experiment.novel_mask[audited_rows]]
            try:
                calibration = Calibration(scores[rows], context.boxes.image_index[rows], size_class[rows], sample_size)
                is_suppressed = scores > calibration.compute_thresholds(Budget())[size_class]
            except dm.DualMemError:
                continue
            rates.append((is_suppressed[experiment.novel_mask].mean(), is_suppressed[background_mask].mean()))
        lost, removed = np.array(rates).T
        print(
            f"{sample_size} decisions: {len(lost)} filters, {np.sum(lost > 0.1)} over 10%; "
            f"{lost.mean():.1%} lost, {removed.mean():.1%} removed."
        )


def benchmark_scale(experiment: Experiment):
    """Time the queue on copies of the test images, with their boxes, embeddings and filter results."""
    dataset = experiment.make_fitted_dataset()
    kept_count = dm.apply_filter(dataset.select(experiment.test_ids), PRED_FIELD).kept
    collection = dataset._sample_collection
    documents = list(collection.find({"_id": {"$in": list(map(ObjectId, experiment.test_ids))}}))
    for _ in range(100_000 // kept_count):
        for document in documents:
            for part in (document, *document[PRED_FIELD]["detections"]):
                part["_id"] = ObjectId()
        collection.insert_many(documents)
    start = time.perf_counter()
    ids = build_queue_ids(dataset, 400)
    print(f"A queue over {kept_count * (100_000 // kept_count + 1):,} kept boxes: {time.perf_counter() - start:.1f} s")
    start = time.perf_counter()
    review = dm.Review(dataset, PRED_FIELD)
    review.judge(ids[:1], "background")
    review.groups()
    print(f"One decision, and rereading the groups: {time.perf_counter() - start:.2f} s")


PARTS = {
    "queue": benchmark_queue,
    "withheld": benchmark_unlabeled_classes,
    "audit": benchmark_audit,
    "scale": benchmark_scale,
}


def main():
    parser = labelled_stream.make_parser(__doc__)
    parser.add_argument("parts", nargs="*", default=["queue", "withheld", "audit"])
    args = parser.parse_args()
    experiment = Experiment(labelled_stream.load_context(args), args)
    for part in args.parts:
        print(f"\n{part}", flush=True)
        PARTS[part](experiment)


if __name__ == "__main__":
    main()
