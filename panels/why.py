from typing import TYPE_CHECKING, Any

from fiftyone.operators import ExecutionContext, types

import fiftyone_dualmem as dm
from fiftyone_dualmem.core.errors import InvalidArgumentError
from fiftyone_dualmem.evaluation.reports.explanation import SIDES

from ..operators.form import add_message
from .base import OperatorRequiredError, RunPanel, add_columns, add_plot, add_row, add_text

if TYPE_CHECKING:
    from fiftyone_dualmem.storage.runs import Run


class Panel(RunPanel):
    title = "Why this box"
    icon = "help_outline"
    help = "A box's score against the threshold, and the calibration boxes that it most resembles."
    surfaces = "grid modal"

    on_change_selected = on_change_selected_labels = on_change_current_sample = RunPanel.refresh_panel

    def get_selected_box(self, ctx: ExecutionContext, run: "Run") -> str | None:
        """Return the id of the last selected box. In the grid, the panel's state keeps it across view changes."""
        selected = _list_selected_boxes(ctx)
        if not selected:
            return None if ctx.current_sample else ctx.panel.state.box
        field, label_id = selected[-1]
        is_prediction = field == run.pred_field
        stored_id = label_id if is_prediction else None
        if stored_id != ctx.panel.state.box:
            ctx.panel.state.box = stored_id
        if not is_prediction:
            raise InvalidArgumentError(
                f"This box is in {field!r}, which the filter does not score.",
                hint=f"Select an unknown box in {run.pred_field!r}.",
            )
        return label_id

    def render_run(self, ctx: ExecutionContext, page: types.Object, run: "Run") -> None:
        if run.budget is None:
            raise OperatorRequiredError("There is no filter yet.", "fit_filter", "Fit filter")
        if not (label_id := self.get_selected_box(ctx, run)):
            message = "Select an unknown box: select a patch in the grid, or click a box in an open image."
            add_message(page, "hint", types.Notice, message)
            if not ctx.view._is_patches and not ctx.current_sample:
                page.btn(
                    "patches", "Show the unknown boxes as patches", variant="contained", on_click=self.show_patches
                )
            return
        explanation = dm.explain_box(ctx.dataset, run.pred_field, label_id, key=run.key)
        self.add_headline(ctx, page, explanation.summary)
        top = add_row(page, "top", "170px minmax(0, 1fr)")
        _add_image(top, "box", explanation.render_thumbnail(), "The box")
        add_plot(top, "gauge", explanation.plot_gauge(), self.show_box)
        for side, title in SIDES.items():
            add_text(page, f"{side}_title", f"{title}, by cosine", strong=True)
            strip = add_columns(page, side, 96, gap=1)
            for n, (thumbnail, box) in enumerate(
                zip(explanation.render_neighbors(side), explanation.neighbors[side].attrs["id"], strict=True)
            ):
                cell = strip.grid(f"n{n}", gap=0)
                _add_image(
                    cell, "crop", thumbnail.uri, thumbnail.caption, operator=box and self.show_box, params={"box": box}
                )
                add_text(cell, "caption", thumbnail.caption)

    def show_patches(self, ctx: ExecutionContext) -> None:
        ctx.ops.set_view(dm.snapshot(ctx.view, key=self.get_run(ctx).key).select_unknowns())

    def show_box(self, ctx: ExecutionContext) -> None:
        box = ctx.params.get("box") or ctx.panel.state.box
        ctx.ops.set_view(dm.snapshot(ctx.view, key=self.get_run(ctx).key).select_box(box))


def _list_selected_boxes(ctx: ExecutionContext) -> list[tuple[str, str]]:
    """Return the field and id of each selected box, latest last. While an image is open, only its boxes count."""
    selected = []
    if field := getattr(ctx.view, "patches_field", None):  # a patch has the id of its box
        patches = [ctx.current_sample] if ctx.current_sample else ctx.selected
        selected += [(field, patch) for patch in patches]
    for label in ctx.selected_labels:
        if not ctx.current_sample or label["sample_id"] == ctx.current_sample:
            selected.append((label["field"], label["label_id"]))
    return selected


def _add_image(page: types.Object, name: str, uri: str, alt_text: str, **click: Any) -> None:
    page.str(name, default=uri, view=types.ImageView(width="100%", alt=alt_text, **click))
