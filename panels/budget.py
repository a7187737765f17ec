import threading
from dataclasses import replace
from typing import TYPE_CHECKING

from fiftyone.operators import ExecutionContext, types

import fiftyone_dualmem as dm
from fiftyone_dualmem.core.errors import format_percent
from fiftyone_dualmem.core.hashing import hash_values
from fiftyone_dualmem.evaluation.reports.report import BUDGET_FIGURES, MetricRow

from .base import RunPanel, add_columns, add_text, show_notification

if TYPE_CHECKING:
    from fiftyone_dualmem.storage.runs import Run

_APPLY_LOCK = threading.Lock()
"""The second click of a double click waits for the first, and is then a no-op."""

# Each slider step has a label, and only the active one is visible, so the preview needs no server request.
_SLIDER_STYLE = {
    "mt": 3,
    "mb": -1,
    "& .MuiSlider-mark": {"display": "none"},
    "& .MuiSlider-markLabel": {"display": "none", "whiteSpace": "normal", "lineHeight": 1.2, "pointerEvents": "none"},
    "& .MuiSlider-markLabelActive": {"display": "block", "left": "0 !important", "transform": "none"},
}


class Panel(RunPanel):
    title = "Budget"
    icon = "tune"
    help = "The effect of each budget of suppressed novel boxes. Click a bar, bin or point to see its boxes."
    all_boxes = True

    def render_run(self, ctx: ExecutionContext, page: types.Object, run: "Run") -> None:
        snapshot = self.get_filter_snapshot(ctx, run)
        applied_report = snapshot.report
        assert applied_report.filter
        applied_alpha = round(applied_report.filter.alpha, 4)
        slider_percent = ctx.panel.state.get(_get_slider_name(run))
        alpha = round(slider_percent / 100, 4) if slider_percent else applied_alpha
        _add_slider(page, _get_slider_name(run), applied_alpha, snapshot.budget_descriptions)
        is_applied = alpha == applied_alpha
        report = (
            applied_report if is_applied else replace(applied_report, filter=applied_report.filter.with_alpha(alpha))
        )
        assert report.filter
        self.add_headline(ctx, page, report.summary if is_applied else report.preview, snapshot.caveat)
        if is_applied:
            page.btn("apply", f"{format_percent(alpha)} is applied", variant="contained", disabled=True)
        else:
            label = f"Apply {format_percent(alpha)} to the dataset, in place of {format_percent(applied_alpha)}"
            page.btn("apply", label, variant="contained", on_click=self.apply_budget, params={"alpha": alpha})
        tiles = add_columns(page, "measures", 130, gap=1)
        for metric in report.list_metric_rows():
            _add_metric_tile(tiles, metric)
        add_text(page, "promise", report.filter.summary)
        # One figure at a time: the browser redraws every figure on the page for each move of the slider.
        figure_name = ctx.panel.state.figure or "trade_off"
        if figures := report.plot_budget([figure_name]):
            tabs = types.TabsView(choices=[types.Choice(name, label=label) for name, label in BUDGET_FIGURES.items()])
            page.enum("figure", list(BUDGET_FIGURES), default=figure_name, view=tabs)
            self.add_plots(page, figures)

    def apply_budget(self, ctx: ExecutionContext) -> None:
        alpha = ctx.params["alpha"]
        with _APPLY_LOCK:
            run = self.get_run(ctx)
            if run.budget and run.budget.alpha == alpha:
                return
            with dm.lock(ctx.dataset.name, wait=False):
                result = dm.change_budget(ctx.dataset, alpha, key=run.key)
            ctx.panel.state.set(_get_slider_name(run), None)
            show_notification(ctx, result.summary, "success")
            self.reload_grid(ctx)


def _get_slider_name(run: "Run") -> str:
    """Return a state key that is unique to the run and its budget, so that changing either resets the slider."""
    return f"percent_{hash_values(run.key, run.budget and run.budget.hash_key)}"


def _add_slider(page: types.Object, name: str, applied_alpha: float, descriptions: dict[float, str]) -> None:
    marks = [{"value": round(100 * step, 2), "label": label} for step, label in descriptions.items()]
    settings = {"sx": _SLIDER_STYLE, "marks": marks, "track": False}
    view = types.SliderView(
        label="Budget (alpha): the maximum fraction of novel boxes to suppress",
        label_position="top",
        value_precision=1,
        value_format="% ",  # a bare "%" would be read as a fraction of the slider's length
        view_multiple_of=0.5,
        componentsProps={"slider": settings},
    )
    page.float(name, min=0.5, max=max(50, 100 * applied_alpha), default=round(100 * applied_alpha, 2), view=view)


def _add_metric_tile(tiles: types.Object, metric: MetricRow) -> None:
    estimate = metric.filtered
    tile = tiles.grid(metric.name, gap=0, pad=1, variant="outline")
    large = {"label": {"sx": {"fontSize": "1.5rem"}}}
    tile.view(
        "value", types.Header(label=metric.format_value(estimate.value) if estimate else "-", componentsProps=large)
    )
    add_text(tile, "words", metric.label)
    if estimate:
        tile.view("counts", types.Header(caption=metric.format_counts(estimate)))
        tile.view("interval", types.Header(caption=f"95%: {metric.format_interval(estimate)}"))
    if metric.raw:
        tile.view("raw", types.Header(caption=f"unfiltered: {metric.format_value(metric.raw.value)}"))
