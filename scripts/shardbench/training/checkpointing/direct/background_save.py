"""One save, from the snapshot to the commit. It runs in a thread beside training."""

import contextlib
import sys
import threading
import time
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from shardbench.system.errors import CheckpointError
from shardbench.system.files import digest_files, fsync
from shardbench.training.checkpointing import disk, json_values, pretrained, randomness
from shardbench.training.checkpointing.direct import manifest, stock, store, stripes
from shardbench.training.checkpointing.direct.shard import ShardWriter
from shardbench.training.checkpointing.direct.snapshot import Snapshot
from shardbench.training.checkpointing.direct.store import Store
from shardbench.training.checkpointing.direct.transfers import Transfers
from shardbench.training.checkpointing.peers import Peers
from shardbench.training.checkpointing.state import Source


class Contents(NamedTuple):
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
        self, source: Source, transfers: Transfers, peers: Peers, contents: Contents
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
        self._expected_bytes, self._is_transient = source.size(), source.transient
        record: dict[str, Any] = {"extra": contents.extra, "has_frozen": contents.with_frozen}
        record["random"] = randomness.capture(source.device)
        if contents.header is not None:
            record["header"] = contents.header
        self._record = json_values.dumps(record)  # as JSON, it is safe from later changes
        only = None if contents.with_frozen else pretrained.adapter_names(source.header())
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
            print(f"shardbench: {self.failure}", file=sys.stderr, flush=True)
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
                self._require_room(free)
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

    def _require_room(self, free: int) -> None:
        needed = sum(self._peers.gather(self._expected_bytes))
        if needed > free:  # an estimate must not refuse a save that fits
            needed = sum(self._peers.run_on_all(self._count_bytes))
        disk.require_room(needed, free)

    def _count_bytes(self) -> int:
        if self._is_transient:  # counting would read all of its state from a disk
            return self._expected_bytes
        return self._snapshot.count_bytes()

    def _write(self, folder: Path) -> dict[str, Any]:
        """Writes this rank's files, and returns its entry in the manifest."""
        transfers, rank = self._transfers, self._peers.rank
        if not folder.is_dir():
            raise CheckpointError(f"cannot see {folder}. All nodes must share that folder")
        snapshot, stock_file = self._snapshot, stock.path(folder, rank)
        if self._contents.stock:
            stock.write(stock_file, self._contents.stock)
        output = stripes.Output(folder, rank, transfers.chunk_bytes, self._expected_bytes)
        with contextlib.closing(output):
            shard = ShardWriter(transfers, output)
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
            sizes = output.trim(shard.size)
            with transfers.all_done():
                for index, file in enumerate(output.files):
                    transfers.submit(index, None, file.flush)
            self.direct = all(file.direct for file in output.files)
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
