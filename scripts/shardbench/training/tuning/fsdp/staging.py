"""Where the units of blocks are gathered to."""

from collections.abc import Callable, Sequence

import torch

from shardbench.training.tuning import scheduler


class Stage:
    """One place in which the units take turns, for CUDA graphs to read their weights from.

    Without graphs each unit is gathered into new memory, which is free again between the passes.
    """

    def __init__(self, is_needed: Callable[[], bool]) -> None:
        self._is_needed = is_needed

    def place(self, units: Sequence[scheduler.Unit], device: torch.device) -> None:
        scheduler.place(units, device, fixed_addresses=self._is_needed())
