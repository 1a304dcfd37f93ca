"""Orders the devices so that neighbouring stages do not upload through one PCIe root complex."""

import socket
from collections import Counter
from collections.abc import Sequence
from itertools import combinations, permutations
from pathlib import Path

import torch

from shardbench.system import topology

_PCI_DEVICES = Path("/sys/bus/pci/devices")
_MOST_DEVICES_FOR_ALL_ORDERS = 8


def root_complex(device: torch.device) -> str | None:
    if device.type != "cuda":
        return None
    return complex_at(topology.pci_address(torch.cuda.get_device_properties(device)))


def complex_at(address: str) -> str | None:
    """Names the root complex of the device at a PCI address, if sysfs knows it."""
    # The symlink leads to a path such as /sys/devices/pci0000:3a/0000:3a:00.0/0000:3b:00.0.
    for part in (_PCI_DEVICES / address).resolve().parts:
        if part.startswith("pci") and ":" in part:
            return f"{socket.gethostname()}/{part}"
    return None


def contention(complexes: Sequence[str | None], stages: int) -> float:
    """The paper's measure, for devices with these complexes that take the stages round-robin.

    Each pair of stages under one complex adds that complex's devices over the pair's distance.
    """
    sizes = Counter(complexes)
    of_stage = [complexes[stage % len(complexes)] for stage in range(stages)]
    return sum(
        sizes[of_stage[i]] / (j - i)
        for i, j in combinations(range(stages), 2)
        if of_stage[i] and of_stage[i] == of_stage[j]
    )


def cross_order(complexes: Sequence[str | None], stages: int) -> list[int]:
    """The order of ranks with the least contention.

    For a few ranks it tries every order. For more, it swaps pairs for as long as that helps.
    """
    known: dict[tuple[str | None, ...], float] = {}

    def cost(order: Sequence[int]) -> float:
        key = tuple(complexes[rank] for rank in order)
        if key not in known:
            known[key] = round(contention(key, stages), 9)  # so float error breaks no ties
        return known[key]

    order = list(range(len(complexes)))
    if len(order) <= _MOST_DEVICES_FOR_ALL_ORDERS:
        return list(min(permutations(order), key=cost))
    while True:
        swaps = []  # each order in which two ranks have changed places
        for i, j in combinations(range(len(order)), 2):
            swaps.append(list(order))
            swaps[-1][i], swaps[-1][j] = order[j], order[i]
        best = min(swaps, key=cost)
        if cost(best) >= cost(order):
            return order
        order = best
