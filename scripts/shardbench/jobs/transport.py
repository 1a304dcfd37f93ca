"""Which network NCCL chose between nodes. It tells that only in its log."""

import os
import re
from pathlib import Path

from shardbench.jobs.rank import Rank
from shardbench.records.layout import RunFolder
from shardbench.runs.run import Run

_INFINIBAND = Path("/sys/class/infiniband")


def ask_nccl_to_log(run: Run, folder: RunFolder) -> None:
    """Call it before the ranks connect. A user who has asked for NCCL's log keeps it."""
    if run.job != "probe" or run.settings.nodes == 1:
        return
    is_users = os.environ.get("NCCL_DEBUG", "").upper() in ("INFO", "TRACE")
    if not is_users and "NCCL_DEBUG_FILE" not in os.environ:
        path = folder.nccl_log(int(os.environ["RANK"]))
        os.environ.update(NCCL_DEBUG="INFO", NCCL_DEBUG_SUBSYS="INIT", NCCL_DEBUG_FILE=str(path))


def networks_in(log: str) -> set[str]:
    return {name.strip() for name in re.findall(r"NCCL INFO Using network (.+)", log)}


def has_infiniband() -> bool:
    """Whether an RDMA port of this node is up."""
    states = _INFINIBAND.glob("*/ports/*/state")
    return any(state.read_text().strip().endswith(": ACTIVE") for state in states)


def report(rank: Rank) -> None:
    if rank.settings.nodes == 1:
        return
    try:
        own = networks_in(rank.folder.nccl_log(rank.index).read_text(errors="replace"))
    except OSError:  # under gloo, or the log is the user's
        own = set()
    try:
        is_up = has_infiniband()
    except OSError:
        is_up = None
    networks, ports = zip(*rank.gather((own, is_up)), strict=True)
    columns = {
        "nccl_transport": "+".join(sorted(set().union(*networks))) or None,
        "has_infiniband": None if None in ports else any(ports),
    }
    rank.report("transport", columns)
