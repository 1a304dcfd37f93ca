"""The node that this process runs on."""

import os
import re
import socket
from pathlib import Path

import psutil

from shardbench.system.files import text_or_empty

_CGROUPS = Path("/sys/fs/cgroup")
_OWN_CGROUPS = Path("/proc/self/cgroup")
# Each of Slurm's ways to ask for memory, and the variable that counts what it is asked per.
_MEMORY_VARIABLES = {
    "SLURM_MEM_PER_NODE": None,
    "SLURM_MEM_PER_CPU": "SLURM_CPUS_ON_NODE",
    "SLURM_MEM_PER_GPU": "SLURM_GPUS_ON_NODE",
}


def name() -> str:
    return os.environ.get("SLURMD_NODENAME") or socket.gethostname()


def memory() -> int:
    """The bytes that this process's job may use on the node."""
    limits = [psutil.virtual_memory().total]
    for size_variable, count_variable in _MEMORY_VARIABLES.items():
        size = os.environ.get(size_variable, "")
        count = os.environ.get(count_variable, "") if count_variable else "1"
        if size.isdigit() and count.isdigit() and int(size) * int(count):  # 0 asks for all
            limits.append(int(size) * int(count) * 2**20)

    # The limits of the process's memory cgroup and of the groups above it, which psutil lacks.
    for line in text_or_empty(_OWN_CGROUPS).splitlines():
        _, controllers, group = line.split(":", 2)
        if not controllers:  # version 2
            root, file = _CGROUPS, "memory.max"
        elif "memory" in controllers.split(","):
            root, file = _CGROUPS / "memory", "memory.limit_in_bytes"
        else:
            continue
        own = Path(group.lstrip("/"))
        for folder in (own, *own.parents):
            limit = text_or_empty(root / folder / file).strip()
            if limit.isdigit():  # a container hides the upper groups, and "max" is none
                limits.append(int(limit))
    return min(limits)


def cpu_info(key: str) -> str | None:
    """A field of /proc/cpuinfo. psutil offers neither the CPU's name nor its flags."""
    match = re.search(rf"^{key}\s*: (.*)$", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    return match[1] if match else None
