"""Writes and reads files as fast as the disk allows."""

import errno
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch

from shardbench.training.checkpointing import pinned

_ALIGNMENT = 1 << 12
_LARGEST_BLOCK = 1 << 24
_THREADS = 8


class ProbeFiles:
    """Large aligned blocks from several threads, with direct I/O where the file system has it.

    Each thread has a file of its own: buffered writes to one file take turns, and a parallel file
    system may keep a file on one server.
    """

    def __init__(self, folder: Path, size: int) -> None:
        self._paths = [folder / f"probe-{thread}" for thread in range(_THREADS)]
        block = min(_LARGEST_BLOCK, size // _THREADS)
        self._block = max(_ALIGNMENT, block // _ALIGNMENT * _ALIGNMENT)
        self._file_size = max(1, size // _THREADS // self._block) * self._block
        self.size = _THREADS * self._file_size
        # The direct writer's kind of memory. From small pages a request breaks into many pieces,
        # which halves the speed of a virtual disk.
        memory, _ = pinned.allocate(_THREADS * self._block, torch.device("cpu"))
        starts = range(0, len(memory), self._block)
        self._buffers = [memory[start : start + self._block] for start in starts]
        for buffer in self._buffers:
            buffer[:] = os.urandom(self._block)  # which a file system cannot compress
        self.direct = _allows_direct(self._paths[0], self._buffers[0])

    def write(self) -> None:
        """Writes new files and flushes them."""
        self._transfer(os.O_WRONLY | os.O_CREAT | os.O_EXCL, os.pwritev)

    def read(self) -> None:
        self._transfer(os.O_RDONLY, os.preadv)

    def remove(self) -> None:
        for path in self._paths:
            path.unlink(missing_ok=True)

    def _transfer(self, flags: int, call: Callable[[int, list[memoryview], int], int]) -> None:
        is_write = flags & os.O_WRONLY
        if self.direct:
            flags |= os.O_DIRECT

        def transfer_file(path: Path, buffer: memoryview) -> None:
            descriptor = os.open(path, flags, 0o600)
            try:
                if is_write and self.direct:
                    # A direct write that extends a file also has to record the new size.
                    os.ftruncate(descriptor, self._file_size)
                for offset in range(0, self._file_size, self._block):
                    if call(descriptor, [buffer], offset) != self._block:
                        raise OSError(errno.EIO, "short transfer; is the disk full?", str(path))
                if is_write:
                    os.fsync(descriptor)
            finally:
                os.close(descriptor)

        with ThreadPoolExecutor(_THREADS) as pool:
            list(pool.map(transfer_file, self._paths, self._buffers))


def _allows_direct(path: Path, block: memoryview) -> bool:
    """Tries a write, since some file systems accept O_DIRECT and then refuse the transfer."""
    try:
        descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_DIRECT, 0o600)
        with open(descriptor, "wb", buffering=0) as file:
            file.write(block)
    except OSError as error:
        if error.errno != errno.EINVAL:
            raise
        return False
    finally:
        path.unlink(missing_ok=True)
    return True
