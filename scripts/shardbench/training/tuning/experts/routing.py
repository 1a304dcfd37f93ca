"""Sorts the routers' choices by expert, and moves tokens to their rows and back.

Both ways are gathers, in the backward pass too. So nothing is added in an order that could change
from run to run, and no size has to be read from the device.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor


class Loads:
    """Counts on the device how unevenly the rows of training passes fall on the experts."""

    current: "Loads | None" = None

    def __init__(self, device: torch.device) -> None:
        """It counts for the rest of the process, since a CUDA graph may hold its address."""
        self.totals = torch.zeros(2, dtype=torch.int64, device=device)
        """The rows if every expert had as many as its layer's busiest, and the real rows."""
        Loads.current = self

    def add(self, bounds: Tensor, rows: int) -> None:
        self.totals[0].add_(bounds.diff().max(), alpha=len(bounds) - 1)
        self.totals[1].add_(rows)


class Routing(NamedTuple):
    """A choice is one of a token's experts. They are numbered token by token."""

    choices: Tensor
    """(row,): the choice that each row is."""
    tokens: Tensor
    """(row,): each row's token."""
    rows: Tensor
    """(token, k): the row of each choice."""
    experts: Tensor
    """(row,): each row's expert, in rising order."""
    ends: Tensor
    """(expert,) in int32: where each expert's rows end."""

    def dispatch(self, hidden: Tensor) -> Tensor:
        """From (token, width) to (row, width)."""
        output: Tensor = _Dispatch.apply(hidden, self.tokens, self.rows)
        return output

    def of_rows(self, weights: Tensor) -> Tensor:
        """From (token, k) to (row,)."""
        output: Tensor = _Dispatch.apply(weights.flatten(), self.choices, self.rows.view(-1, 1))
        return output

    def combine(self, values: Tensor) -> Tensor:
        """From (row, width) to (token, width): the sum of each token's rows."""
        output: Tensor = _Combine.apply(values, self.tokens, self.rows)
        return output


def sort(chosen: Tensor, experts: int, recorded: bool = True) -> Routing:
    """`chosen` is (token, k). With `recorded`, a training pass counts towards `Loads`."""
    choices, *others = _sort(chosen, experts, recorded and torch.is_grad_enabled())
    return Routing(choices, choices // chosen.shape[1], *others)


# An operator, so that compiled code counts the loads without knowing of them.
@torch.library.custom_op("shardbench::sort_by_expert", mutates_args=())
def _sort(chosen: Tensor, experts: int, recorded: bool) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    # A radix sort takes a pass for each byte of its keys.
    keys = chosen.flatten().to(torch.int16 if experts < 2**15 else torch.int32)
    keys, choices = keys.sort(stable=True)
    numbers = torch.arange(len(keys), device=keys.device)
    rows = torch.empty_like(choices).scatter_(0, choices, numbers)
    every = torch.arange(experts + 1, dtype=keys.dtype, device=keys.device)
    bounds = torch.searchsorted(keys, every, out_int32=True)
    if recorded and Loads.current:
        Loads.current.add(bounds, len(keys))
    return choices, rows.view(chosen.shape), keys.long(), bounds[1:].clone()


@_sort.register_fake
def _(chosen: Tensor, experts: int, _recorded: bool) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    shapes = [chosen.numel()], chosen.shape, [chosen.numel()]
    choices, rows, of_rows = (chosen.new_empty(shape, dtype=torch.int64) for shape in shapes)
    return choices, rows, of_rows, chosen.new_empty(experts, dtype=torch.int32)


def gather(hidden: Tensor, tokens: Tensor) -> Tensor:
    return hidden.index_select(0, tokens)


def _sum_by_token(values: Tensor, rows: Tensor) -> Tensor:
    """It adds in fp32, and rounds once."""
    if rows.shape[1] == 1:
        return gather(values, rows[:, 0])
    if not torch.compiler.is_compiling():
        return values[rows].sum(1, dtype=values.dtype)  # also under autocast
    # Written out, it is one pointwise kernel that takes in its neighbours, and no reduction.
    total = gather(values, rows[:, 0]).float()
    for column in range(1, rows.shape[1]):
        total = total + gather(values, rows[:, column])
    return total.to(values.dtype)


class _Dispatch(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, hidden: Tensor, tokens: Tensor, rows: Tensor) -> Tensor:
        ctx.save_for_backward(rows)
        return gather(hidden, tokens)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return _sum_by_token(gradient, *ctx.saved_tensors), None, None


class _Combine(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, values: Tensor, tokens: Tensor, rows: Tensor) -> Tensor:
        ctx.save_for_backward(tokens)
        return _sum_by_token(values, rows)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return gather(gradient, *ctx.saved_tensors), None, None
