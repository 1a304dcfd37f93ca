"""Reads pieces from a checkpoint. No byte reaches a tensor before its chunk's checksum is right."""

import contextlib
import errno
import os
from collections import defaultdict
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from shardbench.system.errors import CheckpointError, DamagedCheckpointError
from shardbench.training.checkpointing import restoring
from shardbench.training.checkpointing.direct import manifest, stripes
from shardbench.training.checkpointing.direct.manifest import Records
from shardbench.training.checkpointing.direct.transfers import (
    THREADS,
    DiskTransfers,
    File,
    HostBuffer,
    checksum,
)
from shardbench.training.checkpointing.state import Piece

_CAST_AT_ONCE = 1 << 25  # elements

_Target = tuple[int, Tensor]
"""An offset in a chunk, and the bytes to fill from there."""


class Reader:
    def __init__(self, folder: Path, records: Records, lent: DiskTransfers | None = None) -> None:
        """Without buffers that are `lent`, it makes its own, for tensors on the host. Close it."""
        self._folder, self._records, self._lent = folder, records, lent
        self.catalogue = restoring.merge_catalogues(records)
        chunk_bytes = max(record["chunk"] for record in records)
        if lent is None:
            self._transfers = DiskTransfers(torch.device("cpu"), 8 * chunk_bytes, chunk_bytes)
        elif chunk_bytes > lent.chunk_bytes:  # it was saved with more memory
            self._transfers = DiskTransfers(lent.device, 2 * chunk_bytes, chunk_bytes)
        else:
            self._transfers = lent
        self._verified: dict[tuple[int, int], HostBuffer] = {}
        """Chunks that need not be read again, by rank and index."""
        self._saved: dict[tuple[str, str], list[tuple[int, int, Any]]] = defaultdict(list)
        """By kind and name: each saved piece's start and length, and its rank and file offset."""
        for rank, record in enumerate(records):
            for kind, name, start, length, offset in record["pieces"]:
                self._saved[kind, name].append((start, length, (rank, offset)))

    def close(self) -> None:
        while self._verified:
            self._transfers.give_back(self._verified.popitem()[1])
        if self._transfers is not self._lent:
            self._transfers.close()

    def verify(self, pieces: list[Piece], room: int) -> None:
        """Checks every chunk that the pieces need, and keeps about `room` bytes for `read`."""
        transfers = self._transfers
        needed = self._targets([self._as_saved(piece, "meta") for piece in pieces])
        to_keep = min(room // transfers.chunk_bytes + 1, transfers.max_buffers)
        if to_keep < sum(map(len, needed.values())):  # the others need buffers to pass through
            to_keep = min(to_keep, transfers.max_buffers - THREADS)
        for rank, chunks in sorted(needed.items()):
            with self._opened(rank) as files, transfers.all_done():
                for index in sorted(chunks):
                    buffer = transfers.take(len(self._verified) + 2 * THREADS)
                    work = partial(self._read_chunk, files, rank, index, buffer)
                    if len(self._verified) < to_keep:
                        self._verified[rank, index] = buffer
                        transfers.submit(index, None, work)
                    else:
                        transfers.submit(index, buffer, work)

    def read(self, pieces: list[Piece]) -> None:
        """Fills the pieces. Those of another dtype go through the host, in batches."""
        alike: list[Piece] = []
        batches: list[list[Piece]] = []
        room = 0
        for piece in pieces:
            if self._as_saved(piece, "meta").values.dtype == piece.values.dtype:
                alike.append(piece)
                continue
            for index, values in enumerate(piece.values.split(_CAST_AT_ONCE)):
                if len(values) > room or not batches:
                    batches.append([])
                    room = _CAST_AT_ONCE
                room -= len(values)
                start = piece.start + index * _CAST_AT_ONCE
                batches[-1].append(piece._replace(start=start, values=values))
        self._read_bytes(alike)
        for batch in batches:
            saved = [self._as_saved(piece, "cpu") for piece in batch]
            self._read_bytes(saved)
            for piece, source in zip(batch, saved, strict=True):
                piece.values.copy_(source.values)

    def _read_bytes(self, pieces: list[Piece]) -> None:
        transfers = self._transfers
        ready = transfers.record_event()  # the device may still be working on the tensors

        def fill(buffer: HostBuffer, targets: list[_Target], *to_read: Any) -> None:
            if to_read:
                self._read_chunk(*to_read)
            with transfers.side_stream(ready):
                for within, target in targets:
                    target.copy_(buffer.tensor[within : within + len(target)], non_blocking=True)
                transfers.synchronize()  # before the buffer is used again

        for rank, chunks in sorted(self._targets(pieces).items()):
            with self._opened(rank) as files, transfers.all_done():
                for index, targets in sorted(chunks.items()):
                    if buffer := self._verified.get((rank, index)):
                        transfers.submit(index, None, partial(fill, buffer, targets))
                    else:
                        buffer = transfers.take(len(self._verified) + 2 * THREADS)
                        work = partial(fill, buffer, targets, files, rank, index, buffer)
                        transfers.submit(index, buffer, work)

    @contextlib.contextmanager
    def _opened(self, rank: int) -> Iterator[list[File]]:
        with contextlib.ExitStack() as stack:
            files = []
            for index in range(len(manifest.file_sizes(self._records[rank]))):
                files.append(File(stripes.path(self._folder, rank, index), os.O_RDONLY))
                stack.callback(files[-1].close)
            yield files

    def _targets(self, pieces: list[Piece]) -> dict[int, dict[int, list[_Target]]]:
        """Where the saved bytes go, by the rank that saved them and the index of their chunk."""
        targets: dict[int, dict[int, list[_Target]]] = {}
        for piece in pieces:
            saved = self._saved[piece.kind, piece.name]
            for (rank, offset), skipped, values in restoring.overlaps(piece, saved):
                by_chunk = targets.setdefault(rank, defaultdict(list))
                chunk_bytes = self._records[rank]["chunk"]
                position = offset + skipped * values.itemsize
                remaining = values.view(torch.uint8)
                while len(remaining):
                    index, within = divmod(position, chunk_bytes)
                    left_in_chunk = chunk_bytes - within
                    by_chunk[index].append((within, remaining[:left_in_chunk]))
                    remaining = remaining[left_in_chunk:]
                    position += left_in_chunk
        return targets

    def _as_saved(self, piece: Piece, device: str) -> Piece:
        """With room for its values in their saved dtype. Raises unless that can become its own."""
        name, own = self.catalogue[piece.name]["dtypes"].get(piece.kind), piece.values.dtype
        saved: torch.dtype | None = getattr(torch, name) if name else None
        if saved is None or not (saved == own or restoring.can_cast(saved, own)):
            raise CheckpointError(
                f"the {piece.kind} of {piece.name} is {name or 'missing'} there, and {own} here"
            )
        return piece._replace(values=torch.empty(len(piece.values), dtype=saved, device=device))

    def _read_chunk(self, files: list[File], rank: int, index: int, buffer: HostBuffer) -> None:
        record = self._records[rank]
        chunk_bytes = record["chunk"]
        memory = buffer.memory[: min(chunk_bytes, record["bytes"] - index * chunk_bytes)]
        number, offset = stripes.locate(index, chunk_bytes, len(files))
        file = files[number]
        try:
            file.read(memory, offset)
        except OSError as error:
            if error.errno == errno.EIO:
                raise DamagedCheckpointError(f"{file.path.name}: {error.strerror}") from None
            raise
        if checksum(memory) != record["checksums"][index]:
            raise DamagedCheckpointError(
                f"{file.path.name} fails its checksum from byte {offset:,}"
            )
