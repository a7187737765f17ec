"""Masks, keypoints and attributes survive import, promotion and export, and oriented boxes become upright ones."""

import json
from xml.etree import ElementTree

import fiftyone as fo
import numpy as np
import pytest
import yaml
from helpers import assert_raises_without_changes, edit_box, get_values, read_json
from PIL import Image, ImageOps
from pycocotools import mask as coco_mask

import fiftyone_dualmem as dm
from fiftyone_dualmem.core import masks
from fiftyone_dualmem.core.geometry import to_xywh
from fiftyone_dualmem.io.ingest import readers

WIDTH, HEIGHT = 64, 48
TRIANGLE = [4, 4, 12.25, 4, 8, 20.5]
TRIANGLE_BOX = [4, 4, 8.25, 16.5]
MASK = np.zeros((HEIGHT, WIDTH), dtype=bool)
MASK[2:6, 30:36] = np.tri(4, 6, 2, dtype=bool)
MASK_BOX = [30, 2, 6, 4]
VOC_BOX = "<bndbox><xmin>5</xmin><ymin>5</ymin><xmax>12</xmax><ymax>20</ymax></bndbox>"


@pytest.fixture
def image_dataset(empty_dataset, tmp_path):
    (tmp_path / "images").mkdir()
    Image.new("RGB", (WIDTH, HEIGHT)).save(tmp_path / "images/one.png")
    dm.import_images(empty_dataset, tmp_path / "images")
    return empty_dataset


def write_file(path, content):
    path.parent.mkdir(exist_ok=True)
    path.write_text(content if isinstance(content, str) else json.dumps(content))
    return path


def write_coco(directory, annotations, **category_keys):
    content = {
        "images": [{"id": 1, "file_name": "one.png", "width": WIDTH, "height": HEIGHT}],
        "categories": [{"id": 1, "name": "fish", **category_keys}],
        "annotations": [{"id": n, "image_id": 1, "category_id": 1, **keys} for n, keys in enumerate(annotations, 1)],
    }
    return write_file(directory / "labels.json", content)


def write_voc(directory, children):
    size = f"<size><width>{WIDTH}</width><height>{HEIGHT}</height></size>"
    return write_file(
        directory / "one.xml", f"<annotation>{size}<object><name>fish</name>{children}</object></annotation>"
    )


def promote_new_class(dataset):
    unknown_box = fo.Detection(label="unknown", bounding_box=[0.75, 0.75, 0.125, 0.125], confidence=0.9)
    dataset.set_values("predictions", [fo.Detections(detections=[unknown_box])])
    dm.tag_unknowns(dataset, "predictions", known_classes=["fish"])
    dm.Review(dataset, "predictions", reviewer="script").judge([unknown_box.id], "novel", "star")
    dm.finish_images(dataset, "predictions")
    dm.promote(dataset, "predictions")


def export_labels(dataset, directory, format):
    """Return the exported labels, with the new class last, and the notes."""
    output_directory = directory / f"output{len(list(directory.iterdir()))}"
    result = dm.export_training_set(
        dataset, "next_task", output_directory, format=format, validation=0, unfinished=True
    )
    if format == "coco":
        labels = read_json(output_directory / "labels.json")["annotations"]
    elif format == "voc":
        labels = ElementTree.parse(next(output_directory.glob("Annotations/*.xml"))).findall("object")
    else:
        lines = next(output_directory.glob("labels/*/one.txt")).read_text().splitlines()
        labels = [list(map(float, line.split()[1:])) for line in lines]
    return labels, " ".join(result.notes), output_directory


def decode_segmentation(annotation):
    return coco_mask.decode(annotation["segmentation"]).astype(bool)


def test_coco_annotations_are_exported_unchanged(image_dataset, tmp_path):
    run_boundaries = np.flatnonzero(np.diff(MASK.ravel("F"), prepend=False, append=True))
    uncompressed_rle = {"size": [HEIGHT, WIDTH], "counts": np.diff(run_boundaries, prepend=0).tolist()}
    annotations = [
        {"bbox": TRIANGLE_BOX, "segmentation": [TRIANGLE], "area": 68.1, "index": 7, "color": "red"},
        {"bbox": [0, 30, 20, 10], "segmentation": [[0, 30, 5, 30, 5, 40], [10, 30, 20, 30, 20, 40]], "area": 75},
        {"bbox": MASK_BOX, "segmentation": uncompressed_rle, "area": 18, "iscrowd": 1},
        {"bbox": [31, 2, 3, 3], "segmentation": masks.encode_mask(MASK), "area": 18},  # the mask exceeds its box
        {"bbox": [40, 10, 9, 9], "attributes": {"occluded": True, "track_id": 3, "label": "x", "a.b": "$c"}},
        {"bbox": [50, 10, 9, 9], "tags": "text", "index": "first", "_cls": 1, "extra": {"k": [2**70]}, "save": None},
        {"bbox": [20, 20, 5, 5], "segmentation": {"size": [HEIGHT, WIDTH], "counts": [5, 2]}},  # malformed
    ]
    dm.import_annotations(image_dataset, write_coco(tmp_path, annotations))
    promote_new_class(image_dataset)

    exported, notes, _ = export_labels(image_dataset, tmp_path, "coco")
    assert [{key: label[key] for key in expected} for label, expected in zip(exported, annotations, strict=False)] == (
        annotations
    )
    assert "Dropped" not in notes
    promoted = image_dataset.first().next_task.detections
    assert (promoted[0].index, promoted[0].color, promoted[4].track_id) == (7, "red", 3)
    assert np.array_equal(promoted[2].mask, MASK[2:6, 30:36])

    rows, notes, _ = export_labels(image_dataset, tmp_path, "yolo")
    assert np.reshape(rows[0], (-1, 2)) * [WIDTH, HEIGHT] == pytest.approx(np.reshape(TRIANGLE, (-1, 2)))
    assert rows[-1] == [0.75, 0.75, 0.875, 0.75, 0.875, 0.875, 0.75, 0.875]
    assert all(text in notes for text in ("Dropped 2 masks", "6 boxes as four corners", "color (1)", "index (2)"))

    elements, notes, _ = export_labels(image_dataset, tmp_path, "voc")
    assert [float(child.text) for child in elements[0].find("polygon")] == TRIANGLE
    assert (elements[0].findtext("index"), elements[0].findtext("color")) == ("7", "red")
    assert elements[4].findtext("attributes/attribute[name='a.b']/value") == "$c"
    assert "Dropped 3 masks" in notes


def test_coco_keypoints_and_category_keys_are_exported(image_dataset, tmp_path):
    annotation = {"bbox": [4, 4, 20, 20], "keypoints": [8, 12, 2, 0, 0, 0, 16, 6, 1], "num_keypoints": 2}
    category_keys = {"supercategory": "animal", "keypoints": ["eye", "fin", "tail"], "skeleton": [[1, 2]]}
    dm.import_annotations(image_dataset, write_coco(tmp_path, [annotation], **category_keys))
    promote_new_class(image_dataset)
    exported, _, output_directory = export_labels(image_dataset, tmp_path, "coco")
    assert annotation.items() <= exported[0].items()
    assert exported[1]["keypoints"] == [0] * 9  # pycocotools requires the key on every annotation
    assert category_keys.items() <= read_json(output_directory / "labels.json")["categories"][0].items()
    assert export_labels(image_dataset, tmp_path, "yolo")[0][0][4:] == [0.125, 0.25, 2, 0, 0, 0, 0.25, 0.125, 1]
    assert "keypoints of 1 label" in export_labels(image_dataset, tmp_path, "voc")[1]


@pytest.mark.parametrize(
    ("row", "keypoint_shape"),
    [
        ([0.1, 0.1, 0.4123456789, 0.1, 0.3, 0.4], None),
        ([0.25, 0.25, 0.3, 0.3, 0.2, 0.21, 2, 0.3, 0.31, 1], [2, 3]),
        ([0.25, 0.25, 0.3, 0.3, 0.2, 0.21, 0.3, 0.31], [2, 2]),
    ],
)
def test_yolo_lines_are_exported_unchanged(image_dataset, tmp_path, row, keypoint_shape):
    write_file(tmp_path / "labels/one.txt", " ".join(map(str, [0, *row])))
    description = {"train": "images", "names": ["fish"], "kpt_shape": keypoint_shape}
    dm.import_annotations(image_dataset, write_file(tmp_path / "data.yaml", yaml.safe_dump(description)))
    promote_new_class(image_dataset)
    rows, _, output_directory = export_labels(image_dataset, tmp_path, "yolo")
    assert rows[0] == row
    assert len(rows[1]) == (len(row) if keypoint_shape else 8)
    assert yaml.safe_load((output_directory / "data.yaml").read_text()).get("kpt_shape") == keypoint_shape


def test_voc_elements_are_exported_unchanged(image_dataset, tmp_path):
    children = [
        "<pose>Left</pose>",
        "<truncated>1</truncated>",
        "<difficult>1</difficult>",
        "<serial>007</serial>",
        "<part><name>fin</name></part><part><name>tail</name></part>",
        "<attributes><attribute><name>fin color</name><value>a &amp; b</value></attribute></attributes>",
        "<polygon><x1>4</x1><y1>4</y1><x2>12</x2><y2>4</y2><x3>8.5</x3><y3>20</y3></polygon>",
        VOC_BOX,
    ]
    dm.import_annotations(image_dataset, write_voc(tmp_path, "".join(children)))
    promote_new_class(image_dataset)
    element = export_labels(image_dataset, tmp_path, "voc")[0][0]
    text = ElementTree.canonicalize(ElementTree.tostring(element, "unicode"), strip_text=True)
    assert [child for child in children if child not in text] == []
    annotation = export_labels(image_dataset, tmp_path, "coco")[0][0]
    assert (annotation["difficult"], annotation["segmentation"]) == (1, [[4, 4, 12, 4, 8.5, 20]])


def test_cvat_shapes_keep_their_content(image_dataset, tmp_path):
    shapes = """
        <polygon label="fish" occluded="1" points="4,4;12.25,4;8,20.5"><attribute name="age">2</attribute></polygon>
        <mask label="fish" rle="0, 3, 3, 4, 2, 5, 1, 6" left="30" top="2" width="6" height="4"/>
        <box label="fish" xtl="16" ytl="18" xbr="48" ybr="24" rotation="90" group_id="1"/>
        <skeleton label="pose" group_id="1"><points points="30,8"/><points points="31,9" occluded="1"/></skeleton>"""
    text = f'<annotations><image name="one.png" width="{WIDTH}" height="{HEIGHT}">{shapes}</image></annotations>'
    dm.import_annotations(image_dataset, write_file(tmp_path / "cvat.xml", text))
    promote_new_class(image_dataset)
    (polygon, masked, rotated, _), notes, _ = export_labels(image_dataset, tmp_path, "coco")
    assert (polygon["segmentation"], polygon["attributes"]) == ([TRIANGLE], {"occluded": 1, "age": 2})
    assert np.array_equal(decode_segmentation(masked), MASK)
    assert (rotated["bbox"], rotated["keypoints"]) == ([29, 5, 6, 32], [30, 8, 2, 31, 9, 1])
    assert rotated["attributes"] == {"group_id": 1, "rotation": 0, "source_rotation": 90}
    assert "1 rotated box" in notes


def encode_brush(mask):
    """Label Studio's bit stream: a header, then a run of 4 equal RGBA values for each pixel."""
    bits = f"{mask.size * 4:032b}{7:05b}{2:04b}{3:04b}{7:04b}{15:04b}"
    bits += "".join(f"100{3:03b}{255 * int(value):08b}" for value in mask.ravel())
    return [int(bits[start : start + 8].ljust(8, "0"), 2) for start in range(0, len(bits), 8)]


def test_label_studio_regions_keep_their_content(image_dataset, tmp_path):
    rectangle = {"x": 50, "y": 25, "width": 25, "height": 12.5, "rotation": 90}
    results = [
        {"id": "a", "type": "polygonlabels", "value": {"points": [[0, 0], [25, 0], [25, 50]]}},
        {"id": "b", "type": "brushlabels", "value": {"format": "rle", "rle": encode_brush(MASK)}},
        {"id": "c", "type": "rectanglelabels", "value": rectangle},
        {"id": "d", "parentID": "c", "type": "keypointlabels", "value": {"x": 50, "y": 50, "width": 1}},
    ]
    for result in results:
        result["value"] = {**result["value"], result["type"]: ["fish"]}
        result |= {"original_width": WIDTH, "original_height": HEIGHT}
    results.append({"id": "c", "type": "choices", "from_name": "sex", "value": {**rectangle, "choices": ["male"]}})
    tasks = [{"data": {"image": "one.png"}, "annotations": [{"result": results}]}]
    dm.import_annotations(image_dataset, write_file(tmp_path / "tasks.json", tasks))
    promote_new_class(image_dataset)
    (polygon, brush, rotated, _), _, _ = export_labels(image_dataset, tmp_path, "coco")
    assert polygon["segmentation"] == [[0, 0, 16, 0, 16, 24]]
    assert brush["bbox"] == MASK_BOX
    assert np.array_equal(decode_segmentation(brush), MASK)
    assert (rotated["bbox"], rotated["sex"], rotated["keypoints"]) == ([26, 12, 6, 16], "male", [32, 24, 2])


def test_native_labels_keep_masks_and_attributes_and_become_upright(image_dataset, tmp_path):
    Image.fromarray(MASK[2:6, 30:36]).convert("L").save(tmp_path / "mask.png")
    diagonal = np.eye(8, dtype=bool)
    labels = [
        fo.Detection(label="fish", bounding_box=[0.25, 0.375, 0.5, 0.125], rotation=90.0, index=4, tags=["checked"]),
        fo.Detection(label="fish", bounding_box=[0, 0, 0.25, 1 / 3], mask=diagonal),
        fo.Detection(
            label="fish", bounding_box=[30 / 64, 2 / 48, 6 / 64, 4 / 48], mask_path=str(tmp_path / "mask.png")
        ),
        fo.Detection(label="fish", bounding_box=[-0.125, 0.5, 0.25, 1 / 6], mask=np.tile(diagonal, 2)),
    ]
    labels[0].attributes["age"] = fo.NumericAttribute(value=2)
    image_dataset.set_values("ground_truth", [fo.Detections(detections=labels)])
    promote_new_class(image_dataset)
    assert image_dataset.count("next_task.detections.mask") == 2
    (rotated, masked, from_file, clipped, _), _, _ = export_labels(image_dataset, tmp_path, "coco")
    expected = {"bbox": [29, 5, 6, 32], "rotation": 0, "index": 4, "tags": ["checked"], "attributes": {"age": 2}}
    assert {key: rotated[key] for key in expected} == expected
    assert np.array_equal(decode_segmentation(masked)[:16, :16], np.kron(diagonal, np.ones((2, 2))))
    assert np.array_equal(decode_segmentation(from_file), MASK)
    assert np.array_equal(decode_segmentation(clipped)[24:32, :8], diagonal)
    assert "Dropped 3 masks" in export_labels(image_dataset, tmp_path, "yolo")[1]


def test_reimport_and_promotion_update_content_and_keep_edits(image_dataset, tmp_path):
    annotation = {"bbox": MASK_BOX, "segmentation": masks.encode_mask(MASK), "color": "red", "age": 1, "sex": "male"}
    path = write_coco(tmp_path, [annotation, {"bbox": TRIANGLE_BOX, "color": "green"}])
    dm.import_annotations(image_dataset, path)
    assert not dm.import_files(image_dataset, annotations=path).changes_dataset
    promote_new_class(image_dataset)
    edit_box(image_dataset, get_values(image_dataset, "id", "ground_truth")[0], "ground_truth", color="blue")
    edit_box(
        image_dataset, get_values(image_dataset, "id", "next_task")[0], "next_task", mask=np.ones((4, 6), dtype=bool)
    )

    del annotation["sex"]
    write_coco(tmp_path, [annotation | {"color": "pink", "age": 2}])
    with assert_raises_without_changes(image_dataset, "overwrite=True"):
        dm.import_annotations(image_dataset, path)
    with assert_raises_without_changes(image_dataset, "Run `promote` again"):
        export_labels(image_dataset, tmp_path, "coco")
    dm.import_annotations(image_dataset, path, overwrite=True)
    dm.promote(image_dataset, "predictions")
    (exported, _), _, _ = export_labels(image_dataset, tmp_path, "coco")
    assert (exported["color"], exported["age"], exported.get("sex")) == ("blue", 2, None)
    assert decode_segmentation(exported).sum() == exported["area"] == 24


@pytest.mark.parametrize("orientation", range(1, 9))
def test_mask_orientation_matches_pillow(orientation):
    image = Image.fromarray(MASK)
    image.getexif()[274] = orientation
    oriented = masks.decode_rle(masks.apply_orientation(masks.encode_mask(MASK), orientation))
    assert np.array_equal(oriented, ImageOps.exif_transpose(image))


def test_content_follows_the_exif_orientation(empty_dataset, tmp_path):
    exif = Image.Exif()
    exif[274] = 6
    Image.new("RGB", (WIDTH, HEIGHT)).save(tmp_path / "one.png", exif=exif)
    annotations = [
        {"bbox": TRIANGLE_BOX, "segmentation": [TRIANGLE], "keypoints": [8, 12, 2, 0, 0, 0]},
        {"bbox": MASK_BOX, "segmentation": masks.encode_mask(MASK)},
    ]
    dm.import_files(empty_dataset, tmp_path, annotations=write_coco(tmp_path, annotations))
    promote_new_class(empty_dataset)
    (polygon, masked, _), _, _ = export_labels(empty_dataset, tmp_path, "coco")
    assert (polygon["segmentation"], polygon["keypoints"]) == ([[44, 4, 44, 12.25, 27.5, 8]], [36, 8, 2, 0, 0, 0])
    assert np.array_equal(decode_segmentation(masked), np.rot90(MASK, -1))


@pytest.mark.parametrize(
    ("keys", "expected_box"),
    [
        ({"bbox": [0, 0, 0, 0], "segmentation": [TRIANGLE]}, TRIANGLE_BOX),
        ({"bbox": [4, 4, 0, 16], "segmentation": TRIANGLE}, TRIANGLE_BOX),
        ({"bbox": [0, 0, 0, 0], "segmentation": masks.encode_mask(MASK)}, MASK_BOX),
        ({"segmentation": masks.encode_mask(MASK)}, MASK_BOX),
        ({"bbox": [16, 18, 32, 6], "rotation": 90}, [29, 5, 6, 32]),
    ],
)
def test_coco_box_comes_from_the_other_geometry(tmp_path, keys, expected_box):
    boxes = readers.read_truth([write_coco(tmp_path, [keys])]).boxes
    assert to_xywh(boxes.xyxy)[0] == pytest.approx(expected_box)


def test_oriented_results_become_the_box_around_their_polygon(tmp_path):
    result = {"image_id": "one", "category_id": 1, "score": 0.8, "rbox": [30, 20, 9, 9, 0.8]}
    path = write_file(tmp_path / "results.json", [result | {"poly": [30, 14, 36, 20, 30, 26, 24, 20]}])
    assert readers.read_predictions(path, None, None).boxes.xyxy.tolist() == [[24, 14, 36, 26]]


def test_rotated_voc_box_becomes_upright(tmp_path):
    rotated_box = "<robndbox><cx>40</cx><cy>24</cy><w>20</w><h>8</h><angle>0.5</angle></robndbox>"
    half_width, half_height = 10 * np.cos(0.5) + 4 * np.sin(0.5), 10 * np.sin(0.5) + 4 * np.cos(0.5)
    xyxy = readers.read_truth([write_voc(tmp_path, rotated_box)]).boxes.xyxy[0]
    assert xyxy == pytest.approx([40 - half_width, 24 - half_height, 40 + half_width, 24 + half_height])


def test_labelme_xml_is_named(tmp_path):
    with pytest.raises(dm.DualMemError, match=r"one\.xml is in the format LabelMe XML"):
        readers.read_truth([write_voc(tmp_path, "<polygon><pt><x>4</x><y>4</y></pt></polygon>")])


def test_polylines_field_error_gives_a_working_conversion(image_dataset):
    polyline = fo.Polyline(label="fish", points=[[(0.1, 0.1), (0.4, 0.1), (0.3, 0.4)]], closed=True, filled=True)
    image_dataset.set_values("ground_truth", [fo.Polylines(polylines=[polyline])])
    image_dataset.set_values("predictions", [fo.Detections()])
    with pytest.raises(dm.DualMemError, match="'ground_truth' is a Polylines field") as error:
        dm.tag_unknowns(image_dataset, "predictions", "ground_truth", known_classes=["fish"])
    assert "predictions" not in str(error.value)
    exec(str(error.value).split("`")[1], {"dataset": image_dataset})
    (converted,) = image_dataset.first().ground_truth_boxes.detections
    assert converted.bounding_box == pytest.approx([0.1, 0.1, 0.3, 0.3])
    assert converted.mask.any()
