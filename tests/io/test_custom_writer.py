"""A new export format takes one `DatasetWriter` subclass and one entry in `WRITERS`."""

import fiftyone as fo
import pytest
from helpers import read_csv
from PIL import Image

import fiftyone_dualmem as dm
from fiftyone_dualmem.core.errors import InvalidArgumentError
from fiftyone_dualmem.io.export.label_content import ContentLosses
from fiftyone_dualmem.io.export.labeled import copy_images
from fiftyone_dualmem.io.export.writers import WRITERS
from fiftyone_dualmem.io.export.writers.base import DatasetWriter
from fiftyone_dualmem.io.table import write_table


class CsvWriter(DatasetWriter):
    title = "CSV, with one row per box"

    def write(self, output_directory, dataset):
        boxes = dataset.boxes
        file_names = copy_images(output_directory / "images", boxes.images, dataset.stems)
        corners = dict(zip(("xmin", "ymin", "xmax", "ymax"), boxes.xyxy.round().astype(int).T, strict=True))
        columns = {"image": file_names[boxes.image_index], "label": boxes.label, **corners}
        write_table(output_directory / "labels.csv", columns)
        return ContentLosses()


def test_registered_writer_exports_training_set(empty_dataset, tmp_path, monkeypatch):
    Image.new("RGB", (200, 100)).save(tmp_path / "reef.png")
    known_label = fo.Detection(label="fish", bounding_box=[0.1, 0.1, 0.2, 0.2])
    unknown_box = fo.Detection(label="unknown", bounding_box=[0.7, 0.7, 0.2, 0.2], confidence=0.9)
    empty_dataset.add_sample(
        fo.Sample(
            tmp_path / "reef.png",
            ground_truth=fo.Detections(detections=[known_label]),
            predictions=fo.Detections(detections=[unknown_box]),
        )
    )
    dm.tag_unknowns(empty_dataset, "predictions", known_classes=["fish"])
    dm.Review(empty_dataset, "predictions").judge([unknown_box.id], "novel", "star")
    dm.finish_images(empty_dataset, "predictions")
    dm.promote(empty_dataset, "predictions")
    output_directory = tmp_path / "export"
    with pytest.raises(InvalidArgumentError, match="must be one of coco, yolo, voc; got 'csv'"):
        dm.export_training_set(empty_dataset, "next_task", output_directory, format="csv", unfinished=True)

    monkeypatch.setitem(WRITERS, "csv", CsvWriter())
    dm.export_training_set(empty_dataset, "next_task", output_directory, format="csv", unfinished=True)

    assert sorted(tuple(row.values()) for row in read_csv(output_directory / "labels.csv")) == [
        ("reef.png", "fish", "20", "10", "60", "30"),
        ("reef.png", "star", "140", "70", "180", "90"),
    ]
    assert (output_directory / "images/reef.png").is_file()
