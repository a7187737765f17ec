"""Common options of the benchmarks on real data, and loading into a temporary dataset with cached embeddings."""

import argparse
from pathlib import Path

import fiftyone as fo

import fiftyone_dualmem as dm
from fiftyone_dualmem.core.arrays import BoolArray
from fiftyone_dualmem.filtering.api.context import RunContext, read_run_context
from fiftyone_dualmem.filtering.api.settings import resolve_image_selection
from fiftyone_dualmem.io.files import read_lines
from fiftyone_dualmem.storage.runs import find_run


def make_parser(description):
    parser = argparse.ArgumentParser(description=description)
    for name in ("images", "annotations", "predictions", "calibration-list"):
        parser.add_argument(f"--{name}", type=Path, required=True)
    parser.add_argument("--known-classes", required=True)
    return parser


def load_context(args, predictions=None) -> RunContext:
    """Import and tag the stream, and embed it with the default critic."""
    fo.config.show_progress_bars = False
    dataset = fo.Dataset()
    dm.import_files(dataset, args.images, predictions or args.predictions, args.annotations)
    dm.tag_unknowns(dataset, "predictions", known_classes=args.known_classes)
    dm.compute_embeddings(dataset, "predictions", cache=True)
    return read_context(dataset)


def read_context(dataset) -> RunContext:
    return read_run_context(dataset, find_run(dataset, "dualmem"))


def get_calibration_mask(context: RunContext, args) -> BoolArray:
    """Return which images are in `--calibration-list`."""
    return resolve_image_selection(context.scope, read_lines(args.calibration_list), "the calibration list")
