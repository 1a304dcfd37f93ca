"""An engine's state as pieces of unsharded, named tensors, however the engine lays it out.

So a checkpoint that is made of such pieces loads on any number of ranks and at any ZeRO stage.
"""

import math
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor

from shardbench.system.errors import CheckpointError
from shardbench.training.internals import private_torch

WEIGHT = "weight"
"""The kind of a master weight. The other kinds are the optimizer's names, such as `exp_avg`."""

OUTSIDE = "(optimizer)."
"""Begins the name of a parameter that is in the optimizer and not in the model."""
OF_RANK = " of rank "
"""Nothing keeps such a parameter the same on all ranks, so each further rank saves its own."""

# What torch.compile and torch's activation checkpointing put into a parameter's name.
_WRAPPERS = re.compile(r"\b(_orig_mod|_checkpoint_wrapped_module)\.")


class Span(NamedTuple):
    """`length` elements of the tensor `name` from `start` on, held at `offset` of a unit."""

    name: str
    shape: tuple[int, ...]
    start: int
    length: int
    offset: int


class Unit(NamedTuple):
    """A master tensor, with the optimizer that keeps state for it."""

    master: Tensor
    spans: list[Span]
    """A span of length 0 names a tensor of this unit that only other ranks hold."""
    optimizer: Any = None
    copy: tuple[int, int] = (0, 1)
    """The rank's index among those with the same values, and their count. Each saves a share."""
    is_exposed: bool = False
    """Whether the master may be written outside an update, as a model's own parameter may."""
    is_buffer: bool = False
    """A save without the frozen weights holds it all the same."""


class Piece(NamedTuple):
    """Consecutive elements of the flattened tensor `name`, from `start` on."""

    kind: str
    name: str
    start: int
    values: Tensor


def chunk(tensor: Tensor, dim: int, parts: int, index: int) -> Tensor:
    """As a DTensor is sharded: all parts are equal but the last ones, which may be empty."""
    length = tensor.shape[dim]
    size = math.ceil(length / parts)
    start = min(index * size, length)
    return tensor.narrow(dim, start, min(size, length - start))


def spans_of(name: str, shape: Sequence[int], start: int, shard: Tensor) -> list[Span]:
    """Of a shard that begins at `start`. With rows of several matrices, it has one for each."""
    if shard.shape[1:] == tuple(shape[1:]) or not shard.numel():
        return [Span(name, tuple(shape), start if shard.numel() else 0, shard.numel(), 0)]
    matrix, length = math.prod(shape[1:]), shard.shape[1:].numel()
    return [
        Span(name, tuple(shape), start + index * matrix, length, index * length)
        for index in range(len(shard))
    ]


class Cut(NamedTuple):
    """How tensor parallelism has cut a tensor."""

    dim: int
    parts: int
    widths: Sequence[int] = ()
    """Along `dim`, of the matrices that the tensor fuses. Each is cut by itself."""

    def take(self, uncut: Tensor, index: int) -> Tensor:
        matrices = uncut.split(list(self.widths), self.dim) if self.widths else [uncut]
        return torch.cat([chunk(own, self.dim, self.parts, index) for own in matrices], self.dim)

    def join(self, parts: Sequence[Tensor]) -> Tensor:
        if not self.widths:
            return torch.cat(list(parts), self.dim)
        own_widths = [width // self.parts for width in self.widths]
        by_rank = [part.split(own_widths, self.dim) for part in parts]
        pieces: list[Tensor] = []
        for of_one_matrix in zip(*by_rank, strict=True):
            pieces += of_one_matrix
        return torch.cat(pieces, self.dim)


def part_name(name: str, index: int, parts: int) -> str:
    """A cut's part has a name of its own, since it need not be a consecutive piece."""
    return f"{name} of rank {index}/{parts}"


class Source(Protocol):
    """What a writer needs of an engine."""

    device: torch.device
    transient: bool
    """Whether `units` swaps from a disk, so that training must wait while it runs."""

    def units(self) -> Iterator[Unit]:
        """A unit is valid until the next is asked for. One on a GPU stays valid."""

    def units_to_fill(self) -> Iterator[list[Unit]]:
        """The units to load into, as many at a time as are in memory together.

        What is written into them takes effect as the iteration goes on, so every rank must
        exhaust it.
        """

    def buffers(self) -> dict[str, Tensor]:
        """State that a forward pass may change."""

    def size(self) -> int:
        """About how many bytes this rank saves, once the optimizer has its state."""

    def header(self) -> dict[str, Any]:
        """Counters, the loss scale and the optimizer's settings: the same on every rank."""

    def restore(self, header: Mapping[str, Any]) -> None: ...


class Names:
    """The names under which a module's parameters are saved. A tied weight has its first."""

    def __init__(
        self, root: nn.Module, rename: Callable[[str], str] = str, outside: Iterable[Tensor] = ()
    ) -> None:
        # Not the root's own method, which a wrapper may have changed.
        self._names: dict[Tensor, str] = {p: rename(n) for n, p in nn.Module.named_parameters(root)}
        for index, tensor in enumerate(outside):
            self._names[tensor] = f"{OUTSIDE}{index}"
        # ZeRO-3 empties a parameter, and keeps its full shape in `ds_shape`.
        self._shapes = {p: tuple(getattr(p, "ds_shape", p.shape)) for p in self._names}

    def all(self) -> list[str]:
        return list(self._names.values())

    def group_of(self, groups: Iterable[Iterable[Tensor]]) -> dict[str, int]:
        """For each parameter's name, the index of its group."""
        found: dict[str, int] = {}
        for index, parameters in enumerate(groups):
            found |= {self._names[p]: index for p in parameters if p in self._names}
        return found

    def span(self, parameter: Tensor, start: int, length: int, offset: int = 0) -> Span:
        """Of `length` of the parameter's elements from `start` on, without a shard's padding."""
        if parameter not in self._names:
            raise CheckpointError("the optimizer has a parameter that is not part of the model")
        shape = self._shapes[parameter]
        length = min(length, math.prod(shape) - start)
        if length <= 0:
            start = length = offset = 0
        return Span(self._names[parameter], shape, start, length, offset)


def reshard(model: nn.Module) -> None:
    """After a forward pass without a backward one, FSDP2 shows gathered copies of the weights."""
    for module in model.modules():
        if isinstance(module, FSDPModule):
            module.reshard()


def is_plain(tensor: Tensor) -> bool:
    """Whether its bytes are its values, unlike those of a sparse or quantised tensor."""
    if isinstance(tensor, DTensor):
        tensor = tensor.to_local()
    is_wrapper = type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__
    return tensor.layout == torch.strided and not tensor.is_quantized and not is_wrapper


def unwrapped_name(name: str) -> str:
    return _WRAPPERS.sub("", name)


def tied_names(root: nn.Module) -> dict[str, str]:
    """Each further name of a tied weight, and the first one, under which it is saved."""
    first_names = {parameter: name for name, parameter in root.named_parameters()}
    tied = {}
    for name, parameter in root.named_parameters(remove_duplicate=False):
        if name != first_names[parameter]:
            tied[name] = first_names[parameter]
    return tied


def group_settings(optimizer: Any) -> list[dict[str, Any]]:
    """The optimizer's groups, without their parameters."""
    settings = []
    for group in optimizer.param_groups:
        settings.append({key: value for key, value in group.items() if key != "params"})
    return settings


def unsharded(name: str, tensor: Tensor) -> Unit:
    """The unit of a tensor that is neither sharded nor optimized, such as a buffer."""
    return Unit(tensor, [Span(name, tuple(tensor.shape), 0, tensor.numel(), 0)])


def buffer_units(source: Source) -> Iterator[Unit]:
    for name, buffer in source.buffers().items():
        yield unsharded(name, buffer)


def persistent_buffers(root: nn.Module) -> dict[str, Tensor]:
    buffers = {}
    for path, module in root.named_modules():
        for name, buffer in module.named_buffers(path, recurse=False):
            if private_torch.is_persistent(module, name.rpartition(".")[2]):
                buffers[name] = buffer
    return buffers


def _with_extra_state(root: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    for path, module in root.named_modules():
        if type(module).get_extra_state is not nn.Module.get_extra_state:
            yield unwrapped_name(f"{path}.").strip("."), module


def extra_states(root: nn.Module) -> dict[str, Any]:
    """What modules add to their state dict through `get_extra_state`."""
    return {path: module.get_extra_state() for path, module in _with_extra_state(root)}


def restore_extra_states(root: nn.Module, states: Mapping[str, Any]) -> None:
    for path, module in _with_extra_state(root):
        if path in states:
            module.set_extra_state(states[path])


def _optimizer_state(unit: Unit) -> Mapping[str, Any]:
    if not unit.optimizer:
        return {}
    state: Mapping[str, Any] = unit.optimizer.state.get(unit.master, {})
    return state


def tensors_of(unit: Unit) -> dict[str, Tensor]:
    """The master and the optimizer's tensors with a value for each weight, by kind.

    The optimizer's other values, such as its count of steps, are saved as scalars.
    """
    tensors = {WEIGHT: unit.master}
    for kind, value in _optimizer_state(unit).items():
        # `step` goes by its name, since a master of one element has the same size.
        if not isinstance(value, Tensor) or kind == "step":
            continue
        if value.numel() == unit.master.numel() and (value.dim() or not unit.master.dim()):
            tensors[kind] = value
        elif value.dim():
            raise CheckpointError(
                f"the optimizer's {kind} does not have one value for each weight, so it "
                "cannot be saved in pieces"
            )
    return tensors


def describe(unit: Unit) -> dict[str, Any]:
    """The catalogue's entries for the unit's tensors."""
    tensors = tensors_of(unit)
    dtypes = {kind: str(tensor.dtype).removeprefix("torch.") for kind, tensor in tensors.items()}
    scalars = {}
    for key, value in _optimizer_state(unit).items():
        if key in tensors:
            continue
        # A copy, since the next update may change it before the catalogue is written.
        scalars[key] = value.to("cpu", copy=True) if isinstance(value, Tensor) else value
    entry = {"dtypes": dtypes, "scalars": scalars}
    return {span.name: entry | {"shape": list(span.shape)} for span in unit.spans}


def pieces_to_save(unit: Unit) -> list[Piece]:
    """This rank's share of the unit. Ranks with the same values split each span evenly."""
    index, copies = unit.copy
    pieces = []
    for kind, tensor in tensors_of(unit).items():
        flat = tensor.detach().reshape(-1)
        for span in unit.spans:
            low = span.length * index // copies
            high = span.length * (index + 1) // copies
            if high > low:
                values = flat[span.offset + low : span.offset + high]
                pieces.append(Piece(kind, span.name, span.start + low, values))
    return pieces
