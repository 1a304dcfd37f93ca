"""Compares an engine's state before a save and after a load, bit for bit."""

from collections.abc import Iterable
from functools import cache

import torch
import xxhash

from shardbench.training.checkpointing import json_values

_CHUNK = 1 << 22
_INTEGER_OF_SIZE = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def fingerprint(state: Iterable[tuple[str, object]]) -> dict[str, str]:
    return {name: _digest(value) for name, value in state}


def _digest(value: object) -> str:
    if not isinstance(value, torch.Tensor):
        return repr(value)
    # Each chunk's bits are multiplied by odd factors and summed modulo 2^64. Such a sum changes
    # whenever one element does, and needs no copy of the tensor on the host.
    flat = value.detach().reshape(-1)
    bits = flat.view(_INTEGER_OF_SIZE[flat.itemsize])
    factors = _odd_factors(bits.device)
    sums = [(chunk * factors[: len(chunk)]).sum() for chunk in bits.split(_CHUNK)]
    return digest_plain([len(flat), *torch.stack(sums).tolist()])


@cache
def _odd_factors(device: torch.device) -> torch.Tensor:
    generator = torch.Generator().manual_seed(0)
    return torch.randint(2**62, (_CHUNK,), generator=generator).to(device) | 1


def digest_plain(value: object) -> str:
    return xxhash.xxh3_64_hexdigest(json_values.dumps(value))


def differences(saved: dict[str, str], loaded: dict[str, str]) -> list[str]:
    """The names of what was not restored."""
    return [name for name in saved | loaded if saved.get(name) != loaded.get(name)]
