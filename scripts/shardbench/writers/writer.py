"""What a job asks of a checkpoint writer, and the direct writer in that form."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from shardbench.system.errors import CheckpointError
from shardbench.training.checkpointing.direct.checkpointer import Checkpointer
from shardbench.training.checkpointing.state import Source


class Writer:
    """Every rank makes every call. A save includes the state of the random number generators."""

    background = False
    """Whether `save` returns before the files are written."""
    blocked_seconds = 0.0
    """How long in all training has waited for this writer outside `save`."""

    def reserve(self) -> None:
        """Does the one-time work of the first save ahead of it, such as allocating buffers."""

    def save(self, folder: Path, extra: dict[str, Any]) -> None:
        """Returns when training may go on, which can be before the data is durable."""
        raise NotImplementedError

    def before_update(self) -> None:
        """The engine calls it before it changes weights or optimizer state."""

    def wait_as_an_update_would(self) -> None:
        """Stands in for the next update, where none follows the save."""
        self.before_update()

    def wait(self) -> None:
        """Returns once all ranks' files are written. Any thread may call it."""

    def convert(self, folder: Path) -> bool:
        """Prepares a checkpoint for another number of ranks. False if it needs nothing."""
        return False

    def load(self, folder: Path) -> dict[str, Any]:
        """Returns the `extra` that was saved."""
        raise NotImplementedError

    def in_force(self) -> dict[str, object]:
        """Columns of the run's row, read back from the writer."""
        raise NotImplementedError

    def close(self) -> None:
        pass

    @contextmanager
    def blocking(self) -> Iterator[None]:
        """The time spent inside it counts towards `blocked_seconds`."""
        start = time.perf_counter()
        try:
            yield
        finally:
            self.blocked_seconds += time.perf_counter() - start


class DirectWriter(Writer):
    background = True

    def __init__(self, source: Source, memory: int | None) -> None:
        self._checkpointer = Checkpointer(source, memory)

    def reserve(self) -> None:
        self._checkpointer.reserve()

    def save(self, folder: Path, extra: dict[str, Any]) -> None:
        self._checkpointer.save(folder, f"step-{extra['step']}", extra)

    def before_update(self) -> None:
        with self.blocking():
            self._checkpointer.before_update()

    def wait(self) -> None:
        self._checkpointer.wait()

    def load(self, folder: Path) -> dict[str, Any]:
        loaded = self._checkpointer.load(folder)
        if loaded is None:
            raise CheckpointError(f"{folder} holds no checkpoint")
        return loaded.extra

    def in_force(self) -> dict[str, object]:
        save, held = self._checkpointer.last, self._checkpointer.transfers.allocated_bytes
        io = None
        if save and save.direct is not None:
            io = "direct" if save.direct else "buffered"
        return {"writer": "direct", "writer_io": io, "writer_host_bytes": held}

    def close(self) -> None:
        self._checkpointer.close()
