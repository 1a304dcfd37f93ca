"""Whole tensors from a checkpoint, without an engine."""

import math
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor

from shardbench.training.checkpointing.cuts import Cut, part_name
from shardbench.training.checkpointing.direct import manifest
from shardbench.training.checkpointing.direct.reader import Reader
from shardbench.training.checkpointing.direct.transfers import Transfers
from shardbench.training.checkpointing.state import WEIGHT, Piece


class Checkpoint:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._reader = Reader(path, manifest.read(path))
        chunk_bytes = self._reader.chunk_bytes
        self._transfers = Transfers(torch.device("cpu"), 8 * chunk_bytes, chunk_bytes)
        self.header: dict[str, Any] = self._reader.records[0]["header"]
        self._cuts = {name: Cut(**cut) for name, cut in self.header.get("cuts", {}).items()}
        self.catalogue = dict(self._reader.catalogue)
        for name, cut in self._cuts.items():
            entries = [self.catalogue.pop(part) for part in self._parts(name)]
            shape = list(entries[0]["shape"])
            shape[cut.dim] = sum(entry["shape"][cut.dim] for entry in entries)
            self.catalogue[name] = entries[0] | {"shape": shape}
        self.extra: dict[str, Any] = self._reader.records[0]["extra"]
        self.has_frozen: bool = self._reader.has_frozen

    def dtype(self, name: str, kind: str = WEIGHT) -> torch.dtype:
        dtype: torch.dtype = getattr(torch, self.catalogue[name]["dtypes"][kind])
        return dtype

    def weight_bytes(self, name: str) -> int:
        elements: int = math.prod(self.catalogue[name]["shape"])
        return elements * self.dtype(name).itemsize

    def tensors(self, names: list[str], kind: str = WEIGHT) -> dict[str, Tensor]:
        tensors = {}
        for name in names:
            for part in self._parts(name):
                shape = self._reader.catalogue[part]["shape"]
                tensors[part] = torch.empty(shape, dtype=self.dtype(name, kind))
        pieces = [Piece(kind, name, 0, tensor.view(-1)) for name, tensor in tensors.items()]
        self._reader.read(self._transfers, pieces)
        del pieces  # so that each part is freed once it is joined
        for name in names:
            if name in self._cuts:
                parts = [tensors.pop(part) for part in self._parts(name)]
                tensors[name] = self._cuts[name].join(parts)
        return tensors

    def _parts(self, name: str) -> list[str]:
        """The names under which a tensor is saved."""
        if name not in self._cuts:
            return [name]
        count = self._cuts[name].parts
        return [part_name(name, index, count) for index in range(count)]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._transfers.close()
