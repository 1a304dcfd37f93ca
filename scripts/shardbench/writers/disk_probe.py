"""Writes and reads files as fast as the disk allows."""

import contextlib
import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch

from shardbench.training.checkpointing import pinned
from shardbench.training.checkpointing.direct.transfers import ALIGNMENT, THREADS, File

_LARGEST_BLOCK = 1 << 24


class ProbeFiles:
    """Large aligned blocks from several threads, with direct I/O where the file system has it.

    Each thread has a file of its own: buffered writes to one file take turns, and a parallel file
    system may keep a file on one server.
    """

    def __init__(self, folder: Path, size: int) -> None:
        self._paths = [folder / f"probe-{thread}" for thread in range(THREADS)]
        block = min(_LARGEST_BLOCK, size // THREADS)
        self._block = max(ALIGNMENT, block // ALIGNMENT * ALIGNMENT)
        self._file_size = max(1, size // THREADS // self._block) * self._block
        self.size = THREADS * self._file_size
        # The direct writer's kind of memory. From small pages a request breaks into many pieces,
        # which halves the speed of a virtual disk.
        memory, _ = pinned.allocate(THREADS * self._block, torch.device("cpu"))
        starts = range(0, len(memory), self._block)
        self._buffers = [memory[start : start + self._block] for start in starts]
        for buffer in self._buffers:
            buffer[:] = os.urandom(self._block)  # which a file system cannot compress
        self.direct = True
        """False once the file system has refused direct I/O."""

    def write(self) -> None:
        """Writes new files and flushes them."""
        self._transfer(os.O_WRONLY | os.O_CREAT | os.O_EXCL)

    def read(self) -> None:
        self._transfer(os.O_RDONLY)

    def remove(self) -> None:
        for path in self._paths:
            path.unlink(missing_ok=True)

    def _transfer(self, flags: int) -> None:
        is_write = flags & os.O_WRONLY

        def transfer_file(path: Path, buffer: memoryview) -> bool:
            with contextlib.closing(File(path, flags)) as file:
                if is_write and file.direct:
                    # A direct write that extends a file also has to record the new size.
                    file.resize(self._file_size)
                transfer = file.write if is_write else file.read
                for offset in range(0, self._file_size, self._block):
                    transfer(buffer, offset)
                if is_write:
                    file.flush()
                return file.direct

        with ThreadPoolExecutor(THREADS) as pool:
            self.direct &= all(list(pool.map(transfer_file, self._paths, self._buffers)))
