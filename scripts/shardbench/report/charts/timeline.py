"""Measures over the nights, with a numbered line wherever the software or the hardware changed."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import cached_property
from itertools import islice

from matplotlib.artist import Artist
from matplotlib.dates import AutoDateLocator, ConciseDateFormatter, date2num
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from shardbench.analysis.labels import number
from shardbench.analysis.nights import Point
from shardbench.analysis.tables import Row
from shardbench.report.charts import drawing

# Okabe and Ito's, which stay apart for the colour-blind. An engine's colour would not do, since
# lines that cross for months differ mostly in other settings.
COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9")
_MARKERS = "os^vDP"
_MOST_CHANGES_NAMED = 4
_MOST_NUMBERS_IN_AN_INCH = 4
_MOST_INCHES = 7
_LEAST_RANGE = 0.1  # of the largest value, so that noise does not fill a panel


@dataclass(frozen=True)
class Mark:
    number: int
    night: str
    time: datetime
    changes: list[tuple[str, str, str]]

    def __str__(self) -> str:
        texts = (
            f"{name} {old[:24]} \N{RIGHTWARDS ARROW} {new[:24]}" for name, old, new in self.changes
        )
        text = ", ".join(islice(texts, _MOST_CHANGES_NAMED))
        more = len(self.changes) - _MOST_CHANGES_NAMED
        return f"{text} and {more:,} more" if more > 0 else text


def marks(series: Sequence[Sequence[Point]]) -> list[Mark]:
    """One for each night in which something changed."""
    by_night: dict[str, list[Point]] = {}
    for points in series:
        for point in points:
            if point.changes:
                by_night.setdefault(point.night, []).append(point)
    found = []
    for index, (night, points) in enumerate(sorted(by_night.items()), 1):
        changes = dict.fromkeys(change for point in points for change in point.changes)
        found.append(Mark(index, night, min(point.time for point in points), list(changes)))
    return found


@dataclass(frozen=True)
class Timeline(drawing.Chart):
    series: Mapping[str, Sequence[Point]]
    """By their labels. There are no more than `COLOURS`."""
    marks: Sequence[Mark]

    @cached_property
    def _measures(self) -> list[str]:
        names = (name for points in self.series.values() for own in points for name in own.values)
        return list(dict.fromkeys(names)) or ["no result"]

    def texts(self) -> list[str]:
        return [*self.series, *self._measures]

    def remarks(self) -> list[str]:
        remarks = [f"({mark.number}) {mark}" for mark in self.marks[-_MOST_CHANGES_NAMED:]]
        if len(self.marks) > _MOST_CHANGES_NAMED:
            remarks.append("The page lists the earlier changes")
        if any(point.cell.faults for points in self.series.values() for point in points):
            remarks.append(f"{drawing.CROSS} A run has no result")
        return remarks

    def draw(self, width: float) -> Figure:
        styles = dict(zip(self.series, zip(COLOURS, _MARKERS, strict=True), strict=False))
        legend: dict[str, Artist] = {
            label: Line2D([], [], c=colour, marker=marker)
            for label, (colour, marker) in styles.items()
        }
        figure = self.canvas(width, min(_MOST_INCHES, 0.6 + 1.05 * len(self._measures)), legend)
        panels = figure.subplots(len(self._measures), sharex=True, squeeze=False)[:, 0]
        for axes, measure in zip(panels, self._measures, strict=True):
            for label, points in self.series.items():
                colour, marker = styles[label]
                days = [_day(point.time) for point in points]
                values = [point.values.get(measure, float("nan")) for point in points]
                axes.plot(days, values, c=colour, marker=marker, ms=2.5, mew=0)
                faults = [_day(point.time) for point in points if point.cell.faults]
                on_the_axis = axes.get_xaxis_transform()
                axes.plot(faults, [0.06] * len(faults), "x", c=colour, ms=5, transform=on_the_axis)
            low, high = axes.get_ylim()
            margin = max(0, _LEAST_RANGE * abs(high) - (high - low)) / 2
            axes.set_ylim(low - margin, high + margin)
            axes.set_ylabel(drawing.wrap(measure, drawing.letters(1)))
            axes.grid(axis="y")
            for mark in self.marks:
                axes.axvline(_day(mark.time), c="0.45", ls=":", lw=0.8, zorder=1)

        days = [_day(point.time) for points in self.series.values() for point in points]
        span = max(days) - min(days) or 10  # matplotlib would give a single night four years
        panels[-1].set_xlim(min(days) - 0.03 * span, max(days) + 0.03 * span)
        locator = AutoDateLocator(tz=UTC, minticks=3, maxticks=max(6, int(1.5 * width)))
        panels[-1].xaxis.set_major_locator(locator)
        panels[-1].xaxis.set_major_formatter(ConciseDateFormatter(locator, tz=UTC))
        panels[-1].set_xlabel("start, UTC")

        # The newest numbers are kept where they would overlap.
        numbered: dict[float, str] = {}
        for mark in reversed(self.marks):
            gap = min(numbered, default=float("inf")) - _day(mark.time)
            if gap > span / (width * _MOST_NUMBERS_IN_AN_INCH):
                numbered[_day(mark.time)] = f"({mark.number})"
        top = panels[0].secondary_xaxis("top")
        top.set_xticks(list(numbered), list(numbered.values()))
        top.spines["top"].set_visible(False)
        top.tick_params(length=0)
        figure.align_ylabels()
        return figure

    def data(self) -> Iterator[Row]:
        for label, points in self.series.items():
            for point in points:
                row: Row = {
                    "configuration": label,
                    "night": point.night,
                    "start": point.time.isoformat(),
                }
                changed = "; ".join(f"{name}: {old} to {new}" for name, old, new in point.changes)
                values = {name: point.values.get(name) for name in self._measures}
                yield row | values | {"faults": point.cell.faults, "changes": changed}

    def table(self) -> list[list[str]]:
        rows = [["configuration", "measure", "first night", "last night"]]
        for label, points in self.series.items():
            for measure in self._measures:
                if values := [own.values[measure] for own in points if measure in own.values]:
                    rows.append([label, measure, number(values[0]), number(values[-1])])
        return rows


def _day(time: datetime) -> float:
    return float(date2num(time))
