"""A rank's data, dealt out over several files a chunk at a time.

Buffered writes to one file take turns, and Lustre by default keeps a file on one server.
"""

import os
from collections import deque
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch

from shardbench.training.checkpointing.direct.transfers import (
    THREADS,
    DiskTransfers,
    File,
    HostBuffer,
    aligned,
    checksum,
)
from shardbench.training.checkpointing.state import Piece

MOST_FILES = THREADS
# The device serves copies in turn, so a longer queue would hold up training's own.
_COPIES_IN_FLIGHT = 4


def path(folder: Path, rank: int, index: int) -> Path:
    name = f"rank-{rank}.{index}.data" if index else f"rank-{rank}.data"
    return folder / name


def locate(chunk: int, chunk_bytes: int, files: int) -> tuple[int, int]:
    """The index of the file that holds a chunk, and the chunk's offset in it."""
    row, index = divmod(chunk, files)
    return index, row * chunk_bytes


def sizes(total: int, chunk_bytes: int) -> list[int]:
    """Of the files that hold `total` bytes. Only the first may be empty."""
    rows, rest = divmod(aligned(total), chunk_bytes * MOST_FILES)
    found = []
    for index in range(MOST_FILES):
        in_last_row = min(chunk_bytes, max(0, rest - index * chunk_bytes))
        found.append(rows * chunk_bytes + in_last_row)
    return [size for size in found if size] or [0]


class ShardWriter:
    """Writes a rank's pieces end to end. Each file is made when its first chunk is due."""

    def __init__(
        self, transfers: DiskTransfers, folder: Path, rank: int, expected_bytes: int
    ) -> None:
        self.pieces: list[list[Any]] = []
        """For each piece: kind, name, start, length, and its offset in the rank's data."""
        self.checksums: list[str] = []
        self.size = 0
        self.files: list[File] = []
        self._transfers, self._folder, self._rank = transfers, folder, rank
        self._buffer: HostBuffer | None = None
        self._copies: deque[Any] = deque()
        # Direct writes that extend a file take turns; writes inside it run side by side.
        self._room = max(sizes(expected_bytes, transfers.chunk_bytes))
        self._add_file()

    def _add_file(self) -> None:
        name = path(self._folder, self._rank, len(self.files))
        self.files.append(File(name, os.O_WRONLY | os.O_CREAT | os.O_EXCL))
        self.files[-1].resize(self._room)

    def add(self, pieces: Iterable[Piece]) -> None:
        """Appends the pieces, and returns once their values have left the tensors."""
        chunk_bytes = self._transfers.chunk_bytes
        for kind, name, start, values in pieces:
            self.pieces.append([kind, name, start, len(values), self.size])
            remaining = values.view(torch.uint8)
            while len(remaining):
                if self._buffer is None:
                    self._buffer = self._transfers.take()
                used = self.size % chunk_bytes
                part, remaining = remaining[: chunk_bytes - used], remaining[chunk_bytes - used :]
                self._buffer.tensor[used : used + len(part)].copy_(part, non_blocking=True)
                self.size += len(part)
                if self.size % chunk_bytes == 0:
                    self._send(chunk_bytes)
        self._transfers.synchronize()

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
        number, offset = locate(index, self._transfers.chunk_bytes, MOST_FILES)
        try:
            if number == len(self.files):
                self._add_file()
        except OSError:
            self._transfers.submit(index, buffer, lambda: None)  # which frees it for the next save
            raise
        copied = self._transfers.record_event()
        self.checksums.append("")  # the threads fill these in, in any order
        memory = buffer.memory[:length]

        def write() -> None:
            if copied:
                copied.synchronize()
            self.files[number].write(memory, offset)

        def add_up() -> None:
            if copied:
                copied.synchronize()
            self.checksums[index] = checksum(memory)

        self._transfers.submit(index, buffer, write, beside=add_up)
        if copied:
            self._copies.append(copied)
            if len(self._copies) > _COPIES_IN_FLIGHT:
                self._copies.popleft().synchronize()

    def make_durable(self) -> list[int]:
        """Call it once all is written. Returns the files' final sizes."""
        final = sizes(self.size, self._transfers.chunk_bytes)
        for file, size in zip(self.files, final, strict=True):
            file.resize(size)
        with self._transfers.all_done():
            for index, file in enumerate(self.files):
                self._transfers.submit(index, None, file.flush)
        return final

    def close(self) -> None:
        for file in self.files:
            file.close()
