"""A memory limit that the kernel enforces, as under Slurm: a cgroup beneath the test's own."""

import contextlib
import re
import tempfile
from pathlib import Path


def own_memory_group():
    """None without version 1, in which a group may have both processes and limited children."""
    found = re.search(r"^\d+:memory:/(.*)", Path("/proc/self/cgroup").read_text(), re.MULTILINE)
    return found and Path("/sys/fs/cgroup/memory", found[1])


@contextlib.contextmanager
def memory_limit(pid, size):
    group = Path(tempfile.mkdtemp(dir=own_memory_group(), prefix="shardbench-"))
    try:
        (group / "memory.limit_in_bytes").write_text(str(size))
        (group / "memory.swappiness").write_text("0")
        (group / "cgroup.procs").write_text(str(pid))
        yield
    finally:
        with contextlib.suppress(OSError):
            group.rmdir()
