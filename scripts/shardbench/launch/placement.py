"""Places a run inside an allocation that a whole sweep shares, such as one of `salloc`.

Each run claims whole nodes, so it shares no device, memory bus or network link with another. Its
launcher then starts again on the first of them, where it sees the hardware that it records.
"""

import contextlib
import os
import sys
import time
from collections.abc import Iterator

from shardbench.launch import allocation, processes
from shardbench.records.layout import RunFolder
from shardbench.system import locks
from shardbench.system.files import user_cache
from shardbench.system.variables import CLAIMED_NODES


def is_needed() -> bool:
    """False on the only node of an allocation, where a run starts as on any machine."""
    if "SLURM_JOB_ID" not in os.environ or allocation.is_own_job() or allocation.claimed_nodes():
        return False
    return allocation.job_nodes() > 1 or "SLURMD_NODENAME" not in os.environ


def launch(folder: RunFolder, nodes: int) -> int:
    """Runs the launcher in the allocation, and returns its exit code."""
    cores_by_node = allocation.cores_by_node()
    if len(cores_by_node) < nodes:
        print("Slurm does not name the allocation's nodes. Is scontrol on the PATH?", flush=True)
        return 1
    with _claim(list(cores_by_node), nodes) as names:
        cores = min(cores_by_node[name] for name in names)
        step_name = f"shardbench-{folder.path.name}"
        command = allocation.step_command(1, cores, names[:1])
        command += [sys.executable, "-P", "-m", "shardbench.launch"]
        command += [str(folder.settings), str(cores)]
        environment = allocation.step_environment()
        environment |= {CLAIMED_NODES: " ".join(names), "SLURM_JOB_NAME": step_name}
        _cancel_steps(step_name)  # of a launcher that was killed
        try:
            with processes.child(command, environment, grace=10) as process:
                return process.wait()
        finally:
            _cancel_steps(step_name)


@contextlib.contextmanager
def _claim(names: list[str], count: int) -> Iterator[list[str]]:
    """Waits until so many nodes are free of runs, also of those from another working directory."""
    folder = user_cache("nodes")
    folder.mkdir(parents=True, exist_ok=True)
    while True:
        with contextlib.ExitStack() as stack:
            claimed = []
            for name in names:
                if locks.try_exclusive(stack.enter_context((folder / name).open("a"))):
                    claimed.append(name)
                if len(claimed) == count:
                    yield claimed
                    return
        time.sleep(1)


def _cancel_steps(name: str) -> None:
    """A step outlives a killed srun, and would then share its nodes with the next run."""
    job = os.environ["SLURM_JOB_ID"]
    listed = allocation.ask("squeue", "--steps", "--noheader", f"--jobs={job}", "--format=%i %j")
    for line in (listed or "").splitlines():
        step, _, step_name = line.partition(" ")
        if step_name == name:
            allocation.ask("scancel", step)
