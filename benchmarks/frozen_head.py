"""Fit an IPS head on a frozen DETR with the COCO sample's calibration images, and evaluate it on the test images.

Every step uses the command line. VOC's classes are the known classes.
"""

import argparse
import json
import subprocess
import sys
import time
from pathlib import Path

from tabulate import tabulate

from fiftyone_dualmem.io.files import read_lines

METRIC_LABELS = {"known_map": "Known mAP", "u_ap": "U-AP", "u_recall": "U-Recall"}


def run_cli(*arguments):
    """Run a command, and return its duration in minutes."""
    start = time.perf_counter()
    subprocess.run(
        [Path(sys.executable).with_name("dualmem"), *map(str, arguments)], check=True, stdout=subprocess.DEVNULL
    )
    return (time.perf_counter() - start) / 60


def main(sample_directory, output_directory):
    label_options = ["--annotations", sample_directory / "instances.json", "--known-classes", "m-owodb/t1"]
    (test_directory := output_directory / "test").mkdir(parents=True, exist_ok=True)
    for stem in read_lines(sample_directory / "test.txt"):
        if not (link := test_directory / f"{stem}.jpg").exists():
            link.symlink_to((sample_directory / "images" / link.name).absolute())
    fit_minutes = run_cli(
        *("undetr", "train", "--frozen", "facebook/detr-resnet-50", "--out", output_directory / "head", *label_options),
        *("--images", sample_directory / "images", "--image-list", sample_directory / "calibration.txt"),
    )
    detect_minutes = run_cli(
        "detect",
        "--model",
        output_directory / "head",
        "--images",
        test_directory,
        "--out",
        output_directory / "found",
        "--top-k",
        16,
    )
    print(f"Fitting took {fit_minutes:.1f} minutes, and detecting {detect_minutes:.1f}.")
    table = []
    for name, directory in (("the sample's", sample_directory), ("our head's", output_directory / "found")):
        run_cli(
            "evaluate",
            "--images",
            test_directory,
            "--predictions",
            directory / "predictions.json",
            "--out",
            output_directory,
            *label_options,
        )
        report = json.loads((output_directory / "report.json").read_text())
        table.append([name, *(100 * report["open_world"]["raw"][key] for key in METRIC_LABELS), report["raw"]["fupi"]])
    print(tabulate(table, ["Stream", *METRIC_LABELS.values(), "Background boxes per image"], "github", floatfmt=".1f"))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sample", type=Path)
    parser.add_argument("out", type=Path)
    args = parser.parse_args()
    main(args.sample, args.out)
