"""What `shardbench plan` would have predicted, against what was measured."""

from statistics import median

from shardbench.analysis import rows, samples
from shardbench.analysis.cells import Cell
from shardbench.analysis.tables import Tables
from shardbench.report.charts.lines import Lines, Series
from shardbench.runs import footprint

# For each column that is predicted: its name, and its unit's name and size.
_AXES = {
    "peak_device_bytes": ("peak GPU memory", "GiB", 2**30),
    "step_seconds": ("step time", "s", 1),
}


def scatter(cells: list[Cell], tables: Tables, column: str) -> Lines | None:
    """A point for each cell that has both a measurement and a prediction."""
    name, unit_name, unit = _AXES[column]
    series, errors, shown = [], [], []
    for cell in cells:
        measured = samples.median(samples.column(cell, column))
        settings = rows.settings_of(cell.example) if measured else None
        if not measured or not settings:
            continue
        predicted: float | None = None
        if column == "peak_device_bytes":
            predicted = footprint.device_bytes(settings, rows.machine_of(cell.example))
        elif rates := rows.rates_of(tables, cell.example):
            predicted = footprint.step_seconds(settings, rates)
        if predicted:
            point = {measured / unit: [[predicted / unit]]}
            series.append(Series(cell.label, settings.engine, point, group=settings.engine))
            errors.append(abs(predicted / measured - 1))
            shown.append(cell)
    if not series:
        return None
    return Lines(
        title=f"predicted against measured {name}",
        cells=shown,
        series=series,
        x=f"measured {name}, {unit_name}",
        y=f"predicted, {unit_name}",
        slopes={"no error": 1},
        note=f"The median error is {median(errors):.0%}",
    )
