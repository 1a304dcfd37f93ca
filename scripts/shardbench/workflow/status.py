"""Where an experiment stands, from its runs' folders and Slurm's queue."""

import contextlib
import statistics
from collections import Counter
from collections.abc import Container, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from shardbench.experiment.plan import load, studies_by_run
from shardbench.records import attempts, progress, staleness
from shardbench.records.layout import (
    PLAN_FILE,
    RESULTS,
    RunFolder,
    read_plan,
    report_folder,
    some_ids,
)
from shardbench.system.errors import ANSWERS, InputError
from snakemake_executor_plugin_submitit import slurm


class RunState(NamedTuple):
    name: str
    """A status, or running, queued, waiting or skipped."""
    study: str
    folder: RunFolder
    row: dict[str, Any] | None


def show(experiment: Path | None) -> None:
    """Prints the state of one experiment, or of all that were started here."""
    plans, faults = {}, []
    if experiment:
        planned = load(experiment)
        plans[planned.name] = {"studies": planned.studies, "skipped": {}}
        with contextlib.suppress(InputError):  # it has not been started, or its plan is damaged
            stored = read_plan(report_folder(RESULTS, planned.name))
            plans[planned.name]["skipped"] = stored["skipped"]
    else:
        for report in sorted(path.parent for path in RESULTS.glob(f"reports/*/{PLAN_FILE}")):
            try:
                plans[report.name] = read_plan(report)
            except InputError as error:  # the other experiments are still shown
                faults.append(str(error))
        if not plans and not faults:
            raise InputError(f"no experiment has been started in {Path.cwd()}")
    queue, why_queued = {}, {}
    for job in slurm.jobs_from_here() or []:
        if job.is_live:
            run_id = job.name.removeprefix("measure-")
            queue[run_id] = job.state
            why_queued[run_id] = slurm.explain(job.reason) or job.reason
    for name, stored in plans.items():
        runs = states(RESULTS, stored["studies"], queue, stored["skipped"])
        print(describe(name, runs, why_queued))
    if faults:
        raise InputError("\n".join(faults))


def states(
    results: Path,
    studies: dict[str, list[str]],
    queue: Mapping[str, str],
    skipped: Container[str] = (),
) -> list[RunState]:
    """`queue` gives Slurm's state of each run that has a job."""
    found = []
    for run_id, study_names in studies_by_run(studies).items():
        folder = RunFolder.of(results, run_id)
        row = attempts.record_of(folder)
        if row:
            name = row["status"]
        elif queue.get(run_id) == "RUNNING" or folder.launcher_is_alive():
            name = "running"
        elif run_id in queue:
            name = "queued"
        elif run_id in skipped:
            name = "skipped"
        else:
            name = "waiting"
        found.append(RunState(name, study_names[0], folder, row))
    return found


def duration(seconds: float) -> str:
    for unit, size in (("d", 86400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * size:
            return f"{seconds / size:.1f} {unit}"
    return f"{seconds:.0f} s"


def wall_times(rows: list[dict[str, Any]]) -> list[float]:
    """Of the runs that say how long another may take."""
    return [r["wall_seconds"] for r in rows if r["wall_seconds"] and r["status"] != "unsupported"]


def time_left(unfinished: int, shares_done: list[float], durations: list[float]) -> str:
    """Assumes that runs take the mean of `durations`, with as many at once as now.

    `shares_done` has an entry for each run that is running.
    """
    if not shares_done:
        return "unknown while nothing runs"
    if not durations:
        return "unknown until a run has ended"
    runs_left = unfinished - sum(shares_done)
    return f"about {duration(runs_left * statistics.mean(durations) / len(shares_done))}"


def describe(name: str, runs: list[RunState], why_queued: Mapping[str, str] | None = None) -> str:
    """`why_queued` gives, by run id, what Slurm says that the run's job is waiting for."""
    details, shares_done = [], []  # of the runs that are running, or ended as anything but `ok`
    queued: dict[str, list[str]] = {}  # run ids, by why they wait
    for run in runs:
        run_id = run.folder.run_id
        title = f"  {run_id} ({run.study}) {run.name}"
        if run.name == "running":
            latest = progress.latest(run.folder)
            shares_done.append(progress.share_done(latest))
            position = f"{latest.phase} {latest.done} of {latest.total}" if latest else "starting"
            details.append(f"{title}: {position}")
        elif run.name == "queued" and why_queued and why_queued.get(run_id):
            queued.setdefault(why_queued[run_id], []).append(run_id)
        elif run.row and run.name != "ok":
            details.append(f"{title}: {run.row['reason']}")
            if run.name not in ANSWERS:
                details.append(f"    log: {run.folder.log}")

    rows = [run.row for run in runs if run.row]
    history = attempts.earlier_rows(run.folder for run in runs) + rows
    hours = {"GPU": 0.0, "CPU-rank": 0.0}
    for row in history:
        if row["backend"]:  # without one, its ranks never connected
            ranks = row["nodes"] * max(row["ranks_per_node"], row["resume_ranks_per_node"] or 0)
            kind = "GPU" if row["device"] == "cuda" else "CPU-rank"
            hours[kind] += ranks * (row["wall_seconds"] or 0) / 3600
    used = ", ".join(f"{value:,.2f} {kind}-hours" for kind, value in hours.items() if value)

    counts = Counter(run.name for run in runs)
    ended = len(rows) + counts["skipped"]
    lines = [
        f"{name}: {ended:,} of {len(runs):,} run(s) ended",
        "  " + ", ".join(f"{count:,} {state}" for state, count in counts.most_common()),
        f"  used: {used or 'none'}",
    ]
    if ended < len(runs):
        left = time_left(len(runs) - ended, shares_done, wall_times(rows))
        lines.append(f"  time left: {left}")
    lines += [f"  {len(ids):,} queued ({some_ids(ids)}): {why}" for why, ids in queued.items()]
    lines += [f"  {line}" for line in staleness.remarks(staleness.reasons(rows), history)]
    return "\n".join(lines + details)
