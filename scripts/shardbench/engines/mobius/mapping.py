"""Orders the devices so that neighbouring stages do not upload through one PCIe root complex."""

import socket
from collections import Counter
from collections.abc import Sequence
from itertools import combinations, permutations
from pathlib import Path
from typing import Any

import torch

_PCI_DEVICES = Path("/sys/bus/pci/devices")
_MOST_DEVICES_FOR_ALL_ORDERS = 8


def root_complex(device: torch.device) -> str | None:
    if device.type != "cuda":
        return None
    found: Any = torch.cuda.get_device_properties(device)
    return complex_at(
        f"{found.pci_domain_id:04x}:{found.pci_bus_id:02x}:{found.pci_device_id:02x}.0"
    )


def complex_at(address: str) -> str | None:
    """Its link leads to a path such as /sys/devices/pci0000:3a/0000:3a:00.0/0000:3b:00.0."""
    parts = (_PCI_DEVICES / address).resolve().parts
    root = next((part for part in parts if part.startswith("pci") and ":" in part), None)
    return root and f"{socket.gethostname()}/{root}"


def contention(complexes: Sequence[str | None], stages: int) -> float:
    """For devices with these complexes, taking the stages in turn."""
    sizes = Counter(complexes)
    of_stage = [complexes[stage % len(complexes)] for stage in range(stages)]
    return sum(
        sizes[of_stage[i]] / (j - i)
        for i, j in combinations(range(stages), 2)
        if of_stage[i] and of_stage[i] == of_stage[j]
    )


def cross_order(complexes: Sequence[str | None], stages: int) -> list[int]:
    """The ranks in the order with the least contention: of all, or for many, that swaps reach."""
    known: dict[tuple[str | None, ...], float] = {}

    def cost(order: Sequence[int]) -> float:
        key = tuple(complexes[rank] for rank in order)
        if key not in known:
            known[key] = round(contention(key, stages), 9)
        return known[key]

    order = list(range(len(complexes)))
    if len(order) <= _MOST_DEVICES_FOR_ALL_ORDERS:
        return list(min(permutations(order), key=cost))
    while True:
        swaps = (
            [{a: b, b: a}.get(rank, rank) for rank in order] for a, b in combinations(order, 2)
        )
        if cost(better := min(swaps, key=cost)) >= cost(order):
            return order
        order = better
