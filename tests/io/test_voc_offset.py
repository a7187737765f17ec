"""VOC counts pixels from 1, and Label Studio's VOC export from 0."""

import pytest

from fiftyone_dualmem.io.codecs import voc_xml


@pytest.mark.parametrize(("owner", "expected_box"), [("Label Studio", [4, 6, 20, 30]), ("other", [3, 5, 20, 30])])
def test_pixel_offset_depends_on_writer(tmp_path, owner, expected_box):
    box = "<bndbox><xmin>4</xmin><ymin>6</ymin><xmax>20</xmax><ymax>30</ymax></bndbox>"
    content = f"<annotation><owner><name>{owner}</name></owner><object><name>fish</name>{box}</object></annotation>"
    (tmp_path / "one.xml").write_text(content)
    assert voc_xml.read_boxes(tmp_path).boxes.xyxy.tolist() == [expected_box]
