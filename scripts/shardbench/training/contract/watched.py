"""Tells an operation that reads or writes a tensor's values from one that only describes it."""

from collections.abc import Callable
from typing import Any

PLACEMENT = frozenset({"dtype", "device", "is_cuda", "is_cpu", "element_size", "itemsize"})
DESCRIPTION = PLACEMENT | {
    *("shape", "size", "ndim", "dim", "numel", "__len__", "layout", "is_meta", "is_floating_point"),
    *("requires_grad", "requires_grad_", "is_leaf", "grad", "grad_fn", "register_hook"),
}


def name_of(function: Callable[..., Any]) -> str:
    """Of a function that `__torch_function__` gets, or of the attribute that it reads or sets."""
    name: str = getattr(function, "__name__", "")
    if name in ("__get__", "__set__"):
        return getattr(getattr(function, "__self__", None), "__name__", name)
    return name
