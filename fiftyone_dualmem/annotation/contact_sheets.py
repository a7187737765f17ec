"""The queue as contact sheets, one for each group."""

from collections import Counter
from dataclasses import dataclass

import numpy as np

from fiftyone_dualmem.core.boxes import Boxes
from fiftyone_dualmem.core.errors import format_count
from fiftyone_dualmem.core.tabular import TabularResult
from fiftyone_dualmem.evaluation.reports.templates import render
from fiftyone_dualmem.evaluation.reports.thumbnails import Thumbnail, render_crop, to_data_uri


@dataclass(frozen=True, repr=False)
class ContactSheets(TabularResult):
    boxes: Boxes  # in rank order, labeled with their group titles, and with `rank` and `group_order`

    headers = ("Group (? marks a suggested name)", "Boxes")

    @property
    def summary(self) -> str:
        return f"The queue has {format_count(len(self.boxes), 'box')} in {format_count(len(self.rows()), 'group')}."

    def rows(self) -> list[tuple[object, ...]]:
        order = np.argsort([group_index or 0 for group_index in self.boxes.attrs["group_order"]], kind="stable")
        return list(Counter(self.boxes.label[order]).items())

    def html(self) -> str:
        boxes = self.boxes
        sheets: dict[str, list[Thumbnail]] = {str(title): [] for title, _ in self.rows()}
        for row, (title, rank) in enumerate(zip(boxes.label, boxes.attrs["rank"], strict=True)):
            if crop := render_crop(boxes, row):
                sheets[title].append(
                    Thumbnail(to_data_uri(crop), f"Rank {rank}", boxes.images.name[boxes.image_index[row]])
                )
        return render("queue.html", result=self, sheets=sheets)
