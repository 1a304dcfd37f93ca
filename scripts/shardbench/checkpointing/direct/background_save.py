"""One save, from the snapshot to the commit. It runs in a thread beside training."""

import contextlib
import shutil
import sys
import threading
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

from shardbench.checkpointing import json_values, randomness, state
from shardbench.checkpointing.direct import manifest, store, stripes
from shardbench.checkpointing.direct.shard import ShardWriter
from shardbench.checkpointing.direct.store import Store
from shardbench.checkpointing.direct.transfers import Transfers
from shardbench.checkpointing.peers import Peers
from shardbench.checkpointing.state import Source, Unit
from shardbench.system.errors import CheckpointError


class Save:
    def __init__(
        self,
        source: Source,
        transfers: Transfers,
        peers: Peers,
        extra: dict[str, Any],
        with_frozen: bool,
    ) -> None:
        """Runs in training's thread, and copies what can change before the next update."""
        self.snapshot_taken = threading.Event()
        """Set once the state has left the engine's tensors, so that an update may change them."""
        self.ended = threading.Event()
        self.failure: CheckpointError | None = None
        self.path: Path | None = None
        self.direct: bool | None = None
        """Whether the data was written with direct I/O. None until it is written."""
        self._source, self._transfers, self._peers = source, transfers, peers
        self._with_frozen = with_frozen
        self._expected_bytes = 0
        record: dict[str, Any] = {"extra": extra, "random": randomness.capture(source.device)}
        record["has_frozen"] = with_frozen
        if peers.rank == 0:
            record["header"] = source.header()
        self._record = json_values.dumps(record)  # as JSON, it is safe from later changes
        buffers = source.buffers() if peers.rank == 0 else {}
        self._buffers = [state.whole(name, buffer.clone()) for name, buffer in buffers.items()]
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
            self._buffers = []
            self.snapshot_taken.set()
            self.ended.set()

    def _write_and_commit(self, root: Path, tag: str, is_latest: bool, rules: Store) -> None:
        peers = self._peers
        # Only rank 0 enters the staging folder's context, and it stays inside until the end.
        with contextlib.ExitStack() as stack:

            def stage() -> tuple[str, int | None]:
                return str(stack.enter_context(store.staging(root))), _free_bytes(root)

            self._expected_bytes = self._source.size()
            name, free = peers.run_on_first(stage)
            folder = Path(name)
            if free is not None:
                self._require_room(free)
            rank_entries = peers.run_on_all(partial(self._write, folder))

            def commit() -> str:
                manifest.write(folder, tag, rank_entries)
                return str(rules.commit(folder, tag, is_latest))

            self.path = Path(peers.run_on_first(commit))
            if peers.rank == 0:
                with contextlib.suppress(OSError):  # the save stands, and the next tries again
                    rules.rotate(root)

    def _units(self) -> Iterator[Unit]:
        for unit in self._source.units():
            if unit.optimizer or self._with_frozen:
                yield unit
        yield from self._buffers

    def _require_room(self, free: int) -> None:
        needed = sum(self._peers.gather(self._expected_bytes))
        if needed > free:  # an estimate must not refuse a save that fits
            needed = sum(self._peers.run_on_all(self._count_bytes))
        if needed > free:
            raise CheckpointError(
                f"No space left on device: it needs {needed:,} bytes, and {free:,} are free"
            )

    def _count_bytes(self) -> int:
        if self._source.transient:  # counting would read all of its state from a disk
            return self._expected_bytes
        total = 0
        for unit in self._units():
            total += sum(piece.values.nbytes for piece in state.pieces_to_save(unit))
        return total

    def _write(self, folder: Path) -> dict[str, Any]:
        """Writes this rank's files, and returns its entry in the manifest."""
        transfers, rank = self._transfers, self._peers.rank
        if not folder.is_dir():
            raise CheckpointError(f"cannot see {folder}. All nodes must share that folder")
        catalogue: dict[str, Any] = {}
        output = stripes.Output(folder, rank, transfers.chunk_bytes, self._expected_bytes)
        with contextlib.closing(output):
            shard = ShardWriter(transfers, output)
            with transfers.all_done(), transfers.side_stream(self._updated):
                try:
                    for unit in self._units():
                        catalogue |= state.describe(unit)
                        shard.add(state.pieces_to_save(unit))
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
            "catalogue": catalogue,
        }
        return manifest.write_record(folder, rank, record)


def _free_bytes(folder: Path) -> int | None:
    """None where the file system does not tell, as some that stand for an object store."""
    usage = shutil.disk_usage(folder)
    return usage.free if usage.total else None
