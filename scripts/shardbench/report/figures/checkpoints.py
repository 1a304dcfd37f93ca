"""Checkpoint bandwidth beside the disk's, what training loses, and which saves resume."""

from shardbench.analysis import ceilings, samples
from shardbench.analysis.cells import Cell, names, without
from shardbench.analysis.tables import Row, Tables
from shardbench.records import migration
from shardbench.report.charts.bars import Bars, Panel
from shardbench.report.charts.drawing import CROSS, join_sentences
from shardbench.report.charts.matrix import Matrix, Verdict
from shardbench.runs.catalog import SETTINGS
from shardbench.settings.declaration import TRAINING_JOBS

_EXACT = "\N{CHECK MARK}"
_ROUNDED = "\N{ALMOST EQUAL TO}"
_UNSUPPORTED = "\N{EN DASH}"
_KEY_TO_SIGNS = (
    f"{_EXACT} bit for bit, {_ROUNDED} within rounding, {CROSS} not resumed, "
    f"{_UNSUPPORTED} unsupported"
)
_ERROR_COLUMNS = ("resume_loss_error", "resume_state_error")
# The stem of a column of seconds, the probe that bounds it, and its name.
_TRANSFERS = (("durable", "disk_write", "save until durable"), ("load", "disk_read", "cold load"))
_DISK_NOISE = 1.1  # by this factor a writer may beat the probe by chance


def bandwidth(cells: list[Cell], tables: Tables) -> Bars:
    panels = []
    has_probe = outruns_the_probe = False
    for kind, link, name in _TRANSFERS:
        rates, probed = [], []  # GB/s for each cell
        for cell in cells:
            rates.append(samples.save_rates(cell, tables, f"{kind}_seconds"))
            ceiling, rate = ceilings.disk(tables, cell.example, link), samples.median(rates[-1])
            probed.append(ceiling and ceiling / 1e9)
            if ceiling:
                has_probe = True
                outruns_the_probe |= (rate or 0) > _DISK_NOISE * ceiling / 1e9
        axis, limits = f"{name}, GB/s", {"probed disk": probed}
        panels.append(Panel(f"{kind}_gb_per_second", axis, rates, ceilings=limits))
    if cells[0].key["job"] in TRAINING_JOBS:
        stalls = [samples.saves(cell, tables, "stall_seconds") for cell in cells]
        panels.append(Panel("stall_seconds", "stall, s", stalls))
    costs = [samples.saves(cell, tables, "cost_seconds") for cell in cells]
    if any(map(any, costs)):
        panels.append(Panel("cost_seconds", "whole cost, s", costs))

    filesystems = {run["filesystem"] for cell in cells for run in cell.ok if run["filesystem"]}
    notes = []
    if filesystems:
        notes.append(f"On {', '.join(sorted(filesystems))}")
    if not has_probe:
        notes.append("No matching probe")
    if outruns_the_probe:
        notes.append("A writer outran the probe: try a larger probe_bytes")
    if any(migration.timed_its_first_save(run) for cell in cells for run in cell.timed):
        notes.append("With first, cold saves, which are no fair comparison")
    return Bars(title="checkpoints", cells=cells, panels=panels, note=join_sentences(notes))


def resumes(cells: list[Cell], _tables: Tables) -> Matrix:
    """The writer and its own settings choose the column, and all other settings the row."""
    writer_settings = ["writer"] + [name for name, entry in SETTINGS.items() if entry.writers]
    row_keys, column_keys = [], []
    for cell in cells:
        row_keys.append(dict(without(cell.key, writer_settings)))
        column_keys.append({"job": "resume"} | {name: cell.key[name] for name in writer_settings})
    rows: dict[str, dict[str, Verdict]] = {}
    for row, column, cell in zip(names(row_keys), names(column_keys), cells, strict=True):
        rows.setdefault(row, {})[column] = _verdict(cell)
    return Matrix(title="resuming", cells=cells, rows=rows, across="writer", note=_KEY_TO_SIGNS)


def _verdict(cell: Cell) -> Verdict:
    errors: Row = {}
    for column in _ERROR_COLUMNS:
        # Not `cell.values`, which leaves out the runs that failed through these very errors.
        known = [run[column] for run in cell.runs if run[column] is not None]
        errors[column] = max(known, default=None)
    if cell.faults:
        words = cell.faults.replace("_", " ")
        if all(run["status"] == "unsupported" for run in cell.runs):
            return Verdict(None, _UNSUPPORTED, words, errors)
        return Verdict(False, CROSS, words, errors)
    worst = max(error or 0 for error in errors.values())
    if worst:
        return Verdict(True, _ROUNDED, f"within {worst:.1e}", errors)
    return Verdict(True, _EXACT, "bit for bit", errors)
