"""How much of a node's memory each rank's host buffers may take."""

import socket

import psutil

from shardbench.system import host, sizes
from shardbench.system.errors import CheckpointError
from shardbench.training.checkpointing.peers import Peers


def in_bytes(memory: int | str | None) -> int | None:
    """From a number, or from text such as "8GiB"."""
    return None if memory is None else sizes.in_bytes(memory)


def limit(asked: int | None, state_bytes: int, peers: Peers) -> int:
    """By default the ranks on a node share a quarter of its memory, or of its Slurm job's."""
    name = socket.gethostname()
    ranks = peers.gather(name).count(name)  # not every launcher says how many share a node
    available = min(host.memory(), psutil.virtual_memory().available)

    def check() -> None:
        needed = ranks * min(asked or 0, state_bytes)
        if needed > available:
            raise CheckpointError(
                f"the buffers of {ranks} rank(s) need {needed / 1e9:.1f} GB of {name}'s memory, "
                f"and {available / 1e9:.1f} GB are free. Give the writer a lower `memory`"
            )

    peers.run_on_all(check)
    return asked or min(host.memory() // 4, available // 2) // ranks
