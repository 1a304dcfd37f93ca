"""A rank's data, dealt out over several files a chunk at a time.

Buffered writes to one file take turns, and Lustre by default keeps a file on one server.
"""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from shardbench.training.checkpointing.direct.transfers import THREADS, File, aligned

MOST_FILES = THREADS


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


class Output:
    """The files of a save. Each is made when its first chunk is due."""

    def __init__(self, folder: Path, rank: int, chunk_bytes: int, expected_bytes: int) -> None:
        self.files: list[File] = []
        self._folder, self._rank, self._chunk_bytes = folder, rank, chunk_bytes
        # Direct writes that extend a file take turns; writes inside it run side by side.
        self._room = max(sizes(expected_bytes, chunk_bytes))
        self._add_file()

    def _add_file(self) -> None:
        name = path(self._folder, self._rank, len(self.files))
        self.files.append(File(name, os.O_WRONLY | os.O_CREAT | os.O_EXCL))
        self.files[-1].resize(self._room)

    def place(self, chunk: int) -> tuple[File, int]:
        """Where the chunk goes. Ask for the chunks in order, from one thread."""
        index, offset = locate(chunk, self._chunk_bytes, MOST_FILES)
        if index == len(self.files):
            self._add_file()
        return self.files[index], offset

    def trim(self, total: int) -> list[int]:
        """Gives the files their final sizes, and returns those."""
        final = sizes(total, self._chunk_bytes)
        for file, size in zip(self.files, final, strict=True):
            file.resize(size)
        return final

    def close(self) -> None:
        for file in self.files:
            file.close()


@contextmanager
def opened(folder: Path, rank: int, count: int) -> Iterator[list[File]]:
    """A rank's files, for reading."""
    with ExitStack() as stack:
        files = []
        for index in range(count):
            files.append(File(path(folder, rank, index), os.O_RDONLY))
            stack.callback(files[-1].close)
        yield files
