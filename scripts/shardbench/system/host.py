"""The node that this process runs on."""

import os
import re
import socket
from collections.abc import Iterator
from pathlib import Path

import psutil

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
    return min(psutil.virtual_memory().total, *_slurm_limits(), *_cgroup_limits(), 2**63)


def _slurm_limits() -> Iterator[int]:
    for size_variable, count_variable in _MEMORY_VARIABLES.items():
        size = os.environ.get(size_variable, "")
        count = os.environ.get(count_variable, "") if count_variable else "1"
        if size.isdigit() and count.isdigit() and int(size) * int(count):  # 0 asks for all
            yield int(size) * int(count) * 2**20


def _cgroup_limits() -> Iterator[int]:
    """Those of the process's memory cgroup and of the groups above it, which psutil lacks."""
    lines = _OWN_CGROUPS.read_text().splitlines() if _OWN_CGROUPS.exists() else []
    for line in lines:
        _, controllers, group = line.split(":", 2)
        if not controllers:  # version 2
            root, file = _CGROUPS, "memory.max"
        elif "memory" in controllers.split(","):
            root, file = _CGROUPS / "memory", "memory.limit_in_bytes"
        else:
            continue
        own = Path(group.lstrip("/"))
        for folder in (own, *own.parents):
            try:
                yield int((root / folder / file).read_text())
            except (OSError, ValueError):  # a container hides the upper groups, and "max" is none
                continue


def cpu_info(key: str) -> str | None:
    """A field of /proc/cpuinfo. psutil offers neither the CPU's name nor its flags."""
    match = re.search(rf"^{key}\s*: (.*)$", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    return match[1] if match else None
