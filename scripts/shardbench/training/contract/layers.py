"""The layers of a split model.

The code around the blocks is never rewritten. To run it, we call the whole model with a stub in
place of each block. Such a pass also shows what else the model gives its blocks: masks, windows,
rotary positions. Those do not depend on weights, so zeros can stand in for the weights.

A weight that no example has reached is in no layer. Its stand-in notices if a later pass uses it.
"""

import contextlib
import copy
from collections.abc import Callable, Iterator, Mapping, MutableMapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from shardbench.system.errors import RunError
from shardbench.training.contract import replay, watched
from shardbench.training.contract.chain import Buffer, MicroBatch, buffers_of
from shardbench.training.internals.private_torch import tree_map_only, without_hooks
from shardbench.training.tuning import causal_lm

_TEXT_KEYS = {"input_ids", "attention_mask", "position_ids", "labels", "shift_labels"}
_TEXT_KEYS |= {"num_items_in_batch"}
NOT_CHAINED = "its input is not the output of the block before it"
HAS_CACHE = "it is given a key-value cache. Leave use_cache off"


class SplitError(RunError):
    def __init__(self, module: str, cause: str) -> None:
        super().__init__("unsupported", f"cannot split the model at {module}: {cause}")


class Call(NamedTuple):
    """The arguments of a forward pass. A block's first is its hidden states."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    @property
    def values(self) -> list[Any]:
        return [*self.args, *self.kwargs.values()]

    @property
    def kind(self) -> frozenset[str]:
        """The arguments that may call on further parts of a model, such as its vision tower."""
        given = set()
        for name, value in self.kwargs.items():
            if value is not None and not (isinstance(value, Tensor) and not value.numel()):
                given.add(name)
        return frozenset(given - _TEXT_KEYS)

    def with_first(self, value: Tensor | None) -> "Call":
        if self.args:
            return Call((value, *self.args[1:]), self.kwargs)
        return Call((), self.kwargs | {next(iter(self.kwargs)): value})


Stub = Callable[[int, Call], Any]
"""Runs in place of the block with that number."""


class _AfterTheBlocksError(Exception):
    """Ends a pass of which the rest is not needed."""


class _OnDemand(Tensor):
    """A blank that gives way to the result of `fetch` when an operation needs its values."""

    fetch: Callable[[], Tensor]

    @classmethod
    def __torch_function__(
        cls, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        # A meter of memory may ask for the storage, and should get the blank's.
        if watched.name_of(function) in watched.DESCRIPTION | {"untyped_storage"}:
            return super().__torch_function__(function, types, args, kwargs)
        args, kwargs = tree_map_only(cls, lambda blank: blank.fetch(), (args, kwargs or {}))
        return function(*args, **kwargs)


def on_demand(blank: Tensor, fetch: Callable[[], Tensor]) -> Tensor:
    stand_in = blank.as_subclass(_OnDemand)
    stand_in.fetch = fetch
    return stand_in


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
    buffers: list[Buffer]
    """Those outside the blocks."""
    unreached: dict[str, nn.Parameter] = field(default_factory=dict)
    """The weights outside the blocks that no example has used."""
    kinds: list[frozenset[str]] = field(default_factory=list)
    """Of the examples."""
    skips_hooks: bool = False
    """For an engine whose hooks gather the blocks' weights, which a stub does not need."""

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

        with (
            _stubbed(self.blocks, in_order),
            without_hooks(self.blocks if self.skips_hooks else ()),
        ):
            tensors = dict(self.blanks)
            for name in self.unreached:
                tensors[name] = on_demand(tensors[name], partial(self._fetch, name, call))
            tensors |= weights
            output = torch.func.functional_call(self.model, tensors, *call, tie_weights=False)
        if next_number < len(self.blocks):
            raise SplitError(self.names[next_number], "the forward pass skips it")
        return output

    def _fetch(self, name: str, call: Call) -> Tensor:
        """A frozen weight can serve from where it is, as a head's original does while its adapter
        is disabled. But no trial has shown that the split holds for other arguments."""
        parameter, blank = self.unreached[name], self.blanks[name]
        new = min((call.kind - kind for kind in self.kinds), key=len)
        if new or parameter.requires_grad:
            cause = f"no example has used weights such as {name}"
            if new:
                lacked = " or ".join(sorted(new))
                cause = f"the first example has no {lacked}, nor has any other, and so {cause}"
            advice = "Make a new engine, whose example has a micro-batch like this one"
            raise RunError("unsupported", f"{cause}. {advice}")
        return parameter.detach().to(blank.device, blank.dtype)

    def without_blocks(self, call: Call, weights: Mapping[str, Tensor]) -> Tensor:
        """The model's result if no block changed the hidden states. It leaves no trace."""
        device = next(iter(self.blanks.values()), torch.empty(0)).device
        with torch.no_grad(), replay.drawing_from(replay.random_state(device)):
            with replay.keeping(self.buffers):
                output = self.run(call, weights, lambda n, own: self.as_output(n, own.values[0]))
            return result_of(output)

    def as_output(self, number: int, hidden: Tensor) -> Any:
        extra = self.extra_outputs[number]
        return hidden if extra is None else (hidden, *[None] * extra)

    def block_calls(self, call: Call, weights: Mapping[str, Tensor]) -> list[Call]:
        """What each block would be called with, if none changed the hidden states."""
        calls: list[Call] = []

        def record(number: int, block_call: Call) -> Any:
            # The trial has seen neither this micro-batch nor a hook that came later.
            if calls and block_call.values[0] is not calls[0].values[0]:
                raise SplitError(self.names[number], NOT_CHAINED)
            if causal_lm.holds_cache(block_call.values):
                raise SplitError(self.names[number], HAS_CACHE)
            calls.append(block_call)
            if len(calls) == len(self.blocks):
                raise _AfterTheBlocksError
            return self.as_output(number, block_call.values[0])

        with contextlib.suppress(_AfterTheBlocksError):
            self.run(call, weights, record)
        return calls


class _End(nn.Module):
    """Its only parameters are those that its part of the model's code uses."""

    def __init__(
        self, shell: Shell, weights: Mapping[str, nn.Parameter], updated: Sequence[Buffer]
    ) -> None:
        """`updated` are the buffers that its part changes."""
        super().__init__()
        self._shell, self._names, self.updated = shell, list(weights), list(updated)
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
        buffers, random = replay.buffer_state(shell.buffers), replay.random_state(hidden.device)

        def stub(number: int, _call: Call) -> Any:
            if number == 0:  # the code before the blocks has just run again, on blanks
                replay.restore_buffers(buffers)
                replay.restore_random(random)
            return shell.as_output(number, hidden)

        return result_of(shell.run(call, self.named_weights(), stub))


def result_of(output: Any) -> Tensor:
    if isinstance(output, Mapping):  # transformers' outputs leave out what is None
        output = output["loss"] if "loss" in output else output["logits"]
    result: Tensor = output[0] if isinstance(output, tuple) else output
    return result


def _own(argument: Any) -> Any:
    """Some blocks leave keys and values in a dictionary, whether or not a later one reads them.
    With a copy they are freed, and the trial notices a block that misses them."""
    return copy.copy(argument) if isinstance(argument, MutableMapping | list) else argument


class BlockLayer(nn.Module):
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
        self.model, self.shell, self._device = shell.model, shell, device
        self.layers: list[nn.Module] = [entry, *map(BlockLayer, shell.blocks), end]

    def buffers(self, layer: int) -> list[Buffer]:
        own = self.layers[layer]
        return own.updated if isinstance(own, _End) else buffers_of(own)

    @torch.no_grad()
    def prepare(self, batch: Call) -> MicroBatch:
        random_state = replay.random_state(self._device)
        with replay.drawing_from(random_state), replay.keeping(self.shell.buffers):
            calls = self.shell.block_calls(batch, {})
        for_blocks = [(call.with_first(None),) for call in calls]
        nothing = torch.empty(0, device=self._device)
        return MicroBatch(nothing, [(batch,), *for_blocks, (batch,)], calls[0].values[0].shape)
