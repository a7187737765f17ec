"""The reader of each format, without a database: valid input, rejected input, and errors for corrupt files."""

import json
import tempfile
from collections import Counter
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import rewriting
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageOps

from fiftyone_dualmem.core import undetr
from fiftyone_dualmem.core.arrays import to_object_array
from fiftyone_dualmem.core.boxes import Images
from fiftyone_dualmem.core.classes import CLASS_ORDERS, COCO_IDS
from fiftyone_dualmem.core.errors import DualMemError
from fiftyone_dualmem.io.codecs import class_file, memory
from fiftyone_dualmem.io.images import read_header
from fiftyone_dualmem.io.ingest import readers
from fiftyone_dualmem.io.ingest.alignment import ImportOptions, align_boxes, resolve_prediction_classes
from fiftyone_dualmem.io.ingest.class_ids import ClassIdResolver

BOX = [10, 20, 40, 60]
T1 = CLASS_ORDERS["m-owodb/t1"]
FILES = {
    "unknown.txt": "a 0.5 11.0 21.0 40.0 60.0\n",
    "a.txt": "81 0.125 0.4 0.15 0.4 0.5\n",
    "t.csv": "image,label,score,x,y,w,h\na.jpg,unknown,0.5,10,20,30,40\n",
    "r.json": '[{"image_id": "a", "category_id": 81, "bbox": [10, 20, 30, 40], "score": 0.1, "complete_scores": 0.5}]',
}
XML = (
    "<annotation><size><width>200</width><height>100</height></size><object><name>cat</name><bndbox><xmin>11</xmin>"
    "<ymin>21</ymin><xmax>40</xmax><ymax>60</ymax></bndbox><part><name>head</name></part></object></annotation>"
)


def lookup_sizes(images):
    return np.tile([200.0, 100.0], (len(images), 1))


def align_source(source, names=("a.jpg",), **options):
    paths = to_object_array(map(str, names))
    sizes = np.nan_to_num([read_header(path)[:2] for path in paths]) if Path(paths[0]).exists() else lookup_sizes(paths)
    matched = align_boxes(
        source,
        Images(paths, paths, sizes.astype(float)),
        to_object_array([None] * len(paths)),
        ImportOptions(**options),
        False,
    )
    return resolve_prediction_classes(matched, ImportOptions(**options), {}, None)


def read_predictions(directory, name, text):
    (directory / name).write_bytes(text.encode() if isinstance(text, str) else text)
    return readers.read_predictions(directory / name, None, lookup_sizes)


def read_coco(directory, boxes, image="a", **image_keys):
    records = [{"image_id": image, "category_id": 81, "bbox": list(box), "score": 0.5} for box in boxes]
    return read_predictions(
        directory, "r.json", json.dumps({"images": [{"id": image, **image_keys}], "annotations": records})
    )


@pytest.mark.parametrize("name", FILES)
@pytest.mark.parametrize("transform", [str, lambda text: "\ufeff" + text.replace("\n", " \r\n\r\n")])
def test_each_format_is_detected_and_gives_same_box(tmp_path, name, transform):
    boxes = align_source(read_predictions(tmp_path, name, transform(FILES[name]))).boxes
    assert boxes.xyxy.tolist() == [pytest.approx(BOX)]
    assert (boxes.label[0], boxes.confidence[0]) == ("unknown", 0.5)


@pytest.mark.parametrize(
    "text",
    [
        "My boxes;;\n\nFile Name;Class;Confidence;X Min;Y Min;X Max;Y Max\n;;;;;;\na.jpg;unknown;0,5;10,0;20;40;60\n",
        "filename\tconf\tcx\tcy\twidth\theight\nC:\\photos\\a.jpg\t0.5\t25\t40\t30\t40\n",
        "id,image,x,y,w,h,confidence,tag,score,suppressed\n7,a.jpg,10,20,30,40,0.5,neg,3.2,true\n",
    ],
)
def test_table_dialects_are_read(tmp_path, text):
    boxes = align_source(read_predictions(tmp_path, "t.csv", text)).boxes
    assert (boxes.xyxy.tolist(), boxes.label[0], boxes.confidence[0]) == ([pytest.approx(BOX)], "unknown", 0.5)


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("unknown.txt", FILES["unknown.txt"] + "\na 0.5 1 2 30\n", "line 3: expected 6 values.*Found 5"),
        ("unknown.txt", "a 0.5 50 21 40 60", "negative size"),
        ("a.txt", "0 0.1 0.4 0.1 0.4\n", "line 1: expected 6 values.*save_conf=True"),
        ("a.txt", "0 0.1 0.4 0.1 0.4 17\n", "line 1.*track id.*save_conf=True"),
        (
            "a.txt",
            "0 0.99 0.1 0.9 0.05\t0.9\n0 0.01 0.9 0.9 0.9 0.1\n" * 9,
            "No other box format fits.*class cx cy w h",
        ),
        ("data.yaml", "names: [a]", "Pass it as the annotations"),
        ("a.txt", "0 25 40 30 40 0.5\n", "`box_format='cxcywh'`"),
        ("t.csv", "a,b\n1,2\n", "no header"),
        ("t.csv", "image;x;y;w;h\na.jpg;1,234;2;3;4\n", "row 2: 'x' must be a number"),
        ("out.pkl", "", "pickle"),
    ],
)
def test_invalid_file_error_has_location_and_cause(tmp_path, name, text, message):
    with pytest.raises(DualMemError, match=message):
        align_source(read_predictions(tmp_path, name, text))


@given(st.sampled_from([*FILES.items(), ("a.xml", XML)]), st.data())
def test_corrupt_file_raises_only_dualmem_error(sample, data):
    corruptions = st.sampled_from(
        [b"nan", b"-", b"1e999", b"9" * 30, b"\n", b",", b'"', b"null", b"[", b" ", b"<", b"\xb2"]
    )
    name, text = sample[0], sample[1].encode()
    for _ in range(20):
        offset, deleted_count = data.draw(st.integers(0, len(text))), data.draw(st.integers(0, 4))
        with tempfile.TemporaryDirectory() as directory, suppress(DualMemError):
            (path := Path(directory, name)).write_bytes(
                text[:offset] + data.draw(corruptions | st.binary(max_size=3)) + text[offset + deleted_count :]
            )
            align_source(
                readers.read_truth([path]) if name == "a.xml" else readers.read_predictions(path, None, lookup_sizes)
            )


def test_voc_xml_ignores_parts_and_rejects_entities(tmp_path):
    (tmp_path / "a.xml").write_text(XML)
    boxes = readers.read_truth([tmp_path]).boxes
    assert (boxes.xyxy.tolist(), list(boxes.label)) == ([BOX], ["cat"])
    (tmp_path / "a.xml").write_text('<!DOCTYPE annotation [<!ENTITY e "cat">]>' + XML.replace("cat", "&e;"))
    with pytest.raises(DualMemError, match="entities"):
        readers.read_truth([tmp_path])


def test_coco_mixed_files_are_merged(tmp_path):
    for half in ("ID", "OOD"):
        box = {"image_id": 1, "category_id": 1, "bbox": BOX}
        document = {"images": [{"id": 1, "file_name": "a.jpg"}], "categories": [{"id": 1, "name": "person"}]}
        (tmp_path / f"instances_val2017_mixed_{half}.json").write_text(json.dumps(document | {"annotations": [box]}))
    source = readers.read_truth([tmp_path / "instances_val2017_mixed_ID.json"])
    assert [source.categories[key] for key in source.boxes.label] == ["person", "unknown"]
    assert len(source.boxes.images) == 1


def test_in_memory_forms_are_equivalent():
    import torch

    xyxy, scores, labels = np.array([BOX], float), np.array([0.5]), np.array([1])
    tensor = torch.tensor([BOX], dtype=torch.bfloat16, requires_grad=True)
    for value in (
        np.array([[*BOX, 0.5, 1]]),
        (xyxy, scores, labels),
        {"boxes": tensor, "scores": torch.tensor([0.5]), "labels": torch.tensor([1])},
        SimpleNamespace(xyxy=xyxy, confidence=scores, class_id=labels, data={}),
        SimpleNamespace(xyxy=xyxy, confidence=scores, class_id=None, data={"class_name": np.array(["dog"])}),
    ):
        boxes = align_source(memory.read_boxes({"a.jpg": value, "b": []}, lookup_sizes), classes=["cat", "dog"]).boxes
        assert (boxes.xyxy.tolist(), boxes.label[0], boxes.confidence[0]) == ([pytest.approx(BOX)], "dog", 0.5)
    with pytest.raises(DualMemError, match="image 'a': there are 1 boxes, and confidence"):
        memory.read_boxes({"a": (xyxy, [1, 2], labels)}, lookup_sizes)


def test_undetr_postprocessing_applies_diou_and_thresholds(tmp_path):
    # The second box has an IoU of 0.379 with the first, and a DIoU of 0.379 - 4.5^2 / (14.5^2 + 10^2) = 0.314.
    xyxy = np.array([[0, 0, 10, 10], [4.5, 0, 14.5, 10], [1, 0, 11, 10], [50, 50, 60, 60]])
    logits, ips = np.zeros((4, 21)), np.array([0.9, 0.8, 0.85, 0.5])
    logits[1, 15] = 9
    rows, labels, scores = undetr.postprocess(logits, xyxy, ips)
    assert (rows.tolist(), labels.tolist()) == ([0, 1], [81, 15])
    assert scores == pytest.approx([0.9, np.exp(9) / (np.exp(9) + 20)])
    cxcywh = np.hstack([(xyxy[:, :2] + xyxy[:, 2:]) / 2, xyxy[:, 2:] - xyxy[:, :2]]) / [200, 100, 200, 100]
    np.savez(tmp_path / "raw.npz", images=["a"], pred_logits=[logits], pred_boxes=[cxcywh], obj=[ips[:, None]])
    boxes = align_source(readers.read_predictions(tmp_path / "raw.npz", None, lookup_sizes)).boxes
    assert list(boxes.label) == ["unknown", "person"] and boxes.xyxy == pytest.approx(xyxy[:2])


@pytest.mark.parametrize("box_format", ["xyxy", "cxcywh", "xywhn"])
def test_wrong_box_format_error_names_correct_format(tmp_path, box_format):
    corners = np.sort(np.random.default_rng(0).random((60, 2, 2)), axis=1) * [200, 100]
    low, high = corners[:, 0], corners[:, 1]
    written = {"xyxy": (low, high), "cxcywh": ((low + high) / 2, high - low), "xywhn": (low, high - low)}[box_format]
    source = read_coco(tmp_path, np.hstack(written) / ([200, 100] * 2 if box_format == "xywhn" else 1))
    with pytest.raises(DualMemError, match=f"valid as {box_format}"):
        align_source(source)
    assert align_source(source, box_format=box_format).boxes.xyxy == pytest.approx(corners.reshape(-1, 4))


@pytest.mark.parametrize("orientation", range(2, 9))
def test_stored_frame_boxes_are_rotated_upright(tmp_path, orientation):
    image, exif, path = Image.new("L", (200, 100)), Image.Exif(), tmp_path / "a.png"
    image.paste(255, BOX)
    exif[0x0112] = orientation
    image.save(path, exif=exif)
    expected = [pytest.approx(ImageOps.exif_transpose(Image.open(path)).getbbox())]
    source = read_coco(tmp_path, [[10, 20, 30, 40]])
    with pytest.raises(DualMemError, match=r"EXIF.*`frame='stored'`"):
        align_source(source, [path])
    assert align_source(source, [path], frame="stored").boxes.xyxy.tolist() == expected
    if orientation >= 5:
        assert (
            align_source(read_coco(tmp_path, [[10, 20, 30, 40]], width=200, height=100), [path]).boxes.xyxy.tolist()
            == expected
        )


def test_listed_size_is_scaled_only_with_same_aspect_ratio(tmp_path):
    assert align_source(read_coco(tmp_path, [[20, 40, 60, 80]], width=400, height=200)).boxes.xyxy[0] == pytest.approx(
        BOX
    )
    source = read_coco(tmp_path, [[10, 40, 30, 80]], width=200, height=200)
    with pytest.raises(DualMemError, match=r"200 x 200 for 200 x 100.*`frame='listed'`"):
        align_source(source)
    assert align_source(source, frame="listed").boxes.xyxy[0] == pytest.approx(BOX)


def test_zero_padded_stems_stay_distinct(tmp_path):
    source = read_predictions(tmp_path, "unknown.txt", "000139 0.5 1 1 9 9\n000000000139 0.5 1 1 9 9\n")
    assert align_source(source, ["000000000139.jpg", "000139.jpg"]).boxes.image_index.tolist() == [1, 0]
    assert align_source(source, ["000000000139.jpg"]).unmatched == ["000139"]
    with pytest.raises(DualMemError, match="could be any of"):
        align_source(read_coco(tmp_path, [BOX], image=139), ["000000000139.jpg", "000139.jpg"])
    with pytest.raises(DualMemError, match="could be any of"):
        align_source(source, ["x/000139.jpg", "y/000139.jpg"])


def test_zero_width_box_is_valid_after_voc_offset(tmp_path):
    assert len(align_source(read_predictions(tmp_path, "unknown.txt", "a 0.5 1.1 5.0 0.1 9.0")).boxes) == 1


def test_duplicate_lines_are_imported_once(tmp_path):
    matched = align_source(read_predictions(tmp_path, "a.txt", FILES["a.txt"] * 2))
    assert (len(matched.boxes), matched.duplicates.sum()) == (1, 1)


@pytest.mark.parametrize("columns", ["scores,x,labels", "pred_score,x,pred_class", "confidence,class,name"])
def test_table_column_aliases_are_recognized(tmp_path, columns):
    boxes = read_predictions(tmp_path, "t.csv", f"image,x1,y1,x2,y2,{columns}\na,1,2,3,4,0.5,7,cat\n").boxes
    assert (boxes.label[0], boxes.confidence[0]) == ("cat", 0.5)


def test_missing_column_notes_list_unused_columns(tmp_path):
    notes = read_predictions(tmp_path, "t.csv", "image,x,y,w,h,Kind,Sure\na,1,2,3,4,cat,0.5\n").notes
    assert ["Kind, Sure" in note for note in notes] == [True, True]


ANNOTATED = {"previous_mappings": {"the annotations": COCO_IDS}}


def test_single_class_id_note_suggests_unknown_id():
    assert "pass `unknown_id=1`" in ClassIdResolver("file", "coco", Counter("11"), {}, **ANNOTATED).resolve_names()[1]


@pytest.mark.parametrize(
    ("format", "ids", "evidence", "expected"),
    [
        ("undetr", "15 81", {}, "person unknown"),
        ("unsniffer", "1 81", ANNOTATED, "person unknown"),
        ("yolo", "0 14 80", {"known_classes": T1}, "aeroplane person unknown"),
        ("yolo", "0 14 20", {"user_classes": T1}, "aeroplane person unknown"),
        ("yolo", "0 14 80", {}, "0 14 unknown"),
        ("yolo", "0 14 80", {"match_counts": Counter({("14", "person"): 30})}, "aeroplane person unknown"),
        (
            "yolo",
            "14 20",
            {"match_counts": Counter({("14", "person"): 30, ("20", "truck"): 2, ("20", "cup"): 9})},
            "person unknown",
        ),
        ("yolo", "14 20", {"match_counts": Counter({("14", "person"): 30, ("20", "truck"): 9})}, "person truck"),
        ("coco", "0 14 80", {"known_classes": T1, **ANNOTATED}, "aeroplane person unknown"),
        ("coco", "1 62 81", {"known_classes": T1, **ANNOTATED}, "person chair unknown"),
        ("coco", "1 62 91", ANNOTATED, "person chair unknown"),
        ("coco", "1 62 81", {"unknown_id": "81", **ANNOTATED}, "person chair unknown"),
        ("coco", "1 62 81", {"unknown_id": "none", **ANNOTATED}, "person chair sink"),
        ("coco", "1 8 47 62 80 81", ANNOTATED, "person truck cup chair toaster sink"),
        ("coco", "1 62 81", ANNOTATED, "could be 'sink'.*`unknown_id=81`"),
        ("coco", "1 3 80", {"known_classes": T1, **ANNOTATED}, "could be .*`classes`"),
        (
            "coco",
            "1 3 80",
            {"known_classes": T1, "match_counts": Counter({("1", "person"): 9}), **ANNOTATED},
            "person car unknown",
        ),
        ("yolo", "1 20", {"user_classes": T1}, "could be .*`first_id`"),
        ("yolo", "1 20", {"user_classes": T1, "first_id": 1}, "aeroplane tvmonitor"),
        (
            "yolo",
            "15",
            {"user_classes": T1, "match_counts": Counter({("15", "person"): 30})},
            "order looks wrong.*one higher",
        ),
        ("yolo", "0 5 7", {"user_classes": ("a", "b")}, "leave the ids 5, 7 without a name.*"),
    ],
)
def test_class_ids_are_resolved_or_raise_if_ambiguous(format, ids, evidence, expected):
    resolver = ClassIdResolver("file", format, Counter(ids.split()), {}, **evidence)
    if ".*" in expected:
        with pytest.raises(DualMemError, match=expected):
            resolver.resolve_names()
    else:
        assert " ".join(resolver.resolve_names()[0].get(key, key) for key in ids.split()) == expected


@pytest.mark.parametrize(
    ("name", "text"), [("c.txt", "a\r\nb c\n"), ("c.yaml", "names: {0: a, 1: b c}"), ("c.json", '["a", "b c"]')]
)
def test_classes_are_read_from_file(tmp_path, name, text):
    path = rewriting.save(tmp_path, {name: text}) / name
    assert (
        class_file.index_by_id(class_file.parse_classes(str(path)))
        == class_file.parse_classes("0=a, 1=b c")
        == {"0": "a", "1": "b c"}
    )
