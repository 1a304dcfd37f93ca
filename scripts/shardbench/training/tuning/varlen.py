"""Causal attention over records of any lengths that lie end to end in one row, with no mask.

transformers calls it through its attention interface. In place of a mask, each layer is given
`Records`, at which any other implementation fails instead of attending across them.
"""

import inspect
from functools import lru_cache, partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.attention.varlen import varlen_attn

from shardbench.training.internals import private_torch
from shardbench.training.record_groups import RecordGroups, by_length
from shardbench.training.tuning import passes

NAME = "shardbench_varlen"
# The kernel always takes fewer heads of keys than of queries. Later torch wants to be told.
_TAKES_GQA = "enable_gqa" in inspect.signature(varlen_attn).parameters
_GROUPED: dict[str, Any] = {"enable_gqa": True} if _TAKES_GQA else {}
_LARGEST_HEAD = 256  # of torch's flash kernel


class UnsupportedError(Exception):
    """Says what the layer needs, and the kernel lacks."""


class Records(NamedTuple):
    bounds: Tensor
    """(records + 1,) in int32: where each begins, and where the last ends."""
    longest: Tensor
    """(tokens of the longest, 0). As a size it is free to vary in compiled code, and needs no wait
    for the device."""
    has_flash_kernel: bool
    window: int = 0
    """How many tokens a query sees, itself included. 0 means all."""


def register() -> None:
    from transformers import AttentionInterface, AttentionMaskInterface

    AttentionInterface.register(NAME, _attention)
    AttentionMaskInterface.register(NAME, _records)


def _records(
    config: Any, local_size: int | None = None, use_vmap: bool = False, **_: Any
) -> Records:
    """What transformers calls to make each kind of layer's mask."""
    if use_vmap:
        raise UnsupportedError("its attention has a mask of its own")
    if local_size and getattr(config, "attention_chunk_size", None):
        raise UnsupportedError("its attention goes by chunks")
    assert passes.current.row is not None
    return passes.current.row.records._replace(window=local_size or 0)


def _attention(
    _module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Records,
    dropout: float = 0.0,
    scaling: float | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    """From (1, head, token, width) to (1, token, head, width)."""
    if not isinstance(attention_mask, Records):
        raise UnsupportedError("its attention has a mask of its own")
    if dropout:
        raise UnsupportedError("its attention has dropout")
    for name, other in others.items():
        is_an_operand = isinstance(other, Tensor) and other.is_floating_point()
        if is_an_operand or (name == "softcap" and other):
            raise UnsupportedError(f"its attention takes {name}")
    device = query.device.type
    dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else query.dtype
    query, key, value = (
        part.squeeze(0).transpose(0, 1).to(dtype).contiguous() for part in (query, key, value)
    )
    bounds, longest, has_flash_kernel, window = attention_mask
    width, value_width = query.shape[-1], value.shape[-1]
    suits_flash = dtype.itemsize == 2 and value_width <= width <= _LARGEST_HEAD and width % 8 == 0
    if has_flash_kernel and suits_flash:
        if value_width < width:  # as in latent attention
            value = F.pad(value, (0, width - value_width))
        sizes = bounds, bounds, longest.shape[0], longest.shape[0]
        output = varlen_attn(
            query, key, value, *sizes, scale=scaling, window_size=(window - 1, 0), **_GROUPED
        )
        assert isinstance(output, Tensor)
        return (output[..., :value_width] if value_width < width else output)[None], None
    attend = _opaque if torch.compiler.is_compiling() else _by_groups
    return attend(query, key, value, bounds, window, scaling)[None], None


def runs_flash(device: torch.device) -> bool:
    is_built = device.type == "cuda" and torch.backends.cuda.is_flash_attention_available()
    return is_built and torch.cuda.get_device_capability(device) >= (8, 0)


def _by_groups(
    query: Tensor, key: Tensor, value: Tensor, bounds: Tensor, window: int, scale: float | None
) -> Tensor:
    """For a CPU, fp32 or an older GPU. All are (token, head, width)."""
    groups, back = _groups(tuple(bounds.tolist()), query.device)
    shared = query.shape[1] // key.shape[1]
    key, value = key.repeat_interleave(shared, 1), value.repeat_interleave(shared, 1)
    outputs = []
    for indices in groups:
        width, band = indices.shape[1], None
        if 0 < window < width:
            band = query.new_ones(width, width, dtype=torch.bool).tril().triu(1 - window)
        q, k, v = (part[indices].transpose(1, 2) for part in (query, key, value))
        output = F.scaled_dot_product_attention(q, k, v, band, is_causal=band is None, scale=scale)
        outputs.append(output.transpose(1, 2).flatten(0, 1))
    return torch.cat(outputs)[back]


@lru_cache(maxsize=1)  # every layer asks
def _groups(bounds: tuple[int, ...], device: torch.device) -> RecordGroups:
    with torch.inference_mode(False):  # a pass with gradients may get them too
        return by_length(bounds, device)


# The compiler must not look into the loop, whose lengths change with every batch.
_opaque = torch.library.custom_op("shardbench::attention", _by_groups, mutates_args=())


@_opaque.register_fake
def _(query: Tensor, _key: Tensor, value: Tensor, *_others: Any) -> Tensor:
    return query.new_empty(*query.shape[:2], value.shape[-1])


@torch.library.custom_op("shardbench::attention_backward", mutates_args=())
def _opaque_backward(
    gradient: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    bounds: Tensor,
    window: int,
    scale: float | None,
) -> list[Tensor]:
    attend = partial(_by_groups, bounds=bounds, window=window, scale=scale)
    return [
        part.contiguous()
        for part in private_torch.gradients_below_autograd(attend, (query, key, value), gradient)
    ]


@_opaque_backward.register_fake
def _(_gradient: Tensor, *inputs: Any) -> list[Tensor]:
    return [part.new_empty(part.shape) for part in inputs[:3]]


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:4])
    ctx.options = inputs[4:]


def _backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    return *_opaque_backward(gradient, *ctx.saved_tensors, *ctx.options), None, None, None


_opaque.register_autograd(_backward, setup_context=_save)
