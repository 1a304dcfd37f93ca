"""Questions to Slurm's controller. None needs accounting."""

import json
import os
import re
import subprocess
import time
from collections.abc import Iterable
from functools import cache
from pathlib import Path
from typing import NamedTuple

FOLDER = Path(".snakemake", "submitit")
NAMES = "names.json"
CLUSTER = "cluster.txt"
"""In the folder of jobs that went to another cluster than the usual one."""
CLUSTER_FAULTS = ("BOOT_FAIL", "NODE_FAIL", "PREEMPTED")
"""The endings for which a job is not to blame."""
ENDED: tuple[str, ...] = (
    "CANCELLED",
    "COMPLETED",
    "DEADLINE",
    "FAILED",
    "OUT_OF_MEMORY",
    "TIMEOUT",
)
ENDED += CLUSTER_FAULTS
# Why jobs wait that will start by themselves.
_ORDINARY_WAIT = re.compile(
    r"None|Priority|Resources|BeginTime|Dependency|Prolog|Cleaning|JobArrayTaskLimit|WaitingForSch"
    r"|Nodes required for job are DOWN, DRAINED or reserved"
)
_NEVER_STARTS = re.compile(
    r"Partition(Config|NodeLimit|TimeLimit)|BadConstraints|Invalid|NotAllowed|NeverSatisfied"
    r"|Max\w+Per(Job|Node)|QOSMin"
)
_LONGEST_POLL_SECONDS = 60.0
# A job's end is noticed within this share of the time since the last job began or ended.
_SHARE_OF_QUIET_TIME = 0.1
# However busy a sweep is, the pause is at least this share of its age: 30 s after an hour.
_SHARE_OF_AGE = 1 / 120


def never_starts(reason: str) -> bool:
    return bool(_NEVER_STARTS.search(reason))


def explain(reason: str) -> str | None:
    """What to tell the user about a job that waits for this reason. None if that is ordinary."""
    if not reason or _ORDINARY_WAIT.match(reason):
        return None
    if never_starts(reason):
        return f"{reason}, so it cannot start as it was requested. Check the profile"
    return reason


def _on(cluster: str | None) -> list[str]:
    return [f"--clusters={cluster}"] if cluster else []


def ask(*command: str) -> str | None:
    """The output, or None if Slurm does not answer."""
    # Variables such as SQUEUE_PARTITION would hide jobs.
    prefix = f"{command[0].upper()}_"
    environment = {name: value for name, value in os.environ.items() if not name.startswith(prefix)}
    try:
        done = subprocess.run(
            command, env=environment, capture_output=True, text=True, timeout=60, check=True
        )
    except (OSError, subprocess.SubprocessError):
        return None
    return done.stdout


class SlurmJob(NamedTuple):
    id: str
    state: str
    reason: str
    """Why it waits."""
    folder: Path
    """That of its script."""
    cluster: str | None
    name: str = ""
    """Known for the jobs from here. Slurm has only one name for a whole array."""

    @property
    def is_live(self) -> bool:
        return self.state not in ENDED


def queue(cluster: str | None) -> dict[str, SlurmJob] | None:
    """This user's jobs by id, or None if Slurm does not answer.

    The controller forgets a job some minutes after it ends.
    """
    options = ("--noheader", "--all", "--array", "--states=all", f"--user={os.getuid()}")
    answer = ask("squeue", *options, *_on(cluster), "--format=%i\t%T\t%r\t%o")
    if answer is None:
        return None
    jobs = {}
    for line in answer.splitlines():
        if line.count("\t") >= 3:  # unlike the line that names a cluster
            job_id, state, reason, script = line.split("\t", 3)
            jobs[job_id] = SlurmJob(job_id, state, reason, Path(script).parent, cluster)
    return jobs


def jobs_from_here(further_cluster: str | None = None) -> list[SlurmJob] | None:
    """The jobs that this executor submitted from the working directory, by their scripts' paths."""
    here = FOLDER.resolve()
    clusters = {_cluster_of(folder) for folder in here.glob("*")}
    if further_cluster or not clusters:
        clusters.add(further_cluster)
    names_in = cache(_names)  # the jobs of an array share a folder
    ours = []
    for cluster in clusters:
        jobs = queue(cluster)
        if jobs is None:
            return None
        for job in jobs.values():
            if job.folder.parent == here:
                array_index = job.id.partition("_")[2] or "0"
                ours.append(job._replace(name=names_in(job.folder).get(array_index, "")))
    return ours


def _names(folder: Path) -> dict[str, str]:
    """The names of a folder's jobs, by their index in the array."""
    try:
        names = json.loads((folder / NAMES).read_bytes())
    except (OSError, ValueError):
        return {}
    return {str(index): name for index, name in enumerate(names)}


def _cluster_of(folder: Path) -> str | None:
    try:
        return (folder / CLUSTER).read_text()
    except OSError:
        return None


def names_that_may_live() -> set[str]:
    """The names of the live jobs from here. If Slurm does not answer, of all that left files."""
    folders = list(FOLDER.glob("*"))
    jobs = jobs_from_here() if folders else []
    if jobs is None:
        return {name for folder in folders for name in _names(folder).values()}
    return {job.name for job in jobs if job.is_live}


@cache
def largest_array(cluster: str | None = None) -> int:
    """The most jobs in one array. It is 1 where arrays are off, or the limit is unknown."""
    config = ask("scontrol", *_on(cluster), "show", "config") or ""
    limits = re.findall(r"(?:^MaxArraySize\s*= |max_array_tasks=)(\d+)", config, re.MULTILINE)
    return max(1, min(map(int, limits), default=1))


def _sinfo(partition: str | None, cluster: str | None, field: str) -> list[str] | None:
    """A field's values for the kinds of node in the partition, or else in the default one."""
    answer = ask("sinfo", "--noheader", "--all", "--exact", *_on(cluster), f"--format=%P {field}")
    if answer is None:
        return None
    values = []
    for line in answer.splitlines():
        name, _, value = line.partition(" ")
        # sinfo marks the default partition with a star.
        is_wanted = name.rstrip("*") in partition.split(",") if partition else name.endswith("*")
        if is_wanted:
            values.append(value.strip())
    return values


@cache
def has_gpus(partition: str | None, cluster: str | None = None) -> bool:
    """If Slurm does not answer, this says yes and leaves it to sbatch to refuse."""
    resources = _sinfo(partition, cluster, "%G")
    return resources is None or any("gpu" in text for text in resources)


@cache
def gpu_kinds(partition: str | None, cluster: str | None) -> list[str]:
    """For each kind of node with GPUs, its generic resources, a space, and its features."""
    kinds = _sinfo(partition, cluster, "%G %f") or []
    return [kind for kind in kinds if "gpu" in kind.partition(" ")[0]]


@cache
def most_memory(partition: str | None, cluster: str | None) -> int | None:
    """The mebibytes of the partition's largest node."""
    sizes = _sinfo(partition, cluster, "%m") or []
    return max((int(size) for size in sizes if size.isdigit()), default=None)


@cache
def most_minutes(partition: str | None, cluster: str | None) -> int | None:
    """The partition's time limit. None if it has none."""
    limits = [minutes_of(text) for text in _sinfo(partition, cluster, "%l") or []]
    return None if None in limits else max(filter(None, limits), default=None)


def minutes_of(limit: str) -> int | None:
    """A time limit as sinfo prints it. None for `infinite`."""
    match = re.fullmatch(r"(?:(\d+)-)?(?:(\d+):)?(\d+):\d+", limit)
    if not match:
        return None
    days, hours, minutes = (int(part or 0) for part in match.groups())
    return (days * 24 + hours) * 60 + minutes


def cancel(job_ids: Iterable[str], cluster: str | None = None) -> None:
    if ids := list(job_ids):
        ask("scancel", *_on(cluster), *ids)


class Polling:
    """Decides when to ask squeue again. A controller serves a whole site, so ever less often."""

    def __init__(self) -> None:
        self._began = self._last_change = time.monotonic()
        self._last_poll: float | None = None

    def note_change(self) -> None:
        """A job was submitted, or has ended."""
        self._last_change = time.monotonic()

    def take_turn(self, least_seconds: float) -> bool:
        """Whether to ask now."""
        now = time.monotonic()
        pause = max(
            _SHARE_OF_QUIET_TIME * (now - self._last_change), _SHARE_OF_AGE * (now - self._began)
        )
        pause = max(least_seconds, min(pause, _LONGEST_POLL_SECONDS))
        if self._last_poll is not None and now - self._last_poll < pause:
            return False
        self._last_poll = now
        return True
