"""The runs of one Snakemake command: which wait, which run, and how each ended."""

import time
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from shardbench.analysis import labels
from shardbench.experiment.plan import Plan, studies_by_run
from shardbench.records import attempts, progress
from shardbench.records.layout import RESULTS, RunFolder
from shardbench.runs import catalog
from shardbench.settings.declaration import SPEED_JOBS
from shardbench.system.files import size_or_none
from shardbench.workflow import status

_MOST_RUNNING_SHOWN = 8


@dataclass
class _Job:
    """A run that Snakemake has started or submitted."""

    folder: RunFolder
    is_running: bool
    log_bytes: int | None
    """When it was submitted. A cancelled job may have left a log."""
    latest: progress.Progress | None = None
    first_seen: tuple[int, float] | None = None
    """A step, and when it was the latest."""
    seconds_for_all_steps: float | None = None

    def look(self) -> None:
        """A run in Slurm has started once its log changes, which costs Slurm no query."""
        self.is_running = self.is_running or size_or_none(self.folder.log) != self.log_bytes
        if not self.is_running:
            return
        before, self.latest = self.latest, progress.latest(self.folder)
        if self.latest is None or self.latest.phase != "step" or self.latest == before:
            return
        if self.first_seen is None or self.latest.done <= self.first_seen[0]:  # or it restarted
            self.first_seen = (self.latest.done, time.monotonic())
            return
        step, seen_at = self.first_seen
        seconds_per_step = (time.monotonic() - seen_at) / (self.latest.done - step)
        self.seconds_for_all_steps = seconds_per_step * self.latest.total


class Sweep:
    """Snakemake's threads report to it, and the live view's thread reads it."""

    def __init__(self, plan: Plan, to_measure: Iterable[str]) -> None:
        self._plan = plan
        self._studies = studies_by_run(plan.studies)
        self._to_measure = set(to_measure)
        self._jobs: dict[str, _Job] = {}
        self._statuses: dict[str, str] = {}
        self._durations: list[float] = []
        self._axes: dict[str, list[str]] = {}
        """By study, the settings that tell its runs apart."""

    @property
    def jobs(self) -> int:
        """How many are queued or running."""
        return len(self._jobs)

    def start(self, run_id: str, is_queued: bool) -> None:
        folder = RunFolder.of(RESULTS, run_id)
        self._jobs[run_id] = _Job(folder, not is_queued, size_or_none(folder.log))

    def end(self, run_id: str, why_no_record: str = "") -> str:
        """Returns the run's line for the log."""
        row = attempts.record_of(RunFolder.of(RESULTS, run_id))
        if row is None:
            row = {"status": "failed", "reason": why_no_record, "wall_seconds": None}
        self._jobs.pop(run_id, None)
        self._statuses[run_id] = row["status"]
        self._durations += status.wall_times([row])

        outcome = row["status"]
        if row["reason"]:
            outcome += f": {' '.join(row['reason'].split())}"
        else:
            if row["wall_seconds"]:
                outcome += f" after {status.duration(row['wall_seconds'])}"
            if row.get("job") in SPEED_JOBS and row["tokens_per_second"]:
                outcome += f", {labels.number(row['tokens_per_second'])} tokens/s"
            if row.get("compute_seconds"):
                outcome += f", {labels.number(row['compute_seconds'])} s of compute in a step"
        count = f"[{len(self._statuses):,}/{len(self._to_measure):,}]"
        return f"{count} {self._title(run_id)}: {outcome}"

    def view(self) -> list[str]:
        """The lines of the live view. It looks into the log of each job."""
        jobs = dict(self._jobs)
        for job in jobs.values():
            job.look()
        running = {run_id: job for run_id, job in jobs.items() if job.is_running}
        counts = Counter(dict(self._statuses).values())
        ended = counts.total()
        unfinished = len(self._to_measure) - ended
        counts["running"] = len(running)
        counts["queued"] = len(jobs) - len(running)
        counts["waiting"] = unfinished - len(jobs)
        states = ", ".join(f"{count:,} {state}" for state, count in counts.items() if count > 0)

        lines = [f"{ended:,} of {len(self._to_measure):,} run(s) ended: {states}"]
        for run_id, job in list(running.items())[:_MOST_RUNNING_SHOWN]:
            position = "no step yet"
            if latest := job.latest:
                position = f"{latest.phase} {latest.done}/{latest.total}  {latest.figures}".rstrip()
            lines.append(f"  {position}  {self._title(run_id)}")
        if len(running) > _MOST_RUNNING_SHOWN:
            lines.append(f"  and {len(running) - _MOST_RUNNING_SHOWN:,} more")
        if unfinished:
            # Until a run has ended, go by the pace of those that are running.
            paces = [job.seconds_for_all_steps for job in running.values()]
            durations = list(self._durations or filter(None, paces))
            shares_done = [progress.share_done(job.latest) for job in running.values()]
            lines.append(f"time left: {status.time_left(unfinished, shares_done, durations)}")
        return lines

    def _title(self, run_id: str) -> str:
        study = self._studies[run_id][0]
        if study not in self._axes:
            rows = [self._settings(other) for other in self._plan.studies[study]]
            self._axes[study] = labels.worth_naming(rows)
        settings = self._settings(run_id)
        label = labels.label({axis: settings[axis] for axis in self._axes[study]})
        return f"{run_id} ({study}: {label})" if label else f"{run_id} ({study})"

    def _settings(self, run_id: str) -> dict[str, Any]:
        run = self._plan.runs[run_id]
        return catalog.as_columns(run.settings, run.job)
