"""The reused host buffers through which every byte passes, and the threads that serve the disk."""

import contextlib
import errno
import os
import queue
import threading
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
import xxhash

from shardbench.system.errors import CheckpointError
from shardbench.training.checkpointing import pinned, threads

ALIGNMENT = 1 << 12  # direct I/O needs addresses, offsets and lengths in whole blocks
THREADS = 8
_CHECKSUM_THREADS = 4
_LARGEST_CHUNK = 1 << 25


class HostBuffer(NamedTuple):
    """The same bytes, as the disk's calls take them and as torch does."""

    memory: memoryview
    tensor: torch.Tensor


def aligned(size: int) -> int:
    """Rounds up to a whole block."""
    return (size + ALIGNMENT - 1) // ALIGNMENT * ALIGNMENT


def checksum(data: bytes | memoryview) -> str:
    digest = xxhash.xxh3_64()
    digest.update(data)  # this form lets other threads run
    return digest.hexdigest()


Work = Callable[[], object]
_Tasks = queue.Queue[Work | None]


def _serve(tasks: _Tasks) -> None:
    while task := tasks.get():  # `close` sends None
        task()
        del task  # it may hold the engine's tensors
        tasks.task_done()


class DiskTransfers:
    """Buffers are made as they are needed, up to `limit` bytes, and pinned if there is a GPU."""

    def __init__(self, device: torch.device, limit: int, chunk_bytes: int | None = None) -> None:
        self.device = device
        blocks = max(1, min(_LARGEST_CHUNK, limit // 16) // ALIGNMENT)
        self.chunk_bytes = chunk_bytes or blocks * ALIGNMENT
        self.last_progress = time.monotonic()
        self.max_buffers = max(1, limit // self.chunk_bytes)
        self._buffers: list[HostBuffer] = []
        self._free: queue.LifoQueue[HostBuffer] = queue.LifoQueue()
        self._lanes = [_Tasks() for _ in range(THREADS)]
        self._side_tasks = _Tasks()
        self._failures: list[BaseException] = []
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None
        # Started now, since no thread can start while a save finishes at exit.
        self._threads = {
            threads.start(partial(_serve, tasks), "checkpoint-io", device): tasks
            for tasks in (*self._lanes, *[self._side_tasks] * _CHECKSUM_THREADS)
        }

    @property
    def allocated_bytes(self) -> int:
        """The bytes of all buffers so far."""
        return len(self._buffers) * self.chunk_bytes

    def reserve(self, size: int) -> None:
        while self.allocated_bytes < size and len(self._buffers) < self.max_buffers:
            self._free.put(self._allocate())

    def _allocate(self) -> HostBuffer:
        self._buffers.append(HostBuffer(*pinned.allocate(self.chunk_bytes, self.device)))
        return self._buffers[-1]

    def take(self, max_buffers: int | None = None) -> HostBuffer:
        """A free buffer, which `submit` gives back.

        If there is none it makes one, or waits for one once there are `max_buffers`, or as many
        as the limit allows.
        """
        if self._failures:
            raise self._failures[0]
        allowed = min(max_buffers or self.max_buffers, self.max_buffers)
        if self._free.empty() and len(self._buffers) < allowed:
            return self._allocate()
        return self._free.get()

    def give_back(self, buffer: HostBuffer) -> None:
        """For a buffer that did not go to `submit`."""
        self._free.put(buffer)

    def submit(
        self, chunk: int, buffer: HostBuffer | None, work: Work, beside: Work | None = None
    ) -> None:
        """A thread runs `work`, and another `beside`, unless a task has failed. The last of the two
        to end frees the buffer.

        Chunks are dealt to the threads as they are to the files, so that no thread waits for
        another's lock on a file.
        """
        first_to_end = threading.Lock()

        def task(function: Work) -> None:
            try:
                if not self._failures:
                    function()
            except BaseException as error:
                self._failures.append(error)
            self.last_progress = time.monotonic()
            is_last = beside is None or not first_to_end.acquire(blocking=False)
            if buffer and is_last:
                self._free.put(buffer)

        self._lanes[chunk % THREADS].put(partial(task, work))
        if beside:
            self._side_tasks.put(partial(task, beside))

    @contextlib.contextmanager
    def all_done(self) -> Iterator[None]:
        """On leaving, no task runs any more. The first that failed raises its error."""
        try:
            yield
        finally:
            for tasks in (*self._lanes, self._side_tasks):
                tasks.join()
            failures, self._failures = self._failures, []
        if failures:
            raise failures[0]

    @contextlib.contextmanager
    def side_stream(self, after: Any = None) -> Iterator[None]:
        """Copies go beside training, and start once the device has passed the event `after`."""
        if not self._stream:
            yield
            return
        if after:
            self._stream.wait_event(after)
        with torch.cuda.stream(self._stream):
            yield

    def record_event(self) -> Any:
        """An event at the present end of this thread's stream, or None without a GPU."""
        if not self._stream:
            return None
        event = torch.cuda.Event(blocking=True)  # a thread that waits for it sleeps, not spins
        return torch.cuda.current_stream(self.device).record_event(event)

    def synchronize(self) -> None:
        """Waits for all that is in this thread's stream so far."""
        if event := self.record_event():
            event.synchronize()

    def close(self) -> None:
        for tasks in self._threads.values():
            tasks.put(None)
        for thread in self._threads:
            thread.join()
        for buffer in self._buffers:
            pinned.release(buffer.tensor, self.device)
        self._buffers, self._free = [], queue.LifoQueue()


class File:
    """A file that is read and written with direct I/O, or buffered where that is refused."""

    def __init__(self, path: Path, flags: int) -> None:
        self.path = path
        self._buffered = os.open(path, flags, 0o666)
        reopen_flags = flags & ~(os.O_CREAT | os.O_EXCL)  # it exists by now
        try:
            self._direct = os.open(path, reopen_flags | os.O_DIRECT)
        except OSError:
            self._direct = os.dup(self._buffered)
            self.direct = False
        else:
            self.direct = True

    def _transfer(self, call: Callable[..., int], memory: memoryview, offset: int) -> None:
        done = 0
        while done < len(memory):
            # After a short transfer the rest may not be aligned.
            direct = self.direct and done % ALIGNMENT == 0
            descriptor = self._direct if direct else self._buffered
            try:
                count = call(descriptor, [memory[done:]], offset + done)
            except OSError as error:
                if not direct or error.errno not in (errno.EINVAL, errno.EFAULT):
                    raise OSError(error.errno, error.strerror, str(self.path)) from None
                self.direct = False  # some accept the flag, and refuse the transfer
                continue
            if not count:
                raise CheckpointError(f"{self.path} ends at byte {offset + done}")
            done += count

    def write(self, memory: memoryview, offset: int) -> None:
        self._transfer(os.pwritev, memory, offset)

    def read(self, memory: memoryview, offset: int) -> None:
        self._transfer(os.preadv, memory, offset)

    def resize(self, size: int) -> None:
        os.ftruncate(self._buffered, size)

    def flush(self) -> None:
        os.fsync(self._buffered)

    def close(self) -> None:
        os.close(self._direct)
        os.close(self._buffered)
