"""All that planning and reporting ask of an engine."""

import re
from abc import abstractmethod
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Generic, TypeVar

from shardbench.settings.common import Settings
from shardbench.settings.declaration import Job
from shardbench.settings.layout import Layout
from shardbench.specs.memory import LeastBytes, Machine
from shardbench.specs.registry import Spec
from shardbench.specs.work import Rates, Traffic

Own = TypeVar("Own", bound=Settings)
Row = Mapping[str, Any]
"""Columns of a run."""


class EngineSpec(Spec, Generic[Own]):
    """`constructor` takes a `Setup` and returns an `Engine`, both of engines/protocol.py.

    No formula has a default. specs/memory.py and specs/timing.py have parts to build them from.
    """

    settings: type[Own]
    """`Settings`, or a subclass that declares the engine's own."""
    colour: str
    """As #rrggbb. Ours are Okabe and Ito's, which stay apart under common colour blindness."""
    splits_batch: bool
    """Whether each rank gets a share of the global batch. If not, each gets all of it."""
    fits_itself: bool
    """Whether it plans within `device_memory_limit`, even on a CPU, at any micro-batch."""
    resumes_on_other_ranks: bool
    offers: tuple[str, ...] = ()
    """Those that it heeds of the settings that are declared with `engine_must_offer`.

    And `fp8`, if it can run in that precision.
    """

    def __init__(self) -> None:
        super().__init__()
        if not re.fullmatch("#[0-9a-fA-F]{6}", self.colour):
            raise TypeError(f"the colour of {self.name} must be #rrggbb, not {self.colour!r}")

    @abstractmethod
    def why_unsupported(self, job: Job, settings: Own) -> str | None:
        """Why no machine could run it. Such a cell is a fair question: a row, not an error."""

    @abstractmethod
    def is_exact(self, settings: Own) -> bool:
        """Whether it computes what the plain loop does, apart from rounding."""

    @abstractmethod
    def state_bytes(self, parameters: int, settings: Own) -> int:
        """A device's weights, gradients and optimizer state, as the ZeRO paper counts them."""

    @abstractmethod
    def device_bytes(self, settings: Own, machine: Machine) -> int:
        """A rank's predicted peak."""

    @abstractmethod
    def host_bytes(self, settings: Own, machine: Machine) -> float:
        """A rank's predicted peak, without the writer's buffers."""

    @abstractmethod
    def least_bytes(self, settings: Own, machine: Machine) -> LeastBytes:
        """A lower bound. Runs are skipped on its word, so it must never be too high."""

    @abstractmethod
    def traffic(self, settings: Own, machine: Machine) -> Traffic: ...

    @abstractmethod
    def step_seconds(self, settings: Own, rates: Rates) -> float | None:
        """None if a rate that it needs is unknown."""

    # The rest matter only to an engine that is unusual in that respect.

    def complete(self, settings: Own, given: Mapping[str, Any]) -> Own:
        """Fills in what follows from the `given` values, or raises InputError for a mistake."""
        return settings

    def layout(self, settings: Own) -> Layout:
        """How it arranges the ranks. One that does not split the batch is one pipeline."""
        if self.splits_batch:
            return settings.layout
        return Layout(settings.ranks, {"stage": settings.ranks})

    def leanest_device_bytes(self, settings: Own, machine: Machine) -> int:
        """The predicted peak of the leanest plan, for an engine that `fits_itself`."""
        return self.device_bytes(settings, machine)

    def what_hides_matrices(self, settings: Own) -> str | None:
        """A way of cutting the weights after which a rank's part passes for a whole matrix."""
        is_cut = self.layout(settings).tensor > 1
        return f"the tensor parallelism of the engine {self.name}" if is_cut else None

    def cycle(self, settings: Own) -> int:
        """After how many steps its work repeats."""
        return 1

    def tuned_parts(self, settings: Own) -> tuple[str, ...]:
        """Of `unpad` and `fuse_head`, what `shardbench.tuned` does for a model of transformers."""
        return ()

    def needs_one_shape(self, settings: Own) -> bool:
        """Whether all micro-batches must be equally wide, as for torch's pipeline schedules."""
        return self.layout(settings).pipeline > 1

    def why_not_packed(self, settings: Own) -> str | None:
        """If records that share a sample would see each other, whatever the model."""
        return None

    def can_accumulate(self, settings: Own) -> bool:
        return True

    def can_restart(self, settings: Own) -> bool:
        """Whether an interrupted train job can go on from a save."""
        return True

    def has_state_in_another_process(self, settings: Own) -> bool:
        """A rank cannot measure that process, so its host memory is left null."""
        return False

    def binds_cores_itself(self, settings: Own) -> bool:
        """Whether it shares out the node's cores among the ranks. We then leave them all to it."""
        return False

    def reword(self, label: str) -> str:
        """A cell's label in figures."""
        return label

    def remedies(self, row: Row) -> dict[str, str]:
        """What to try if "network", "host optimizer" or "copies" bounds a run, in place of the
        general advice. Each follows the word "Try"."""
        return {}

    def own_training(self, row: Row, ds_config: Path) -> list[str]:
        """The Python lines that give a run's speed to a user who has a `model`, if any do."""
        return []
