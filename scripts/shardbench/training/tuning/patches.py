"""What the tuning has put into a model, so that it can leave with its engine."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial, update_wrapper
from typing import Any

from torch import nn
from torch.utils.hooks import RemovableHandle

_ATTRIBUTE = "_shardbench_patches"


class Patches:
    def __init__(self) -> None:
        self._undo = ExitStack()
        self.are_removed = False

    def __deepcopy__(self, _memo: object) -> "Patches":
        """A copy of the model runs untuned, and cannot take the original's patches away."""
        copy = Patches()
        copy.remove()
        return copy

    def add_hook(self, handle: RemovableHandle) -> None:
        self._undo.callback(handle.remove)

    def on_removal(self, function: Callable[[], object]) -> None:
        self._undo.callback(function)

    def set(self, owner: object, name: str, value: object) -> None:
        """Sets an attribute of the instance. One that somebody replaces later stays theirs."""
        attributes = vars(owner)
        previous = {name: attributes[name]} if name in attributes else {}
        attributes[name] = value

        def restore() -> None:
            if attributes.get(name) is value:
                del attributes[name]
                attributes.update(previous)

        self._undo.callback(restore)

    def wrap_forward(self, module: nn.Module, wrapper: Callable[..., Any]) -> None:
        """Calls of the module's `forward` go to `wrapper`, with the original first."""
        wrapped = partial(self._call, wrapper, module.forward)
        self.set(module, "forward", update_wrapper(wrapped, module.forward))

    def _call(
        self, wrapper: Callable[..., Any], forward: Callable[..., Any], /, *args: Any, **kwargs: Any
    ) -> Any:
        if self.are_removed:  # somebody's own wrapper still leads here
            return forward(*args, **kwargs)
        return wrapper(forward, *args, **kwargs)

    def remove(self) -> None:
        self.are_removed = True
        self._undo.close()


def of(model: nn.Module) -> Patches:
    if _ATTRIBUTE not in vars(model) or vars(model)[_ATTRIBUTE].are_removed:
        patches = Patches()
        patches.set(model, _ATTRIBUTE, patches)
    found: Patches = vars(model)[_ATTRIBUTE]
    return found


def remove_from(model: nn.Module) -> None:
    """Also from a model that it wraps."""
    for module in model.modules():
        if _ATTRIBUTE in vars(module):
            of(module).remove()
