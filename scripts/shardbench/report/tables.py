"""Joins an experiment's runs into the four tables, and reads them back."""

import json
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import pandas as pd
import pyarrow as pa

from shardbench.experiment.plan import studies_by_run
from shardbench.records import parquet, summary
from shardbench.records.layout import PLAN_FILE, RunFolder
from shardbench.records.schemas import SCHEMAS

NO_RECORD = "its job did not start or was stopped from outside; the same command tries it again"

_BATCH = 100  # a table of one row takes far more memory than its share of a joined one
_READERS = 4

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
    folders = [RunFolder.of(report.parent.parent, run_id) for run_id in studies]
    batches = [folders[start : start + _BATCH] for start in range(0, len(folders), _BATCH)]
    with ThreadPoolExecutor(_READERS) as pool:
        for name in reversed(SCHEMAS):
            table = pa.concat_tables(pool.map(partial(_joined, name), batches))
            if name == "runs":
                names = list(studies.values())
                for column, values in (("study", [n[0] for n in names]), ("studies", names)):
                    index = table.schema.get_field_index(column)
                    table = table.set_column(index, table.field(index), [values])
            parquet.write(report / f"{name}.parquet", table.combine_chunks())


def _joined(name: str, folders: list[RunFolder]) -> pa.Table:
    parts = [SCHEMAS[name].empty_table()]
    for folder in folders:
        if folder.table(name).exists():  # a run that was cut off keeps what it had measured
            parts.append(parquet.read(folder.table(name), name))
        elif name == "runs":
            row = summary.base_row(folder.read_run(), "failed", NO_RECORD)
            parts.append(parquet.from_rows(name, [row]))
    return pa.concat_tables(parts).combine_chunks()


def read(report: Path) -> Tables:
    found = {name: parquet.read(report / f"{name}.parquet", name) for name in SCHEMAS}
    runs = found.pop("runs").to_pylist()
    return Tables(runs=runs, **{name: table.to_pandas() for name, table in found.items()})
