"""What the tuning has put into a model, so that it can leave with its engine."""

import inspect
import sys
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from functools import partial, update_wrapper, wraps
from types import FunctionType, MethodType
from typing import Any

from torch import nn
from torch.utils.hooks import RemovableHandle

from shardbench.training.internals import private_torch

_ATTRIBUTE = "_shardbench_patches"
_WRAPPED_BY = "_shardbench_wrapped_by"
# Their modules put nothing aside for a program, and keep no statistics of what they see.
_LIBRARIES = (
    *("shardbench", "torch", "transformers", "accelerate", "peft", "trl", "deepspeed"),
    *("bitsandbytes", "torchao", "kernels", "liger_kernel"),
)
_ENGINES_HOOKS = (
    *("shardbench.training.tuning.", "deepspeed.", "torch.distributed.fsdp."),
    *("transformers.utils.output_capturing", "shardbench.training.contract.balancing"),
    "shardbench.training.parallel.",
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
        self.set(module, _WRAPPED_BY, self)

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


def is_of_a_library(python_module: str) -> bool:
    return python_module.partition(".")[0] in _LIBRARIES


def is_library_code(function: Any) -> bool:
    """With every function that it wraps."""
    while function is not None:
        function = getattr(function, "__func__", function)
        if isinstance(function, partial):  # as of torch's `checkpoint`
            inner = [
                own
                for own in (function.func, *function.args)
                if isinstance(own, MethodType | FunctionType)
            ]
            return all(map(is_library_code, inner))
        # `wraps` copies `__module__`, but not the globals.
        home = getattr(function, "__globals__", {}).get("__name__", type(function).__module__)
        if not is_of_a_library(home):
            return False
        function = getattr(function, "__wrapped__", None)
    return True


def is_own_code(module: nn.Module) -> bool:
    """Whether the program has written its class, its `forward`, or a function that this calls."""
    if not (is_of_a_library(type(module).__module__) and is_library_code(module.forward)):
        return True
    forward = inspect.unwrap(inspect.getattr_static(type(module), "forward"))
    names = forward.__code__.co_names if isinstance(forward, FunctionType) else ()
    for called in (forward.__globals__.get(name) for name in names):
        if isinstance(called, FunctionType) and not is_library_code(called):
            # A family may call Python's own functions, or those of any package of kernels.
            is_pythons = called.__globals__["__name__"].partition(".")[0] in sys.stdlib_module_names
            if not is_pythons and "-packages" not in called.__code__.co_filename:
                return True
    return False


def runs_library_code(module: nn.Module) -> bool:
    """Whether its `forward`, with every wrapper and hook around it, is none of the program's."""
    hooks = private_torch.hook_tables(module)
    return is_library_code(module.forward) and not has_foreign_hooks(hooks)


def remove_from(model: nn.Module) -> None:
    """Also those of a model that it wraps, or that was around it, as before `merge_and_unload`."""
    for module in model.modules():
        for name in (_ATTRIBUTE, _WRAPPED_BY):
            if found := vars(module).get(name):
                found.remove()
