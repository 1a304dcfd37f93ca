"""The memory into which several parameters are gathered with one collective."""

from collections.abc import Sequence

import torch
from torch import Tensor

ALIGNMENT = 16
"""In bytes. A compiled block takes every weight to be aligned as the first block's was."""


def _aligned(size: int) -> int:
    return (size + ALIGNMENT - 1) // ALIGNMENT * ALIGNMENT


class Gathered:
    """Each parameter has `ranks` equal shards, which lie end to end, the last ones with padding."""

    def __init__(
        self, shapes: Sequence[torch.Size], sizes: Sequence[int], dtype: torch.dtype, ranks: int
    ) -> None:
        """`sizes` has the number of elements in one shard of each parameter."""
        self._shapes, self._dtype, self._ranks = shapes, dtype, ranks
        self.sizes = list(sizes)
        self._extents = [_aligned(size * ranks * dtype.itemsize) for size in sizes]
        self.nbytes = sum(self._extents)
        self._storage: torch.UntypedStorage | None = None
        self._keeps_memory = False
        # Three views of each parameter's memory.
        self.words: list[Tensor] = []
        """As 64-bit integers, with the padding."""
        self.rows: list[Tensor] = []
        """[ranks, size]"""
        self.unsharded: list[Tensor] = []
        """In its own shape."""

    def place_in(self, memory: Tensor, keep: bool) -> None:
        """`memory` has `nbytes` bytes. Unless it is kept, `free` empties its storage.

        Autograd's views of the weights share that storage, so they shrink and grow with it.
        """
        self._storage, self._keeps_memory = memory.untyped_storage(), keep
        extents = memory.split(self._extents)
        for extent, shape, size in zip(extents, self._shapes, self.sizes, strict=True):
            padded = extent.view(self._dtype)[: self._ranks * size]
            self.words.append(extent.view(torch.int64))
            self.rows.append(padded.view(self._ranks, size))
            self.unsharded.append(padded[: shape.numel()].view(shape))
        self.free()

    def allocate(self) -> None:
        assert self._storage is not None
        if not self._storage.nbytes():
            self._storage.resize_(self.nbytes)

    def copy_from(self, by_rank: Tensor) -> None:
        """`by_rank` is the output of an all-gather: [ranks, sum(sizes)]."""
        torch.split_with_sizes_copy(by_rank, self.sizes, dim=1, out=self.rows)

    def free(self) -> None:
        if self._storage is not None and not self._keeps_memory:
            self._storage.resize_(0)
