from typing import TYPE_CHECKING

from fiftyone.operators import ExecutionContext, types

from fiftyone_dualmem.core.errors import format_names
from fiftyone_dualmem.evaluation.reports.figures import probe_figures

from ..operators.form import add_message, add_table
from .base import RunPanel

if TYPE_CHECKING:
    from fiftyone_dualmem.storage.runs import Run


class Panel(RunPanel):
    title = "Separability"
    icon = "compare_arrows"
    help = "How well each signal separates novel objects from background. Click a bar, bin or point to see its boxes."

    def render_run(self, ctx: ExecutionContext, page: types.Object, run: "Run") -> None:
        snapshot = self.get_snapshot(ctx, run)
        diagnosis = snapshot.get_diagnosis()
        self.add_headline(ctx, page, diagnosis.summary, snapshot.caveat)
        if diagnosis.pending:
            add_message(
                page,
                "pending",
                types.Notice,
                f"{format_names(diagnosis.pending)} has not been probed on this view yet.",
            )
            page.btn("probe", "Probe it", variant="contained", on_click=self.fit_probes)
        elif not run.critics:
            message = "Box embeddings usually separate the two much better than the confidence."
            self.add_operator_prompt(page, "embed", message, "compute_embeddings", "Compute embeddings")
        add_table(page, "table", diagnosis.headers, diagnosis.rows())
        self.add_plots(page, probe_figures.plot_probes(diagnosis.probes))

    def fit_probes(self, ctx: ExecutionContext) -> None:
        self.get_snapshot(ctx, self.get_run(ctx)).get_diagnosis(compute=True)
