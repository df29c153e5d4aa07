"""The pictures in the manual."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Patch

Figures = Mapping[str, float]


def draw_step(results: Mapping[str, Mapping[str, Figures]], path: Path) -> None:
    figure = Figure((11, 3), layout="constrained")
    for axes, shape in zip(figure.subplots(1, 2, sharex=True), results["warm"]):
        warm, cold = (
            {name: seconds * 1e3 for name, seconds in results[store][shape].items()}
            for store in ("warm", "cold")
        )
        _paired_bars(axes, warm, cold, "{:,.0f} ms", ours="dataproto")
        axes.set_title(f"One training step's traffic, {shape} rows")
    _save(figure, ("warm object store", "cold object store"), path)


def draw_stream(results: Mapping[str, Figures], path: Path) -> None:
    figure = Figure((8, 3.8), layout="constrained")
    axes = figure.subplots()
    _paired_bars(axes, results["measured"], results["on paper"], "{:.2f}", ours="ahead")
    axes.set_title("Steps a second, with long-tailed generation")
    _save(figure, ("measured", "on paper"), path)


def _paired_bars(axes: Axes, main: Figures, pale: Figures, label: str, ours: str) -> None:
    """Two bars a name, in colour where the name begins with `ours`."""
    places = np.arange(len(main))
    colors = ["C0" if name.startswith(ours) else "gray" for name in main]
    for figures, shift, alpha in ((main, -0.2, 1), (pale, 0.2, 0.35)):
        bars = axes.barh(places + shift, list(figures.values()), 0.38, color=colors, alpha=alpha)
        axes.bar_label(bars, fmt=label, padding=3)
    axes.set(yticks=places, yticklabels=list(main), xticks=[], xmargin=0.2)
    axes.invert_yaxis()
    axes.spines[["top", "right", "bottom"]].set_visible(False)


def _save(figure: Figure, labels: tuple[str, str], path: Path) -> None:
    patches = [Patch(color="gray", alpha=alpha, linewidth=0) for alpha in (1, 0.35)]
    figure.legend(patches, labels, loc="outside lower center", ncols=2, frameon=False)
    figure.savefig(path, dpi=100)
