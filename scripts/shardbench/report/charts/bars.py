"""Panels with one row for each cell: a median with its spread, or a stack of parts."""

import math
import statistics
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

import seaborn as sns
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.colors import to_hex
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Patch
from matplotlib.ticker import EngFormatter

from shardbench.analysis import samples
from shardbench.analysis.cells import varying
from shardbench.analysis.labels import number
from shardbench.analysis.samples import Samples
from shardbench.analysis.tables import Row
from shardbench.report.charts import drawing, rows, wording

MAX_ROWS = 30
_ROOM_FOR_WORDS = 22  # letters across a panel, below which a bar has only its number
_CEILING_DASHES: Any = ("--", ":")
_AFTER_A_BAR: dict[str, Any] = {
    "textcoords": "offset points",
    "va": "center",
    "bbox": {"color": "w", "pad": 0.5, "lw": 0},
    "in_layout": False,  # or a long text would squeeze its panel
}

Values = Sequence[float | None]
"""One value for each cell, or None where it is unknown."""


# The colour shows the engine, so the parts of a stack differ in shade and hatching.
_PART_FILLS = ((-0.4, "xxxxx"), (0, ""), (0.2, "/////"), (0.7, ""))


def _longest_line(texts: list[str]) -> int:
    return max(len(line) for text in texts for line in text.split("\n"))


def _fill_style(engine: str | None, shade: float, hatch: str) -> dict[str, Any]:
    return {"fc": drawing.colour(engine, shade), "ec": "w", "lw": 0, "hatch": hatch}


@dataclass(frozen=True)
class Panel:
    """One measurement, with an item for each of the chart's cells."""

    name: str
    """Its column in the CSV file."""
    axis: str
    """The label of its axis."""
    samples: Sequence[Samples]
    ceilings: Mapping[str, Values] = field(default_factory=dict)
    """Limits that are drawn as lines across the bars."""
    parts: Mapping[str, Values] = field(default_factory=dict)
    """If given, these are stacked in place of the median's bar."""
    first_fill: int = 0
    """With 1, the first part looks like a plain bar, and only the others are set apart."""
    mark: str = ""
    """If given, a stack also shows the median as a mark, with this name in the legend."""
    beside: Sequence[str] = ()
    """If given, words that follow each bar's number."""
    is_drawn: bool = True
    """If not, its numbers are only in the tables, unless the user's `panels` names it."""


class _Arrangement(NamedTuple):
    columns: int
    """Of panels."""
    label_share: float
    """Of the width."""
    row_gap: float
    bar_height: float
    """Both in inches."""


_ACROSS_THE_PAGE = (0.34, 0.08, 0.11)
# The roomiest first.
_IN_ONE_COLUMN = (
    _Arrangement(1, 0.45, 0.08, 0.11),
    _Arrangement(1, 0.55, 0.02, 0.095),
    _Arrangement(2, 0.42, 0.02, 0.095),
)


class _Frame(NamedTuple):
    """An empty figure of the right size, and the texts that were wrapped for it."""

    figure: Figure
    columns: int
    labels: list[str]
    axis_labels: list[str]


@dataclass(frozen=True, kw_only=True)
class Bars(drawing.Chart):
    panels: Sequence[Panel]
    lowest_first: bool = False
    """With too many rows, whether to keep the first panel's lowest in place of its highest."""
    most_rows: int = MAX_ROWS

    @property
    def drawn(self) -> list[Panel]:
        return [panel for panel in self.panels if panel.is_drawn]

    @cached_property
    def shown(self) -> list[int]:
        """The indices of the cells that get a row, from the top down."""
        indices = list(range(len(self.cells)))
        if len(indices) > self.most_rows:  # the best stay, and those without a value come last
            medians = [samples.median(own) for own in self.panels[0].samples]
            measured = {index: value for index, value in enumerate(medians) if value is not None}
            best_first = sorted(measured, key=measured.__getitem__, reverse=not self.lowest_first)
            indices = (best_first + [i for i in indices if i not in measured])[: self.most_rows]
        return sorted(indices, key=lambda i: wording.place(self.cells[i].label, self.look))

    @cached_property
    def _rows(self) -> rows.Rows:
        cells = [self.cells[index] for index in self.shown]
        if any(panel.parts for panel in self.panels):  # a stack needs the shades for its parts
            return rows.one_for_each(cells)
        return rows.arranged(cells)

    @cached_property
    def _colours(self) -> list[drawing.Colour]:
        """Of each bar that is shown."""
        engines = [self.cells[index].key["engine"] for index in self.shown]
        if not self._rows.colour_of:
            return [drawing.colour(engine) for engine in engines]
        by_name, used = {}, Counter[str]()
        # Scripts have no engine's colour to shade, and greys are hard to tell apart.
        are_scripts = all(cell.key["job"] == "script" for cell in self.cells)
        # In the experiment's order, so that a shade means the same in figures with another order.
        for _, name, engine in sorted(zip(self.shown, self._rows.colour_of, engines, strict=True)):
            if name not in by_name:
                by_name[name] = drawing.colour(engine, drawing.SHADES[used[engine]])
                if are_scripts:
                    by_name[name] = sns.color_palette("colorblind")[used[engine]]
                used[engine] += 1
        return [by_name[name] for name in self._rows.colour_of]

    def texts(self) -> list[str]:
        texts = [cell.label for cell in self.cells]
        for panel in self.panels:
            texts += [panel.axis, panel.mark, *panel.parts, *panel.ceilings]
        return texts

    def remarks(self) -> list[str]:
        remarks = super().remarks()
        if len(self.cells) > self.most_rows:
            end = "lowest" if self.lowest_first else "highest"
            remark = f"The {self.most_rows} {end} of {len(self.cells):,}"
            faulty = sum(bool(cell.faults) for cell in self.cells)
            if faulty:
                remark += f", of which {faulty:,} had runs without a result"
            remarks.append(remark)
        return remarks

    def draw(self, width: float) -> Figure:
        """Across a page, panels stand side by side. In one column they are stacked, and if that
        is too tall the rows close up, then the panels pair off, and last the worst rows go."""
        if width > drawing.NARROW:
            return self._fill(self._frame(width, _Arrangement(len(self.drawn), *_ACROSS_THE_PAGE)))
        for arrangement in _IN_ONE_COLUMN:
            frame = self._frame(width, arrangement)
            if self.fits(frame.figure) or len(self.shown) == 1:
                return self._fill(frame)
        return replace(self, most_rows=len(self.shown) - 1).draw(width)

    def _frame(self, width: float, arrangement: _Arrangement) -> _Frame:
        columns = min(arrangement.columns, len(self.drawn))
        label_length = drawing.letters(width * arrangement.label_share)
        labels = [drawing.wrap(self.named(label), label_length) for label in self._rows.labels]
        axis_length = (drawing.letters(0.9 * width) - _longest_line(labels)) // columns
        axis_labels = [drawing.wrap(self.named(panel.axis), axis_length) for panel in self.drawn]

        label_height = arrangement.row_gap + 0.12 * max(map(drawing.count_lines, labels))
        row_height = max(label_height, arrangement.bar_height * self._rows.stride)
        panel_height = 0.43 + 0.12 * max(map(drawing.count_lines, axis_labels))
        panel_height += len(labels) * row_height
        height = drawing.text_scale() * panel_height * math.ceil(len(self.drawn) / columns)
        return _Frame(self.canvas(width, height, self._legend()), columns, labels, axis_labels)

    def _fill(self, frame: _Frame) -> Figure:
        figure, columns = frame.figure, frame.columns
        free = drawing.letters(0.95 * figure.get_figwidth()) - _longest_line(frame.labels)
        letters = max(8, 0.8 * free / columns / drawing.SMALL)  # digits are wider than letters
        for position, panel in enumerate(self.drawn):
            axes = figure.add_subplot(math.ceil(len(self.drawn) / columns), columns, position + 1)
            self._draw_panel(axes, panel, name_faults=position == 0, letters=letters)
            if position % columns == 0:
                axes.set_yticks(self._rows.centres, frame.labels)
            else:
                axes.set_yticks([])
            axes.tick_params(axis="y", length=0)
            axes.set(xlabel=frame.axis_labels[position], ylabel="")
            axes.set_ylim(self._rows.slots - 0.4, -0.6)  # inverted, so that the first row is on top
        return figure

    def _legend(self) -> dict[str, Artist]:
        engines = {cell.key["engine"] for cell in self.cells}
        common_engine = engines.pop() if len(engines) == 1 else None
        legend: dict[str, Artist] = {}
        for name, colour in zip(self._rows.colour_of or [], self._colours, strict=False):
            legend[name] = Patch(color=colour, lw=0)
        for panel in self.drawn:
            for name, fill in zip(panel.parts, _PART_FILLS[panel.first_fill :], strict=False):
                legend[name] = Patch(**_fill_style(common_engine, *fill))
            if panel.parts and panel.mark:
                legend[panel.mark] = Line2D([], [], color="k", marker="|", ms=8, ls="")
            for name, dashes in zip(panel.ceilings, _CEILING_DASHES, strict=False):
                if any(panel.ceilings[name]):
                    legend[name] = Line2D([], [], color="0.2", ls=dashes)
            if not panel.parts and any(len(runs) > 1 for runs in panel.samples):
                legend["a repeat"] = Line2D([], [], color="k", mfc="w", marker="o", ms=2.5, ls="")
        return legend

    def _is_stack(self, panel: Panel, index: int) -> bool:
        """Beside stacks, a plain bar would look like one of their parts. It gets only the mark."""
        if panel.mark and any(other.parts for other in self.panels):
            return True
        return any(values[index] for values in panel.parts.values())

    def _draw_bars(self, axes: Axes, panel: Panel) -> None:
        """The medians with their quartiles, and each repeat's own median."""
        bars, repeats = [], []
        for position, index in enumerate(self.shown):
            runs, slot = panel.samples[index], self._rows.slot(position)
            if not self._is_stack(panel, index) and (spread := samples.spread(runs)):
                bars += [(slot, value, to_hex(self._colours[position])) for value in spread]
            if len(runs) > 1 and not panel.parts:
                repeats += [(slot, statistics.median(run)) for run in runs if run]
        if bars:
            # seaborn gets the three quartiles, so that the picture has the table's own numbers.
            slots, values, colours = map(list, zip(*bars, strict=True))
            sns.barplot(
                x=values, y=slots, hue=colours, palette={colour: colour for colour in colours},
                order=range(self._rows.slots), orient="y", estimator="median",
                errorbar=("pi", 100), err_kws={"color": "k", "linewidth": 0.9},
                width=self._bar_height, dodge=False, saturation=1, legend=False, ax=axes,
            )  # fmt: skip
        if repeats:
            slots, values = map(list, zip(*repeats, strict=True))
            marks = {"s": 7, "color": "w", "edgecolor": "k", "linewidth": 0.5, "zorder": 3}
            sns.scatterplot(x=values, y=slots, ax=axes, **marks)

    @property
    def _bar_height(self) -> float:
        return 0.9 if self._rows.colour_of else 0.62

    def _draw_panel(self, axes: Axes, panel: Panel, name_faults: bool, letters: float) -> None:
        """So many small `letters` fit across the panel."""
        self._draw_bars(axes, panel)
        ends, x_limit = [], 0.0
        for position, index in enumerate(self.shown):
            cell, y, runs = self.cells[index], self._rows.slot(position), panel.samples[index]
            stack_end = 0.0  # seaborn's bars do not stack
            fills = _PART_FILLS[panel.first_fill :]
            for values, fill in zip(panel.parts.values(), fills, strict=False):
                if length := values[index]:
                    style = _fill_style(cell.key["engine"], *fill)
                    axes.barh(y, length, self._bar_height, left=stack_end, **style)
                    stack_end += length
            spread = samples.spread(runs)
            if spread and self._is_stack(panel, index):
                axes.plot([spread.low, spread.high], [y, y], "k", lw=0.9)
                if panel.mark:
                    axes.plot(spread.median, y, "k|", ms=8)
            repeats = [statistics.median(run) for run in runs if run]
            ends.append(max(stack_end, spread.high if spread else 0, *repeats))

            # After the bar come its median, and a cross if some runs have no result.
            words = [number(spread.median)] if spread else []
            if spread and panel.beside and panel.beside[index] and letters >= _ROOM_FOR_WORDS:
                words[0] += f" ({panel.beside[index]})"
            if cell.faults:
                words.append(f"{drawing.CROSS} {cell.faults if name_faults else ''}")
            text, size = "  ".join(words), drawing.small_size()
            axes.annotate(text, (ends[-1], y), xytext=(3, 0), size=size, **_AFTER_A_BAR)
            x_limit = max(x_limit, ends[-1] / max(0.3, 1 - (len(text) + 2) / letters))

        for name, dashes in zip(panel.ceilings, _CEILING_DASHES, strict=False):
            # A line across each row that has a value.
            levels, tops, bottoms = [], [], []
            for position, index in enumerate(self.shown):
                if level := panel.ceilings[name][index]:
                    levels.append(level)
                    tops.append(self._rows.slot(position) - 0.5)
                    bottoms.append(self._rows.slot(position) + 0.5)
            if levels:
                axes.vlines(levels, tops, bottoms, "0.2", dashes, label=name, lw=0.9)
                x_limit = max(x_limit, 1.05 * max(levels))

        axes.set_xlim(0, x_limit or 1)
        axes.grid(axis="x")
        axes.locator_params(axis="x", nbins=4 if letters > 25 else 2)
        if x_limit >= 10_000:
            axes.xaxis.set_major_formatter(EngFormatter(sep=""))
        if not x_limit:  # no row has a value
            axes.set_xticks([])

    def data(self) -> Iterator[Row]:
        settings = varying([cell.key for cell in self.cells])
        for index, cell in enumerate(self.cells):
            row: Row = {"configuration": cell.label}
            row |= {name: cell.key[name] for name in settings}
            row |= {"runs": len(cell.runs), "faults": cell.faults}
            for panel in self.panels:
                row |= drawing.spread_columns(panel.name, samples.spread(panel.samples[index]))
                for name, values in (*panel.parts.items(), *panel.ceilings.items()):
                    row[f"{panel.name}: {name}"] = values[index]
            yield row

    def table(self) -> list[list[str]]:
        has_faults = any(self.cells[index].faults for index in self.shown)
        table = []
        for index in self.shown:
            row = {"configuration": self.named(self.cells[index].label)}
            for panel in self.panels:
                spread = samples.spread(panel.samples[index])
                row[self.named(panel.axis)] = drawing.with_quartiles(spread)
                if panel is self.panels[0]:  # the parts of further panels have the same names
                    for name, values in panel.parts.items():
                        value = values[index]
                        row[self.named(name)] = "" if value is None else number(value)
            if has_faults:
                row["no result"] = self.cells[index].faults
            table.append(list(row.values()))
        return [list(row), *table]
