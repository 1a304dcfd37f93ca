"""The doctor's job. Its batch process starts this module again on each node, to run the checks."""

import os
import re
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from shardbench.doctor.checks import TRY_TORCH, Check, last_line, of_machine, report, run
from shardbench.launch import allocation, containers, node
from shardbench.settings.common import Settings
from shardbench.system.files import expanded, write_text

_TIMEOUT_SECONDS = 60
_ADVICE = {
    "gloo": "Set GLOO_SOCKET_IFNAME under submitit-setup, to an interface that joins the nodes",
    "NCCL": "Set NCCL_DEBUG=INFO to see why, and NCCL_SOCKET_IFNAME, under submitit-setup",
}


def _batch_process(shared: Path, scratch: str) -> int:
    """It starts its step as a run's launcher does."""
    nodes, folders = allocation.job_nodes(), [shared, expanded(scratch)]
    ranks = int(os.environ.get("SLURM_GPUS_ON_NODE", "0")) or 1
    cores = allocation.cores_per_node(int(os.environ.get("SLURM_NTASKS_PER_NODE", "1"))) or 1
    with node.rendezvous(nodes, ports=1, cores=cores) as meeting:
        command = [*allocation.step_command(nodes, cores), *containers.srun_options(folders)]
        command += [*containers.python(folders, shared), "-m", "shardbench.doctor.in_job"]
        command += [str(shared), scratch, str(ranks), meeting.model_dump_json()]
        return subprocess.run(command, env=allocation.step_environment(), check=False).returncode


def _rendezvous(folder: Path, index: int, nodes: int) -> Check:
    """The others reach the first node under its host name, as a run's ranks do."""
    address = folder / "address"
    try:
        if index == 0:
            with socket.create_server(("", 0), backlog=nodes) as server:
                server.settimeout(_TIMEOUT_SECONDS)
                write_text(address, f"{socket.gethostname()} {server.getsockname()[1]}")
                for _ in range(nodes - 1):
                    server.accept()[0].close()
        else:
            deadline = time.monotonic() + _TIMEOUT_SECONDS
            while address not in folder.iterdir() and time.monotonic() < deadline:
                time.sleep(0.2)
            host, port = address.read_text().split()
            socket.create_connection((host, int(port)), _TIMEOUT_SECONDS).close()
    except OSError as error:
        return "FAULT", f"no rendezvous ({error}). Nodes must reach each other by name on any port"
    return "ok", f"{nodes} nodes meet"


def _collectives(settings: Settings, index: int, meeting: node.Rendezvous) -> Check:
    """On ranks that have the environment of a run's."""
    shared = node.rank_environment(settings, index, meeting, meeting.ports[0])

    def rank(local_rank: int) -> subprocess.CompletedProcess[str]:
        number = index * settings.ranks_per_node + local_rank
        own = {"RANK": str(number), "LOCAL_RANK": str(local_rank)}
        return run(*TRY_TORCH, "collectives", environment=shared | own)

    with ThreadPoolExecutor(settings.ranks_per_node) as pool:
        results = list(pool.map(rank, range(settings.ranks_per_node)))
    for done in results:
        tried = re.findall(r"^trying (\w+)", done.stdout, re.MULTILINE) or ["gloo"]
        if done.returncode:
            return "FAULT", f"{tried[-1]} fails: {last_line(done)}. {_ADVICE[tried[-1]]}"
    return "ok", f"{settings.ranks} rank(s) add up a tensor through {' and '.join(tried)}"


def _on_node(shared: Path, scratch: str, ranks: int, meeting: node.Rendezvous) -> Iterator[Check]:
    if not shared.is_dir():
        yield "FAULT", f"cannot see {shared.parent}. Work in a folder that nodes share"
        return
    yield "ok", "the working directory is shared"
    nodes, index = int(os.environ["SLURM_NTASKS"]), int(os.environ["SLURM_PROCID"])
    if nodes > 1:
        yield _rendezvous(shared, index, nodes)
    yield from of_machine(scratch)
    yield _collectives(Settings(nodes=nodes, ranks_per_node=ranks), index, meeting)


if __name__ == "__main__":
    if len(sys.argv) == 3:
        sys.exit(_batch_process(Path(sys.argv[1]), sys.argv[2]))
    folder, scratch, count, text = sys.argv[1:]
    report(_on_node(Path(folder), scratch, int(count), node.Rendezvous.model_validate_json(text)))
