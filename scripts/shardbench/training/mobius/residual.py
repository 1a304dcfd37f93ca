"""An fp32 master, held as its bf16 weight and a 16-bit `residual`. adamw.cpp does the same.

The residual is the master's low 16 bits. Read with a sign, it is the distance from the weight, so
nothing is lost. The weight is the nearest bf16, but a tie rounds away from zero: with ties to
even, as in torch's cast, the distance would need one value more than 16 bits hold.
"""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

_CHUNK = 1 << 21  # bounds the copies between a device and the host


def join(weights: Tensor, residual: Tensor, master: Tensor) -> Tensor:
    """Writes into `master`, and returns it."""
    master.copy_(weights).view(torch.int32).add_(residual)
    return master


def split(master: Tensor, weights: Tensor, residual: Tensor) -> None:
    """Overwrites `master` too. All three are on one device."""
    # A GPU's NaN has all its low bits set, and would round up to a weight of -0.
    bits = master.nan_to_num_(math.nan, math.inf, -math.inf).view(torch.int32)
    bits.sub_(residual.copy_(bits))
    weights.copy_(master)


def on_host(weights: Tensor, residual: Tensor) -> Tensor:
    """The master as a new tensor, without taking any of a device's memory."""
    master = torch.empty(len(weights))
    for own_weights, own_residual, target in _chunks(weights, residual, master):
        join(own_weights.cpu(), own_residual.cpu(), target)
    return master


def store(values: Tensor, weights: Tensor, residual: Tensor) -> None:
    """Makes `values` the master. They may be of any type and on any device."""
    if values.dtype == torch.bfloat16:
        weights.copy_(values)
        residual.zero_()
        return
    for own_values, own_weights, own_residual in _chunks(values, weights, residual):
        split(own_values.to(weights.device, torch.float32, copy=True), own_weights, own_residual)


def _chunks(*vectors: Tensor) -> Iterator[tuple[Tensor, ...]]:
    return zip(*(vector.split(_CHUNK) for vector in vectors), strict=True)
