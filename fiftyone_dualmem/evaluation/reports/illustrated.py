"""Results that have figures as well as a table."""

import sys
import tempfile
import webbrowser
from pathlib import Path

from fiftyone_dualmem.core.tabular import TabularResult
from fiftyone_dualmem.evaluation.reports.figures.style import Figure
from fiftyone_dualmem.evaluation.reports.templates import render


class FigureResult(TabularResult):
    def figures(self) -> dict[str, Figure]:
        """Return Plotly figures by name, as dictionaries that `plotly.graph_objects.Figure` accepts."""
        raise NotImplementedError

    def to_html(self) -> str:
        """Return a self-contained HTML page."""
        return render("page.html", result=self)

    def _ipython_display_(self) -> None:
        import plotly.io
        from IPython.display import HTML, display

        display(HTML(self._repr_html_()))
        for figure in self.figures().values():
            plotly.io.show(figure)

    def show(self) -> None:
        """Display the result: inline in a notebook, and otherwise in the browser."""
        if "ipykernel" in sys.modules:
            return self._ipython_display_()
        print(self)
        path = Path(tempfile.mkdtemp(prefix="dualmem-")) / "figures.html"
        path.write_text(self.to_html(), encoding="utf-8")
        print(f"Figures: {path}")
        webbrowser.open(path.as_uri())
