"""A rehearsal's measured computation, and the step that follows from it on a cluster.

The prediction is made as a report is built, so another `cluster` needs no new measurement.
"""

import dataclasses
from collections import defaultdict
from pathlib import Path
from statistics import median

import pyarrow as pa

from shardbench.analysis.cells import Cell
from shardbench.analysis.rows import interconnect_of
from shardbench.analysis.samples import Samples
from shardbench.analysis.tables import Row, Tables
from shardbench.records import parquet, summary
from shardbench.records.rehearsal import collectives
from shardbench.runs.catalog import from_columns
from shardbench.specs import communication, layouts
from shardbench.specs.cluster import Cluster
from shardbench.specs.engines import ENGINES

_PREDICTED = (
    *("predicted_step_seconds", "predicted_waiting_seconds", "predicted_bubble_seconds"),
    *("why_not_predicted", "prediction_caveat"),
)


def _timed_steps(run: Row, results: Tables) -> dict[int, list[summary.Step]]:
    """By rehearsed rank."""
    by_rank = defaultdict(list)
    for row in results.of(run, "steps"):
        by_rank[row["rank"]].append(row)
    return {rank: summary.timed_rows(rows) for rank, rows in by_rank.items()}


def compute_seconds(cell: Cell, results: Tables) -> Samples:
    """The steps of each run's slowest stage. Empty for any other job."""
    samples = []
    for run in cell.ok if cell.key["job"] == "rehearsal" else ():
        stages = [[row["seconds"] for row in rows] for rows in _timed_steps(run, results).values()]
        samples.append(max(stages, key=median))
    return samples


def _prediction(run: Row, results: Tables, cluster: Cluster) -> Row:
    """The columns of a rehearsal that is `ok`."""
    interconnect = interconnect_of(results, run, cluster)
    recorded = results.of(run, "collectives")
    longest_step = longest_passes = 0.0
    for rank, steps in _timed_steps(run, results).items():
        own = collectives(row for row in recorded if row["rank"] == rank)
        computing = median(row["seconds"] for row in steps)
        seconds = communication.step_seconds(computing, own, interconnect)
        if seconds is None:
            link, key = "the links inside a node are", "gpu"
            if run["device"] == "cpu" or (run["nodes"] > 1 and not interconnect.between):
                link, key = "the network is", "network_gbit"
            remedy = f"Give the cluster's {key}, or add a probe job on those nodes"
            return {"why_not_predicted": f"{link} unknown. {remedy}"}
        longest_step = max(longest_step, seconds)
        updating = median(row["optimizer_seconds"] for row in steps)
        longest_passes = max(longest_passes, seconds - updating)

    # All stages go at the slowest one's pace, and idle while the pipeline fills and drains.
    settings = from_columns(run)
    bubble = longest_passes * layouts.bubble(settings, ENGINES[settings.engine].layout(settings))
    columns: Row = {
        "predicted_step_seconds": longest_step + bubble,
        "predicted_waiting_seconds": max(0.0, longest_step - run["compute_seconds"]),
        "predicted_bubble_seconds": bubble,
    }
    if not cluster.has_gpu(run["device_name"]):
        columns["prediction_caveat"] = (
            f"not for {cluster.gpu or 'the described GPU'}: it has that cluster's links, but the "
            f"compute of {run['device_name'] or 'a CPU'}"
        )
    return columns


def predicted(results: Tables, cluster: Cluster) -> Tables:
    """With the predictions for that cluster in the rehearsals' rows."""
    runs = []
    for run in results.runs:
        if run["job"] == "rehearsal" and run["status"] == "ok":
            runs.append(run | dict.fromkeys(_PREDICTED) | _prediction(run, results, cluster))
        else:
            runs.append(run)
    return dataclasses.replace(results, runs=runs)


def store_predictions(report: Path, results: Tables) -> None:
    """Writes them into the table of runs that `results` were read from."""
    if not any(run["job"] == "rehearsal" for run in results.runs):
        return
    path = report / "runs.parquet"
    runs = parquet.read(path, "runs")
    for name in _PREDICTED:
        index = runs.schema.get_field_index(name)
        values = pa.array([run[name] for run in results.runs], runs.field(index).type)
        runs = runs.set_column(index, name, values)
    parquet.write(path, runs.replace_schema_metadata(parquet.metadata(path)))


def caveats(cells: list[Cell]) -> list[str]:
    """Sentences on why predictions are missing, or are not the described GPU's."""
    sentences = []
    for run in (run for cell in cells for run in cell.ok):
        if run["why_not_predicted"]:
            sentences.append(f"No step is predicted, since {run['why_not_predicted']}")
        if run["prediction_caveat"]:
            sentences.append(f"The prediction is {run['prediction_caveat']}")
    return list(dict.fromkeys(sentences))
