"""The layers of a split model.

The code around the blocks is never rewritten. To run it, we call the whole model with a stub in
place of each block. Such a pass also shows what else the model gives its blocks: masks, windows,
rotary positions. Those do not depend on weights, so zeros can stand in for the weights.
"""

import contextlib
import copy
from collections.abc import Callable, Iterator, Mapping, MutableMapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from shardbench.engines.mobius import replay
from shardbench.engines.mobius.chain import MicroBatch
from shardbench.system.errors import RunError


class SplitError(RunError):
    def __init__(self, module: str, cause: str) -> None:
        super().__init__("unsupported", f"Mobius cannot split the model at {module}: {cause}")


class Call(NamedTuple):
    """The arguments of a forward pass. A block's first is its hidden states."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    @property
    def values(self) -> list[Any]:
        return [*self.args, *self.kwargs.values()]

    def with_first(self, value: Tensor | None) -> "Call":
        if self.args:
            return Call((value, *self.args[1:]), self.kwargs)
        return Call((), self.kwargs | {next(iter(self.kwargs)): value})


Stub = Callable[[int, Call], Any]
"""Runs in place of the block with that number."""


class _AfterTheBlocksError(Exception):
    """Ends a pass of which the rest is not needed."""


@contextlib.contextmanager
def _stubbed(blocks: Sequence[nn.Module], stub: Stub) -> Iterator[None]:
    def forward(number: int, /, *args: Any, **kwargs: Any) -> Any:
        return stub(number, Call(args, kwargs))

    replaced = [vars(block).get("forward") for block in blocks]  # as by torch.compile
    for number, block in enumerate(blocks):
        block.forward = partial(forward, number)
    try:
        yield
    finally:
        for block, previous in zip(blocks, replaced, strict=True):
            del block.forward
            if previous:
                block.forward = previous


@dataclass
class Shell:
    """A model without its blocks."""

    model: nn.Module
    blocks: list[nn.Module]
    names: list[str]
    """Of the blocks."""
    extra_outputs: list[int | None]
    """How many values follow the hidden states in each block's tuple. None if it has no tuple."""
    blanks: dict[str, Tensor]
    """For each weight outside the blocks, zeros that take no memory."""

    @property
    def name(self) -> str:
        return type(self.model).__name__

    def run(self, call: Call, weights: Mapping[str, Tensor], stub: Stub) -> Any:
        """The model's forward pass. It must call each block once, in their order."""
        next_number = 0

        def in_order(number: int, block_call: Call) -> Any:
            nonlocal next_number
            if number != next_number:
                raise SplitError(self.names[number], "the blocks do not run once each, in order")
            next_number += 1
            return stub(number, block_call)

        with _stubbed(self.blocks, in_order):
            tensors = self.blanks | dict(weights)
            output = torch.func.functional_call(self.model, tensors, *call, tie_weights=False)
        if next_number < len(self.blocks):
            raise SplitError(self.names[next_number], "the forward pass skips it")
        return output

    def as_output(self, number: int, hidden: Tensor) -> Any:
        extra = self.extra_outputs[number]
        return hidden if extra is None else (hidden, *[None] * extra)

    def block_calls(self, call: Call, weights: Mapping[str, Tensor]) -> list[Call]:
        """What each block would be called with, if none changed the hidden states."""
        calls = []

        def record(number: int, block_call: Call) -> Any:
            calls.append(block_call)
            if len(calls) == len(self.blocks):
                raise _AfterTheBlocksError
            return self.as_output(number, block_call.values[0])

        with contextlib.suppress(_AfterTheBlocksError):
            self.run(call, weights, record)
        return calls


class _End(nn.Module):
    """Its only parameters are those that its part of the model's code uses."""

    def __init__(self, shell: Shell, weights: Mapping[str, nn.Parameter]) -> None:
        super().__init__()
        self._shell, self._names = shell, list(weights)
        self.weights = nn.ParameterList(weights.values())

    def named_weights(self) -> dict[str, Tensor]:
        return dict(zip(self._names, self.weights, strict=True))

    def extra_repr(self) -> str:
        return f"{self._shell.name}: {', '.join(self._names)}"


class Entry(_End):
    """The code before the blocks."""

    def forward(self, _inputs: Tensor, call: Call) -> Tensor:
        hidden: Tensor = self._shell.block_calls(call, self.named_weights())[0].values[0]
        return hidden


class Exit(_End):
    """The code after the blocks. Returns the model's loss, or its logits if it has none."""

    def forward(self, hidden: Tensor, call: Call) -> Tensor:
        shell = self._shell
        output = shell.run(call, self.named_weights(), lambda n, _: shell.as_output(n, hidden))
        return result_of(output)


def result_of(output: Any) -> Tensor:
    if isinstance(output, Mapping):  # transformers' outputs leave out what is None
        output = output["loss"] if "loss" in output else output["logits"]
    result: Tensor = output[0] if isinstance(output, tuple) else output
    return result


def _own(argument: Any) -> Any:
    """Some blocks leave keys and values in a dictionary, whether or not a later one reads them.
    With a copy they are freed, and the trial notices a block that misses them."""
    return copy.copy(argument) if isinstance(argument, MutableMapping | list) else argument


class Block(nn.Module):
    def __init__(self, block: nn.Module) -> None:
        super().__init__()
        self.block = block

    def forward(self, hidden: Tensor, call: Call) -> Tensor:
        args, kwargs = call.with_first(hidden)
        output = self.block(*map(_own, args), **{key: _own(v) for key, v in kwargs.items()})
        result: Tensor = output[0] if isinstance(output, tuple | list) else output
        return result


class SplitModel:
    """A `Chain` whose batches are calls of the model."""

    def __init__(self, shell: Shell, entry: Entry, end: Exit, device: torch.device) -> None:
        self.model, self._shell, self._device = shell.model, shell, device
        self.layers: list[nn.Module] = [entry, *map(Block, shell.blocks), end]

    @torch.no_grad()
    def prepare(self, batch: Call) -> MicroBatch:
        with replay.drawing_from(replay.random_state(self._device)):
            calls = self._shell.block_calls(batch, {})
        for_blocks = [(call.with_first(None),) for call in calls]
        nothing = torch.empty(0, device=self._device)
        return MicroBatch(nothing, [(batch,), *for_blocks, (batch,)], calls[0].values[0].shape)
