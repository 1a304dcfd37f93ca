"""Sets finished runs aside, so that the workflow measures them again and nothing is lost."""

from collections.abc import Iterable
from typing import Any, get_args

from shardbench.records import damage, staleness
from shardbench.records.layout import RunFolder
from shardbench.system.errors import InputError, Status, unknown

STALE = "stale"
"""Stands for the runs that other code, libraries or hardware made, whatever their status."""


def read_statuses(text: str) -> set[str]:
    """The statuses that `--retry` lists, between commas or spaces."""
    valid = (*get_args(Status), STALE)
    names = set(text.lower().replace(",", " ").replace("-", "_").split())
    if not names:
        raise InputError(f"--retry: {unknown('status', '', valid)}")
    if invalid := names.difference(valid):
        raise InputError(f"--retry: {unknown('status', min(invalid), valid)}")
    return names


def record_of(folder: RunFolder) -> dict[str, Any] | None:
    """The row of a finished run, which is `failed` if one of its files is damaged."""
    if not folder.record.exists():
        return None
    return damage.row_of(folder, damage.read(folder))


def matching(folders: Iterable[RunFolder], statuses: set[str]) -> list[RunFolder]:
    """The finished runs that have one of these statuses. `folders` is a whole experiment."""
    rows = {}
    for folder in folders:
        if row := record_of(folder):
            rows[folder] = row
    stale = staleness.reasons(rows.values()) if STALE in statuses else {}
    return [f for f, row in rows.items() if row["status"] in statuses or row["run_id"] in stale]


def earlier_rows(folders: Iterable[RunFolder]) -> list[dict[str, Any]]:
    """The rows of the runs' attempts that were set aside."""
    return [
        damage.row_of(attempt, damage.read(attempt))
        for folder in folders
        for attempt in earlier(folder)
    ]


def earlier(folder: RunFolder) -> list[RunFolder]:
    """The attempts that were set aside, oldest first."""
    attempts = []
    for path in (folder.path / "attempts").glob("*"):
        attempt = RunFolder(path)
        if path.name.isdigit() and attempt.record.exists():
            attempts.append(attempt)
    return sorted(attempts, key=lambda attempt: int(attempt.path.name))


def set_aside(folder: RunFolder) -> None:
    """Moves a run's results to attempts/<number>/."""
    last_number = max((int(attempt.path.name) for attempt in earlier(folder)), default=0)
    target = folder.path / "attempts" / str(last_number + 1)
    target.mkdir(parents=True, exist_ok=True)
    staying = (folder.settings, folder.micro_batch)
    files = [path for path in folder.path.iterdir() if path.is_file() and path not in staying]
    if folder.model.exists():
        files.append(folder.model)
    # The record moves last, so an interrupted move is finished by the next one.
    files.sort(key=lambda path: path == folder.record)
    for path in files:
        path.rename(target / path.name)
