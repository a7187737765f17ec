"""With colliding names and ids, each format and directory layout imports the correct boxes or raises."""

import os
from collections import Counter
from pathlib import PurePosixPath

import exporting as e
import numpy as np
import pytest

from fiftyone_dualmem.core.errors import DualMemError

SEEDS = range(int(os.environ.get("DUALMEM_SEEDS", "2")))
LAYOUTS = {
    "numbers": ["1.png", "2.png", "3.png", "4.png"],
    "padded numbers": ["0001.png", "0002.png", "0003.png", "0004.png"],
    "dots and accents": ["a.png", "a.1.png", "a b.png", "é.png"],
    "splits": ["train/1.png", "train/2.png", "val/1.png", "val/2.png"],
    "cameras": ["cam0/1.png", "cam1/1.png", "cam1/2.png", "cam0/3.png"],
    "sites": ["north/a.png", "south/a.png", "south/b.png", "north/c.png"],
}


def make_labeled_images(paths, rng):
    ids = rng.permutation(len(paths)) + rng.integers(2)
    as_id = [int, int, lambda n: f"k{n}"][rng.integers(3)]

    def make_box(label):
        w, h = rng.integers(5, 15, 2) * 2
        return label, int(rng.integers(e.WIDTH - w)), int(rng.integers(e.HEIGHT - h)), int(w), int(h)

    return [
        e.Photo(PurePosixPath(p), as_id(n), list(map(make_box, e.CLASSES))) for p, n in zip(paths, ids, strict=True)
    ]


def is_unambiguous(name, labels, labeled_images):
    """Return whether a format identifies the images: ids need labels that define them, and stems must be unique."""
    if name.endswith("by id"):
        return labels.startswith("coco")
    return name not in ("results by number", "json lines", "voc by stem") or not labeled_images[0].split


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_import_returns_expected_boxes_or_raises(tmp_path, layout, seed):
    rng = np.random.default_rng([seed, len(layout)])
    labeled_images = make_labeled_images(LAYOUTS[layout], rng)
    subdirectory = labeled_images[-1].split if seed % 2 else ""  # import only a subset of the images
    expected = sorted(
        (str(p.path), *box) for p in labeled_images if not subdirectory or p.split == subdirectory for box in p.boxes
    )
    outcomes = Counter()
    for labels, write_labels in e.LABELS.items():
        path, texts = write_labels(labeled_images)
        root = e.save(tmp_path / labels, texts | {f"images/{image.path}": None for image in labeled_images})
        images = root / "images"
        assert e.listed(e.import_both(images / subdirectory, root / path)[0], images) == expected, labels
        if labels not in ("coco", "coco by split", "voc"):
            continue
        for name, write in e.PREDICTIONS.items():
            if not is_unambiguous(name, labels, labeled_images):
                continue
            relative_path, texts = write(labeled_images)
            predictions_path = e.save(tmp_path / f"{name} on {labels}", texts) / relative_path
            try:
                matched = e.import_both(images / subdirectory, root / path, predictions_path, classes=e.CLASSES)[1]
            except DualMemError:
                outcomes["rejected"] += 1
            else:
                assert e.listed(matched, images) == expected, (labels, name)
                outcomes["read"] += 1
    assert outcomes["read"] >= 2 * outcomes["rejected"]
