"""Linear layers over rows that are sorted by expert, with gradients that use no atomics.

The matmuls are operators of ours, since torch's compiles only in bf16, and takes only widths and
addresses that are multiples of 16 bytes.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

_ALIGNMENT = 16  # bytes


def waits_for_the_host(hidden: Tensor) -> bool:
    """Without a kernel for this GPU and dtype, torch reads the groups' sizes and loops."""
    has_kernel = torch.cuda.get_device_capability(hidden.device)[0] in (9, 10)
    return not (has_kernel and hidden.dtype == torch.bfloat16 and torch.version.cuda)


def _aligned(tensor: Tensor, dimensions: int = 1) -> Tensor:
    """Contiguous, with zeros behind its last `dimensions` as far as the kernel needs them."""
    missing = [-size % (_ALIGNMENT // tensor.itemsize) for size in tensor.shape[-dimensions:]]
    if any(missing):
        tensor = F.pad(tensor, [side for count in reversed(missing) for side in (0, count)])
    tensor = tensor.contiguous()
    # A weight may begin anywhere in an engine's flat buffer.
    return tensor.clone() if tensor.data_ptr() % _ALIGNMENT else tensor


@torch.library.custom_op("shardbench::grouped_mm", mutates_args=())
def _matmul(rows: Tensor, weight: Tensor, ends: Tensor, inputs_first: bool) -> Tensor:
    """The weight is (expert, in, out) with `inputs_first`, and else (expert, out, in)."""
    width = weight.shape[2 if inputs_first else 1]
    if not len(rows):
        return rows.new_empty(0, width)
    weight = _aligned(weight, 2)
    output = F.grouped_mm(_aligned(rows), weight if inputs_first else weight.mT, offs=ends)
    return output[:, :width].contiguous()


@_matmul.register_fake
def _(rows: Tensor, weight: Tensor, _ends: Tensor, inputs_first: bool) -> Tensor:
    return rows.new_empty(rows.shape[0], weight.shape[2 if inputs_first else 1])


@torch.library.custom_op("shardbench::grouped_outer", mutates_args=())
def _outer(left: Tensor, right: Tensor, ends: Tensor) -> Tensor:
    """(expert, left, right): the outer products of each expert's rows, summed."""
    if not len(left):
        return left.new_zeros(len(ends), left.shape[1], right.shape[1])
    output = F.grouped_mm(_aligned(left).T, _aligned(right), offs=ends)
    return output[:, : left.shape[1], : right.shape[1]].contiguous()


@_outer.register_fake
def _(left: Tensor, right: Tensor, ends: Tensor) -> Tensor:
    return left.new_empty(ends.shape[0], left.shape[1], right.shape[1])


def _gradients(
    ctx: Any, gradient: Tensor, rows: Tensor, weight: Tensor, ends: Tensor
) -> tuple[Tensor | None, ...]:
    """Of the four arguments of `_matmul`."""
    of_rows = of_weight = None
    if ctx.needs_input_grad[1]:
        # In the weight's own layout, or adding it to the gradient so far would transpose it.
        sides = (rows, gradient) if ctx.inputs_first else (gradient, rows)
        of_weight = _outer(*sides, ends)
    if ctx.needs_input_grad[0]:
        of_rows = _matmul(gradient, weight, ends, not ctx.inputs_first)
    return of_rows, of_weight, None, None


def _save_matmul(ctx: Any, inputs: Any, output: Tensor) -> None:
    *tensors, ctx.inputs_first = inputs
    ctx.save_for_backward(*tensors)


def _outer_gradients(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor, None]:
    """Only a second derivative needs them."""
    left, right, ends = ctx.saved_tensors
    return _matmul(right, gradient, ends, False), _matmul(left, gradient, ends, True), None


_matmul.register_autograd(
    lambda ctx, gradient: _gradients(ctx, gradient, *ctx.saved_tensors), setup_context=_save_matmul
)
_outer.register_autograd(
    _outer_gradients, setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs)
)


@torch.library.custom_op("shardbench::opaque_copy", mutates_args=())
def _opaque_copy(tensor: Tensor) -> Tensor:
    return tensor.clone()


_opaque_copy.register_fake(lambda tensor: torch.empty_like(tensor))  # noqa: PLW0108


def _anew(operand: Tensor) -> Tensor:
    """For what a backward pass computes again. Given the same operands as in the forward pass, the
    compiler would save the first result after all."""
    copy: Tensor = _opaque_copy(operand) if torch.compiler.is_compiling() else operand
    return copy


class Recipe(NamedTuple):
    """`make(source, by_row)` gives a layer's input again, so the input itself is not saved."""

    make: Callable[[Tensor, Tensor], Tensor]
    source: Tensor
    by_row: Tensor


def linear(
    rows: Tensor, weight: Tensor, ends: Tensor, inputs_first: bool, recipe: Recipe | None = None
) -> Tensor:
    """Each row times its expert's matrix. `ends` says where each expert's rows end."""
    operands = rows, weight.to(rows.dtype), ends, inputs_first
    output: Tensor = _Remaking.apply(*operands, *recipe) if recipe else _matmul(*operands)
    return output


class _Remaking(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        rows: Tensor,
        weight: Tensor,
        ends: Tensor,
        inputs_first: bool,
        make: Callable[[Tensor, Tensor], Tensor],
        source: Tensor,
        by_row: Tensor,
    ) -> Tensor:
        ctx.inputs_first, ctx.make = inputs_first, make
        ctx.save_for_backward(weight, ends, *([source, by_row] if weight.requires_grad else []))
        output: Tensor = _matmul(rows, weight, ends, inputs_first)
        return output

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        weight, ends, *saved = ctx.saved_tensors
        rows: Any = None
        if ctx.needs_input_grad[1]:
            source, by_row = saved
            rows = ctx.make(source, _anew(by_row))
        return *_gradients(ctx, gradient, rows, weight, ends), None, None, None


def biases(bias: Tensor, experts: Tensor, ends: Tensor, scales: Tensor) -> Tensor:
    """For each row its expert's bias, times the row's scale."""
    output: Tensor = _Biases.apply(bias, experts, ends, scales)
    return output


class _Biases(torch.autograd.Function):
    """Indexing would add up its gradient in no fixed order, and in the bias's 16 bits."""

    @staticmethod
    def forward(ctx: Any, bias: Tensor, experts: Tensor, ends: Tensor, scales: Tensor) -> Tensor:
        ctx.save_for_backward(bias, experts, ends, scales)
        return (bias[experts] * scales[:, None]).to(bias.dtype)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        bias, experts, ends, scales = ctx.saved_tensors
        of_bias = of_scales = None
        if ctx.needs_input_grad[0]:
            of_bias = _outer(scales[:, None].to(gradient.dtype), gradient, ends)[:, 0]
        if ctx.needs_input_grad[3]:
            of_scales = (gradient * bias[_anew(experts)]).sum(1, dtype=scales.dtype)
        return of_bias, None, None, of_scales
