"""What a time is predicted from: a rank's work in a step, and the rates of its hardware."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from shardbench.specs.communication import Collective, Interconnect
from shardbench.specs.memory import Machine
from shardbench.specs.split import UNSPLIT, Split


@dataclass(frozen=True, kw_only=True)
class Rates:
    """One rank's FLOP/s and bytes/s. A rate is None if it is unknown."""

    name: str
    machine: Machine
    cores: int
    matmul: float
    memory: float
    to_device: float | None
    to_host: float | None
    interconnect: Interconnect
    disk_write: float | None = None
    disk_read: float | None = None
    host_update: float | None = None
    """Parameters a second, with torch's fused AdamW on all of the rank's cores."""
    launch: float | None = None
    """The seconds in which Python launches one kernel."""
    is_probed: bool = True
    """False if even the matmuls' rate is from a datasheet."""


class Traffic(NamedTuple):
    """What a rank sends in a step, and the bytes that it copies to and from its host."""

    beside: Sequence[Collective] = ()
    """Those of weights and gradients. Their moments are shares of the time that the passes take."""
    within: Sequence[Collective] = ()
    """Those of activations. The device waits for each, while Python may run ahead."""
    to_device: float = 0
    to_host: float = 0

    @property
    def collectives(self) -> list[Collective]:
        return [*self.beside, *self.within]


@dataclass(frozen=True, kw_only=True)
class Work:
    """What one rank does in a step."""

    traffic: Traffic
    passes: int
    """The micro-batches that it sees."""
    updated_share: float
    """Of the parameters."""
    host_update_rate: float
    """The parameters that its optimizer updates in a second on one core of a usual host."""
    splits: Sequence[Split] = (UNSPLIT,)
    """The parts of the model that ranks have. The slowest sets the pace."""
    recomputed_share: float = 0
    """Of the blocks, those that the engine recomputes without being asked."""
    module_seconds: float = 0
    """Python's time in the engine's hooks, for each module of a block and each micro-batch."""
    hook_seconds: float = 0
    """The same for its hooks around a whole block that is not compiled."""
    compiled_block_seconds: float = 1e-3
    """Python's time for a block that is one graph, with the engine's, for each micro-batch."""
    bubble: float = 0
    """The time in which a pipeline's rank idles, as a share of that in which it computes."""
    hides_host_update: bool = False
    """Whether the host updates beside the backward pass."""
