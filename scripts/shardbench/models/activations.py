"""Finds what a model's blocks keep for their backward pass, from the operators of a forward pass.

Without a compiler, autograd keeps the inputs of every operator that is not linear. A compiler
keeps the inputs of the matmuls. All else it computes again from the matmuls' outputs and
the block's input, so it keeps those that a non-linear operator depends on.
"""

import re
import sys
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, UntypedStorage, nn
from torch.utils.flop_counter import flop_registry

from shardbench.training import saved_activations
from shardbench.training.internals import private_torch
from shardbench.training.internals.private_torch import TorchDispatchMode

_LINEAR = re.compile(
    "add|r?sub|neg|cat|stack|_to_copy|copy|clone|index.*|gather|scatter.*|sum|mean|where"
    "|_unsafe_view|masked_fill|repeat.*|constant_pad_nd|flip|roll|(new|empty|zeros|ones|full)_.*"
)
_SCALING = ("mul", "div")


class Activations(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.totals: Counter[str] = Counter()
        """Over the blocks so far: the `compiled` and `eager` values, and the `operators`.

        `eager_wide` are those of the eager values that are wider than the block's input. `dear`
        are the block's input and the outputs of its matmuls and its attention.
        """
        self.widest = 0
        """The values of the largest input of a matmul, which is usually inside the MLP."""
        self._sources: dict[UntypedStorage, set[UntypedStorage]] = {}
        """For each activation, those from which a compiler would compute it again."""
        self._item_sizes: dict[UntypedStorage, int] = {}
        self._weights: set[UntypedStorage] = set()
        """Parameters, and what is computed from them alone, such as a norm's `1 + weight`."""
        self._compiled: set[UntypedStorage] = set()
        self._eager: set[UntypedStorage] = set()

    @contextmanager
    def block(self, hidden: Tensor) -> Iterator[None]:
        self._add_source(hidden)
        yield
        wide = {own for own in self._eager if self._item_sizes[own] > hidden.element_size()}
        kept = {"compiled": self._compiled, "eager": self._eager, "eager_wide": wide}
        for name, storages in kept.items():
            self.totals[name] += sum(map(self._values, storages))
        self._sources, self._item_sizes, self._compiled, self._eager = {}, {}, set(), set()

    def attention(self, inputs: Sequence[Tensor], output: Tensor) -> None:
        """A fused kernel, which keeps its output too."""
        if self._sources:
            self._add_source(output)
            self._keep(self._activations([*inputs, output]))

    def experts(self, module: Any, args: Sequence[Tensor], kwargs: dict[str, Tensor]) -> None:
        """Stacked ones. For each row, transformers' code keeps its input and its output, and the
        fused pass neither. Compiled, that also makes the second matmul's input again."""
        chosen = args[1] if len(args) > 1 else kwargs["top_k_index"]
        count, *sides = module.down_proj.shape
        inner, width = sides if module.is_transposed else sides[::-1]
        spared = width * (1 if getattr(module, "has_post_expert_norm", False) else 2)
        rows = chosen.numel()
        self.totals.update(eager_spared=rows * spared, compiled_spared=rows * (spared + inner))
        self.totals.update(chosen_experts=chosen.shape[-1], stacked_experts=count)

    def masked_attention(self, inputs: Sequence[Tensor], needed: int, executed: int) -> None:
        """Given a mask, the kernel keeps that too, and keys and values for each of the heads."""
        query, key, value = inputs
        batch, heads, length, _ = query.shape
        repeated = (key.numel() + value.numel()) * (heads // key.shape[1] - 1)
        kept = batch * length * key.shape[2] + repeated
        self.totals.update(mask_values=kept, windowed_flops=needed, masked_flops=executed)

    def unfused_attention(
        self, module: nn.Module, inputs: Sequence[Tensor], *args: Any, **options: Any
    ) -> None:
        """What the same queries, keys and values would leave under the other kernels."""
        query, key, _ = inputs
        scores = query.shape[:-1].numel() * key.shape[2]
        try:
            kept = _kept_by_eager_attention(module, inputs, args, options)
        except Exception:  # a family may have no such function, or one with other arguments
            values, wide = 2 * scores, scores  # the softmax in fp32, and its cast
        else:
            for tensor in inputs:  # these, or copies of them, are kept by a fused kernel too
                kept[tensor.element_size()] -= tensor.numel()
            values = kept.total()
            wide = sum(count for size, count in kept.items() if size > query.element_size())
        self.totals.update(scores=scores, eager_attention=values, eager_attention_wide=wide)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if not self._sources or func.namespace == "prim":
            return result
        self.totals["operators"] += not func.is_view
        inputs = _tensors((args, kwargs))
        activations = self._activations(inputs)
        if not activations and any(map(self._is_weight, inputs)):
            self._weights |= {output.untyped_storage() for output in _tensors(result)}
        if func.is_view or not activations:
            return result
        if func.overloadpacket in (*flop_registry, private_torch.grouped_mm):
            self._keep(activations)
            self.widest = max(self.widest, *map(self._values, activations))
            for output in _tensors(result):
                self._add_source(output)
            return result

        sources = set().union(*(self._sources[storage] for storage in activations))
        if not self._is_linear(func, inputs):
            self._eager |= activations
            self._compiled |= sources
        for output in _tensors(result):
            self._note(output, sources)
        return result

    def _is_linear(self, func: Any, inputs: Sequence[Tensor]) -> bool:
        name = func.overloadpacket.__name__.removesuffix("_")
        if name in _SCALING:  # linear if the other factor is a constant
            variables = [t for t in inputs if self._is_weight(t) or self._activations([t])]
            return len(variables) < 2
        return bool(_LINEAR.fullmatch(name))

    def _is_weight(self, tensor: Tensor) -> bool:
        return isinstance(tensor, nn.Parameter) or tensor.untyped_storage() in self._weights

    def _activations(self, tensors: Sequence[Tensor]) -> set[UntypedStorage]:
        return {tensor.untyped_storage() for tensor in tensors} & self._sources.keys()

    def _keep(self, storages: set[UntypedStorage]) -> None:
        self._compiled |= storages
        self._eager |= storages

    def _add_source(self, tensor: Tensor) -> None:
        self._note(tensor, {tensor.untyped_storage()})
        self.totals["dear"] += tensor.numel()

    def _note(self, tensor: Tensor, sources: set[UntypedStorage]) -> None:
        self._sources[tensor.untyped_storage()] = sources
        self._item_sizes[tensor.untyped_storage()] = tensor.element_size()

    def _values(self, storage: UntypedStorage) -> int:
        return storage.nbytes() // self._item_sizes[storage]


def _kept_by_eager_attention(
    module: nn.Module, inputs: Sequence[Tensor], args: Sequence[Any], options: dict[str, Any]
) -> Counter[int]:
    """The number of values that autograd keeps, by their size in bytes."""
    attend = sys.modules[type(module).__module__].eager_attention_forward
    tensors: list[Tensor] = []
    with (
        private_torch.outside_dispatch_modes(),
        torch.enable_grad(),
        saved_activations.watched(tensors.append),
    ):
        attend(module, *(tensor.detach().requires_grad_() for tensor in inputs), *args, **options)
    sizes = {tensor.untyped_storage(): tensor.element_size() for tensor in _tensors(tensors)}
    kept: Counter[int] = Counter()
    for storage, size in sizes.items():
        kept[size] += storage.nbytes() // size
    return kept


def _tensors(tree: object) -> list[Tensor]:
    """Those that can have a gradient."""
    leaves = private_torch.tree_leaves(tree)
    return [leaf for leaf in leaves if isinstance(leaf, Tensor) and torch.is_floating_point(leaf)]
