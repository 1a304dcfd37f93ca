"""Saves and loads any engine's state, through its `Source`."""

import contextlib
import socket
import warnings
import weakref
from collections.abc import Callable, Container
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import psutil
from torch import Tensor

from shardbench.system import host, sizes
from shardbench.system.errors import CheckpointError, DamagedCheckpointError
from shardbench.system.files import local_path
from shardbench.training.checkpointing import (
    fitting,
    json_values,
    pretrained,
    randomness,
    restoring,
)
from shardbench.training.checkpointing.direct import manifest, stock
from shardbench.training.checkpointing.direct.background_save import Save, SaveContents, Worker
from shardbench.training.checkpointing.direct.manifest import Records
from shardbench.training.checkpointing.direct.reader import Reader
from shardbench.training.checkpointing.direct.store import Store, check_tag, say
from shardbench.training.checkpointing.direct.transfers import DiskTransfers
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
        node, state_bytes = socket.gethostname(), source.size()
        ranks = self.peers.gather(node).count(node)  # not every launcher says how many share it
        available = min(host.memory(), psutil.virtual_memory().available)

        def check_memory() -> None:
            needed = ranks * min(memory or 0, state_bytes)
            if needed > available:
                raise CheckpointError(
                    f"the buffers of {ranks} rank(s) need {needed / 1e9:.1f} GB of {node}'s memory,"
                    f" and {available / 1e9:.1f} GB are free. Give the writer a lower `memory`"
                )

        self.peers.run_on_all(check_memory)
        # By default the ranks on a node share a quarter of its memory, or of its Slurm job's.
        limit = memory or min(host.memory() // 4, available // 2) // ranks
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
        header = self.source.header() if self.peers.rank == 0 else None
        return SaveContents(extra, header, with_frozen)

    def load(
        self,
        root: Path,
        tag: str | None = None,
        weights_only: bool = False,
        strict: bool = True,
        kept: Container[str] = (),
    ) -> Loaded | None:
        """The newest checkpoint that is intact, or the one with `tag`. None if there is none.

        Nothing changes until all of it is known to fit and to be intact. fitting.py has the
        options. The weights and buffers in `kept` stay as they are, and get their optimizer state.
        """
        return self._first_intact(root, tag, partial(self._load, weights_only, strict, kept))

    def peek(self, root: Path, tag: str | None) -> Loaded | None:
        """What `load` would return, without looking at any tensor."""
        return self._first_intact(root, tag, lambda _folder, _records: None)

    def _first_intact(
        self, root: Path, tag: str | None, use: Callable[[Path, Records], None]
    ) -> Loaded | None:
        def unpack(records: Records) -> None:
            records[0]["header"] = stock.unpack(records[0]["header"])
            for record in records:
                record["extra"] = stock.unpack(record["extra"])

        root, peers = self._begin(root), self.peers
        damaged: list[str] = []
        # Rank 0 lists them, so that all ranks try the same ones in the same order.
        for path in map(Path, peers.run_on_first(partial(self._store.folders_to_try, root, tag))):
            try:
                records = peers.run_on_first(partial(manifest.read, path))
                peers.run_on_all(partial(unpack, records))
                use(path, records)
                break
            except DamagedCheckpointError as error:
                damaged.append(f"{path} is damaged: {error}")
                if peers.rank == 0:
                    say(damaged[-1])
            except CheckpointError as error:
                raise CheckpointError(f"cannot load {path}: {error}") from error
        else:
            if not damaged:
                return None
            older = "" if tag else f"No older one is left in {root}. "
            raise DamagedCheckpointError(f"{'; '.join(damaged)}. {older}Nothing was loaded")
        if damaged and peers.rank == 0:
            say(f"going on from the older {path}")

        extras = [record["extra"] for record in records]
        if len(extras) == peers.count:
            return Loaded(path, extras[peers.rank], damaged, records[0]["header"], extras)
        # On another number of ranks none is this rank's own, so all take rank 0's.
        if any(map(json_values.why_not, extras)) or len(set(map(json_values.dumps, extras))) > 1:
            warnings.warn(
                f"each of the {len(extras)} rank(s) that saved had its own client state, and all "
                f"{peers.count} that load get rank 0's. The saver's `client_states` has them all",
                stacklevel=1,
            )
        return Loaded(path, extras[0], damaged, records[0]["header"], extras)

    def _read_stock_state(
        self, folder: Path, records: Records, weights_only: bool, strict: bool
    ) -> Callable[[], None]:
        """Checks what torch.save wrote, and returns what loads it."""
        parts = records[0]["header"].get("stock", {})
        if parts.get("tensors") or (parts.get("optimizer") and not weights_only):
            raise CheckpointError("torch.save wrote a part of it, which only a Saver can load")
        return lambda: None

    def _load(
        self, weights_only: bool, strict: bool, kept: Container[str], folder: Path, records: Records
    ) -> None:
        peers, source, header = self.peers, self.source, records[0]["header"]
        load_stock_state = self._read_stock_state(folder, records, weights_only, strict)
        if not weights_only:
            peers.run_on_first(lambda: fitting.require_the_same_optimizer(header, source.header()))
        wanted = fitting.require_the_tensors(records, source, peers, weights_only, strict)
        if peers.rank == 0:
            pretrained.warn_of_other_scaling(header, source)

        with contextlib.closing(Reader(folder, records, self.transfers)) as reader:
            peers.run_on_all(partial(reader.verify, wanted, source.size()))

            # A scheduler, a module or an optimizer may refuse its state, and only trying tells.
            if weights_only:
                peers.run_on_all(load_stock_state)
            else:
                before = _copy_of_containers(source.header())
                try:
                    peers.run_on_all(partial(source.restore, _copy_of_containers(header)))
                    peers.run_on_all(load_stock_state)
                except CheckpointError:
                    source.restore(before)
                    raise

            def read(pieces: list[Piece]) -> None:
                reader.read([own for own in pieces if own.kind != WEIGHT or own.name not in kept])

            fill = partial(restoring.fill, source, reader.catalogue, read, weights_only, strict)
            try:
                peers.run_on_all(fill)
            except CheckpointError as error:
                raise CheckpointError(
                    f"{error}. That began after it was checked, so the model holds a part of it"
                ) from error
        if not weights_only:
            source.restore(header)  # again, since a module's extra state may follow its weights
            randomness.restore([record["random"] for record in records], peers.rank, source.device)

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


def _copy_of_containers(value: Any) -> Any:
    """A scheduler may empty the state that it is given. Other objects stay the ones they are."""
    if type(value) is dict:
        return {key: _copy_of_containers(item) for key, item in value.items()}
    if type(value) is list:
        return list(map(_copy_of_containers, value))
    return value.detach().clone() if isinstance(value, Tensor) else value
