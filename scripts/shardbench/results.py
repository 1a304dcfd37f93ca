"""A report's tables and figures, for a notebook. It imports no torch. See docs/reports.md."""

from functools import cached_property
from os import PathLike
from pathlib import Path

import pandas as pd
from matplotlib.figure import Figure

from shardbench.analysis import tables
from shardbench.records import parquet
from shardbench.report import figures, restyling
from shardbench.report.charts import drawing
from shardbench.system.errors import InputError, unknown

__all__ = ["Report"]


class Report:
    """`runs`, `steps`, `checkpoints`, `probes` and `collectives`: the tables of docs/results.md."""

    def __init__(self, folder: str | PathLike[str]) -> None:
        self._tables = tables.read(Path(folder))
        self.runs: pd.DataFrame = parquet.read(Path(folder, "runs.parquet"), "runs").to_pandas()
        # Copies, so that what a notebook does to them changes no figure.
        self.steps = self._tables.steps.copy()
        self.checkpoints = self._tables.checkpoints.copy()
        self.probes = self._tables.probes.copy()
        self.collectives = self._tables.collectives.copy()

    @cached_property
    def _charts(self) -> dict[str, drawing.Chart]:
        return {name: chart for _, name, chart in figures.charts(self._tables)}

    @property
    def figure_names(self) -> list[str]:
        return list(self._charts)

    def figure(self, name: str, width: float | None = None) -> Figure:
        """A new matplotlib figure, `width` inches wide. Its `axes` are its panels."""
        if name not in self._charts:
            raise InputError(unknown("figure", name, self._charts))
        chart = restyling.restyled(self._charts[name], self._tables.appearance.of(name))
        with chart.style():
            figure = chart.draw(width or chart.look.width or drawing.TWO_COLUMNS)
            figure.draw_without_rendering()  # ticks are made late, and must get the style
        return figure
