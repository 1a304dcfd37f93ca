"""Linear attention within records as one operator, which chooses its kernel on the device.

chunks.py gives the recurrence. The gated delta rule, Kimi's and Mamba 2's scan are cases of it.
"""

from collections.abc import Callable, Sequence
from functools import cache, partial
from importlib.util import find_spec
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from shardbench.training.tuning.kernels import choice, chunks, opaque

PART = "recurrent layers"
_CHECKED_TOKENS = 1024
_SLOW, _INSTALL = "they run in plain torch, since", "pip install 'shardbench[recurrent]'"


def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    decay: Tensor,
    beta: Tensor | None,
    bounds: Tensor | None,
) -> Tensor:
    """All are (row, token, head, width), but for `bounds`, which are those of attention's records.

    `decay` is a logarithm, with a width of 1 or the key's. `beta` has a width of 1. Several heads
    of values may share one of queries and keys. The query is not scaled.
    """
    dtype, shared = opaque.dtype_of_matmuls(value), value.shape[2] // key.shape[2]
    if shared > 1:
        query, key = query.repeat_interleave(shared, 2), key.repeat_interleave(shared, 2)
    operands = [own.to(dtype).contiguous() for own in (query, key, value)]
    operands += [own.float().contiguous() for own in (decay, beta) if own is not None]
    is_compiling = torch.compiler.is_compiling()
    if is_compiling or opaque.has_fast_kernels(value.device, dtype):
        output: Tensor = _linear_attention(operands, bounds, is_compiling)
        return output
    return _choose(operands, bounds, False)(*operands)


def _fla(bounds: Tensor | None, *operands: Tensor) -> Tensor:
    query, key, value, decay, *beta = operands
    gates = dict(zip(("g", "beta"), (own.squeeze(-1) for own in (decay, *beta)), strict=False))
    if not beta:
        from fla.ops.simple_gla import chunk_simple_gla as kernel
    elif decay.shape[-1] == 1:
        from fla.ops.gated_delta_rule import chunk_gated_delta_rule as kernel
    else:
        from fla.ops.kda import chunk_kda as kernel
    output: Tensor = kernel(query, key, value, **gates, scale=1.0, cu_seqlens=bounds)[0]
    return output


_KERNELS: dict[str, Callable[..., Tensor]] = {
    "flash-linear-attention": _fla,
    "the compiled scan": chunks.compiled,
    choice.REFERENCE: chunks.reference,
}


class _Need(NamedTuple):
    device: torch.device
    dtype: torch.dtype
    shapes: tuple[torch.Size, ...]
    """Each operand's heads and width."""
    is_flat: bool


def _choose(
    operands: Sequence[Tensor], bounds: Tensor | None, may_compile: bool
) -> Callable[..., Tensor]:
    shapes = tuple(own.shape[2:] for own in operands)
    need = _Need(operands[0].device, operands[0].dtype, shapes, bounds is not None)
    name, why_slow = _first_choice(need, may_compile)
    opaque.report(PART, why_slow)
    return partial(_KERNELS[name], bounds)


@cache
def _first_choice(need: _Need, may_compile: bool) -> tuple[str, str | None]:
    """The first that passes its check. Each takes many seconds to compile, so none is timed."""
    library, ours, _ = _KERNELS
    if not opaque.has_fast_kernels(need.device, need.dtype):
        return choice.REFERENCE, f"{_SLOW} {library} needs a GPU and 16 bits ({_INSTALL})"
    if not (fault := _fault(need, library) if find_spec("fla") else f"is missing ({_INSTALL})"):
        return library, None
    why_slow = f"{_SLOW} {library} {fault}"
    if not may_compile:
        return choice.REFERENCE, why_slow
    if fault := _fault(need, ours):
        return choice.REFERENCE, f"{why_slow}, and uncompiled, since {ours} {fault}"
    return ours, why_slow


@cache
def _fault(need: _Need, name: str) -> str | None:
    example = partial(_example, need)
    problem = choice.Problem(need.device, str(need), partial(_run, need), example, example)
    return choice.rank(problem, [name]).rejected.get(name)


def _example(need: _Need) -> list[Tensor]:
    """The output's gradient, and the operands. Some heads forget fast, and some hardly at all."""
    generator = torch.Generator(need.device).manual_seed(0)
    size = (1, _CHECKED_TOKENS) if need.is_flat else (2, _CHECKED_TOKENS // 2)
    gradient, query, key, value, decay, *beta = (
        torch.randn(*size, *shape, generator=generator, device=need.device)
        for shape in (need.shapes[2], *need.shapes)
    )
    vectors = gradient, F.normalize(query, dim=-1), F.normalize(key, dim=-1), value
    rates = torch.logspace(-3, 0, decay.shape[2], device=need.device)[:, None]
    gates = -F.softplus(decay) * rates, *(own.sigmoid() for own in beta)
    return [*(own.to(need.dtype) for own in vectors), *gates]


def _run(need: _Need, name: str, example: Sequence[Tensor]) -> list[Tensor]:
    gradient, *operands = example
    bounds = opaque.example_bounds(_CHECKED_TOKENS, need.device) if need.is_flat else None
    kernel = partial(_KERNELS[name], bounds)
    return [opaque.output(kernel, operands), *opaque.gradients(kernel, operands, gradient)]


@torch.library.custom_op("shardbench::linear_attention", mutates_args=())
def _linear_attention(operands: list[Tensor], bounds: Tensor | None, may_compile: bool) -> Tensor:
    return opaque.output(_choose(operands, bounds, may_compile), operands)


@_linear_attention.register_fake
def _(operands: list[Tensor], *_others: Any) -> Tensor:
    return operands[2].new_empty(operands[2].shape)


@torch.library.custom_op("shardbench::linear_attention_backward", mutates_args=())
def _linear_attention_backward(
    gradient: Tensor, operands: list[Tensor], bounds: Tensor | None, may_compile: bool
) -> list[Tensor]:
    return opaque.gradients(_choose(operands, bounds, may_compile), operands, gradient)


@_linear_attention_backward.register_fake
def _(_gradient: Tensor, operands: list[Tensor], *_others: Any) -> list[Tensor]:
    return [own.new_empty(own.shape) for own in operands]


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    operands, bounds, ctx.may_compile = inputs
    ctx.save_for_backward(bounds, *operands)


def _backward(ctx: Any, gradient: Tensor) -> tuple[list[Tensor], None, None]:
    bounds, *operands = ctx.saved_tensors
    if torch.is_grad_enabled():
        reference = partial(chunks.reference, bounds)
        return opaque.differentiable_gradients(reference, operands, gradient), None, None
    return _linear_attention_backward(gradient, operands, bounds, ctx.may_compile), None, None


_linear_attention.register_autograd(_backward, setup_context=_save)
