"""Finds the real tokens of a padded or packed batch, and moves tensors to one flat row and back."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from shardbench.training.internals import private_compiler
from shardbench.training.tuning import passes
from shardbench.training.tuning.kernels.attention import Records


class Tokens:
    """Where a batch has its records, as transformers reads that from a mask or from positions.

    A slot is a place in the flattened (row, column) of the batch. The GPU waits for this, so it is
    in NumPy: torch would wake its threads, which takes 30 ms on a busy host.
    """

    def __init__(self, shape: torch.Size, mask: Tensor | None, positions: Tensor | None) -> None:
        self.shape = shape
        numbers = np.arange(shape[1]) if positions is None else positions.cpu().numpy()
        numbers = np.broadcast_to(numbers, shape)
        self.is_real = np.ones(shape, bool) if mask is None else mask.bool().cpu().numpy()
        starts = self.is_real.copy()
        if mask is None:  # beside a mask, transformers does not look for records in the positions
            starts[:, 1:] = np.diff(numbers) != 1
        else:
            starts[:, 1:] &= ~self.is_real[:, :-1]
        is_split = bool((starts.sum(1) > 1).any())
        self.has_holes, self.is_packed = is_split and mask is not None, is_split and mask is None
        self.pads_left = bool((self.is_real.any(1) & ~self.is_real[:, 0]).any())

        self.slots = np.flatnonzero(self.is_real)
        self.has_padding = len(self.slots) < self.is_real.size
        self.positions = numbers[self.is_real]
        self.lengths = np.diff(np.flatnonzero(starts[self.is_real]), append=len(self.slots))
        self.drops_last_position = bool(len(self.slots) and self.positions.max() < numbers.max())

    def __len__(self) -> int:
        return len(self.slots)

    def has_target_in_padding(self, targets: passes.Targets) -> bool:
        """Under left padding, for one, a record's first token is predicted from the padding."""
        labels = targets.on_host()
        if labels.shape != self.shape:
            return True
        return bool((labels[~self.is_real] != targets.ignore_index).any())


class Unpadded:
    """Takes one batch's real tokens out of a tensor, and puts them back."""

    def __init__(self, tokens: Tokens, device: torch.device) -> None:
        self.tokens, self.slots, self.sources = tokens, None, None
        if tokens.has_padding:
            # Padding repeats a real token. Zeros could become NaN in a loss that masks them later.
            sources = np.maximum(tokens.is_real.cumsum() - 1, 0)
            both = passes.to_device(np.concatenate([tokens.slots, sources]), device)
            self.slots, self.sources = both[: len(tokens)], both[len(tokens) :]

    def flatten(self, padded: Tensor) -> Tensor:
        """From (row, column, ...) to (token, ...)."""
        by_slot = padded.flatten(0, 1)
        return by_slot if self.slots is None else by_slot.index_select(0, self.slots)

    def restore(self, flat: Tensor) -> Tensor:
        """From (token, ...) to (slot, ...)."""
        return flat if self.slots is None else _Restore.apply(flat, self.sources, self.slots)


class _Restore(torch.autograd.Function):
    """The copies in the padding pass no gradient on."""

    @staticmethod
    def forward(ctx: Any, flat: Tensor, sources: Tensor, slots: Tensor) -> Tensor:
        ctx.slots = slots
        return flat.index_select(0, sources)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, None, None]:
        return gradients[0].index_select(0, ctx.slots), None, None


class FlatRow:
    """The records of one or more batches, end to end, and a last record of `filler` tokens."""

    def __init__(
        self, batches: Sequence[Tokens], device: torch.device, filler: int | None = None
    ) -> None:
        self.batches = [Unpadded(tokens, device) for tokens in batches]
        real = sum(map(len, batches))
        self.filler = passes.filler_for(real, device) if filler is None else filler
        self.length = real + self.filler
        lengths = np.concatenate([own.lengths for own in batches])
        if self.filler:
            lengths = np.append(lengths, self.filler)
        zeros = np.zeros(self.filler, int)
        positions = np.concatenate([*(own.positions for own in batches), zeros])
        self.positions = passes.to_device(positions[None], device)
        bounds = passes.to_device(np.append(0, lengths.cumsum()).astype(np.int32), device)
        # The compiler takes a size of 1 for a constant.
        longest = torch.empty(max(2, int(lengths.max())), 0, device=device)
        self.records = Records(bounds, longest)
        firsts = np.repeat(lengths.cumsum() - lengths, lengths)
        self.places = passes.to_device(np.arange(self.length) - firsts, device)
        """Each token's index in its record, which its position need not be."""

        # For dropout.py, which never runs on several batches at once.
        self.all_slots = torch.empty(batches[0].is_real.size, 0, device=device)
        self.slots = passes.to_device(np.append(batches[0].slots, zeros), device)
        self.order_of_draws = torch.empty(1, device=device)
        for tensor in (bounds, longest, self.places, self.all_slots, self.slots):
            private_compiler.prefer_any_size(tensor, 0)

    def join(self, padded: Sequence[Tensor]) -> Tensor:
        """From each batch's (row, column, width) to (token, width)."""
        parts = [batch.flatten(own) for batch, own in zip(self.batches, padded, strict=True)]
        return torch.cat([*parts, parts[-1][-1:].detach().expand(self.filler, -1)])
