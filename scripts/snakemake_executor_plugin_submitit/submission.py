"""Gets a job into Slurm's queue: by sbatch, however long that refuses, or by finding it there."""

import contextlib
import os
import re
import shlex
import shutil
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import submitit
from snakemake_interface_common.exceptions import WorkflowError
from submitit.core.utils import FailedJobError, JobPaths

from snakemake_executor_plugin_submitit import runner, slurm

_PASSING = re.compile(
    r"(Max|Grp)Submit|temporarily un|Unable to contact|timed out|Zero Bytes|Connection refused",
    re.IGNORECASE,
)
_LONGEST_PAUSE = 60.0


@dataclass
class Submission:
    job_id: str
    folder: Path
    """Its own, since Slurm reuses job ids and submitit names its files by them."""
    tries: int = 1
    forgotten_at: float | None = None

    @property
    def paths(self) -> JobPaths:
        return JobPaths(self.folder, self.job_id)


def _pauses() -> Iterator[None]:
    pause = 1.0
    while True:
        yield
        time.sleep(pause)
        pause = min(2 * pause, _LONGEST_PAUSE)


def submit(
    parameters: dict[str, Any], command: str, forwards: bool, say: Callable[[str], None]
) -> Submission:
    """Waits out a submit limit or a controller that does not answer. Any other refusal is final."""
    slurm.FOLDER.mkdir(parents=True, exist_ok=True)
    refused: list[Path] = []
    for _ in _pauses():
        folder = Path(tempfile.mkdtemp(dir=slurm.FOLDER, prefix="job-")).resolve()
        # Without exec, a signal for the batch process would kill the shell around it.
        executor = submitit.SlurmExecutor(folder, python=f"exec {shlex.quote(sys.executable)}")
        executor.update_parameters(**parameters)
        try:
            with _outside_any_allocation():
                job = executor.submit(runner.run, command, os.getcwd(), forwards)
            break
        except FailedJobError as error:
            shutil.rmtree(folder, ignore_errors=True)
            if not _PASSING.search(str(error)):
                raise WorkflowError(
                    f"sbatch refused the job; check the profile.\n{error}"
                ) from None
            if not refused:
                say(f"Slurm takes no job for now. Waiting.\n{error}")
            refused.append(folder)
    if refused:  # an sbatch that timed out may have made a job all the same
        slurm.cancel(found.id for found in slurm.jobs_from_here() or [] if found.folder in refused)
    return Submission(job.job_id, folder)


def left_by_earlier_drivers(say: Callable[[str], None]) -> dict[str, slurm.Job]:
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
