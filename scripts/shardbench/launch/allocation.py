"""The Slurm job that the launcher runs in, if any: what it has, its state, and its steps."""

import os
import re
import subprocess
from collections.abc import Mapping, Sequence

from shardbench.system.variables import CLAIMED_NODES

# srun inherits these from the job or from an outer step. They describe tasks that are one rank
# each, and would leave our one task a single rank's GPU and cores.
_PER_TASK = re.compile(
    r"SLURM_(CPUS_PER_GPU|CPUS_PER_TASK|DISTRIBUTION|GPUS|GPUS_PER_(TASK|SOCKET)|NTASKS_PER_\w+"
    r"|TRES_PER_TASK|(CPU|GPU|MEM|TRES)_BIND\w*)|SRUN_CPUS_PER_TASK"
)


def is_own_job() -> bool:
    """Whether the executor made a job for this run alone, with one task for each rank."""
    # submitit's batch script exports this. tests/executor/test_private_names.py checks that.
    return os.environ.get("SUBMITIT_EXECUTOR") == "slurm"


def job_nodes() -> int:
    return int(os.environ.get("SLURM_JOB_NUM_NODES", "1"))


def claimed_nodes() -> list[str]:
    """The run's part of an allocation that several runs share. Otherwise it is empty."""
    return os.environ.get(CLAIMED_NODES, "").split()


def allocated_nodes() -> int:
    """How many the run may use."""
    return len(claimed_nodes()) or job_nodes()


def cores_by_node() -> dict[str, int]:
    """The job's nodes in order, with its cores on each. Empty if Slurm does not tell."""
    if "SLURM_JOB_NODELIST" not in os.environ:
        return {}
    names = ask("scontrol", "show", "hostnames", os.environ["SLURM_JOB_NODELIST"]) or ""
    return dict(zip(names.split(), _counts_by_node("SLURM_JOB_CPUS_PER_NODE"), strict=False))


def _counts_by_node(variable: str) -> list[int]:
    """From Slurm's `8(x2),4`."""
    counts = []
    for count, repeats in re.findall(r"(\d+)(?:\(x(\d+)\))?", os.environ.get(variable, "")):
        counts += [int(count)] * int(repeats or 1)
    return counts


def cores_per_node(tasks_per_node: int) -> int | None:
    """The cores that the run's own job has on each node. None outside such a job."""
    if not is_own_job():
        return None
    counts = _counts_by_node("SLURM_JOB_CPUS_PER_NODE")
    allotted = min(counts, default=tasks_per_node)
    per_task = os.environ.get("SLURM_CPUS_PER_TASK")
    if per_task is None:  # the site gives cores by the GPU, or whole nodes
        return allotted
    asked = int(per_task) * tasks_per_node
    return min(asked, allotted) if counts else asked


def seconds_left() -> int | None:
    """The time to the job's limit. None without a limit, or if Slurm does not answer.

    Also None in an allocation that several runs share: its end says nothing about any one of them.
    """
    if not is_own_job():
        return None
    return parse_duration(_squeue_field("TimeLeft") or "")


def restarts() -> int:
    """How often Slurm has requeued the run's own job."""
    return int(os.environ.get("SLURM_RESTART_COUNT", "0")) if is_own_job() else 0


def is_ending() -> bool:
    """Whether the job has been cancelled, preempted or requeued."""
    return _squeue_field("State") not in (None, "", "RUNNING")


def is_preempted() -> bool:
    """Whether it is in its `GraceTime`: still running, while Slurm has signalled its steps."""
    return _squeue_field("PreemptTime") not in (None, "", "N/A", "None")


def requeue() -> bool:
    return ask("scontrol", "requeue", _own_id()) is not None


def _own_id() -> str:
    """The last task of an array has the array's own number, which would name all of them."""
    array = os.environ.get("SLURM_ARRAY_JOB_ID")
    if array:
        return f"{array}_{os.environ.get('SLURM_ARRAY_TASK_ID')}"
    return os.environ["SLURM_JOB_ID"]


def _squeue_field(field: str) -> str | None:
    if not is_own_job() and not claimed_nodes():
        return None
    return ask("squeue", "--noheader", f"--jobs={_own_id()}", f"--Format={field}")


def ask(*command: str, environment: Mapping[str, str] = os.environ) -> str | None:
    """The command's output, or None if it fails or takes too long."""
    # Variables such as SQUEUE_PARTITION would hide the job.
    shown = {name: value for name, value in environment.items() if not name.startswith("SQUEUE_")}
    try:
        done = subprocess.run(
            command, env=shown, capture_output=True, text=True, timeout=30, check=True
        )
    except (OSError, subprocess.SubprocessError):
        return None
    return done.stdout.strip()


def parse_duration(text: str) -> int | None:
    """Seconds from squeue's [days-][hours:]minutes:seconds."""
    match = re.fullmatch(r"(?:(\d+)-)?(?:(\d+):)?(\d+):(\d+)", text)
    if not match:
        return None
    days, hours, minutes, seconds = (int(part or 0) for part in match.groups())
    return ((days * 24 + hours) * 60 + minutes) * 60 + seconds


def step_command(nodes: int, cores: int, names: Sequence[str] = ()) -> list[str]:
    """The prefix that runs a command once on each node, and ends all if one fails."""
    words = ["srun", f"--nodes={nodes}", f"--ntasks={nodes}", "--ntasks-per-node=1"]
    words += [f"--cpus-per-task={cores}", "--kill-on-bad-exit=1", "--export=ALL"]
    if names:
        # The run's claim keeps others off these nodes. Without --overlap the step would wait for
        # its own launcher's, or for the shell of `srun --pty`.
        words += [f"--nodelist={','.join(names)}", "--overlap"]
    return words


def step_environment() -> dict[str, str]:
    kept = {name: value for name, value in os.environ.items() if not _PER_TASK.fullmatch(name)}
    # A step that asks for no GPUs gets the job's count for each task, so it asks for the node's.
    if per_task := os.environ.get("SLURM_GPUS_PER_TASK"):
        kind, colon, count = per_task.rpartition(":")
        tasks = min(_counts_by_node("SLURM_TASKS_PER_NODE"), default=1)
        kept["SLURM_GPUS_PER_NODE"] = f"{kind}{colon}{int(count) * tasks}"
    return kept


def lost_a_node() -> bool:
    """Whether a node of the run's own job fails to run a trivial command.

    Slurm itself notices only after minutes, long after the other nodes' ranks have failed.
    """
    nodes = allocated_nodes()
    if not is_own_job() or nodes == 1:
        return False
    trivial = [*step_command(nodes, 1), "--overlap", "true"]
    return ask(*trivial, environment=step_environment()) is None
