"""Any column against any other: for an experiment's `figures`, and for a study's numeric axes."""

import re
from functools import partial

from shardbench.analysis import samples
from shardbench.analysis.cells import MODEL, Cell, along, cells, matching
from shardbench.analysis.labels import distinguishing
from shardbench.analysis.samples import Samples
from shardbench.analysis.tables import Tables
from shardbench.experiment.sections import DeclaredFigure
from shardbench.report.charts.bars import Bars, Panel
from shardbench.report.charts.drawing import Chart
from shardbench.report.charts.lines import Lines, Series
from shardbench.runs import columns

# The columns that may change along a curve together with its x.
_VARIES_WITH = {
    "micro_batch": ("accumulation", "global_batch"),
    "accumulation": ("global_batch", "micro_batch"),
    "global_batch": ("accumulation", "micro_batch"),
    "seq_len": ("model.positions", "model"),
    "nodes": ("global_batch", "accumulation", "micro_batch"),
    "ranks_per_node": ("threads_per_rank", "global_batch", "accumulation", "micro_batch"),
    "model.hidden": ("model", "model.heads"),
    "parameters": MODEL,
    "flops_per_token": MODEL,
}
_SWEEP_AXES = (
    "micro_batch",
    "accumulation",
    "seq_len",
    "device_memory_limit",
    "model.layers",
    "model.hidden",
    "global_batch",
)
_MIN_SWEEP_VALUES = 3
_MIN_RANGE_FOR_LOG = 8  # the ratio of the largest x to the smallest
# A unit's name and size, by a part of a column's name. The first that matches counts.
_UNITS = {
    "tokens_per_second": ("tokens/s", 1),
    "samples_per_second": ("samples/s", 1),
    "tflops": ("TFLOP/s", 1),
    "flops_per_token": ("GFLOP", 1e9),
    "seconds": ("s", 1),
    "bytes": ("GiB", 2**30),
    "memory": ("GiB", 2**30),
    "buffer": ("MiB", 2**20),
    "seq_len": ("tokens", 1),
    "batch": ("samples", 1),
    "parameters": ("millions", 1e6),
    "loss_error": ("nats", 1),
    "_loss": ("nats per target", 1),
    "mfu": ("%", 0.01),
    "hfu": ("%", 0.01),
    "accuracy": ("%", 0.01),
    "f1": ("%", 0.01),
    "_share": ("%", 0.01),
    "measuring_overhead": ("%", 0.01),
}


def declared(figure: DeclaredFigure, tables: Tables) -> Chart | None:
    runs = matching(tables.runs, figure.studies, figure.where)
    # Filtering by job, and not by value, keeps the failed runs of the jobs that measure y.
    jobs = {run["job"] for run in runs if run[figure.y] is not None}
    if jobs:
        runs = [run for run in runs if run["job"] in jobs]
    if not runs:
        return None
    shown = cells(runs)
    # Curves if x is a number and there is a point to draw, and otherwise bars.
    if figure.x in columns.NUMBERS:
        if curves := _curves(figure, figure.x, shown, tables):
            return curves
    elif x := figure.x:
        # Bars with the same x stand together, in the order in which the values first appear.
        values = [cell.key[x] for cell in shown]
        shown.sort(key=lambda cell: values.index(cell.key[x]))
    y_label = _axis_label(figure.y)
    panel = Panel(y_label, y_label, [_measure(cell, figure.y, tables) for cell in shown])
    return Bars(title=_title(figure), cells=shown, panels=[panel])


def swept(study: list[Cell], tables: Tables) -> dict[str, Chart]:
    """Throughput along each size of which a study has three or more."""
    charts: dict[str, Chart] = {}
    varied = distinguishing([cell.key for cell in study])
    for axis in _SWEEP_AXES:
        is_varied = axis in varied or (axis.startswith("model.") and "model" in varied)
        values = {cell.key[axis] for cell in study} - {None}
        if not is_varied or len(values) < _MIN_SWEEP_VALUES:
            continue
        log = ["x"] if max(values) >= _MIN_RANGE_FOR_LOG * min(values) else []
        figure = DeclaredFigure(y="tokens_per_second", x=axis, log=log)
        curves = _curves(figure, axis, study, tables)
        if curves:
            charts[f"-by-{axis}"] = curves
    return charts


def _curves(figure: DeclaredFigure, x: str, shown: list[Cell], tables: Tables) -> Lines | None:
    _, x_unit = _unit(x)

    def x_of(cell: Cell) -> float | None:
        value: float | None = samples.median(samples.column(cell, x)) or cell.example[x]
        if value is None:
            return None
        fits_the_scale = value > 0 or "x" not in figure.log
        return value / x_unit if fits_the_scale else None

    free = [x]
    if x in _VARIES_WITH:
        free += _VARIES_WITH[x]
    elif x in MODEL:
        free.append("model")
    measure = partial(_measure, column=figure.y, tables=tables)
    series = [Series.of(label, curve, measure) for label, curve in along(shown, x_of, free).items()]
    x_label, y_label = _axis_label(x), _axis_label(figure.y)
    return Lines(_title(figure), shown, series, x_label, y_label, log=figure.log).if_any()


def _measure(cell: Cell, column: str, tables: Tables) -> Samples:
    """Speeds have a sample for each step, and all other columns one for each run."""
    if column == "step_seconds":
        return samples.step_seconds(cell, tables)
    if column == "tokens_per_second":
        return samples.tokens_per_second(cell, tables)
    _, unit = _unit(column)
    return samples.column(cell, column, unit)


def _title(figure: DeclaredFigure) -> str:
    if figure.title:
        return figure.title
    if figure.x:
        return f"{figure.y} by {figure.x}"
    return figure.y


def _unit(column: str) -> tuple[str, float]:
    for part, unit in _UNITS.items():
        if part in column:
            return unit
    return "", 1


def _axis_label(column: str) -> str:
    """A column's name in words, with its unit, such as "peak device memory, GiB"."""
    words = column.replace("tokens_per_second", "throughput").replace("_seconds", "_time")
    words = re.sub("(peak.*)_bytes", r"\1_memory", words).removesuffix("_bytes")
    words = words.replace("mfu", "MFU").replace("hfu", "HFU").replace("_", " ")
    unit_name, _ = _unit(column)
    return f"{words}, {unit_name}" if unit_name else words
