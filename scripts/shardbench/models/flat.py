"""Blocks whose weights are one flat parameter.

ZeRO-3 spends Python time on every parameter and every module in each pass, and at small
micro-batches that is more than the GPU spends. A few blocks in one flat parameter pay it once, and
their gather and their gradient's reduction are one collective each, with nothing to pack.
"""

from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks

from shardbench.models import saved
from shardbench.models.base import Block, compiled

_Place = tuple[torch.Size, tuple[int, ...], int]


class Layout:
    """Runs a block's code on weights that lie end to end in a vector."""

    def __init__(self, make_block: Callable[[], Block]) -> None:
        with torch.device("meta"):
            self._template = make_block()
        self.shapes = {name: p.shape for name, p in self._template.named_parameters()}
        self.sizes = [shape.numel() for shape in self.shapes.values()]

    def apply(self, flat: Tensor, hidden: Tensor) -> Tensor:
        parts = zip(self.shapes.items(), flat.split(self.sizes), strict=True)
        weights = {name: part.view(shape) for (name, shape), part in parts}
        output: Tensor = torch.func.functional_call(self._template, weights, (hidden,))
        return output


class FlatBlock(Block):
    """The model's consecutive blocks with the numbers in `layers`."""

    def __init__(self, layout: Layout, layers: range) -> None:
        super().__init__()
        self.layout = layout
        self.layers = layers
        self.flat = nn.Parameter(torch.empty(len(layers) * sum(layout.sizes)))
        self._run = layout.apply

    @property
    def checkpoint_parts(self) -> dict[str, torch.Size]:
        """The tensors in `flat`, under the names that they have in ordinary blocks."""
        shapes = self.layout.shapes.items()
        return {f"blocks.{layer}.{part}": size for layer in self.layers for part, size in shapes}

    def compute(self, hidden: Tensor) -> Tensor:
        count = len(self.layers)
        for weights in self.flat.chunk(count) if count > 1 else [self.flat]:
            hidden = self.maybe_recomputed(self._run, weights, hidden)
        return hidden

    def compile_compute(self) -> None:
        self._run = compiled(self.layout.apply)

    def forward(self, hidden: Tensor) -> Tensor:
        """Autograd would keep views of the gathered weights, and so defeat their release.

        It is given their places instead, and finds them in the copy gathered for the backward pass.
        """
        start, size = self.flat.data_ptr(), self.flat.nbytes

        def pack(tensor: Tensor) -> Tensor | _Place:
            offset = tensor.data_ptr() - start
            if 0 <= offset < size:
                return tensor.shape, tensor.stride(), offset // tensor.itemsize
            return saved.keep(tensor)

        with saved_tensors_hooks(pack, self._unpack):
            return self.compute(hidden)

    def _unpack(self, packed: Tensor | _Place) -> Tensor:
        if isinstance(packed, Tensor):
            return packed
        shape, stride, offset = packed
        weights = self.flat.data
        return weights.as_strided(shape, stride, int(weights.storage_offset()) + offset)
