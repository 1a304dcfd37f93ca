"""Writes one rank's pieces end to end into its files, a chunk at a time."""

from collections import deque
from collections.abc import Iterable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from shardbench.training.checkpointing.direct import stripes
from shardbench.training.checkpointing.direct.transfers import (
    Buffer,
    File,
    Transfers,
    aligned,
    checksum,
)
from shardbench.training.checkpointing.state import Piece

# The device serves copies in turn, so a longer queue would hold up training's own.
_COPIES_IN_FLIGHT = 4


class ShardWriter:
    def __init__(self, transfers: Transfers, output: stripes.Output) -> None:
        self.pieces: list[list[Any]] = []
        """For each piece: kind, name, start, length, and its offset in the rank's data."""
        self.checksums: list[str] = []
        self.size = 0
        self._transfers = transfers
        self._output = output
        self._buffer: Buffer | None = None
        self._copies: deque[Any] = deque()

    def add(self, pieces: Iterable[Piece]) -> None:
        """Appends the pieces, and returns once their values have left the tensors."""
        for kind, name, start, values in pieces:
            self.pieces.append([kind, name, start, len(values), self.size])
            self._append(values.view(torch.uint8))
        self._transfers.synchronize()

    def _append(self, remaining: Tensor) -> None:
        chunk_bytes = self._transfers.chunk_bytes
        while len(remaining):
            if self._buffer is None:
                self._buffer = self._transfers.take()
            used = self.size % chunk_bytes
            part, remaining = remaining[: chunk_bytes - used], remaining[chunk_bytes - used :]
            self._buffer.tensor[used : used + len(part)].copy_(part, non_blocking=True)
            self.size += len(part)
            if self.size % chunk_bytes == 0:
                self._send(chunk_bytes)

    def finish(self) -> None:
        """Sends the last chunk, filled with zeros to a whole block, as direct I/O needs."""
        if self._buffer:
            used = self.size % self._transfers.chunk_bytes
            self._buffer.tensor[used : aligned(used)].zero_()
            self.size = aligned(self.size)
            self._send(aligned(used))

    def _send(self, length: int) -> None:
        """Hands the current buffer to a thread, which writes its first `length` bytes."""
        index = len(self.checksums)
        buffer, self._buffer = self._buffer, None
        assert buffer is not None
        try:
            file, offset = self._output.place(index)
        except OSError:
            self._transfers.submit(index, buffer, lambda: None)  # which frees it for the next save
            raise
        copied = self._transfers.record_event()
        self.checksums.append("")  # the threads fill these in, in any order
        memory = buffer.memory[:length]
        write = partial(_write, file, offset, memory, copied)
        add_up = partial(self._add_up, index, memory, copied)
        self._transfers.submit(index, buffer, write, beside=add_up)
        if copied:
            self._copies.append(copied)
            if len(self._copies) > _COPIES_IN_FLIGHT:
                self._copies.popleft().synchronize()

    def _add_up(self, index: int, memory: memoryview, copied: Any) -> None:
        if copied:
            copied.synchronize()
        self.checksums[index] = checksum(memory)


def _write(file: File, offset: int, memory: memoryview, copied: Any) -> None:
    if copied:
        copied.synchronize()
    file.write(memory, offset)
