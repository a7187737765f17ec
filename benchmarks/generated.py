"""A synthetic dataset of any size, for timing: 100 unknown boxes, 4 known boxes and 8 labeled objects per image.

The boxes are random and independent of the pixels. A box's embedding is its objects' class centers, weighted by IoU,
plus noise.
"""

import json
import zipfile

import numpy as np
from PIL import Image

from fiftyone_dualmem.core.geometry import compute_iou, to_xyxy
from fiftyone_dualmem.demo.scenes import SIZE

CLASSES = [f"class{n}" for n in range(80)]
KNOWN_CLASSES = CLASSES[:20]
UNKNOWNS_PER_IMAGE = 100
DIMENSIONS = 768


def generate(directory, box_count):
    """Write images/, annotations.json, predictions.json and vectors.npz, unless they exist."""
    if (directory / "vectors.npz").exists():
        return directory
    rng = np.random.default_rng(box_count)
    image_count = box_count // UNKNOWNS_PER_IMAGE
    (directory / "images").mkdir(parents=True)
    images = [
        {"id": index + 1, "file_name": f"image-{index:07}.jpg", "width": SIZE[0], "height": SIZE[1]}
        for index in range(image_count)
    ]
    paths = [directory / "images" / image["file_name"] for image in images]
    for path in paths:  # distinct pixels make each image a separate scene
        Image.fromarray(rng.integers(0, 256, (24, 32), dtype=np.uint8)).resize(SIZE).save(path)

    def sample_boxes(count):
        extent = np.exp(rng.uniform(np.log(16), np.log(200), (image_count, count, 2)))
        return np.concatenate([rng.uniform(0, SIZE - extent), extent], axis=2)

    def add_jitter(xywh, relative_std):
        return xywh + rng.normal(0, relative_std, xywh.shape).clip(-0.4, 0.4) * np.tile(xywh[..., 2:], 2)

    objects = sample_boxes(8)
    class_indices = np.hstack([rng.integers(0, 20, (image_count, 4)), rng.integers(20, 80, (image_count, 4))])
    unknown = np.hstack([add_jitter(np.tile(objects, (1, 3, 1)), 0.15), sample_boxes(UNKNOWNS_PER_IMAGE - 24)])
    labels = np.hstack([np.full((image_count, UNKNOWNS_PER_IMAGE), 80), class_indices[:, :4]])
    write_coco(directory / "annotations.json", images, objects, class_indices, {})
    scores = {"score": rng.uniform(0.01, 1, labels.shape).round(4)}
    write_coco(
        directory / "predictions.json", images, np.hstack([unknown, add_jitter(objects[:, :4], 0.03)]), labels, scores
    )

    class_centers = rng.normal(size=(80, DIMENSIONS)) + rng.normal(size=DIMENSIONS) * 0.5
    with zipfile.ZipFile(directory / "partial.npz", "w") as archive:
        with archive.open("ids.npy", "w") as file:
            np.save(file, np.arange(1, labels.size + 1).reshape(image_count, -1)[:, :UNKNOWNS_PER_IMAGE].ravel())
        with archive.open("vectors.npy", "w", force_zip64=True) as file:
            header = {"descr": "<f2", "fortran_order": False, "shape": (box_count, DIMENSIONS)}
            np.lib.format.write_array_header_1_0(file, header)
            for image_boxes, image_objects, image_classes in zip(
                to_xyxy(unknown), to_xyxy(objects), class_indices, strict=True
            ):
                noise = rng.random((UNKNOWNS_PER_IMAGE, DIMENSIONS), np.float32) - 0.5
                file.write(
                    (compute_iou(image_boxes[:, None], image_objects) @ class_centers[image_classes] + 7 * noise)
                    .astype("<f2")
                    .tobytes()
                )
    (directory / "partial.npz").rename(directory / "vectors.npz")
    return directory


def write_coco(path, images, xywh, labels, extra_columns):
    columns = {"image_id": np.indices(labels.shape)[0] + 1, "category_id": labels + 1, **extra_columns}
    columns = {"id": range(1, labels.size + 1), **{name: values.ravel().tolist() for name, values in columns.items()}}
    columns["bbox"] = xywh.reshape(-1, 4).round(2).tolist()
    records = [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]
    categories = [
        {"id": category_id, "name": name}
        for category_id, name in enumerate([*CLASSES, "unknown"][: labels.max() + 1], 1)
    ]
    path.write_text(json.dumps({"images": images, "categories": categories, "annotations": records}))
