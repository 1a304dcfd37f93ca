"""Fills an engine's units from saved pieces."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import chain
from typing import Any

import torch
from torch import Tensor

from shardbench.system.errors import CheckpointError
from shardbench.training.checkpointing import state
from shardbench.training.checkpointing.state import WEIGHT, Piece, Source, Unit

Catalogue = Mapping[str, Mapping[str, Any]]
"""For each tensor's name: its `shape`, the `dtypes` of its kinds, and the optimizer's `scalars`."""

# These settings of a group choose an implementation, which stays as the optimizer was made.
_IMPLEMENTATION = ("capturable", "foreach", "fused")

Read = Callable[[list[Piece]], None]
"""Writes the saved values into the pieces."""


def merge_catalogues(records: Iterable[Mapping[str, Any]]) -> dict[str, Any]:
    """The whole checkpoint's catalogue, from the record that each rank saved."""
    catalogue: dict[str, Any] = {}
    for record in records:
        catalogue.update(record["catalogue"])
    return catalogue


def fill(
    source: Source,
    catalogue: Catalogue,
    read: Read,
    weights_only: bool = False,
    strict: bool = True,
) -> None:
    """Loads every unit and buffer. Without `strict`, those that the checkpoint lacks stay.

    After an error it still goes through the units, since the other ranks wait for it there.
    """
    failure = None
    # The buffers come last, and are looked up only then.
    for batch in chain(source.units_to_fill(), [state.buffer_units(source)]):
        units = batch if strict else saved_parts(batch, catalogue)
        if failure is None:
            try:
                _fill(units, catalogue, read, weights_only)
            except (CheckpointError, OSError) as error:
                failure = error
    if failure:
        raise failure


def saved_parts(units: Iterable[Unit], catalogue: Catalogue) -> list[Unit]:
    """The units without the tensors that the checkpoint lacks, which stay as they are."""
    saved = []
    for unit in units:
        if spans := [span for span in unit.spans if span.name in catalogue]:
            saved.append(unit._replace(spans=spans))
    return saved


@torch.no_grad()
def _fill(units: Iterable[Unit], catalogue: Catalogue, read: Read, weights_only: bool) -> None:
    pieces = []
    to_copy_back = []
    for unit in units:
        entry = checked_entry(unit, catalogue)
        if unit.optimizer and not weights_only:
            set_state(unit, entry["dtypes"], entry["scalars"])
        tensors = {WEIGHT: unit.master} if weights_only else state.tensors_of(unit)
        for kind, tensor in tensors.items():
            flat = tensor.detach().reshape(-1)
            if not tensor.is_contiguous():  # so `flat` may be a copy, and not a view
                to_copy_back.append((tensor, flat))
            for span in unit.spans:
                if span.length:
                    values = flat[span.offset : span.offset + span.length]
                    pieces.append(Piece(kind, span.name, span.start, values))
    read(pieces)
    for tensor, flat in to_copy_back:
        tensor.copy_(flat.view(tensor.shape))


def checked_entry(unit: Unit, catalogue: Catalogue) -> Mapping[str, Any]:
    """The entry with the unit's dtypes and scalars, once all its tensors are known to match."""
    for name, shape, *_ in unit.spans:
        if name not in catalogue:
            raise CheckpointError(f"it is of another model: it has no {name}")
        saved = tuple(catalogue[name]["shape"])
        if saved != shape:
            raise CheckpointError(f"it is of another model: {name} is {saved} there, {shape} here")
    return catalogue[unit.spans[0].name]


def can_cast(saved: torch.dtype, own: torch.dtype) -> bool:
    """Narrower numbers mean nothing without their scales."""
    return all(dtype.is_floating_point and dtype.itemsize >= 2 for dtype in (saved, own))


def set_state(unit: Unit, dtypes: Mapping[str, str], scalars: Mapping[str, Any]) -> None:
    """Gives the optimizer the saved scalars, and room for the saved tensors."""
    master, optimizer = unit.master, unit.optimizer
    previous = optimizer.state.pop(master, {})
    loaded = {key: scalar(optimizer, master, key, value) for key, value in scalars.items()}
    is_cast = WEIGHT in dtypes and getattr(torch, dtypes[WEIGHT]) != master.dtype
    for kind, dtype_name in dtypes.items():
        if kind == WEIGHT:
            continue
        dtype = getattr(torch, dtype_name)
        # A weight that is cast takes its state along, as in torch's `load_state_dict`.
        if is_cast and can_cast(dtype, master.dtype):
            dtype = master.dtype
        if isinstance(previous.get(kind), Tensor):
            loaded[kind] = previous[kind]
        else:
            loaded[kind] = torch.zeros_like(master, dtype=dtype)
    if loaded:
        optimizer.state[master] = loaded


def scalar(optimizer: Any, master: Tensor, key: str, value: Any) -> Any:
    """A saved scalar in the form that this optimizer keeps it in."""
    # torch's optimizers count steps in a tensor, and DeepSpeed's in a number.
    library = type(optimizer).__module__.partition(".")[0]
    if key == "step" and library == "deepspeed":
        return int(value)
    if key == "step" and library == "torch":
        on_device = optimizer.defaults.get("fused") or optimizer.defaults.get("capturable")
        return torch.tensor(float(value), device=master.device if on_device else "cpu")
    if isinstance(value, Tensor):
        return value.to(master.device, copy=True)
    return value


def restore_groups(optimizer: Any, header: Mapping[str, Any]) -> None:
    for group, saved in zip(optimizer.param_groups, header["groups"], strict=True):
        for key, value in saved.items():
            if key not in _IMPLEMENTATION:
                group[key] = value


def overlaps(
    piece: Piece, saved: Iterable[tuple[int, int, Any]]
) -> Iterator[tuple[Any, int, Tensor]]:
    """Matches a piece with the saved pieces of its tensor, each a (start, length, location).

    For each that overlaps it, yields the location, the number of saved elements to skip, and the
    part of `piece.values` to fill from there.
    """
    piece_end = piece.start + len(piece.values)
    covered = 0
    for start, length, location in saved:
        low = max(start, piece.start)
        high = min(start + length, piece_end)
        if high > low:
            covered += high - low
            yield location, low - start, piece.values[low - piece.start : high - piece.start]
    if covered != len(piece.values):
        raise CheckpointError(f"it does not hold all of the {piece.kind} of {piece.name}")
