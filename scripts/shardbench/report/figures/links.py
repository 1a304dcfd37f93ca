"""Bandwidth of each link by message size."""

import pandas as pd
import seaborn as sns
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, NullFormatter

from shardbench.report.cells import Cell
from shardbench.report.figures import drawing
from shardbench.report.tables import Tables


def draw(study: str, cells: list[Cell], tables: Tables) -> Figure | None:
    frame = pd.concat(cell.rows(tables.probes).assign(setting=cell.label) for cell in cells)
    frame = frame.dropna(subset="bytes_per_second").reset_index(drop=True)
    if frame.empty:
        return None
    figure, (axes,) = drawing.canvas(f"{study}: link bandwidth", cells, 1, 4.0)
    drawing.lines(
        axes,
        frame.assign(rate=frame["bytes_per_second"] / 1e9),
        x="size_bytes",
        y="rate",
        hue="link",
        **({"style": "setting", "markers": True} if len(cells) > 1 else {"marker": "o"}),
    )
    axes.set_xscale("log", base=4)
    axes.set(yscale="log", xlabel="message or file size", ylabel="GB/s")
    axes.xaxis.set_major_formatter(FuncFormatter(lambda size, _: _size(size)))
    axes.yaxis.set_major_formatter(FuncFormatter(lambda rate, _: f"{rate:g}"))
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_minor_formatter(NullFormatter())
    sns.move_legend(axes, "upper left", bbox_to_anchor=(1, 1))
    return figure


def _size(size: float) -> str:
    power = max(0, min(3, (int(size).bit_length() - 1) // 10))
    return f"{size / 1024**power:g} {('B', 'KiB', 'MiB', 'GiB')[power]}"
