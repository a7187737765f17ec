"""The recall guarantee on inputs other than shuffled photos: clips, large images and no labels. Also times find_scenes.

Clips and canvases are generated in --work from a labeled set of photos, and their embeddings are cached.
"""

import json
import os
import time
from pathlib import Path

import fiftyone as fo
import numpy as np
from labelled_stream import get_calibration_mask, load_context, make_parser, read_context
from PIL import Image

import fiftyone_dualmem as dm
from fiftyone_dualmem.core.geometry import to_xywh
from fiftyone_dualmem.core.scenes import SIGNATURE_BYTES, THUMBNAIL_SIZE, compute_scene_signature, find_scenes
from fiftyone_dualmem.filtering.api.context import RunContext
from fiftyone_dualmem.io.image_statistics import compute_scene_signatures

CELL = 640
SHIFT = 0.08


class DerivedDataset:
    """Generated images, with the boxes of their source photos."""

    def __init__(self, context: RunContext, directory) -> None:
        self.sources = {"predictions": context.boxes, "annotations": context.truth.boxes}
        self.directory = directory
        self.images = []
        self.records = {name: [] for name in self.sources}
        self.names = sorted({label for boxes in self.sources.values() for label in boxes.label})
        (directory / "images").mkdir(parents=True, exist_ok=True)

    def add_image(self, name, image, offsets):
        """Add an image. `offsets` maps each source photo's index to its top-left corner on the image."""
        image.save(self.directory / "images" / name, quality=95)
        self.images.append({"id": len(self.images), "file_name": name, "width": image.width, "height": image.height})
        for source_name, boxes in self.sources.items():
            for photo, offset in offsets.items():
                photo_boxes = boxes[boxes.image_index == photo]
                shifted_xywh = to_xywh((photo_boxes.xyxy + np.tile(offset, 2)).clip(0, np.tile(image.size, 2)))
                columns = shifted_xywh, photo_boxes.label, photo_boxes.confidence, photo_boxes.get_flag("iscrowd")
                for box, label, score, crowd in zip(*columns, strict=True):
                    extra_fields = {"score": score} if source_name == "predictions" else {"iscrowd": int(crowd)}
                    ids = {"image_id": len(self.images) - 1, "category_id": self.names.index(label)}
                    self.records[source_name].append(
                        {"id": len(self.records[source_name]), "bbox": box.tolist(), **ids, **extra_fields}
                    )

    def build_dataset(self, known_classes):
        categories = [{"id": index, "name": name} for index, name in enumerate(self.names)]
        for source_name, records in self.records.items():
            content = {"images": self.images, "categories": categories, "annotations": records}
            (self.directory / f"{source_name}.json").write_text(json.dumps(content))
        dataset = fo.Dataset()
        dm.import_files(
            dataset, *(self.directory / name for name in ("images", "predictions.json", "annotations.json"))
        )
        dm.tag_unknowns(dataset, "predictions", known_classes=known_classes)
        start = time.perf_counter()
        dm.compute_embeddings(dataset, "predictions", cache=True)
        print(f"{len(dataset)} images, embedded in {time.perf_counter() - start:.0f} s", flush=True)
        return dataset


def format_metrics(report):
    return f"removed {report.filtered['sg']:.1%}, lost {report.filtered['nmh']:.1%}"


def benchmark_photos(context: RunContext, args):
    dataset = context.dataset
    calibration = dataset.select(list(map(str, context.scope.images.id[get_calibration_mask(context, args)])))
    for description, field in (("a scene for each photo", "filepath"), ("scenes by image similarity", None)):
        dm.tag_unknowns(dataset, "predictions", known_classes=args.known_classes, scene_field=field)
        dm.fit_filter(calibration, "predictions")
        report = dm.evaluate_filter(dataset, "predictions")
        print(f"photos, {description}: {format_metrics(report)}, on {report.images} images")


def benchmark_canvases(context: RunContext, args):
    derived = DerivedDataset(context, args.work / "canvases")
    calibration = get_calibration_mask(context, args)
    for split, rows in (("calibration", np.flatnonzero(calibration)), ("test", np.flatnonzero(~calibration))):
        for start in range(0, len(rows), 12):
            canvas = Image.new("RGB", (4 * CELL, 3 * CELL), "grey")
            offsets = {row: (index % 4 * CELL, index // 4 * CELL) for index, row in enumerate(rows[start : start + 12])}
            for row, offset in offsets.items():
                canvas.paste(Image.open(context.scope.images.path[row]).convert("RGB"), offset)
            derived.add_image(f"{split}-{start}.jpg", canvas, offsets)
    dataset = derived.build_dataset(args.known_classes)
    dm.fit_filter(dataset.match(fo.ViewField("filepath").contains_str("calibration-")), "predictions")
    print("12 photos to a canvas:", format_metrics(dm.evaluate_filter(dataset, "predictions")))


def make_frame(photo, rng):
    """Return the photo with a random shift, brightness and noise, and the position of its top-left corner."""
    size = np.array(photo.size)
    corner = (rng.random(2) * SHIFT * size).astype(int)
    pixels = np.asarray(photo.crop((*corner.tolist(), *(corner + size * (1 - SHIFT)).astype(int).tolist())), float)
    pixels = pixels * rng.uniform(0.7, 1.2) + rng.normal(0, 4, pixels.shape)
    return Image.fromarray(pixels.clip(0, 255).astype(np.uint8)), -corner


def benchmark_clips(context: RunContext, args):
    rng = np.random.default_rng(0)
    derived = DerivedDataset(context, args.work / "clips")
    calibration = get_calibration_mask(context, args)
    lengths = [30] * 2 + [7] * 14 + [4] * 30 + [2] * 104
    names = []
    for row, length in zip(np.flatnonzero(calibration), lengths, strict=False):
        photo = Image.open(context.scope.images.path[row]).convert("RGB")
        names.append([f"{rng.integers(10**12)}.jpg" for _ in range(length)])
        for name in names[-1]:
            image, offset = make_frame(photo, rng)
            derived.add_image(name, image, {row: offset})
    dataset = derived.build_dataset(args.known_classes)
    rows = np.flatnonzero((context.tags.tag == "pos") & ~calibration[context.boxes.image_index])
    novel_features = context.compute_features(context.run.critics[0], rows)
    for size in (12, 45, 90):
        losses = []
        for _ in range(10):
            chosen = [name for clip in rng.permutation(len(names))[:size] for name in names[clip]]
            view = dataset.select_by("filepath", [str(derived.directory / "images" / name) for name in chosen])
            try:
                fitted_filter = dm.fit_filter(view, "predictions")
            except dm.DualMemError:
                continue
            losses.append(
                fitted_filter.get_suppressed_mask(
                    context.boxes[rows], fitted_filter.score_features(novel_features)
                ).mean()
            )
        print(f"{size} clips: {10 - len(losses)} of 10 had too few; the others lost", np.round(losses, 3), flush=True)


def benchmark_label_free(context: RunContext, args):
    """Fit on all images without their labels, then evaluate with the labels."""
    for name, stream_context in (("this", context), ("second", args.second and load_context(args, args.second))):
        if not stream_context:
            continue
        known = args.known_classes if name == "this" else args.second_known_classes
        dm.tag_unknowns(stream_context.dataset, "predictions", known_classes=known)
        dm.fit_filter(stream_context.dataset, "predictions", preset="label-free", key="free")
        tagged = read_context(stream_context.dataset)
        for alpha in (0.02, 0.1, 0.2):
            is_suppressed = dm.apply_filter(
                stream_context.dataset, "predictions", alpha=alpha, key="free"
            ).marks.get_flag("suppressed")
            removed, lost = (is_suppressed[tagged.tags.tag == tag].mean() for tag in ("neg", "pos"))
            print(f"label-free, {name} stream, alpha {alpha}: removed {removed:.1%}, lost {lost:.1%}", flush=True)


def benchmark_scene_search(context: RunContext, _):
    """Time reading on the photos, and matching on the signatures of 100,000 random crops of them."""
    paths = context.scope.images.path
    start = time.perf_counter()
    compute_scene_signatures(paths, np.zeros(len(paths), dtype=int))
    reading = (time.perf_counter() - start) * 100_000 / len(paths)
    rng = np.random.default_rng(0)
    small = [Image.open(path).convert("L").resize((256, 256)) for path in paths]
    corners = rng.integers(0, 192, (100_000, 2))
    crops = (small[index % len(small)].crop((x, y, x + 64, y + 64)) for index, (x, y) in enumerate(corners.tolist()))
    signatures = b"".join(
        compute_scene_signature(np.asarray(crop.resize((THUMBNAIL_SIZE, THUMBNAIL_SIZE), Image.Resampling.BOX)))
        for crop in crops
    )
    start = time.perf_counter()
    scene_ids = find_scenes(np.frombuffer(signatures, np.uint8).reshape(-1, SIGNATURE_BYTES))
    matching = time.perf_counter() - start
    print(f"100,000 images, {os.cpu_count()} cores: reading {reading:.0f} s, matching {matching:.0f} s")
    print(f"{len(set(scene_ids)):,} scenes, the largest of {np.bincount(scene_ids).max():,}")


if __name__ == "__main__":
    parts = {
        "photos": benchmark_photos,
        "canvases": benchmark_canvases,
        "clips": benchmark_clips,
        "label_free": benchmark_label_free,
        "speed": benchmark_scene_search,
    }
    options = make_parser(__doc__)
    options.add_argument("--work", type=Path, required=True)
    options.add_argument("--second", type=Path, help="another detector's predictions, from owl_stream.py")
    options.add_argument("--second-known-classes", default="s-owodb/t1")
    options.add_argument("--parts", nargs="+", choices=parts, default=list(parts))
    arguments = options.parse_args()
    run_context = load_context(arguments)
    for chosen in arguments.parts:
        parts[chosen](run_context, arguments)
