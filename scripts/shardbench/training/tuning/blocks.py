"""Compiles a model's blocks. Blocks of one kind share their compiled code."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from shardbench.training.internals import private_compiler, private_torch, private_transformers
from shardbench.training.tuning import causal_lm, passes, patches
from shardbench.training.tuning.compiling import Compiled
from shardbench.training.tuning.cuda_graphs import CudaGraphs
from shardbench.training.tuning.fallbacks import Fallbacks

_ATTRIBUTE = "_shardbench_compiled"


def _run_block(forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    return forward(*args, **kwargs)


def _run_flat_block(forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """The compiler remembers for each function which sizes have varied."""
    return forward(*args, **kwargs)


@functools.cache  # compiled code is guarded by the function's identity
def _traceable(linear: Callable[..., Any]) -> Callable[..., Any]:
    """ZeRO-3 replaces F.linear for the whole process, with code that cannot be traced.

    What runs uncompiled keeps that code. A checkpoint inside a block is recomputed with it, and
    must save the same tensors in both passes.
    """
    if linear is private_torch.linear:
        return linear

    def either(*args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            return private_torch.linear(*args, **kwargs)
        return linear(*args, **kwargs)

    return either


class CompiledBlocks:
    """Only `forward` is compiled, so the hooks that gather a block's weights run outside it."""

    def __init__(
        self,
        model: nn.Module,
        blocks: Sequence[nn.Module],
        fallbacks: Fallbacks,
        cuda_graphs: bool = False,
    ) -> None:
        """`cuda_graphs` says that each block's weights are at the same address in every pass."""
        self._fallbacks = fallbacks
        self._recorded = {"router_logits"}
        self._compiled = Compiled(_run_block, "blocks", fallbacks)
        self._flat = Compiled(_run_flat_block, "blocks", fallbacks)
        self._graphs = CudaGraphs(_run_block, blocks, fallbacks) if cuda_graphs else None
        model_patches = patches.of(model)
        for index, block in enumerate(blocks):
            model_patches.set(block, _ATTRIBUTE, self)
            model_patches.wrap_forward(block, functools.partial(self._forward, index))

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy of the model runs untuned."""
        return tuple, ()

    def is_full_graph(self) -> bool:
        if passes.current.row:
            return self._flat.state == "whole"
        if self._graphs and not self._graphs.is_full_graph():
            return False
        return self._compiled.state == "whole"

    def _forward(
        self, index: int, forward: Callable[..., Any], /, *args: Any, **kwargs: Any
    ) -> Any:
        if not passes.current.compiles or passes.is_traced():
            return forward(*args, **kwargs)
        if causal_lm.holds_cache((*args, *kwargs.values())):
            if torch.is_grad_enabled():  # else it generates, or evaluates
                self._fallbacks.add(
                    "blocks", "they are given a key-value cache. Pass use_cache=False"
                )
            return forward(*args, **kwargs)
        run: Callable[..., Any] = self._compiled
        if row := passes.current.row:
            run = self._flat
            _free_the_length((*args, *kwargs.values()), row.length)
        elif self._graphs and self._graphs.serves(index, args):
            run = self._graphs.run
        previous_linear = F.linear
        F.linear = _traceable(previous_linear)
        try:
            with private_transformers.recording_apart(self._recorded):
                return run(forward, *args, **kwargs)
        finally:
            F.linear = previous_linear


def _free_the_length(values: Sequence[object], length: int) -> None:
    """Left to itself, the compiler would compile for the first length, and again at the second."""
    for value in values:
        if isinstance(value, Tensor):
            for dimension, size in enumerate(
                value.shape[:-1] if value.is_floating_point() else value.shape
            ):
                if size == length:
                    private_compiler.prefer_any_size(value, dimension)
        elif type(value) is tuple:
            _free_the_length(value, length)


def is_one_graph(block: nn.Module, args: Sequence[object], kwargs: Mapping[str, object]) -> bool:
    """Whether this call of the block will run as one compiled graph."""
    compiled: CompiledBlocks | None = vars(block).get(_ATTRIBUTE)
    if not compiled or not compiled.is_full_graph():
        return False
    if private_compiler.is_switched_off() or not passes.current.compiles:
        return False
    return not causal_lm.holds_cache((*args, *kwargs.values()))
