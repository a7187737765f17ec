"""The panels' base class: run selection, prompts for missing prerequisites, and clickable figures."""

from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

import fiftyone as fo
import fiftyone.operators as foo
from fiftyone.operators import ExecutionContext, types

import fiftyone_dualmem as dm
from fiftyone_dualmem.core.defaults import DEFAULT_KEY, MAX_SELECTED_BOXES
from fiftyone_dualmem.core.errors import (
    DualMemError,
    MissingPrerequisiteError,
    format_count,
)
from fiftyone_dualmem.evaluation.reports.figures.style import Figure
from fiftyone_dualmem.evaluation.reports.selections import BoxQuery
from fiftyone_dualmem.plugin import NAME

from ..operators.form import add_message
from ..operators.messages import format_app_message

if TYPE_CHECKING:
    from fiftyone_dualmem.evaluation.api.snapshot import Snapshot
    from fiftyone_dualmem.storage.runs import Run

_STORE_NAME = "fiftyone-dualmem-panels"  # the dataset's execution store, which holds the run that a new panel opens


class OperatorRequiredError(MissingPrerequisiteError):
    """The panel has nothing to show until `operator` has run."""

    def __init__(self, message: str, operator: str, button: str) -> None:
        super().__init__(message)
        self.operator = operator
        self.button = button


def add_columns(page: types.Object, name: str, width: int, gap: float = 2) -> types.Object:
    """Add a grid with as many columns of at least `width` pixels as fit."""
    style = {"display": "grid", "gridTemplateColumns": f"repeat(auto-fit, minmax(min({width}px, 100%), 1fr))"}
    return page.grid(name, gap=gap, componentsProps={"grid": {"sx": style}, "item": {"sx": {"minWidth": 0}}})


def add_row(page: types.Object, name: str, widths: str) -> types.Object:
    return page.grid(name, gap=2, componentsProps={"grid": {"sx": {"display": "grid", "gridTemplateColumns": widths}}})


def add_text(page: types.Object, name: str, text: str, strong: bool = False) -> None:
    """Add plain text. In Markdown, a class name could format the page."""
    text = format_app_message(text)
    page.view(name, types.Header(label=text) if strong else types.Header(description=text))


def show_notification(ctx: ExecutionContext, message: str, variant: str = "info") -> None:
    ctx.ops.notify(format_app_message(message), variant=variant)


def refresh_grid(ctx: ExecutionContext) -> bool:
    """Regenerate the grid's patches view if its boxes have changed. Return whether the grid was reloaded."""
    overview = dm.overview(ctx.view)
    if not ctx.view._is_generated or overview.lock_owner or not overview.renew_patches():
        return False
    ctx.ops.reload_dataset()
    return True


def _iterate_panels(space: fo.Space | fo.Panel | None) -> Iterator[fo.Panel]:
    if isinstance(space, fo.Panel):
        yield space
    elif space is not None:
        for child in space.children:
            yield from _iterate_panels(child)


class RunPanel(foo.Panel):
    title: str
    icon: str
    help: str
    surfaces = "grid"
    all_boxes = False  # whether its figures count the boxes that the view hides

    def render_run(self, ctx: ExecutionContext, page: types.Object, run: "Run") -> None:
        raise NotImplementedError

    @property
    def config(self) -> foo.PanelConfig:
        name = f"dualmem_{type(self).__module__.rpartition('.')[2]}"
        return foo.PanelConfig(name, self.title, help_markdown=self.help, icon=self.icon, surfaces=self.surfaces)

    def refresh_panel(self, ctx: ExecutionContext) -> None:
        """Do nothing: FiftyOne renders the panel again after each event that has a handler."""

    # `on_change` fires as soon as an input changes. An input's own handler is debounced by 250 ms.
    on_change = on_change_view = on_change_dataset = refresh_panel

    def on_load(self, ctx: ExecutionContext) -> None:
        if ctx.panel.state.run:  # as a run's workspace sets it
            ctx.store(_STORE_NAME).set("run", ctx.panel.state.run)
        refresh_grid(ctx)

    def reload_grid(self, ctx: ExecutionContext) -> None:
        if not refresh_grid(ctx):
            ctx.ops.reload_dataset()

    def execute(self, ctx: ExecutionContext) -> None:
        """Show a handler's error as a notification, and drop its result. Either would render as a traceback."""
        try:
            super().execute(ctx)
        except DualMemError as error:
            show_notification(ctx, str(error), "error")
            ctx.ops.show_panel_output(self.render(ctx))

    def choose_run(self, ctx: ExecutionContext) -> None:
        """Select the run in all open panels, and in those that open later."""
        key = ctx.params["value"]
        ctx.store(_STORE_NAME).set("run", key)
        for panel in _iterate_panels(ctx.spaces):
            if panel.type.startswith("dualmem_") and panel.component_id != ctx.panel_id:
                ctx.ops.patch_panel_state({"run": key}, panel_id=panel.component_id)

    def render(self, ctx: ExecutionContext) -> types.Property:
        page = types.Object()
        try:
            self.render_run(ctx, page, self.get_run(ctx, page))
        except OperatorRequiredError as error:
            self.add_operator_prompt(page, "missing", str(error), error.operator, error.button)
        except DualMemError as error:
            add_message(page, "problem", types.Notice, str(error))
        style = {"grid": {"sx": {"gridTemplateColumns": "minmax(0, 1fr)"}}}
        return types.Property(page, view=types.GridView(gap=2, pad=2, componentsProps=style))

    def get_run(self, ctx: ExecutionContext, page: types.Object | None = None) -> "Run":
        """Return the selected run. With several runs, add a dropdown to `page`."""
        overview = dm.overview(ctx.dataset)
        stored_runs = overview.runs
        if not (keys := list(stored_runs)):
            if overview.detection_fields:
                raise OperatorRequiredError("The unknown boxes are not tagged yet.", "run", "Run everything")
            raise OperatorRequiredError("This dataset has no boxes yet.", "import_predictions", "Import predictions")
        if len(keys) == 1:
            return stored_runs[keys[0]]
        preferred_keys = (ctx.panel.state.run, ctx.store(_STORE_NAME).get("run"), DEFAULT_KEY, keys[0])
        key = next(key for key in preferred_keys if key in keys)
        if page is not None:
            view = types.Dropdown(choices=[types.Choice(key, label=key) for key in keys])
            page.enum("run", keys, label="Run", default=key, view=view, on_change=self.choose_run)
        return stored_runs[key]

    def get_snapshot(self, ctx: ExecutionContext, run: "Run") -> "Snapshot":
        """Return a snapshot of the current view or, while the grid shows a figure's selection, of its source view."""
        if run.gt_field is None:
            raise OperatorRequiredError("This run has no ground truth yet.", "tag_unknowns", "Tag unknowns")
        snapshot = dm.snapshot(ctx.view, key=run.key, all_boxes=self.all_boxes)
        if snapshot.stale_tags:
            boxes = format_count(snapshot.stale_tags, "box")
            raise OperatorRequiredError(
                f"The tags of {boxes} are missing or out of date.", "tag_unknowns", "Tag unknowns"
            )
        return snapshot

    def get_filter_snapshot(self, ctx: ExecutionContext, run: "Run") -> "Snapshot":
        """Return a snapshot, for a panel that needs a filter and its up-to-date results."""
        snapshot = self.get_snapshot(ctx, run)
        try:
            stale_count = snapshot.stale_marks
        except DualMemError:
            message = "The filter was fitted for other settings." if run.budget else "There is no filter yet."
            raise OperatorRequiredError(message, "fit_filter", "Fit filter") from None
        if stale_count:
            raise OperatorRequiredError(
                f"The filter results of {format_count(stale_count, 'box')} are missing or out of date.",
                "apply_filter",
                "Apply filter",
            )
        return snapshot

    def add_operator_prompt(self, page: types.Object, name: str, message: str, operator: str, button: str) -> None:
        add_message(page, name, types.Notice, message)
        page.btn(
            f"{name}_button", button, variant="contained", on_click=self.open_operator, params={"operator": operator}
        )

    def open_operator(self, ctx: ExecutionContext) -> None:
        keys = dm.overview(ctx.dataset).runs
        params = {"key": self.get_run(ctx).key} if len(keys) > 1 else {}
        ctx.prompt(f"{NAME}/{ctx.params['operator']}", params=params, on_success=self.refresh_panel)

    def add_plots(self, page: types.Object, figures: dict[str, Figure]) -> None:
        grid = add_columns(page, "plots", 380)
        for name, figure in figures.items():
            add_plot(grid, name, figure, self.select_boxes)

    def add_headline(self, ctx: ExecutionContext, page: types.Object, summary: str, caveat: str = "") -> None:
        """Add the panel's summary and one button, so that the figures do not move when the button changes."""
        top = add_row(page, "headline", "minmax(0, 1fr) auto")
        add_text(top, "summary", summary, strong=True)
        if dm.overview(ctx.view).is_panel_selection:
            top.btn("unpick", "Show all", icon="undo", variant="outlined", on_click=self.clear_selection)
        else:
            top.btn("refresh", "Refresh", icon="refresh", variant="outlined", on_click=self.reload_grid)
        if caveat:
            add_text(page, "caveat", caveat)

    def select_boxes(self, ctx: ExecutionContext) -> None:
        if not ctx.params.get("id"):
            return
        view, total = self.get_snapshot(ctx, self.get_run(ctx)).select_boxes(BoxQuery.from_json(ctx.params["id"]))
        if not total:
            show_notification(ctx, "There are no such boxes.")
            return
        if total > MAX_SELECTED_BOXES and len(view) < total:
            show_notification(ctx, f"Showing the first {MAX_SELECTED_BOXES:,} of {total:,} boxes.")
        ctx.ops.set_view(view)

    def clear_selection(self, ctx: ExecutionContext) -> None:
        source_view = dm.overview(ctx.view).get_source_view().view()
        if source_view._all_stages:
            ctx.ops.set_view(source_view)
        else:
            ctx.ops.clear_view()


def add_plot(page: types.Object, name: str, figure: Figure, on_click: Callable[[ExecutionContext], None]) -> None:
    layout = {**figure["layout"], "font": {"size": 12}, "dragmode": False}
    layout["legend"] = {**layout["legend"], "bgcolor": "rgba(0,0,0,0)"}
    config = {"displayModeBar": False, "scrollZoom": False, "responsive": True}
    component_props = {"container": {"data-cy": f"dualmem-{name}"}}
    size = f"{layout['height']}px"
    page.plot(
        name,
        data=figure["data"],
        layout=layout,
        config=config,
        height=size,
        on_click=on_click,
        componentsProps=component_props,
    )
