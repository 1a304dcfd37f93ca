"""`optimizer_state: compact`: AdamW's state in a byte for each value. adamw.cpp does the same.

In bf16 a weight takes 7 bytes with its gradient, where the full state takes 14. Checkpoints hold
the decoded values, so they are like any other, and every code comes back from them as it was.

- The master is its bf16 weight and a `residual`: the next 8 bits of the fp32 value.
- `variance` is the second moment, as a float of 6 bits of exponent and 2 of mantissa.
- `momentum` is the first moment, over the power of two below the second's root. AdamW bounds that
  ratio, so a sign, 3 bits of exponent and 4 of mantissa serve, and nothing needs a scale.

A step changes a value by much less than the distance between codes, so rounding to the nearest
would lose it. Rounding is stochastic, from the value's position and the step's number alone.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property

import torch
from torch import Tensor

from shardbench.training.mobius.updates import SlabOperands, SlabOptimizer, UpdateStep, call_kernel
from shardbench.training.tuning.compiling import Compiled

VARIANCE_UNIT = 2.0**-58
"""Codes are evenly spaced below it. The largest is 2**6, for gradients of about 8."""
_ONE = 0x3F800000  # the bits of 1.0 in fp32
_VARIANCE_SHIFT, _MOMENTUM_SHIFT = 21, 19  # the bits of an fp32 that each code drops
_MASK = 0xFFFFFFFF
_PER_POSITION = 0x85EBCA6B
# The fractions of the golden ratio, and of the roots of 2 and 3. Their multiples spread evenly, so
# that a value's rounding errors cancel sooner than random ones would.
_PER_STEP = (0x9E3779B9, 0x6A09E667, 0xBB67AE85)
_CHUNK = 1 << 21  # bounds the temporaries of the codes' arithmetic, which are in 32 and 64 bits
_FUSED_CHUNK = 1 << 28  # within a kernel's 32-bit index
NEAREST = 1 << 31
"""The noise with which a value rounds to the nearest code."""

Noise = Tensor | int
"""Of 32 bits."""


def _seeds(start: int, step: int) -> list[int]:
    """The noise of the residual, the momentum and the variance at `start`, and then its stride."""
    first = [(start * _PER_POSITION + step * per_step) & _MASK for per_step in _PER_STEP]
    return [*first, _PER_POSITION]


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


def decode_master(weights: Tensor, residual: Tensor) -> Tensor:
    return (weights.float().view(torch.int32) + (residual.int() << 8)).view(torch.float32)


def encode_master(master: Tensor, noise: Noise) -> tuple[Tensor, Tensor]:
    """The weight is the nearest bf16, and the residual has a sign."""
    bits = torch.where(master.isnan(), 0x7FC00000, master.view(torch.int32))
    kept = (bits + _top_bits(noise, 8)) >> 8
    weights = (kept + 128) >> 8
    residual = kept - (weights << 8)
    return (weights << 16).view(torch.float32).bfloat16(), residual.to(torch.int8)


def _decode(own: list[Tensor], unit: float) -> list[Tensor]:
    """The master and the two moments, in fp32."""
    weights, momentum, variance, *residual = own
    master = decode_master(weights, *residual) if residual else weights
    size = _from_code(momentum.abs(), _MOMENTUM_SHIFT) * _root_below(variance) * unit
    return [master, size * momentum.sign(), _from_code(variance, _VARIANCE_SHIFT) * VARIANCE_UNIT]


def _encode(own: list[Tensor], full: list[Tensor], unit: float, noise: list[Noise]) -> None:
    master, first, second = full
    weights = master
    residual: list[Tensor] = []
    if own[0].dtype != torch.float32:
        weights, *residual = encode_master(master, noise[0])
    variance = _to_code(second / VARIANCE_UNIT, _VARIANCE_SHIFT, 255, noise[2])
    ratio = first.abs() * (1 / unit) / _root_below(variance)
    size = _to_code(ratio, _MOMENTUM_SHIFT, 127, noise[1])
    momentum = torch.where(first < 0, -size, size).to(torch.int8)
    encoded = [weights, momentum, variance.to(torch.uint8), *residual]
    for target, values in zip(own, encoded, strict=True):
        target.copy_(values)


def _update(inputs: list[Tensor], constants: Tensor, seeds: Tensor, unit: float) -> None:
    factor, decay, beta1, rest1, beta2, rest2, step_size, correction, eps = constants.unbind()
    gradient, own = inputs[0].float() * factor, inputs[1:]
    master, first, second = _decode(own, unit)
    first = beta1 * first + rest1 * gradient
    second = beta2 * second + rest2 * gradient * gradient
    master = master * decay - step_size * first / (second.sqrt() * correction + eps)
    # The stride comes in the tensor, since torch.compile would fold a constant into a GPU kernel's
    # 32-bit index, where it does not fit.
    *starts, stride = seeds.unbind()
    positions = torch.arange(len(gradient), device=seeds.device) * stride
    noise: list[Noise] = [(positions + start) & _MASK for start in starts]
    _encode(own, [master, first, second], unit, noise)


class CompactOptimizer(SlabOptimizer):
    """An operand's state is its weights, its momentum, its variance and, in bf16, its residual."""

    is_compact = True

    def kinds(self, dtype: torch.dtype) -> dict[str, torch.dtype]:
        kinds = {"momentum": torch.int8, "variance": torch.uint8}
        if dtype != torch.float32:
            kinds["residual"] = torch.int8
        return kinds

    @property
    def _unit(self) -> float:
        """Of the momentum, so that its largest code is above the largest ratio of these betas."""
        beta1, beta2 = self.betas
        rest = max(1 - beta1**2 / beta2, 0.01) if beta2 else 0.01  # below, there is no real bound
        largest_ratio = (1 - beta1) / math.sqrt((1 - beta2) * rest)
        return math.sqrt(VARIANCE_UNIT) * largest_ratio / 100

    @staticmethod
    def _store(values: Tensor, weights: Tensor, residual: Tensor) -> None:
        for start in range(0, len(values), _CHUNK):
            part = slice(start, start + _CHUNK)
            rounded, rest = values[part], torch.zeros((), dtype=residual.dtype)
            if values.dtype != weights.dtype:
                rounded, rest = encode_master(values[part].float(), NEAREST)
            weights[part].copy_(rounded)
            residual[part].copy_(rest)

    @staticmethod
    def _joined(weights: Tensor, residual: Tensor) -> Tensor:
        return decode_master(weights.cpu(), residual.cpu())

    @contextmanager
    def in_fp32(self, master: Tensor, take_back: bool) -> Iterator[list[Tensor]]:
        own = [master, *self.state[master].values()]
        full = [torch.empty(len(master)) for _ in range(3)]
        parts = [slice(start, start + _CHUNK) for start in range(0, len(master), _CHUNK)]
        for part in parts:
            decoded = _decode([tensor[part].cpu() for tensor in own], self._unit)
            for target, values in zip(full, decoded, strict=True):
                target[part] = values
        yield full
        for part in parts if take_back else ():
            _encode([t[part] for t in own], [t[part] for t in full], self._unit, [NEAREST] * 3)

    def _with_kernel(self, operands: SlabOperands, step: UpdateStep) -> None:
        seeds = torch.tensor(_seeds(operands.start, step.number), dtype=torch.uint32)
        constants = [*self._constants(step), self._unit, VARIANCE_UNIT]
        call_kernel("compact_adamw", [seeds, *operands.inputs], operands, constants)

    @cached_property
    def _fused_update(self) -> Compiled:
        return Compiled(_update, "update", self.fallbacks, dynamic=True, autotune=False)

    def _with_torch(self, operands: SlabOperands, step: UpdateStep) -> None:
        device = operands.gradient.device
        fused = self._fused_update if device.type == "cuda" else None
        # As tensors, or each step would be compiled anew. Python does not wait for their copies.
        constants = torch.tensor(self._constants(step)).to(device, non_blocking=True)

        def update(part: SlabOperands) -> None:
            seeds = torch.tensor(_seeds(part.start, step.number)).to(device, non_blocking=True)
            (fused or _update)(part.inputs, constants, seeds, self._unit)

        # The first chunk shows whether it compiles. As one kernel it has no temporaries to bound.
        update(operands.part(0, _CHUNK))
        is_one_kernel = fused is not None and fused.state == "whole"
        rest = operands.part(_CHUNK, operands.size)
        for part in rest.chunks(_FUSED_CHUNK if is_one_kernel else _CHUNK):
            update(part)


OPTIMIZER_STATES = {"full": SlabOptimizer, "compact": CompactOptimizer}
"""By the value of `optimizer_state`."""
