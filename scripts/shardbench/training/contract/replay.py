"""Repeats a pass as it was, or makes one that leaves no trace."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from shardbench.training.contract.chain import Buffer
from shardbench.training.internals import private_torch

RandomState = list[tuple[torch.Generator, Tensor]]
BufferState = list[tuple[Buffer, Tensor, Tensor]]
"""Each buffer's tensor, and a copy of its values."""


def random_state(device: torch.device) -> RandomState:
    generators = [torch.default_generator]
    if device.type == "cuda":
        generators.append(torch.cuda.default_generators[device.index])
    return [(generator, generator.get_state()) for generator in generators]


@contextmanager
def drawing_from(state: RandomState) -> Iterator[None]:
    """Inside it, dropout draws the masks that followed `state`. Later draws are not affected."""
    present = [(generator, generator.get_state()) for generator, _ in state]
    restore_random(state)
    try:
        yield
    finally:
        restore_random(present)


def restore_random(state: RandomState) -> None:
    for generator, value in state:
        generator.set_state(value)


def buffer_state(buffers: Iterable[Buffer]) -> BufferState:
    """Copies all, since a norm's kernel updates its statistics without any sign of it."""
    return [(buffer, buffer.tensor, buffer.tensor.detach().clone()) for buffer in buffers]


def restore_buffers(state: BufferState) -> None:
    for buffer, tensor, values in state:
        # Through `data`, or autograd would refuse the graphs that have saved the buffer.
        tensor.data.copy_(values)
        # One that is replaced and never saved is a cache, such as that of rotary positions, and
        # must stay in step with the length that its module has noted.
        if private_torch.is_persistent(*buffer):
            setattr(*buffer, tensor)


@contextmanager
def keeping(buffers: Iterable[Buffer]) -> Iterator[None]:
    """Afterwards the buffers are as they were."""
    state = buffer_state(buffers)
    try:
        yield
    finally:
        restore_buffers(state)


@contextmanager
def in_mode(model: nn.Module, training: bool) -> Iterator[None]:
    """Afterwards each module has its own mode again, such as a norm that is kept in `eval`."""
    modes = {module: module.training for module in model.modules()}
    model.train(training)
    try:
        yield
    finally:
        for module, mode in modes.items():
            module.training = mode


@contextmanager
def keeping_attributes(model: nn.Module) -> Iterator[None]:
    """Some layers note a recurrent state or a length from pass to pass."""
    earlier = [(vars(module), dict(vars(module))) for module in model.modules()]
    try:
        yield
    finally:
        for attributes, values in earlier:
            attributes.clear()
            attributes.update(values)


def rounds_matmuls(device: torch.device) -> bool:
    """As with TF32, for which torch has several switches."""
    values = torch.linspace(1, 2, 64 * 64, device=device).view(64, 64)
    return not torch.allclose(values @ torch.eye(64, device=device), values, rtol=1e-6, atol=0)
