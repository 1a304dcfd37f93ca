"""Submits jobs with sbatch, waiting while Slurm is busy, and finds those of earlier drivers."""

import contextlib
import itertools
import json
import os
import re
import shlex
import shutil
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import submitit
from snakemake_interface_common.exceptions import WorkflowError

from snakemake_executor_plugin_submitit import runner, slurm
from snakemake_executor_plugin_submitit.private_submitit import (
    FailedJobError,
    JobPaths,
    has_submitted_jobs,
    without_options,
)
from snakemake_executor_plugin_submitit.request import EQUIVALENTS

_TRANSIENT_REFUSAL = re.compile(
    r"(Max|Grp)Submit|temporarily un|Unable to contact|timed out|Zero Bytes|Connection refused",
    re.IGNORECASE,
)
_OWN_SUBMIT_LIMIT = re.compile(r"AssocMaxSubmitJob|QOSMaxSubmitJobPerUser")
_MOST_REFUSALS_WITH_EMPTY_QUEUE = 3
_LONGEST_PAUSE = 60.0
# sbatch reads each option from SBATCH_<its name>, but for these.
_VARIABLE_NAMES = {"array": "ARRAY_INX", "mem": "MEM_PER_NODE", "time": "TIMELIMIT"}
# We could not follow a job whose array, output or submission someone else decides.
_ALWAYS_OURS = ("array", "error", "open_mode", "output", "wait")
_ONE_AT_A_TIME = threading.Lock()  # a submission edits the environment
Warn = Callable[[str], None]


class Task(NamedTuple):
    name: str
    command: str
    forwards_warnings: bool


@dataclass
class Submission:
    job_id: str
    folder: Path
    """One for each job or array, since submitit names files by job ids, which Slurm reuses."""
    cluster: str | None = None
    tries: int = 1
    forgotten_at: float | None = None
    hopeless_since: float | None = None
    """Since when Slurm has said that it cannot start."""

    @property
    def name(self) -> str:
        return f"{self.job_id} on {self.cluster}" if self.cluster else self.job_id

    @property
    def paths(self) -> JobPaths:
        return JobPaths(self.folder, self.job_id)

    def remove_files(self) -> None:
        """The folder goes with the last job of its array."""
        for path in (self.paths.submitted_pickle, self.paths.result_pickle, self.paths.stdout):
            path.unlink(missing_ok=True)
        if not has_submitted_jobs(self.folder):
            shutil.rmtree(self.folder, ignore_errors=True)


def _attempts() -> Iterator[int]:
    """Counts from 0 without end, with exponential backoff between the numbers."""
    for attempt in itertools.count():
        yield attempt
        time.sleep(min(2**attempt, _LONGEST_PAUSE))


def submit(parameters: dict[str, Any], tasks: list[Task], warn: Warn) -> Iterator[Submission]:
    """Submits arrays. It waits out a submit limit or a silent controller, but no other refusal."""
    cluster = parameters["additional_parameters"].get("clusters")
    size = 1 if "array" in parameters["omit"] else slurm.largest_array(cluster)
    while tasks:
        refused: list[Path] = []
        hopeless_refusals = 0
        for _ in _attempts():
            slurm.FOLDER.mkdir(parents=True, exist_ok=True)
            folder = Path(tempfile.mkdtemp(dir=slurm.FOLDER, prefix="job-")).resolve()
            try:
                ids = _sbatch(folder, parameters, tasks[:size])
                break
            except FailedJobError as error:
                shutil.rmtree(folder, ignore_errors=True)
                if not _TRANSIENT_REFUSAL.search(str(error)):
                    message = f"sbatch refused the job; check the profile.\n{error}"
                    raise WorkflowError(message) from None
                if len(tasks[:size]) == 1 and _OWN_SUBMIT_LIMIT.search(str(error)):
                    queue = slurm.queue(cluster)
                    if queue is not None and not any(job.is_live for job in queue.values()):
                        hopeless_refusals += 1  # a job that has just ended may still be counted
                if hopeless_refusals == _MOST_REFUSALS_WITH_EMPTY_QUEUE:
                    raise WorkflowError(
                        "Slurm says that you have too many jobs, and you have none. That usually "
                        "means a missing or wrong account or QOS: set submitit-account and "
                        f"submitit-qos in the profile.\n{error}"
                    ) from None
                if not refused:
                    warn(f"Slurm takes no job for now. Waiting.\n{error}")
                refused.append(folder)
                size = max(1, min(size, len(tasks)) // 4)  # an array counts whole against a limit
        if refused:  # an sbatch that timed out may have made a job all the same
            jobs = slurm.jobs_from_here(cluster) or []
            slurm.cancel([job.id for job in jobs if job.folder in refused], cluster)
        tasks = tasks[len(ids) :]
        for job_id in ids:
            yield Submission(job_id, folder, cluster)


def _sbatch(folder: Path, parameters: dict[str, Any], tasks: list[Task]) -> list[str]:
    (folder / slurm.NAMES).write_text(json.dumps([task.name for task in tasks]))
    if cluster := parameters["additional_parameters"].get("clusters"):
        (folder / slurm.CLUSTER).write_text(cluster)
    # Without exec, a signal for the batch process would kill the shell around it.
    executor = submitit.SlurmExecutor(folder, python=f"exec {shlex.quote(sys.executable)}")
    if len(tasks) == 1:
        parameters = parameters | {"job_name": tasks[0].name}
    else:  # submitit would otherwise limit how many run at once
        parameters = parameters | {"array_parallelism": len(tasks)}
    executor.update_parameters(**{key: parameters[key] for key in parameters.keys() - {"omit"}})
    calls = [
        partial(runner.run, task.command, os.getcwd(), task.forwards_warnings) for task in tasks
    ]
    with _ONE_AT_A_TIME, _without_variables(parameters), without_options(parameters["omit"]):
        return [job.job_id for job in executor.submit_array(calls)]


@contextlib.contextmanager
def _without_variables(parameters: dict[str, Any]) -> Iterator[None]:
    """Hides the variables that sbatch would prefer to the script's options, and those of a job
    that Snakemake itself runs in, which new jobs would inherit."""
    options = parameters | parameters["additional_parameters"]
    given = {name for name, value in options.items() if value is not None}
    given = given.difference(parameters["omit"]).union(_ALWAYS_OURS)
    for option, equivalents in EQUIVALENTS.items():
        if given & {option, *equivalents}:
            given |= {option, *equivalents}
    names = {f"SBATCH_{_VARIABLE_NAMES.get(name, name.upper())}" for name in given}
    if "SLURM_JOB_ID" in os.environ:
        names |= {name for name in os.environ if name.startswith(("SLURM", "SUBMITIT_"))}
        names.discard("SLURM_CONF")
    hidden = {name: os.environ.pop(name) for name in names if name in os.environ}
    try:
        yield
    finally:
        os.environ.update(hidden)


def left_by_earlier_drivers(warn: Warn) -> dict[str, slurm.SlurmJob]:
    """One job for each name: a live one if there is any."""
    if not any(slurm.FOLDER.glob("*")):
        return {}
    for attempt in _attempts():
        jobs = slurm.jobs_from_here()
        if jobs is not None:
            break
        if attempt == 0:
            warn("squeue does not answer. Waiting, so as to submit nothing twice.")
    assert jobs is not None
    return {job.name: job for job in sorted(jobs, key=lambda job: job.is_live)}
