"""Checkpoint bandwidth beside the disk's, and the stall."""

from matplotlib.figure import Figure

from shardbench.report.cells import Cell, disk_ceiling
from shardbench.report.figures import drawing
from shardbench.report.tables import Tables


def draw(study: str, cells: list[Cell], tables: Tables) -> Figure:
    systems = sorted({run["filesystem"] for cell in cells for run in cell.ok if run["filesystem"]})
    title = " on ".join([f"{study}: checkpoints", *([", ".join(systems)] if systems else [])])
    figure, (write, read, stall) = drawing.bar_canvas(title, cells, 3)
    saves = [cell.rows(tables.checkpoints) for cell in cells]
    for axes, column, link, name in (
        (write, "durable_seconds", "disk_write", "save until durable"),
        (read, "load_seconds", "disk_read", "cold load"),
    ):
        limits = [disk_ceiling(tables, cell.example, link) for cell in cells]
        rates = [list((rows["bytes"] / rows[column] / 1e9).dropna()) for rows in saves]
        note = "" if any(limits) else "\n(no matching probe)"
        drawing.bars(axes, cells, rates, f"{name}, GB/s{note}")
        drawing.ceilings(axes, [limit and limit / 1e9 for limit in limits], link.replace("_", " "))
    drawing.bars(stall, cells, [list(rows["stall_seconds"]) for rows in saves], "stall, s")
    return figure
