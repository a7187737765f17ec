from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient


@pytest.mark.slow
def test_walkthrough_displays_figures_inline():
    notebook = nbformat.read(Path(__file__).parents[2] / "examples" / "walkthrough.ipynb", as_version=4)
    NotebookClient(notebook, timeout=600).execute()
    outputs = [output.get("data", {}) for cell in notebook.cells for output in cell.get("outputs", [])]
    assert sum("application/vnd.plotly.v1+json" in data for data in outputs) >= 12
    assert any("data:image/jpeg" in data.get("text/html", "") for data in outputs)
    assert "By a random check" in outputs[-1]["text/html"]
