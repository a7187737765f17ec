"""Figures of how well each signal separates novel objects from background."""

from itertools import cycle

import numpy as np

from fiftyone_dualmem.core.matching import TAGS
from fiftyone_dualmem.evaluation.metrics.probes import Probe
from fiftyone_dualmem.evaluation.reports.figures.style import (
    COLORS,
    SERIES,
    Figure,
    escape_text,
    make_axis,
    make_figure,
    make_unbounded_bins,
)
from fiftyone_dualmem.evaluation.reports.selections import BoxQuery


def plot_probes(probes: dict[str, Probe]) -> dict[str, Figure]:
    if not probes:
        return {}
    histograms = {f"histogram_{name}": _plot_histogram(name, probe) for name, probe in probes.items()}
    return {"separability": _plot_separability(probes), "roc": _plot_roc(probes), **histograms}


def _plot_separability(probes: dict[str, Probe]) -> Figure:
    def make_trace(name: str, color: str, tag: str, values: list[float]) -> Figure:
        return {
            "type": "bar",
            "name": name,
            "x": list(map(escape_text, probes)),
            "y": values,
            # A click selects a signal's errors: boxes beyond the median score of the opposite class.
            "ids": [
                str(BoxQuery(tag, score=_get_error_range(probe, tag), probe=signal)) for signal, probe in probes.items()
            ],
            "texttemplate": "%{y:.2f}",
            "textposition": "inside",
            "insidetextanchor": "start",
            "marker": {"color": color},
            "hovertemplate": f"%{{x}}: %{{y:.3f}}. Click for the {TAGS[tag]} boxes that it misranks<extra></extra>",
        }

    auroc = make_trace("AUROC (higher is better)", SERIES[1], "pos", [probe.auroc for probe in probes.values()])
    auroc["error_y"] = {"array": [probe.spread for probe in probes.values()], "color": SERIES[0]}
    overlap = make_trace("overlap, OVL (lower is better)", SERIES[3], "neg", [probe.ovl for probe in probes.values()])
    return make_figure(
        "Novel objects against background", [auroc, overlap], make_axis(type="category"), make_axis(range=[0, 1.05])
    )


def _get_error_range(probe: Probe, tag: str) -> tuple[float | None, float | None]:
    opposite_median = float(np.nanmedian(probe.scores[probe.is_novel != (tag == "pos")]))
    return (None, opposite_median) if tag == "pos" else (opposite_median, None)


def _plot_roc(probes: dict[str, Probe]) -> Figure:
    traces = []
    for (name, probe), color in zip(probes.items(), cycle(SERIES)):
        is_scored = np.isfinite(probe.scores)
        thresholds = np.unique(np.quantile(probe.scores[is_scored], np.linspace(0, 1, 41)))[::-1]
        is_kept = probe.scores[:, None] >= thresholds
        x = is_kept[is_scored & ~probe.is_novel].mean(axis=0).tolist()
        y = is_kept[is_scored & probe.is_novel].mean(axis=0).tolist()
        traces.append(
            {
                "type": "scatter",
                "mode": "lines+markers",
                "name": escape_text(name),
                "x": x,
                "y": y,
                "ids": [str(BoxQuery(score=(threshold, None), probe=name)) for threshold in thresholds.tolist()],
                "line": {"color": color},
                "marker": {"size": 4},
                "hovertemplate": "keeps %{y:.0%} of novel boxes and %{x:.0%} of background<extra></extra>",
            }
        )
    x_axis = make_axis("background kept", tickformat=".0%")
    y_axis = make_axis("novel boxes kept", tickformat=".0%")
    return make_figure("Receiver operating characteristic (ROC)", traces, x_axis, y_axis)


def _plot_histogram(name: str, probe: Probe) -> Figure:
    edges, *histograms = probe.compute_histograms()
    traces = [
        {
            "type": "bar",
            "name": TAGS[tag],
            "x": ((edges[1:] + edges[:-1]) / 2).tolist(),
            "y": fractions.tolist(),
            "width": float(edges[1] - edges[0]),
            "ids": [str(BoxQuery(tag, score=span, probe=name)) for span in make_unbounded_bins(edges)],
            "marker": {"color": COLORS[tag], "opacity": 0.6},
            "hovertemplate": f"{TAGS[tag]}: %{{y:.1%}}<extra></extra>",
        }
        for tag, fractions in zip(("pos", "neg"), histograms, strict=True)
    ]
    title = f"{escape_text(name)}: {probe.ovl:.0%} overlap"
    return make_figure(
        title, traces, make_axis("higher is more like a novel object"), make_axis(tickformat=".0%"), barmode="overlay"
    )
