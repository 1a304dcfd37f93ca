"""Tokens per second, and TFLOP/s beside the device's ceiling."""

from matplotlib.figure import Figure

from shardbench.experiment.settings import cycle_of
from shardbench.records import summary
from shardbench.report.cells import Cell, matmul_ceiling
from shardbench.report.figures import drawing
from shardbench.report.tables import Tables


def draw(study: str, cells: list[Cell], tables: Tables) -> Figure | None:
    if all(cell.example["steps"] == 0 for cell in cells):
        return None
    rates = [
        [
            cell.example["tokens_per_step"] / seconds
            for steps in cell.steps(tables.steps)
            for seconds in summary.step_samples(steps, cycle_of(cell.example["offload_method"]))
        ]
        for cell in cells
    ]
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
