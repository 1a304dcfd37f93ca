"""A model as Mobius sees it: a chain of layers, each of which takes the previous one's output."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor, nn


class MicroBatch(NamedTuple):
    inputs: Tensor
    """What the first layer gets in place of an output."""
    arguments: list[tuple[Any, ...]]
    """The further arguments of each layer. None of them needs a gradient."""
    hidden_shape: torch.Size | None = None
    """Of all that passes between the layers, if that is known without running them."""

    @property
    def size(self) -> int:
        return (self.hidden_shape or self.inputs.shape).numel()


class Buffer(NamedTuple):
    """A buffer by its place, since a forward pass may put another tensor there."""

    module: nn.Module
    name: str

    @property
    def tensor(self) -> Tensor:
        tensor: Tensor = getattr(self.module, self.name)
        return tensor


def buffers_of(root: nn.Module) -> list[Buffer]:
    found = []
    for module in root.modules():
        found += [Buffer(module, name) for name, _ in module.named_buffers(recurse=False)]
    return found


class Chain(Protocol):
    model: nn.Module
    """It has all the weights, and gives them their names."""
    layers: list[nn.Module]
    """In training the last returns the loss."""

    def buffers(self, layer: int) -> list[Buffer]:
        """Those that the layer's forward pass may update."""

    def prepare(self, batch: Any) -> MicroBatch:
        """Needs no weights, so every rank can call it. The batch is on the device."""


class Layers:
    """A list of layers. A batch is (inputs, targets), and the last layer gets the targets."""

    def __init__(self, model: nn.Module, layers: Sequence[nn.Module]) -> None:
        self.model, self.layers = model, list(layers)

    def buffers(self, layer: int) -> list[Buffer]:
        return buffers_of(self.layers[layer])

    def prepare(self, batch: tuple[Tensor, Tensor]) -> MicroBatch:
        inputs, targets = batch
        arguments: list[tuple[Any, ...]] = [() for _ in self.layers]
        arguments[-1] = (targets,)
        return MicroBatch(inputs, arguments)


def owned_parameters(model: nn.Module) -> dict[str, nn.Parameter]:
    """By name. A weight that two modules share appears twice, and a module with two names once.

    These are the names for `functional_call` with `tie_weights=False`. If it got two names of one
    module's weight, it would leave the stand-in in the model.
    """
    found: dict[str, nn.Parameter] = {}
    for path, module in model.named_modules():
        found.update(module.named_parameters(path, recurse=False, remove_duplicate=False))
    return found


def owned_buffers(model: nn.Module) -> dict[str, Tensor]:
    found: dict[str, Tensor] = {}
    for path, module in model.named_modules():
        found.update(module.named_buffers(path, recurse=False, remove_duplicate=False))
    return found


def move_buffers(root: nn.Module, device: torch.device) -> None:
    """Buffers stay on the device. `root.to` would move the parameters too."""
    for buffer in buffers_of(root):
        setattr(*buffer, buffer.tensor.to(device))
