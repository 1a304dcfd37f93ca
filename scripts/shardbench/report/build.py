"""Builds a report's folder. The old report stays until all of the new one has been written."""

import contextlib
import shutil
import sys
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

from shardbench.analysis import joining, privacy, rehearsals, tables
from shardbench.records import migration, parquet
from shardbench.records.layout import STAMP_PREFIX, read_plan
from shardbench.records.schemas import TABLES
from shardbench.report import figures, own_files, page, restyling
from shardbench.report.charts import output
from shardbench.report.own_files import FIGURES, PAGE
from shardbench.system import secrets
from shardbench.system.errors import InputError
from shardbench.system.files import digest_files, user_cache, write_text

Change = Callable[[tables.Tables], tables.Tables]
"""May replace the figures and the appearance that the tables name."""


def from_runs(report: Path) -> None:
    """Joins the runs into tables, then draws the report from those."""
    # A stamp tells Snakemake that the report is up to date, which the old one no longer is.
    for stamp in report.glob(f"{STAMP_PREFIX}*"):
        stamp.unlink()
    (report / migration.PRIVATE_LOG).unlink(missing_ok=True)
    with draft_folder(report) as draft:
        tables.collect(report, draft)
        results = rehearsals.predicted(tables.read(draft), read_plan(report)["cluster"])
        rehearsals.store_predictions(draft, results)
        _draw(report, results, draft)
        _replace_with_tables(report, draft)


def from_tables(report: Path, change: Change = lambda results: results) -> Path:
    """Writes the figures and the page, and returns the page's path."""
    results = change(tables.read(report))
    with draft_folder(report) as draft:
        _draw(report, results, draft)
        path = own_files.replace(report, draft)
    _move_out_what_is_private(report)
    return path


def _move_out_what_is_private(report: Path) -> None:
    """The table lies beside the page, so it may hold no more than what is read from it."""
    path = report / "runs.parquet"
    stored, metadata = parquet.read(path, "runs"), parquet.metadata(path)
    runs = privacy.public(stored)
    cleaned = {key: secrets.hide(text) for key, text in metadata.items()}
    if runs.select(privacy.COLUMNS).equals(stored.select(privacy.COLUMNS)) and cleaned == metadata:
        return
    private = user_cache("private") / digest_files([path])
    private.mkdir(0o700, parents=True, exist_ok=True)
    shutil.copy(path, private)
    with contextlib.suppress(FileNotFoundError):
        shutil.move(report / migration.PRIVATE_LOG, private / migration.PRIVATE_LOG)
    parquet.write(path, runs.replace_schema_metadata(cleaned))
    note = f"{path} held training text or secrets, and now does not. The old one is in {private}"
    print(f"note: {note}", file=sys.stderr)


def from_reports(reports: Mapping[str | None, Path], target: Path, change: Change) -> Path:
    """Joins reports, by their source's name, into the folder `target`. Returns the page's path."""
    if target.resolve() in [report.resolve() for report in reports.values()]:
        raise InputError(f"{target} is one of the reports to join. Name another folder")
    has_tables = any((target / f"{name}.parquet").exists() for name in TABLES)
    if has_tables and not joining.is_joined(target):
        raise InputError(f"{target} has tables that were not joined there. Name another folder")
    with draft_folder(target) as draft:
        joining.write(reports, draft)
        # Figures without their tables may be any report's.
        is_orphaned = not has_tables and own_files.has_figures(target)
        if is_orphaned or (has_tables and not joining.supersedes(draft, target)):
            raise InputError(
                f"{target} holds another report, whose tables and figures would be lost. Name "
                f"another folder, such as {target / 'other'}, or name both reports to join them. "
                "Nothing was changed"
            )
        results = change(tables.read(draft))
        joining.store_figures(draft, results)
        _draw(target, results, draft)
        return _replace_with_tables(target, draft)


def _replace_with_tables(report: Path, draft: Path) -> Path:
    path = own_files.replace(report, draft)
    for name in reversed(TABLES):
        (draft / f"{name}.parquet").replace(report / f"{name}.parquet")
    return path


@contextlib.contextmanager
def draft_folder(report: Path) -> Iterator[Path]:
    draft = report / ".shardbench-draft"
    shutil.rmtree(draft, ignore_errors=True)  # a build that was killed leaves one
    (draft / FIGURES).mkdir(parents=True)
    try:
        yield draft
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def _draw(report: Path, results: tables.Tables, draft: Path) -> None:
    pictures, plain, notes = [], {}, []
    for study, name, chart in figures.charts(results):
        plain[name], styled = chart, restyling.restyled(chart, results.appearance.of(name))
        if styled.note != chart.note:  # about its baseline
            notes.append(f"{name}: {styled.note.removeprefix(chart.note).lstrip('. ')}")
        output.save(styled, chart.data(), draft / FIGURES / name)
        pictures.append(page.Picture(study, name, styled.title, draft / FIGURES / f"{name}.png"))
    notes += restyling.unused_options(results.appearance, plain)
    for note in notes:
        print(f"note: {note}", file=sys.stderr)
    write_text(draft / PAGE, page.render(report.resolve().name, results, pictures, notes))
