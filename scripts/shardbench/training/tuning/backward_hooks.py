"""Two ways to learn that the backward pass has come to a module, before it reads the weights."""

import dataclasses
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager
from typing import Any

from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks

from shardbench.training.internals import private_torch


def tensors_in(value: object, seen: set[int] | None = None) -> Iterator[Tensor]:
    """At any depth of containers, dataclasses and other objects."""
    if isinstance(value, Tensor):
        yield value
        return
    seen = set() if seen is None else seen
    if id(value) in seen or isinstance(value, nn.Module | type):
        return
    seen.add(id(value))
    if isinstance(value, Mapping):
        members = list(value.values())
    elif isinstance(value, list | tuple):
        members = list(value)
    elif dataclasses.is_dataclass(value):
        members = [getattr(value, field.name, None) for field in dataclasses.fields(value)]
    else:
        members = list(getattr(value, "__dict__", {}).values())
    for member in members:
        yield from tensors_in(member, seen)


def before_gradient_of(output: object, first_node: int, hook: Callable[[Any], None]) -> None:
    """Hooks the autograd nodes behind a module's output that are numbered `first_node` or later.

    An earlier node belongs to an input that the module has only handed on.
    """
    for tensor in (output,) if isinstance(output, Tensor) else tensors_in(output):
        # A write to a view takes the view's own node out of the graph.
        viewed = private_torch.viewed_tensor(tensor)
        node = (tensor if viewed is None else viewed).grad_fn
        while node is not None and private_torch.node_number(node) >= first_node:
            node.register_prehook(hook)
            # Behind a copy of the output lies the one node of a compiled block, which the
            # backward pass may also reach through a value that the block has put aside.
            node = node.next_functions[0][0] if type(node).__name__ == "CloneBackward0" else None


def before_nodes(output: object, hooks: Mapping[int, Callable[[Any], None]]) -> None:
    """Hooks the autograd nodes behind an output that have these numbers."""
    first = min(hooks)
    waiting: list[Any] = [tensor.grad_fn for tensor in tensors_in(output)]
    seen = set()
    while waiting:
        node = waiting.pop()
        if node is None or node in seen or (number := private_torch.node_number(node)) < first:
            continue
        seen.add(node)
        if number in hooks:
            node.register_prehook(hooks[number])
        waiting += [earlier for earlier, _ in node.next_functions]


def in_force() -> private_torch.SavedTensorsHooks:
    """The hooks for saved tensors that a new pair would hide, and so must call."""
    return private_torch.saved_tensors_hooks_in_force() or (_pack, _unpack)


def around_saved_tensors(function: Callable[[], None]) -> AbstractContextManager[None]:
    """Calls the function whenever the backward pass reads a tensor that was saved inside.

    Unlike a hook on the output, this also notices a loss on a value from within the module.
    """
    pack, unpack = in_force()

    def unpack_in_place(packed: Any) -> Tensor:
        function()
        tensor = unpack(packed)
        function()  # unpacking may have recomputed other blocks
        return tensor

    return saved_tensors_hooks(pack, unpack_in_place)


def seeing_saved_tensors(function: Callable[[Tensor], None]) -> AbstractContextManager[None]:
    """Calls the function with each tensor that autograd saves inside."""
    pack, unpack = in_force()

    def look_and_pack(tensor: Tensor) -> Any:
        function(tensor)
        return pack(tensor)

    return saved_tensors_hooks(look_and_pack, unpack)


def _pack(tensor: Tensor) -> tuple[Tensor, int]:
    return tensor.detach(), private_torch.writes_to(tensor)


def _unpack(packed: tuple[Tensor, int]) -> Tensor:
    """Under hooks, autograd leaves this check to them."""
    tensor, writes = packed
    if private_torch.writes_to(tensor) != writes:
        raise RuntimeError(
            "one of the variables needed for gradient computation has been modified by an "
            f"inplace operation: a {tensor.dtype} tensor of shape {tuple(tensor.shape)}"
        )
    return tensor
