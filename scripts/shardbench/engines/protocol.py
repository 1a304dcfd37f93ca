"""What a job asks of an engine."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Generic, NamedTuple, Protocol, TypeVar

import torch
from torch import Tensor, nn

from shardbench.settings.common import Settings
from shardbench.training.checkpointing.state import Source
from shardbench.training.step import Arguments, Mark, Step, Update
from shardbench.training.tuning.fallbacks import Fallbacks

Own = TypeVar("Own", bound=Settings, covariant=True)
"""The settings class of the engine's spec."""


class HeldTensors(NamedTuple):
    """The tensors that a rank holds at this moment, without copies gathered for a pass."""

    model: list[Tensor]
    gradient: list[Tensor]
    optimizer: list[Tensor]


@dataclass(frozen=True)
class Setup(Generic[Own]):
    settings: Own
    device: torch.device
    swap_folder: Path
    example: Arguments
    """One of the run's widest micro-batches, for a trial or a profile."""
    packs_records: bool
    """Whether a sample of its training or its evaluation may hold several records."""
    saves: bool = False
    """Whether it will save with `settings.writer`."""


class HasSource(Protocol):
    """All that some writers need of an engine."""

    def source(self) -> Source: ...


class Engine(Protocol):
    network: nn.Module
    """This rank's modules."""
    fallbacks: Fallbacks
    """The parts that could not be tuned."""

    def train_step(self, step: Step, lr: float, mark: Mark) -> Update:
        """One optimizer update."""

    def evaluate(self, micro_batches: Sequence[Arguments]) -> Tensor:
        """The head's scores. Only those of a pipeline's last stage are read."""

    def held_tensors(self) -> HeldTensors: ...

    def in_force(self) -> dict[str, object]:
        """Columns of the run's row, read back from the engine. Settings among them are checked."""

    def findings(self, folder: Path) -> dict[str, object]:
        """Columns that only this engine measures, after training. Files may go in `folder`.

        Declare each column in runs/columns.py, and describe it in docs/results.md.
        """

    def source(self) -> Source:
        """Its state, for a checkpoint writer."""

    def call_before_update(self, function: Callable[[], None]) -> None:
        """From now on, before anything that `source` gives can change."""

    def state(self) -> Iterator[tuple[str, object]]:
        """This rank's weights and optimizer state, by name: all that a checkpoint must restore.

        It checks what went through `source`, so it must find them by itself.
        """
