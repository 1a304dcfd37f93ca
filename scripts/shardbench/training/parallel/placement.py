"""What a rank's parameter is of the whole model, under a layout."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from shardbench.training.checkpointing.state import Cut, Span, part_name, spans_of

ATTRIBUTE = "placement_in_layout"


class Placement(NamedTuple):
    name: str
    """In the whole model."""
    cut: Cut | None
    part: int
    """Which of the cut's parts this rank has."""
    shape: tuple[int, ...]
    """Of that part, or else of the whole parameter."""
    copy: tuple[int, int]
    """This rank's index among those that hold the same values, and their count."""
    summed_over: tuple[str, ...]
    """The inner axes whose ranks each compute a part of its gradient."""
    is_at_both_ends: bool
    """A tied weight, of which a pipeline's first and last stage each hold a copy."""
    experts: Sequence[int] | None = None
    """Under expert parallelism, the matrices of a stack that this rank computes with."""
    shard_dim: int = 0
    """Along which the ranks shard what they compute with."""
    start: int = 0
    """The index of the shard's first element in a tensor of `shape`."""

    def own_part(self, whole: Tensor) -> Tensor:
        """What this rank computes with."""
        if self.experts is not None:
            return whole[list(self.experts)]
        return self.cut.take(whole, self.part) if self.cut else whole

    def spans(self, shard: Tensor) -> list[Span]:
        """In a checkpoint."""
        name = part_name(self.name, self.part, self.cut.parts) if self.cut else self.name
        return spans_of(name, self.shape, self.start, shard)


def of(parameter: Tensor) -> Placement | None:
    return vars(parameter).get(ATTRIBUTE)
