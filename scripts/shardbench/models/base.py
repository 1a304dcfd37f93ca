"""The frame that every architecture fills."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from shardbench.experiment.shapes import Shape
from shardbench.models import loss


class Block(nn.Module):
    """A layer from hidden states to hidden states."""

    recompute = False

    def compute(self, hidden: Tensor) -> Tensor:
        raise NotImplementedError

    def compile_compute(self) -> None:
        self.compute = torch.compile(self.compute, dynamic=False)  # type: ignore[method-assign]

    def forward(self, hidden: Tensor) -> Tensor:
        # Recomputation and compilation apply to `compute`, inside the hooks with which an engine
        # gathers and frees the block's parameters.
        if self.recompute and self.training:
            output: Tensor = checkpoint(self.compute, hidden, use_reentrant=False)
            return output
        return self.compute(hidden)


class Head(nn.Module):
    """From hidden states and targets to the mean loss."""

    def __init__(self, norm: nn.Module, logits: nn.Linear) -> None:
        super().__init__()
        self.norm = norm
        self.logits = logits
        self.loss: loss.Loss = loss.plain

    def forward(self, hidden: Tensor, targets: Tensor) -> Tensor:
        return self.loss(self.logits(self.norm(hidden)), targets)


class Architecture(NamedTuple):
    embedding: Callable[[Shape], nn.Module]
    """Makes a module whose `tokens` is the token table."""
    block: Callable[[Shape], Block]
    head: Callable[[Shape], Head]


class Model(nn.Module):
    def __init__(self, embedding: nn.Module, blocks: Iterable[Block], head: Head) -> None:
        super().__init__()
        self.embedding = embedding
        self.blocks = nn.ModuleList(blocks)
        self.head = head

    def forward(self, inputs: Tensor, targets: Tensor) -> Tensor:
        hidden = self.embedding(inputs)
        for block in self.blocks:
            hidden = block(hidden)
        mean: Tensor = self.head(hidden, targets)
        return mean
