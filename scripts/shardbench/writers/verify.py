"""Compares an engine's state before a save and after a load.

On the same ranks it goes by digests, bit for bit. On others it goes by a reference checkpoint.
"""

import math
from collections import defaultdict
from collections.abc import Iterable
from functools import cache
from pathlib import Path

import torch
import xxhash

from shardbench.training.checkpointing import json_values, randomness, state
from shardbench.training.checkpointing.direct import manifest, store
from shardbench.training.checkpointing.direct.reader import Reader
from shardbench.training.checkpointing.peers import Peers
from shardbench.training.checkpointing.state import Source

_CHUNK = 1 << 22
_INTEGER_OF_SIZE = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def fingerprint(values: Iterable[tuple[str, object]], device: torch.device) -> dict[str, str]:
    """Digests of all that a checkpoint must restore on this rank. `values` are its engine's."""
    random_state = xxhash.xxh3_64_hexdigest(json_values.dumps(randomness.capture(device)))
    digests = {}
    for name, value in values:
        if not isinstance(value, torch.Tensor):
            digests[name] = repr(value)
            continue
        # Each chunk's bits are multiplied by odd factors and summed modulo 2^64. Such a sum changes
        # whenever one element does, and needs no copy of the tensor on the host.
        flat = value.detach().reshape(-1)
        bits = flat.view(_INTEGER_OF_SIZE[flat.itemsize])
        factors = _odd_factors(bits.device)
        sums = torch.stack([(chunk * factors[: len(chunk)]).sum() for chunk in bits.split(_CHUNK)])
        digests[name] = xxhash.xxh3_64_hexdigest(json_values.dumps([len(flat), *sums.tolist()]))
    return digests | {"the random state": random_state}


@cache
def _odd_factors(device: torch.device) -> torch.Tensor:
    generator = torch.Generator().manual_seed(0)
    return torch.randint(2**62, (_CHUNK,), generator=generator).to(device) | 1


def relative_errors(source: Source, root: Path) -> dict[str, float]:
    """For each kind of tensor: the norm of the difference over the norm of what was saved.

    A kind that the engine lacks, or a scalar that differs, has an infinite error.
    """
    path = store.entries(root)[0].path
    reader = Reader(path, manifest.read(path))
    # By kind, the squared norms of this rank's share.
    of_difference: dict[str, float] = defaultdict(float)
    of_saved: dict[str, float] = defaultdict(float)
    for unit in source.units():
        name = unit.spans[0].name
        live_entry, saved_entry = state.describe(unit)[name], reader.catalogue[name]
        for kind in saved_entry["dtypes"].keys() - live_entry["dtypes"].keys():
            of_difference[kind] = math.inf
        for key, value in saved_entry["scalars"].items():
            of_difference[key] += 0 if live_entry["scalars"].get(key) == value else math.inf
        for piece in state.pieces_to_save(unit):
            saved = torch.empty_like(piece.values, device="cpu")
            reader.read([piece._replace(values=saved)])
            saved = saved.to(piece.values.device)
            for total, values in ((of_difference, saved - piece.values), (of_saved, saved)):
                norm = torch.linalg.vector_norm(values, dtype=torch.float64)
                total[piece.kind] += float(norm) ** 2
    reader.close()

    ranks = Peers().gather((of_difference, of_saved))
    errors = {}
    for kind in sorted(set().union(*(own for own, _ in ranks))):
        difference = sum(own[kind] for own, _ in ranks)
        size = sum(own[kind] for _, own in ranks)
        errors[kind] = math.sqrt(difference / size) if size else difference
    return errors
