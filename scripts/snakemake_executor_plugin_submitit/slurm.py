"""Questions to Slurm's controller. None needs accounting."""

import os
import subprocess
from collections.abc import Iterable
from functools import cache
from pathlib import Path
from typing import NamedTuple

FOLDER = Path(".snakemake", "submitit")
ENDED = {
    "BOOT_FAIL",
    "CANCELLED",
    "COMPLETED",
    "DEADLINE",
    "FAILED",
    "NODE_FAIL",
    "OUT_OF_MEMORY",
    "PREEMPTED",
    "TIMEOUT",
}


def _ask(*command: str) -> str | None:
    """The output, or None if Slurm does not answer."""
    # Variables such as SQUEUE_PARTITION would hide jobs.
    own = f"{command[0].upper()}_"
    environment = {name: value for name, value in os.environ.items() if not name.startswith(own)}
    try:
        done = subprocess.run(
            command, env=environment, capture_output=True, text=True, timeout=60, check=True
        )
    except (OSError, subprocess.SubprocessError):
        return None
    return done.stdout


def job_states() -> dict[str, str] | None:
    """This user's jobs, by id. The controller forgets a job some minutes after it ends."""
    user = f"--user={os.getuid()}"
    answer = _ask("squeue", "--noheader", "--all", "--states=all", user, "--format=%i %T")
    if answer is None:
        return None
    return {words[0]: words[1] for words in map(str.split, answer.splitlines()) if len(words) > 1}


class Job(NamedTuple):
    id: str
    state: str
    name: str
    folder: Path


def jobs_from_here() -> list[Job] | None:
    """Those that this executor submitted from the working directory, by their scripts' paths."""
    fields = "--format=%i\t%T\t%j\t%o"
    answer = _ask("squeue", "--noheader", "--all", "--states=all", f"--user={os.getuid()}", fields)
    if answer is None:
        return None
    rows = (row for row in (line.split("\t") for line in answer.splitlines()) if len(row) == 4)
    jobs = (Job(number, state, name, Path(script).parent) for number, state, name, script in rows)
    here = FOLDER.resolve()
    return [job for job in jobs if job.folder.parent == here]


@cache
def has_gpus(partition: str | None) -> bool:
    """For the default partition if none is named. True when in doubt: sbatch then has its say."""
    answer = _ask("sinfo", "--noheader", "--all", "--format=%P %G")
    if answer is None:
        return True
    rows = (line.split(maxsplit=1) for line in answer.splitlines() if " " in line)
    return any(
        "gpu" in resources
        for name, resources in rows
        if (name.rstrip("*") in partition.split(",") if partition else name.endswith("*"))
    )


def cancel(job_ids: Iterable[str]) -> None:
    if ids := list(job_ids):
        _ask("scancel", *ids)
