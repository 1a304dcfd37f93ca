"""A block whose weights are one flat parameter.

ZeRO-3 spends about a third of a millisecond of Python on each parameter in each pass, which at
small micro-batches is more than the GPU spends. A flat block costs that once instead of twelve
times, and its gather and its gradient's reduction are one collective each, with nothing to pack.
"""

from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks

from shardbench.models.base import Block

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
    def __init__(self, layout: Layout) -> None:
        super().__init__()
        self.layout = layout
        self.flat = nn.Parameter(torch.empty(sum(layout.sizes)))
        self._run = layout.apply

    def compute(self, hidden: Tensor) -> Tensor:
        return self._run(self.flat, hidden)

    def compile_compute(self) -> None:
        self._run = torch.compile(self.layout.apply, dynamic=False, fullgraph=True)

    def forward(self, hidden: Tensor) -> Tensor:
        """Autograd would keep views of the gathered weights, and so defeat their release.

        It is given their places instead, and finds them in the copy gathered for the backward pass.
        """
        start, size = self.flat.data_ptr(), self.flat.nbytes

        def pack(tensor: Tensor) -> Tensor | _Place:
            offset = tensor.data_ptr() - start
            if 0 <= offset < size:
                return tensor.shape, tensor.stride(), offset // tensor.itemsize
            return tensor.detach()

        with saved_tensors_hooks(pack, self._unpack):
            return super().forward(hidden)

    def _unpack(self, saved: Tensor | _Place) -> Tensor:
        if isinstance(saved, Tensor):
            return saved
        shape, stride, offset = saved
        weights = self.flat.data
        return weights.as_strided(shape, stride, int(weights.storage_offset()) + offset)
