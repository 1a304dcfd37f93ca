"""What a rehearsal measured on one device, beside the step that is predicted from it."""

from shardbench.analysis import rehearsals, samples
from shardbench.analysis.cells import Cell
from shardbench.analysis.tables import Tables
from shardbench.report.charts.bars import Bars, Panel
from shardbench.report.charts.drawing import join_sentences

_PARTS = {  # each name in the legend, and its column
    "measured": "compute_seconds",
    "predicted waiting": "predicted_waiting_seconds",
    "predicted bubble": "predicted_bubble_seconds",
}


def steps(cells: list[Cell], tables: Tables) -> Bars | None:
    computed = [rehearsals.compute_seconds(cell, tables) for cell in cells]
    if not any(computed):
        return None
    panels = [Panel("compute_seconds", "measured compute of a rank, s", computed)]

    predicted = [samples.column(cell, "predicted_step_seconds") for cell in cells]
    if any(predicted):
        parts = {}
        for name, column in _PARTS.items():
            medians = [samples.median(samples.column(cell, column)) for cell in cells]
            if any(medians):
                parts[name] = [
                    value if step else None for value, step in zip(medians, predicted, strict=True)
                ]
        axis = "predicted step, s"
        panels.append(Panel("predicted_step_seconds", axis, predicted, parts=parts, first_fill=1))

    place = "device" if any(cell.values("peak_device_bytes") for cell in cells) else "host"
    peaks = [samples.column(cell, f"peak_{place}_bytes", 2**30) for cell in cells]
    axis = f"measured {'GPU' if place == 'device' else place} memory, GiB"
    panels.append(Panel(f"peak_{place}_gib", axis, peaks))

    note = join_sentences(["One rank ran alone, without communication", *rehearsals.caveats(cells)])
    return Bars(title="rehearsed step", cells=cells, panels=panels, lowest_first=True, note=note)
