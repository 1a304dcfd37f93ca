"""AdamW's state in a byte for each value. compact_adamw.cpp does the same on the host.

- The master is its bf16 weight and a `residual`: the next 8 bits of the fp32 value.
- `variance` is the second moment, as a float of 6 bits of exponent and 2 of mantissa.
- `momentum` is the first moment, over the power of two below the second's root. AdamW bounds that
  ratio, so a sign, 3 bits of exponent and 4 of mantissa serve, and nothing needs a scale.

A step changes a value by much less than the distance between codes, so rounding to the nearest
would lose it. Rounding is stochastic, from the value's position and the step's number alone.
"""

import math

import torch
from torch import Tensor

VARIANCE_UNIT = 2.0**-58
"""Codes are evenly spaced below it. The largest is 2**6, for gradients of about 8."""
_ONE = 0x3F800000  # the bits of 1.0 in fp32
_VARIANCE_SHIFT, _MOMENTUM_SHIFT = 21, 19  # the bits of an fp32 that each code drops
_MASK = 0xFFFFFFFF
_PER_POSITION = 0x85EBCA6B
# The fractions of the golden ratio, and of the roots of 2 and 3. Their multiples spread evenly, so
# that a value's rounding errors cancel sooner than random ones would.
_PER_STEP = (0x9E3779B9, 0x6A09E667, 0xBB67AE85)
NEAREST = 1 << 31
"""The noise with which a value rounds to the nearest code."""

Noise = Tensor | int
"""Of 32 bits."""


def momentum_unit(betas: tuple[float, float]) -> float:
    """So that the largest code is above the largest ratio that these betas allow."""
    beta1, beta2 = betas
    rest = max(1 - beta1**2 / beta2, 0.01) if beta2 else 0.01  # below that there is no real bound
    largest_ratio = (1 - beta1) / math.sqrt((1 - beta2) * rest)
    return math.sqrt(VARIANCE_UNIT) * largest_ratio / 100


def seeds(start: int, step: int) -> list[int]:
    """The noise of the residual, the momentum and the variance at `start`, and then its stride."""
    first = [(start * _PER_POSITION + step * per_step) & _MASK for per_step in _PER_STEP]
    return [*first, _PER_POSITION]


def noise(seeds: Tensor, size: int) -> list[Tensor]:
    """For `size` positions.

    The stride comes in the tensor, since torch.compile would fold a constant into a GPU kernel's
    32-bit index, where it does not fit.
    """
    *first, stride = seeds.unbind()
    positions = torch.arange(size, device=seeds.device) * stride
    return [(positions + seed) & _MASK for seed in first]


def _top_bits(noise: Noise, count: int) -> Noise:
    bits = noise >> (32 - count)
    return bits.int() if isinstance(bits, Tensor) else bits


def _from_code(code: Tensor, shift: int) -> Tensor:
    return ((code.int() << shift) + _ONE).view(torch.float32) - 1


def _to_code(value: Tensor, shift: int, largest: int, noise: Noise) -> Tensor:
    """With 1 added, the top bits of a float are evenly spaced near 0, and logarithmic beyond."""
    bits = (value + 1).view(torch.int32) & 0x7FFFFFFF  # a NaN may have a sign
    return ((bits - _ONE + _top_bits(noise, shift)) >> shift).clamp(max=largest)


def _root_below(variance: Tensor) -> Tensor:
    return ((variance.int() >> 3 << 23) + _ONE).view(torch.float32)


def decode_moments(momentum: Tensor, variance: Tensor, unit: float) -> tuple[Tensor, Tensor]:
    size = _from_code(momentum.abs(), _MOMENTUM_SHIFT) * _root_below(variance) * unit
    return size * momentum.sign(), _from_code(variance, _VARIANCE_SHIFT) * VARIANCE_UNIT


def encode_moments(
    first: Tensor, second: Tensor, unit: float, first_noise: Noise, second_noise: Noise
) -> tuple[Tensor, Tensor]:
    variance = _to_code(second / VARIANCE_UNIT, _VARIANCE_SHIFT, 255, second_noise)
    ratio = first.abs() * (1 / unit) / _root_below(variance)
    size = _to_code(ratio, _MOMENTUM_SHIFT, 127, first_noise)
    return torch.where(first < 0, -size, size).to(torch.int8), variance.to(torch.uint8)


def decode_master(weights: Tensor, residual: Tensor) -> Tensor:
    return (weights.float().view(torch.int32) + (residual.int() << 8)).view(torch.float32)


def encode_master(master: Tensor, noise: Noise) -> tuple[Tensor, Tensor]:
    """The weight is the nearest bf16, and the residual has a sign."""
    bits = torch.where(master.isnan(), 0x7FC00000, master.view(torch.int32))
    kept = (bits + _top_bits(noise, 8)) >> 8
    weights = (kept + 128) >> 8
    residual = kept - (weights << 8)
    return (weights << 16).view(torch.float32).bfloat16(), residual.to(torch.int8)
