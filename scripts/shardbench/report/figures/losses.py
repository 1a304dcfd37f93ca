"""The training loss by step."""

import pandas as pd
import seaborn as sns
from matplotlib.figure import Figure

from shardbench.report.cells import Cell
from shardbench.report.figures import drawing
from shardbench.report.tables import Tables

_MOST_IN_A_LEGEND = 16


def draw(study: str, cells: list[Cell], tables: Tables) -> Figure | None:
    steps = tables.steps.query("phase == 'train' and rank == 0")
    frame = pd.concat(
        [cell.rows(steps).assign(run=cell.label) for cell in cells], ignore_index=True
    )
    if frame.empty:
        return None
    figure, (axes,) = drawing.canvas(f"{study}: loss", cells, 1, 4.0)
    named = len(cells) <= _MOST_IN_A_LEGEND
    # Exact engines share a curve, so each also gets its own dashes.
    drawing.lines(
        axes,
        frame,
        x="step",
        y="loss",
        hue="run",
        style="run" if named else None,
        legend=named,
    )
    axes.set(ylabel="loss, nats for each target")
    axes.locator_params(axis="x", integer=True)
    if named:
        sns.move_legend(axes, "upper left", bbox_to_anchor=(1, 1), title=None)
    return figure
