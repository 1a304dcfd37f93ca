"""A rank's share of a model's state, of random bytes, in far less memory than its size.

Every tensor is a window on one pool of random bytes, so a save has no data to make and a load
allocates nothing. A writer sees the same pieces as it would of an engine that shards all state.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from shardbench.specs.storage import CHECK_BYTES, PIECE_LENGTH, POOL_BYTES
from shardbench.training.checkpointing.state import WEIGHT, Span, Unit, tensors_of

_WORD = 4  # bytes; a window starts at a multiple of it, as fp32 values must
_DRAW_BYTES = 1 << 23


class _Windows(NamedTuple):
    """The same elements of a weight and of all that is saved with it."""

    span: Span
    positions: dict[str, int]
    """For each kind, where in the pool its bytes start."""


def own_spans(shapes: Mapping[str, tuple[int, ...]], rank: int, ranks: int) -> Iterator[Span]:
    """The rank's even share of each flattened tensor, in pieces that the pool can hold."""
    for name, shape in shapes.items():
        count = math.prod(shape)
        end = count * (rank + 1) // ranks
        for start in range(count * rank // ranks, end, PIECE_LENGTH):
            yield Span(name, shape, start, min(PIECE_LENGTH, end - start), offset=0)


class SyntheticSource:
    """A `Source`. Outside `differences`, a load overwrites the pool, and so is only for timing."""

    transient = False
    device = torch.device("cpu")

    def __init__(self, spans: Sequence[Span], dtypes: Mapping[str, torch.dtype]) -> None:
        """`dtypes` has the kinds that are saved for each weight, `WEIGHT` first."""
        self._dtypes = dtypes
        self._parts = []
        # The windows follow each other round the pool. Each round is a word short of whole disk
        # blocks, so the next one's blocks differ, and a disk that stores equal ones once gains
        # nothing.
        round_bytes = POOL_BYTES - _WORD
        position = pool_bytes = 0
        for span in spans:
            positions = {}
            for kind, dtype in dtypes.items():
                positions[kind] = position
                end = position + _whole_words(span.length * dtype.itemsize)
                pool_bytes = max(pool_bytes, end)
                position = end % round_bytes
            self._parts.append(_Windows(span, positions))
        self._pool = np.empty(pool_bytes, np.uint8)
        self._comparing = False
        self._unconfirmed: set[tuple[str, int, str]] = set()
        """The name, start and kind of each piece that has not been found equal to the pool's."""

    def draw(self, seed: Sequence[int]) -> None:
        """Fills the pool with the bytes that follow from the seed."""
        generator = np.random.default_rng(seed)
        for start in range(0, len(self._pool), _DRAW_BYTES):
            window = self._pool[start : start + _DRAW_BYTES]
            window[:] = np.frombuffer(generator.bytes(len(window)), np.uint8)

    def differences(self, load: Callable[[], object]) -> list[str]:
        """Runs a load into this source, and names what it does not give as the pool has it."""
        for part in self._parts:
            for kind in self._dtypes:
                self._unconfirmed.add((part.span.name, part.span.start, kind))
        self._comparing = True
        try:
            load()
        finally:
            self._comparing = False
        return [f"the {kind} of {name}" for name, _, kind in sorted(self._unconfirmed)]

    def source(self) -> "SyntheticSource":
        return self

    def units(self) -> Iterator[Unit]:
        for part in self._parts:
            tensors = {kind: self._window(part, kind) for kind in self._dtypes}
            yield _as_unit(part.span, tensors)

    def units_to_fill(self) -> Iterator[list[Unit]]:
        if not self._comparing:
            # All at once, as an engine's are, so that the reader never waits for a next batch.
            yield list(self.units())
            return
        batches: list[list[_Windows]] = [[]]
        used = 0
        for part in self._parts:
            if used + self._bytes_of(part.span) > CHECK_BYTES:
                batches.append([])
                used = 0
            batches[-1].append(part)
            used += self._bytes_of(part.span)

        # Each batch gets memory of its own, and is compared with the pool once it is filled.
        memory = torch.empty(min(CHECK_BYTES, self.size()), dtype=torch.uint8)
        for parts in batches:
            memory.zero_()
            units, used = [], 0
            for part in parts:
                tensors = {}
                for kind, dtype in self._dtypes.items():
                    size = part.span.length * dtype.itemsize
                    tensors[kind] = memory[used : used + size].view(dtype)
                    used += _whole_words(size)
                units.append(_as_unit(part.span, tensors))
            yield units
            for part, unit in zip(parts, units, strict=True):
                for kind in self._dtypes:
                    # As bytes, since random bits hold NaNs, which equal nothing.
                    loaded = tensors_of(unit)[kind].view(torch.uint8)
                    if torch.equal(loaded, self._window(part, kind).view(torch.uint8)):
                        self._unconfirmed.discard((part.span.name, part.span.start, kind))

    def buffers(self) -> dict[str, Tensor]:
        return {}

    def size(self) -> int:
        return sum(self._bytes_of(part.span) for part in self._parts)

    def header(self) -> dict[str, Any]:
        return {}

    def restore(self, header: Mapping[str, Any]) -> None:
        """It has no counters."""

    def _bytes_of(self, span: Span) -> int:
        return sum(_whole_words(span.length * dtype.itemsize) for dtype in self._dtypes.values())

    def _window(self, part: _Windows, kind: str) -> Tensor:
        # Not a view of one large tensor, which DCP would copy before it writes it.
        return torch.frombuffer(
            self._pool.data,
            dtype=self._dtypes[kind],
            count=part.span.length,
            offset=part.positions[kind],
        )


def _as_unit(span: Span, tensors: dict[str, Tensor]) -> Unit:
    """Writers find all kinds but the weight in an optimizer's `state`, and need no more of it."""
    master = tensors.pop(WEIGHT)
    return Unit(master, [span], SimpleNamespace(state={master: tensors}))


def _whole_words(size: int) -> int:
    return math.ceil(size / _WORD) * _WORD
