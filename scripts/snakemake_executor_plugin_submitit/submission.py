"""Gets a job into Slurm's queue: by sbatch, however long that refuses, or by finding it there."""

import contextlib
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
from submitit.core.utils import FailedJobError, JobPaths

from snakemake_executor_plugin_submitit import runner, slurm

_PASSING = re.compile(
    r"(Max|Grp)Submit|temporarily un|Unable to contact|timed out|Zero Bytes|Connection refused",
    re.IGNORECASE,
)
_LONGEST_PAUSE = 60.0
_ONE_AT_A_TIME = threading.Lock()  # a submission edits the environment
Say = Callable[[str], None]


class Task(NamedTuple):
    name: str
    command: str
    forwards: bool


@dataclass
class Submission:
    job_id: str
    folder: Path
    """Its own or its array's, since Slurm reuses job ids, which name submitit's files."""
    tries: int = 1
    forgotten_at: float | None = None

    @property
    def paths(self) -> JobPaths:
        return JobPaths(self.folder, self.job_id)

    def remove_files(self) -> None:
        """The folder goes with the last job of its array."""
        for path in (self.paths.submitted_pickle, self.paths.result_pickle, self.paths.stdout):
            path.unlink(missing_ok=True)
        if not any(self.folder.glob("*_submitted.pkl")):
            shutil.rmtree(self.folder, ignore_errors=True)


def _pauses() -> Iterator[None]:
    pause = 1.0
    while True:
        yield
        time.sleep(pause)
        pause = min(2 * pause, _LONGEST_PAUSE)


def submit(parameters: dict[str, Any], tasks: list[Task], say: Say) -> Iterator[Submission]:
    """As arrays. Waits out a submit limit or a silent controller; any other refusal is final."""
    size = slurm.largest_array()
    while tasks:
        refused: list[Path] = []
        for _ in _pauses():
            slurm.FOLDER.mkdir(parents=True, exist_ok=True)
            folder = Path(tempfile.mkdtemp(dir=slurm.FOLDER, prefix="job-")).resolve()
            try:
                ids = _sbatch(folder, parameters, tasks[:size])
                break
            except FailedJobError as error:
                shutil.rmtree(folder, ignore_errors=True)
                if not _PASSING.search(str(error)):
                    message = f"sbatch refused the job; check the profile.\n{error}"
                    raise WorkflowError(message) from None
                if not refused:
                    say(f"Slurm takes no job for now. Waiting.\n{error}")
                refused.append(folder)
                size = max(1, min(size, len(tasks)) // 4)  # an array counts whole against a limit
        if refused:  # an sbatch that timed out may have made a job all the same
            slurm.cancel(job.id for job in slurm.jobs_from_here() or [] if job.folder in refused)
        tasks = tasks[len(ids) :]
        yield from (Submission(job_id, folder) for job_id in ids)


def _sbatch(folder: Path, parameters: dict[str, Any], tasks: list[Task]) -> list[str]:
    (folder / slurm.NAMES).write_text(json.dumps([task.name for task in tasks]))
    # Without exec, a signal for the batch process would kill the shell around it.
    executor = submitit.SlurmExecutor(folder, python=f"exec {shlex.quote(sys.executable)}")
    own = {"job_name": tasks[0].name} if len(tasks) == 1 else {"array_parallelism": len(tasks)}
    executor.update_parameters(**parameters | own)
    calls = [partial(runner.run, task.command, os.getcwd(), task.forwards) for task in tasks]
    with _ONE_AT_A_TIME, _outside_any_allocation():
        return [job.job_id for job in executor.submit_array(calls)]


def left_by_earlier_drivers(say: Say) -> dict[str, slurm.Job]:
    """The latest job of each name."""
    for attempt, _ in enumerate(_pauses()):
        if (jobs := slurm.jobs_from_here()) is not None:
            break
        if attempt == 0:
            say("squeue does not answer. Waiting, so as to submit nothing twice.")
    return {
        job.name: job for job in sorted(jobs or [], key=lambda job: job.state not in slurm.ENDED)
    }


@contextlib.contextmanager
def _outside_any_allocation() -> Iterator[None]:
    """Hides the variables of a job that Snakemake itself runs in, which new jobs would inherit."""
    inside = "SLURM_JOB_ID" in os.environ
    names = [n for n in os.environ if inside and n.startswith("SLURM") and n != "SLURM_CONF"]
    hidden = {name: os.environ.pop(name) for name in names}
    try:
        yield
    finally:
        os.environ.update(hidden)
