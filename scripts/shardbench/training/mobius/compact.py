"""`optimizer_state: compact`: AdamW whose state is in the codes of compact_codes.py.

In bf16 a weight takes 7 bytes with its gradient, where the full state takes 14. Checkpoints hold
the decoded values, so they are like any other, and every code comes back from them as it was.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar

import torch
from torch import Tensor

from shardbench.training.mobius import compact_codes as codes
from shardbench.training.mobius import host_kernel
from shardbench.training.mobius.updates import SlabOperands, SlabOptimizer, Step
from shardbench.training.tuning.compiling import Compiled

_CHUNK = 1 << 21  # bounds the temporaries of the codes' arithmetic, which are in 32 and 64 bits
_FUSED_CHUNK = 1 << 28  # within a kernel's 32-bit index


@dataclass
class CompactOptimizer(SlabOptimizer):
    """An operand's state is its weights, its momentum, its variance and, in bf16, its residual."""

    is_compact: ClassVar[bool] = True

    def kinds(self, dtype: torch.dtype) -> dict[str, torch.dtype]:
        kinds = {"momentum": torch.int8, "variance": torch.uint8}
        if dtype != torch.float32:
            kinds["residual"] = torch.int8
        return kinds

    def kernel(self, dtype: torch.dtype) -> Callable[..., None] | None:
        return host_kernel.load("compact_adamw")

    def _kernel_tensors(self, operands: SlabOperands, step: Step) -> list[Tensor]:
        seeds = torch.tensor(codes.seeds(operands.start, step.number), dtype=torch.uint32)
        return [seeds, *operands.inputs]

    def _constants(self, step: Step) -> list[float]:
        return [*super()._constants(step), self._unit, codes.VARIANCE_UNIT]

    @property
    def _unit(self) -> float:
        return codes.momentum_unit(self.betas)

    @cached_property
    def _fused_update(self) -> Compiled:
        return Compiled(_update, "update", self.fallbacks, dynamic=True, autotune=False)

    def _with_torch(self, operands: SlabOperands, step: Step, chunk: int) -> None:
        device = operands.gradient.device
        fused = self._fused_update if device.type == "cuda" else None
        # As tensors, or each step would be compiled anew. Python does not wait for their copies.
        constants = torch.tensor(super()._constants(step)).to(device, non_blocking=True)

        def update(part: SlabOperands) -> None:
            seeds = torch.tensor(codes.seeds(part.start, step.number)).to(device, non_blocking=True)
            (fused or _update)(part.inputs, constants, seeds, self._unit)

        # The first chunk shows whether it compiles. As one kernel it has no temporaries to bound.
        update(operands.part(0, _CHUNK))
        is_one_kernel = fused is not None and fused.state == "whole"
        rest = operands.part(_CHUNK, operands.size)
        for part in rest.chunks(_FUSED_CHUNK if is_one_kernel else _CHUNK):
            update(part)

    def _store(self, values: Tensor, weights: Tensor, residuals: Tensor) -> None:
        for start in range(0, len(values), _CHUNK):
            part = slice(start, start + _CHUNK)
            rounded, rest = values[part], torch.zeros((), dtype=residuals.dtype)
            if values.dtype != weights.dtype:
                rounded, rest = codes.encode_master(values[part].float(), codes.NEAREST)
            weights[part].copy_(rounded)
            residuals[part].copy_(rest)

    def _joined(self, weights: Tensor, residuals: Tensor) -> Tensor:
        return codes.decode_master(weights.cpu(), residuals.cpu())

    def _decoded(self, master: Tensor) -> list[Tensor]:
        full = [torch.empty(len(master)) for _ in range(3)]
        for part, own in self._chunks(master):
            decoded = _decode([tensor.cpu() for tensor in own], self._unit)
            for target, values in zip(full, decoded, strict=True):
                target[part] = values
        return full

    def _take_back(self, master: Tensor, full: list[Tensor]) -> None:
        for part, own in self._chunks(master):
            _encode(own, [tensor[part] for tensor in full], self._unit, [codes.NEAREST] * 3)

    def _chunks(self, master: Tensor) -> Iterator[tuple[slice, list[Tensor]]]:
        """Where each chunk lies, and its part of the master and of the state."""
        own = [master, *(self.state[master][kind] for kind in self.kinds(master.dtype))]
        for start in range(0, len(master), _CHUNK):
            part = slice(start, start + _CHUNK)
            yield part, [tensor[part] for tensor in own]


OPTIMIZER_STATES = {"full": SlabOptimizer, "compact": CompactOptimizer}
"""By the value of `optimizer_state`."""


def _decode(own: list[Tensor], unit: float) -> list[Tensor]:
    """The master and the two moments, in fp32."""
    weights, momentum, variance, *residual = own
    master = codes.decode_master(weights, *residual) if residual else weights
    return [master, *codes.decode_moments(momentum, variance, unit)]


def _encode(own: list[Tensor], full: list[Tensor], unit: float, noise: list[codes.Noise]) -> None:
    master, first, second = full
    weights = master
    residual: list[Tensor] = []
    if own[0].dtype != torch.float32:
        weights, *residual = codes.encode_master(master, noise[0])
    encoded = [weights, *codes.encode_moments(first, second, unit, noise[1], noise[2]), *residual]
    for target, values in zip(own, encoded, strict=True):
        target.copy_(values)


def _update(inputs: list[Tensor], constants: Tensor, seeds: Tensor, unit: float) -> None:
    factor, decay, beta1, rest1, beta2, rest2, step_size, correction, eps = constants.unbind()
    gradient, own = inputs[0].float() * factor, inputs[1:]
    master, first, second = _decode(own, unit)
    first = beta1 * first + rest1 * gradient
    second = beta2 * second + rest2 * gradient * gradient
    master = master * decay - step_size * first / (second.sqrt() * correction + eps)
    _encode(own, [master, first, second], unit, [*codes.noise(seeds, len(gradient))])
