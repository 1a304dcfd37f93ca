"""The part of a checkpoint that torch.save writes, since neither pieces nor JSON can hold it.

It is read as torch.load reads by default, which runs no code.
"""

import io
import pickle
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import IO, Any

import torch

from shardbench.system.errors import CheckpointError, DamagedCheckpointError
from shardbench.system.files import digest_files
from shardbench.training.checkpointing import json_values
from shardbench.training.checkpointing.json_values import Pickled


def path(folder: Path, rank: int) -> Path:
    return folder / f"rank-{rank}.pt"


def write(file: Path, state: Mapping[str, Any]) -> None:
    with file.open("xb") as stream:
        torch.save(state, stream)
    _warn_of_classes(file, "the optimizer or the model")


def read(folder: Path, rank: int, checksum: str) -> dict[str, Any]:
    file = path(folder, rank)
    if not file.exists():
        raise DamagedCheckpointError(f"{file.name} is missing")
    if digest_files([file]) != checksum:
        raise DamagedCheckpointError(f"{file.name} fails its checksum")
    state: dict[str, Any] = _load(file, "cpu")
    return state


def pack(values: Mapping[str, Any]) -> dict[str, Any]:
    """With each value that JSON cannot hold as torch.save's bytes."""
    packed = dict(values)
    for key, value in values.items():
        if not json_values.why_not(value):
            continue
        if json_values.why_not(value, exactly=False):
            packed[key] = pickled = _pickled(key, value)
            _warn_of_classes(io.BytesIO(pickled.content), repr(key))
            continue
        try:  # It holds a subclass. torch.load refuses some of those even if they are allowed.
            pickled = _pickled(key, value)
            _load(io.BytesIO(pickled.content), "cpu")
            packed[key] = pickled
        except CheckpointError:
            warnings.warn(
                f"{key!r} holds a subclass that torch.load would refuse. It is saved as its base "
                "type, such as dict or tuple",
                stacklevel=1,
            )
    return packed


def _pickled(key: str, value: object) -> Pickled:
    stream = io.BytesIO()
    try:
        torch.save(value, stream)
    except (pickle.PicklingError, AttributeError, TypeError) as error:
        raise CheckpointError(f"cannot save {key!r}: {error}") from None
    return Pickled(stream.getvalue())


def unpack(values: Mapping[str, Any]) -> dict[str, Any]:
    unpacked = dict(values)
    for key, value in values.items():
        if isinstance(value, Pickled):
            unpacked[key] = _load(io.BytesIO(value.content), None)
    return unpacked


def _warn_of_classes(saved: Path | IO[bytes], holder: str) -> None:
    if classes := torch.serialization.get_unsafe_globals_in_checkpoint(saved):
        warnings.warn(
            f"{holder} is saved by torch.save, and holds {', '.join(sorted(classes))}. Before a "
            "load, allow that with torch.serialization.add_safe_globals",
            stacklevel=1,
        )


def _load(saved: Path | IO[bytes], device: str | None) -> Any:
    try:
        return torch.load(saved, map_location=device, weights_only=True)
    except pickle.UnpicklingError as error:
        if not isinstance(saved, Path):
            saved.seek(0)
        classes = sorted(torch.serialization.get_unsafe_globals_in_checkpoint(saved))
        raise CheckpointError(
            f"it holds {', '.join(classes) or 'objects'}, which torch.load does not trust. Allow "
            "that with torch.serialization.add_safe_globals"
        ) from error
