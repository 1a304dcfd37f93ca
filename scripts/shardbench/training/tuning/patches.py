"""What the tuning has put into a model, so that it can leave with its engine."""

from collections.abc import Callable, Iterable
from contextlib import ExitStack
from functools import partial, update_wrapper, wraps
from types import MethodType
from typing import Any

from torch import nn
from torch.utils.hooks import RemovableHandle

from shardbench.training.internals import private_torch

_ATTRIBUTE = "_shardbench_patches"
_ENGINES_HOOKS = (
    *("shardbench.training.tuning.", "deepspeed.", "torch.distributed.fsdp."),
    *("transformers.utils.output_capturing", "shardbench.training.contract.balancing"),
)


class _Wrapped:
    def __init__(self, call: Callable[..., Any], original: Callable[..., Any]) -> None:
        self.__call, self.__original = call, original

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.__call(*args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        return partial, (self.__original,)


class Patches:
    def __init__(self) -> None:
        self._undo = ExitStack()
        self.are_removed = False

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy of the model runs untuned, and cannot take the original's patches away."""
        return tuple, ()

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
        forward: Any = module.forward

        def call(*args: Any, **kwargs: Any) -> Any:
            if self.are_removed:  # somebody's own wrapper still leads here
                return forward(*args, **kwargs)
            return wrapper(forward, *args, **kwargs)

        if not isinstance(forward, MethodType) or forward.__self__ is not module:
            self.set(
                module, "forward", update_wrapper(_Wrapped(call, forward), forward, updated=())
            )
            return

        # As a method it is pickled by its name, and Accelerate can wrap and unwrap it.
        @wraps(forward.__func__)
        def method(own: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            if own is not module:  # a copy of the model
                return forward.__func__(own, *args, **kwargs)
            return call(*args, **kwargs)

        self.set(module, "forward", MethodType(method, module))

    def remove(self) -> None:
        self.are_removed = True
        self._undo.close()


def of(model: nn.Module) -> Patches:
    if not vars(model).get(_ATTRIBUTE) or vars(model)[_ATTRIBUTE].are_removed:
        patches = Patches()
        patches.set(model, _ATTRIBUTE, patches)
    found: Patches = vars(model)[_ATTRIBUTE]
    return found


def has_foreign_hooks(tables: Iterable[Any]) -> bool:
    """Whether modules' tables of hooks hold one that may read or change what passes through."""
    for table in filter(None, tables):
        for hook in table.values():
            if not private_torch.module_of_hook(hook).startswith(_ENGINES_HOOKS):
                return True
    return False


def remove_from(model: nn.Module) -> None:
    """Also from a model that it wraps."""
    for module in model.modules():
        if vars(module).get(_ATTRIBUTE):
            of(module).remove()
