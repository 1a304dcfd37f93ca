"""What the bodies of our operators share. The compiler does not look into them, so they may loop
over records, and call code that it cannot trace."""

from collections.abc import Callable, Sequence
from functools import cache, lru_cache
from typing import Any

import torch
from torch import Tensor

from shardbench.training.internals import private_compiler, private_torch
from shardbench.training.record_groups import RecordGroups, by_length
from shardbench.training.tuning import passes
from shardbench.training.tuning.compiling import OPTIONS


def dtype_of_matmuls(tensor: Tensor) -> torch.dtype:
    device = tensor.device.type
    return torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else tensor.dtype


def has_fast_kernels(device: torch.device, dtype: torch.dtype) -> bool:
    return device.type == "cuda" and dtype.itemsize == 2


def report(part: str, reason: str | None) -> None:
    """To the `not_tuned` of the model whose pass this is."""
    if reason and passes.current.fallbacks and not passes.current.is_trial:
        passes.current.fallbacks.add(part, reason)


def output(function: Callable[..., Tensor], inputs: Sequence[Tensor]) -> Tensor:
    # Compiled code is guarded by the dispatcher's state, which must be as it was in the check.
    with (
        private_torch.with_autograd(),
        torch.no_grad(),
        torch.autocast(inputs[0].device.type, enabled=False),
    ):
        return function(*(own.detach() for own in inputs)).contiguous()


def gradients(
    function: Callable[..., Tensor], inputs: Sequence[Tensor], gradient: Tensor
) -> list[Tensor]:
    """It runs the function again, since an operator cannot keep a graph of autograd's."""
    with (
        private_torch.with_autograd(),
        torch.enable_grad(),
        torch.autocast(gradient.device.type, enabled=False),
    ):
        leaves = [own.detach().requires_grad_() for own in inputs]
        found = torch.autograd.grad(function(*leaves), leaves, gradient)
    return [own.contiguous() for own in found]


def differentiable_gradients(
    function: Callable[..., Tensor], inputs: Sequence[Tensor], gradient: Tensor
) -> list[Tensor]:
    """For a backward pass with `create_graph=True`."""
    # A view keeps an input's history, and tells it from another input that it was made of.
    own = [
        each.view_as(each) if each.requires_grad else each.detach().requires_grad_()
        for each in inputs
    ]
    return list(torch.autograd.grad(function(*own), own, gradient, create_graph=True))


@cache
def compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    """Only the sizes that its caller marks may vary."""
    private_compiler.configure_compiler()
    options = OPTIONS | private_compiler.WITHOUT_SIZE_GUARDS
    return torch.compile(function, fullgraph=True, dynamic=False, options=options)


def by_record(
    function: Callable[..., Tensor], tensors: Sequence[Tensor], bounds: Tensor | None
) -> Tensor:
    """Gives a causal function one record to a row. All are (row, token, ...)."""
    if bounds is None:
        return function(*tensors)
    groups, back = _groups(tuple(bounds.tolist()), tensors[0].device)
    outputs = [function(*(own[0, indices] for own in tensors)) for indices in groups]
    return torch.cat([own.flatten(0, 1) for own in outputs])[back][None]


@lru_cache(maxsize=1)  # every layer asks
def _groups(bounds: tuple[int, ...], device: torch.device) -> RecordGroups:
    with torch.inference_mode(False):  # a pass with gradients may get them too
        return by_length(bounds, device)


def record_starts(like: Tensor, bounds: Tensor | None) -> Tensor:
    """For each token of the flattened (row, token, ...), the index of its record's first."""
    rows, length = like.shape[:2]
    tokens = torch.arange(rows * length, device=like.device, dtype=torch.int32)
    if bounds is None:
        return tokens - tokens % length
    return bounds[torch.searchsorted(bounds, tokens, right=True) - 1]


def example_bounds(length: int, device: torch.device) -> Tensor:
    """Records that end off any tile's edge, one of them of a single token."""
    ends = [0, 37, 38, length * 3 // 4 + 5, length]
    return torch.tensor(ends, dtype=torch.int32, device=device)
