"""Compares an engine's state with a checkpoint that other ranks saved."""

import math
from collections import defaultdict
from pathlib import Path

import torch

from shardbench.training.checkpointing import state
from shardbench.training.checkpointing.direct import manifest, store
from shardbench.training.checkpointing.direct.reader import Reader
from shardbench.training.checkpointing.direct.transfers import Transfers
from shardbench.training.checkpointing.peers import Peers
from shardbench.training.checkpointing.state import Source

MEMORY = 1 << 28
"""The bytes of host buffers with which a rank saves and reads the checkpoint to compare with."""


def relative_errors(source: Source, root: Path) -> dict[str, float]:
    """For each kind of tensor: the norm of the difference over the norm of what was saved.

    A kind that the engine lacks, or a scalar that differs, has an infinite error.
    """
    local_squares = _local_squares(source, store.entries(root)[0].path)
    by_rank = Peers().gather(local_squares)
    errors = {}
    for kind in sorted(set().union(*by_rank)):
        squares = [of_rank[kind] for of_rank in by_rank if kind in of_rank]
        difference = sum(square["difference"] for square in squares)
        saved = sum(square["saved"] for square in squares)
        errors[kind] = math.sqrt(difference / saved) if saved else difference
    return errors


def _local_squares(source: Source, path: Path) -> dict[str, dict[str, float]]:
    """By kind: the squared norms of this rank's share of the difference, and of what was saved."""
    reader = Reader(path, manifest.read(path))
    transfers = Transfers(source.device, MEMORY)
    squares: dict[str, dict[str, float]] = defaultdict(lambda: {"difference": 0.0, "saved": 0.0})
    for unit in source.units():
        name = unit.spans[0].name
        live_entry = state.describe(unit)[name]
        saved_entry = reader.catalogue[name]
        for kind in saved_entry["dtypes"].keys() - live_entry["dtypes"].keys():
            squares[kind]["difference"] = math.inf
        for key, value in saved_entry["scalars"].items():
            is_equal = live_entry["scalars"].get(key) == value
            squares[key]["difference"] += 0 if is_equal else math.inf
        for piece in state.pieces_to_save(unit):
            saved = piece._replace(values=torch.empty_like(piece.values))
            reader.read(transfers, [saved])
            squares[piece.kind]["difference"] += _squared_norm(saved.values - piece.values)
            squares[piece.kind]["saved"] += _squared_norm(saved.values)
    transfers.close()
    return dict(squares)


def _squared_norm(values: torch.Tensor) -> float:
    return float(torch.linalg.vector_norm(values, dtype=torch.float64)) ** 2
