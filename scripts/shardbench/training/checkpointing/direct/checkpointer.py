"""Saves and loads any engine's state, through its `Source`."""

import contextlib
import socket
import warnings
import weakref
from collections.abc import Callable, Container, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import psutil
from torch import Tensor

from shardbench.system import host, sizes
from shardbench.system.errors import CheckpointError, DamagedCheckpointError
from shardbench.system.files import local_path
from shardbench.training.checkpointing import json_values, randomness, restoring
from shardbench.training.checkpointing.direct import manifest, stock, store
from shardbench.training.checkpointing.direct.background_save import Save, SaveContents, Worker
from shardbench.training.checkpointing.direct.reader import Reader
from shardbench.training.checkpointing.direct.store import Store, check_tag, say
from shardbench.training.checkpointing.direct.transfers import DiskTransfers
from shardbench.training.checkpointing.fitting import Fit
from shardbench.training.checkpointing.peers import Peers
from shardbench.training.checkpointing.state import WEIGHT, Piece, Source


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
        """`memory` bounds each rank's host buffers.

        A wait fails after `timeout` seconds in which nothing was written.
        """
        if keep is not None and keep < 1:
            raise ValueError(f"keep is {keep}. Valid: 1 or more, or None for all")
        self.peers = Peers(timeout)
        limit = _buffer_limit(memory, source.size(), self.peers)
        self.transfers = DiskTransfers(source.device, limit)
        self.on_close: list[Callable[[], object]] = []
        self.source, self._store = source, store(keep)
        self._worker = Worker(self.transfers, timeout)
        # The worker's own, so that a hook which holds one does not keep us alive.
        self.before_update, self.wait = self._worker.before_update, self._worker.wait
        weakref.finalize(self, self._worker.stop).atexit = False

    @property
    def last(self) -> Save | None:
        return self._worker.last

    def forget_last(self) -> None:
        """For a caller that saves in another way this time."""
        self.wait()
        self._worker.last = None

    def reserve(self) -> None:
        self.transfers.reserve(self.source.size())

    def _begin(self, root: Path) -> Path:
        root = local_path(root)
        if self._worker.is_stopped:
            raise CheckpointError("this writer is closed")
        self.wait()
        return root

    def save(
        self,
        root: Path,
        tag: str,
        extra: dict[str, Any],
        is_latest: bool = True,
        with_frozen: bool = True,
    ) -> None:
        """Waits for the save before it, and starts one of the state as it is now."""
        root = self._begin(root)
        check_tag(tag)
        try:
            contents = self._contents(extra, with_frozen)
            save = Save(self.source, self.transfers, self.peers, contents)
        except Exception as error:
            self.peers.report_failure(error)  # or the other ranks' saves would wait for ours
            raise
        self._worker.start(save, partial(save.run, root.absolute(), tag, is_latest, self._store))

    def _contents(self, extra: dict[str, Any], with_frozen: bool) -> SaveContents:
        return SaveContents(
            extra, self.source.header() if self.peers.rank == 0 else None, with_frozen
        )

    def load(
        self,
        root: Path,
        tag: str | None = None,
        weights_only: bool = False,
        strict: bool = True,
        kept: Container[str] = (),
    ) -> Loaded | None:
        """The newest checkpoint that is intact, or the one with `tag`. None if there is none.

        Nothing changes until all of it is known to fit and to be intact. `Fit` has the options.
        The weights and buffers that `kept` names stay as they are, and get their optimizer state.
        """
        return self._first_intact(root, tag, partial(self._load, weights_only, strict, kept))

    def check(
        self, root: Path, tag: str | None = None, weights_only: bool = False, strict: bool = True
    ) -> Loaded | None:
        """What `load` would return or raise, without changing anything."""

        def check(reader: Reader) -> None:
            with self._verified(reader, weights_only, strict):
                pass

        return self._first_intact(root, tag, check)

    def peek(self, root: Path, tag: str | None) -> Loaded | None:
        """What `load` would return, without looking at any tensor."""
        return self._first_intact(root, tag, lambda _reader: None)

    def _candidates(self, root: Path, tag: str | None) -> list[str]:
        """The folders to try, in order."""
        store.refuse_other_places(root)
        named = root if tag is None else root / tag
        if store.is_checkpoint(named) and not store.parse(named):  # a copy, or a link
            return [str(named.absolute())]
        if store.is_checkpoint(root):
            is_asked_for = manifest.body_of(root)["tag"] == tag
            return [str(root.absolute())] if is_asked_for else []
        found = self._store.candidates(root, tag)
        if tag is None:
            store.report_passed_over(root, found, self._store.is_shared)
        return [str(entry.path.absolute()) for entry in found]

    def _first_intact(
        self, root: Path, tag: str | None, use: Callable[[Reader], None]
    ) -> Loaded | None:

        def unpack(records: list[dict[str, Any]]) -> None:
            records[0]["header"] = stock.unpack(records[0]["header"])
            for record in records:
                record["extra"] = stock.unpack(record["extra"])

        root = self._begin(root)
        # Rank 0 lists them, so that all ranks try the same ones in the same order.
        paths = self.peers.run_on_first(partial(self._candidates, root, tag))
        damaged: list[str] = []
        for path in map(Path, paths):
            try:
                records = self.peers.run_on_first(partial(manifest.read, path))
                self.peers.run_on_all(partial(unpack, records))
                use(Reader(path, records))
            except DamagedCheckpointError as error:
                damaged.append(f"{path} is damaged: {error}")
                if self.peers.rank == 0:
                    say(damaged[-1])
            except CheckpointError as error:
                raise CheckpointError(f"cannot load {path}: {error}") from error
            else:
                if damaged and self.peers.rank == 0:
                    say(f"going on from the older {path}")
                extras = [record["extra"] for record in records]
                return Loaded(path, self._own(extras), damaged, records[0]["header"], extras)
        if damaged:
            older = "" if tag else f"No older one is left in {root}. "
            raise DamagedCheckpointError(f"{'; '.join(damaged)}. {older}Nothing was loaded")
        return None

    @contextlib.contextmanager
    def _verified(
        self, reader: Reader, weights_only: bool, strict: bool
    ) -> Iterator[tuple[restoring.Read, Callable[[], None]]]:
        """Yields how to read pieces, and how to load what torch.save wrote."""
        peers, source, transfers = self.peers, self.source, self.transfers
        load_stock_state = self._read_stock_state(reader, weights_only, strict)
        fit = Fit(reader.records, weights_only, strict)
        fit.require(source, peers)
        with contextlib.ExitStack() as stack:
            if reader.chunk_bytes > transfers.chunk_bytes:  # it was saved with more memory
                transfers = DiskTransfers(source.device, 2 * reader.chunk_bytes, reader.chunk_bytes)
                stack.callback(transfers.close)
            stack.enter_context(reader.holding(transfers))
            peers.run_on_all(partial(reader.verify, transfers, fit.wanted, source.size()))
            yield partial(reader.read, transfers), load_stock_state

    def _read_stock_state(
        self, reader: Reader, weights_only: bool, strict: bool
    ) -> Callable[[], None]:
        """Checks it, and returns what loads it."""
        parts = reader.records[0]["header"].get("stock", {})
        if parts.get("tensors") or (parts.get("optimizer") and not weights_only):
            raise CheckpointError("torch.save wrote a part of it, which only a Saver can load")
        return lambda: None

    def _load(self, weights_only: bool, strict: bool, kept: Container[str], reader: Reader) -> None:
        peers, source, records = self.peers, self.source, reader.records
        header = records[0]["header"]
        with self._verified(reader, weights_only, strict) as (read, load_stock_state):
            self._try_small_state(None if weights_only else header, load_stock_state)

            def others(pieces: list[Piece]) -> None:
                read([own for own in pieces if own.kind != WEIGHT or own.name not in kept])

            fill = partial(restoring.fill, source, reader.catalogue, others, weights_only, strict)
            try:
                peers.run_on_all(fill)
            except CheckpointError as error:
                raise CheckpointError(
                    f"{error}. That began after it was checked, so the model holds a part of it"
                ) from error
        if not weights_only:
            source.restore(header)  # again, since a module's extra state may follow its weights
            randomness.restore([record["random"] for record in records], peers.rank, source.device)

    def _try_small_state(
        self, header: Mapping[str, Any] | None, load_stock_state: Callable[[], None]
    ) -> None:
        """A scheduler, a module or an optimizer may refuse its state, and only trying tells."""
        if header is None:
            self.peers.run_on_all(load_stock_state)
            return
        before = _copy_of_containers(self.source.header())
        try:
            self.peers.run_on_all(partial(self.source.restore, _copy_of_containers(header)))
            self.peers.run_on_all(load_stock_state)
        except CheckpointError:
            self.source.restore(before)
            raise

    def _own(self, extras: list[dict[str, Any]]) -> dict[str, Any]:
        """On another number of ranks none is this rank's own, so all take rank 0's."""
        peers = self.peers
        if len(extras) == peers.count:
            return extras[peers.rank]
        if any(map(json_values.why_not, extras)) or len(set(map(json_values.dumps, extras))) > 1:
            warnings.warn(
                f"each of the {len(extras)} rank(s) that saved had its own client state, and all "
                f"{peers.count} that load get rank 0's. The saver's `client_states` has them all",
                stacklevel=2,
            )
        return extras[0]

    def close(self) -> None:
        """Waits for the last save, and then gives up the threads, the buffers and the hooks."""
        try:
            self.wait()
        finally:
            self._worker.stop()
            while self.on_close:
                self.on_close.pop()()


def memory_in_bytes(memory: int | str | None) -> int | None:
    """A user's `memory`, which is a number or text such as "8GiB"."""
    return None if memory is None else sizes.in_bytes(memory)


def _buffer_limit(asked: int | None, state_bytes: int, peers: Peers) -> int:
    """By default the ranks on a node share a quarter of its memory, or of its Slurm job's."""
    name = socket.gethostname()
    ranks = peers.gather(name).count(name)  # not every launcher says how many share a node
    available = min(host.memory(), psutil.virtual_memory().available)

    def check() -> None:
        needed = ranks * min(asked or 0, state_bytes)
        if needed > available:
            raise CheckpointError(
                f"the buffers of {ranks} rank(s) need {needed / 1e9:.1f} GB of {name}'s memory, "
                f"and {available / 1e9:.1f} GB are free. Give the writer a lower `memory`"
            )

    peers.run_on_all(check)
    return asked or min(host.memory() // 4, available // 2) // ranks


def _copy_of_containers(value: Any) -> Any:
    """A scheduler may empty the state that it is given. Other objects stay the ones they are."""
    if type(value) is dict:
        return {key: _copy_of_containers(item) for key, item in value.items()}
    if type(value) is list:
        return list(map(_copy_of_containers, value))
    return value.detach().clone() if isinstance(value, Tensor) else value
