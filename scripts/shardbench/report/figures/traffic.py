"""Bytes between host and device in a step, against the size of the model."""

import pandas as pd
import seaborn as sns
from matplotlib.figure import Figure

from shardbench.report.cells import Cell
from shardbench.report.figures import drawing
from shardbench.report.tables import Tables

_DIRECTIONS = {"bytes_to_device": "to the device", "bytes_to_host": "to the host"}


def draw(study: str, cells: list[Cell], _tables: Tables) -> Figure | None:
    points = [
        (
            run["parameters"] * (4 if run["precision"] == "fp32" else 2) / 1e9,
            run[column] / 1e9,
            name,
        )
        for cell in cells
        for run in cell.ok
        for column, name in _DIRECTIONS.items()
        if run[column] is not None
    ]
    if not points:
        return None
    figure, (axes,) = drawing.canvas(f"{study}: traffic of mobius", cells, 1, 4.0)
    frame = pd.DataFrame(points, columns=["size", "moved", "way"])
    sns.scatterplot(
        frame, x="size", y="moved", hue="way", style="way", palette="colorblind", ax=axes
    )
    for times, dashes in ((1, ":"), (2, "--")):
        axes.axline(
            (0, 0),
            slope=times,
            color="0.5",
            ls=dashes,
            label=f"{times} \N{MULTIPLICATION SIGN} the weights",
        )
    axes.set(xlabel="the model's weights, GB", ylabel="GB in a step", xlim=0, ylim=0)
    axes.legend()
    return figure
