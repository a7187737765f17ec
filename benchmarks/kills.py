"""Kill `dualmem run` at random times, rerun it, and compare its output with that of an uninterrupted run.

Each round starts from an empty state on generated images, with the real model, and is killed several times before it
may finish. Each kill comes at a random delay after the start of a random stage, so that all stages are covered.
"""

import argparse
import csv
import json
import os
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import fiftyone as fo
import numpy as np

from fiftyone_dualmem.demo import KNOWN_CLASSES, generate

EMBEDDING_STAGE = ("filtering.api.embedding", "_run_encoder")
# Approximate duration in seconds of each stage, by the (module, function) that starts it.
STAGES = {
    ("importers.importing", "commit_changes"): 0.5,
    EMBEDDING_STAGE: 14,
    ("filtering.api.fit", "_compute_filter"): 1.5,
    ("evaluation.api.pipeline", "fit_signal_probes"): 0.4,
    ("evaluation.api.pipeline", "commit_changes"): 0.4,
    ("storage.commit.run_records", "_save_filter"): 0.1,
    ("cli.filtering", "_write_boxes"): 0.1,
}
PROGRAM = """
import os, pkgutil, sys, threading
from fiftyone_dualmem import cli
if kill_point := os.environ.get("KILL_POINT"):
    module_name, function_name, delay = kill_point.split()
    module = pkgutil.resolve_name("fiftyone_dualmem." + module_name)
    def start_stage(*arguments, original=getattr(module, function_name), **options):
        threading.Timer(float(delay), os.kill, (os.getpid(), 9)).start()
        return original(*arguments, **options)
    setattr(module, function_name, start_stage)
cli.main()
"""


def run_pipeline(demo_paths, directory, kill_point=""):
    arguments = [
        "--images",
        demo_paths.images,
        "--annotations",
        demo_paths.annotations,
        "--predictions",
        demo_paths.predictions,
    ]
    arguments += ["--known-classes", ",".join(KNOWN_CLASSES), "--out", directory, "--dataset", directory.name]
    environment = os.environ | {"DUALMEM_CACHE_DIR": str(directory / "cache"), "KILL_POINT": kill_point}
    process = subprocess.run(
        [sys.executable, "-c", PROGRAM, "run", *arguments], env=environment, capture_output=True, text=True, check=False
    )
    assert process.returncode == (-9 if kill_point else 0), process.stderr
    for path in directory.glob("*.json"):
        json.loads(path.read_text())  # a file is either complete or absent


def get_unsaved_seconds(directory, started):
    """Return an upper bound on the embedding time that a kill lost: the time since the last cache write."""
    path = directory / "cache" / "vectors-v1.sqlite"
    return time.time() - max(started, path.stat().st_mtime if path.exists() else 0)


def read_outputs(directory):
    """Return the scores, and all outputs that must be identical between runs. Delete the dataset."""
    with (directory / "boxes.csv").open() as file:
        rows = list(csv.DictReader(file))
    scores = np.array([row.pop("score") for row in rows], float)
    report = json.loads((directory / "report.json").read_text())
    dataset = fo.load_dataset(directory.name)
    field_paths = [
        f"{field}.detections.{name}"
        for field in ("ground_truth", "predictions")
        for name in ("label", "bounding_box", "confidence", "source_id")
    ]
    outputs = [
        rows,
        (directory / "kept.json").read_text(),
        report["tags"],
        report["filtered"],
        sorted(dataset.list_saved_views()),
    ]
    outputs += dataset.values(
        [*field_paths, "predictions.detections.dualmem_tag", "predictions.detections.dualmem_suppressed"]
    )
    dataset.delete()
    return scores, outputs


def main(kill_count, round_count):
    rng = np.random.default_rng(0)
    stages = list(STAGES)
    with tempfile.TemporaryDirectory() as name:
        root = Path(name)
        demo_paths = generate(root / "input", 48)
        run_pipeline(demo_paths, root / f"{root.name}-uninterrupted")
        expected_scores, expected_outputs = read_outputs(root / f"{root.name}-uninterrupted")
        counts = Counter()
        max_score_difference = 0.0
        max_lost_seconds = 0.0
        for round_index in range(round_count):
            directory = root / f"{root.name}-{round_index}"
            for stage in (stages[index] for index in np.sort(rng.integers(0, len(stages), kill_count // round_count))):
                started = time.time()
                run_pipeline(demo_paths, directory, f"{' '.join(stage)} {rng.uniform(0, STAGES[stage])}")
                max_lost_seconds = max(
                    max_lost_seconds, get_unsaved_seconds(directory, started) * (stage == EMBEDDING_STAGE)
                )
                counts[stage[1]] += 1
            run_pipeline(demo_paths, directory)
            scores, outputs = read_outputs(directory)
            assert outputs == expected_outputs
            max_score_difference = max(max_score_difference, abs(scores - expected_scores).max())
            print(f"Round {round_index + 1}: identical to the uninterrupted run.", flush=True)
    print(f"{counts.total()} kills ({dict(counts)}). Scores differ by at most {max_score_difference:.2g}.")
    print(f"A kill cost at most {max_lost_seconds:.0f} s of embedding.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=50)
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    main(args.kills, args.rounds)
