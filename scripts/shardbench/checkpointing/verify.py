"""Compares an engine's state before a save and after a load, bit for bit."""

from collections.abc import Iterable

import torch
import xxhash

_CHUNK_BYTES = 1 << 26


def fingerprint(state: Iterable[tuple[str, object]]) -> dict[str, str]:
    return {name: _digest(value) for name, value in state}


def _digest(value: object) -> str:
    if not isinstance(value, torch.Tensor):
        return repr(value)
    digest = xxhash.xxh3_64()
    for chunk in value.detach().reshape(-1).view(torch.uint8).split(_CHUNK_BYTES):
        digest.update(chunk.cpu().numpy().data)
    return digest.hexdigest()


def differences(saved: dict[str, str], loaded: dict[str, str]) -> list[str]:
    """The names of what was not restored."""
    return [name for name in saved | loaded if saved.get(name) != loaded.get(name)]
