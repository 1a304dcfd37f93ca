"""One node's share of a run: python -m shardbench.launch.node <settings.json> <rendezvous>."""

import contextlib
import ipaddress
import os
import re
import shutil
import signal
import socket
import sys
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

import psutil
from pydantic import BaseModel

from shardbench.launch import allocation, interruptions, processes, script
from shardbench.launch.watchdog import Watchdog
from shardbench.records.layout import RunFolder
from shardbench.runs.rehearsal import rehearsed_ranks
from shardbench.runs.run import Run
from shardbench.runs.variants import resumed
from shardbench.settings.common import Settings
from shardbench.specs.writers import WRITERS
from shardbench.system import gpus
from shardbench.system.errors import Status
from shardbench.system.files import size_or_none, text_or_empty
from shardbench.system.variables import SIGTERM_IS_A_WARNING, THREADS_ARE_OUR_CHOICE

_PHASES = {
    "train": ["train"],
    "checkpoint": ["save", "load"],
    "resume": ["first", "second"],
    "probe": ["probe"],
    "storage": ["write", "read"],
    "script": ["script"],
}
_SECONDS_FOR_OTHER_NODES = 4


def phases(run: Run) -> list[str]:
    """The phases of the run's job. Each runs in new processes."""
    if run.job == "rehearsal":
        return [f"rehearse-{rank}" for rank in rehearsed_ranks(run.settings)]
    names = _PHASES[run.job]
    if not WRITERS[run.settings.writer].writes_files:  # so there is nothing to load
        return names[:1]
    return names


def ranks_of(settings: Settings, phase: str, node: int) -> range:
    """Those that the node starts in a phase."""
    _, _, rehearsed = phase.partition("-")
    if rehearsed:
        return range(int(rehearsed), int(rehearsed) + 1)
    return range(node * settings.ranks_per_node, (node + 1) * settings.ranks_per_node)


class Rendezvous(BaseModel):
    host: str
    ports: list[int]
    """One for each phase."""
    cores: int
    """How many each node's ranks may use together."""
    hosts: list[str] = []
    """The run's nodes, as Slurm names them."""


@contextlib.contextmanager
def rendezvous(nodes: int, ports: int, cores: int) -> Iterator[Rendezvous]:
    """Meanwhile no one else is given its ports, but rank 0 can listen on them."""
    with contextlib.ExitStack() as stack:
        holders = [stack.enter_context(socket.socket()) for _ in range(ports)]
        for holder in holders:
            holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            holder.bind(("", 0))
        yield Rendezvous(
            host=socket.gethostname() if nodes > 1 else "127.0.0.1",
            ports=[holder.getsockname()[1] for holder in holders],
            cores=cores,
            hosts=allocation.claimed_nodes() or list(allocation.cores_by_node()),
        )


def main(folder: RunFolder, meeting: Rendezvous) -> int:
    run = folder.read_run()
    node = int(os.environ["SLURM_NODEID"]) if run.as_launched.nodes > 1 else 0
    try:
        for phase, port in zip(phases(run), meeting.ports, strict=True):
            settings = resumed(run.settings) if phase == "second" else run.as_launched
            if run.job == "rehearsal":
                environment = rank_environment(_with_neighbours(run), node, meeting, port)
                environment["WORLD_SIZE"] = str(run.settings.ranks)
            else:
                environment = rank_environment(settings, node, meeting, port)
            if run.program:
                if node == 0:
                    script.note_packages(folder, run)
                environment = script.environment(run, node, environment)
                if reason := script.why_it_cannot_start(run, environment):
                    folder.write_fault(node * settings.ranks_per_node, "failed", reason)
                    return 1
            if not _run_phase(folder, run, settings, phase, node, environment):
                return 1
            # The next phase must not find this one's state in the swap files.
            shutil.rmtree(folder.scratch(run.settings.nvme_dir, "swap"), ignore_errors=True)
        return 0
    finally:
        remove_scratch(folder, run)


def _with_neighbours(run: Run) -> Settings:
    """With the ranks among which a rehearsed one would share these cores: one for each GPU here.

    A Slurm job of its own was given one rank's cores to begin with.
    """
    ranks = 1 if allocation.is_own_job() else run.settings.ranks_per_node
    if run.settings.device != "cpu":
        ranks = min(ranks, gpus.count() or ranks)
    return run.as_launched.model_copy(update={"ranks_per_node": ranks})


def remove_scratch(folder: RunFolder, run: Run) -> None:
    """Removes the run's scratch files, except those that a restart needs."""
    settings = run.settings
    shutil.rmtree(folder.scratch(settings.nvme_dir, "swap"), ignore_errors=True)
    shutil.rmtree(folder.scratch(settings.checkpoint_dir, "disk"), ignore_errors=True)


def rank_environment(
    settings: Settings, node: int, meeting: Rendezvous, port: int
) -> dict[str, str]:
    """The variables that a node's ranks share. The user's override `defaults`, but not `fixed`."""
    users = dict(os.environ) | settings.env
    cores = min(meeting.cores, len(os.sched_getaffinity(0)))
    defaults = {}
    if "OMP_NUM_THREADS" not in users:
        defaults["OMP_NUM_THREADS"] = str(max(1, cores // settings.ranks_per_node))
        defaults[THREADS_ARE_OUR_CHOICE] = "1"
    if settings.nodes == 1:
        defaults["GLOO_SOCKET_IFNAME"] = "lo"
    elif interface := _gloo_interface([meeting.host, *meeting.hosts]):
        defaults["GLOO_SOCKET_IFNAME"] = interface
    fixed = {
        "MASTER_ADDR": meeting.host,
        "MASTER_PORT": str(port),
        "WORLD_SIZE": str(settings.ranks),
        "LOCAL_WORLD_SIZE": str(settings.ranks_per_node),
        "LOCAL_SIZE": str(settings.ranks_per_node),
        "CROSS_RANK": str(node),
        "CROSS_SIZE": str(settings.nodes),
        "PYTHONUNBUFFERED": "1",
        "PYTHONFAULTHANDLER": "1",
        # ninja lies beside Python, in an environment that may not be activated.
        "PATH": os.pathsep.join([str(Path(sys.executable).parent), *os.get_exec_path()]),
    }
    if settings.device == "cpu":
        fixed["CUDA_VISIBLE_DEVICES"] = ""
    return defaults | users | fixed


def _gloo_interface(hosts: Sequence[str]) -> str | None:
    """The one that leads to the other nodes, or None where gloo finds it by itself. It listens at
    its own host name's address, which on Debian and in many containers is the loopback's."""

    def usable_address(host: str) -> str | None:
        try:
            address = socket.gethostbyname(host)
        except OSError:
            return None
        return None if ipaddress.ip_address(address).is_loopback else address

    if usable_address(socket.gethostname()):
        return None
    interfaces = psutil.net_if_addrs()
    for peer in filter(None, map(usable_address, hosts)):
        with contextlib.suppress(OSError), socket.socket(type=socket.SOCK_DGRAM) as probe:
            probe.connect((peer, 9))  # this sends nothing, and only chooses a route
            for name, entries in interfaces.items():
                if any(entry.address == probe.getsockname()[0] for entry in entries):
                    return name
            return None
    return None


def _run_phase(
    folder: RunFolder,
    run: Run,
    settings: Settings,
    phase: str,
    node: int,
    environment: dict[str, str],
) -> bool:
    """Starts this node's ranks and waits for them. Returns whether all succeeded."""
    command = [sys.executable, "-P", "-m", "shardbench.jobs", str(folder.settings), phase]
    if run.program:
        command = script.command(folder, run)
    ranks = ranks_of(settings, phase, node)
    kills_before, log_start = _out_of_memory_kills(), size_or_none(folder.log) or 0
    with contextlib.ExitStack() as stack:
        children = {}
        for local_rank, rank in enumerate(ranks):
            own_environment = environment | dict.fromkeys(("RANK", "ROLE_RANK"), str(rank))
            own_environment["LOCAL_RANK"] = str(local_rank)
            children[rank] = stack.enter_context(processes.child(command, own_environment))
        if run.program:
            stack.enter_context(script.metering(folder, ranks))

        watchdog = Watchdog(folder, children, settings.hang_seconds)
        codes = watchdog.wait()
        if codes is None:
            watchdog.dump_stacks(settings.nodes)
            return False
        # A rank notes this after the last barrier, so all results are written. One of gloo's
        # threads can still abort it while Python shuts down, which must not cost the run.
        if folder.read_notes(f"finished_{phase}"):
            return True
        if run.program:
            if script.is_finished(folder, run):
                return True
            script.explain(folder, dict(zip(ranks, codes, strict=True)), log_start)

        # A rank that raised an error has written its own fault. One that was killed could not.
        explained = {fault["rank"] for fault in folder.read_notes("fault")}
        for rank, code in zip(children, codes, strict=True):
            if not code or rank in explained:
                continue
            status: Status = "failed"
            if code == -signal.SIGKILL and _out_of_memory_kills() > kills_before:
                status = "out_of_memory"
                reason = f"the kernel killed rank {rank} for lack of host memory"
            elif code < 0:
                reason = f"rank {rank} was ended by signal {-code} ({signal.strsignal(-code)})"
            else:
                reason = f"rank {rank} exited with code {code}"
            folder.write_fault(rank, status, reason, sudden=True)

    # A rank's error may only be the broken connection to a rank that was killed on another node.
    # srun kills all nodes' processes once this one exits, so they need time to note that death.
    deadline = time.monotonic() + _SECONDS_FOR_OTHER_NODES
    while any(codes) and settings.nodes > 1 and time.monotonic() < deadline:
        faults = folder.read_notes("fault")
        if any(fault["sudden"] or fault["status"] != "failed" for fault in faults):
            break
        time.sleep(0.2)
    return not any(codes)


def _out_of_memory_kills() -> int:
    """The kernel's count for the whole node, which psutil does not offer."""
    match = re.search(r"^oom_kill (\d+)", text_or_empty(Path("/proc/vmstat")), re.MULTILINE)
    return int(match[1]) if match else 0


if __name__ == "__main__":
    processes.exit_on_signals()
    own_folder = RunFolder(Path(sys.argv[1]).parent)
    interruptions.stop_on_warnings(own_folder)
    if SIGTERM_IS_A_WARNING in os.environ:
        interruptions.stop_in_grace_time(own_folder)
    sys.exit(main(own_folder, Rendezvous.model_validate_json(sys.argv[2])))
