"""The files that labeling tools and detectors write, read without a database."""

import unicodedata
from pathlib import PurePosixPath

import exporting as e
import numpy as np
import pytest
from exporting import import_both, listed, save
from helpers import make_boxes
from PIL import Image

from fiftyone_dualmem.core.classes import parse_class_list
from fiftyone_dualmem.core.crowds import find_crowds
from fiftyone_dualmem.core.errors import DualMemError
from fiftyone_dualmem.importers.results import ImportResult
from fiftyone_dualmem.io.images import read_header
from fiftyone_dualmem.io.pixels import load_image

BOX = [10, 20, 30, 40]
LINE = "0 0.125 0.4 0.15 0.4"
NAMES = {"classes.txt": "cat\ndog"}


def make_images(*paths, ids=None):
    """Return images that each have one cat, at distinct positions."""
    ids = ids or range(len(paths))
    return [e.Photo(PurePosixPath(p), ids[n], [("cat", 10 + 40 * n, 20, 30, 40)]) for n, p in enumerate(paths)]


def import_labels(root, texts, path="", images=("a.png",), **options):
    save(root, texts | {f"images/{name}": None for name in images})
    return import_both(root / "images", root / path, **options)[0]


def list_coordinates(matched):
    return [list(row[2:]) for row in listed(matched, "/")]


def find_matched_image(root, reference, image_names, image_directory="images", **options):
    """Return the image that a table row with `reference` is matched to, or None."""
    save(root, dict.fromkeys(f"images/{name}" for name in (*image_names, "other.png")))
    save(root, {"p.csv": f"image,x,y,w,h\n{reference},1,2,3,4\n{image_names[0]},5,6,7,8"})
    rows = listed(import_both(root / image_directory, None, root / "p.csv", **options)[0], root / "images")
    return next((row[0] for row in rows if row[2] == 1), None)


@pytest.mark.parametrize(
    ("reference", "image_names", "expected"),
    [
        ("scan.2", ["b.png", "scan.png"], None),
        ("scan.2", ["scan.png", "scan.2.png"], "scan.2.png"),
        ("a.jpg", ["b.png", "a.png"], "a.png"),
        ("train/1.png", ["b.png", "val/1.png"], None),
        ("cam0/1.png", ["b.png", "cam1/1.png"], None),
        ("north/1.png", ["south/2.png", "south/1.png"], None),
        ("clip9/1.png", ["clip1/1.png", "clip2/1.png"], None),
        ("1.png", ["sub/1.png", "1.png"], "1.png"),
        (r"D:\old\valid\1.png", ["train/1.png", "val/1.png"], "val/1.png"),
        ("/data/upload/3/0a1b2c3d-b%20c.png", ["a.png", "b c.png"], "b c.png"),
        ("/data/upload/3/0a1b2c3d-B_c_1.png", ["a.png", "B c (1).png"], "B c (1).png"),
        ("0a1b2c3d-b_1.png", ["a.png", "b 1.png", "b (1).png"], None),
        ("b_c.png", ["a.png", "b c.png"], None),
        ("20240131-b.png", ["a.png", "b.png"], None),
        ("b\xa0c.png", ["a.png", "b c.png"], "b c.png"),
        ("50%25.png", ["50%.png", "50%25.png"], "50%25.png"),
        ("https://example.org/x/b.png?signed=1", ["a.png", "b.png"], "b.png"),
        (unicodedata.normalize("NFD", "é.png"), ["a.png", "é.png"], "é.png"),
    ],
)
def test_image_is_matched_by_stem_and_directories(tmp_path, reference, image_names, expected):
    assert find_matched_image(tmp_path, reference, image_names) == expected


def test_labels_of_other_split_require_match_by_stem(tmp_path):
    save(tmp_path, {"labels/train/1.txt": LINE, "images/train/1.png": None, "images/val/1.png": None, **NAMES})
    with pytest.raises(DualMemError, match=r"another directory.*`match_by='stem'`"):
        import_both(tmp_path / "images/val", tmp_path / "labels/train")
    assert list_coordinates(import_both(tmp_path / "images/val", tmp_path / "labels/train", match_by="stem")[0]) == [
        BOX
    ]
    assert listed(import_both(tmp_path, tmp_path / "labels/train")[0], tmp_path)[0][0] == "images/train/1.png"


@pytest.mark.parametrize(("match_by", "image"), [("id", "2.png"), ("stem", "1.png")])
def test_ambiguous_ids_and_stems_require_match_by(tmp_path, match_by, image):
    results = [{"image_id": 1, "category_id": 0, "bbox": [150, 70, 9, 9], "score": 0.5}]
    save(tmp_path, {"l.json": e.coco(make_images("1.png", "2.png")), "p.json": results, "1.png": None, "2.png": None})
    files = tmp_path, tmp_path / "l.json", tmp_path / "p.json"
    with pytest.raises(DualMemError, match=r"1 is 2.png by the annotations' ids, and 1.png by its stem.*`match_by"):
        import_both(*files)
    assert listed(import_both(*files, match_by=match_by)[1], tmp_path)[0][0] == image


@pytest.mark.parametrize(("images", "ids"), [(4, [0, 1, 2, 3]), (40, [*range(2, 41), 1])])
def test_foreign_image_ids_are_not_matched_as_stems(tmp_path, images, ids):
    labeled_images = [
        e.Photo(PurePosixPath(f"{n + 1:02}.png"), ids[n], [("cat", 4 * n, 9, 4, 9)]) for n in range(images)
    ]
    save(
        tmp_path,
        e.format_voc_xml(labeled_images)
        | {"p.json": e.results(labeled_images, lambda p: p.id)}
        | {str(p.path): None for p in labeled_images},
    )
    with pytest.raises(DualMemError, match="miss the labeled objects"):
        import_both(tmp_path, tmp_path / "Annotations", tmp_path / "p.json")


def test_ambiguous_centers_require_box_format(tmp_path):
    save(tmp_path, {"a.png": None, "p.csv": "image,x,y,width,height\na.png,25,40,30,40"})
    with pytest.raises(DualMemError, match=r"center.*`box_format='cxcywh'`"):
        import_both(tmp_path, None, tmp_path / "p.csv")
    assert list_coordinates(import_both(tmp_path, None, tmp_path / "p.csv", box_format="cxcywh")[0]) == [BOX]


def test_box_format_contradicted_by_labels_raises(tmp_path):
    labeled_images = make_images("a.png", "b.png", "c.png")
    center_table = e.format_table(labeled_images, "x,y,w,h", lambda x, y, w, h: (x + w / 2, y + h / 2, w, h))
    save(
        tmp_path,
        {"l.json": e.coco(labeled_images), "p.csv": center_table} | {str(image.path): None for image in labeled_images},
    )
    with pytest.raises(DualMemError, match="as cxcywh they match 3"):
        import_both(tmp_path, tmp_path / "l.json", tmp_path / "p.csv")


def test_rotated_box_becomes_enclosing_box(tmp_path):
    labeled_images = make_images("a.png")
    rotation = "<attributes><attribute><name>rotation</name><value>90</value></attribute></attributes></object>"
    exports = {
        "l.json": e.coco(labeled_images, attributes={"occluded": False, "rotation": 90.0}),
        "a.xml": e.format_voc_xml(labeled_images)["Annotations/a.xml"].replace("</object>", rotation),
        "cvat.xml": e.format_cvat_xml(labeled_images).replace("<box", '<box rotation="90"'),
    }
    for name in exports:
        assert list_coordinates(import_labels(tmp_path, exports, name)) == [[5, 25, 40, 30]]
    rotated_about_corner = {"tasks.json": e.label_studio(labeled_images, rotation=270)}
    assert list_coordinates(import_labels(tmp_path, rotated_about_corner, "tasks.json")) == [[10, -10, 40, 30]]


@pytest.mark.parametrize(
    ("overrides", "expected_boxes"),
    [
        ({"bbox": []}, []),
        ({"bbox": [1, 2, None, 4]}, []),
        ({"category_id": 9}, []),
        ({"image_id": 5}, []),
        ({"bbox": [90, 80, -20, -10]}, [[70, 70, 20, 10]]),
        ({"bbox": None, "segmentation": [[70, 70, 90, 70, 80, 80]]}, [[70, 70, 20, 10]]),
        ({"bbox": [0, 0, 0, 0], "segmentation": [[70, 70, 90, np.nan, 80, 80]]}, []),
        ({"bbox": [0, 0, 0, 0], "segmentation": [[70, 70, 90, 70, 80, 80], [1, 2, None, 4, 5, 6]]}, []),
        ({"bbox": [0, 0, 0, 0], "segmentation": {"size": [100, 200], "counts": [1, None]}}, []),
        ({"bbox": [0, 0, 0, 0], "poly": [None] * 8}, []),
        ({"bbox": [70, 70, 20, 10], "segmentation": [[70, 70, 90, np.nan, 80, 80]]}, [[70, 70, 20, 10]]),
        ({"bbox": [70, 70, 0, 10], "segmentation": [[]]}, [[70, 70, 0, 10]]),
    ],
)
def test_malformed_coco_entry_is_fixed_or_skipped_and_counted(tmp_path, overrides, expected_boxes):
    content = e.coco(make_images("a.png"))
    content["annotations"].insert(0, content["annotations"][0] | overrides)
    matched = import_labels(tmp_path, {"l.json": content}, "l.json", ["a.png", "5.png"])
    assert list_coordinates(matched) == [BOX, *expected_boxes]
    assert ("1 entry" in str(ImportResult(matched, "f", np.empty(0), 1))) == (not expected_boxes)


def test_malformed_voc_and_yolo_entries_are_skipped(tmp_path):
    text = e.format_voc_xml(make_images("a.png"))["Annotations/a.xml"].replace(
        "<name>", "<difficult>Unspecified</difficult><name>"
    )
    inverted_box = "<bndbox><xmin>90</xmin><ymin>71</ymin><xmax>71</xmax><ymax>80</ymax></bndbox>"
    extra_objects = f"<object><name>cat</name></object><object><name>cat</name>{inverted_box}</object></annotation>"
    declared = '<?xml version="1.0" encoding="gb2312"?>' + text.replace("</annotation>", extra_objects)
    matched = import_labels(tmp_path / "voc", {"a.xml": declared})
    assert (list_coordinates(matched), len(matched.source.skipped)) == ([BOX, [70, 70, 20, 10]], 1)
    assert not matched.boxes.get_flag("difficult").any()
    matched = import_labels(tmp_path / "yolo", {"a.txt": f"{LINE}\n0 0.5 0.5\n", **NAMES})
    assert list_coordinates(matched) == [BOX] and "line 2" in matched.source.skipped[0]


def test_incomplete_label_rows_are_skipped(tmp_path):
    table = "image,class,x,y,w,h\na.png,cat,10,20,30,40\na.png,,1,2,3,4\na.png,cat,,2,3,4"
    matched = import_labels(tmp_path, {"l.csv": table}, "l.csv")
    assert (list_coordinates(matched), len(matched.source.skipped)) == ([BOX], 2)


def test_missing_image_is_not_matched_in_sibling_directory(tmp_path):
    save(tmp_path, {"north/2.png": None, "south/1.png": None})
    save(tmp_path, {"p.csv": "image,x,y,w,h\nnorth/1.png,1,2,3,4\nnorth/2.png,5,6,7,8"})
    assert [row[0] for row in listed(import_both(tmp_path, None, tmp_path / "p.csv")[0], tmp_path)] == ["north/2.png"]


def test_labels_of_missing_split_raise(tmp_path):
    with pytest.raises(DualMemError, match="another directory"):
        import_labels(tmp_path, {"labels/train/1.txt": LINE, **NAMES}, "labels/train", ["val/1.png"])


def test_two_uploads_with_same_name_raise(tmp_path):
    matched = import_labels(tmp_path, {"labels/0a1b2c3d-a.txt": LINE, **NAMES})
    assert "Label Studio's prefix" in matched.source.notes[-1]
    with pytest.raises(DualMemError, match="would both be"):
        import_labels(tmp_path, {"labels/ffeeddcc-a.txt": LINE})


def test_conflicting_class_orders_raise(tmp_path):
    with pytest.raises(DualMemError, match="different ids"):
        import_labels(tmp_path, {"labels/a.txt": LINE, "data.yaml": "names: [dog, cat]", **NAMES})


@pytest.mark.parametrize("subset", ["Validation", "night"])
def test_cvat_yaml_allows_any_subset_name(tmp_path, subset):
    texts = {"data.yaml": f"train: train.txt\n{subset}: {subset}.txt\nnames: [cat]"}
    for name in ("train", subset):
        texts |= {f"{name}.txt": f"data/images/{name}/1.png", f"labels/{name}/1.txt": LINE}
    matched = import_labels(tmp_path, texts, "data.yaml", ["train/1.png", f"{subset}/1.png"])
    assert (list_coordinates(matched), set(matched.splits)) == ([BOX, BOX], {"train", subset})


@pytest.mark.parametrize(
    ("path", "splits"), [("", ["train", "val"]), ("VOC", ["train", "val"]), ("VOC/ImageSets/Main/val.txt", ["val"])]
)
def test_voc_lists_distinguish_equal_stems_by_directory(tmp_path, path, splits):
    lists = {"ImageSets/Main/train.txt": "a/1", "ImageSets/Main/val.txt": "b/1"}
    save(tmp_path / "VOC", e.format_voc_xml(make_images("a/1.png", "b/1.png")) | lists)
    matched = import_labels(tmp_path, {}, path, ["a/1.png", "b/1.png"])
    assert (list(matched.splits), len(matched.boxes)) == (splits, len(splits))
    assert matched.splits["val"].tolist() == [False, True]


def test_mismatched_voc_filename_is_noted(tmp_path):
    text = e.format_voc_xml(make_images("a.png"))["Annotations/a.xml"].replace(
        "<object>", "<filename>b.png</filename><object>"
    )
    assert "<filename> differs" in import_labels(tmp_path, {"a.xml": text}).source.notes[0]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ([{"image": "a.png", "annotations": []}], "CreateML"),
        ({"categories": {}, "items": []}, "Datumaro"),
        ({"imagePath": "a.png", "shapes": []}, "LabelMe"),
        ([{"image": "a.png", "label": [], "annotator": 1, "annotation_id": 1}], "JSON-MIN"),
    ],
)
def test_unsupported_json_error_names_format(tmp_path, content, cause):
    with pytest.raises(DualMemError, match=cause):
        import_labels(tmp_path, {"l.json": content})


def test_label_studio_csv_error_names_format(tmp_path):
    with pytest.raises(DualMemError, match="Label Studio's CSV"):
        import_labels(tmp_path, {"l.csv": "annotation_id,annotator,image,label\n1,1,a.png,[]"})


def test_image_with_two_ids_is_imported_once(tmp_path):
    duplicate_images = make_images("a.png") + make_images("a.png", ids=[7])
    assert list_coordinates(import_labels(tmp_path, {"l.json": e.coco(duplicate_images)}, "l.json")) == [BOX]


def test_wrong_listed_sizes_require_frame(tmp_path):
    content = e.coco(make_images("a.png"))
    content["images"][0] |= {"width": 50, "height": 25}
    with pytest.raises(DualMemError, match=r"smaller size.*`frame='upright'`"):
        import_labels(tmp_path, {"l.json": content}, "l.json")
    assert list_coordinates(import_labels(tmp_path, {}, "l.json", frame="upright")) == [BOX]


@pytest.mark.parametrize("path", ["", "data.yaml"])
def test_yolo_splits_are_read(tmp_path, path):
    yaml = "train: ../train/images\nval: ../valid/images\ntest: ../test/images\nnames: [no, yes]"
    texts = {
        "data.yaml": yaml,
        "train/labels/1.txt": LINE,
        "valid/labels/1.txt": LINE,
        "README.roboflow.txt": "1 2 3 4",
    }
    save(tmp_path, texts | dict.fromkeys(["train/images/1.png", "train/images/2.png", "valid/images/1.png"]))
    matched = import_both(tmp_path, tmp_path / path)[0]
    assert {name: image_mask.tolist() for name, image_mask in matched.splits.items()} == {
        "train": [1, 1, 0],
        "valid": [0, 0, 1],
    }
    assert list(matched.boxes.label) == ["no", "no"]


def test_yaml_image_lists_select_images(tmp_path):
    texts = {"d.yaml": "val: val.txt\nnames: [cat]", "val.txt": "data/images/a.png\n./images/c.png"}
    matched = import_labels(
        tmp_path, texts | {"labels/a.txt": LINE, "labels/b.txt": LINE}, "d.yaml", ["a.png", "b.png", "c.png"]
    )
    assert (list_coordinates(matched), sorted(matched.rows), matched.source.omits_backgrounds) == ([BOX], [0, 2], False)


def test_yolo_class_names_are_per_directory(tmp_path):
    texts = {"x/a.txt": LINE, "x/classes.txt": "cat\ndog", "y/b.txt": LINE, "y/classes.txt": "dog\ncat"}
    assert list(import_labels(tmp_path, texts, images=["a.png", "b.png"]).boxes.label) == ["cat", "dog"]


def test_keypoints_without_visibility_use_kpt_shape(tmp_path):
    texts = {"a.txt": f"{LINE} 0.1 0.3 0.15 0.5", "data.yaml": "kpt_shape: [2, 2]\nnames: [cat]"}
    assert list_coordinates(import_labels(tmp_path, texts)) == [BOX]


def test_ambiguous_per_image_files_require_format(tmp_path):
    save(tmp_path, {"out/01.txt": "2 0.9 10 20 40 60", "01.png": None, "02.png": None})
    with pytest.raises(DualMemError, match=r"named after images.*`format='per-image'`"):
        import_both(tmp_path, None, tmp_path / "out")
    matched = import_both(tmp_path, None, tmp_path / "out", format="per-image", classes="2=dog")[0]
    assert listed(matched, tmp_path) == [("01.png", "dog", *BOX)]


@pytest.mark.parametrize(
    ("name", "content"),
    [("p.json", e.results(make_images("a.png"), e.stem, score=0.5)), ("a.txt", f"{LINE} 0.5")],
)
def test_predictions_as_labels_raise(tmp_path, name, content):
    with pytest.raises(DualMemError, match="are swapped"):
        import_labels(tmp_path, {name: content, **NAMES}, name)


@pytest.mark.parametrize("option", ["known_classes", "classes"])
def test_misspelled_class_raises(tmp_path, option):
    labeled_images = [e.Photo(PurePosixPath("a.png"), 0, [("washer", *BOX)])]
    save(tmp_path, e.format_voc_xml(labeled_images) | {"a.png": None, "out/a.txt": f"{LINE} 0.5"})
    with pytest.raises(DualMemError, match=r"'wahser'.*'washer'"):
        import_both(tmp_path, tmp_path / "Annotations", tmp_path / "out", **{option: ["wahser"]})
    with pytest.raises(DualMemError, match=r"got the file name classes\.txt"):
        parse_class_list("classes.txt")


@pytest.mark.parametrize(
    ("crowd_flag_count", "total", "from_cvat", "crowds"),
    [(1, 20, False, 1), (2, 4, True, 0), (1, 20, True, 1), (20, 20, False, 0), (8, 20, False, None)],
)
def test_masks_are_distinguished_from_crowds(crowd_flag_count, total, from_cvat, crowds):
    labeled_boxes = make_boxes(
        [BOX] * total, "cat", iscrowd=np.arange(total) < crowd_flag_count, from_cvat=[from_cvat] * total
    )
    if crowds is None:
        with pytest.raises(DualMemError, match="8 of 20 boxes have iscrowd"):
            find_crowds(labeled_boxes, None, "labels", "")
        assert [find_crowds(labeled_boxes, mode, "", "").sum() for mode in ("objects", "regions")] == [0, 8]
    else:
        assert find_crowds(labeled_boxes, None, "labels", "").sum() == crowds


def test_import_counts_crowds(tmp_path):
    content = e.coco(make_images("a.png", "b.png"), iscrowd="0")
    content["annotations"][0]["iscrowd"] = "1"
    imported = ImportResult(import_labels(tmp_path, {"l.json": content}, "l.json"), "f", np.empty(0), 1)
    assert imported.crowds == 1 and "1 box with iscrowd" in str(imported)


def test_mistyped_exif_tag_preserves_image_and_orientation(tmp_path):
    rotation = bytes.fromhex("0112 0003 00000001 00060000")
    mistyped_tag = bytes.fromhex("011a 0002 00000004") + b"abc\0"
    for exif, size in ((b"MM\0*\0\0\0\x08\0\x02" + rotation + mistyped_tag + bytes(4), (4, 8)), (b"junk", (8, 4))):
        for path in (tmp_path / "a.jpg", tmp_path / "a.png"):
            Image.new("RGB", (8, 4)).save(path, exif=b"Exif\0\0" + exif)
            assert read_header(str(path))[:2] == load_image(path).size == size
