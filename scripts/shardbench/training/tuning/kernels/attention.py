"""Causal attention within records, with a window, sinks and soft-capping, as one operator.

The operator chooses its kernel when it first meets a need. So compiled code is the same for every
choice, and the choice is made for the heads that this rank really has.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from shardbench.training.internals import private_torch
from shardbench.training.tuning.kernels import attention_kernels as kernels
from shardbench.training.tuning.kernels import choice, opaque
from shardbench.training.tuning.kernels.attention_kernels import Call

PART = "attention"
LARGEST_FLASH_HEAD = 256
_CHECKED_SHAPE, _LARGEST_CHECKED_WINDOW = (2, 384), 100
# Kernels rank alike on longer rows, which would take much time and memory to try.
_MOST_TIMED_LENGTH, _MOST_TIMED_TOKENS = 4096, 8192
_PLANNED_SHAPES, _CUDNN_TILE = 3, 64


class Records(NamedTuple):
    """Which tokens a query sees. By default, all before it in its row."""

    bounds: Tensor | None = None
    """Of a single row, (records + 1,) in int32: where each begins, and where the last ends."""
    longest: Tensor | None = None
    """(tokens of the longest, 0). As a size it is free to vary in compiled code, and needs no wait
    for the device."""
    window: int = 0
    """How many tokens a query sees, itself included. 0 means all."""


def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    records: Records,
    scale: float | None = None,
    softcap: float = 0.0,
    sinks: Tensor | None = None,
) -> Tensor:
    """From (row, head, token, width) to (row, token, head, width). A head has one sink."""
    dtype = opaque.dtype_of_matmuls(query)
    query, key, value = (own.transpose(1, 2).to(dtype).contiguous() for own in (query, key, value))
    width, value_width = query.shape[-1], value.shape[-1]
    is_fast = opaque.has_fast_kernels(query.device, dtype)
    if is_fast and value_width < width:  # as in latent attention
        value = F.pad(value, (0, width - value_width))
    longest = 0 if records.longest is None else records.longest.shape[0]
    scale = width**-0.5 if scale is None else float(scale)
    given = query, key, value, sinks, records.bounds, longest, records.window, scale, float(softcap)
    is_compiling = torch.compiler.is_compiling()
    if not (is_fast or is_compiling):
        call = Call(*given)
        _choose(call, False)  # which reports it
        return kernels.sdpa(call)
    output: Tensor = _attention(*given, is_compiling)[0]
    return output[..., :value_width] if is_fast and value_width < width else output


class _Need(NamedTuple):
    device: torch.device
    dtype: torch.dtype
    heads: tuple[int, int]
    """Of queries, and of keys and values."""
    widths: tuple[int, int]
    """Of queries and keys, and of values."""
    window: int
    scale: float
    softcap: float
    has_sinks: bool
    is_flat: bool
    tries_flex: bool
    is_deterministic: bool


class _Choice(NamedTuple):
    shapes: set[tuple[int, int]]
    """The first few, since an evaluation with another shape may come before the training."""
    for_those_shapes: str
    for_any_shape: str
    """cuDNN builds a plan for each new shape, which would stall a run."""
    why_slow: str | None


_choices: dict[_Need, _Choice] = {}


def _choose(call: Call, may_compile: bool) -> str:
    query, value = call.query, call.value
    rows, length, heads, width = query.shape
    # flex takes many seconds to compile, so it is tried only for what flash cannot do.
    is_beyond_flash = bool(call.softcap) or width > LARGEST_FLASH_HEAD
    need = _Need(
        query.device,
        query.dtype,
        (heads, value.shape[2]),
        (width, value.shape[3]),
        call.window,
        call.scale,
        call.softcap,
        call.sinks is not None,
        call.bounds is not None,
        may_compile and is_beyond_flash and call.sinks is None,
        torch.are_deterministic_algorithms_enabled(),
    )
    if need not in _choices:
        _choices[need] = _first_choice(need, rows, length)
    chosen = _choices[need]
    opaque.report(PART, chosen.why_slow)
    if len(chosen.shapes) < _PLANNED_SHAPES and length % _CUDNN_TILE == 0:
        chosen.shapes.add((rows, length))
    return chosen.for_those_shapes if (rows, length) in chosen.shapes else chosen.for_any_shape


def _first_choice(need: _Need, rows: int, length: int) -> _Choice:
    timed_length = _MOST_TIMED_LENGTH if need.is_flat else min(length, _MOST_TIMED_LENGTH)
    timed = 1 if need.is_flat else min(rows, _MOST_TIMED_TOKENS // timed_length), timed_length
    checked = (1, _CHECKED_SHAPE[0] * _CHECKED_SHAPE[1]) if need.is_flat else _CHECKED_SHAPE
    key = [str(need._replace(device=torch.device(need.device.type))), timed]
    examples = partial(_example, need, *checked), partial(_example, need, *timed)
    problem = choice.Problem(need.device, key, partial(_run, need, checked), *examples)

    candidates = []
    if opaque.has_fast_kernels(need.device, need.dtype):
        candidates = ["flex", "sdpa"] if need.tries_flex else _ready_kernels(need, rows, length)
    passed, rejected = choice.rank(problem, candidates) if candidates else ([], {})

    why_slow, is_fused = None, bool(set(passed) - {"sdpa"})
    if rejected and not is_fused:
        why_slow = "; ".join(f"the kernel {name} {fault}" for name, fault in rejected.items())
    elif need.device.type == "cuda" and (need.softcap or need.has_sinks) and not is_fused:
        why_slow = (
            "its scores are not fused. Sinks need 16 bits and an Ampere GPU or a later one, "
            "soft-capping needs 16 bits and compiled blocks, and no kernel has both"
        )
    names = [*passed, "sdpa"]
    return _Choice(set(), names[0], next(n for n in names if n != "cudnn"), why_slow)


def _ready_kernels(need: _Need, rows: int, length: int) -> list[str]:
    width, value_width = need.widths
    if need.softcap or width != value_width or width > LARGEST_FLASH_HEAD or width % 8:
        return []
    backends = torch.backends.cuda
    if not backends.is_flash_attention_available():
        return []
    if torch.cuda.get_device_capability(need.device) < (8, 0):
        return []
    if need.is_flat or need.window or need.is_deterministic or length % _CUDNN_TILE:
        return ["flash"]
    one = torch.empty(width, device=need.device, dtype=need.dtype, requires_grad=True)
    with private_torch.with_autograd(), torch.enable_grad():  # its backward pass takes fewer cases
        query, key = (one.expand(rows, heads, length, width) for heads in need.heads)
        asked = backends.SDPAParams(query, key, key, None, 0.0, True, True)
        return ["flash", "cudnn"] if backends.can_use_cudnn_attention(asked) else ["flash"]


def _example(need: _Need, rows: int, length: int) -> list[Tensor]:
    """The output's gradient, and the operands. The scores are large enough for a cap to show."""
    generator = torch.Generator(need.device).manual_seed(0)
    draw = partial(torch.randn, generator=generator, device=need.device, dtype=need.dtype)
    (heads, key_heads), (width, value_width) = need.heads, need.widths
    spread = min(max(2.0, need.softcap / 8), 8.0)
    mean = 0.3 * need.has_sinks  # or a sink's gradient is a sum that may cancel to its rounding
    return [
        draw(rows, length, heads, value_width) + mean,
        draw(rows, length, heads, width) * (spread / (need.scale * width**0.5)),
        draw(rows, length, key_heads, width),
        draw(rows, length, key_heads, value_width) + mean,
        *[draw(heads) + 4] * need.has_sinks,
    ]


def _run(
    need: _Need, checked: tuple[int, int], kernel: str, example: Sequence[Tensor]
) -> list[Tensor]:
    gradient, query, key, value, *sinks = example
    length, window = query.shape[1], need.window
    if query.shape[:2] == checked:  # a wide window would hide nothing in these rows
        window = min(window, _LARGEST_CHECKED_WINDOW)
    bounds = opaque.example_bounds(length, need.device) if need.is_flat else None
    options = bounds, length, window, need.scale, need.softcap
    call = Call(query, key, value, sinks[0] if sinks else None, *options)
    kernel = "sdpa" if kernel == choice.REFERENCE else kernel
    output, lse = kernels.forward(kernel, call)
    return [output, *kernels.backward(kernel, call, output, lse, gradient)]


@torch.library.custom_op("shardbench::attention", mutates_args=())
def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    sinks: Tensor | None,
    bounds: Tensor | None,
    longest: int,
    window: int,
    scale: float,
    softcap: float,
    may_compile: bool,
) -> tuple[Tensor, Tensor]:
    call = Call(query, key, value, sinks, bounds, longest, window, scale, softcap)
    return kernels.forward(_choose(call, may_compile), call)


@_attention.register_fake
def _(query: Tensor, _key: Tensor, value: Tensor, *_others: Any) -> tuple[Tensor, Tensor]:
    rows, length, heads, _ = query.shape
    lse = query.new_empty(rows, heads, length, dtype=torch.float32)
    return query.new_empty(rows, length, heads, value.shape[-1]), lse


@torch.library.custom_op("shardbench::attention_backward", mutates_args=())
def _attention_backward(
    gradient: Tensor,
    output: Tensor,
    lse: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    sinks: Tensor | None,
    bounds: Tensor | None,
    longest: int,
    window: int,
    scale: float,
    softcap: float,
    may_compile: bool,
) -> list[Tensor]:
    call = Call(query, key, value, sinks, bounds, longest, window, scale, softcap)
    return kernels.backward(_choose(call, may_compile), call, output, lse, gradient)


@_attention_backward.register_fake
def _(_gradient: Tensor, _output: Tensor, _lse: Tensor, *inputs: Any) -> list[Tensor]:
    return [own.new_empty(own.shape) for own in inputs[:4] if own is not None]


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(*output, *inputs[:5])
    ctx.options = inputs[5:]


def _backward(ctx: Any, gradient: Tensor, _of_lse: Tensor) -> tuple[Tensor | None, ...]:
    output, lse, *tensors = ctx.saved_tensors
    if torch.is_grad_enabled():
        call = Call(*tensors, *ctx.options[:-1])
        found = opaque.differentiable_gradients(
            call.of_operands(kernels.sdpa), call.operands(), gradient
        )
    else:
        found = _attention_backward(gradient, output, lse, *tensors, *ctx.options)
    return *found, *[None] * (len(tensors) + len(ctx.options) - len(found))


_attention.register_autograd(_backward, setup_context=_save)
