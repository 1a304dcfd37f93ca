"""Saves and loads any engine's state, through its `Source`."""

import atexit
import ctypes
import queue
import sys
import threading
import time
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from shardbench.checkpointing import json_values, pretrained, randomness, restoring, threads
from shardbench.checkpointing.direct import buffer_memory, manifest
from shardbench.checkpointing.direct.background_save import Save
from shardbench.checkpointing.direct.reader import Reader
from shardbench.checkpointing.direct.store import Store, check_tag
from shardbench.checkpointing.direct.transfers import Transfers
from shardbench.checkpointing.peers import Peers
from shardbench.checkpointing.state import Source
from shardbench.checkpointing.writer import Writer
from shardbench.system.errors import CheckpointError, DamagedCheckpointError
from shardbench.system.files import local_path


class Loaded(NamedTuple):
    path: Path
    extra: dict[str, Any]
    damaged: list[str]
    """Why each newer checkpoint was passed over."""
    header: dict[str, Any]
    extras: list[dict[str, Any]]
    """The `extra` of each rank that saved."""


class Checkpointer:
    """Runs one save at a time in a background thread. Every rank makes every call."""

    def __init__(
        self,
        source: Source,
        memory: int | None = None,
        keep: int | None = None,
        timeout: float = 1800,
        store: type[Store] = Store,
    ) -> None:
        """A wait fails after `timeout` seconds in which nothing was written."""
        if keep is not None and keep < 1:
            raise ValueError(f"keep is {keep}. Valid: 1 or more, or None for all")
        self._peers = Peers(timeout)
        limit = buffer_memory.limit(memory, source.size(), self._peers)
        self.transfers = Transfers(source.device, limit)
        self.last: Save | None = None
        self._source, self._store, self._timeout = source, store(keep), timeout
        self._saves: queue.Queue[Callable[[], None] | None] = queue.Queue()
        self._thread = threads.start(self._serve, "checkpoint", source.device)
        atexit.register(self._wait_at_exit)

    def _wait_at_exit(self) -> None:
        try:
            self.wait()
        except CheckpointError as error:
            print(f"shardbench: the last checkpoint is lost: {error}", file=sys.stderr, flush=True)
            _fail_the_process()

    def _serve(self) -> None:
        while run := self._saves.get():  # `close` sends None
            run()

    def reserve(self) -> None:
        self.transfers.reserve(self._source.size())

    def save(
        self,
        root: Path,
        tag: str,
        extra: dict[str, Any],
        is_latest: bool = True,
        with_frozen: bool = True,
    ) -> None:
        """Waits for the save before it, starts this one and returns."""
        root = local_path(root)
        self.wait()
        check_tag(tag)
        try:
            save = Save(self._source, self.transfers, self._peers, extra, with_frozen)
        except CheckpointError as error:
            self._peers.report_failure(error)  # or the other ranks' saves would wait for ours
            raise
        self.last = save
        self._saves.put(partial(save.run, root.absolute(), tag, is_latest, self._store))
        if self._source.transient:
            self.before_update()

    def before_update(self) -> None:
        """Returns once the last save no longer reads the engine's tensors."""
        if self.last:
            self._await(self.last.snapshot_taken)

    def wait(self) -> None:
        """Returns once the last save is durable, or raises why it is not, on every rank."""
        if save := self.last:
            self._await(save.ended)
            failure, save.failure = save.failure, None  # it is raised only once
            if failure:
                raise failure

    def _await(self, event: threading.Event) -> None:
        while not event.wait(min(1, self._timeout)):
            if not self._thread.is_alive():
                raise CheckpointError("the background writer has died")
            if time.monotonic() - self.transfers.last_progress > self._timeout:
                raise CheckpointError(
                    f"the checkpoint has made no progress for {self._timeout:g} s"
                )

    def load(
        self, root: Path, tag: str | None = None, weights_only: bool = False, strict: bool = True
    ) -> Loaded | None:
        """The newest checkpoint that is whole, or the one with `tag`. None if there is none.

        Without `strict`, tensors that only the model or only the checkpoint has are passed over.
        """
        return self._first_whole(root, tag, partial(self._fill, weights_only, strict))

    def peek(self, root: Path, tag: str | None) -> Loaded | None:
        """What `load` would return, without reading or changing any tensor."""
        return self._first_whole(root, tag, lambda _reader: None)

    def _first_whole(
        self, root: Path, tag: str | None, use: Callable[[Reader], None]
    ) -> Loaded | None:
        root = local_path(root)
        self.wait()

        def candidates() -> list[str]:
            return [str(entry.path.absolute()) for entry in self._store.candidates(root, tag)]

        # Rank 0 lists them, so that all ranks try the same ones in the same order.
        paths = self._peers.run_on_first(candidates)
        damaged: list[str] = []
        for path in map(Path, paths):
            try:
                records = self._peers.run_on_first(partial(manifest.read, path))
                use(Reader(path, records))
                extras = [record["extra"] for record in records]
                return Loaded(path, self._own(extras), damaged, records[0]["header"], extras)
            except DamagedCheckpointError as error:
                damaged.append(f"{path} is damaged: {error}")
                if self._peers.rank == 0:
                    print(f"shardbench: {damaged[-1]}", file=sys.stderr, flush=True)
            except CheckpointError as error:
                raise CheckpointError(f"cannot load {path}: {error}") from error
        if damaged:
            older = "" if tag else f"No older one is left in {root}. "
            raise DamagedCheckpointError(
                f"{'; '.join(damaged)}. {older}The model may hold a part of it"
            )
        return None

    def _fill(self, weights_only: bool, strict: bool, reader: Reader) -> None:
        peers, source, records = self._peers, self._source, reader.records
        header = records[0]["header"]
        if not weights_only:
            peers.run_on_first(partial(restoring.require_the_same_groups, header, source))
        transfers = self.transfers
        if reader.chunk_bytes > transfers.chunk_bytes:  # it was saved with more memory
            transfers = Transfers(source.device, 2 * reader.chunk_bytes, reader.chunk_bytes)
        read = partial(reader.read, transfers)
        fill = partial(restoring.fill, source, reader.catalogue, read, weights_only, strict)
        try:
            names = peers.run_on_all(fill)
        except CheckpointError as error:
            if strict and not reader.has_frozen and not isinstance(error, DamagedCheckpointError):
                advice = "It was saved without frozen weights, and needs load_module_strict=False"
                raise CheckpointError(f"{error}. {advice}") from error
            raise
        finally:
            if transfers is not self.transfers:
                transfers.close()
        if strict:
            restoring.require_the_same_names(reader.catalogue, names)
        if peers.rank == 0:
            pretrained.warn_of_other_scaling(header, source)
        if not weights_only:
            source.restore(header)
            randomness.restore([record["random"] for record in records], peers.rank, source.device)

    def _own(self, extras: list[dict[str, Any]]) -> dict[str, Any]:
        """On another number of ranks none is this rank's own, so all take rank 0's."""
        peers = self._peers
        if len(extras) == peers.count:
            return extras[peers.rank]
        if len(set(map(json_values.dumps, extras))) > 1:
            warnings.warn(
                f"each of the {len(extras)} rank(s) that saved had its own client state, and all "
                f"{peers.count} that load get rank 0's. The saver's `client_states` has them all",
                stacklevel=2,
            )
        return extras[0]

    def close(self) -> None:
        atexit.unregister(self._wait_at_exit)
        self.wait()
        self._saves.put(None)
        self._thread.join()
        self.transfers.close()


def _fail_the_process() -> None:
    """Makes the exit status 1, once Python has run its other exit handlers and flushed its files.

    An exit handler cannot set the status in Python, so the C library is told to call `_exit(1)`.
    """
    libc = ctypes.CDLL(None)
    libc["__cxa_atexit"](libc["_exit"], ctypes.c_void_p(1), None)


class DirectWriter(Writer):
    """The checkpointer, as a job's writer."""

    background = True

    def __init__(self, source: Source, memory: int | None, keep: int | None = None) -> None:
        self._checkpointer = Checkpointer(source, memory, keep)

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
