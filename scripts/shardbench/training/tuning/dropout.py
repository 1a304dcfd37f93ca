"""Drops in a flat row the values that the same seed drops in the batch with its padding."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from shardbench.training.tuning import passes


def forward(module: nn.Dropout, values: Tensor) -> Tensor:
    """In place of the module's own. Under this name, a pickled model gets its class's back."""
    row = passes.current.row
    if row is None or not (module.training and 0 < module.p < 1) or values.dim() < 3:
        return F.dropout(values, module.p, module.training, module.inplace)
    shape = [row.all_slots.shape[0], *values.shape[2:]]
    is_kept: Tensor = _kept(row.order_of_draws, row.slots, shape, values.dtype, module.p)
    return values * is_kept * (1 / (1 - module.p))


# That each draw "writes" to one tensor keeps the compiler from reordering them.
@torch.library.custom_op("shardbench::kept_by_dropout", mutates_args=["order"])
def _kept(order: Tensor, slots: Tensor, shape: list[int], dtype: torch.dtype, p: float) -> Tensor:
    padded = torch.empty(shape, dtype=dtype, device=slots.device)
    if padded.is_cuda:  # the kernel behind F.dropout, which gives its mask too
        return torch.native_dropout(padded, p, True)[1].index_select(0, slots)
    return F.dropout(padded.fill_(1), p).index_select(0, slots) != 0


@_kept.register_fake
def _(_order: Tensor, slots: Tensor, shape: list[int], *_others: object) -> Tensor:
    return slots.new_empty(slots.shape[0], *shape[1:], dtype=torch.bool)
