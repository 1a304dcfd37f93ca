"""Curves and points over a numeric axis."""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import seaborn as sns
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import LogLocator, MaxNLocator, NullFormatter

from shardbench.analysis import samples
from shardbench.analysis.cells import Cell
from shardbench.analysis.labels import number
from shardbench.analysis.samples import Samples, Spread
from shardbench.analysis.tables import Row
from shardbench.report.charts import drawing, wording

MAX_NAMED = 8  # entries in the legend
_MAX_DRAWN = 200  # curves in the picture
_MAX_IN_TABLE = 32  # curves in the LaTeX table
_MAX_MARKED = 12  # points of a curve, in the picture and in its table
_MARKERS = "os^vDPX<"
_DASHES = ("-", "--", "-.", (0, (5, 1, 1, 1, 1, 1)))
_GUIDE_COLOUR = "0.45"  # grey
_GUIDE_DASHES = (":", "--")

Style = dict[str, Any]
"""Keyword arguments for matplotlib's `plot`."""


@dataclass(frozen=True)
class Series:
    """One curve. Its mappings are by x."""

    label: str
    engine: str | None
    points: Mapping[float, Samples]
    faults: Mapping[float, str] = field(default_factory=dict)
    group: str = ""
    """If given, all series of a group look alike and share an entry in the legend."""
    ideal: Mapping[float, float] = field(default_factory=dict)

    @classmethod
    def of(
        cls, label: str, cells: Mapping[float, Cell], measure: Callable[[Cell], Samples]
    ) -> "Series":
        """The series of one of the curves that `cells.along` returns."""
        first_cell = next(iter(cells.values()))
        points = {x: measure(cell) for x, cell in cells.items()}
        faults = {x: cell.faults for x, cell in cells.items() if cell.faults}
        return cls(label, first_cell.key["engine"], points, faults)

    def spreads(self) -> dict[float, Spread]:
        """The quartiles of each point that has samples, by ascending x."""
        spreads = {}
        for x in sorted(self.points):
            spread = samples.spread(self.points[x])
            if spread:
                spreads[x] = spread
        return spreads

    def highest_median(self) -> float:
        return max((spread.median for spread in self.spreads().values()), default=0)


@dataclass(frozen=True)
class Lines(drawing.Chart):
    series: Sequence[Series]
    x: str
    y: str
    """The labels of the axes."""
    log: Sequence[str] = ()
    """The axes with a logarithmic scale: "x", "y" or both."""
    slopes: Mapping[str, float] = field(default_factory=dict)
    """Guides through the origin, by their names in the legend."""
    levels: Mapping[str, float] = field(default_factory=dict)
    """Level guides, likewise."""
    x_text: Callable[[float], str] = number
    from_zero: bool = True
    """Whether a linear y axis starts at 0."""

    def if_any(self) -> "Lines | None":
        """This chart, or None if it has no point to draw."""
        return self if any(series.spreads() for series in self.series) else None

    @cached_property
    def _has_ideal(self) -> bool:
        return any(series.ideal for series in self.series)

    @property
    def _too_many_names(self) -> bool:
        return len({series.group or series.label for series in self.series}) > MAX_NAMED

    def _legend_names(self) -> list[str]:
        """Each series' entry in the legend. With too many, there is one for each engine."""
        if self._too_many_names:
            return [series.engine or "all" for series in self.series]
        return [series.group or series.label for series in self.series]

    def texts(self) -> list[str]:
        labels = [series.label for series in self.series]
        return [*labels, *self._legend_names(), self.x, self.y, *self.slopes, *self.levels]

    def _bold(self) -> set[int]:
        """The indices of the series to draw in full: among many curves, each name's highest."""
        indices = range(len(self.series))
        is_scatter = all(len(series.points) == 1 for series in self.series)
        if len(self.series) <= MAX_NAMED or is_scatter:
            return set(indices)
        names = self._legend_names()
        highest_by_name = {}
        for index in sorted(indices, key=lambda index: self.series[index].highest_median()):
            highest_by_name[names[index]] = index  # a higher one replaces it later
        return set(highest_by_name.values())

    def remarks(self) -> list[str]:
        remarks = super().remarks()
        count = len(self.series)
        if self._too_many_names:
            remark = f"{count:,} configurations, which the CSV names"
            if count > _MAX_DRAWN:
                remark = f"The first {_MAX_DRAWN} of {remark}"
            remarks.append(remark)
        if len(self._bold()) < count:
            remarks.append("The highest of each kind is bold")
        faulty = [f"{self.named(c.label)} ({c.faults})" for c in self.cells if c.faults]
        if len(faulty) > 2:
            remarks.append(f"{drawing.CROSS} No result: {len(faulty):,} configurations")
        elif faulty:
            remarks.append(f"{drawing.CROSS} No result: {'; '.join(faulty)}")
        return remarks

    def _styles(self) -> dict[str, Style]:
        """The style of each name in the legend.

        The engine gives the colour. Shade, dashes and markers tell its series apart.
        """
        styles: dict[str, Style] = {}
        shades_used: Counter[str | None] = Counter()
        for name, series in zip(self._legend_names(), self.series, strict=True):
            if name in styles:
                continue
            shade = drawing.SHADES[shades_used[series.engine] % len(drawing.SHADES)]
            shades_used[series.engine] += 1
            dashes = _DASHES[len(styles) % len(_DASHES)]
            styles[name] = {
                "color": drawing.colour(series.engine, shade),
                "ls": dashes if len(series.points) > 1 else "",
                "marker": _MARKERS[len(styles) % len(_MARKERS)],
            }
        return styles

    def draw(self, width: float) -> Figure:
        styles = self._styles()
        guide_dashes = dict(zip([*self.slopes, *self.levels], _GUIDE_DASHES, strict=False))
        if self._has_ideal:
            guide_dashes["ideal"] = ":"
        legend: dict[str, Artist] = {}
        for name in sorted(styles, key=lambda name: wording.place(name, self.look)):
            legend[name] = Line2D([], [], **styles[name])
        for name, dashes in guide_dashes.items():
            legend[name] = Line2D([], [], color=_GUIDE_COLOUR, ls=dashes, lw=0.8)

        height = 1.5 + 0.2 * width
        figure = self.canvas(width, height, legend)
        axes = figure.subplots()
        names, bold = self._legend_names(), self._bold()
        faint: dict[str, list[Series]] = {}
        for index, series in enumerate(self.series):
            if index in bold:
                _draw_series(axes, series, styles[names[index]])
            elif index < _MAX_DRAWN:
                faint.setdefault(names[index], []).append(series)
        for name, group in faint.items():
            _draw_faintly(axes, group, styles[name])
        for name, level in self.levels.items():
            axes.axhline(level, c=_GUIDE_COLOUR, ls=guide_dashes[name], lw=0.8, zorder=1)
        y_label = drawing.wrap(self.named(self.y), drawing.letters(0.9 * height))
        axes.set(
            xlabel=drawing.wrap(self.named(self.x), drawing.letters(0.8 * width)), ylabel=y_label
        )
        axes.grid()
        self._set_scales_and_ticks(axes, width)
        if self.from_zero and "y" not in self.log:
            axes.set_ylim(0, 1.04 * axes.get_ylim()[1])
        if self.slopes and "x" not in self.log:
            axes.set_xlim(0, 1.04 * axes.get_xlim()[1])
        # The guides come last, since they span the final limits, and leave those as they are.
        xs = axes.get_xlim()
        for name, slope in self.slopes.items():
            guide: Style = {"c": _GUIDE_COLOUR, "ls": guide_dashes[name], "lw": 0.8, "zorder": 1}
            axes.plot(xs, [slope * x for x in xs], scalex=False, scaley=False, **guide)
        return figure

    def _set_scales_and_ticks(self, axes: Axes, width: float) -> None:
        if "x" in self.log:
            axes.set_xscale("log")
        if "y" in self.log:
            axes.set_yscale("log")
        # `number` rounds to three digits, which could give neighbouring ticks the same text.
        for axis in (axes.xaxis, axes.yaxis):
            axis.set_major_formatter(lambda value, _position: f"{value:,.10g}")
            axis.set_minor_formatter(NullFormatter())
            if axis.get_scale() == "log":
                # Powers of ten alone would leave a narrow range with one tick or none.
                low, high = axis.get_view_interval()
                multiples = LogLocator(subs=(1, 2, 5) if high < 200 * low else (1,))
                axis.set_major_locator(MaxNLocator(5) if high < 5 * low else multiples)
        if self.x_text is not number:
            axes.xaxis.set_major_formatter(lambda value, _position: self.x_text(value))

        # If x counts something, the ticks go on the measured values or on whole numbers.
        xs = {x for series in self.series for x in series.points}
        if self.slopes or not all(float(x).is_integer() for x in xs):
            return
        if "x" in self.log or len(xs) <= 6:
            max_ticks = int(1.8 * width)
            stride = math.ceil(len(xs) / max_ticks)
            axes.set_xticks(sorted(xs)[::stride])
            axes.set_xticks([], minor=True)
        else:
            axes.locator_params(axis="x", integer=True, nbins=int(1.4 * width))

    def data(self) -> Iterator[Row]:
        for series in self.series:
            for x in sorted(series.points):
                row: Row = {"configuration": series.label, self.x: x}
                row |= drawing.spread_columns(self.y, samples.spread(series.points[x]))
                if self._has_ideal:
                    row["ideal"] = series.ideal.get(x)
                row["faults"] = series.faults.get(x, "")
                yield row

    def table(self) -> list[list[str]]:
        headings = ["configuration", self.named(self.x), self.named(self.y)]
        if self._has_ideal:
            headings.append("of the ideal")
        rows = [headings]
        in_order = sorted(self.series, key=lambda series: wording.place(series.label, self.look))
        for series in in_order[:_MAX_IN_TABLE]:
            # At most _MAX_MARKED points, at even intervals and always with the largest x.
            stride = max(1, math.ceil(len(series.points) / _MAX_MARKED))
            for x in sorted(sorted(series.points, reverse=True)[::stride]):
                spread = samples.spread(series.points[x])
                result = f"{drawing.with_quartiles(spread)} {series.faults.get(x, '')}".strip()
                row = [self.named(series.label), self.x_text(x), result]
                if spread and series.ideal:
                    row.append(f"{spread.median / series.ideal[x]:.0%}")
                elif self._has_ideal:
                    row.append("")
                rows.append(row)
        return rows


def _draw_series(axes: Axes, series: Series, style: Style) -> None:
    """Draws the medians, and the quartiles as whiskers or, for many points, as a band."""
    colour, spreads = style["color"], series.spreads()
    if spreads:
        xs = list(spreads)
        lows, medians, highs = map(list, zip(*spreads.values(), strict=True))
        dense = len(xs) > _MAX_MARKED
        marks = {"markevery": len(xs) // 6 if dense else 1, "markeredgewidth": 0}
        sns.lineplot(x=xs, y=medians, estimator=None, ax=axes, **style, **marks)
        if lows != highs and dense:
            axes.fill_between(xs, lows, highs, color=colour, alpha=0.2, lw=0)
        elif lows != highs:
            axes.vlines(xs, lows, highs, colour, lw=0.9)
    if series.ideal:
        axes.plot(list(series.ideal), list(series.ideal.values()), ":", c=colour, lw=0.8)
    _draw_faults(axes, series, colour)


def _draw_faintly(axes: Axes, group: list[Series], style: Style) -> None:
    points = []
    for curve, series in enumerate(group):
        points += [(x, spread.median, curve) for x, spread in series.spreads().items()]
        _draw_faults(axes, series, style["color"])
    if points:
        xs, ys, curves = map(list, zip(*points, strict=True))
        has_lone_point = any(len(series.points) == 1 for series in group)  # no line would show it
        faint = {"lw": 0.5, "alpha": 0.35, "marker": "." if has_lone_point else "", "zorder": 1.5}
        sns.lineplot(x=xs, y=ys, units=curves, estimator=None, ax=axes, **style | faint)


def _draw_faults(axes: Axes, series: Series, colour: drawing.Colour) -> None:
    """These points may have no y, so their crosses sit at 4% of the axes' height."""
    if xs := list(series.faults):
        axes.plot(xs, [0.04] * len(xs), "x", c=colour, ms=5, transform=axes.get_xaxis_transform())
