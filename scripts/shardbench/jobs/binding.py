"""Binds a rank to the cores next to its GPU, and so to the memory next to it."""

import contextlib
import os

import psutil
import torch

from shardbench.settings.common import Settings
from shardbench.specs.engines import ENGINES
from shardbench.system import thread_counts, topology


def bind(settings: Settings, device: torch.device) -> None:
    """Call it before the rank allocates its buffers."""
    if not settings.bind_cores or ENGINES[settings.engine].binds_cores_itself(settings):
        return
    ranks = int(os.environ["LOCAL_WORLD_SIZE"])
    near: list[set[int]] = [set()] * ranks
    if device.type == "cuda" and torch.cuda.device_count() >= ranks:
        near = [topology.cores_near(_pci_address(index)) for index in range(ranks)]
    cores = topology.share_cores(os.sched_getaffinity(0), near)[int(os.environ["LOCAL_RANK"])]

    # Each thread has its own mask, and the imports have started some.
    for thread in psutil.Process().threads():
        with contextlib.suppress(ProcessLookupError):
            os.sched_setaffinity(thread.id, cores)
    if thread_counts.IS_OUR_CHOICE in os.environ and torch.get_num_threads() > len(cores):
        os.environ["OMP_NUM_THREADS"] = str(len(cores))
        torch.set_num_threads(len(cores))


def _pci_address(index: int) -> str:
    return topology.pci_address(torch.cuda.get_device_properties(index))


def in_force() -> tuple[int, str, str]:
    """This rank's threads, its cores and their NUMA nodes."""
    cores = os.sched_getaffinity(0)
    nodes = topology.as_list(topology.memory_nodes(cores))
    return torch.get_num_threads(), topology.as_list(cores), nodes
