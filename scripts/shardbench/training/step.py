"""A training step: what it is given, its phases, and its result."""

from collections.abc import Callable
from typing import Literal, NamedTuple

from torch import Tensor

Phase = Literal["data", "forward", "backward", "optimizer"]
Mark = Callable[[Phase], None]
"""Called as a phase ends. The time since the previous mark is that phase's."""


Arguments = dict[str, Tensor]
"""A micro-batch, as the arguments of the model's forward pass."""


class Step(NamedTuple):
    """The step's loss is the sum of all ranks' summed losses, over `labelled_tokens`."""

    micro_batches: list[Arguments]
    """This rank's."""
    labelled_tokens: int
    """In the micro-batches of all ranks."""


class Update(NamedTuple):
    loss: Tensor
    """Still on the device. Its mean over ranks is the global batch's loss."""
    lr: float
    """Read back from the optimizer."""
    skipped: bool
    """The gradients overflowed, so the weights stayed as they were."""
    loss_scale: float
    """The one that this step's gradients were computed with."""
