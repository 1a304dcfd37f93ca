"""Reads a run's files so that a damaged one costs that run alone."""

from contextlib import suppress
from typing import Any, NamedTuple

import pyarrow as pa

from shardbench.records import parquet, summary
from shardbench.records.layout import RunFolder
from shardbench.records.schemas import TABLES
from shardbench.runs.columns import MEASURED, RUN
from shardbench.system.errors import InputError

TABLES_OF_JOB = {
    "train": ("steps",),
    "rehearsal": ("steps", "collectives"),
    "script": ("steps",),
    "checkpoint": ("steps", "checkpoints"),
    "resume": ("steps", "checkpoints"),
    "probe": ("probes",),
    "storage": ("checkpoints",),
}
"""What a run that is `ok` has written beside its record."""
# Facts about the model, the data and the job, which a lost table does not put in doubt.
_KEPT = (
    *("parameters", "flops_per_token", "tokens_per_step", "wall_seconds"),
    *("read_rows", "unusable_rows", "read_tokens", "answer_tokens", "padding_share"),
)


class Stored(NamedTuple):
    """What can be trusted of a run's files."""

    tables: dict[str, pa.Table]
    damage: str | None
    """What is wrong with the others. The run then counts as `failed`."""


def read(folder: RunFolder) -> Stored:
    tables = {}
    faults = []
    for name in TABLES:
        path = folder.table(name)
        if not path.exists():
            continue
        try:
            table = parquet.read(path, name)
        except InputError as error:
            faults.append(str(error))
            continue
        if name == "runs" and (len(table) != 1 or table["status"].null_count):
            faults.append(f"{path} is damaged: it should hold one run")
        elif set(table["run_id"].unique().to_pylist()) - {folder.run_id}:
            faults.append(f"{path} holds the rows of another run")
        else:
            tables[name] = table
    record = tables.get("runs")
    if record and not faults and record["status"][0].as_py() == "ok":
        for name in TABLES_OF_JOB.get(record["job"][0].as_py(), ()):
            if name not in tables:
                faults.append(f"{folder.table(name)} is missing")
    return Stored(tables, "; ".join(faults) or None)


def row_of(folder: RunFolder, stored: Stored) -> dict[str, Any]:
    """A finished run's row. That of a damaged run is `failed`, and has no measurements."""
    row: dict[str, Any] = dict.fromkeys(RUN) | {"run_id": folder.run_id}
    if "runs" in stored.tables:
        row = stored.tables["runs"].to_pylist()[0]
    else:
        with suppress(InputError):  # an attempt that was set aside has no settings
            row |= summary.base_row(folder.read_run(), "failed", None)
    if stored.damage:
        row |= {name: None for name in MEASURED if name.removeprefix("eval_") not in _KEPT}
        row |= {"status": "failed", "reason": f"{stored.damage}. --retry failed measures it again"}
    return row
