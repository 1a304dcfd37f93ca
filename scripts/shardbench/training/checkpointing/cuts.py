"""Tensors that tensor parallelism has cut. Each part is saved under a name of its own, since it
need not be a consecutive piece of the uncut tensor."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor


class Cut(NamedTuple):
    dim: int
    parts: int
    widths: Sequence[int] = ()
    """Along `dim`, of the matrices that the tensor fuses. Each is cut by itself."""

    def take(self, uncut: Tensor, index: int) -> Tensor:
        matrices = uncut.split(list(self.widths), self.dim) if self.widths else [uncut]
        own = [matrix.tensor_split(self.parts, self.dim)[index] for matrix in matrices]
        return torch.cat(own, self.dim)

    def join(self, parts: Sequence[Tensor]) -> Tensor:
        if not self.widths:
            return torch.cat(list(parts), self.dim)
        own_widths = [width // self.parts for width in self.widths]
        by_rank = [part.split(own_widths, self.dim) for part in parts]
        pieces: list[Tensor] = []
        for of_one_matrix in zip(*by_rank, strict=True):
            pieces += of_one_matrix
        return torch.cat(pieces, self.dim)


def part_name(name: str, index: int, parts: int) -> str:
    return f"{name} of rank {index}/{parts}"
