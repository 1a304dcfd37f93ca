"""Tokens per second, and TFLOP/s beside the device's ceiling."""

from matplotlib.figure import Figure

from shardbench.report.cells import Cell, matmul_ceiling
from shardbench.report.figures import drawing
from shardbench.report.tables import Tables


def draw(study: str, cells: list[Cell], tables: Tables) -> Figure:
    figure, (left, right) = drawing.bar_canvas(f"{study}: training throughput", cells, 2)
    timed = tables.steps[~tables.steps["warmup"] & ~tables.steps["skipped"]]
    rates, tflops, measured = [], [], []
    for cell in cells:
        run = cell.example
        seconds = cell.rows(timed).groupby(["run_id", "step"])["seconds"].max()
        rate = run["tokens_per_step"] / seconds
        rates.append(list(rate))
        ranks = run["nodes"] * run["ranks_per_node"]
        tflops.append(list(rate * run["flops_per_token"] / ranks / 1e12))
        ceiling = matmul_ceiling(tables, run)
        measured.append(ceiling and ceiling / 1e12)
    drawing.bars(left, cells, rates, "tokens/s, all ranks")
    note = "" if any(measured) else " (no matching probe)"
    drawing.bars(right, cells, tflops, f"model TFLOP/s per device{note}")
    drawing.ceilings(right, measured, "matrix product")
    drawing.ceilings(right, [cell.example["peak_tflops"] for cell in cells], "datasheet", ":")
    return figure
