"""What a rank's parameter is of the whole model, under a layout."""

from typing import NamedTuple

from torch import Tensor

from shardbench.training.checkpointing.state import Cut, Span, part_name

ATTRIBUTE = "placement_in_layout"


class Placement(NamedTuple):
    name: str
    """In the whole model."""
    cut: Cut | None
    part: int
    """Which of the cut's parts this rank has."""
    shape: tuple[int, ...]
    """Of that part, or else of the whole parameter."""
    start: int
    """The index of the shard's first element in it."""
    copy: tuple[int, int]
    """This rank's index among those that hold the same values, and their count."""
    summed_over: tuple[str, ...]
    """The inner axes whose ranks each compute a part of its gradient."""
    is_at_both_ends: bool
    """A tied weight, of which a pipeline's first and last stage each hold a copy."""

    def own_part(self, whole: Tensor) -> Tensor:
        return self.cut.take(whole, self.part) if self.cut else whole

    def span(self, length: int) -> Span:
        """In a checkpoint, of a shard with that many elements."""
        name = part_name(self.name, self.part, self.cut.parts) if self.cut else self.name
        return Span(name, self.shape, self.start if length else 0, length, 0)


def of(parameter: Tensor) -> Placement | None:
    return vars(parameter).get(ATTRIBUTE)
