"""A small table of each study's main result. The numbers are those of the figures' bars."""

from shardbench.analysis import rehearsals, samples, stalls
from shardbench.analysis.cells import Cell
from shardbench.analysis.labels import number
from shardbench.analysis.tables import Tables
from shardbench.settings.declaration import SPEED_JOBS

_MOST_ROWS_OF_A_STUDY = 6


def table(studies: dict[str, list[Cell]], tables: Tables) -> list[tuple[str, str, str]]:
    """A heading and, for each study, its best cells. Empty if no run has a result."""
    rows = []
    for study, cells in studies.items():
        results = []
        for cell in cells:
            if cell.key["job"] in ("checkpoint", "storage"):
                rates, unit = samples.save_rates(cell, tables, "durable_seconds"), "GB/s saved"
            elif cell.key["job"] == "rehearsal":
                if seconds := samples.median(rehearsals.compute_seconds(cell, tables)):
                    results.append((-seconds, _rehearsed(cell, seconds), cell))
                continue
            elif cell.key["job"] not in SPEED_JOBS:
                continue  # a probe has many results, a resume job a verdict
            elif cell.key["steps"] == 0:
                rates, unit = samples.eval_rates(cell, tables), "tokens/s evaluated"
            else:
                rates, unit = samples.tokens_per_second(cell, tables), "tokens/s"
                unit += stalls.caveat(cell, tables)
            if value := samples.median(rates):
                results.append((value, f"{number(value)} {unit}", cell))
        results.sort(key=lambda result: result[0], reverse=True)
        for _, text, cell in results[:_MOST_ROWS_OF_A_STUDY]:
            rows.append((study, cell.label, f"{text} ({cell.faults})" if cell.faults else text))
        if len(results) > _MOST_ROWS_OF_A_STUDY:
            rows.append((study, f"and {len(results) - _MOST_ROWS_OF_A_STUDY:,} slower", ""))
    return [("study", "configuration", "median"), *rows] if rows else []


def _rehearsed(cell: Cell, computed: float) -> str:
    text = f"{number(computed)} s of compute"
    if peak := samples.median(samples.column(cell, "peak_device_bytes", 2**30)):
        text += f" in {number(peak)} GiB"
    if step := samples.median(samples.column(cell, "predicted_step_seconds")):
        text += f", {number(step)} s a step predicted"
    if cell.example["prediction_caveat"]:
        text += " for this device"
    return text
