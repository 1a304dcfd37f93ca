"""What all charts share."""

import math
import textwrap
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import KW_ONLY, dataclass, field
from itertools import chain
from typing import Any

import matplotlib as mpl
import matplotlib.style
from matplotlib.artist import Artist
from matplotlib.colors import to_rgb
from matplotlib.figure import Figure

from shardbench.analysis.cells import Cell, hardware, shared_workload
from shardbench.analysis.labels import number
from shardbench.analysis.samples import Spread
from shardbench.analysis.tables import Row
from shardbench.experiment.appearance import Look
from shardbench.report.charts import fonts, wording
from shardbench.specs.engines import ENGINES

ONE_COLUMN, TWO_COLUMNS = 3.4, 7.0  # widths in a paper, in inches
NARROW = 1.5 * ONE_COLUMN  # up to this width, a figure is laid out for one column
TALLEST = 6.0  # of such a figure, which leaves a third of the column to its caption and the text
SHADES = (0, 0.45, -0.45, 0.7)  # of an engine's colour, for its entries in a legend
SMALL = 6 / 7  # the size of numbers and remarks against that of labels
CROSS = "\N{BALLOT X}"
Colour = tuple[float, float, float]
_NO_ENGINE = "0.35"  # grey
_STYLE: Any = {
    "font.size": 7,
    "font.sans-serif": ["DejaVu Sans"],
    "text.hinting": "no_hinting",  # so that the PDF's layout fits the PNG
    "figure.constrained_layout.w_pad": 0.06,
    "pdf.fonttype": 42,  # embeds TrueType fonts in place of Type 3
    "svg.hashsalt": "shardbench",  # or its ids are random
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.axisbelow": True,
    "axes.formatter.useoffset": False,
    "axes.linewidth": 0.6,
    "hatch.linewidth": 0.4,
    "grid.color": "0.9",
    "grid.linewidth": 0.6,
    "legend.frameon": False,
    "lines.linewidth": 1.1,
    "lines.markersize": 3.5,
}


@dataclass(frozen=True)
class Chart(ABC):
    """What a figure's files are made from: a picture, its data and a table."""

    title: str
    cells: Sequence[Cell]
    _: KW_ONLY
    note: str = ""
    look: Look = field(default_factory=Look)

    @abstractmethod
    def draw(self, width: float) -> Figure: ...

    @abstractmethod
    def data(self) -> Iterable[Row]:
        """The rows of the CSV file, with every number unrounded."""

    @abstractmethod
    def table(self) -> list[list[str]]:
        """The LaTeX table: the headings, then the rows."""

    @abstractmethod
    def texts(self) -> list[str]:
        """The labels of its rows, axes and legend, before the user's names replace any."""

    def named(self, text: str) -> str:
        return wording.renamed(text, self.look)

    @contextmanager
    def style(self) -> Iterator[None]:
        """Our style and then the user's, on matplotlib's defaults. No matplotlibrc counts."""
        with matplotlib.style.context("default"), mpl.rc_context(_STYLE | self.look.style):
            texts = [*map(self.named, self.texts()), *self.remarks(), self.title, CROSS]
            mpl.rcParams["font.family"] = [*mpl.rcParams["font.family"], *fonts.fallbacks(texts)]
            mpl.rcParams["text.parse_math"] = False  # labels hold users' text
            yield

    def remarks(self) -> list[str]:
        """What a reader must know beside the picture. Empty remarks are not shown."""
        runs = chain.from_iterable(cell.runs for cell in self.cells)
        return [self.named(shared_workload(self.cells)), hardware(runs), self.note]

    def fits(self, figure: Figure) -> bool:
        """Whether it is low enough for its width, or has the height that the user asked for."""
        is_free = self.look.height or figure.get_figwidth() > NARROW
        return bool(is_free) or figure.get_figheight() <= TALLEST

    def canvas(self, width: float, height: float, legend: dict[str, Artist]) -> Figure:
        """An empty figure with the legend above and the remarks below. Sizes are in inches.

        `height` is that of the plot alone. Only a title that the user has set is drawn.
        """
        line_length = letters(width)
        entries = [wrap(self.named(name), line_length - 8) for name in legend]
        entry_length = 7 + max(map(len, entries), default=0)  # with its handle and the gap
        legend_columns = max(1, min(len(entries), line_length // entry_length))
        legend_lines = math.ceil(sum(map(count_lines, entries)) / legend_columns)
        remarks = wrap(join_sentences(self.remarks()), letters(width / SMALL), max_lines=8)
        if not self.look.remarks:
            remarks = ""
        title = wrap(self.look.title or "", int(line_length * 0.8))

        lines = legend_lines + sum(count_lines(text) for text in (remarks, title) if text)
        height += text_scale() * (0.14 * lines + 0.1 * bool(legend))
        figure = Figure(figsize=(width, self.look.height or height), layout="constrained")
        if legend:
            # matplotlib would draw a figure's title over this legend, so the legend takes it.
            handles = list(legend.values())
            size = mpl.rcParams["figure.titlesize"]
            figure.legend(
                handles,
                entries,
                loc="outside upper center",
                ncols=legend_columns,
                columnspacing=1.2,
                title=title or None,
                title_fontsize=size,
            )
        elif title:
            figure.suptitle(title)
        if remarks:
            figure.supxlabel(remarks, fontsize=small_size(), color="0.35")
        return figure


def text_scale() -> float:
    """The present style's size of text against ours, for which all lengths here are given."""
    return float(mpl.rcParams["font.size"] / _STYLE["font.size"])


def small_size() -> float:
    return float(SMALL * mpl.rcParams["font.size"])


def letters(inches: float) -> int:
    """Text is laid out by counting letters. So many fit in that width."""
    return max(4, int(17 * inches / text_scale()))


def colour(engine: str | None, shade: float = 0) -> Colour:
    """The engine's colour. `shade` goes from -1 for black to 1 for white."""
    base = to_rgb(ENGINES[engine].colour if engine else _NO_ENGINE)
    target = 1 if shade > 0 else 0
    red, green, blue = (channel + abs(shade) * (target - channel) for channel in base)
    return red, green, blue


def wrap(text: str, line_length: int, max_lines: int | None = None) -> str:
    ellipsis = " \N{HORIZONTAL ELLIPSIS}"
    return textwrap.fill(text, max(4, line_length), max_lines=max_lines, placeholder=ellipsis)


def count_lines(text: str) -> int:
    return 1 + text.count("\n")


def join_sentences(sentences: Iterable[str]) -> str:
    return ". ".join(sentence for sentence in sentences if sentence)


def with_quartiles(spread: Spread | None) -> str:
    """The median, followed by the quartiles if they differ once rounded."""
    if spread is None:
        return ""
    low, median, high = map(number, spread)
    if low == high:
        return median
    return f"{median} ({low}\N{EN DASH}{high})"


def spread_columns(name: str, spread: Spread | None) -> Row:
    """The three CSV columns of a measurement."""
    low, median, high = spread or (None, None, None)
    return {name: median, f"{name}_p25": low, f"{name}_p75": high}
