"""The state of the moment of a save, though training goes on while it is copied.

Anyone may write a model's parameters at any time, and a write through `.data` leaves no trace. So
they are copied while the caller waits, and so is all state on the host, where a check would cost as
much as the copy. What an optimizer keeps to itself on a GPU changes only in its step, which waits.
That part is copied beside training, and each copy must add up to a sum taken at the call.
"""

from collections.abc import Container, Iterator
from typing import Any

import torch
from torch import Tensor

from shardbench.system.errors import CheckpointError
from shardbench.training.checkpointing import fitting, state
from shardbench.training.checkpointing.state import WEIGHT, Piece, Source, Unit

_WORD = 8  # in narrower words, doubling or negating a whole tensor would leave its sum as it was


def _copies_beside_training(device: torch.device) -> bool:
    return device.type == "cuda"


class Snapshot:
    def __init__(
        self, source: Source, only_frozen: Container[str] | None, has_buffers: bool, chunk: int
    ) -> None:
        """Runs in training's thread. The device needs room for one `chunk` of bytes.

        With `only_frozen`, the frozen weights that it does not name are left out.
        """
        self.catalogue: dict[str, Any] = {}
        self.frozen: dict[str, Any] = {}
        """Samples of the weights that are left out. Both are complete after `exposed`."""
        self._source, self._only_frozen = source, only_frozen
        self._copied: list[Piece] = []
        self._summed: list[tuple[Piece, Tensor]] = []
        self._exposed: list[Piece] | None = None
        """None if all units are, and have yet to be asked for."""
        for name, buffer in source.buffers().items() if has_buffers else ():
            unit = state.unsharded(name, buffer.clone())._replace(is_buffer=True)
            self._copied += self._saved_pieces(unit)
        if units := self._units_on_the_device():
            self._exposed = []
            for unit in units:
                for piece in self._saved_pieces(unit):
                    if piece.kind == WEIGHT and (unit.is_exposed or not unit.optimizer):
                        self._exposed.append(piece)
                    else:
                        self._add_up(piece)
            self._scratch = torch.empty(chunk, dtype=torch.uint8, device=source.device)
        self.holds_up_the_caller = self._exposed != []

    def _units_on_the_device(self) -> list[Unit] | None:
        if self._source.transient or not _copies_beside_training(self._source.device):
            return None
        units = []
        for unit in self._source.units():
            for tensor in state.tensors_of(unit).values():
                # To flatten all the others at once would take the device's memory.
                if not _copies_beside_training(tensor.device) or not tensor.is_contiguous():
                    return None
            units.append(unit)
        return units

    def _is_saved(self, unit: Unit) -> bool:
        if self._only_frozen is None or unit.optimizer or unit.is_buffer:
            return True
        return any(state.unwrapped_name(span.name) in self._only_frozen for span in unit.spans)

    def _saved_pieces(self, unit: Unit) -> list[Piece]:
        if not self._is_saved(unit):
            self.frozen |= fitting.sample_frozen(unit)
            return []
        self.catalogue |= state.describe(unit)
        return state.pieces_to_save(unit)

    def _add_up(self, piece: Piece) -> None:
        """The few values before its first whole word and after its last are copied instead."""
        values = piece.values
        per_word = max(1, _WORD // values.itemsize)
        low = min(len(values), -int(values.storage_offset()) % per_word)
        high = low + (len(values) - low) // per_word * per_word
        for start, end in ((0, low), (high, len(values))):
            if end > start:
                edge = values[start:end].clone()
                self._copied.append(piece._replace(start=piece.start + start, values=edge))
        if high > low:
            words = piece._replace(start=piece.start + low, values=values[low:high])
            self._summed.append((words, _sum(words.values)))

    def count_bytes(self) -> int:
        """Call it before `exposed`."""
        if self._source.transient:  # counting would read all of its state from a disk
            return self._source.size()
        pieces = [*self._copied, *(piece for piece, _ in self._summed), *(self._exposed or ())]
        total = sum(piece.values.nbytes for piece in pieces)
        if self._exposed is None:
            for unit in filter(self._is_saved, self._source.units()):
                total += sum(piece.values.nbytes for piece in state.pieces_to_save(unit))
        return total

    def exposed(self) -> Iterator[list[Piece]]:
        """What must be copied while the caller waits. A list is valid until the next."""
        if self._exposed is not None:
            yield self._exposed
        else:
            yield from map(self._saved_pieces, self._source.units())

    def rest(self) -> Iterator[Piece]:
        """A piece is valid until the next, in the order of the stream. The end may raise."""
        yield from self._copied
        errors = []
        for piece, expected in self._summed:
            scratch = self._scratch.view(piece.values.dtype)
            start, error = piece.start, expected
            for part in piece.values.split(len(scratch)):
                # The sum is of the very bytes that are saved, so an edit that is undone shows too.
                copy = scratch[: len(part)].copy_(part)
                error = error - _sum(copy)
                yield piece._replace(start=start, values=copy)
                start += len(part)
            errors.append(error)
        found = torch.stack(errors).tolist() if errors else []
        for (piece, _), is_changed in zip(self._summed, found, strict=True):
            if is_changed:
                raise CheckpointError(
                    f"the optimizer's {piece.kind} of {piece.name} was changed outside its step, "
                    "while it was being copied"
                )


def _sum(values: Tensor) -> Tensor:
    return values.view(torch.uint8).view(torch.int64).sum()
