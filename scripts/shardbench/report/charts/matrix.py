"""A grid of verdicts."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import chain
from typing import NamedTuple

import numpy as np
import seaborn as sns
from matplotlib.figure import Figure

from shardbench.analysis.tables import Row
from shardbench.report.charts import drawing, wording
from shardbench.report.charts.bars import MAX_ROWS

_FILLS = {True: "#cfe8f7", False: "#f5b98a", None: "0.92"}  # blue, orange and grey


class Verdict(NamedTuple):
    good: bool | None
    """None if there was nothing to judge."""
    sign: str
    words: str
    numbers: Row
    """Further columns for the CSV file."""


@dataclass(frozen=True, kw_only=True)
class Matrix(drawing.Chart):
    rows: Mapping[str, Mapping[str, Verdict]]
    """The verdicts by row and column. A row may lack some columns."""
    across: str
    """What the columns stand for."""
    most_rows: int = MAX_ROWS

    def _columns(self) -> list[str]:
        return self._ordered(dict.fromkeys(chain.from_iterable(self.rows.values())))

    def _ordered(self, names: Iterable[str]) -> list[str]:
        return sorted(names, key=lambda name: wording.place(name, self.look))

    def texts(self) -> list[str]:
        signs = {verdict.sign for row in self.rows.values() for verdict in row.values()}
        return [*self.rows, *self._columns(), self.across, *signs]

    def _shown_rows(self) -> list[str]:
        if len(self.rows) <= self.most_rows:
            return self._ordered(self.rows)
        failed = [
            name for name, row in self.rows.items() if any(v.good is False for v in row.values())
        ]
        failures_first = list(dict.fromkeys([*failed, *self.rows]))
        return self._ordered(failures_first[: self.most_rows])

    def remarks(self) -> list[str]:
        remarks = super().remarks()
        if len(self.rows) > self.most_rows:
            remarks.append(f"{self.most_rows} of {len(self.rows):,} rows, failures first")
        return remarks

    def draw(self, width: float) -> Figure:
        rows, columns = self._shown_rows(), self._columns()
        labels = [drawing.wrap(self.named(name), drawing.letters(0.36 * width)) for name in rows]
        # How many small letters fit in a box, beside the rows' labels.
        label_lines = "\n".join(labels).split("\n")
        box_length = (
            (drawing.letters(width) - max(map(len, label_lines))) / drawing.SMALL / len(columns)
        )
        signs_only = box_length < 11

        lines_per_row = max(2, *map(drawing.count_lines, labels))
        margin = 0.9 if box_length < 14 else 0.5  # with room for upright column names
        height = drawing.text_scale() * (margin + len(rows) * (0.06 + 0.11 * lines_per_row))
        figure = self.canvas(width, height, legend={})
        if len(rows) > 1 and not self.fits(figure):
            return replace(self, most_rows=len(rows) - 1).draw(width)
        axes = figure.subplots()
        fills = np.full((len(rows), len(columns)), np.nan)  # a gap stays blank
        for y, name in enumerate(rows):
            for column, verdict in self.rows[name].items():
                x = columns.index(column)
                fills[y, x] = list(_FILLS).index(verdict.good)
                text = verdict.sign
                if not signs_only and verdict.words != text:
                    text = drawing.wrap(f"{text} {verdict.words}", int(box_length) - 1, max_lines=2)
                place = {"ha": "center", "va": "center", "in_layout": False}
                axes.text(x + 0.5, y + 0.5, text, place, size=drawing.small_size())
        colours = {"cmap": list(_FILLS.values()), "vmin": 0, "vmax": len(_FILLS) - 1, "cbar": False}
        names = {"xticklabels": list(map(self.named, columns)), "yticklabels": labels}
        sns.heatmap(fills, linewidths=0.8, ax=axes, **colours, **names)
        axes.tick_params(length=0, labelrotation=0)
        axes.tick_params(axis="x", labelrotation=90 if signs_only else 0)
        axes.set_xlabel(self.named(self.across))
        return figure

    def data(self) -> Iterator[Row]:
        for name, verdicts in self.rows.items():
            for column, verdict in verdicts.items():
                row = {"configuration": name, self.across: column, "result": verdict.words}
                yield row | verdict.numbers

    def table(self) -> list[list[str]]:
        columns = self._columns()
        table = [["configuration", *map(self.named, columns)]]
        for name in self._shown_rows():
            words = {column: verdict.words for column, verdict in self.rows[name].items()}
            table.append([self.named(name)] + [words.get(column, "") for column in columns])
        return table
