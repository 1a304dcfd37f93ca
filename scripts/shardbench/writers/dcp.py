"""torch's distributed checkpoint (DCP), saving an engine's pieces.

Each piece is a tensor of its own, under the key `<kind>/<start>/<name>`. Each rank's small state is
JSON in a tensor of bytes, under `record/<rank>/`.
"""

from collections import defaultdict
from concurrent.futures import Future
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import Tensor

from shardbench.training.checkpointing import json_values, randomness, restoring, state
from shardbench.training.checkpointing.state import Piece, Source
from shardbench.writers.writer import Writer

THREADS = 8  # as many as the disk probe and the direct writer use


class DcpWriter(Writer):
    def __init__(self, source: Source, background: bool) -> None:
        self.background = background
        self._source = source
        self._pending: Future[Any] | None = None
        # On training's own group, the background thread's collectives would hang.
        self._group = dist.new_group(backend="gloo")
        # One writer serves all saves, since it keeps the host's copy of the state between them.
        # Each save gives it a folder.
        self._storage = dcp.FileSystemWriter(
            "", thread_count=THREADS, cache_staged_state_dict=background
        )

    def save(self, folder: Path, extra: dict[str, Any]) -> None:
        source, rank = self._source, dist.get_rank()
        tensors: dict[str, Tensor] = {}
        catalogue: dict[str, Any] = {}
        buffers = []
        if rank == 0:
            buffers = [state.unsharded(name, buffer) for name, buffer in source.buffers().items()]
        for units in (source.units(), buffers):
            for unit in units:
                catalogue |= state.describe(unit)
                for kind, name, start, piece in state.pieces_to_save(unit):
                    # A transient unit is gone once the next is swapped in.
                    tensors[f"{kind}/{start}/{name}"] = piece.clone() if source.transient else piece
        record = {
            "catalogue": catalogue,
            "header": source.header(),
            "extra": extra,
            "random": randomness.capture(source.device),
        }
        text = json_values.dumps(record)
        tensors[f"record/{rank}/"] = torch.frombuffer(bytearray(text), dtype=torch.uint8)
        self.wait()
        self._write(tensors, folder)

    def _write(self, tensors: dict[str, Tensor], folder: Path) -> None:
        options: dict[str, Any] = {
            "checkpoint_id": folder,
            "storage_writer": self._storage,
            "process_group": self._group,
        }
        if self.background:
            self._fit_staging(tensors)
            self._pending = dcp.async_save(tensors, **options)  # type: ignore[assignment]
        else:
            dcp.save(tensors, **options)

    def _fit_staging(self, tensors: dict[str, Tensor]) -> None:
        """Gives torch's cached copy a tensor for each of these, and keeps those that still fit.

        Left alone, torch fails once the record changes its length, and without a GPU to pin for.
        """
        cached = self._storage.state_dict_cache or {}
        pin = self._source.device.type == "cuda"
        staging = {}
        for key, tensor in tensors.items():
            if key in cached and cached[key].shape == tensor.shape:
                staging[key] = cached[key]
            else:
                staging[key] = torch.empty(tensor.shape, dtype=tensor.dtype, pin_memory=pin)
        self._storage.state_dict_cache = staging

    def wait(self) -> None:
        if self._pending:
            self._pending.result()

    def load(self, folder: Path) -> dict[str, Any]:
        reader = _Reader(folder)
        records = reader.read_records()
        restoring.fill(self._source, restoring.merge_catalogues(records), reader.read_pieces)
        self._source.restore(records[0]["header"])
        random_states = [record["random"] for record in records]
        randomness.restore(random_states, dist.get_rank(), self._source.device)
        extra: dict[str, Any] = records[0]["extra"]
        return extra

    def in_force(self) -> dict[str, object]:
        if not self.background:
            return {"writer": "dcp", "writer_io": "buffered"}
        staging = self._storage.state_dict_cache or {}
        held = sum(tensor.nbytes for tensor in staging.values())
        return {"writer": "dcp_async", "writer_io": "buffered", "writer_host_bytes": held}


class _Reader:
    """Reads what this rank needs of a checkpoint, without the other ranks."""

    def __init__(self, folder: Path) -> None:
        self._storage = dcp.FileSystemReader(folder)
        metadata: Any = self._storage.read_metadata()
        self._metadata = metadata.state_dict_metadata
        self._saved: dict[tuple[str, str], list[tuple[int, int, str]]] = defaultdict(list)
        """By kind and name: the start, length and key of each saved piece."""
        for key, item in self._metadata.items():
            kind, start, name = key.split("/", 2)
            self._saved[kind, name].append((int(start), item.size[0], key))

    def read_records(self) -> list[dict[str, Any]]:
        """Each rank's small state, in the order of the ranks."""
        keys = [key for *_, key in sorted(self._saved["record", ""])]
        return [json_values.loads(text.numpy().tobytes()) for text in self._read(keys)]

    def read_pieces(self, pieces: list[Piece]) -> None:
        in_place = {}
        for piece in pieces:
            saved = self._saved[piece.kind, piece.name]
            for key, skipped, target in restoring.overlaps(piece, saved):
                if len(target) == self._metadata[key].size[0]:
                    in_place[key] = target
                else:  # it was saved by another number of ranks, and only a part is ours
                    target.copy_(self._read([key])[0][skipped : skipped + len(target)])
        self._load(in_place)

    def _read(self, keys: list[str]) -> list[Tensor]:
        tensors = {}
        for key in keys:
            item = self._metadata[key]
            tensors[key] = torch.empty(item.size, dtype=item.properties.dtype)
        self._load(tensors)
        return [tensors[key] for key in keys]

    def _load(self, targets: dict[str, Tensor]) -> None:
        if targets:
            dcp.load(targets, storage_reader=self._storage, no_dist=True)
