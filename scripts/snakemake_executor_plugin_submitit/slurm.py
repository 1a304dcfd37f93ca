"""Questions to Slurm's controller. None needs accounting."""

import json
import os
import re
import subprocess
from collections.abc import Iterable
from functools import cache
from pathlib import Path
from typing import NamedTuple

FOLDER = Path(".snakemake", "submitit")
NAMES = "names.json"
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


def _squeue(fields: str) -> list[list[str]] | None:
    """This user's jobs. The controller forgets a job some minutes after it ends."""
    options = ("--noheader", "--all", "--array", "--states=all", f"--user={os.getuid()}")
    answer = _ask("squeue", *options, f"--format={fields}")
    return None if answer is None else [line.split("\t") for line in answer.splitlines()]


def job_states() -> dict[str, str] | None:
    answer = _squeue("%i\t%T")
    return None if answer is None else {row[0]: row[1] for row in answer if len(row) == 2}


class Job(NamedTuple):
    id: str
    state: str
    name: str
    folder: Path


def jobs_from_here() -> list[Job] | None:
    """Those that this executor submitted from the working directory, by their scripts' paths."""
    answer = _squeue("%i\t%T\t%o")
    if answer is None:
        return None
    here, names, jobs = FOLDER.resolve(), cache(_names), []
    for number, state, script in (row for row in answer if len(row) == 3):
        if (folder := Path(script).parent).parent == here:
            index = number.partition("_")[2]
            name = names(folder).get(index or "0", "")
            jobs.append(Job(number, state, name, folder))
    return jobs


def names_that_may_live() -> set[str]:
    """Of the jobs from here. If Slurm does not answer, of all that left files."""
    folders = list(FOLDER.glob("*"))
    jobs = jobs_from_here() if folders else []
    if jobs is None:
        return {name for folder in folders for name in _names(folder).values()}
    return {job.name for job in jobs if job.state not in ENDED}


def _names(folder: Path) -> dict[str, str]:
    """By the index in the array."""
    try:
        return {str(n): name for n, name in enumerate(json.loads((folder / NAMES).read_bytes()))}
    except (OSError, ValueError):
        return {}


@cache
def largest_array() -> int:
    """1 where arrays are off, or the limit is unknown."""
    config = _ask("scontrol", "show", "config") or ""
    limits = re.findall(r"(?:^MaxArraySize\s*= |max_array_tasks=)(\d+)", config, re.MULTILINE)
    return max(1, min(map(int, limits), default=1))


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
