"""The kernels of causal attention. All tensors are (row, token, head, width).

flash and cuDNN return the log-sum-exp of each query's scores, and their backward passes take it. A
sink is one more term of that sum, with no value. So it scales the output by sigmoid(lse - sink),
and the same backward pass is exact if it is given the output and the sum with the sink in them.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask, flex_attention

from shardbench.training.internals import private_compiler, private_torch
from shardbench.training.tuning.kernels import opaque

_QUERIES_AT_ONCE = 512
_BLOCK = 128  # of flex attention's mask


class Call(NamedTuple):
    query: Tensor
    key: Tensor
    value: Tensor
    sinks: Tensor | None
    bounds: Tensor | None
    longest: int
    window: int
    scale: float
    softcap: float

    def operands(self) -> list[Tensor]:
        return [own for own in self[:4] if isinstance(own, Tensor)]

    def of_operands(self, kernel: Callable[["Call"], Tensor]) -> Callable[..., Tensor]:
        return lambda *tensors: kernel(
            self._replace(**dict(zip(self._fields, tensors, strict=False)))
        )


def forward(kernel: str, call: Call) -> tuple[Tensor, Tensor]:
    """The output, and the log-sum-exp as (row, head, token)."""
    rows, length, heads, _ = call.query.shape
    if kernel in _RECOMPUTED:
        unused = call.query.new_full((rows, heads, length), torch.nan, dtype=torch.float32)
        return opaque.output(call.of_operands(_RECOMPUTED[kernel]), call.operands()), unused
    output, lse = _flash(call) if kernel == "flash" else _cudnn(call)
    lse = lse.reshape(rows, heads, length)
    if call.sinks is not None:
        sinks = call.sinks.float()[:, None]
        output.mul_(torch.sigmoid(lse - sinks).mT[..., None])
        lse = torch.logaddexp(lse, sinks)
    return output.contiguous(), lse.contiguous()


def backward(
    kernel: str, call: Call, output: Tensor, lse: Tensor, gradient: Tensor
) -> list[Tensor]:
    """The gradient of each operand."""
    if kernel in _RECOMPUTED:
        return opaque.gradients(call.of_operands(_RECOMPUTED[kernel]), call.operands(), gradient)
    run = _flash_backward if kernel == "flash" else _cudnn_backward
    found = [own.contiguous() for own in run(call, output, lse, gradient.contiguous())]
    if call.sinks is not None:
        shares = torch.exp(call.sinks.float()[:, None] - lse)
        slopes = (gradient * output).sum(-1, dtype=torch.float32).mT
        found.append(-(shares * slopes).sum((0, 2)).to(call.sinks.dtype))
    return found


def _flash_arguments(call: Call, *tensors: Tensor) -> tuple[list[Any], dict[str, Any]]:
    """For a flat row it takes no dimension of rows."""
    is_flat = call.bounds is not None
    longest = call.longest if is_flat else call.query.shape[1]
    given: list[Any] = [own[0] if is_flat else own for own in tensors]
    given += [call.bounds, call.bounds, longest, longest, 0.0, not call.window]
    return given, {"scale": call.scale, "window_size_left": call.window - 1, "window_size_right": 0}


def _flash(call: Call) -> tuple[Tensor, Tensor]:
    given, options = _flash_arguments(call, *call[:3])
    output, lse, *_ = private_torch.flash_attention(*given, False, **options)
    return output.view(call.query.shape), lse


def _flash_backward(call: Call, output: Tensor, lse: Tensor, gradient: Tensor) -> list[Tensor]:
    given, options = _flash_arguments(call, gradient, *call[:3], output, lse)
    seed, offset = lse.new_empty(2, dtype=torch.uint64), lse.new_empty(0)  # of dropout
    found = private_torch.flash_attention_backward(*given, seed, offset, **options)
    return [own.view(like.shape) for own, like in zip(found, call[:3], strict=True)]


def _cudnn(call: Call) -> tuple[Tensor, Tensor]:
    heads_first = [own.transpose(1, 2) for own in call[:3]]
    output, lse, *_ = private_torch.cudnn_attention(
        *heads_first, None, True, 0.0, True, False, scale=call.scale
    )
    return output.transpose(1, 2), lse


def _cudnn_backward(call: Call, output: Tensor, lse: Tensor, gradient: Tensor) -> list[Tensor]:
    heads_first = [own.transpose(1, 2) for own in (gradient, *call[:3], output)]
    seed, length = lse.new_empty((), dtype=torch.int64), output.shape[1]
    unused = seed, seed, None, None, None  # for dropout, a bias and records
    found = private_torch.cudnn_attention_backward(
        *heads_first, lse[..., None], *unused, length, length, 0.0, True, scale=call.scale
    )
    return [own.transpose(1, 2) for own in found]


def sdpa(call: Call) -> Tensor:
    """Serves every need on every device, and so is the reference. Autograd can go through it."""
    return opaque.by_record(partial(_sdpa_on_rows, call), call[:3], call.bounds)


def _sdpa_on_rows(call: Call, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    length, shared = query.shape[1], query.shape[2] // key.shape[2]
    query = query.transpose(1, 2)  # (row, head, token, width)
    key, value = (own.repeat_interleave(shared, 2).transpose(1, 2) for own in (key, value))
    window = min(call.window or length, length)
    needs_scores = call.softcap or call.sinks is not None
    if window == length and not needs_scores:
        output = F.scaled_dot_product_attention(query, key, value, is_causal=True, scale=call.scale)
        return output.transpose(1, 2)

    outputs = []
    for start in range(0, length, _QUERIES_AT_ONCE):  # each with only the keys that it may see
        first, stop = max(0, start - window + 1), min(start + _QUERIES_AT_ONCE, length)
        q, k, v = query[:, :, start:stop], key[:, :, first:stop], value[:, :, first:stop]
        sees = q.new_ones(stop - start, stop - first, dtype=torch.bool)
        sees = sees.tril(start - first).triu(start - first - window + 1)
        if not needs_scores:
            outputs.append(F.scaled_dot_product_attention(q, k, v, sees, scale=call.scale))
            continue
        scores = (q @ k.mT).float() * call.scale
        if call.softcap:
            scores = torch.tanh(scores / call.softcap) * call.softcap
        scores = scores.masked_fill(~sees, -torch.inf)
        if call.sinks is not None:
            sinks = call.sinks.float()[:, None, None].expand(*scores.shape[:-1], 1)
            scores = torch.cat([scores, sinks], -1)
        outputs.append(scores.softmax(-1)[..., : stop - first].to(v.dtype) @ v)
    return torch.cat(outputs, 2).transpose(1, 2)


def _flex(call: Call) -> Tensor:
    """All rows as one, in whole blocks, so that one compilation serves every batch and window."""
    firsts = opaque.record_starts(call.query, call.bounds)
    tokens = len(firsts)
    padded = max(2, -(-tokens // _BLOCK)) * _BLOCK  # the compiler takes a size of 1 for a constant
    firsts = F.pad(firsts, (0, padded - tokens), value=tokens)
    if call.window:
        indices = torch.arange(padded, device=firsts.device, dtype=firsts.dtype)
        firsts = firsts.maximum(indices - call.window + 1)
    tensors = [F.pad(own.flatten(0, 1), (0, 0, 0, 0, 0, padded - tokens)) for own in call[:3]]
    blocks = [own.unflatten(0, (-1, _BLOCK)) for own in (*tensors, firsts)]
    for own in blocks:
        private_compiler.prefer_any_size(own, 0)
    output: Tensor = opaque.compiled(_flex_on_blocks)(*blocks, call.scale, call.softcap)
    return torch.unflatten(output[:tokens], 0, call.query.shape[:2])


def _flex_on_blocks(
    query: Tensor, key: Tensor, value: Tensor, firsts: Tensor, scale: float, softcap: float
) -> Tensor:
    """`firsts` has the first key that each query sees, which never falls along the row."""
    index = torch.arange(len(firsts), device=firsts.device)
    # (block of queries, block of keys)
    is_seen = (index <= index[:, None]) & (index >= firsts[:, :1] // _BLOCK)
    is_full = (index < index[:, None]) & (index * _BLOCK >= firsts[:, -1:])
    tables = []
    for chosen in (is_seen & ~is_full, is_full):
        marks = chosen[None, None].int()
        tables += [marks.sum(-1).int(), marks.argsort(dim=-1, descending=True, stable=True).int()]

    def sees(_row: Tensor, _head: Tensor, asker: Tensor, asked: Tensor) -> Tensor:
        return (asked <= asker) & (asked >= firsts[asker // _BLOCK, asker % _BLOCK])

    def capped(
        score: Tensor, _row: Tensor, _head: Tensor, _asker: Tensor, _asked: Tensor
    ) -> Tensor:
        return torch.tanh(score / softcap) * softcap

    counts, indices, full_counts, full_indices = tables
    mask = BlockMask.from_kv_blocks(counts, indices, full_counts, full_indices, _BLOCK, sees)
    q, k, v = (own.flatten(0, 1).transpose(0, 1)[None] for own in (query, key, value))
    output = flex_attention(q, k, v, capped if softcap else None, mask, scale, enable_gqa=True)
    assert isinstance(output, Tensor)
    return output[0].transpose(0, 1)


_RECOMPUTED: dict[str, Callable[[Call], Tensor]] = {"flex": _flex, "sdpa": sdpa}
