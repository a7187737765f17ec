from typing import TYPE_CHECKING

from fiftyone.operators import ExecutionContext, types

from ..operators.form import add_table
from .base import RunPanel, add_text

if TYPE_CHECKING:
    from fiftyone_dualmem.storage.runs import Run


class Panel(RunPanel):
    title = "Methods"
    icon = "leaderboard"
    help = "This filter and the paper's baselines and critics. Click a bar to see the novel boxes that it suppresses."
    all_boxes = True

    def render_run(self, ctx: ExecutionContext, page: types.Object, run: "Run") -> None:
        snapshot = self.get_filter_snapshot(ctx, run)
        if (comparison := snapshot.get_method_comparison()) is None:
            message = "The methods have not been compared on this view yet."
            return self.add_operator_prompt(page, "pending", message, "compare_methods", "Compare methods")
        self.add_headline(ctx, page, comparison.finding, snapshot.caveat)
        add_text(page, "as_applied", comparison.as_applied)
        self.add_plots(page, comparison.figures())
        add_table(page, "table", comparison.headers, comparison.rows())
        page.btn(
            "more",
            "Add a critic",
            variant="outlined",
            on_click=self.open_operator,
            params={"operator": "compare_methods"},
        )
