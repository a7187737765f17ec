"""Discovery with a scripted reviewer, and two baselines on the same proposals. Plots objects found against decisions.

Each set is a directory with images/, labels.json and known.json, which the product gets, and hidden.json with every
label, which only the reviewer reads. --coco takes a directory with instances.json, predictions.json and test.txt.
The reviewer takes queues of 50, and stops after two decisions for each hidden object.
"""

import argparse
import time
from collections import Counter
from pathlib import Path

import fiftyone as fo
import fiftyone.brain as fob
import numpy as np
import plotly.graph_objects as go
from plotly.subplots import make_subplots
from scripted import Reviewer, load_coco, load_directory

import fiftyone_dualmem as dm
from fiftyone_dualmem.core.geometry import compute_iou, find_best_overlap
from fiftyone_dualmem.core.matching import MATCH_IOU
from fiftyone_dualmem.discovery.api.pool import read_pool
from fiftyone_dualmem.discovery.api.proposals import iterate_proposals
from fiftyone_dualmem.discovery.owl_proposer import embed_phrases
from fiftyone_dualmem.discovery.proposals import PROPOSAL_FEATURE_NAMES
from fiftyone_dualmem.filtering.api.context import read_run_context
from fiftyone_dualmem.models.execution import ExecutionOptions
from fiftyone_dualmem.storage.boxes import read_boxes
from fiftyone_dualmem.storage.runs import open_run

QUEUE_SIZE = 50
LOOSE_IOU = 0.25
TIGHT_IOU = 0.75


def count_distinct_objects(matches):
    """Return the number of distinct objects after each decision."""
    is_new = np.zeros(len(matches), dtype=int)
    is_new[np.unique(matches, return_index=True)[1]] = 1
    return np.cumsum(is_new * (np.array(matches) >= 0))


def run_review(dataset, reviewer, field, decision_count, names=None):
    """Return each decision's object and probability, the accuracy of the suggested classes, and each queue's time."""
    key = f"run_{field}"
    dm.discover(dataset, field, "known", "ground_truth", names=names, key=key, cache=True)
    matches, probabilities, suggestion_results, durations = [], [], [], []
    while len(matches) < decision_count:
        start = time.process_time()
        queue = dm.build_queue(dataset, field, size=min(QUEUE_SIZE, decision_count - len(matches)), key=key)
        durations.append(time.process_time() - start)
        queue_probabilities, groups = queue.values([f"{field}.{key}_chance", f"{field}.{key}_group"])
        queue_matches = reviewer.review_queue(queue, field, key)
        if matches:
            pairs = zip(groups, queue_matches, strict=True)
            suggestion_results += [group == f"{reviewer.hidden.label[match]}?" for group, match in pairs if match >= 0]
        matches += queue_matches.tolist()
        probabilities += queue_probabilities
    return matches, np.array(probabilities), np.mean(suggestion_results), durations


class Baselines:
    """Both skip proposals on labels, and proposals that overlap a reviewed one."""

    def __init__(self, reviewer):
        self.reviewer = reviewer
        selection = reviewer.scope
        rows = np.arange(len(selection.images))
        proposals_by_key = dict(iterate_proposals(selection, rows, ExecutionOptions(cache=True), "Proposing"))
        parts = [proposals_by_key[key] for key in selection.keys.tolist()]
        self.image_index = np.repeat(rows, [len(part.normalized_boxes) for part in parts])
        self.boxes = np.concatenate([part.normalized_boxes for part in parts])
        self.proposal_embeddings = np.concatenate([part.proposal_embeddings for part in parts], dtype=np.float32)
        self.visual_embeddings = np.concatenate([part.visual_embeddings for part in parts], dtype=np.float32)
        self.features = np.concatenate([part.features for part in parts])
        self.labeled_mask = reviewer.match_objects(self.image_index, self.boxes, reviewer.labeled) >= 0
        self.matches = reviewer.match_objects(self.image_index, self.boxes)

    def get_feature(self, name):
        return self.features[:, PROPOSAL_FEATURE_NAMES.index(name)]

    def select_rows(self, order, excluded_mask, max_count):
        selected_rows = []
        for row in order:
            if len(selected_rows) < max_count and not excluded_mask[row]:
                selected_rows.append(row)
                image = self.image_index[row]
                image_rows = np.arange(*np.searchsorted(self.image_index, [image, image + 1]))
                excluded_mask[image_rows[compute_iou(self.boxes[image_rows], self.boxes[row]) >= MATCH_IOU]] = True
        return selected_rows

    def rank_by_prompts(self, names):
        similarities = (self.proposal_embeddings @ embed_phrases(names).T).max(axis=1)
        logits = (similarities + self.get_feature("shift")) * self.get_feature("sharpness")
        return self.matches[
            self.select_rows(np.argsort(-logits), self.labeled_mask.copy(), self.reviewer.decision_budget)
        ]

    def rank_by_similarity(self):
        """Start from the highest objectness, and then search FiftyOne Brain's index for each accepted class."""
        dataset = fo.Dataset()
        dataset.add_samples([fo.Sample(f"{row}.jpg", row=row) for row in range(len(self.boxes))], validate=False)
        index = fob.compute_similarity(dataset, embeddings=self.visual_embeddings, backend="sklearn")
        excluded_mask = self.labeled_mask.copy()
        rows = self.select_rows(np.argsort(-self.get_feature("score")), excluded_mask, QUEUE_SIZE)
        while len(rows) < self.reviewer.decision_budget:
            accepted_rows = np.array(rows)[self.matches[rows] >= 0]
            labels = self.reviewer.hidden.label[self.matches[accepted_rows]]
            for name, count in Counter(labels).items():
                query = self.visual_embeddings[accepted_rows[labels == name]].mean(axis=0)
                order = index.sort_by_similarity(query, k=2000 + 4 * len(rows)).values("row")
                rows += self.select_rows(order, excluded_mask, -(-QUEUE_SIZE * count // len(labels)))
        dataset.delete()
        return self.matches[rows[: self.reviewer.decision_budget]]


def compute_best_iou(objects, boxes):
    return find_best_overlap(objects.xyxy, objects.image_index, boxes.xyxy, boxes.image_index)[0]


def compute_miss_causes(dataset, hidden, labeled_mask):
    """Return the fraction of the hidden objects that each cause left unlabeled. The first cause that applies counts."""
    context = read_run_context(dataset, open_run(dataset, "found", "run_found"))
    pool = read_pool(context, ExecutionOptions())
    candidates = pool.get_boxes(np.flatnonzero(~pool.is_labeled))
    reviewed = context.predictions.reviewed
    cause_masks = {
        "shown too loose": compute_best_iou(hidden, reviewed[reviewed.attrs["verdict"] == "background"]) >= LOOSE_IOU,
        "never shown": compute_best_iou(hidden, candidates) >= MATCH_IOU,
        "no candidate": np.ones(len(hidden), dtype=bool),
    }
    causes = np.argmax(list(cause_masks.values()), axis=0)
    return {name: np.mean(~labeled_mask & (causes == index)) for index, name in enumerate(cause_masks)}


def measure_dataset(name, dataset, known_classes, args):
    reviewer = Reviewer(dataset, known_classes)
    hidden = reviewer.hidden
    matches, probabilities, suggestion_accuracy, durations = run_review(
        dataset, reviewer, "found", reviewer.decision_budget
    )
    label_field = dm.promote(dataset, "found", key="run_found").label_field
    promoted, _ = read_boxes(reviewer.scope, label_field, {"origin": "origin"})
    promoted = promoted[promoted.attrs["origin"] == "review"]
    label_matches = reviewer.match_objects(promoted.image_index, promoted.xyxy / promoted.scale)
    correct_mask = (label_matches >= 0) & (hidden.label[label_matches] == promoted.label)
    labeled_mask = np.isin(np.arange(len(hidden)), label_matches[correct_mask])
    worst_recall = min(labeled_mask[hidden.label == class_name].mean() for class_name in reviewer.classes)
    first_classes = {hidden.label[match] for match in matches[:100] if match >= 0} & set(reviewer.classes)
    curves = {"discover": count_distinct_objects(matches)}
    print(
        f"{name}: labeled {labeled_mask.mean():.1%} of {len(hidden)}, worst class {worst_recall:.1%}, "
        f"{correct_mask.mean():.1%} of the labels correct, "
        f"{np.mean(compute_best_iou(promoted, hidden) >= TIGHT_IOU):.0%} at IoU {TIGHT_IOU}; "
        f"the first 100 have {curves['discover'][99]} objects and {len(first_classes)} of {len(reviewer.classes)} "
        f"classes; {suggestion_accuracy:.0%} of the suggestions correct; "
        f"CPU time of a queue: median {np.median(durations):.2f} s, total {sum(durations):.0f} s"
    )
    causes = compute_miss_causes(dataset, hidden, labeled_mask)
    print("  missed:", ", ".join(f"{cause} {fraction:.1%}" for cause, fraction in causes.items()))
    bins = np.minimum(probabilities * 5, 4).astype(int)
    hit_mask = np.array(matches) >= 0
    calibration = [
        f"{probabilities[bins == index].mean():.2f} {hit_mask[bins == index].mean():.2f}" for index in set(bins)
    ]
    print("  probability, precision:", calibration, flush=True)
    if not args.alone:
        names = sorted(set(hidden.label))
        baselines = Baselines(reviewer)
        curves["OWL-ViT, prompted"] = count_distinct_objects(baselines.rank_by_prompts(names))
        named_matches = run_review(dataset, reviewer, "named", 100, names)[0]
        print(f"  with names, the first 100 have {count_distinct_objects(named_matches)[99]}")
        if name != "coco":
            curves["Brain similarity"] = count_distinct_objects(baselines.rank_by_similarity())
        for baseline in list(curves)[1:]:
            object_count = curves[baseline][-1]
            counts = [np.searchsorted(curves[method], object_count) + 1 for method in (baseline, "discover")]
            print(
                f"  {baseline}: first 100 {curves[baseline][99]}; "
                f"{object_count} objects in {counts[0]} decisions, discover in {counts[1]}"
            )
    dataset.delete()
    return curves


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sets", type=Path, nargs="*")
    parser.add_argument("--coco", type=Path)
    parser.add_argument("--coco-list", default="test.txt")
    parser.add_argument("--coco-images", type=int)
    parser.add_argument("--alone", action="store_true", help="omit the baselines")
    parser.add_argument("--chart", type=Path, default=Path("discovery.html"))
    args = parser.parse_args()
    fo.config.show_progress_bars = False
    results = {path.name: measure_dataset(path.name, *load_directory(path), args) for path in args.sets}
    if args.coco:
        results["coco"] = measure_dataset("coco", *load_coco(args.coco, args.coco_list, args.coco_images), args)
    chart = make_subplots(cols=len(results), subplot_titles=list(results), x_title="decisions", y_title="objects found")
    for column, curves in enumerate(results.values(), 1):
        for (name, counts), color in zip(curves.items(), ("#ff6d04", "#4c78a8", "#888888"), strict=False):
            chart.add_trace(go.Scatter(y=counts, name=name, line_color=color, showlegend=column == 1), 1, column)
    chart.write_html(args.chart)
