"""A speed that falls step by step, from a ceiling to what was measured."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import seaborn as sns
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter

from shardbench.analysis.labels import number
from shardbench.analysis.tables import Row
from shardbench.report.charts import drawing


class Level(NamedTuple):
    name: str
    seconds: float
    """What it adds to the step. The first level's are the whole step at the ceiling."""
    rate: float
    """The speed that is left with it and all levels above it."""


@dataclass(frozen=True, kw_only=True)
class Waterfall(drawing.Chart):
    levels: Sequence[Level]
    axis: str

    def texts(self) -> list[str]:
        return [*(level.name for level in self.levels), "measured", self.axis]

    def draw(self, width: float) -> Figure:
        names = [*(level.name for level in self.levels), "measured"]
        labels = [drawing.wrap(self.named(name), drawing.letters(0.4 * width)) for name in names]
        rates = [level.rate for level in self.levels]
        row_height = 0.08 + 0.12 * max(map(drawing.count_lines, labels))
        height = drawing.text_scale() * (0.55 + row_height * len(names))
        figure = self.canvas(width, height, legend={})
        axes = figure.subplots()

        # The first and the last bar start at 0. Each of the others spans the speed that it costs.
        engine = self.cells[0].key["engine"]
        starts, ends = [0.0, *rates[1:], 0.0], [rates[0], *rates[:-1], rates[-1]]
        colours = ["0.6", *[drawing.colour(engine, 0.5)] * (len(rates) - 1), drawing.colour(engine)]
        widths = [end - start for start, end in zip(starts, ends, strict=True)]
        bars = axes.barh(range(len(names)), widths, left=starts, color=colours, height=0.7)
        texts = [number(rates[0])]
        step_seconds = sum(level.seconds for level in self.levels)
        for level in self.levels[1:]:
            texts.append(f"{number(level.seconds)} s ({level.seconds / step_seconds:.0%})")
        axes.bar_label(bars, [*texts, number(rates[-1])], padding=2, size=drawing.small_size())

        axes.set_yticks(range(len(names)), labels)
        axes.invert_yaxis()
        axes.set_xlim(0, rates[0] * (1 + 1.5 / width))  # with room for the longest text
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
        axes.set_xlabel(self.named(self.axis))
        axes.tick_params(axis="y", length=0)
        axes.grid(axis="x")
        sns.despine(ax=axes)
        return figure

    def data(self) -> Iterator[Row]:
        for level in self.levels:
            yield {"part": level.name, "seconds": level.seconds, "tokens_per_second": level.rate}

    def table(self) -> list[list[str]]:
        table = [["part", "seconds", self.named(self.axis)]]
        for level in self.levels:
            table.append([self.named(level.name), number(level.seconds), number(level.rate)])
        return table
