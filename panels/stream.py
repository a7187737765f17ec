from typing import TYPE_CHECKING

from fiftyone.operators import ExecutionContext, types

from fiftyone_dualmem.evaluation.reports.figures import stream_figures

from .base import RunPanel

if TYPE_CHECKING:
    from fiftyone_dualmem.storage.runs import Run


class Panel(RunPanel):
    title = "Unknown stream"
    icon = "stacked_bar_chart"
    help = "The detector's unknown boxes, by their match to the ground truth. Click a bar to see its boxes."

    def render_run(self, ctx: ExecutionContext, page: types.Object, run: "Run") -> None:
        snapshot = self.get_snapshot(ctx, run)
        self.add_headline(ctx, page, snapshot.decomposition.summary, snapshot.caveat)
        self.add_plots(page, stream_figures.plot_stream(snapshot.decomposition.boxes))
