"""Joins an experiment's runs into the tables, and reads them back."""

import json
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import cached_property, partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy.typing as npt
import pandas as pd
import pyarrow as pa
from pydantic import TypeAdapter, ValidationError

from shardbench.analysis import privacy, recipe
from shardbench.experiment.appearance import Appearance
from shardbench.experiment.plan import studies_by_run
from shardbench.experiment.sections import DeclaredFigure
from shardbench.records import damage, migration, parquet, staleness, summary
from shardbench.records.layout import RunFolder, read_plan, why_no_tokens
from shardbench.records.schemas import TABLES
from shardbench.system import secrets
from shardbench.system.errors import InputError

FIGURES_KEY = "shardbench.figures"
APPEARANCE_KEY = "shardbench.appearance"
STALE_KEY = "shardbench.stale"
RECIPES_KEY = "shardbench.recipes"
RECIPES = TypeAdapter(dict[str, recipe.Recipe])
# Runs are joined in batches, since a table of one row takes far more memory than its share of a
# joined one.
_RUNS_PER_BATCH = 100
_READER_THREADS = 4

Row = dict[str, Any]


def run_key(run: Row) -> str:
    """Tells runs apart in a joined report too, where two sources can have a run with one id."""
    source = run.get("source")
    return f"{source}/{run['run_id']}" if source else str(run["run_id"])


class _IndexedTable(NamedTuple):
    """A table as plain arrays, so that looking up one run's rows needs no scan."""

    positions_by_run: dict[Any, Any]
    columns: dict[str, npt.NDArray[Any]]


@dataclass(frozen=True)
class Tables:
    """A report's tables, and the figures that its experiment declares."""

    runs: list[Row]
    """Beside its columns a row has `stale`: why the run was so when the tables were joined."""
    steps: pd.DataFrame
    checkpoints: pd.DataFrame
    probes: pd.DataFrame
    figures: dict[str, DeclaredFigure] = field(default_factory=dict)
    appearance: Appearance = field(default_factory=Appearance)
    recipes: dict[str, recipe.Recipe] = field(default_factory=dict)
    """By source, which is empty in a report that joins no others."""
    collectives: pd.DataFrame = field(default_factory=TABLES["collectives"].empty_table().to_pandas)

    def studies(self) -> dict[str, list[Row]]:
        """The runs of each study. A run can be in several."""
        runs_by_study: dict[str, list[Row]] = {}
        for run in self.runs:
            for study in run["studies"]:
                runs_by_study.setdefault(study, []).append(run)
        return runs_by_study

    @cached_property
    def probe_runs(self) -> list[Row]:
        return [run for run in self.runs if run["job"] == "probe" and run["status"] == "ok"]

    @cached_property
    def _indexed(self) -> dict[str, _IndexedTable]:
        frames = {"steps": self.steps, "checkpoints": self.checkpoints, "probes": self.probes}
        frames["collectives"] = self.collectives
        indexed = {}
        for name, frame in frames.items():
            columns = {column: frame[column].to_numpy() for column in frame.columns}
            keys = frame["run_id"]
            if "source" in frame and frame["source"].notna().any():
                keys = (frame["source"] + "/").fillna("") + keys  # as in `run_key`
            indexed[name] = _IndexedTable(frame.groupby(keys).indices, columns)
        return indexed

    def of(self, run: Row, name: str) -> list[Row]:
        """A run's rows in the table `name`, with None for what is unknown."""
        table = self._indexed[name]
        positions = table.positions_by_run.get(run_key(run), [])
        columns = []
        for array in table.columns.values():
            # pandas reads a null as NaN, which is the only value that differs from itself.
            columns.append([None if v != v else v for v in array[positions].tolist()])
        return [dict(zip(table.columns, row, strict=True)) for row in zip(*columns, strict=True)]


def collect(report: Path, destination: Path | None = None) -> None:
    """Writes the tables for the plan that lies in `report`, by default into the same folder."""
    plan = read_plan(report)
    plan["recipe"] = recipe.read(report)
    studies = studies_by_run(plan["studies"])
    results = report.parent.parent
    folders = [RunFolder.of(results, run_id) for run_id in studies]
    starts = range(0, len(folders), _RUNS_PER_BATCH)
    batches = [folders[start : start + _RUNS_PER_BATCH] for start in starts]
    with ThreadPoolExecutor(_READER_THREADS) as pool:
        joined = list(pool.map(partial(_join, plan["skipped"]), batches))
    # runs.parquet is written last, since readers recognise a report by it.
    for name in reversed(TABLES):
        table = pa.concat_tables(batch.pop(name) for batch in joined).combine_chunks()
        if name == "runs":
            table = _with_plan(privacy.public(table), list(studies.values()), plan)
        parquet.write((destination or report) / f"{name}.parquet", table)


def _join(skipped: Mapping[str, str], folders: list[RunFolder]) -> dict[str, pa.Table]:
    parts = {name: [schema.empty_table()] for name, schema in TABLES.items()}
    for folder in folders:
        stored = damage.read(folder)
        own = stored.tables
        if not folder.record.exists():  # a run that was cut off keeps what it had measured
            run, too_large = folder.read_run(), skipped.get(folder.run_id)
            row = summary.unmeasured_row(run, too_large, why_no_tokens(folder.results, run))
            own["runs"] = parquet.from_rows("runs", [row])
        elif stored.damage:
            own = {"runs": parquet.from_rows("runs", [damage.row_of(folder, stored)])}
        for name, table in own.items():
            parts[name].append(table)
    return {name: pa.concat_tables(tables).combine_chunks() for name, tables in parts.items()}


def _with_plan(runs: pa.Table, studies: list[list[str]], plan: Row) -> pa.Table:
    """Adds each run's studies, the declarations of figures and why runs are stale, so that a report
    needs only its tables."""
    first_studies = [names[0] for names in studies]
    for column, values in (("study", first_studies), ("studies", studies)):
        index = runs.schema.get_field_index(column)
        runs = runs.set_column(index, runs.field(index), [values])
    stale = staleness.reasons(runs.select(staleness.COLUMNS).to_pylist())
    added = {FIGURES_KEY: json.dumps(plan["figures"]), STALE_KEY: json.dumps(stale)}
    added[APPEARANCE_KEY] = json.dumps(plan["appearance"])
    if plan["recipe"]:
        added[RECIPES_KEY] = RECIPES.dump_json({"": plan["recipe"]}).decode()
    added = {key: secrets.hide(text) for key, text in added.items()}
    return runs.replace_schema_metadata(runs.schema.metadata | added)


def read(report: Path, job: str | None = None) -> Tables:
    """Reads a report's tables. With `job`, it keeps only that job's runs and reads no steps."""
    if not (report / "runs.parquet").is_file():
        raise InputError(
            f"{report} has no runs.parquet. Name a folder such as results/reports/smoke"
        )
    tables = {}
    for name, schema in TABLES.items():
        if job and name in ("steps", "collectives"):
            tables[name] = schema.empty_table()
        else:
            tables[name] = parquet.of_report(report, name)
    runs = tables["runs"]
    if job:
        has_job = [name == job for name in runs["job"].to_pylist()]
        runs = runs.filter(pa.array(has_job, pa.bool_()))
    runs = privacy.public(runs)
    # The metadata names labels and settings' values, and so may hold the secrets that those did.
    stored = parquet.metadata(report / "runs.parquet")
    declared, stale, appearance = (
        json.loads(secrets.hide(stored.get(key, "{}")))
        for key in (FIGURES_KEY, STALE_KEY, APPEARANCE_KEY)
    )
    try:
        recipes = RECIPES.validate_json(secrets.hide(stored.get(RECIPES_KEY, "{}")))
    except ValidationError:
        raise InputError(
            f"the experiment that {report / 'runs.parquet'} holds is damaged"
        ) from None
    return Tables(
        runs=[migration.row(run) | {"stale": stale.get(run_key(run))} for run in runs.to_pylist()],
        steps=tables["steps"].to_pandas(),
        checkpoints=tables["checkpoints"].to_pandas(),
        probes=tables["probes"].to_pandas(),
        figures={name: DeclaredFigure(**fields) for name, fields in declared.items()},
        appearance=Appearance.model_validate(appearance),
        recipes=recipes,
        collectives=tables["collectives"].to_pandas(),
    )
