"""One save, from the snapshot to the commit, and the thread that runs saves beside training.

Between saves that thread refers to no model, so a checkpointer that is dropped can be freed.
"""

import atexit
import contextlib
import ctypes
import queue
import threading
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from shardbench.system import disk
from shardbench.system.errors import CheckpointError
from shardbench.system.files import digest_files, fsync
from shardbench.training.checkpointing import json_values, randomness, threads
from shardbench.training.checkpointing.direct import manifest, stock, store
from shardbench.training.checkpointing.direct.snapshot import Snapshot
from shardbench.training.checkpointing.direct.store import Store
from shardbench.training.checkpointing.direct.stripes import ShardWriter
from shardbench.training.checkpointing.direct.transfers import DiskTransfers
from shardbench.training.checkpointing.peers import Peers
from shardbench.training.checkpointing.state import Source


class SaveContents(NamedTuple):
    """What a rank saves beside its source's units."""

    extra: dict[str, Any]
    header: dict[str, Any] | None
    """Only rank 0 has one."""
    with_frozen: bool
    stock: dict[str, Any] | None = None
    """The state that goes into a file of torch.save."""
    uses_torch_save: bool = False
    """On any rank, for that or for a small value."""


class Save:
    def __init__(
        self, source: Source, transfers: DiskTransfers, peers: Peers, contents: SaveContents
    ) -> None:
        """Runs in training's thread, which then waits for `caller_released`."""
        self.caller_released = threading.Event()
        """Set once all that can change outside an update is copied."""
        self.snapshot_taken = threading.Event()
        """Set once the state has left the engine's tensors, so that an update may change them."""
        self.ended = threading.Event()
        self.is_abandoned = False
        """Whether the caller was interrupted in its wait, and so may have changed anything."""
        self.failure: CheckpointError | None = None
        self.path: Path | None = None
        self.direct: bool | None = None
        """Whether the data was written with direct I/O. None until it is written."""
        self._transfers, self._peers, self._contents = transfers, peers, contents
        self._expected_bytes = source.size()
        record: dict[str, Any] = {"extra": contents.extra, "has_frozen": contents.with_frozen}
        record["random"] = randomness.capture(source.device)
        if contents.header is not None:
            record["header"] = contents.header
        self._record = json_values.dumps(record)  # as JSON, it is safe from later changes
        only = None
        if not contents.with_frozen:  # an adapter's export needs resized embeddings, even if frozen
            only = set((source.header().get("pretrained") or {}).get("keys", ()))
        self._snapshot = Snapshot(source, only, peers.rank == 0, transfers.chunk_bytes)
        if not self._snapshot.holds_up_the_caller and not contents.stock:
            self.caller_released.set()
        # The device may still be in the last update, and the copies must come after it.
        self._updated = transfers.record_event()
        transfers.last_progress = time.monotonic()

    def run(self, root: Path, tag: str, is_latest: bool, rules: Store) -> None:
        """Runs in the background thread. It raises nothing, and leaves an error in `failure`."""
        try:
            self._write_and_commit(root, tag, is_latest, rules)
        except BaseException as error:
            self.failure = CheckpointError(f"saving {tag!r} in {root} failed: {error}")
            self.failure.__cause__ = error
            store.say(str(self.failure))
        finally:
            del self._snapshot, self._contents, self._peers  # they would keep the model alive
            self.caller_released.set()
            self.snapshot_taken.set()
            self.ended.set()

    def _write_and_commit(self, root: Path, tag: str, is_latest: bool, rules: Store) -> None:
        peers = self._peers
        new_folders: list[Path] = []
        # Only rank 0 enters the staging folder's context, and it stays inside until the end.
        with contextlib.ExitStack() as stack:

            def stage() -> tuple[str, int | None]:
                new_folders.extend(path for path in (root, *root.parents) if not path.exists())
                return str(stack.enter_context(store.staging(root))), disk.free_bytes(root)

            name, free = peers.run_on_first(stage)
            folder = Path(name)
            if free is not None:
                needed = sum(peers.gather(self._expected_bytes))
                # An estimate must not refuse a save that fits.
                if needed > free:
                    needed = sum(peers.run_on_all(self._snapshot.count_bytes))
                disk.require_room(needed, free)
            rank_entries = peers.run_on_all(partial(self._write, folder))

            def commit() -> str:
                manifest.write(folder, tag, rank_entries, self._contents.uses_torch_save)
                for path in new_folders:
                    fsync(path.parent)  # a new folder is durable only once its parent is flushed
                return str(rules.commit(folder, tag, is_latest))

            self.path = Path(peers.run_on_first(commit))
            if peers.rank == 0:
                with contextlib.suppress(OSError):  # the save stands, and the next tries again
                    rules.rotate(root)

    def _write(self, folder: Path) -> dict[str, Any]:
        """Writes this rank's files, and returns its entry in the manifest."""
        transfers, rank = self._transfers, self._peers.rank
        if not folder.is_dir():
            raise CheckpointError(f"cannot see {folder}. All nodes must share that folder")
        snapshot, stock_file = self._snapshot, stock.path(folder, rank)
        if self._contents.stock:
            stock.write(stock_file, self._contents.stock)
        shard = ShardWriter(transfers, folder, rank, self._expected_bytes)
        with contextlib.closing(shard):
            with transfers.all_done(), transfers.side_stream(self._updated):
                try:
                    for pieces in snapshot.exposed():
                        shard.add(pieces)
                    if self.is_abandoned:
                        raise CheckpointError("the call was interrupted")
                    self.caller_released.set()
                    shard.add(snapshot.rest())
                finally:
                    shard.finish()  # also after an error, since it gives the last buffer back
                self.snapshot_taken.set()
            sizes = shard.make_durable()
            self.direct = all(file.direct for file in shard.files)
        record = json_values.loads(self._record) | {
            "bytes": shard.size,
            "files": sizes,
            "chunk": transfers.chunk_bytes,
            "checksums": shard.checksums,
            "pieces": shard.pieces,
            "catalogue": snapshot.catalogue,
            "frozen": snapshot.frozen,
        }
        if self._contents.stock:
            fsync(stock_file)
            record["stock"] = digest_files([stock_file])
        return manifest.write_record(folder, rank, record)


class Worker:
    def __init__(self, transfers: DiskTransfers, timeout: float) -> None:
        """A wait fails after `timeout` seconds in which nothing was written."""
        self.last: Save | None = None
        self.is_stopped = False
        self._transfers, self._timeout = transfers, timeout
        # Unlike a Queue, it can be used from the garbage collector.
        self._saves: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._thread = threads.start(self._serve, "checkpoint", transfers.device)
        atexit.register(self._wait_at_exit)

    def _serve(self) -> None:
        while run := self._saves.get():  # `stop` sends None
            run()
            del run
        self._transfers.close()
        if not (self.last and self.last.failure):  # which the exit has yet to report
            atexit.unregister(self._wait_at_exit)

    def start(self, save: Save, run: Callable[[], None]) -> None:
        """Returns once the caller may do anything but update."""
        self.last = save
        self._saves.put(run)
        try:
            self._await(save.caller_released)
        except BaseException:
            save.is_abandoned = True
            raise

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
            if not self._thread.is_alive() and not event.is_set():
                raise CheckpointError("the background writer has died")
            if time.monotonic() - self._transfers.last_progress > self._timeout:
                raise CheckpointError(
                    f"the checkpoint has made no progress for {self._timeout:g} s"
                )

    def stop(self) -> None:
        """The threads end and the buffers go, once a save that is under way has ended."""
        self.is_stopped = True
        self._saves.put(None)
        is_idle = self.last is None or self.last.ended.is_set()
        # The garbage collector may call this in one of the very threads that are to end.
        if is_idle and not threading.current_thread().name.startswith("checkpoint"):
            self._thread.join()

    def _wait_at_exit(self) -> None:
        try:
            self.wait()
        except CheckpointError as error:
            store.say(f"the last checkpoint is lost: {error}")
            # An exit handler cannot set the status in Python. So the C library is told to call
            # `_exit(1)`, once Python has run its other exit handlers and flushed its files.
            libc = ctypes.CDLL(None)
            libc["__cxa_atexit"](libc["_exit"], ctypes.c_void_p(1), None)
        if self.is_stopped:
            self.stop()  # it may still be freeing its buffers
