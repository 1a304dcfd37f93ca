"""torch's distributed checkpoint (DCP), saving an engine's pieces.

Each piece is a tensor of its own, under the key `<kind>/<start>/<name>`. Each rank's small state is
JSON in a tensor of bytes, under `record/<rank>/`.
"""

from collections import defaultdict
from itertools import chain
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
        self._pending: Any = None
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
        for unit in chain(source.units(), state.buffer_units(source) if rank == 0 else ()):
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
        options: dict[str, Any] = {"storage_writer": self._storage, "process_group": self._group}
        if not self.background:
            dcp.save(tensors, checkpoint_id=folder, **options)
            return
        # torch's cached copy gets a tensor for each of these, and keeps those that still fit. Left
        # alone, torch fails once the record changes its length, and without a GPU to pin for.
        cached = self._storage.state_dict_cache or {}
        pin = self._source.device.type == "cuda"
        staging = {}
        for key, tensor in tensors.items():
            if key in cached and cached[key].shape == tensor.shape:
                staging[key] = cached[key]
            else:
                staging[key] = torch.empty(tensor.shape, dtype=tensor.dtype, pin_memory=pin)
        self._storage.state_dict_cache = staging
        del cached  # so that the tensors that no longer fit are freed before the save
        self._pending = dcp.async_save(tensors, checkpoint_id=folder, **options)

    def wait(self) -> None:
        if self._pending:
            self._pending.result()

    def load(self, folder: Path) -> dict[str, Any]:
        """Each rank reads what it needs, without the others."""
        storage = dcp.FileSystemReader(folder)
        metadata: Any = storage.read_metadata().state_dict_metadata
        # By kind and name: the start, length and key of each saved piece.
        saved: dict[tuple[str, str], list[tuple[int, int, str]]] = defaultdict(list)
        for key, item in metadata.items():
            kind, start, name = key.split("/", 2)
            saved[kind, name].append((int(start), item.size[0], key))

        def read_whole(*keys: str) -> list[Tensor]:
            tensors = {}
            for key in keys:
                tensors[key] = torch.empty(metadata[key].size, dtype=metadata[key].properties.dtype)
            dcp.load(tensors, storage_reader=storage, no_dist=True)
            return [tensors[key] for key in keys]

        def read(pieces: list[Piece]) -> None:
            in_place = {}
            for piece in pieces:
                for key, skip, target in restoring.overlaps(piece, saved[piece.kind, piece.name]):
                    if len(target) == metadata[key].size[0]:
                        in_place[key] = target
                    else:  # it was saved by another number of ranks, and only a part is ours
                        target.copy_(read_whole(key)[0][skip : skip + len(target)])
            if in_place:
                dcp.load(in_place, storage_reader=storage, no_dist=True)

        texts = read_whole(*(key for *_, key in sorted(saved["record", ""])))  # by rank
        records = [json_values.loads(text.numpy().tobytes()) for text in texts]
        restoring.fill(self._source, restoring.merge_catalogues(records), read)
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
