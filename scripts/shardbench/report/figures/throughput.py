"""Tokens per second, and TFLOP/s beside the device's ceiling."""

from matplotlib.figure import Figure

from shardbench.experiment.settings import cycle_of
from shardbench.records import summary
from shardbench.report.cells import Cell, matmul_ceiling
from shardbench.report.figures import drawing
from shardbench.report.tables import Tables


def _seconds(cell: Cell, tables: Tables) -> list[float]:
    cycle = cycle_of(cell.example["offload_method"])
    return [s for steps in cell.steps(tables.steps) for s in summary.step_samples(steps, cycle)]


def draw_step_time(study: str, cells: list[Cell], tables: Tables) -> Figure | None:
    if all(cell.example["steps"] == 0 for cell in cells):
        return None
    figure, (axes,) = drawing.bar_canvas(f"{study}: step time", cells, 1)
    drawing.bars(axes, cells, [_seconds(cell, tables) for cell in cells], "seconds for a step")
    return figure


def draw(study: str, cells: list[Cell], tables: Tables) -> Figure | None:
    if all(cell.example["steps"] == 0 for cell in cells):
        return None
    rates = [[c.example["tokens_per_step"] / s for s in _seconds(c, tables)] for c in cells]
    return _draw(f"{study}: training throughput", cells, tables, rates, 1)


def draw_evaluation(study: str, cells: list[Cell], tables: Tables) -> Figure | None:
    cells = [cell for cell in cells if cell.example["eval_data"]]
    rates = [
        [
            rate
            for steps in cell.steps(tables.steps)
            for rate in summary.eval_rates(steps, cell.example["seq_len"])
        ]
        for cell in cells
    ]
    return _draw(f"{study}: evaluation throughput", cells, tables, rates, 1 / 3) if cells else None


def _draw(
    title: str, cells: list[Cell], tables: Tables, rates: list[list[float]], share: float
) -> Figure:
    """`share` is that of a training step's FLOPs which a token costs."""
    figure, (left, right) = drawing.bar_canvas(title, cells, 2)
    tflops, measured = [], []
    for cell, samples in zip(cells, rates, strict=True):
        run = cell.example
        per_token = share * run["flops_per_token"] / (run["nodes"] * run["ranks_per_node"])
        tflops.append([rate * per_token / 1e12 for rate in samples])
        ceiling = matmul_ceiling(tables, run)
        measured.append(ceiling and ceiling / 1e12)
    drawing.bars(left, cells, rates, "tokens/s, all ranks")
    note = "" if any(measured) else "\n(no matching probe)"
    drawing.bars(right, cells, tflops, f"model TFLOP/s per device{note}")
    drawing.ceilings(right, measured, "matrix product")
    drawing.ceilings(right, [cell.example["peak_tflops"] for cell in cells], "datasheet", ":")
    return figure
