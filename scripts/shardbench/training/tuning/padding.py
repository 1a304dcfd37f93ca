"""Finds the real tokens of a padded or packed batch, and moves tensors to one flat row and back."""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from shardbench.training.internals import private_compiler
from shardbench.training.tuning import passes
from shardbench.training.tuning.varlen import Records, runs_flash


class Tokens:
    """Where a batch has its records, as transformers reads that from a mask or from positions.

    All its tensors are on the host. A slot is a place in the flattened (row, column) of the batch.
    """

    def __init__(self, shape: torch.Size, mask: Tensor | None, positions: Tensor | None) -> None:
        self.shape = rows, width = shape
        positions = (torch.arange(width) if positions is None else positions.cpu()).expand(shape)
        self.is_real = torch.ones(shape, dtype=torch.bool) if mask is None else mask.cpu() != 0
        starts = self.is_real.clone()
        if mask is None:  # beside a mask, transformers does not look for records in the positions
            starts[:, 1:] = positions.diff() != 1
        else:
            starts[:, 1:] &= ~self.is_real[:, :-1]
        is_split = bool((starts.sum(1) > 1).any())
        self.has_holes, self.is_packed = is_split and mask is not None, is_split and mask is None
        self.pads_left = bool((self.is_real.any(1) & ~self.is_real[:, 0]).any())

        self.slots = self.is_real.flatten().nonzero()[:, 0]
        self.has_padding = len(self.slots) < rows * width
        self.positions = positions.flatten()[self.slots]
        firsts = starts.flatten()[self.slots].nonzero()[:, 0]
        self.lengths: list[int] = firsts.diff(append=torch.tensor([len(self.slots)])).tolist()
        self.drops_last_position = bool(len(self.slots) and self.positions.max() < positions.max())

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
            sources = (tokens.is_real.flatten().cumsum(0) - 1).clamp(min=0)
            self.slots = passes.to_device(tokens.slots, device)
            self.sources = passes.to_device(sources, device)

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
    """The records of one or more batches, end to end."""

    def __init__(self, batches: Sequence[Tokens], device: torch.device) -> None:
        self.batches = [Unpadded(tokens, device) for tokens in batches]
        lengths = [length for tokens in batches for length in tokens.lengths]
        bounds = torch.tensor([0, *accumulate(lengths)], dtype=torch.int32)
        self.length = sum(lengths)
        self.positions = passes.to_device(
            torch.cat([own.positions for own in batches])[None], device
        )
        # The compiler takes a size of 1 for a constant.
        longest = torch.empty(max(2, *lengths), 0, device=device)
        self.records = Records(passes.to_device(bounds, device), longest, runs_flash(device))

        # For dropout, which never runs on several batches at once.
        self.all_slots = torch.empty(batches[0].is_real.numel(), 0, device=device)
        self.slots = self.batches[0].slots
        if self.slots is None:  # compiled code is then the same for a batch without padding
            self.slots = torch.arange(self.length, device=device)
        for tensor in (self.records.bounds, longest, self.all_slots, self.slots):
            private_compiler.prefer_any_size(tensor, 0)


def dropout(module: nn.Dropout, values: Tensor) -> Tensor:
    """Drops in a flat row the values that the same seed drops in the padded batch."""
    row = passes.current.row
    if row is None or not (module.training and 0 < module.p < 1) or values.dim() < 3:
        return F.dropout(values, module.p, module.training, module.inplace)
    padded = values.new_ones(row.all_slots.shape[0], *values.shape[2:])
    is_kept = F.dropout(padded, module.p)[row.slots] != 0
    return values * is_kept * (1 / (1 - module.p))


dropout.__name__ = "forward"  # a pickled model then gets its class's own
