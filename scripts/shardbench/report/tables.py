"""Joins an experiment's runs into the four tables, and reads them back."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pandas as pd
import pyarrow as pa

from shardbench.experiment.plan import studies_by_run
from shardbench.records import parquet, summary
from shardbench.records.layout import PLAN_FILE, RunFolder
from shardbench.records.schemas import SCHEMAS

NO_RECORD = "its job did not start or was stopped from outside; the same command tries it again"

Row = dict[str, Any]


@dataclass(frozen=True)
class Tables:
    runs: list[Row]
    steps: pd.DataFrame
    checkpoints: pd.DataFrame
    probes: pd.DataFrame

    def studies(self) -> dict[str, list[Row]]:
        found: dict[str, list[Row]] = {}
        for run in self.runs:
            for study in run["studies"]:
                found.setdefault(study, []).append(run)
        return found


def studies_of(report: Path) -> dict[str, list[str]]:
    studies: dict[str, list[str]] = json.loads((report / PLAN_FILE).read_bytes())["studies"]
    return studies


def collect(report: Path) -> None:
    """Writes the tables for the plan that lies in `report`."""
    studies = studies_by_run(studies_of(report))
    rows = []
    parts = {name: [schema.empty_table()] for name, schema in SCHEMAS.items() if name != "runs"}
    for run_id, names in studies.items():
        folder = RunFolder.of(report.parent.parent, run_id)
        if folder.record.exists():
            (row,) = parquet.read(folder.record, "runs").to_pylist()
        else:
            row = summary.base_row(folder.read_run(), "failed", NO_RECORD)
        for name, tables in parts.items():  # a run that was cut off keeps what it had measured
            if folder.table(name).exists():
                tables.append(parquet.read(folder.table(name), name))
        rows.append(row | {"study": names[0], "studies": names})
    for name, tables in parts.items():
        parquet.write(report / f"{name}.parquet", pa.concat_tables(tables).combine_chunks())
    parquet.write(report / "runs.parquet", parquet.from_rows("runs", rows))


def read(report: Path) -> Tables:
    found = {name: parquet.read(report / f"{name}.parquet", name) for name in SCHEMAS}
    runs = found.pop("runs").to_pylist()
    return Tables(runs=runs, **{name: table.to_pandas() for name, table in found.items()})
