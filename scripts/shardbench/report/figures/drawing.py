"""The look that all figures share."""

import textwrap
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from statistics import median
from typing import Any

import matplotlib as mpl
import pandas as pd
import seaborn as sns
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from shardbench.files import atomic
from shardbench.report.cells import Cell, hardware

PALETTE = sns.color_palette("colorblind")
WIDTH = 9.0
_FAULT = PALETTE[3]
_LARGEST_HEIGHT = 150.0
_STYLE = {
    "pdf.fonttype": 42,
    "font.sans-serif": ["DejaVu Sans"],
    "text.parse_math": False,  # labels hold users' text
    "legend.frameon": False,
}


@contextmanager
def style() -> Iterator[None]:
    with sns.axes_style("whitegrid"), sns.plotting_context("paper"), mpl.rc_context(_STYLE):  # type: ignore[arg-type]
        yield


def canvas(
    title: str, cells: Sequence[Cell], panels: int, height: float, **sharing: Any
) -> tuple[Figure, list[Axes]]:
    figure = Figure(figsize=(WIDTH, min(height, _LARGEST_HEIGHT)), layout="constrained")
    machine = hardware([run for cell in cells for run in cell.runs])
    figure.suptitle(textwrap.fill(f"{title} ({machine})" if machine else title, 110))
    return figure, list(figure.subplots(1, panels, squeeze=False, **sharing)[0])


def _labels(cells: Sequence[Cell]) -> list[str]:
    return [textwrap.fill(cell.label, 48) for cell in cells]


def bar_canvas(title: str, cells: Sequence[Cell], panels: int) -> tuple[Figure, list[Axes]]:
    """Panels side by side, with one row for each cell."""
    lines = max(label.count("\n") for label in _labels(cells)) + 1
    height = 1.3 + len(cells) * (0.2 + 0.14 * lines)
    return canvas(title, cells, panels, height, sharey=True)


def bars(axes: Axes, cells: Sequence[Cell], samples: Sequence[Sequence[float]], unit: str) -> None:
    """The median of each cell's samples with their quartiles, or a mark for why it has none."""
    frame = pd.DataFrame(
        [(row, value) for row, values in enumerate(samples) for value in values],
        columns=["row", "value"],
    )
    if frame.empty:
        axes.set_xticks([])
    else:
        sns.barplot(
            frame,
            x="value",
            y="row",
            order=range(len(cells)),
            orient="y",
            estimator="median",
            errorbar=("pi", 50),
            color=PALETTE[0],
            width=0.6,
            err_kws={"linewidth": 1.2},
            ax=axes,
        )
    for row, (cell, values) in enumerate(zip(cells, samples, strict=True)):
        text = [number(median(values))] if values else []
        text += [f"\N{BALLOT X} {cell.faults}"] if cell.faults else []
        axes.annotate(
            "  ".join(text),
            (pd.Series(values).quantile(0.75) if values else 0, row),
            xytext=(4, 0),
            textcoords="offset points",
            va="center",
            color=_FAULT if cell.faults else "0.15",
            fontsize="small",
        )
    axes.set_yticks(range(len(cells)), _labels(cells))
    largest = 1 if frame.empty else frame.groupby("row")["value"].quantile(0.75).max()
    axes.set(xlabel=unit, ylabel="", ylim=(len(cells) - 0.5, -0.5), xlim=(0, 1.25 * largest))
    if not frame.empty:
        axes.locator_params(axis="x", nbins=4)
    axes.grid(visible=False, axis="y")


def lines(axes: Axes, frame: pd.DataFrame, **mapping: Any) -> None:
    """A line through the medians of each group, with their quartiles as a band."""
    sns.lineplot(
        frame, palette="colorblind", estimator="median", errorbar=("pi", 50), ax=axes, **mapping
    )


def ceilings(axes: Axes, values: Sequence[float | None], name: str, dashes: str = "--") -> None:
    """A line across each row that has a ceiling."""
    known = {row: value for row, value in enumerate(values) if value is not None}
    if not known:
        return
    levels = list(known.values())
    label = f"{name}: {number(levels[0])}" if len(set(levels)) == 1 else name
    tops, bottoms = [row - 0.5 for row in known], [row + 0.5 for row in known]
    axes.vlines(levels, tops, bottoms, colors="0.2", linestyles=dashes, label=label)  # type: ignore[arg-type]
    axes.set_xlim(0, max(axes.get_xlim()[1], 1.08 * max(levels)))
    axes.legend(loc="lower center", bbox_to_anchor=(0.5, 1), ncols=2, borderaxespad=0.1)


def number(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def save(figure: Figure, stem: Path) -> None:
    for suffix, metadata in (("pdf", {"CreationDate": None}), ("png", {})):
        with atomic(stem.with_name(f"{stem.name}.{suffix}")) as temporary:
            figure.savefig(temporary, format=suffix, dpi=150, metadata=metadata)
