"""A history: a folder with a copy of each night's tables, and what changed between them."""

import shutil
import uuid
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path

from shardbench.analysis import changes, joining, measures, samples, tables
from shardbench.analysis.cells import Cell, FrozenKey, cells, names, without
from shardbench.system.errors import InputError
from shardbench.system.files import digest_value

NIGHTS, LATEST = "nights", "latest"
FINAL_LOSS = "final loss"


@dataclass(frozen=True)
class Point:
    """A cell in one night."""

    night: str
    time: datetime
    cell: Cell
    values: dict[str, float]
    changes: list[changes.Change]
    """Since the last night in which the configuration was measured."""


def add(history: Path, report: Path) -> tuple[Path, bool]:
    """The night's folder, and whether it is new. A night is never changed or removed."""
    nights = history / NIGHTS
    if not nights.is_dir() and history.exists() and any(history.iterdir()):
        raise InputError(f"{history} is no history, and not empty. Name the history's folder first")
    runs = tables.read(report).runs
    starts = [run["started_at"] for run in runs if run["started_at"]]
    built = datetime.fromtimestamp((report / "runs.parquet").stat().st_mtime, UTC)
    # Where no run has started, only the report knows its night.
    time = datetime.fromisoformat(max(starts)).astimezone(UTC) if starts else built
    digest = digest_value(
        [[run[name] for name in (*joining.MEASUREMENT, "status")] for run in runs]
    )
    night = nights / f"{time:%Y-%m-%dT%H%M%SZ}-{digest[:8]}"
    if night.exists():
        return night, False

    draft = nights / f".{uuid.uuid4().hex}.part"
    draft.mkdir(parents=True)
    try:
        joining.write({None: report}, draft)
        draft.rename(night)
        draft.symlink_to(_folders(history)[-1].relative_to(history))
        draft.replace(history / LATEST)
    finally:
        shutil.rmtree(draft, ignore_errors=True)
    return night, True


def _folders(history: Path) -> list[Path]:
    """The oldest first."""
    return sorted(path for path in (history / NIGHTS).glob("[0-9]*Z-*") if path.is_dir())


def read(history: Path) -> dict[str, dict[str, list[Point]]]:
    """By study and by configuration, the points in the order of time."""
    if not _folders(history):
        raise InputError(f"{history} has no night. Add one: shardbench history {history} REPORT")
    found = []
    for folder in _folders(history):
        night = tables.read(folder)
        for study, runs in night.studies().items():
            for key, cell in _by_configuration(cells(runs)):
                found.append((study, key, _point(cell, night, folder.name)))

    # A run that died early has not resolved `device: auto` and the like, so its id places it.
    key_of_run = {run["run_id"]: key for _, key, point in found for run in point.cell.ok}
    studies: dict[str, dict[FrozenKey, list[Point]]] = {}
    for study, key, point in found:
        line = key if point.cell.ok else key_of_run.get(point.cell.example["run_id"], key)
        _extend(studies.setdefault(study, {}).setdefault(line, []), point)
    labelled = {}
    for study, series in studies.items():
        labels = names([dict(key) for key in series])
        labelled[study] = dict(zip(labels, series.values(), strict=True))
    return labelled


def _by_configuration(own: list[Cell]) -> Iterator[tuple[FrozenKey, Cell]]:
    """A line goes on through a new driver, library or version of the model's file."""
    keys = [without(cell.key, measures.CIRCUMSTANCES) for cell in own]
    counts = Counter(keys)
    for key, cell in zip(keys, own, strict=True):
        # Only where a night has one configuration on two kinds of device is that part of its name.
        device = cell.key["device_name"] if counts[key] > 1 else None
        yield (*key, ("device_name", device)), cell


def _point(cell: Cell, night: tables.Tables, name: str) -> Point:
    starts = [run["started_at"] for run in cell.runs if run["started_at"]]
    time = datetime.fromisoformat(max(starts, default=name.partition("Z")[0] + "Z"))
    values = {measure: own.value for measure, own in measures.of_cell(cell, night).items()}
    if (loss := samples.median(samples.column(cell, "final_loss"))) is not None:
        values[FINAL_LOSS] = loss
    return Point(name, time, cell, values, changes=[])


def _extend(points: list[Point], new: Point) -> None:
    if points and points[-1].time == new.time and _identity(points[-1].cell) == _identity(new.cell):
        return  # that night measured only other cells again
    # A run that died early has not recorded its platform, which is no change of it.
    known = next((point.cell for point in reversed(points) if _connected(point.cell)), None)
    if known and _connected(new.cell):
        new.changes.extend(changes.between(_connected(known), _connected(new.cell)))
    points.append(new)


def _connected(cell: Cell) -> list[tables.Row]:
    return cell.ok or [run for run in cell.runs if run["backend"]]


def _identity(cell: Cell) -> list[list[object]]:
    return [[run[name] for name in joining.MEASUREMENT] for run in cell.runs]
