"""Joins the tables of several reports, such as those of two clusters. `source` tells them apart."""

import json
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import pyarrow as pa

from shardbench.analysis import privacy, tables
from shardbench.analysis.recipe import Recipe
from shardbench.records import parquet
from shardbench.records.schemas import TABLES
from shardbench.system import secrets
from shardbench.system.errors import InputError
from shardbench.system.files import digest_value

_JOINED_KEY = "shardbench.joined"
_ORIGINS_KEY = "shardbench.origins"
MEASUREMENT = ("run_id", "started_at", "wall_seconds", "step_seconds")


def source_names(reports: Sequence[Path]) -> list[str]:
    """Each folder's name or, if two have the same, the part of their paths that differs."""
    paths = [report.resolve() for report in reports]
    for path, count in Counter(paths).items():
        if count > 1:
            raise InputError(f"{path} is named twice")
    for depth in range(1, min(len(path.parts) for path in paths) + 1):
        names = [path.parts[-depth] for path in paths]
        if len(set(names)) == len(names):
            return names
    return list(map(str, paths))


def is_joined(report: Path) -> bool:
    path = report / "runs.parquet"
    parquet.read(path, "runs")
    return _JOINED_KEY in parquet.metadata(path)


def supersedes(draft: Path, target: Path) -> bool:
    """Whether the joined tables in `draft` can replace those in `target` without a loss.

    They need all its studies, which name the figures. And they must come from the same reports,
    which may have been measured further since, or else have all its measurements.
    """
    studies, origins, measurements = [], [], []  # each of the target, and then of the draft
    for path in (target / "runs.parquet", draft / "runs.parquet"):
        runs = parquet.read(path, "runs")
        studies.append(set().union(*runs["studies"].to_pylist()))
        origins.append(set(json.loads(parquet.metadata(path).get(_ORIGINS_KEY, "[]"))))
        # An id alone is not enough, since it is the same on another cluster or another night.
        measurements.append({tuple(run.values()) for run in runs.select(MEASUREMENT).to_pylist()})
    has_same_origins = bool(origins[0]) and origins[0] <= origins[1]
    return studies[0] <= studies[1] and (has_same_origins or measurements[0] <= measurements[1])


def write(reports: Mapping[str | None, Path], destination: Path) -> None:
    """Writes the tables. The reports are by their source's name. Runs keep their ids."""
    for name in TABLES:
        parts = []
        for source, report in reports.items():
            table = parquet.of_report(report, name)
            # The runs of a report that was joined before keep the source that they have.
            column = table["source"].fill_null(source) if source else table["source"]
            parts.append(table.set_column(table.column_names.index("source"), "source", column))
        joined = pa.concat_tables(parts).combine_chunks()
        if name == "runs":
            _check(joined.select(["source", "run_id", "job", "studies"]).to_pylist())
            joined = privacy.public(joined)
            joined = joined.replace_schema_metadata(joined.schema.metadata | _metadata(reports))
        parquet.write(destination / f"{name}.parquet", joined)


def store_figures(report: Path, wanted: tables.Tables) -> None:
    """Keeps those figures and that appearance in the report's tables, for later drawings."""
    path = report / "runs.parquet"
    figures = {name: own.model_dump() for name, own in wanted.figures.items()}
    metadata = parquet.metadata(path)
    metadata[tables.FIGURES_KEY] = secrets.hide(json.dumps(figures))
    metadata[tables.APPEARANCE_KEY] = secrets.hide(wanted.appearance.model_dump_json())
    parquet.write(path, parquet.read(path, "runs").replace_schema_metadata(metadata))


def _check(runs: list[tables.Row]) -> None:
    seen = set()
    job_of_study: dict[str, str] = {}
    for run in runs:
        if tables.run_key(run) in seen:
            raise InputError(f"two of the reports hold the runs of the source {run['source']}")
        seen.add(tables.run_key(run))
        for study in run["studies"]:
            job = job_of_study.setdefault(study, run["job"])
            if job != run["job"]:
                raise InputError(
                    f"the study {study} has the job {job} in one report and {run['job']} in another"
                )


def _metadata(reports: Mapping[str | None, Path]) -> dict[str, str]:
    """All reports' figures and recipes, and the first appearance that any has."""
    figures: dict[str, Any] = {}
    recipes: dict[str, Recipe] = {}
    stale, appearances = {}, []
    for source, report in reports.items():
        found = tables.read(report)
        figures = {name: own.model_dump() for name, own in found.figures.items()} | figures
        appearances.append(found.appearance.model_dump(exclude_defaults=True))
        recipes |= {own or source or "": recipe for own, recipe in found.recipes.items()}
        for run in found.runs:
            if run["stale"]:
                stale[tables.run_key(run | {"source": run["source"] or source})] = run["stale"]
    return {
        tables.FIGURES_KEY: json.dumps(figures),
        tables.APPEARANCE_KEY: json.dumps(next(filter(None, appearances), {})),
        tables.STALE_KEY: json.dumps(stale),
        tables.RECIPES_KEY: tables.RECIPES.dump_json(recipes).decode(),
        _JOINED_KEY: "true",
        # Digests, since a path names its user.
        _ORIGINS_KEY: json.dumps([digest_value(str(path.resolve())) for path in reports.values()]),
    }
