"""Keeps the output of a block's attention from its first run, so that its second skips the kernel.

At long context that kernel is most of a forward pass, and its output is no larger than the block's
input. It is caught at the dispatcher, where compiled code calls it too, so nothing is compiled
again. A kernel that the compiler writes itself, as for flex attention, just runs twice.
"""

import re
from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from shardbench.training import saved_activations
from shardbench.training.contract import replay
from shardbench.training.internals import private_torch
from shardbench.training.internals.private_torch import (
    TorchDispatchMode,
    tree_leaves,
    tree_map_only,
)
from shardbench.training.tuning.offload import Offloaded, is_dense

_ATTENTION = re.compile(r"(?!.*backward).*(attention|attn)")


@cache
def _is_attention(operator: Any) -> bool:
    return private_torch.only_returns(operator) and bool(_ATTENTION.match(operator.name()))


def _tensors(tree: object) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]


class _Kept(NamedTuple):
    call: object
    output: Any
    random_state: replay.RandomState
    """After the kernel, so that later dropout draws the same again."""


class KeptAttention(TorchDispatchMode):
    """Enter it for each run of one block. It keeps nothing of a block that attends more than once,
    since it could not tell which call of the second run is which."""

    supports_higher_order_operators = True

    def __init__(self, offload: Callable[[Tensor], Offloaded] | None = None) -> None:
        super().__init__()
        self._offload, self._runs, self._calls = offload, 0, 0
        self._kept: _Kept | None = None
        self.nbytes = 0

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        """Otherwise the compiler would leave the block uncompiled."""
        return True

    def __enter__(self) -> Any:
        self._runs += 1
        return super().__enter__()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not _is_attention(func):
            return func(*args, **(kwargs or {}))
        inputs = _tensors((args, kwargs))
        call = func, [(own.shape, own.stride(), own.dtype) for own in inputs]
        kept, self._kept = self._kept, None  # whoever gets the output may write to it
        self._calls += 1
        if self._runs > 1 and kept and kept.call == call:
            replay.restore_random(kept.random_state)
            return tree_map_only(Offloaded, Offloaded.fetch, kept.output)
        output = func(*args, **(kwargs or {}))
        if self._runs == 1:
            self.nbytes = 0
            if self._calls == 1 and all(map(is_dense, _tensors(output))):
                state = replay.random_state(inputs[0].device)
                self._kept = _Kept(call, tree_map_only(Tensor, self._copy, output), state)
                self.nbytes = sum(own.nbytes for own in _tensors(output))
        return output

    def _copy(self, tensor: Tensor) -> Tensor | Offloaded:
        """Compiled code reuses the memory of what it no longer needs."""
        copy = torch.empty_strided(
            tensor.shape, tensor.stride(), dtype=tensor.dtype, device=tensor.device
        ).copy_(tensor)
        is_by_token = tensor.is_floating_point() and tensor.numel() > 0  # and not a seed
        if self._offload and is_by_token:
            return self._offload(copy)
        return saved_activations.keep(copy)
