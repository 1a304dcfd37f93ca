"""Which of a node's cores lie next to which GPU, and how its ranks share them."""

import re
from collections.abc import Collection, Sequence
from itertools import groupby
from pathlib import Path
from typing import Any

from shardbench.system.files import text_or_empty

_SYS = Path("/sys")


def _read_list(path: Path) -> set[int]:
    """The kernel's `0-3,8`. Empty if the file is missing."""
    numbers: set[int] = set()
    for first, last in re.findall(r"(\d+)(?:-(\d+))?", text_or_empty(path)):
        numbers.update(range(int(first), int(last or first) + 1))
    return numbers


def as_list(numbers: Collection[int]) -> str:
    """The reverse, as `taskset` takes it."""
    parts = []
    # Consecutive numbers keep their distance from their positions.
    for _, pairs in groupby(enumerate(sorted(numbers)), key=lambda pair: pair[1] - pair[0]):
        first, *rest = (number for _, number in pairs)
        parts.append(f"{first}-{rest[-1]}" if rest else str(first))
    return ",".join(parts)


def pci_address(gpu: Any) -> str:
    """From torch's properties of a device, whose stub lacks these fields."""
    return f"{gpu.pci_domain_id:04x}:{gpu.pci_bus_id:02x}:{gpu.pci_device_id:02x}.0"


def cores_near(address: str) -> set[int]:
    return _read_list(_SYS / "bus/pci/devices" / address / "local_cpulist")


def memory_nodes(cores: Collection[int]) -> set[int]:
    """The NUMA nodes of these cores. The kernel puts a page on that of the core that touches it."""
    nodes = set()
    for core in cores:
        for link in (_SYS / f"devices/system/cpu/cpu{core}").glob("node[0-9]*"):
            nodes.add(int(link.name.removeprefix("node")))
    return nodes


def _position(core: int) -> tuple[int, int, int]:
    """Sorts the cores of a NUMA node together, and the hardware threads of a core."""
    siblings = _read_list(_SYS / f"devices/system/cpu/cpu{core}/topology/thread_siblings_list")
    return min(memory_nodes([core]), default=0), min(siblings, default=core), core


def _split(cores: Collection[int], ranks: int) -> list[set[int]]:
    ordered = sorted(cores, key=_position)
    if len(ordered) < ranks:
        return [set(ordered)] * ranks
    ends = [len(ordered) * rank // ranks for rank in range(ranks + 1)]
    return [set(ordered[ends[rank] : ends[rank + 1]]) for rank in range(ranks)]


def share_cores(allowed: set[int], near: Sequence[set[int]]) -> list[set[int]]:
    """Each rank's cores. `near` has those next to each rank's GPU, and is empty for a CPU's rank.

    Ranks whose GPUs lie next to the same cores split them. Slurm may have given the job few of
    those: if a rank would get under half of an even share, all split the allowed cores evenly.
    """
    evenly = _split(allowed, len(near))
    ranks_by_cores: dict[frozenset[int], list[int]] = {}
    for rank, cores in enumerate(near):
        ranks_by_cores.setdefault(frozenset(cores & allowed), []).append(rank)
    shares = list(evenly)
    for common, ranks in ranks_by_cores.items():
        if len(common) / len(ranks) < max(1, len(allowed) / len(near) / 2):
            return evenly
        for rank, share in zip(ranks, _split(common, len(ranks)), strict=True):
            shares[rank] = share
    return shares
