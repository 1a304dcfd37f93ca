"""Step time against the bandwidth that a probe measured under the same label."""

import pandas as pd
import seaborn as sns
from matplotlib.figure import Figure
from matplotlib.ticker import FormatStrFormatter, LogLocator, NullFormatter

from shardbench.report.cells import Cell, cells, collective_bandwidth
from shardbench.report.figures import drawing
from shardbench.report.tables import Tables


def draw(study: str, groups: list[Cell], tables: Tables) -> Figure | None:
    runs = [
        run | {"label": None, "bandwidth": rate * 8 / 1e9}
        for cell in groups
        for run in cell.ok
        if run["label"] and run["step_seconds"] and (rate := collective_bandwidth(tables, run))
    ]
    if not runs:
        return None
    points = [
        (c.label, run["bandwidth"], run["step_seconds"]) for c in cells(runs) for run in c.runs
    ]
    figure, (axes,) = drawing.canvas(f"{study}: step time by network", groups, 1, 4.0)
    drawing.lines(
        axes,
        pd.DataFrame(points, columns=["run", "bandwidth", "seconds"]),
        x="bandwidth",
        y="seconds",
        hue="run",
        marker="o",
    )
    axes.set(
        xscale="log", xlabel="measured all-gather, Gbit/s", ylabel="seconds for a step", ylim=0
    )
    axes.xaxis.set_major_locator(LogLocator(subs=(1, 2, 3, 5)))
    axes.xaxis.set_major_formatter(FormatStrFormatter("%g"))
    axes.xaxis.set_minor_formatter(NullFormatter())
    sns.move_legend(axes, "upper right", title=None)
    return figure
