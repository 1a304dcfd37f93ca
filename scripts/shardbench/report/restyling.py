"""Applies the options of `appearance` that change a figure's numbers: panels, units, a baseline.

The charts themselves heed the rest, which only change how they are drawn.
"""

import re
from collections.abc import Iterator, Mapping
from dataclasses import replace

from shardbench.analysis import samples
from shardbench.experiment import appearance
from shardbench.experiment.appearance import UNITS, Appearance, Look
from shardbench.report.charts import wording
from shardbench.report.charts.bars import Bars, Panel, Values
from shardbench.report.charts.drawing import Chart, join_sentences
from shardbench.report.charts.lines import Lines, Series


def restyled(chart: Chart, look: Look) -> Chart:
    chart = replace(chart, look=look, title=look.title or chart.title)
    if isinstance(chart, Bars):
        chosen = [panel for name in look.panels for panel in chart.panels if panel.name == name]
        chosen = [replace(panel, is_drawn=True) for panel in chosen]
        panels = [_scaled(panel, *_in_units(panel.axis, look)) for panel in chosen or chart.panels]
        chart = replace(chart, panels=panels)
        return _relative_bars(chart, look.baseline) if look.baseline else chart
    if isinstance(chart, Lines) and not (chart.slopes or chart.levels):  # a guide fixes the unit
        y, factor = _in_units(chart.y, look)
        series = [_scaled_curve(one, dict.fromkeys(one.points, factor)) for one in chart.series]
        chart = replace(chart, y=y, series=series)
        return _relative_curves(chart, look.baseline) if look.baseline else chart
    return chart


def _in_units(axis: str, look: Look) -> tuple[str, float]:
    """The axis' label with its new unit, and what to multiply its values by."""
    for old, new in look.units.items():
        if old in axis.replace(",", " ").split():
            renamed = re.sub(rf"(?<!\S){re.escape(old)}(?![^\s,])", new, axis)
            return renamed, UNITS[old][old] / UNITS[old][new]
    return axis, 1.0


def _scaled(panel: Panel, axis: str, factor: float) -> Panel:
    def each(by_name: Mapping[str, Values]) -> dict[str, Values]:
        return {name: [v and v * factor for v in values] for name, values in by_name.items()}

    scaled = [samples.scaled(own, factor) for own in panel.samples]
    return replace(
        panel, axis=axis, samples=scaled, ceilings=each(panel.ceilings), parts=each(panel.parts)
    )


def _scaled_curve(series: Series, factors: Mapping[float, float]) -> Series:
    """A point without a factor loses its samples."""
    points = {}
    for x, own in series.points.items():
        points[x] = samples.scaled(own, factors[x]) if x in factors else []
    ideal = {x: value * factors[x] for x, value in series.ideal.items() if x in factors}
    return replace(series, points=points, ideal=ideal)


def _relative(axis: str, baseline: str, look: Look) -> str:
    return f"{wording.renamed(axis, look)}, divided by {wording.renamed(baseline, look)}"


def _undivided(chart: Chart, baseline: str, found: int) -> str:
    cause = "has no result" if found == 1 else f"matches {found} configurations"
    return join_sentences([chart.note, f"Not divided by the baseline {baseline}, which {cause}"])


def _relative_bars(chart: Bars, baseline: str) -> Bars:
    found = wording.matching([cell.label for cell in chart.cells], baseline)
    panels = []
    for panel in chart.panels:
        median = samples.median(panel.samples[found[0]]) if len(found) == 1 else None
        axis = _relative(panel.axis, baseline, chart.look)
        panels.append(_scaled(panel, axis, 1 / median) if median else panel)
    if all(new is old for new, old in zip(panels, chart.panels, strict=True)):
        return replace(chart, note=_undivided(chart, baseline, len(found)))
    return replace(chart, panels=panels)


def _relative_curves(chart: Lines, baseline: str) -> Lines:
    found = wording.matching([series.label for series in chart.series], baseline)
    spreads = chart.series[found[0]].spreads() if len(found) == 1 else {}
    factors = {x: 1 / spread.median for x, spread in spreads.items() if spread.median}
    if not factors:
        return replace(chart, note=_undivided(chart, baseline, len(found)))
    note = chart.note
    if any(series.spreads().keys() - factors.keys() for series in chart.series):
        note = join_sentences([note, "Points at which the baseline has no result are left out"])
    series = [_scaled_curve(one, factors) for one in chart.series]
    return replace(chart, y=_relative(chart.y, baseline, chart.look), series=series, note=note)


def unused_options(asked: Appearance, charts: Mapping[str, Chart]) -> Iterator[str]:
    """What the user has named and no figure has, which may be a typing error."""
    for pattern, options in [("*", asked.for_all), *asked.figures.items()]:
        own = [chart for name, chart in charts.items() if appearance.matches(name, pattern)]
        if not own and options:
            yield f"appearance: no figure has the name {pattern!r}"
            continue
        look = Look(**options)
        texts = [text for chart in own for text in chart.texts()] if options else []
        for words in (*look.names, *look.order, *filter(None, [look.baseline])):
            if not wording.matching(texts, words):
                where = "any figure" if pattern == "*" else repr(pattern)
                yield f"appearance: no label of {where} says {words!r}"
        panels = {panel.name for chart in own if isinstance(chart, Bars) for panel in chart.panels}
        for name in look.panels:
            if name not in panels:
                yield f"appearance: no panel {name!r}. Valid: {', '.join(sorted(panels))}"
