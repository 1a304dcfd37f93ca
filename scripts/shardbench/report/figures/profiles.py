"""From the ceiling down to the measured speed, for the runs with `profile_steps`."""

from statistics import fmean

from shardbench.analysis import ceilings, samples
from shardbench.analysis.cells import Cell
from shardbench.analysis.tables import Tables
from shardbench.records.traces import PARTS
from shardbench.report.charts.drawing import Chart
from shardbench.report.charts.waterfall import Level, Waterfall

_MOST_CHARTS = 12
_PRODUCTS = ("matmul_seconds", "attention_seconds")
_NOTE = (
    "A label gives the part's time, and its share of the step. Compare those: "
    "the same time makes a shorter bar further down"
)


def waterfalls(cells: list[Cell], tables: Tables) -> dict[str, Chart]:
    """One for each cell, numbered in the study's order."""
    charts: dict[str, Chart] = {}
    for number, cell in enumerate(cells, 1):
        if cell.values("python_seconds") and len(charts) < _MOST_CHARTS:
            charts[f"-{number}"] = Waterfall(
                title=f"from the ceiling to the speed of {cell.label}",
                cells=[cell],
                levels=_levels(cell, tables),
                axis="tokens/s",
                note=f"{cell.label}. {_NOTE}" if len(cells) > 1 else _NOTE,
            )
    return charts


def _levels(cell: Cell, tables: Tables) -> list[Level]:
    # The mean shares of the repeats, of the median step that the other figures show.
    step_seconds = samples.median(samples.step_seconds(cell, tables))
    assert step_seconds is not None
    runs = [run for run in cell.timed if run["python_seconds"] is not None]
    seconds = {}
    for column in PARTS:
        seconds[column] = step_seconds * fmean(run[column] / run["step_seconds"] for run in runs)

    products = sum(seconds.pop(column) for column in _PRODUCTS)
    ceiling = _ceiling(cell, tables)
    if ceiling and ceiling[1] < products:
        name, at_the_ceiling = ceiling
        parts = {name: at_the_ceiling, "products and attention below it": products - at_the_ceiling}
    else:
        parts = {"products and attention alone": products}
    parts |= {PARTS[column]: own for column, own in seconds.items() if own}

    levels, so_far = [], 0.0
    for name, own in parts.items():
        so_far += own
        if so_far:
            levels.append(Level(name, own, cell.example["tokens_per_step"] / so_far))
    return levels


def _ceiling(cell: Cell, tables: Tables) -> tuple[str, float] | None:
    """Its name, and the seconds that the model's FLOPs take at that rate."""
    run = cell.example
    name, rate = "the probed ceiling", ceilings.matmul(tables, run)
    if not rate and run["peak_tflops"]:
        name, rate = "the datasheet's peak", run["peak_tflops"] * 1e12
    if not rate or not run["flops_per_token"]:
        return None
    return name, run["flops_per_token"] * run["tokens_per_step"] / cell.ranks / rate
